//! Which rows have some terms as far apart as a query has them.

use std::ops::Range;

use super::postings::{List, seek};
use super::tokenizer::Token;
use crate::index::Bits;

/// N-grams all have one position, so a phrase of them asks only that a row have them all.
pub(super) fn has_order(tokens: &[Token]) -> bool {
    tokens[0].position != tokens[tokens.len() - 1].position
}

/// It is asked about rows in ascending order.
pub(super) struct Phrase<'a> {
    tokens: &'a [Token],
    /// For each token, its term's list and the place in it that has been reached.
    cursors: Vec<(&'a List, usize)>,
}

impl<'a> Phrase<'a> {
    /// `lists` has one for each of the query's terms.
    pub(super) fn new(tokens: &'a [Token], lists: &'a [List]) -> Self {
        Self { tokens, cursors: tokens.iter().map(|token| (&lists[token.term as usize], 0)).collect() }
    }

    pub(super) fn is_in(&mut self, offset: u32) -> bool {
        self.reach(offset) && self.is_in_order()
    }

    /// Visits each allowed one of `rows` that has all the terms, in whatever order. The shortest list leads.
    pub(super) fn for_each_candidate(&mut self, allowed: &Bits, rows: Range<u32>, mut visit: impl FnMut(&Self, u32)) {
        let lists = self.cursors.iter().map(|(list, _)| list.within(&rows));
        for posting in lists.min_by_key(List::len).unwrap_or_default().entries() {
            if allowed.contains(posting.offset) && self.reach(posting.offset) {
                visit(self, posting.offset);
            }
        }
    }

    /// Each token's list, with only the allowed ones of `rows` that have the phrase.
    pub(super) fn narrowed(&mut self, allowed: &Bits, rows: Range<u32>) -> Vec<List> {
        let mut places = Vec::new();
        self.for_each_candidate(allowed, rows, |phrase, _| {
            if phrase.is_in_order() {
                places.extend(phrase.cursors.iter().map(|(_, at)| *at));
            }
        });
        let of_token = |token| places.iter().skip(token).step_by(self.cursors.len()).copied();
        self.cursors.iter().enumerate().map(|(token, (list, _))| list.select(of_token(token))).collect()
    }

    /// Whether the row has every term. If so, the cursors are at it.
    fn reach(&mut self, offset: u32) -> bool {
        self.cursors.iter_mut().all(|(list, at)| {
            *at = seek(list.entries(), *at, offset);
            list.entries().get(*at).is_some_and(|posting| posting.offset == offset)
        })
    }

    fn is_in_order(&self) -> bool {
        let positions = |token: usize| self.cursors[token].0.positions(self.cursors[token].1);
        let follows = |start: &u32| {
            (1..self.tokens.len()).all(|token| {
                let position = start.wrapping_add(self.tokens[token].position - self.tokens[0].position);
                positions(token).binary_search(&position).is_ok()
            })
        };
        !has_order(self.tokens) || positions(0).iter().any(follows)
    }
}
