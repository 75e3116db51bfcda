//! Rows of a segment, and sets of them.

use std::sync::Arc;

/// Lance's row address: a fragment and an offset in it. A memtable or a generation is fragment 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[repr(transparent)]
pub struct RowId(pub u64);

impl RowId {
    pub fn new(fragment: u32, offset: u32) -> Self {
        Self(u64::from(fragment) << 32 | u64::from(offset))
    }

    pub fn fragment(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn offset(self) -> u32 {
        self.0 as u32
    }
}

/// Offsets in one fragment. A plain bitmap, since searches test it in their innermost loops.
#[derive(Debug, Clone, Default)]
pub struct Bits {
    words: Vec<u64>,
    count: usize,
}

impl Bits {
    /// The offsets below `len`.
    pub fn full(len: u32) -> Self {
        let mut words = vec![u64::MAX; len as usize / 64];
        words.push((1 << (len % 64)) - 1);
        Self { words, count: len as usize }
    }

    /// Offset `n` is bit `n % 64` of word `n / 64`.
    pub fn from_words(words: Vec<u64>) -> Self {
        Self { count: words.iter().map(|word| word.count_ones() as usize).sum(), words }
    }

    pub fn words(&self) -> &[u64] {
        &self.words
    }

    pub fn count(&self) -> usize {
        self.count
    }

    #[inline]
    pub fn contains(&self, offset: u32) -> bool {
        self.words.get(offset as usize / 64).is_some_and(|word| word >> (offset % 64) & 1 == 1)
    }

    #[inline]
    pub fn insert(&mut self, offset: u32) {
        let word = offset as usize / 64;
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.count += usize::from(!self.contains(offset));
        self.words[word] |= 1 << (offset % 64);
    }

    pub fn remove(&mut self, offset: u32) {
        if self.contains(offset) {
            self.words[offset as usize / 64] &= !(1 << (offset % 64));
            self.count -= 1;
        }
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.iter_from(0)
    }

    /// The offsets from `start` on, in ascending order.
    pub fn iter_from(&self, start: u32) -> impl Iterator<Item = u32> + '_ {
        let words = self.words.get(start as usize / 64..).unwrap_or_default();
        words.iter().zip((start / 64 * 64..).step_by(64)).flat_map(move |(&word, first)| {
            let word = word & u64::MAX << start.saturating_sub(first);
            let nonzero = |word: u64| (word != 0).then_some(word);
            std::iter::successors(nonzero(word), move |word| nonzero(word & (word - 1)))
                .map(move |word| first + word.trailing_zeros())
        })
    }

    /// Applies `keep` to each pair of words.
    pub fn combine(&self, other: &Self, keep: impl Fn(u64, u64) -> u64) -> Self {
        let word = |bits: &Self, at: usize| bits.words.get(at).copied().unwrap_or(0);
        let len = self.words.len().max(other.words.len());
        Self::from_words((0..len).map(|at| keep(word(self, at), word(other, at))).collect())
    }
}

impl FromIterator<u32> for Bits {
    fn from_iter<I: IntoIterator<Item = u32>>(offsets: I) -> Self {
        let mut bits = Self::default();
        offsets.into_iter().for_each(|offset| bits.insert(offset));
        bits
    }
}

/// Rows of one segment. A clone shares each fragment's bitmap until one side changes it.
#[derive(Debug, Clone, Default)]
pub struct RowSet {
    /// Sorted by fragment.
    fragments: Vec<(u32, Arc<Bits>)>,
}

impl RowSet {
    pub fn from_fragments(fragments: impl IntoIterator<Item = (u32, Arc<Bits>)>) -> Self {
        let mut fragments: Vec<_> = fragments.into_iter().collect();
        fragments.sort_by_key(|(id, _)| *id);
        Self { fragments }
    }

    pub fn fragments(&self) -> impl Iterator<Item = (u32, &Arc<Bits>)> {
        self.fragments.iter().map(|(id, bits)| (*id, bits))
    }

    #[inline]
    pub fn fragment(&self, id: u32) -> Option<&Arc<Bits>> {
        self.place(id).ok().map(|at| &self.fragments[at].1)
    }

    pub fn count(&self) -> usize {
        self.fragments.iter().map(|(_, bits)| bits.count()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.count() == 0
    }

    pub fn bytes(&self) -> usize {
        self.fragments.iter().map(|(_, bits)| bits.words.capacity() * 8).sum()
    }

    #[inline]
    pub fn contains(&self, row: RowId) -> bool {
        self.fragment(row.fragment()).is_some_and(|bits| bits.contains(row.offset()))
    }

    pub fn insert(&mut self, row: RowId) {
        let at = self.place(row.fragment()).unwrap_or_else(|at| {
            self.fragments.insert(at, (row.fragment(), Arc::default()));
            at
        });
        Arc::make_mut(&mut self.fragments[at].1).insert(row.offset());
    }

    pub fn remove(&mut self, row: RowId) {
        if let Ok(at) = self.place(row.fragment())
            && self.fragments[at].1.contains(row.offset())
        {
            Arc::make_mut(&mut self.fragments[at].1).remove(row.offset());
        }
    }

    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = RowId> + '_ {
        self.fragments().flat_map(|(id, bits)| bits.iter().map(move |offset| RowId::new(id, offset)))
    }

    /// The rows in the fragments that `keep` accepts.
    pub fn in_fragments(&self, keep: impl Fn(u32) -> bool) -> Self {
        Self { fragments: self.fragments.iter().filter(|(id, _)| keep(*id)).cloned().collect() }
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.in_fragments(|id| other.fragment(id).is_some()).combine(other, |ours, theirs| ours & theirs)
    }

    pub fn difference(&self, other: &Self) -> Self {
        self.clone().combine(other, |ours, theirs| ours & !theirs)
    }

    pub fn union(&self, other: &Self) -> Self {
        let shared = self.clone().combine(other, |ours, theirs| ours | theirs);
        let only_theirs = other.in_fragments(|id| self.fragment(id).is_none());
        Self::from_fragments(shared.fragments.into_iter().chain(only_theirs.fragments))
    }

    /// Changes the fragments that both sets have.
    fn combine(mut self, other: &Self, keep: impl Fn(u64, u64) -> u64) -> Self {
        for (id, ours) in &mut self.fragments {
            if let Some(theirs) = other.fragment(*id) {
                *ours = Arc::new(ours.combine(theirs, &keep));
            }
        }
        self
    }

    #[inline]
    fn place(&self, fragment: u32) -> Result<usize, usize> {
        self.fragments.binary_search_by_key(&fragment, |(id, _)| *id)
    }
}

impl FromIterator<RowId> for RowSet {
    fn from_iter<I: IntoIterator<Item = RowId>>(rows: I) -> Self {
        let mut fragments: Vec<(u32, Bits)> = Vec::new();
        for row in rows {
            let at = fragments.binary_search_by_key(&row.fragment(), |(id, _)| *id).unwrap_or_else(|at| {
                fragments.insert(at, (row.fragment(), Bits::default()));
                at
            });
            fragments[at].1.insert(row.offset());
        }
        Self::from_fragments(fragments.into_iter().map(|(id, bits)| (id, Arc::new(bits))))
    }
}
