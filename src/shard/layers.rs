//! What a shard holds at one moment.

use std::sync::Arc;

use tokio::time::Instant;

use super::notes::{NoteFile, SharedNotes};
use crate::segment::memtable::MemtableSnapshot;
use crate::segment::{Segment, StoredSegment};

/// The lists are oldest first, and every generation is older than every memtable.
#[derive(Clone, Default)]
pub(super) struct Layers {
    pub generations: Vec<Generation>,
    /// The last one is active, and the others are frozen.
    pub memtables: Vec<MemtableLayer>,
    /// The notes of the memtables that have been flushed.
    pub note_files: Vec<Arc<NoteFile>>,
}

/// A memtable that has been written to the store.
#[derive(Clone)]
pub struct Generation {
    pub number: u64,
    pub segment: Arc<StoredSegment>,
    /// Rows written, superseded ones and tombstones included.
    pub written: u32,
    /// When its oldest row was written, or else when the shard was opened.
    pub since: Instant,
}

#[derive(Clone)]
pub(super) struct MemtableLayer {
    /// The generation that it will become.
    pub number: u64,
    pub rows: Arc<MemtableSnapshot>,
    pub notes: SharedNotes,
    /// It and the older layers hold every write up to this WAL entry.
    pub wal_position: u64,
    /// When its first row or note was written.
    pub since: Option<Instant>,
}

/// A generation or a memtable.
pub(super) struct Layer {
    pub number: u64,
    pub segment: Arc<dyn Segment>,
    pub written: u32,
}

/// A point in the order of a shard's writes: all of the earlier layers, and `rows` of this one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cursor {
    pub number: u64,
    pub rows: u32,
}

impl Layers {
    pub fn active(&self) -> &MemtableLayer {
        self.memtables.last().expect("a shard always has an active memtable")
    }

    pub fn frozen(&self) -> &[MemtableLayer] {
        &self.memtables[..self.memtables.len() - 1]
    }

    /// One memtable may fill while the one before it is flushed, and no more.
    pub fn has_room(&self) -> bool {
        self.frozen().len() < 2
    }

    pub fn unlinked(&self) -> usize {
        self.memtables.iter().map(|memtable| memtable.rows.unlinked()).sum()
    }

    pub fn oldest_write(&self) -> Option<Instant> {
        let generations = self.generations.iter().map(|generation| generation.since);
        generations.chain(self.memtables.iter().filter_map(|memtable| memtable.since)).min()
    }

    pub fn end(&self) -> Cursor {
        Cursor { number: self.active().number, rows: self.active().rows.written() }
    }

    /// The layers with rows that a base version holding generations up to `merged` lacks, oldest first.
    pub fn above(&self, merged: u64) -> impl DoubleEndedIterator<Item = Layer> {
        let generations = self.generations.iter().map(|generation| Layer {
            number: generation.number,
            segment: generation.segment.clone(),
            written: generation.written,
        });
        let memtables = self.memtables.iter().map(|memtable| Layer {
            number: memtable.number,
            segment: memtable.rows.clone(),
            written: memtable.rows.written(),
        });
        generations.chain(memtables).filter(move |layer| layer.number > merged && layer.written > 0)
    }
}
