//! An immutable index of consecutive rows of a memtable: how one is made, and how several become one.

use std::ops::Range;
use std::sync::Arc;

use super::lengths::Lengths;
use super::postings::{List, Postings};
use super::tokenizer::Token;
use super::vocabulary::Vocabulary;

/// Rows that have been tokenised and are in no run yet.
#[derive(Default)]
pub(super) struct Pending {
    pub first_row: u32,
    pub first_term: u32,
    /// The terms that no earlier row used, numbered from `first_term`.
    pub new_terms: Vocabulary,
    pub tokens: Vec<Token>,
    /// How many of `tokens` each row has.
    pub lengths: Vec<u32>,
}

pub(super) struct Run {
    first_row: u32,
    first_term: u32,
    pub new_terms: Vocabulary,
    /// The terms used, in ascending order.
    terms: Vec<u32>,
    /// Where each term's list starts, and then where the last ends.
    starts: Vec<u32>,
    postings: Arc<Postings>,
    pub lengths: Lengths,
    tokens: usize,
}

impl Run {
    /// A counting sort of the tokens by term. `counts` is all zeros before and after.
    pub(super) fn invert(pending: Pending, counts: &mut Vec<u32>) -> Self {
        let Pending { first_row, first_term, new_terms, tokens, lengths } = pending;
        counts.resize((first_term + new_terms.len()) as usize, 0);
        let mut terms = vec![0; tokens.len()];
        let mut distinct = 0;
        for token in &tokens {
            let count = &mut counts[token.term as usize];
            terms[distinct] = token.term;
            distinct += usize::from(*count == 0);
            *count += 1;
        }
        terms.truncate(distinct);
        terms.shrink_to_fit();
        terms.sort_unstable();

        let mut next = 0;
        for &term in &terms {
            next += std::mem::replace(&mut counts[term as usize], next);
        }
        let (mut rows, mut positions) = (vec![0; tokens.len()], vec![0; tokens.len()]);
        let mut rest = tokens.iter();
        for (row, &length) in (0u32..).zip(&lengths) {
            for token in rest.by_ref().take(length as usize) {
                let slot = &mut counts[token.term as usize];
                (rows[*slot as usize], positions[*slot as usize]) = (row, token.position);
                *slot += 1;
            }
        }

        let mut postings = Postings::with_capacity(tokens.len(), tokens.len());
        let mut starts = Vec::with_capacity(terms.len() + 1);
        starts.push(0);
        let mut at = 0;
        for &term in &terms {
            let end = std::mem::take(&mut counts[term as usize]) as usize;
            for uses in rows[at..end].chunk_by(|a, b| a == b) {
                let length = lengths[uses[0] as usize];
                postings.push(first_row + uses[0], uses.len() as u32, length, &positions[at..at + uses.len()]);
                at += uses.len();
            }
            starts.push(postings.len() as u32);
        }
        let (postings, lengths) = (postings.finish(), Lengths::new(first_row, lengths));
        Self { first_row, first_term, new_terms, terms, starts, postings, lengths, tokens: tokens.len() }
    }

    /// `runs` are consecutive, so a term's lists only need joining.
    pub(super) fn merge(runs: &[Arc<Self>]) -> Self {
        let tokens = runs.iter().map(|run| run.tokens).sum();
        let mut postings = Postings::with_capacity(runs.iter().map(|run| run.postings.len()).sum(), tokens);
        let (mut terms, mut starts) = (Vec::new(), vec![0]);
        for_each_term(runs, |term, lists| {
            lists.iter().for_each(|(postings_of_run, range)| postings.extend(postings_of_run, range.clone()));
            terms.push(term);
            starts.push(postings.len() as u32);
        });
        terms.shrink_to_fit();
        starts.shrink_to_fit();
        let mut new_terms = Vocabulary::default();
        for term in runs.iter().flat_map(|run| run.new_terms.iter()) {
            new_terms.add(term);
        }
        let (first_row, first_term) = (runs[0].first_row, runs[0].first_term);
        let lengths = Lengths::new(first_row, runs.iter().flat_map(|run| run.lengths.values()).copied().collect());
        Self { first_row, first_term, new_terms, terms, starts, postings: postings.finish(), lengths, tokens }
    }

    /// The rows that follow this run, with none tokenised yet.
    pub(super) fn successor(&self) -> Pending {
        let first_row = self.first_row + self.lengths.values().len() as u32;
        Pending { first_row, first_term: self.first_term + self.new_terms.len(), ..Pending::default() }
    }

    /// The number of a term that this run was the first to use.
    pub(super) fn number(&self, term: &str) -> Option<u32> {
        self.new_terms.find(term).map(|number| self.first_term + number)
    }

    pub(super) fn list(&self, term: u32) -> Option<List> {
        self.terms.binary_search(&term).ok().map(|at| List::new(&self.postings, self.range(at)))
    }

    /// What merging it costs.
    pub(super) fn size(&self) -> usize {
        self.tokens + self.lengths.values().len()
    }

    pub(super) fn bytes(&self) -> usize {
        let lists = size_of_val(&self.terms[..]) + size_of_val(&self.starts[..]) + self.postings.bytes();
        size_of::<Self>() + lists + self.new_terms.bytes() + self.lengths.bytes()
    }

    fn range(&self, at: usize) -> Range<usize> {
        self.starts[at] as usize..self.starts[at + 1] as usize
    }
}

/// Visits the terms of `runs` in ascending order, each with its lists in row order.
pub(super) fn for_each_term(runs: &[Arc<Run>], mut visit: impl FnMut(u32, &[(&Arc<Postings>, Range<usize>)])) {
    let mut cursors = vec![0; runs.len()];
    let mut lists = Vec::new();
    while let Some(&term) = runs.iter().zip(&cursors).filter_map(|(run, &at)| run.terms.get(at)).min() {
        lists.clear();
        for (run, at) in runs.iter().zip(&mut cursors).filter(|(run, at)| run.terms.get(**at) == Some(&term)) {
            lists.push((&run.postings, run.range(*at)));
            *at += 1;
        }
        visit(term, &lists);
    }
}
