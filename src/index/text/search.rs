//! Finds the best rows in weighted posting lists without scoring them all.

use std::ops::Range;

use super::bm25::Bm25;
use super::postings::{List, Posting, bit};
use super::top::{Place, Top};
use crate::index::{Bits, RowId};

/// How many rows are decided at a time. Their sums fit the first-level cache.
const WINDOW: usize = 4096;

pub(super) struct Weighted {
    pub list: List,
    pub weight: f32,
}

/// A search of one fragment.
pub(super) struct Search<'a> {
    pub bm25: Bm25,
    pub allowed: &'a Bits,
    /// The place of the fragment's first row.
    pub first: Place,
    pub top: &'a mut Top,
}

/// A list's entries in the current window, and the most that they can add to a score.
struct Cursor<'a> {
    term: &'a Weighted,
    part: Range<usize>,
    at_most: f64,
}

impl Cursor<'_> {
    fn entries(&self) -> &[Posting] {
        &self.term.list.entries()[self.part.clone()]
    }
}

/// A row's offset, and the sum of the lists that have been looked at.
type Candidate = (u32, f64);

impl Search<'_> {
    /// Rows that are in every list.
    pub(super) fn all(mut self, terms: &[Weighted]) {
        for_each_common(terms.iter().map(|term| &term.list), self.allowed, |offset, entries| {
            let scores =
                terms.iter().zip(entries).map(|(term, &at)| self.bm25.score(term.weight, term.list.entries()[at]));
            self.offer((offset, scores.sum()));
        });
    }

    /// Rows that are in any list, by MaxScore (Turtle and Flood, 1995) with bounds taken afresh in each window.
    ///
    /// The weakest lists, whose bounds together fall short of the floor, cannot lift a row in by
    /// themselves. So only the others propose rows, and the weak ones are looked up for those alone.
    pub(super) fn any(mut self, terms: &[Weighted]) {
        let mut cursors: Vec<_> = terms.iter().map(|term| Cursor { term, part: 0..0, at_most: 0.0 }).collect();
        let (mut candidates, mut sums) = (Vec::new(), Vec::new());
        while let Some(start) = self.next_window(&mut cursors) {
            let mut weak_sum = 0.0;
            let is_weak = |cursor: &&Cursor| {
                let weak = cursor.part.is_empty() || weak_sum + cursor.at_most < self.top.floor();
                weak_sum += if weak { cursor.at_most } else { 0.0 };
                weak
            };
            let (weak, strong) = cursors.split_at(cursors.iter().take_while(is_weak).count());
            candidates.clear();
            let needed = self.top.floor() - weak_sum;
            match strong {
                [] => continue,
                [only] => self.propose_from_one(only, needed, &mut candidates),
                _ => self.propose_from_many(strong, start, needed, &mut sums, &mut candidates),
            }
            for cursor in weak.iter().rev().filter(|cursor| !cursor.part.is_empty()) {
                weak_sum -= cursor.at_most;
                self.look_up(cursor, self.top.floor() - weak_sum, &mut candidates);
            }
            candidates.iter().for_each(|&candidate| self.offer(candidate));
        }
    }

    /// Moves to the next window that has entries, sorts the cursors weakest first, and returns its first offset.
    fn next_window(&self, cursors: &mut Vec<Cursor>) -> Option<u32> {
        cursors.retain(|cursor| cursor.part.end < cursor.term.list.len());
        let next = cursors.iter().map(|cursor| cursor.term.list.entries()[cursor.part.end].offset).min()?;
        let start = next - next % 64;
        for cursor in cursors.iter_mut() {
            let Weighted { list, weight } = cursor.term;
            cursor.part = cursor.part.end..seek(list.entries(), cursor.part.end, start.saturating_add(WINDOW as u32));
            let bounds = list.blocks(cursor.part.clone()).map(|(bound, _)| self.bm25.at_most(*weight, bound));
            cursor.at_most = if cursor.part.is_empty() { 0.0 } else { bounds.fold(0.0, f64::max) };
        }
        cursors.sort_unstable_by_key(|cursor| cursor.at_most.to_bits());
        Some(start)
    }

    fn propose_from_one(&self, cursor: &Cursor, needed: f64, candidates: &mut Vec<Candidate>) {
        let Weighted { list, weight } = cursor.term;
        for (bound, block) in list.blocks(cursor.part.clone()) {
            if self.bm25.at_most(*weight, bound) >= needed {
                let scored_from = candidates.len();
                let mut kept = scored_from;
                candidates.extend(block.iter().map(|&posting| (posting.offset, self.bm25.score(*weight, posting))));
                for at in scored_from..candidates.len() {
                    let (offset, score) = candidates[at];
                    candidates[kept] = (offset, score);
                    kept += usize::from(score >= needed) & bit(self.allowed.words(), offset);
                }
                candidates.truncate(kept);
            }
        }
    }

    /// `sums` is empty or all zeros, before and after.
    fn propose_from_many(
        &self,
        cursors: &[Cursor],
        start: u32,
        needed: f64,
        sums: &mut Vec<f64>,
        candidates: &mut Vec<Candidate>,
    ) {
        let slot = |posting: &Posting| (posting.offset - start) as usize;
        let width = cursors.iter().filter_map(|cursor| cursor.entries().last()).map(slot).max().unwrap_or(0) + 1;
        sums.resize(sums.len().max(width), 0.0);
        let mut seen = [0u64; WINDOW / 64];
        for cursor in cursors {
            for posting in cursor.entries() {
                sums[slot(posting)] += self.bm25.score(cursor.term.weight, *posting);
                seen[slot(posting) / 64] |= 1 << (slot(posting) % 64);
            }
        }
        for (word, mut bits) in seen.into_iter().enumerate().take(width.div_ceil(64)) {
            while bits != 0 {
                let slot = word * 64 + bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let (offset, sum) = (start + slot as u32, std::mem::take(&mut sums[slot]));
                if sum >= needed && self.allowed.contains(offset) {
                    candidates.push((offset, sum));
                }
            }
        }
    }

    /// Adds a list's scores to the candidates, and keeps those that then have what is `needed`.
    fn look_up(&self, cursor: &Cursor, needed: f64, candidates: &mut Vec<Candidate>) {
        let (entries, mut at) = (cursor.entries(), 0);
        candidates.retain_mut(|(offset, sum)| {
            at = seek(entries, at, *offset);
            if let Some(&posting) = entries.get(at).filter(|posting| posting.offset == *offset) {
                *sum += self.bm25.score(cursor.term.weight, posting);
            }
            *sum >= needed
        });
    }

    #[inline]
    fn offer(&mut self, (offset, score): Candidate) {
        if score >= self.top.floor() {
            self.top.offer(Place { row: RowId(self.first.row.0 | u64::from(offset)), ..self.first }, score as f32);
        }
    }
}

/// Visits each allowed row that all the lists have, with its place in each. The shortest list leads.
pub(super) fn for_each_common<'a>(
    lists: impl IntoIterator<Item = &'a List>,
    allowed: &Bits,
    mut visit: impl FnMut(u32, &[usize]),
) {
    let mut order: Vec<_> = lists.into_iter().map(List::entries).enumerate().collect();
    order.sort_unstable_by_key(|(_, entries)| entries.len());
    let Some(((lead, leading), others)) = order.split_first() else { return };
    let mut places = vec![0; order.len()];
    for (at, &Posting { offset, .. }) in leading.iter().enumerate() {
        let has_row = |&(list, entries): &(usize, &[Posting])| {
            places[list] = seek(entries, places[list], offset);
            entries.get(places[list]).is_some_and(|posting| posting.offset == offset)
        };
        if others.iter().all(has_row) && allowed.contains(offset) {
            places[*lead] = at;
            visit(offset, &places);
        }
    }
}

/// The first entry from `from` on whose offset is `target` or more, in time that follows the log of its distance.
#[inline]
fn seek(entries: &[Posting], mut from: usize, target: u32) -> usize {
    let mut step = 8;
    while entries.get(from + step).is_some_and(|posting| posting.offset < target) {
        from += step;
        step *= 2;
    }
    from + entries[from..entries.len().min(from + step)].partition_point(|posting| posting.offset < target)
}
