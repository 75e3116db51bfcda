//! Random writes, jobs, restarts and commits by stock Lance, after which every read must agree with
//! a plain map and exhaustive search. `PENNON_SEEDS=100..200` runs other seeds.

use std::collections::BTreeMap;

use arrow::array::RecordBatchIterator;
use lance::dataset::optimize::compact_files;
use pennon::table::{Definition, Job};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::kit::*;

const STEPS: usize = 120;

struct Model {
    random: StdRng,
    rows: BTreeMap<i64, Row>,
}

impl Model {
    fn some_ids(&mut self) -> Vec<i64> {
        oracle::some_ids(&mut self.random)
    }

    /// Makes up rows, and takes them as written.
    fn upsert(&mut self, ids: Vec<i64>) -> Vec<Row> {
        let rows: Vec<_> = ids.into_iter().map(|id| oracle::random_row(&mut self.random, id)).collect();
        self.rows.extend(rows.iter().map(|row| (row.id, row.clone())));
        rows
    }

    async fn check(&mut self, docs: &Docs) {
        let all: Vec<Row> = self.rows.values().cloned().collect();
        assert_eq!(docs.scan(None).await, all);
        let wanted = oracle::distinct_ids(&mut self.random);
        assert_eq!(docs.get(&wanted).await, Vec::from_iter(wanted.iter().filter_map(|id| self.rows.get(id).cloned())));
        oracle::check_reads(&mut self.random, &docs.snapshot().await, &all).await.unwrap();
    }
}

/// Merges everything, checks that stock Lance alone reads it, and lets stock Lance commit.
async fn let_stock_lance_in(model: &mut Model, docs: &Docs, location: &str) {
    docs.run(Job::Compact).await;
    let mut stock = lance::Dataset::open(location).await.unwrap();
    assert_eq!(read_with_stock_lance(&stock).await, Vec::from_iter(model.rows.values().cloned()));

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

#[tokio::test(flavor = "multi_thread")]
async fn every_read_agrees_with_a_plain_map() {
    for seed in oracle::seeds(0..8) {
        run(seed).await;
    }
}
