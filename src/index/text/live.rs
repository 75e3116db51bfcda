//! A memtable's text index: a short stack of immutable runs.
//!
//! An append makes a run, and small runs are merged into larger ones. A snapshot is the list of runs,
//! so a search shares nothing that the writer changes, and no space is set aside for rows to come.

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;

use super::analyzer::Analyzer;
use super::lengths::Totals;
use super::postings::List;
use super::run::{self, Pending, Run};
use super::terms::Terms;
use super::tokenizer::{Tokenizer, for_each_text, is_text};
use crate::error::{Error, Result};
use crate::index::Bits;
use crate::schema::TextOptions;

/// Runs are merged once the result would be this many times the first of them.
const GROWTH: usize = 4;
/// A run of this size is merged no more, which bounds the time that a merge adds to one append.
const FULL_RUN: usize = 1 << 18;

pub struct LiveText {
    tokenizer: Tokenizer,
    runs: Arc<[Arc<Run>]>,
    /// Scratch space with a slot for each term.
    counts: Vec<u32>,
}

/// The rows that had been appended at some moment.
#[derive(Clone)]
pub struct TextSnapshot(Arc<[Arc<Run>]>);

impl LiveText {
    pub fn new(options: &TextOptions, column: &DataType) -> Result<Self> {
        if !is_text(column) {
            return Err(Error::Invalid(format!("a text index needs strings or lists of strings, not {column}")));
        }
        let analyzer = Analyzer::of(options)?;
        Ok(Self { tokenizer: Tokenizer::new(&analyzer), runs: Arc::new([]), counts: Vec::new() })
    }

    pub fn append(&mut self, values: &ArrayRef) {
        let mut pending = self.pending();
        for_each_text(values, &mut |text| {
            let Pending { first_term, new_terms, tokens, lengths, .. } = &mut pending;
            let before = tokens.len();
            if let Some(text) = text {
                let mut number =
                    |term: &str| number(&self.runs, term).unwrap_or_else(|| *first_term + new_terms.find_or_add(term));
                self.tokenizer.tokenize(text, &mut number, tokens);
            }
            lengths.push((tokens.len() - before) as u32);
            if tokens.len() >= FULL_RUN {
                self.push(std::mem::take(&mut pending));
                pending = self.pending();
            }
        });
        if !pending.lengths.is_empty() {
            self.push(pending);
        }
    }

    pub fn snapshot(&self) -> TextSnapshot {
        TextSnapshot(self.runs.clone())
    }

    pub fn bytes(&self) -> usize {
        self.snapshot().bytes() + self.tokenizer.bytes() + self.counts.capacity() * size_of::<u32>()
    }

    fn pending(&self) -> Pending {
        self.runs.last().map(|run| run.successor()).unwrap_or_default()
    }

    fn push(&mut self, pending: Pending) {
        let mut runs = self.runs.to_vec();
        runs.push(Arc::new(Run::invert(pending, &mut self.counts)));
        let (mut size, mut merge_from) = (0, None);
        for (at, run) in runs.iter().enumerate().rev() {
            size += run.size();
            if run.size() >= FULL_RUN && at + 1 < runs.len() {
                break;
            } else if size >= GROWTH * run.size() {
                merge_from = Some(at);
            }
        }
        if let Some(at) = merge_from {
            let merged = Run::merge(&runs.split_off(at));
            runs.push(Arc::new(merged));
        }
        self.runs = runs.into();
    }
}

impl TextSnapshot {
    pub fn totals(&self, live: &Arc<Bits>) -> Totals {
        let mut totals = Totals::default();
        self.0.iter().for_each(|run| totals += run.lengths.totals(live));
        totals
    }

    /// For each stretch of rows that uses any of the terms, in order, a list for each term.
    pub fn lists(&self, terms: &Terms) -> impl Iterator<Item = Vec<List>> {
        let numbers: Vec<_> = terms.iter().map(|(term, _)| number(&self.0, term)).collect();
        let lists = move |run: &Arc<Run>| -> Vec<List> {
            numbers.iter().map(|number| number.and_then(|number| run.list(number)).unwrap_or_default()).collect()
        };
        self.0.iter().map(lists).filter(|lists| lists.iter().any(|list| !list.is_empty()))
    }

    /// How many terms each row has.
    pub fn lengths(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|run| run.lengths.values()).copied()
    }

    /// Visits every term in the order of first use, with its lists in row order.
    pub fn for_each_term<'a>(&'a self, mut visit: impl FnMut(&'a str, &[List])) {
        // A term is numbered only when a row uses it, so the numbers have no gaps.
        let mut terms = self.0.iter().flat_map(|run| run.new_terms.iter());
        let mut lists = Vec::new();
        run::for_each_term(&self.0, |_, ranges| {
            lists.clear();
            lists.extend(ranges.iter().map(|(postings, range)| List::new(postings, range.clone())));
            visit(terms.next().expect("every number has a term"), &lists);
        });
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|run| run.bytes()).sum()
    }
}

fn number(runs: &[Arc<Run>], term: &str) -> Option<u32> {
    runs.iter().find_map(|run| run.number(term))
}
