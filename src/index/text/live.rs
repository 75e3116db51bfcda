//! A memtable's text index: a short stack of immutable runs.
//!
//! An append makes a run, and small runs give way to larger ones. A snapshot is the list of runs, so
//! a search shares only the numbering of terms with the writer, and no space is set aside for rows to come.

use std::hint::black_box;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use parking_lot::RwLock;

use super::analyzer::Analyzer;
use super::census::Census;
use super::postings::List;
use super::run::{self, Piece, Run};
use super::terms::Terms;
use super::tokenizer::{Tokenized, Tokenizer, for_each_text, is_text};
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::schema::TextOptions;

/// Runs are replaced by one once that would be this many times the first of them.
const GROWTH: usize = 4;
/// A run of this many tokens and rows is never replaced, which bounds the time that one append can take.
const FULL_RUN: usize = 1 << 18;
/// A large append is cut at this many words, of which filters seldom drop half.
const MOST_WORDS: usize = 2 * FULL_RUN;

pub struct LiveText {
    tokenizer: Box<Tokenizer>,
    index: TextSnapshot,
    /// What the last runs, which are not full, were made from. Most lists are so short that sorting these
    /// tokens again is faster than joining the runs' lists.
    open: Tokenized,
    /// Where each of those runs starts in `open`: its row, and its token.
    open_runs: Vec<(usize, usize)>,
    /// Scratch space with a slot for each term.
    counts: Vec<u32>,
}

/// The rows that had been appended at some moment.
#[derive(Clone, Default)]
pub struct TextSnapshot {
    runs: Arc<[Arc<Run>]>,
    /// It may have later rows' terms too. The writer locks it for one term at a time.
    terms: Arc<RwLock<Vocabulary>>,
}

impl LiveText {
    pub fn new(options: &TextOptions, column: &DataType) -> Result<Self> {
        if !is_text(column) {
            return Err(Error::Invalid(format!("a text index needs strings or lists of strings, not {column}")));
        }
        let (index, open, open_runs, counts) = Default::default();
        Ok(Self { tokenizer: Tokenizer::new(&*Analyzer::of(options)?).into(), index, open, open_runs, counts })
    }

    pub fn append(&mut self, values: &ArrayRef) {
        for_each_text(values, &mut |text| {
            if self.tokenizer.add(text) >= MOST_WORDS {
                self.make_run();
            }
        });
        self.make_run();
    }

    pub fn snapshot(&self) -> TextSnapshot {
        self.index.clone()
    }

    pub fn bytes(&self) -> usize {
        let scratch = size_of::<u32>() * (self.counts.capacity() + self.open.lengths.capacity());
        self.index.bytes() + self.tokenizer.bytes() + scratch + 2 * size_of::<u32>() * self.open.tokens.capacity()
    }

    /// Of the rows that the tokenizer holds, and those of the runs that it replaces.
    fn make_run(&mut self) {
        let new = self.tokenizer.take(|term| self.index.terms.write().find_or_add(term));
        if new.lengths.is_empty() {
            return;
        }
        let end_row = self.index.rows() + new.lengths.len() as u32;
        self.open_runs.push((self.open.lengths.len(), self.open.tokens.len()));
        self.open.lengths.extend(new.lengths);
        self.open.tokens.extend(new.tokens);

        let size = self.open.lengths.len() + self.open.tokens.len();
        let size_from = |at: usize| self.open_runs.get(at).map_or(0, |(row, token)| size - row - token);
        let is_outgrown =
            |&at: &usize| size >= FULL_RUN || size_from(at) >= GROWTH * (size_from(at) - size_from(at + 1));
        let last = self.open_runs.len() - 1;
        let first = (0..last).find(is_outgrown).unwrap_or(last);

        let (row, token) = self.open_runs[first];
        let (lengths, tokens) = (&self.open.lengths[row..], &self.open.tokens[token..]);
        self.counts.resize(self.index.terms.read().len() as usize, 0);
        let run = Run::invert(end_row - lengths.len() as u32, lengths, tokens, &mut self.counts);
        let kept = &self.index.runs[..self.index.runs.len() - (last - first)];
        self.index.runs = kept.iter().cloned().chain([Arc::new(run)]).collect();
        self.open_runs.truncate(first + 1);
        if size >= FULL_RUN {
            (self.open, self.open_runs) = Default::default();
        }
    }
}

impl TextSnapshot {
    /// For each stretch of rows in order, its census and a list for each term.
    pub fn lists(&self, terms: &Terms) -> impl Iterator<Item = (&Arc<Census>, Vec<List>)> {
        let numbers = Vec::from_iter(terms.iter().map(|(term, _)| self.terms.read().find(term).unwrap_or(u32::MAX)));
        // Each step waits for memory, so it is taken in all runs before the next, and the waits overlap.
        let pairs = || self.runs.iter().flat_map(|run| numbers.iter().map(move |&term| (run, term)));
        let buckets = Vec::from_iter(pairs().map(|(run, term)| run.bucket(term)));
        black_box(buckets.iter().filter_map(|bucket| bucket.first()).fold(0, |any, start| any | start.term));
        let lists = Vec::from_iter(pairs().zip(buckets).map(|((run, term), bucket)| run.list(term, bucket)));
        lists.iter().for_each(List::fetch_ends);
        let (mut lists, terms) = (lists.into_iter(), numbers.len());
        self.runs.iter().map(move |run| (&run.census, lists.by_ref().take(terms).collect()))
    }

    /// How many terms each row has.
    pub fn lengths(&self) -> impl Iterator<Item = u32> {
        let runs = self.runs.iter().map(|run| &run.census.lengths);
        runs.flat_map(|lengths| lengths.rows().map(|offset| lengths.get(offset)))
    }

    /// Visits every term in the order of first use, with its postings in row order. An append would wait for it.
    pub fn for_each_term(&self, mut visit: impl FnMut(&str, &[Piece])) {
        let terms = self.terms.read();
        run::for_each_term(&self.runs, terms.len(), |term, pieces| visit(terms.get(term), pieces));
    }

    pub fn bytes(&self) -> usize {
        self.runs.iter().map(|run| run.bytes()).sum::<usize>() + self.terms.read().bytes()
    }

    fn rows(&self) -> u32 {
        self.runs.last().map_or(0, |run| run.census.lengths.rows().end)
    }
}
