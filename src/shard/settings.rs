//! When memtables are cut, and how far writers may run ahead.

use std::time::Duration;

use uuid::Uuid;

use crate::budget::Budget;
use crate::schema::{IndexKind, TableSchema};

/// A vector search pays for each generation with the walk of a graph. A table without graphs gains more from flushes
/// that keep pace with its writes, and from using the same memory again.
const GRAPHLESS_MEMTABLE_BYTES: usize = 64 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// A larger memtable makes fewer generations to search and merge, and a longer replay.
    pub memtable_bytes: usize,
    /// Each commit copies a bitmap of this many rows.
    pub memtable_rows: usize,
    /// A memtable is frozen this long after its first row, so that a quiet shard reaches the base table too.
    pub memtable_age: Option<Duration>,
    /// Flushing, and then writing, waits while a shard has this many generations to merge.
    pub unmerged_generations: usize,
    /// An owner answers reads this long after it last saw that it has no successor, and a successor
    /// waits as long before it writes. Every node on a store must use the same value.
    pub lease: Duration,
    /// The id of this process's `Witness`, if it has one.
    pub witness: Option<Uuid>,
    /// Whether merging, compaction and cleanup run by themselves.
    pub maintain: bool,
}

impl Settings {
    pub fn new(budget: &Budget) -> Self {
        Self {
            memtable_bytes: (budget.limit() / 6).min(256 << 20),
            memtable_rows: 1 << 20,
            memtable_age: Some(Duration::from_secs(30)),
            unmerged_generations: 8,
            lease: Duration::from_secs(1),
            witness: None,
            maintain: true,
        }
    }

    /// Rows stay in their layer until a memtable fills or someone asks.
    pub fn without_maintenance(self) -> Self {
        Self { memtable_age: None, unmerged_generations: usize::MAX, maintain: false, ..self }
    }

    pub(super) fn memtable_bytes_of(&self, schema: &TableSchema) -> usize {
        let has_graph = schema.indexes().iter().any(|index| matches!(index.kind, IndexKind::Vector(_)));
        if has_graph { self.memtable_bytes } else { self.memtable_bytes.min(GRAPHLESS_MEMTABLE_BYTES) }
    }

    /// How much may wait for the WAL in one shard.
    pub(super) fn queue_bytes(&self) -> usize {
        self.memtable_bytes / 8
    }
}
