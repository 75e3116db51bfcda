//! A query as one column's analyzer reads it, and which rows match it.

use std::ops::Range;

use lance_tokenizer::TokenStream;

use super::analyzer::Analyzer;
use super::bm25::Statistics;
use super::phrase::{Phrase, has_order};
use super::postings::List;
use super::search::{Search, Weighted};
use super::tokenizer::Token;
use super::top::Place;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};
use crate::index::{Bits, RowId};

/// The most terms that a query may have.
const MAX_TERMS: usize = 4096;
/// The most postings that one step of a search can meet, if every row has every term.
const POSTINGS_PER_STEP: usize = 1 << 22;

/// A stretch of a query's text.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Clause<'a> {
    Words(&'a str),
    Phrase(&'a str),
}

/// Some rows of one fragment to search.
pub struct Stretch<'a> {
    pub source: usize,
    pub fragment: u32,
    pub allowed: &'a Bits,
    /// One for each term.
    pub lists: &'a [List],
    /// The same with positions, though they need only hold the phrase candidates.
    pub placed: &'a [List],
}

pub struct Terms {
    /// Repeats included.
    count: usize,
    terms: Vocabulary,
    /// How often each term stands outside a phrase. As in Lance, it scores that many times.
    loose: Vec<u32>,
    placed: Vec<bool>,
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
        let (mut loose, mut placed) = (vec![0; terms.len() as usize], vec![false; terms.len() as usize]);
        words.iter().for_each(|token| loose[token.term as usize] += 1);
        phrases
            .iter()
            .filter(|phrase| has_order(phrase))
            .flatten()
            .for_each(|token| placed[token.term as usize] = true);
        Ok(Self { count, terms, loose, placed, phrases, all })
    }

    /// The distinct terms, each with whether its positions are needed. Lists are given in this order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, bool)> {
        self.terms.iter().zip(self.placed.iter().copied())
    }

    pub fn needs_positions(&self) -> bool {
        self.phrases.iter().any(|phrase| has_order(phrase))
    }

    pub(super) fn number(&self, term: &str) -> Option<u32> {
        self.terms.find(term)
    }

    /// The allowed rows that have all the terms of some phrase, in whatever order.
    pub fn phrase_candidates(&self, lists: &[List], allowed: &Bits) -> Bits {
        let mut rows = Bits::default();
        for phrase in &self.phrases {
            Phrase::new(phrase, lists).for_each_candidate(allowed, 0..u32::MAX, |_, offset| rows.insert(offset));
        }
        rows
    }

    /// Cuts a stretch into ranges of rows, so that a search of one takes bounded time and memory.
    pub fn steps(&self, stretch: &Stretch) -> impl Iterator<Item = Range<u32>> + use<> {
        let ends = stretch.lists.iter().filter_map(|list| list.entries().first().zip(list.entries().last()));
        let rows = ends.map(|(first, last)| first.offset..last.offset + 1);
        let rows = rows.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let width = POSTINGS_PER_STEP / self.count.max(1);
        rows.step_by(width).map(move |start| start..start.saturating_add(width as u32))
    }

    /// Offers the matches among some of a stretch's rows to `search`.
    pub fn search(&self, stretch: &Stretch, rows: Range<u32>, statistics: &Statistics, search: &mut Search) {
        let bm25 = search.bm25;
        let weight = |term: usize| bm25.weight(statistics.rows_with[term]);
        let mut scoring = Vec::with_capacity(self.count);
        for (term, &times) in self.loose.iter().enumerate().filter(|(_, times)| **times > 0) {
            scoring.push(Weighted { list: stretch.lists[term].within(&rows), weight: weight(term) * times as f32 });
        }
        // A phrase scores as its terms do, in the rows that have it.
        let needs_all = self.all || scoring.len() + self.phrases.len() == 1;
        let mut phrases = Vec::from_iter(self.phrases.iter().map(|tokens| Phrase::new(tokens, stretch.placed)));
        for (tokens, phrase) in self.phrases.iter().zip(&mut phrases) {
            let lists = match needs_all {
                true => tokens.iter().map(|token| stretch.lists[token.term as usize].within(&rows)).collect(),
                false => phrase.narrowed(stretch.allowed, rows.clone()),
            };
            let weighted = |(token, list): (&Token, _)| Weighted { list, weight: weight(token.term as usize) };
            scoring.extend(tokens.iter().zip(lists).map(weighted));
        }
        let first = Place { source: stretch.source, row: RowId::new(stretch.fragment, 0) };
        match needs_all {
            true => search.all(first, stretch.allowed, &scoring, |row| phrases.iter_mut().all(|it| it.is_in(row))),
            false => search.any(first, stretch.allowed, &scoring),
        }
    }
}
