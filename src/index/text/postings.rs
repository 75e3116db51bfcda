//! Posting lists as searches read them, whatever their source.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use super::bm25::Bound;
use crate::index::RowId;

/// How many postings share a bound.
const BLOCK: usize = 64;

/// A count of one or more as a 16-bit float: exact up to 4,096, and within 0.05% beyond.
#[derive(Clone, Copy)]
struct Count(u16);

impl Count {
    const ONE: u32 = 1f32.to_bits();

    #[inline]
    fn new(count: u32) -> Self {
        Self(((count as f32).to_bits().saturating_sub(Self::ONE) >> 12).min(u16::MAX.into()) as u16)
    }

    #[inline]
    fn get(self) -> f32 {
        f32::from_bits((u32::from(self.0) << 12) + Self::ONE)
    }
}

/// A row that uses a term. It carries all that its score needs, so that a search reads memory in order.
#[derive(Clone, Copy)]
pub(super) struct Posting {
    pub offset: u32,
    uses: Count,
    length: Count,
}

impl Posting {
    #[inline]
    fn new(offset: u32, uses: u32, length: u32) -> Self {
        Self { offset, uses: Count::new(uses), length: Count::new(length) }
    }

    #[inline]
    pub(super) fn uses(self) -> f32 {
        self.uses.get()
    }

    /// The row's number of terms.
    #[inline]
    pub(super) fn length(self) -> f32 {
        self.length.get()
    }
}

/// Lists laid end to end. Either all postings have positions or none does.
#[derive(Default)]
pub(super) struct Postings {
    entries: Vec<Posting>,
    /// Where each entry's positions end.
    ends: Vec<u32>,
    positions: Vec<u32>,
    /// Blocks ignore the borders between lists, which only loosens the bounds at a list's two ends.
    bounds: Vec<Bound>,
}

impl Postings {
    /// For each posting, `rows` has its row's place in `lengths`, and `ends` the end of its `positions`.
    pub(super) fn with_positions(
        first_row: u32,
        lengths: &[u32],
        rows: &[u32],
        ends: Vec<u32>,
        positions: Vec<u32>,
    ) -> Arc<Self> {
        let mut start = 0;
        let entries = Vec::from_iter(rows.iter().zip(&ends).map(|(&row, &end)| {
            Posting::new(first_row + row, end - std::mem::replace(&mut start, end), lengths[row as usize])
        }));
        Self { entries, ends, positions, bounds: Vec::new() }.finish()
    }

    fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn push(&mut self, posting: Posting, positions: &[u32]) {
        self.entries.push(posting);
        if !positions.is_empty() {
            self.positions.extend_from_slice(positions);
            self.ends.push(self.positions.len() as u32);
        }
    }

    /// The offset and positions of some postings.
    #[inline]
    pub(super) fn placed(&self, range: Range<usize>) -> impl Iterator<Item = (u32, &[u32])> {
        let mut start = self.start(range.start);
        self.entries[range.clone()].iter().zip(&self.ends[range]).map(move |(posting, &end)| {
            (posting.offset, &self.positions[std::mem::replace(&mut start, end as usize)..end as usize])
        })
    }

    fn finish(mut self) -> Arc<Self> {
        self.bounds = self.entries.chunks(BLOCK).map(Bound::of).collect();
        self.entries.shrink_to_fit();
        self.ends.shrink_to_fit();
        self.positions.shrink_to_fit();
        Arc::new(self)
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&self.entries[..])
            + size_of_val(&self.ends[..])
            + size_of_val(&self.positions[..])
            + size_of_val(&self.bounds[..])
    }

    #[inline]
    fn start(&self, entry: usize) -> usize {
        entry.checked_sub(1).map_or(0, |before| self.ends[before] as usize)
    }
}

/// The rows of one fragment that use one term, in ascending order, live or not.
#[derive(Clone)]
pub struct List {
    postings: Arc<Postings>,
    range: Range<usize>,
}

impl Default for List {
    fn default() -> Self {
        static EMPTY: LazyLock<Arc<Postings>> = LazyLock::new(Arc::default);
        Self::new(&EMPTY, 0..0)
    }
}

impl List {
    pub(super) fn new(postings: &Arc<Postings>, range: Range<usize>) -> Self {
        Self { postings: postings.clone(), range }
    }

    pub(super) fn within(&self, rows: &Range<u32>) -> Self {
        let entries = self.entries();
        // As a rule the rows span the whole list, which its ends show.
        let place = |offset| match entries {
            [first, ..] if offset <= first.offset => 0,
            [.., last] if offset > last.offset => entries.len(),
            _ => entries.partition_point(|posting| posting.offset < offset),
        };
        Self::new(&self.postings, self.range.start + place(rows.start)..self.range.start + place(rows.end))
    }

    /// Some of this list's postings, without their positions.
    pub(super) fn select(&self, chosen: impl Iterator<Item = usize>) -> Self {
        let postings = Postings { entries: chosen.map(|at| self.entries()[at]).collect(), ..Postings::default() };
        Self { range: 0..postings.len(), postings: postings.finish() }
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// Brings what a search reads first into the processor's cache.
    #[inline]
    pub(super) fn fetch_ends(&self) {
        if let [first, .., last] | [first @ last] = self.entries() {
            std::hint::black_box((first.offset, last.offset, self.postings.bounds[self.range.start / BLOCK]));
        }
    }

    #[inline]
    pub(super) fn entries(&self) -> &[Posting] {
        &self.postings.entries[self.range.clone()]
    }

    #[inline]
    pub(super) fn positions(&self, at: usize) -> &[u32] {
        let entry = self.range.start + at;
        &self.postings.positions[self.postings.start(entry)..self.postings.ends[entry] as usize]
    }

    /// Cuts some of the entries where blocks end, and gives each piece's bound.
    #[inline]
    pub(super) fn blocks(&self, part: Range<usize>) -> impl Iterator<Item = (Bound, &[Posting])> {
        let (start, end) = (self.range.start + part.start, self.range.start + part.end);
        (start / BLOCK..end.div_ceil(BLOCK)).map(move |block| {
            let entries = start.max(block * BLOCK)..end.min((block + 1) * BLOCK);
            (self.postings.bounds[block], &self.postings.entries[entries])
        })
    }
}

/// The first entry from `from` on whose offset is `target` or more.
#[inline]
pub(super) fn seek(entries: &[Posting], from: usize, target: u32) -> usize {
    gallop(entries, from, |posting| posting.offset < target)
}

/// `partition_point` for a point at or after `from`, in time that follows the log of its distance.
#[inline]
pub fn gallop<T>(items: &[T], mut from: usize, is_before: impl Fn(&T) -> bool) -> usize {
    let mut step = 8;
    while items.get(from + step).is_some_and(&is_before) {
        from += step;
        step *= 2;
    }
    from + items[from..items.len().min(from + step)].partition_point(is_before)
}

/// 1 if the bitmap has `offset`, without a branch on the answer.
#[inline]
pub(super) fn bit(words: &[u64], offset: u32) -> usize {
    (words.get(offset as usize / 64).copied().unwrap_or(0) >> (offset % 64) & 1) as usize
}

/// The rows that use one term, in any number of fragments.
pub struct TermRows {
    postings: Arc<Postings>,
    /// Each fragment and where its list starts, in ascending order.
    fragments: Vec<(u32, usize)>,
}

impl TermRows {
    pub fn list(&self, fragment: u32) -> List {
        let Ok(at) = self.fragments.binary_search_by_key(&fragment, |(id, _)| *id) else { return List::default() };
        let end = self.fragments.get(at + 1).map_or(self.postings.len(), |(_, start)| *start);
        List::new(&self.postings, self.fragments[at].1..end)
    }

    pub fn bytes(&self) -> usize {
        self.postings.bytes() + size_of_val(&self.fragments[..])
    }
}

#[derive(Default)]
pub struct TermRowsBuilder {
    postings: Postings,
    fragments: Vec<(u32, usize)>,
}

impl TermRowsBuilder {
    /// Rows come in ascending order. `positions` is empty for all of them or for none.
    #[inline]
    pub fn push(&mut self, row: RowId, uses: u32, length: u32, positions: &[u32]) {
        if self.fragments.last().is_none_or(|(id, _)| *id != row.fragment()) {
            self.fragments.push((row.fragment(), self.postings.len()));
        }
        self.postings.push(Posting::new(row.offset(), uses, length), positions);
    }

    pub fn finish(self) -> TermRows {
        TermRows { postings: self.postings.finish(), fragments: self.fragments }
    }
}
