//! Random rows, and what every kind of read must say about them, worked out by exhaustive search.

use std::collections::BTreeMap;
use std::ops::Range;

use pennon::error::Result;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::{Row, Snapshot};

/// Few keys and words, so that versions collide. The tokenizer leaves these words as they are.
pub const KEYS: i64 = 60;
const WORDS: [&str; 6] = ["red", "green", "fox", "owl", "run", "sleep"];

type Predicate<'a> = &'a dyn Fn(&Row) -> bool;

/// The seeds that `PENNON_SEEDS` names, or else `usual`.
pub fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(asked) = std::env::var("PENNON_SEEDS") else { return usual };
    let (start, end) = asked.split_once("..").expect("PENNON_SEEDS is a range, such as 0..8");
    start.parse().unwrap()..end.parse().unwrap()
}

/// They may repeat.
pub fn some_ids(random: &mut StdRng) -> Vec<i64> {
    (0..random.random_range(1..15)).map(|_| random.random_range(0..KEYS)).collect()
}

/// In ascending order.
pub fn distinct_ids(random: &mut StdRng) -> Vec<i64> {
    let mut ids = some_ids(random);
    ids.sort();
    ids.dedup();
    ids
}

pub fn random_row(random: &mut StdRng, id: i64) -> Row {
    Row {
        id,
        price: random.random_bool(0.9).then(|| random.random_range(0..20)),
        text: random.random_bool(0.9).then(|| words(random, 6)),
        vector: random.random_bool(0.9).then(|| point(random)),
    }
}

/// Asks for a count, a filtered scan and a search of each index. `all` are the table's rows, in the order of their ids.
pub async fn check_reads(random: &mut StdRng, snapshot: &Snapshot, all: &[Row]) -> Result<()> {
    assert_eq!(snapshot.count(None).await?, all.len());
    let (sql, passing) = random_filter(random, all);
    assert_eq!(snapshot.scan(Some(&sql)).await?, passing, "{sql}");
    assert_eq!(snapshot.count(Some(&sql)).await?, passing.len(), "{sql}");
    let (filter, limit) = (Some(&sql[..]).filter(|&sql| sql != "true"), random.random_range(1..20));

    if snapshot.has_index_on("vector") {
        let [x, y] = point(random);
        let distance = |row: &Row| row.vector.map(|vector| (row.id, (vector[0] - x).powi(2) + (vector[1] - y).powi(2)));
        let exact = passing.iter().filter_map(distance).collect();
        assert_best(snapshot.nearest([x, y], limit, filter).await?, exact, limit, 1.0);
    }
    if snapshot.has_index_on("text") {
        let query: Vec<&str> = WORDS.sample(random, 2).copied().collect();
        let exact = bm25(&query, &passing, all);
        assert_best(snapshot.matching(&query.join(" "), limit, filter).await?, exact, limit, -1.0);
    }
    Ok(())
}

/// A filter, and the rows that pass it.
fn random_filter(random: &mut StdRng, all: &[Row]) -> (String, Vec<Row>) {
    let bound = random.random_range(0..20);
    let filters: [(String, Predicate<'_>); 4] = [
        ("true".into(), &|_| true),
        (format!("price < {bound}"), &|row| row.price.is_some_and(|price| price < bound)),
        (format!("NOT (price = {bound})"), &|row| row.price.is_some_and(|price| price != bound)),
        (format!("price IS NULL OR id > {bound}"), &|row| row.price.is_none() || row.id > bound),
    ];
    let (sql, passes) = filters.choose(random).unwrap();
    (sql.clone(), all.iter().filter(|row| passes(row)).cloned().collect())
}

fn point(random: &mut StdRng) -> [f32; 2] {
    [random.random_range(-10.0..10.0), random.random_range(-10.0..10.0)]
}

fn words(random: &mut StdRng, at_most: usize) -> String {
    let words: Vec<_> = (0..random.random_range(1..=at_most)).map(|_| *WORDS.choose(random).unwrap()).collect();
    words.join(" ")
}

/// The scores of those of `rows` that match, by the statistics of `all`.
fn bm25(query: &[&str], rows: &[Row], all: &[Row]) -> BTreeMap<i64, f32> {
    let corpus: Vec<Vec<&str>> = all.iter().filter_map(|row| Some(row.text.as_ref()?.split(' ').collect())).collect();
    let mean_length = corpus.iter().map(Vec::len).sum::<usize>() as f32 / corpus.len() as f32;
    let rarity = |word: &&str| {
        let holders = corpus.iter().filter(|text| text.contains(word)).count() as f32;
        (1.0 + (corpus.len() as f32 - holders + 0.5) / (holders + 0.5)).ln()
    };
    let rarities: Vec<_> = query.iter().map(rarity).collect();
    let score = |row: &Row| {
        let text: Vec<&str> = row.text.as_ref()?.split(' ').collect();
        let share = |(word, rarity): (&&str, &f32)| {
            let count = text.iter().filter(|found| *found == word).count() as f32;
            rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * text.len() as f32 / mean_length))
        };
        query.iter().any(|word| text.contains(word)).then(|| (row.id, query.iter().zip(&rarities).map(share).sum()))
    };
    rows.iter().filter_map(score).collect()
}

/// Each hit has its row's value, and the hits' values are the best there are. `sign` is -1 where more is better.
fn assert_best(found: Vec<(i64, f32)>, mut exact: BTreeMap<i64, f32>, limit: usize, sign: f32) {
    let mut best: Vec<f32> = exact.values().copied().collect();
    best.sort_by(|a, b| (sign * a).total_cmp(&(sign * b)));
    best.truncate(limit);
    assert_eq!(found.len(), best.len(), "{found:?} should be {best:?}");
    for (&(id, value), expected) in found.iter().zip(&best) {
        let is_close = |other: &f32| (value - other).abs() <= 1e-4 * other.abs();
        assert!(is_close(expected) && exact.remove(&id).as_ref().is_some_and(is_close), "{found:?} should be {best:?}");
    }
}
