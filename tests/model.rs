//! Random writes of every kind, resends, jobs, reshardings, restarts and commits by stock Lance, after which every read
//! and the change feed must agree with a plain map. `PENNON_SEEDS=100..200` runs other seeds.

use arrow::array::RecordBatchIterator;
use lance::dataset::optimize::compact_files;
use pennon::error::Error;
use pennon::format::wal::Origin;
use pennon::shard::Sequence;
use pennon::table::{Definition, Job, PATIENCE};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::kit::model::{Changed, Model, Write};
use crate::kit::*;

const STEPS: usize = 120;

struct Trial {
    random: StdRng,
    model: Model,
    has_sequence: bool,
    /// Each one's number is its position.
    sent: Vec<Write>,
    /// If the table has a feed: how far it has been read, and the changes since.
    feed: Option<(String, Vec<Changed>)>,
}

impl Trial {
    /// Streams some new writes, after sending some old ones again. Most are decided before the first is durable.
    async fn write(&mut self, docs: &Docs, step: usize) {
        let first = self.sent.len().saturating_sub(self.random.random_range(0..3));
        for _ in 0..self.random.random_range(1..5) {
            let write = Write::any(&mut self.random, self.has_sequence.then_some(step as i64 / 8));
            let changes = self.model.apply(&write);
            self.feed.iter_mut().for_each(|(_, unread)| unread.extend(changes.clone()));
            self.sent.push(write);
        }
        let (sequence, mut pending) = (Sequence::default(), Vec::new());
        for (number, write) in (0..).zip(&self.sent).skip(first) {
            let (batch, origin) = (docs.table.route(write.change()).unwrap(), Origin::default());
            let origin = Origin { producer: "p".into(), number, ..origin };
            pending.push((write, docs.table.submit(batch, origin, &sequence, PATIENCE).await.unwrap()));
        }
        for (write, pending) in pending {
            let outcome = pending.wait().await.unwrap();
            assert_eq!(outcome.applied + outcome.skipped + outcome.duplicates, write.ids().len(), "{write:?}");
        }
    }

    async fn check(&mut self, docs: &Docs) {
        let all = self.model.rows();
        assert_eq!(docs.scan(None).await, all);
        let wanted = oracle::distinct_ids(&mut self.random);
        assert_eq!(docs.get(&wanted).await, Vec::from_iter(all.iter().filter(|row| wanted.contains(&row.id)).cloned()));
        oracle::check_reads(&mut self.random, &docs.snapshot().await, &all).await.unwrap();
        assert_eq!(docs.table.last_applied("p").await.unwrap(), (self.sent.len() as u64).checked_sub(1));
        if self.random.random_bool(0.3) {
            self.check_feed(docs).await;
        }
    }

    async fn check_feed(&mut self, docs: &Docs) {
        let Some((cursor, unread)) = self.feed.take() else { return };
        let request = feed::request(&docs.table, Some(&cursor)).await.unwrap();
        let (changes, cursor) = feed::read(&docs.table, request).await.unwrap();
        assert_eq!(feed::by_key(changes), feed::by_key(unread));
        self.feed = Some((cursor, Vec::new()));
    }

    /// Merges everything, checks that stock Lance alone reads it, and lets stock Lance commit.
    async fn let_stock_lance_in(&mut self, docs: &Docs, location: &str) {
        docs.run(Job::Compact).await;
        self.check_feed(docs).await;
        let mut stock = lance::Dataset::open(location).await.unwrap();
        assert_eq!(read_with_stock_lance(&stock).await, self.model.rows());

        let ids = oracle::some_ids(&mut self.random);
        // Stock Lance knows nothing of sequences.
        let write = match self.random.random_range(0..3) {
            0 if !self.has_sequence => {
                let rows = Vec::from_iter(ids.into_iter().map(|id| oracle::random_row(&mut self.random, id)));
                let batch = Row::batch(&rows);
                stock.append(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), None).await.unwrap();
                Some(Write::Upsert(rows))
            }
            1 if !self.has_sequence => {
                stock.delete("text = 'owl'").await.unwrap();
                Some(Write::DeleteWithText("owl".into()))
            }
            // It may lose the race to the node's own compaction.
            _ => match compact_files(&mut stock, Default::default(), None).await {
                Ok(_) | Err(lance::Error::RetryableCommitConflict { .. }) => None,
                Err(error) => panic!("{error}"),
            },
        };
        docs.run(Job::Compact).await;
        let Some(write) = write else { return };
        let changes = self.model.apply(&write);
        if let Some((cursor, _)) = &mut self.feed {
            let read = docs.table.changes(feed::request(&docs.table, Some(cursor)).await.unwrap()).await;
            assert!(changes.is_empty() || matches!(read, Err(Error::Expired(_))), "the feed has a silent gap");
            *cursor = docs.table.cursors().await.unwrap().1;
        }
    }
}

async fn run(seed: u64) {
    let folder = tempfile::tempdir().unwrap();
    let location = folder.path().join("docs.lance").display().to_string();
    let (mut random, has_sequence, has_feed) = (StdRng::seed_from_u64(seed), seed & 2 > 0, seed & 4 > 0);
    let mut world = World::in_folder(folder.path());
    world.settings.memtable_rows = random.random_range(10..200);
    world.settings.maintain = seed & 1 > 0;
    let definition = Definition {
        shards: random.random_range(1..4),
        sequence: has_sequence.then(|| "price".into()),
        options: if has_feed { feed::options() } else { Default::default() },
        ..definition()
    };
    let mut docs = world.node().create(definition).await.unwrap();
    let feed = docs.table.cursors().await.ok().map(|(earliest, _)| (earliest, Vec::new()));
    assert_eq!(feed.is_some(), has_feed);
    let model = if has_sequence { Model::with_sequence() } else { Model::default() };
    let mut trial = Trial { random, model, has_sequence, sent: Vec::new(), feed };

    for step in 0..STEPS {
        let choice = trial.random.random_range(0..100);
        println!("seed {seed}, step {step}, choice {choice}");
        match choice {
            0..61 => trial.write(&docs, step).await,
            61..65 => docs.reshard(trial.random.random_range(1..5)).await,
            65..73 => drop(docs.run(Job::Flush).await),
            73..79 => drop(docs.run(Job::Compact).await),
            79..83 => drop(docs.optimize().await),
            83..88 => trial.let_stock_lance_in(&docs, &location).await,
            88..91 => {
                docs.node.catalog.close().await;
                docs = world.open().await;
            }
            _ => {
                // Half of the crashes come in the middle of a job, at one of its puts.
                if trial.random.random() {
                    let part = *[GENERATION, SHARD_MANIFEST, NOTES, "/data/", "/_indices/", "/_versions/"]
                        .choose(&mut trial.random)
                        .unwrap();
                    let fault = *[Fault::Stall, Fault::StallReply].choose(&mut trial.random).unwrap();
                    let stall = docs.node.faults.once(Op::Put, part, fault);
                    let shards = trial.random.random_bool(0.3).then(|| trial.random.random_range(1..5));
                    tokio::select! {
                        () = stall.met() => {}
                        _ = docs.optimize(), if shards.is_none() => {}
                        _ = docs.node.catalog.reshard("docs", shards.unwrap_or(1), None), if shards.is_some() => {}
                    }
                }
                docs = world.crash(docs).await;
            }
        }
        // Some writes go unread, so that masks have several to catch up on.
        if trial.random.random_bool(0.7) {
            trial.check(&docs).await;
        }
    }
    trial.check_feed(&docs).await;
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
    docs.node.catalog.close().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn every_read_agrees_with_a_plain_map() {
    for seed in oracle::seeds(0..8) {
        run(seed).await;
    }
}
