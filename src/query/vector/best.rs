//! The best rows so far, by their exact distances.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::ops::{Bound, RangeBounds};
use std::time::Instant;

use arrow::array::ArrayRef;
use futures::TryStreamExt;
use futures::future::try_join_all;

use crate::error::Result;
use crate::index::vector::{Candidate, Query, Vectors};
use crate::index::{RowId, RowSet};
use crate::query::{Hit, Trace};
use crate::schema::FieldId;
use crate::segment::View;

/// How many candidates are read at a time.
const TAKE_ROWS: usize = 512;

#[derive(Clone, Copy, PartialEq)]
struct Scored {
    /// Always finite.
    score: f64,
    segment: usize,
    row: RowId,
}

impl Eq for Scored {}

impl Ord for Scored {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then((self.segment, self.row).cmp(&(other.segment, other.row)))
    }
}

impl PartialOrd for Scored {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone)]
pub struct Best<'a> {
    view: &'a View,
    column: FieldId,
    query: &'a Query,
    distances: (Bound<f32>, Bound<f32>),
    k: usize,
    trace: &'a Trace,
    worst_first: BinaryHeap<Scored>,
    /// The most by which an exact score has turned out to be under its candidate's floor.
    shortfall: f64,
}

impl<'a> Best<'a> {
    pub fn new(
        view: &'a View,
        column: FieldId,
        query: &'a Query,
        distances: (Bound<f32>, Bound<f32>),
        k: usize,
        trace: &'a Trace,
    ) -> Self {
        Self { view, column, query, distances, k, trace, worst_first: BinaryHeap::new(), shortfall: 0.0 }
    }

    pub fn is_full(&self) -> bool {
        self.worst_first.len() == self.k
    }

    /// Whether a row with this score, or a worse one, could still be among the best.
    pub fn has_room_for(&self, score: f64) -> bool {
        (Bound::Unbounded, self.distances.1).contains(&self.query.distance(score))
            && (!self.is_full() || self.worst_first.peek().is_some_and(|worst| score <= worst.score))
    }

    pub fn into_hits(self) -> Vec<Hit> {
        let hit = |Scored { score, segment, row }| Hit { segment, row, value: self.query.distance(score) };
        self.worst_first.into_sorted_vec().into_iter().map(hit).collect()
    }

    pub async fn compare_all(&mut self, segment: usize, rows: RowSet) -> Result<()> {
        let (start, count, source) = (Instant::now(), rows.count(), &self.view.segments[segment].segment);
        if count == 0 {
            return Ok(());
        }
        let mut chunks = source.clone().scan(rows, vec![self.column]);
        while let Some(chunk) = chunks.try_next().await? {
            self.offer(segment, chunk.rows.iter().map(|&row| (row, f64::NEG_INFINITY)), &chunk.columns[0]);
            tokio::task::yield_now().await;
        }
        self.trace.record(source.name(), "vector exact scan", "", (count, self.count_in(segment)), start);
        Ok(())
    }

    /// Compares those of `candidates` that may be among the best.
    pub async fn compare_contenders(&mut self, mut candidates: Vec<Candidate>) -> Result<()> {
        candidates.sort_by(|a, b| a.score.total_cmp(&b.score));
        // A guess at the worst score that will be kept. It errs upwards, so that one round of reads is the rule.
        let guess = candidates.get(self.k - 1).map_or(f64::INFINITY, |kth| kth.score + (kth.score - kth.floor) / 4.0);
        let is_due = |candidate: &&Candidate| candidate.floor <= guess && self.has_room_for(candidate.floor);
        let (mut due, mut waiting): (Vec<Candidate>, Vec<Candidate>) = candidates.iter().partition(is_due);
        loop {
            self.compare(&due).await?;
            (due, waiting) = waiting.into_iter().partition(|candidate| self.is_contender(candidate));
            if due.is_empty() {
                return Ok(());
            }
        }
    }

    /// Floors assume errors that are independent of each other. Where the data shows otherwise, they are lowered.
    pub fn is_contender(&self, candidate: &Candidate) -> bool {
        self.has_room_for(candidate.floor - 2.0 * self.shortfall)
    }

    pub async fn compare(&mut self, candidates: &[Candidate]) -> Result<()> {
        let mut candidates = candidates.to_vec();
        candidates.sort_unstable_by_key(|candidate| (candidate.segment, candidate.row));
        let (view, columns) = (self.view, [self.column]);
        for (round, some) in candidates.chunks(TAKE_ROWS).enumerate() {
            if round > 0 {
                tokio::task::yield_now().await;
            }
            let start = Instant::now();
            let by_segment: Vec<&[Candidate]> = some.chunk_by(|a, b| a.segment == b.segment).collect();
            let mut reads = Vec::with_capacity(by_segment.len());
            for group in &by_segment {
                let rows: Vec<RowId> = group.iter().map(|candidate| candidate.row).collect();
                let segment = &view.segments[group[0].segment].segment;
                reads.push(async move { segment.take(&rows, &columns).await });
            }
            for (group, read) in by_segment.iter().zip(try_join_all(reads).await?) {
                self.offer(group[0].segment, group.iter().map(|candidate| (candidate.row, candidate.floor)), &read[0]);
            }
            self.trace.record("", "vector rerank", "", (some.len(), self.worst_first.len()), start);
        }
        Ok(())
    }

    /// Each row comes with its floor.
    fn offer(&mut self, segment: usize, rows: impl Iterator<Item = (RowId, f64)>, column: &ArrayRef) {
        let mut vectors = Vectors::new(column);
        for (at, (row, floor)) in rows.enumerate() {
            let Some(score) = vectors.get(at).and_then(|vector| self.query.score(vector)) else { continue };
            self.shortfall = self.shortfall.max(floor - score);
            if self.has_room_for(score) && self.distances.contains(&self.query.distance(score)) {
                self.worst_first.push(Scored { score, segment, row });
                if self.worst_first.len() > self.k {
                    self.worst_first.pop();
                }
            }
        }
    }

    fn count_in(&self, segment: usize) -> usize {
        self.worst_first.iter().filter(|scored| scored.segment == segment).count()
    }
}
