//! A replica shows a growing prefix of each shard's writes, whatever their owner does meanwhile, and writes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use object_store::ObjectStoreExt;
use object_store::path::Path;
use pennon::budget::Budget;
use pennon::error::{Error, Result};
use pennon::format::bucket::buckets;
use pennon::format::shard_paths::ShardPaths;
use pennon::format::wal::{MAX_ENTRY_ROWS, Writer};
use pennon::shard::Sequence;
use pennon::store::Store;
use pennon::table::{At, Catalog, Definition, Job, Table};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::kit::*;

struct Replica {
    catalog: Arc<Catalog>,
    faults: Faults,
    writes: [Rule; 2],
}

impl Replica {
    fn on(world: &World, memory: usize) -> Self {
        let faults = Faults::new(world.store.clone());
        let store = Store::new(Arc::new(faults.clone()), Budget::new(memory)).with_folders(Arc::new(faults.clone()));
        let writes = [Op::Put, Op::Delete].map(|op| faults.always(op, "", Fault::Fail));
        Self { catalog: Catalog::new(store.read_only(), world.settings, world.runtimes.clone()), faults, writes }
    }

    async fn open(world: &World) -> Self {
        let replica = Self::on(world, world.memory);
        replica.table().await.unwrap();
        replica
    }

    async fn table(&self) -> Result<Arc<Table>> {
        self.catalog.table("docs").await
    }

    async fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.table().await.unwrap()).await.unwrap()
    }

    async fn scan(&self) -> Vec<Row> {
        self.snapshot().await.scan(None).await.unwrap()
    }

    async fn fresh(&self) -> Snapshot {
        Snapshot::of(&self.table().await.unwrap().caught_up().await.unwrap()).await.unwrap()
    }

    async fn fresh_rows(&self) -> Vec<Row> {
        self.fresh().await.scan(None).await.unwrap()
    }

    async fn comes_to_show(&self, expected: &[Row]) {
        eventually("the replica shows the rows", async || self.scan().await == expected).await;
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || !self.writes.iter().any(Rule::is_in_force), "the replica wrote");
    }
}

fn entry(docs: &Docs, position: u64) -> Path {
    ShardPaths::new(&docs.table.shards().base().dataset().mem_wal_root(), docs.shard().id()).wal.path(position)
}

const SHARDS: usize = 3;

fn by_shard(rows: impl IntoIterator<Item = Row>) -> Vec<Vec<Row>> {
    let mut shards = vec![Vec::new(); SHARDS];
    for row in rows {
        shards[buckets(keys(&[row.id]).column(0), SHARDS as u32).unwrap()[0] as usize].push(row);
    }
    shards
}

async fn follow_random_steps(seed: u64) {
    println!("seed {seed}");
    let (mut random, mut world) = (StdRng::seed_from_u64(seed), World::new());
    world.settings.memtable_rows = 25;
    let mut docs = world.node().create(Definition { shards: SHARDS as u32, ..definition() }).await.unwrap();
    let replica = Replica::open(&world).await;
    let (mut model, mut tagged) = (BTreeMap::new(), None);
    // Each shard's rows after each step, and the earliest step that a read may still show of it.
    let (mut history, mut shown) = (vec![by_shard([])], [0; SHARDS]);
    let mut stall: Option<Rule> = None;
    for step in 0..80 {
        let ids = Vec::from_iter((0..random.random_range(1..20)).map(|_| random.random_range(0..60)));
        match random.random_range(0..20) {
            0 => drop(docs.run(Job::Flush).await),
            1 | 2 => drop(docs.run(Job::Compact).await),
            3 => drop(docs.run(Job::Optimize { older_than: None, retention: None }).await),
            4 => docs = world.crash(docs).await,
            5 => match tagged.take() {
                None => tagged = Some((docs.table.checkpoint().await.unwrap(), model.clone())),
                Some((version, then)) => {
                    docs.node.catalog.restore("docs", At::Version(version)).await.unwrap();
                    (docs, model) = (docs.node.open().await.unwrap(), then);
                }
            },
            6..=8 => {
                stall.take().inspect(Rule::lift);
                let (op, part) =
                    [(Op::Get, WAL), (Op::Get, GENERATION), (Op::List, "_versions"), (Op::List, "manifest")]
                        [random.random_range(0..4)];
                stall = Some(replica.faults.always(op, part, [Fault::Stall, Fault::StallReply][step % 2]));
            }
            9..=11 => {
                docs.delete(&ids).await;
                model.retain(|id, _| !ids.contains(id));
            }
            _ => {
                let written = rows(ids, &format!("red s{step}"));
                docs.upsert(&written).await;
                model.extend(written.into_iter().map(|row| (row.id, row)));
            }
        }
        history.push(by_shard(model.values().cloned()));

        // Asking has the replica look at the store now, in the midst of the next steps.
        tokio::spawn(replica.table().await.unwrap().caught_up());
        let by_key = get(&replica.table().await.unwrap(), &Vec::from_iter(0..60)).await.unwrap();
        for read in [by_key, replica.scan().await] {
            for (shard, rows) in by_shard(read).iter().enumerate() {
                let later = history[shown[shard]..].iter().position(|then| then[shard] == *rows);
                shown[shard] += later.unwrap_or_else(|| panic!("step {step}: shard {shard} shows {rows:?}"));
            }
        }
        if random.random_range(0..6) == 0 {
            stall.take().inspect(Rule::lift);
            let (fresh, owner) = (replica.fresh().await, docs.snapshot().await);
            assert_eq!(fresh.scan(None).await.unwrap(), Vec::from_iter(model.values().cloned()), "step {step}");
            assert_eq!(fresh.count(Some("price < 30")).await.unwrap(), model.range(..30).count());
            assert_eq!(fresh.matching("red", 100, None).await.unwrap().len(), model.len());
            assert_eq!(
                fresh.nearest([0.0, 0.0], 5, None).await.unwrap(),
                owner.nearest([0.0, 0.0], 5, None).await.unwrap()
            );
            shown = [history.len() - 1; SHARDS];
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_shard_shows_a_prefix_that_only_grows() {
    for seed in oracle::seeds(0..4) {
        follow_random_steps(seed).await;
    }
}

#[tokio::test]
async fn a_replica_that_was_outrun_catches_up_unasked() {
    let world = World::new();
    let docs = world.create().await;
    let replica = Replica::open(&world).await;
    let stall = replica.faults.always(Op::Get, WAL, Fault::Stall);
    docs.upsert(&rows(0..5, "red")).await;
    docs.run(Job::Compact).await;
    docs.upsert(&rows(5..9, "red")).await;
    assert!(world.store.head(&entry(&docs, 2)).await.is_err());
    stall.lift();
    replica.comes_to_show(&rows(0..9, "red")).await;
}

#[tokio::test]
async fn a_fence_in_an_emptied_slot_hides_no_write() {
    let world = World::new();
    let docs = world.create().await;
    let replica = Replica::open(&world).await;
    let reads = replica.faults.always(Op::Get, WAL, Fault::Stall);
    reads.met().await;
    docs.upsert(&[row(1, "red")]).await;
    docs.upsert(&[row(2, "red")]).await;
    docs.run(Job::Flush).await;
    // Cleanup has got as far as the first entry, and a claim that lost has then put its fence there.
    let fence = Writer { epoch: 1, id: uuid::Uuid::max() }.fence().unwrap();
    world.store.put(&entry(&docs, 2), fence.into()).await.unwrap();

    let survey = replica.faults.always(Op::List, "manifest", Fault::Stall);
    reads.lift();
    survey.met().await;
    assert_eq!(replica.scan().await, []);
    survey.lift();
    replica.comes_to_show(&rows(1..=2, "red")).await;
}

#[tokio::test]
async fn a_read_outlasts_the_removal_of_its_generation() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&rows(0..3000, "red")).await;
    docs.run(Job::Flush).await;
    let before = Replica::open(&world).await.snapshot().await;
    docs.run(Job::Compact).await;
    assert_eq!(world.objects(GENERATION).await, []);
    assert_eq!(before.scan(None).await.unwrap(), rows(0..3000, "red"));
    assert_eq!(ids(&before.nearest([7.0, 0.0], 1, None).await.unwrap()), [7]);
    assert_eq!(before.matching("red", 5, Some("price < 3")).await.unwrap().len(), 3);
}

#[tokio::test]
async fn a_generation_that_is_merged_while_it_is_copied_is_no_damage() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&rows(0..5, "red")).await;
    docs.run(Job::Flush).await;
    for op in [Op::List, Op::Get] {
        let replica = Replica::on(&world, world.memory);
        let stall = replica.faults.always(op, GENERATION, Fault::Stall);
        let merge = async {
            stall.met().await;
            docs.run(Job::Compact).await;
            stall.lift();
        };
        assert_eq!(tokio::join!(replica.scan(), merge).0, rows(0..5, "red"));
        docs.upsert(&rows(0..5, "red")).await;
        docs.run(Job::Flush).await;
    }
}

#[tokio::test]
async fn an_entry_shows_only_once_it_is_durable() {
    let world = World::new();
    let docs = world.create().await;
    let replica = Replica::open(&world).await;
    let sync = replica.faults.always(Op::Sync, "/wal", Fault::Stall);
    docs.upsert(&[row(1, "red")]).await;
    sync.met().await;
    assert_eq!(replica.scan().await, []);
    sync.lift();
    replica.comes_to_show(&[row(1, "red")]).await;
}

#[tokio::test]
async fn a_long_write_that_a_takeover_cuts_short_never_shows() {
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..definition() }).await.unwrap();
    let replica = Replica::open(&world).await;
    // The fence is entry 1, so the write's second entry is 3.
    let stall = docs.node.faults.once(Op::Put, entry(&docs, 3).as_ref(), Fault::Stall);
    docs.send(&rows(0..MAX_ENTRY_ROWS as i64 + 5, ""), &Sequence::default()).await.unwrap();
    stall.met().await;
    assert_eq!(replica.fresh_rows().await, []);
    world.crash(docs).await.upsert(&[row(-1, "")]).await;
    assert_eq!(replica.fresh_rows().await, [row(-1, "")]);
}

#[tokio::test]
async fn a_lost_entry_is_named_and_a_flush_gets_past_it() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&[row(1, "red")]).await;
    docs.upsert(&[row(2, "red")]).await;
    let (replica, lost) = (Replica::on(&world, world.memory), entry(&docs, 2));
    world.store.put(&lost, "damaged".into()).await.unwrap();
    for _ in 0..2 {
        let error = replica.table().await.err().unwrap();
        assert!(matches!(&error, Error::Damaged { object, .. } if *object == lost.to_string()), "{error}");
        world.store.delete(&lost).await.unwrap();
    }
    docs.run(Job::Flush).await;
    assert_eq!(replica.scan().await, rows(1..=2, "red"));
}

#[tokio::test]
async fn a_log_larger_than_the_memory_is_left_until_it_is_flushed() {
    const MEMORY: usize = 4 << 20;
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..definition() }).await.unwrap();
    for batch in 0..80 {
        docs.upsert(&rows(10 * batch..10 * batch + 10, &"x".repeat(10_000))).await;
    }
    let replica = Replica::on(&world, MEMORY);
    assert!(replica.snapshot().await.count(None).await.unwrap() < 800 && replica.catalog.is_behind());
    assert!(replica.catalog.store().budget().reserved() < MEMORY);
    docs.run(Job::Flush).await;
    assert_eq!(replica.fresh().await.count(None).await.unwrap(), 800);
    assert!(!replica.catalog.is_behind());
}

#[tokio::test(start_paused = true)]
async fn an_outage_shows_as_lag_and_fails_only_fresh_reads() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&[row(1, "red")]).await;
    let replica = Replica::open(&world).await;
    let outage = replica.faults.always(Op::Get, "", Fault::Fail);
    docs.upsert(&[row(2, "red")]).await;
    tokio::time::sleep(Duration::from_secs(90)).await;
    let status = replica.table().await.unwrap().status().await;
    assert!(status.rows == 1 && status.error.is_some() && status.replica_lag >= Some(Duration::from_secs(90)));
    assert!(replica.catalog.is_behind());
    assert!(matches!(replica.table().await.unwrap().caught_up().await, Err(Error::Unavailable(_))));

    outage.lift();
    tokio::time::sleep(Duration::from_secs(5)).await;
    let status = replica.table().await.unwrap().status().await;
    assert!(status.rows == 2 && status.error.is_none() && status.replica_lag <= Some(Duration::from_secs(1)));
}

#[tokio::test(start_paused = true)]
async fn an_idle_table_costs_few_requests() {
    let world = World::new();
    let docs = world.node().create(Definition { shards: 4, ..definition() }).await.unwrap();
    docs.upsert(&rows(0..50, "red")).await;
    docs.run(Job::Compact).await;
    let replica = Replica::open(&world).await;
    tokio::time::sleep(Duration::from_secs(10)).await;
    // In a second, one for each shard and two for the table. Twice a minute, three times as many more.
    let too_many = replica.faults.stall_after((4 + 2) * (300 + 3 * 10));
    tokio::time::sleep(Duration::from_secs(300)).await;
    assert!(!too_many.is_in_force());
}
