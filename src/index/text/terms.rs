//! A query as one column's analyzer reads it, and which rows match it.

use lance_tokenizer::TokenStream;

use super::analyzer::Analyzer;
use super::bm25::{Bm25, Statistics};
use super::postings::List;
use super::search::{Search, Weighted, for_each_common};
use super::tokenizer::Token;
use super::top::{Place, Top};
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::index::{Bits, RowId};

/// The most terms that a query may have.
const MAX_TERMS: usize = 4096;

/// A stretch of a query's text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clause<'a> {
    Words(&'a str),
    Phrase(&'a str),
}

pub struct Terms {
    terms: Vocabulary,
    /// How often each term stands outside a phrase. As in Lance, it scores that many times.
    loose: Vec<u32>,
    in_phrase: Vec<bool>,
    /// Each has two tokens or more, in the order written.
    phrases: Vec<Vec<Token>>,
    all: bool,
}

impl Terms {
    /// A row matches if it has any of the words and phrases, or with `all`, every one.
    pub fn new(analyzer: &Analyzer, clauses: &[Clause], all: bool) -> Result<Self> {
        let mut chain = analyzer.chain();
        let (mut terms, mut words, mut phrases) = (Vocabulary::default(), Vec::new(), Vec::new());
        let mut count = 0;
        for clause in clauses {
            let (Clause::Words(text) | Clause::Phrase(text)) = clause;
            let mut stream = chain.token_stream_for_search(text);
            let mut tokens = Vec::new();
            while let Some(token) = stream.next() {
                count += 1;
                if count > MAX_TERMS {
                    return Err(Error::TooLarge(format!("a text query may have at most {MAX_TERMS} terms")));
                }
                tokens.push(Token { term: terms.find_or_add(&token.text), position: token.position as u32 });
            }
            match clause {
                Clause::Phrase(_) if tokens.len() > 1 => phrases.push(tokens),
                _ => words.extend(tokens),
            }
        }
        let (mut loose, mut in_phrase) = (vec![0; terms.len() as usize], vec![false; terms.len() as usize]);
        words.iter().for_each(|token| loose[token.term as usize] += 1);
        phrases.iter().flatten().for_each(|token| in_phrase[token.term as usize] = true);
        Ok(Self { terms, loose, in_phrase, phrases, all })
    }

    /// The distinct terms, each with whether its positions are needed. Lists are given in this order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, bool)> {
        self.terms.iter().zip(self.in_phrase.iter().copied())
    }

    pub fn has_phrases(&self) -> bool {
        !self.phrases.is_empty()
    }

    pub(super) fn number(&self, term: &str) -> Option<u32> {
        self.terms.find(term)
    }

    /// The allowed rows that have all the terms of some phrase, in whatever order.
    pub fn phrase_candidates(&self, lists: &[List], allowed: &Bits) -> Bits {
        let mut rows = Bits::default();
        for phrase in &self.phrases {
            for_each_common(&lists_of(phrase, lists), allowed, |offset, _| rows.insert(offset));
        }
        rows
    }

    /// Offers the matching rows of one fragment to `top`. `placed` are the lists with positions, which
    /// need only hold the phrase candidates.
    pub fn search(
        &self,
        (lists, placed): (&[List], &[List]),
        statistics: &Statistics,
        (source, fragment, allowed): (usize, u32, &Bits),
        top: &mut Top,
    ) {
        let bm25 = Bm25::new(statistics.totals);
        let weight = |term: usize| bm25.weight(statistics.rows_with[term]);
        let loose = self.loose.iter().enumerate().filter(|(_, times)| **times > 0);
        let mut scoring: Vec<_> = loose
            .map(|(term, &times)| Weighted { list: lists[term].clone(), weight: weight(term) * times as f32 })
            .collect();
        // A phrase scores as its terms do, in the rows that have it.
        for phrase in &self.phrases {
            let lists = with_phrase(phrase, &lists_of(phrase, placed), allowed);
            scoring.extend(
                phrase.iter().zip(lists).map(|(token, list)| Weighted { list, weight: weight(token.term as usize) }),
            );
        }
        let search = Search { bm25, allowed, first: Place { source, row: RowId::new(fragment, 0) }, top };
        if scoring.len() > 1 && self.all { search.all(&scoring) } else { search.any(&scoring) }
    }
}

fn lists_of<'a>(phrase: &[Token], lists: &'a [List]) -> Vec<&'a List> {
    phrase.iter().map(|token| &lists[token.term as usize]).collect()
}

/// Narrows each token's list to the rows where the tokens stand as far apart as in the query.
fn with_phrase(phrase: &[Token], lists: &[&List], allowed: &Bits) -> Vec<List> {
    let mut matches = Vec::new();
    for_each_common(lists, allowed, |_, entries| {
        let follows = |start: &u32| {
            (1..phrase.len()).all(|at| {
                let position = start.wrapping_add(phrase[at].position - phrase[0].position);
                lists[at].positions(entries[at]).binary_search(&position).is_ok()
            })
        };
        if lists[0].positions(entries[0]).iter().any(follows) {
            matches.extend_from_slice(entries);
        }
    });
    let narrow = |(at, list): (usize, &&List)| list.select(matches.iter().skip(at).step_by(lists.len()).copied());
    lists.iter().enumerate().map(narrow).collect()
}
