//! The rows of a shard that only the WAL holds, with their live indexes.
//!
//! One writer appends to a `Memtable`. Readers see only `MemtableSnapshot`s, which it takes between
//! whole writes, so nobody sees half a batch. Rows never move: the n-th one written is row n here,
//! and in the generation that this becomes.

mod key_map;
mod snapshot;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use parking_lot::Mutex;

use self::key_map::KeyMap;
pub use self::snapshot::MemtableSnapshot;
use crate::budget::{Budget, Reservation};
use crate::error::Result;
use crate::index::{Bits, LiveIndex, RowSet};
use crate::schema::{Keys, TableSchema};

/// What an Arrow array costs besides its buffers. It matters when rows come one at a time.
const ARRAY_BYTES: usize = 256;

pub struct Memtable {
    shared: Arc<Shared>,
    chunks: imbl::Vector<Chunk>,
    rows: u32,
    row_bytes: usize,
    live: Arc<Bits>,
    /// The newest row of each key, tombstones included.
    newest: Arc<Bits>,
    indexes: Vec<LiveIndex>,
}

/// What a memtable and all its snapshots have in common.
struct Shared {
    name: String,
    schema: Arc<TableSchema>,
    keys: KeyMap,
    /// Held until the last snapshot is dropped, since so is the memory.
    reservation: Mutex<Reservation>,
}

/// One batch of changes: the table's columns, then `_tombstone`.
#[derive(Clone)]
struct Chunk {
    first: u32,
    batch: Arc<RecordBatch>,
    /// On average.
    row_bytes: usize,
}

impl Chunk {
    fn end(&self) -> u32 {
        self.first + self.batch.num_rows() as u32
    }
}

impl Memtable {
    pub fn new(name: String, schema: Arc<TableSchema>, budget: &Budget) -> Result<Self> {
        let indexes =
            schema.indexes().iter().map(|spec| LiveIndex::new(&spec.kind, schema.field(spec.column).data_type()));
        Ok(Self {
            indexes: indexes.collect::<Result<_>>()?,
            shared: Arc::new(Shared { name, schema, keys: KeyMap::default(), reservation: budget.reserve(0).into() }),
            chunks: imbl::Vector::new(),
            rows: 0,
            row_bytes: 0,
            live: Arc::default(),
            newest: Arc::default(),
        })
    }

    /// Rows written, superseded ones and tombstones included.
    pub fn rows(&self) -> usize {
        self.rows as usize
    }

    pub fn bytes(&self) -> usize {
        let indexes: usize = self.indexes.iter().map(LiveIndex::bytes).sum();
        self.row_bytes + indexes + self.shared.keys.bytes()
    }

    /// Adds the batches of one WAL entry, which together hold `bytes` of memory.
    pub fn append(&mut self, batches: Vec<RecordBatch>, bytes: usize) -> Result<()> {
        let row_bytes = bytes / batches.iter().map(RecordBatch::num_rows).sum::<usize>().max(1);
        for batch in batches.into_iter().filter(|batch| batch.num_rows() > 0) {
            self.supersede(&batch)?;
            let schema = &self.shared.schema;
            for (index, spec) in self.indexes.iter_mut().zip(schema.indexes()) {
                index.append(batch.column(schema.position(spec.column)));
            }
            self.row_bytes += batch.num_columns() * ARRAY_BYTES;
            let chunk = Chunk { first: self.rows, batch: Arc::new(batch), row_bytes };
            self.rows = chunk.end();
            self.chunks.push_back(chunk);
        }
        self.row_bytes += bytes;
        self.shared.reservation.lock().resize(self.bytes());
        Ok(())
    }

    /// Makes the batch's rows the newest of their keys.
    fn supersede(&mut self, batch: &RecordBatch) -> Result<()> {
        let schema = &self.shared.schema;
        let (live, newest) = (Arc::make_mut(&mut self.live), Arc::make_mut(&mut self.newest));
        let tombstones = batch.column(schema.columns().len()).as_boolean().values();
        for (row, is_tombstone) in (self.rows..).zip(tombstones) {
            newest.insert(row);
            if !is_tombstone {
                live.insert(row);
            }
        }
        let key: Vec<ArrayRef> = schema.key().iter().map(|&id| batch.column(schema.position(id)).clone()).collect();
        self.shared.keys.append(&Keys::encode(&key)?, |superseded| {
            newest.remove(superseded);
            live.remove(superseded);
        });
        Ok(())
    }

    pub fn snapshot(&self) -> MemtableSnapshot {
        MemtableSnapshot {
            shared: self.shared.clone(),
            chunks: self.chunks.clone(),
            rows: RowSet::from_fragments([(0, self.live.clone())]),
            live: self.live.clone(),
            newest: self.newest.clone(),
            indexes: self.indexes.iter().map(LiveIndex::snapshot).collect(),
        }
    }
}
