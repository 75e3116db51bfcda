//! Posting lists made during a search, for rows that no index covers. Only the query's terms are kept.

use std::sync::Arc;

use arrow::array::ArrayRef;

use super::analyzer::Analyzer;
use super::lengths::Totals;
use super::postings::{TermRows, TermRowsBuilder};
use super::terms::Terms;
use super::tokenizer::{Token, Tokenizer, for_each_text};
use crate::index::RowId;

/// Rows are sifted once this many words wait, since a chunk's n-grams can take hundreds of times its size.
const MOST_WORDS: usize = 1 << 16;

pub struct Sieve {
    tokenizer: Tokenizer,
    terms: Arc<Terms>,
    found: Vec<TermRowsBuilder>,
    totals: Totals,
}

impl Sieve {
    pub fn new(analyzer: &Analyzer, terms: Arc<Terms>) -> Self {
        let found = terms.iter().map(|_| TermRowsBuilder::default()).collect();
        Self { tokenizer: Tokenizer::new(analyzer), terms, found, totals: Totals::default() }
    }

    /// Rows come in ascending order.
    pub fn add(&mut self, mut rows: &[RowId], values: &ArrayRef) {
        for_each_text(values, &mut |text| {
            if self.tokenizer.add(text) >= MOST_WORDS {
                self.sift(&mut rows);
            }
        });
        self.sift(&mut rows);
    }

    /// Takes the rows that the tokenizer holds, and their addresses from the front of `rest`.
    fn sift(&mut self, rest: &mut &[RowId]) {
        // The terms that the query lacks share a number.
        let other = self.found.len() as u32;
        let tokenized = self.tokenizer.take(|term| self.terms.number(term).unwrap_or(other));
        let rows = rest.split_off(..tokenized.lengths.len()).expect("each value has a row");
        let (mut wanted, mut positions) = (Vec::<Token>::new(), Vec::new());
        for (&row, tokens) in rows.iter().zip(tokenized.rows()) {
            let length = tokens.len() as u32;
            self.totals += Totals::of_row(length);
            wanted.clear();
            wanted.extend(tokens.iter().filter(|token| token.term != other));
            wanted.sort_unstable();
            for uses in wanted.chunk_by(|a, b| a.term == b.term) {
                positions.clear();
                positions.extend(uses.iter().map(|token| token.position));
                self.found[uses[0].term as usize].push(row, uses.len() as u32, length, &positions);
            }
        }
    }

    /// The totals of all rows added, and the rows that use each term.
    pub fn finish(self) -> (Totals, Vec<TermRows>) {
        (self.totals, self.found.into_iter().map(TermRowsBuilder::finish).collect())
    }
}
