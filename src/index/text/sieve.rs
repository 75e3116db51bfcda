//! Posting lists made during a search, for rows that no index covers. Only the query's terms are kept.

use std::sync::Arc;

use arrow::array::ArrayRef;

use super::analyzer::Analyzer;
use super::lengths::Totals;
use super::postings::{TermRows, TermRowsBuilder};
use super::terms::Terms;
use super::tokenizer::{Tokenizer, for_each_text};
use crate::index::RowId;

/// The number of every term that the query lacks.
const OTHER: u32 = u32::MAX;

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
    pub fn add(&mut self, rows: &[RowId], values: &ArrayRef) {
        let (mut tokens, mut positions) = (Vec::new(), Vec::new());
        let mut rows = rows.iter();
        for_each_text(values, &mut |text| {
            let (Some(&row), Some(text)) = (rows.next(), text) else { return };
            tokens.clear();
            self.tokenizer.tokenize(text, &mut |term| self.terms.number(term).unwrap_or(OTHER), &mut tokens);
            let length = tokens.len() as u32;
            self.totals += Totals::of_row(length);
            tokens.retain(|token| token.term != OTHER);
            tokens.sort_unstable();
            for uses in tokens.chunk_by(|a, b| a.term == b.term) {
                positions.clear();
                positions.extend(uses.iter().map(|token| token.position));
                self.found[uses[0].term as usize].push(row, uses.len() as u32, length, &positions);
            }
        });
    }

    /// The totals of all rows added, and the rows that use each term.
    pub fn finish(self) -> (Totals, Vec<TermRows>) {
        (self.totals, self.found.into_iter().map(TermRowsBuilder::finish).collect())
    }
}
