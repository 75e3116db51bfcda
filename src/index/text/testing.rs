//! Random text, and exhaustive scoring that shares nothing with the index but Lance's tokenizer.

use std::collections::HashMap;

use lance_tokenizer::TokenStream;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Analyzer, Clause};
use crate::schema::TextOptions;

const COMMON: [&str; 16] = [
    "the",
    "red",
    "fox",
    "of",
    "Foxes",
    "running",
    "a",
    "runs",
    "café",
    "cafe",
    "wood",
    "very",
    "Straße",
    "日本語",
    "42",
    "supercalifragilisticexpialidociousandthensomemore",
];

/// `PENNON_SEED` replays a run.
pub(crate) fn random(usual: u64) -> StdRng {
    let seed = std::env::var("PENNON_SEED").map_or(usual, |seed| seed.parse().expect("the seed is a number"));
    println!("seed {seed}");
    StdRng::seed_from_u64(seed)
}

/// A few words are very common, and most are rare.
pub(crate) fn word(random: &mut StdRng) -> String {
    let rank = 2000f64.powf(random.random()) as usize - 1;
    COMMON.get(rank).map_or_else(|| format!("w{rank}"), |word| word.to_string())
}

pub(crate) fn words(random: &mut StdRng, count: usize) -> String {
    let mut text = String::new();
    for at in 0..count {
        text += if at == 0 { "" } else { [" ", " ", " ", ", ", "-", ".\n"][random.random_range(0..6)] };
        text += &word(random);
    }
    text
}

/// Some are null, some empty and a few long.
pub(crate) fn texts(random: &mut StdRng, rows: usize) -> Vec<Option<String>> {
    let text = |_| {
        let most = if random.random_ratio(1, 100) { 400 } else { 14 };
        let count = random.random_range(0..most);
        random.random_ratio(19, 20).then(|| words(random, count))
    };
    (0..rows).map(text).collect()
}

/// Each term and its position, straight from Lance.
pub(crate) fn tokens(analyzer: &Analyzer, text: &str) -> Vec<(String, usize)> {
    let (mut chain, mut tokens) = (analyzer.chain(), Vec::new());
    chain.token_stream_for_doc(text).process(&mut |token| tokens.push((token.text.clone(), token.position)));
    tokens
}

pub(crate) struct Exhaustive {
    analyzer: std::sync::Arc<Analyzer>,
    lengths: Vec<usize>,
    /// For each term, the positions in each row that has it.
    uses: HashMap<String, HashMap<usize, Vec<usize>>>,
}

impl Exhaustive {
    pub(crate) fn new<'a>(options: &TextOptions, texts: impl Iterator<Item = Option<&'a str>>) -> Self {
        let mut corpus = Self { analyzer: Analyzer::of(options).unwrap(), lengths: Vec::new(), uses: HashMap::new() };
        for (row, text) in texts.enumerate() {
            let tokens = text.map(|text| tokens(&corpus.analyzer, text)).unwrap_or_default();
            corpus.lengths.push(tokens.len());
            for (term, position) in tokens {
                corpus.uses.entry(term).or_default().entry(row).or_default().push(position);
            }
        }
        corpus
    }

    /// The score of every row that matches.
    pub(crate) fn scores(&self, clauses: &[Clause], all: bool) -> HashMap<usize, f64> {
        let mut units: Vec<Vec<(String, usize)>> = Vec::new();
        for clause in clauses {
            match clause {
                Clause::Words(text) => units.extend(tokens(&self.analyzer, text).into_iter().map(|token| vec![token])),
                Clause::Phrase(text) => {
                    units.extend(Some(tokens(&self.analyzer, text)).filter(|unit| !unit.is_empty()))
                }
            }
        }
        let rows = self.lengths.iter().filter(|length| **length > 0).count() as f64;
        let average = self.lengths.iter().sum::<usize>() as f64 / rows;
        let mut matched = HashMap::<usize, (usize, f64)>::new();
        for unit in &units {
            for (&row, starts) in self.uses.get(&unit[0].0).into_iter().flatten() {
                let has = |term: &str, at| {
                    self.uses.get(term).and_then(|rows| rows.get(&row)).is_some_and(|all| all.contains(&at))
                };
                if starts.iter().any(|start| unit.iter().all(|(term, at)| has(term, start + at - unit[0].1))) {
                    let (count, score) = matched.entry(row).or_default();
                    *count += 1;
                    for (term, _) in unit {
                        let (with, uses) = (self.uses[term].len() as f64, self.uses[term][&row].len() as f64);
                        let norm = 1.2 * (0.25 + 0.75 * self.lengths[row] as f64 / average);
                        *score += ((rows - with + 0.5) / (with + 0.5)).ln_1p() * 2.2 * uses / (uses + norm);
                    }
                }
            }
        }
        matched
            .into_iter()
            .filter(|(_, (count, _))| !all || *count == units.len())
            .map(|(row, (_, score))| (row, score))
            .collect()
    }
}
