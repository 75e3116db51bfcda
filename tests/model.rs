//! Random writes, jobs, restarts and commits by stock Lance, after which every read must agree with
//! a plain map and exhaustive search. `PENNON_SEEDS=100..200` runs other seeds.

use std::collections::BTreeMap;
use std::ops::Range;

use arrow::array::RecordBatchIterator;
use futures::TryStreamExt;
use lance::dataset::optimize::compact_files;
use pennon::runtime::Runtimes;
use pennon::table::{Definition, Job};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::kit::*;

const STEPS: usize = 120;
/// Few keys and words, so that versions collide. The tokenizer leaves these words as they are.
const KEYS: i64 = 60;
const WORDS: [&str; 6] = ["red", "green", "fox", "owl", "run", "sleep"];

type Predicate<'a> = &'a dyn Fn(&Row) -> bool;

struct Model {
    random: StdRng,
    rows: BTreeMap<i64, Row>,
}

impl Model {
    fn maybe<T>(&mut self, value: impl FnOnce(&mut StdRng) -> T) -> Option<T> {
        self.random.random_bool(0.9).then(|| value(&mut self.random))
    }

    fn some_ids(&mut self) -> Vec<i64> {
        (0..self.random.random_range(1..15)).map(|_| self.random.random_range(0..KEYS)).collect()
    }

    /// Makes up rows, and takes them as written.
    fn upsert(&mut self, ids: Vec<i64>) -> Vec<Row> {
        let rows = ids.into_iter().map(|id| Row {
            id,
            price: self.maybe(|random| random.random_range(0..20)),
            text: self.maybe(|random| words(random, 6)),
            vector: self.maybe(point),
        });
        let rows: Vec<_> = rows.collect();
        self.rows.extend(rows.iter().map(|row| (row.id, row.clone())));
        rows
    }

    async fn check(&mut self, docs: &Docs) {
        let all: Vec<Row> = self.rows.values().cloned().collect();
        assert_eq!(docs.scan(None).await, all);
        assert_eq!(docs.count(None).await, all.len());
        let mut wanted = self.some_ids();
        wanted.sort();
        wanted.dedup();
        assert_eq!(docs.get(&wanted).await, Vec::from_iter(wanted.iter().filter_map(|id| self.rows.get(id).cloned())));

        let bound = self.random.random_range(0..20);
        let filters: [(String, Predicate<'_>); 4] = [
            ("true".into(), &|_| true),
            (format!("price < {bound}"), &|row| row.price.is_some_and(|price| price < bound)),
            (format!("NOT (price = {bound})"), &|row| row.price.is_some_and(|price| price != bound)),
            (format!("price IS NULL OR id > {bound}"), &|row| row.price.is_none() || row.id > bound),
        ];
        let (sql, passes) = filters.choose(&mut self.random).unwrap();
        let passing: Vec<Row> = all.iter().filter(|row| passes(row)).cloned().collect();
        assert_eq!(docs.scan(Some(sql)).await, passing, "{sql}");
        assert_eq!(docs.count(Some(sql)).await, passing.len(), "{sql}");
        let (filter, limit) = (Some(&sql[..]).filter(|&sql| sql != "true"), self.random.random_range(1..20));

        let [x, y] = point(&mut self.random);
        let distance = |row: &Row| row.vector.map(|vector| (row.id, (vector[0] - x).powi(2) + (vector[1] - y).powi(2)));
        assert_best(
            docs.nearest([x, y], limit, filter).await,
            passing.iter().filter_map(distance).collect(),
            limit,
            1.0,
        );

        let query: Vec<&str> = WORDS.sample(&mut self.random, 2).copied().collect();
        let scores = passing.iter().filter_map(|row| Some((row.id, bm25(&query, row, &all)?)));
        assert_best(docs.matching(&query.join(" "), limit, filter).await, scores.collect(), limit, -1.0);
    }
}

fn point(random: &mut StdRng) -> [f32; 2] {
    [random.random_range(-10.0..10.0), random.random_range(-10.0..10.0)]
}

fn words(random: &mut StdRng, at_most: usize) -> String {
    let words: Vec<_> = (0..random.random_range(1..=at_most)).map(|_| *WORDS.choose(random).unwrap()).collect();
    words.join(" ")
}

fn bm25(query: &[&str], row: &Row, all: &[Row]) -> Option<f32> {
    let corpus: Vec<Vec<&str>> = all.iter().filter_map(|row| Some(row.text.as_ref()?.split(' ').collect())).collect();
    let mean_length = corpus.iter().map(Vec::len).sum::<usize>() as f32 / corpus.len() as f32;
    let text: Vec<&str> = row.text.as_ref()?.split(' ').collect();
    let score = |word: &&str| {
        let holders = corpus.iter().filter(|text| text.contains(word)).count() as f32;
        let count = text.iter().filter(|found| *found == word).count() as f32;
        let rarity = (1.0 + (corpus.len() as f32 - holders + 0.5) / (holders + 0.5)).ln();
        rarity * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * text.len() as f32 / mean_length))
    };
    query.iter().any(|word| text.contains(word)).then(|| query.iter().map(score).sum())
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

/// Merges everything, checks that stock Lance alone reads it, and lets stock Lance commit.
async fn let_stock_lance_in(model: &mut Model, docs: &Docs, location: &str) {
    docs.run(Job::Compact).await;
    let mut stock = lance::Dataset::open(location).await.unwrap();
    let batches: Vec<_> = stock.scan().try_into_stream().await.unwrap().try_collect().await.unwrap();
    let mut read: Vec<Row> = batches.iter().flat_map(Row::all_of).collect();
    read.sort_by_key(|row| row.id);
    assert_eq!(read, Vec::from_iter(model.rows.values().cloned()));

    match model.random.random_range(0..3) {
        0 => {
            let ids = model.some_ids();
            let batch = Row::batch(&model.upsert(ids));
            stock.append(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), None).await.unwrap();
        }
        1 => {
            let price = model.random.random_range(0..20);
            stock.delete(&format!("price = {price}")).await.unwrap();
            model.rows.retain(|_, row| row.price != Some(price));
        }
        // It may lose the race to the node's own compaction.
        _ => match compact_files(&mut stock, Default::default(), None).await {
            Ok(_) | Err(lance::Error::RetryableCommitConflict { .. }) => {}
            Err(error) => panic!("{error}"),
        },
    }
    docs.run(Job::Compact).await;
}

async fn run(seed: u64) {
    let folder = tempfile::tempdir().unwrap();
    let location = folder.path().join("docs.lance").display().to_string();
    let mut model = Model { random: StdRng::seed_from_u64(seed), rows: BTreeMap::new() };
    let mut world = World::in_folder(folder.path());
    world.runtimes = Runtimes::seeded(model.random.random());
    world.settings.memtable_rows = model.random.random_range(5..100);
    world.settings.maintain = seed % 2 == 1;
    let shards = model.random.random_range(1..4);
    let mut docs = world.node().create(Definition { shards, ..definition() }).await.unwrap();

    for step in 0..STEPS {
        let choice = model.random.random_range(0..100);
        println!("seed {seed}, step {step}, choice {choice}");
        match choice {
            0..50 => {
                let ids = model.some_ids();
                docs.upsert(&model.upsert(ids)).await;
            }
            50..65 => {
                let ids = model.some_ids();
                model.rows.retain(|id, _| !ids.contains(id));
                docs.delete(&ids).await;
            }
            65..73 => drop(docs.run(Job::Flush).await),
            73..79 => drop(docs.run(Job::Compact).await),
            79..83 => drop(docs.optimize().await),
            83..88 => let_stock_lance_in(&mut model, &docs, &location).await,
            88..91 => {
                docs.node.catalog.close().await;
                docs = world.open().await;
            }
            _ => {
                // Half of the crashes come in the middle of a job, at one of its puts.
                if model.random.random() {
                    let part = *[GENERATION, SHARD_MANIFEST, "/data/", "/_indices/", "/_versions/"]
                        .choose(&mut model.random)
                        .unwrap();
                    let fault = *[Fault::Stall, Fault::StallReply].choose(&mut model.random).unwrap();
                    let stall = docs.node.faults.once(Op::Put, part, fault);
                    tokio::select! {
                        () = stall.met() => {}
                        _ = docs.optimize() => {}
                    }
                }
                docs = world.crash(docs).await;
            }
        }
        // Some writes go unread, so that masks have several to catch up on.
        if model.random.random_bool(0.7) {
            model.check(&docs).await;
        }
    }
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
    docs.node.catalog.close().await;
}

fn seeds() -> Range<u64> {
    let asked = std::env::var("PENNON_SEEDS").unwrap_or("0..8".into());
    let (start, end) = asked.split_once("..").expect("PENNON_SEEDS is a range, such as 0..8");
    start.parse().unwrap()..end.parse().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_agrees_with_a_plain_map() {
    for seed in seeds() {
        run(seed).await;
    }
}
