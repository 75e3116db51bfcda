//! The vector index of a memtable.
//!
//! Appending a row only makes its code. Other threads link it later, and until then searches scan it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use parking_lot::{Condvar, Mutex};

use super::arena::Arena;
use super::column::{Vectors, dimensions_of};
use super::graph::Graph;
use super::link::{LINK_BATCH, Linker};
use super::packed::Packed;
use super::shortlist::{Method, Shortlist};
use super::walk::Nodes;
use crate::error::{Error, Result};
use crate::index::Bits;
use crate::schema::Metric;

pub const MAX_DIMENSIONS: usize = 4096;

pub struct LiveVectors(VectorSnapshot);

#[derive(Clone)]
pub struct VectorSnapshot {
    shared: Arc<Shared>,
    rows: u32,
}

/// Row `n` is node `n`.
struct Shared {
    metric: Metric,
    graph: Graph,
    linker: Linker,
    /// The rows that have a code.
    coded: Flags,
    /// The rows that a walk can reach. One that was dead when its turn came is never linked, so only
    /// the readers whose snapshots are old enough to want it pay for scanning it.
    linked: Flags,
    claims: Mutex<Claims>,
    claim_ended: Condvar,
}

#[derive(Default)]
struct Claims {
    first_unclaimed: u32,
    in_progress: Vec<Range<u32>>,
}

impl Claims {
    fn unfinished_below(&self, rows: u32) -> usize {
        let in_progress = self.in_progress.iter().map(|claim| (claim.start..claim.end.min(rows)).len());
        (self.first_unclaimed..rows).len() + in_progress.sum::<usize>()
    }
}

/// A bit for each row.
struct Flags(Arena<AtomicU64>);

impl Flags {
    const WORDS_PER_BLOCK: u32 = 16;

    fn new() -> Self {
        Self(Arena::new(Self::WORDS_PER_BLOCK as usize))
    }

    fn make_room(&self, row: u32) {
        if row.is_multiple_of(64 * Self::WORDS_PER_BLOCK) {
            self.0.push(|_| ());
        }
    }

    fn word(&self, row: u32) -> &AtomicU64 {
        &self.0.get(row / 64 / Self::WORDS_PER_BLOCK)[(row / 64 % Self::WORDS_PER_BLOCK) as usize]
    }

    fn set(&self, row: u32) {
        self.word(row).fetch_or(1 << (row % 64), Release);
    }

    fn get(&self, row: u32) -> bool {
        self.word(row).load(Acquire) >> (row % 64) & 1 == 1
    }

    fn words(&self) -> impl Iterator<Item = u64> {
        (0..self.0.len()).flat_map(|block| self.0.get(block)).map(|word| word.load(Acquire))
    }
}

impl LiveVectors {
    pub fn new(metric: Metric, column: &DataType) -> Result<Self> {
        let dimensions = dimensions_of(column)
            .ok_or_else(|| Error::Invalid(format!("a vector index needs a fixed-size list of floats, not {column}")))?;
        if dimensions > MAX_DIMENSIONS {
            let message = format!("a vector index takes at most {MAX_DIMENSIONS} dimensions, not {dimensions}");
            return Err(Error::Invalid(message));
        }
        let graph = Graph::new(metric, dimensions);
        let shared = Shared {
            metric,
            linker: Linker::new(&graph),
            graph,
            coded: Flags::new(),
            linked: Flags::new(),
            claims: Mutex::default(),
            claim_ended: Condvar::new(),
        };
        Ok(Self(VectorSnapshot { shared: Arc::new(shared), rows: 0 }))
    }

    pub fn append(&mut self, values: &ArrayRef) {
        let VectorSnapshot { shared, rows } = &mut self.0;
        let mut vectors = Vectors::new(values);
        for at in 0..values.len() {
            shared.coded.make_room(*rows);
            shared.linked.make_room(*rows);
            if shared.graph.push_vector(vectors.get(at)) {
                shared.coded.set(*rows);
            }
            *rows += 1;
        }
    }

    pub fn snapshot(&self) -> VectorSnapshot {
        self.0.clone()
    }

    pub fn bytes(&self) -> usize {
        let shared = &self.0.shared;
        let linker = self.0.rows() * Linker::bytes_per_node(shared.graph.dimensions);
        shared.graph.bytes() + linker + shared.coded.0.bytes() + shared.linked.0.bytes()
    }
}

impl VectorSnapshot {
    pub fn metric(&self) -> Metric {
        self.shared.metric
    }

    pub fn rows(&self) -> usize {
        self.rows as usize
    }

    /// Rows of this snapshot that no thread has finished linking or skipping. Searches scan them.
    pub fn unlinked(&self) -> usize {
        self.shared.claims.lock().unfinished_below(self.rows)
    }

    /// Claims up to `at_most` unclaimed rows of this snapshot, links those that are in `live`, and returns
    /// how many it claimed. Many threads may call this at once, while the writer appends and readers search.
    pub fn link(&self, live: &Bits, at_most: usize) -> usize {
        let mut claims = self.shared.claims.lock();
        let first = claims.first_unclaimed;
        let claim = first..first + (first..self.rows).len().min(at_most) as u32;
        if claim.is_empty() {
            return 0;
        }
        claims.first_unclaimed = claim.end;
        claims.in_progress.push(claim.clone());
        drop(claims);

        self.link_rows(claim.clone().filter(|&row| live.contains(row) && self.shared.coded.get(row)));
        self.shared.claims.lock().in_progress.retain(|other| *other != claim);
        self.shared.claim_ended.notify_all();
        claim.len()
    }

    fn link_rows(&self, rows: impl Iterator<Item = u32>) {
        for batch in rows.collect::<Vec<_>>().chunks(LINK_BATCH) {
            self.shared.linker.link(&self.shared.graph, batch);
            batch.iter().for_each(|&row| self.shared.linked.set(row));
        }
    }

    /// Offers the nearest of `allowed`, which are rows of this snapshot, to the shortlist.
    pub fn search(&self, allowed: &Bits, shortlist: &mut Shortlist) -> Method {
        let graph = &self.shared.graph;
        // Read before the walk, so that a row that is linked meanwhile is met at least once.
        let unlinked = self.unlinked_among(allowed);
        let linked = allowed.count() - unlinked.count();
        let share = linked as f64 / (self.rows() - unlinked.count()).max(1) as f64;
        if shortlist
            .walk(graph, linked, share, |row| allowed.contains(row.offset()) && !unlinked.contains(row.offset()))
        {
            shortlist.scan(unlinked.iter().map(|row| graph.code(row)));
            return Method::Graph;
        }
        shortlist.scan(allowed.iter().filter(|&row| self.shared.coded.get(row)).map(|row| graph.code(row)));
        Method::Scan
    }

    fn unlinked_among(&self, rows: &Bits) -> Bits {
        let flags = self.shared.coded.words().zip(self.shared.linked.words());
        Bits::from_words(rows.words().iter().zip(flags).map(|(rows, (coded, linked))| rows & coded & !linked).collect())
    }

    /// The graph of this snapshot's rows, with every row of `live` linked. Dead rows that are linked stay
    /// in it, since walks pass through them.
    pub fn pack(&self, live: &Bits) -> Packed {
        self.link(live, usize::MAX);
        let mut claims = self.shared.claims.lock();
        self.shared.claim_ended.wait_while(&mut claims, |claims| claims.unfinished_below(self.rows) > 0);
        // These were skipped under a later snapshot. The lock keeps a second caller from linking them too.
        self.link_rows(self.unlinked_among(live).iter().take_while(|&row| row < self.rows));
        drop(claims);
        self.shared.graph.pack(&(0..self.rows).filter(|&row| self.shared.linked.get(row)).collect::<Vec<_>>())
    }
}
