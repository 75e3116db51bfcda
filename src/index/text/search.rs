//! Finds the best rows in weighted posting lists without scoring them all.

use std::ops::Range;

use super::bm25::Bm25;
use super::lengths::Totals;
use super::postings::{List, Posting, bit, seek};
use super::top::{Place, Top};
use crate::index::{Bits, RowId};

/// How many rows are decided at a time. Their sums fit the first-level cache.
const WINDOW: usize = 4096;
/// Nothing can be skipped until there is a floor, so a search's windows start this narrow, and double.
const FIRST_WINDOW: usize = 128;

pub(super) struct Weighted {
    pub list: List,
    pub weight: f32,
}

/// A search of one corpus, a fragment at a time. What one finds raises the bar for the next.
pub struct Search {
    pub(super) bm25: Bm25,
    pub top: Top,
    /// How many postings it has scored or looked for.
    pub postings: usize,
    window: usize,
    /// Rows in ascending order, each with the sum of the lists that have been looked at.
    candidates: Vec<(u32, f64)>,
    /// For each row of a window. Empty or all zeros between windows.
    sums: Vec<f64>,
}

/// A list's entries in the current window, and the most that they can add to a score.
struct Cursor<'a> {
    term: &'a Weighted,
    entries: &'a [Posting],
    part: Range<usize>,
    at_most: f64,
}

impl<'a> Cursor<'a> {
    fn new(term: &'a Weighted) -> Self {
        Self { term, entries: term.list.entries(), part: 0..0, at_most: 0.0 }
    }

    fn in_window(&self) -> &'a [Posting] {
        &self.entries[self.part.clone()]
    }

    /// Moves on to the entries from place `start` that are of rows before `end_row`.
    #[inline]
    fn advance(&mut self, start: usize, end_row: u32, bm25: Bm25) {
        self.part = start..seek(self.entries, start, end_row);
        let bounds = self.term.list.blocks(self.part.clone()).map(|(bound, _)| bound);
        self.at_most = if self.part.is_empty() { 0.0 } else { bm25.at_most(self.term.weight, bounds) };
    }
}

impl Search {
    pub fn new(corpus: Totals, k: usize) -> Self {
        let (bm25, top) = (Bm25::new(corpus), Top::new(k));
        Self { bm25, top, postings: 0, window: FIRST_WINDOW, candidates: Vec::new(), sums: Vec::new() }
    }

    /// Rows that are in every list and that `accept`, which is asked in ascending order and only of good ones.
    ///
    /// Each block of the shortest list is a window, passed over if the bounds of all lists in it fall short.
    pub(super) fn all(
        &mut self,
        first: Place,
        allowed: &Bits,
        terms: &[Weighted],
        mut accept: impl FnMut(u32) -> bool,
    ) {
        let mut cursors = Vec::from_iter(terms.iter().map(Cursor::new));
        cursors.sort_unstable_by_key(|cursor| cursor.entries.len());
        let Some((lead, others)) = cursors.split_first_mut().filter(|(lead, _)| !lead.entries.is_empty()) else {
            return;
        };
        for (bound, block) in lead.term.list.blocks(0..lead.entries.len()) {
            for cursor in others.iter_mut() {
                let start = seek(cursor.entries, cursor.part.end, block[0].offset);
                cursor.advance(start, block[block.len() - 1].offset.saturating_add(1), self.bm25);
            }
            let mut rest: f64 = others.iter().map(|cursor| cursor.at_most).sum();
            let needed = self.top.floor() - rest;
            if self.bm25.at_most(lead.term.weight, [bound]) < needed || others.iter().any(|it| it.part.is_empty()) {
                continue;
            }
            self.propose(lead.term.weight, block, allowed, needed);
            for cursor in others.iter() {
                rest -= cursor.at_most;
                self.look_up(cursor, self.top.floor() - rest, true);
            }
            self.offer_candidates(first, &mut accept);
        }
    }

    /// Rows that are in any list, by MaxScore (Turtle and Flood, 1995) with bounds taken afresh in each window.
    ///
    /// The weakest lists, whose bounds together fall short of the floor, cannot lift a row in by
    /// themselves. So only the others propose rows, and the weak ones are looked up for those alone.
    pub(super) fn any(&mut self, first: Place, allowed: &Bits, terms: &[Weighted]) {
        let mut cursors = Vec::from_iter(terms.iter().map(Cursor::new));
        while let Some(start) = self.next_window(&mut cursors) {
            let mut weak_sum = 0.0;
            let is_weak = |cursor: &&Cursor| {
                let weak = cursor.part.is_empty() || weak_sum + cursor.at_most < self.top.floor();
                weak_sum += if weak { cursor.at_most } else { 0.0 };
                weak
            };
            let (weak, strong) = cursors.split_at(cursors.iter().take_while(is_weak).count());
            let needed = self.top.floor() - weak_sum;
            match strong {
                [] => continue,
                [only] => self.propose_from_one(only, allowed, needed),
                _ => self.propose_from_many(strong, start, allowed, needed),
            }
            for cursor in weak.iter().rev().filter(|cursor| !cursor.part.is_empty()) {
                weak_sum -= cursor.at_most;
                self.look_up(cursor, self.top.floor() - weak_sum, false);
            }
            self.offer_candidates(first, |_| true);
        }
    }

    /// Moves to the next window that has entries, sorts the cursors weakest first, and returns its first offset.
    fn next_window(&mut self, cursors: &mut Vec<Cursor>) -> Option<u32> {
        cursors.retain(|cursor| cursor.part.end < cursor.entries.len());
        let start = cursors.iter().map(|cursor| cursor.entries[cursor.part.end].offset).min()?;
        for cursor in cursors.iter_mut() {
            cursor.advance(cursor.part.end, start.saturating_add(self.window as u32), self.bm25);
        }
        self.window = WINDOW.min(2 * self.window);
        cursors.sort_unstable_by_key(|cursor| cursor.at_most.to_bits());
        Some(start)
    }

    fn propose_from_one(&mut self, cursor: &Cursor, allowed: &Bits, needed: f64) {
        for (bound, block) in cursor.term.list.blocks(cursor.part.clone()) {
            if self.bm25.at_most(cursor.term.weight, [bound]) >= needed {
                self.propose(cursor.term.weight, block, allowed, needed);
            }
        }
    }

    /// Adds the allowed rows that score what is `needed` to the candidates.
    #[inline]
    fn propose(&mut self, weight: f32, block: &[Posting], allowed: &Bits, needed: f64) {
        self.postings += block.len();
        let (bm25, scored_from) = (self.bm25, self.candidates.len());
        self.candidates.extend(block.iter().map(|&posting| (posting.offset, bm25.score(weight, posting))));
        let (mut kept, allowed) = (scored_from, allowed.words());
        for at in scored_from..self.candidates.len() {
            let (offset, score) = self.candidates[at];
            self.candidates[kept] = (offset, score);
            kept += usize::from(score >= needed) & bit(allowed, offset);
        }
        self.candidates.truncate(kept);
    }

    fn propose_from_many(&mut self, cursors: &[Cursor], start: u32, allowed: &Bits, needed: f64) {
        let slot = |posting: &Posting| (posting.offset - start) as usize % WINDOW;
        self.sums.resize(WINDOW, 0.0);
        let (bm25, sums) = (self.bm25, &mut self.sums[..WINDOW]);
        for cursor in cursors {
            self.postings += cursor.part.len();
            cursor
                .in_window()
                .iter()
                .for_each(|posting| sums[slot(posting)] += bm25.score(cursor.term.weight, *posting));
        }
        // A row's first posting takes its sum.
        for posting in cursors.iter().flat_map(Cursor::in_window) {
            let sum = std::mem::take(&mut sums[slot(posting)]);
            if sum >= needed && allowed.contains(posting.offset) {
                self.candidates.push((posting.offset, sum));
            }
        }
        self.candidates.sort_by_key(|(offset, _)| *offset);
        self.candidates.dedup_by_key(|(offset, _)| *offset);
    }

    /// Adds a list's scores to the candidates, and keeps those that then have what is `needed`.
    fn look_up(&mut self, cursor: &Cursor, needed: f64, is_required: bool) {
        self.postings += self.candidates.len();
        let (entries, mut at) = (cursor.in_window(), 0);
        self.candidates.retain_mut(|(offset, sum)| {
            at = seek(entries, at, *offset);
            let found = entries.get(at).filter(|posting| posting.offset == *offset);
            *sum += found.map_or(0.0, |&posting| self.bm25.score(cursor.term.weight, posting));
            *sum >= needed && (found.is_some() || !is_required)
        });
    }

    /// `first` is the place of the fragment's first row.
    fn offer_candidates(&mut self, first: Place, mut accept: impl FnMut(u32) -> bool) {
        for (offset, score) in self.candidates.drain(..) {
            if score >= self.top.floor() && accept(offset) {
                self.top.offer(Place { row: RowId(first.row.0 | u64::from(offset)), ..first }, score as f32);
            }
        }
    }
}
