//! Gathers rows that come in any order into a `RowSet`.

use std::sync::Arc;

use crate::index::{Bits, RowId, RowSet};

/// Marking a row only sets its bit. Rows outside `within` are dropped a word at a time, at the end.
pub struct Marks<'a> {
    within: &'a RowSet,
    fragments: Vec<u32>,
    words: Vec<Vec<u64>>,
}

impl<'a> Marks<'a> {
    pub fn new(within: &'a RowSet) -> Self {
        let (fragments, words) = within.fragments().map(|(id, bits)| (id, vec![0; bits.words().len()])).unzip();
        Self { within, fragments, words }
    }

    pub fn extend(&mut self, rows: impl Iterator<Item = RowId>) {
        let mark = |words: &mut [u64], row: RowId| {
            if let Some(word) = words.get_mut(row.offset() as usize / 64) {
                *word |= 1 << (row.offset() % 64);
            }
        };
        if let ([only], [words]) = (&self.fragments[..], &mut self.words[..]) {
            return rows.filter(|row| row.fragment() == *only).for_each(|row| mark(words, row));
        }
        for row in rows {
            if let Ok(at) = self.fragments.binary_search(&row.fragment()) {
                mark(&mut self.words[at], row);
            }
        }
    }

    pub fn finish(self) -> RowSet {
        RowSet::from_fragments(self.within.fragments().zip(self.words).filter_map(|((id, allowed), mut words)| {
            words.iter_mut().zip(allowed.words()).for_each(|(word, allowed)| *word &= allowed);
            words.iter().any(|&word| word != 0).then(|| (id, Arc::new(Bits::from_words(words))))
        }))
    }
}
