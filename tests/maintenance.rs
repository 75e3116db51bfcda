//! Merging and cleanup keep one copy of each key and every file in use, through races and crashes.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchIterator};
use futures::TryStreamExt;
use lance::dataset::mem_wal::{DatasetMemWalExt, ShardWriterConfig};
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance::index::DatasetIndexExt;
use pennon::error::Error;
use pennon::format::dataset::{Dataset, Edit, Settings};
use pennon::maintenance::Adoption;
use pennon::query;
use pennon::schema::TableSchema;
use pennon::table::Job;
use uuid::Uuid;

use crate::kit::*;

const VERSIONS: &str = "docs.lance/_versions/";
const DATA: &str = "docs.lance/data/";

/// A store in a folder, where stock Lance can reach it.
struct Shared {
    folder: tempfile::TempDir,
    world: World,
}

impl Shared {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { world: World::in_folder(folder.path()), folder }
    }

    async fn stock(&self) -> lance::Dataset {
        lance::Dataset::open(self.folder.path().join("docs.lance").to_str().unwrap()).await.unwrap()
    }

    /// The base table on its own, in the order of the ids.
    async fn stock_rows(&self) -> Vec<Row> {
        read_with_stock_lance(&self.stock().await).await
    }

    async fn stock_append(&self, rows: &[Row]) {
        let batch = Row::batch(rows);
        self.stock().await.append(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), None).await.unwrap();
    }

    async fn stock_compact(&self) {
        let done = compact_files(&mut self.stock().await, CompactionOptions::default(), None).await.unwrap();
        assert!(done.fragments_removed > 0);
    }
}

fn base(docs: &Docs) -> Arc<Dataset> {
    docs.table.shards().base().dataset().clone()
}

async fn merged(docs: &Docs, rows: &[Row]) {
    docs.upsert(rows).await;
    docs.run(Job::Compact).await;
}

/// Merges everything, and fails before the generations are retired.
async fn merge_without_retiring(docs: &Docs) {
    docs.run(Job::Flush).await;
    let failing = docs.node.faults.always(Op::Put, SHARD_MANIFEST, Fault::Fail);
    docs.table.start(Job::Compact).finish().await.unwrap_err();
    failing.lift();
    assert_eq!(base(docs).merged_generation(docs.shard().id()), docs.shard().generations().last().unwrap().number);
}

#[tokio::test]
async fn a_late_merge_changes_nothing() {
    let shared = Shared::new();
    let late = shared.world.create().await;
    late.upsert(&[row(1, "a")]).await;
    let stall = late.node.faults.once(Op::Put, VERSIONS, Fault::Stall);
    let merge = late.table.start(Job::Compact);
    stall.met().await;

    let docs = shared.world.open().await;
    merged(&docs, &[row(1, "b")]).await;
    // This also empties the slot that the late merge is about to put into.
    merged(&docs, &[row(2, "b")]).await;
    docs.optimize().await;
    let version = shared.stock().await.version().version;
    stall.lift();
    let _ = merge.finish().await;

    assert_eq!(shared.stock().await.version().version, version);
    assert_eq!(shared.stock_rows().await, rows(1..=2, "b"));
    let docs = shared.world.crash(docs).await;
    assert_eq!(base(&docs).merged_generation(docs.shard().id()), 3);
}

#[tokio::test]
async fn a_crash_before_retiring_leaves_one_copy() {
    let shared = Shared::new();
    let mut docs = shared.world.create().await;
    for id in 1..=30 {
        docs.upsert(&[row(id, "red")]).await;
        docs.run(Job::Flush).await;
        if id == 20 {
            merge_without_retiring(&docs).await;
            docs = shared.world.crash(docs).await;
        } else if id % 10 == 0 {
            docs.run(Job::Compact).await;
        }
    }
    assert_eq!(shared.stock_rows().await, rows(1..=30, "red"));
    docs.optimize().await;
    assert_eq!((docs.status().generations, shared.world.objects(GENERATION).await), (0, vec![]));
}

#[tokio::test]
async fn rows_are_not_merged_without_their_indexes() {
    let world = World::new();
    let docs = world.create().await;
    merged(&docs, &rows(0..100, "red")).await;
    docs.upsert(&rows(100..110, "blue")).await;
    docs.node.faults.always(Op::Put, "docs.lance/_indices/", Fault::Fail);
    docs.table.start(Job::Compact).finish().await.unwrap_err();
    docs.shard().collect_garbage().await.unwrap();

    let docs = world.crash(docs).await;
    assert_eq!(base(&docs).merged_generation(docs.shard().id()), 1);
    let new = Vec::from_iter(100..110);
    assert_eq!(ids(&docs.nearest([100.0, 0.0], 10, Some("price >= 100")).await), new);
    assert_eq!(docs.matching("blue", 20, None).await.len(), 10);
    assert_eq!(docs.ids_where("price >= 100").await, new);
}

#[tokio::test]
async fn a_merge_finds_a_row_that_a_compaction_moved() {
    let shared = Shared::new();
    let docs = shared.world.node().create(pennon::table::Definition { indexes: vec![], ..definition() }).await.unwrap();
    merged(&docs, &rows([1, 2], "a")).await;
    merged(&docs, &[row(3, "a")]).await;
    docs.upsert(&[row(1, "b")]).await;
    let stall = docs.node.faults.once(Op::Put, VERSIONS, Fault::Stall);
    let merge = docs.table.start(Job::Compact);
    stall.met().await;
    shared.stock_compact().await;
    stall.lift();
    merge.finish().await.unwrap();

    let expected = [row(1, "b"), row(2, "a"), row(3, "a")];
    assert_eq!(shared.stock_rows().await, expected);
    assert_eq!(docs.scan(None).await, expected);
}

#[tokio::test]
async fn another_writers_commits_count_as_newer_than_merged_rows() {
    let shared = Shared::new();
    let docs = shared.world.create().await;
    docs.upsert(&rows(1..=3, "a")).await;
    merge_without_retiring(&docs).await;
    shared.stock().await.delete("id = 1").await.unwrap();
    shared.stock_append(&[row(2, "b"), row(4, "b")]).await;

    let expected = [row(2, "b"), row(3, "a"), row(4, "b")];
    let docs = shared.world.crash(docs).await;
    assert_eq!(docs.scan(None).await, expected);
    assert_eq!(docs.get(&[1, 2, 3, 4]).await, expected);
    docs.run(Job::Compact).await;
    assert_eq!(docs.scan(None).await, expected);
    assert_eq!(shared.stock_rows().await, expected);
}

#[tokio::test]
async fn an_old_row_does_not_become_the_newest_by_being_compacted() {
    let shared = Shared::new();
    let docs = shared.world.node().create(pennon::table::Definition { indexes: vec![], ..definition() }).await.unwrap();
    merged(&docs, &rows(0..4, "old")).await;
    docs.delete(&[0]).await;
    docs.run(Job::Compact).await;
    shared.stock_append(&[row(1, "older"), row(1, "new"), row(5, "new")]).await;
    // Only the first fragment has deletions, so it alone is rewritten, and gets the higher id.
    let options = CompactionOptions { target_rows_per_fragment: 3, ..Default::default() };
    assert_eq!(compact_files(&mut shared.stock().await, options, None).await.unwrap().fragments_removed, 1);

    docs.run(Job::Compact).await;
    assert_eq!(shared.stock_rows().await, [row(1, "new"), row(2, "old"), row(3, "old"), row(5, "new")]);
}

#[tokio::test]
async fn a_merge_holds_up_no_write_read_or_flush() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&rows(0..10, "old")).await;
    docs.run(Job::Flush).await;
    let stall = docs.node.faults.once(Op::Put, DATA, Fault::Stall);
    let merge = docs.table.start(Job::Compact);
    stall.met().await;
    for id in 5..105 {
        docs.upsert(&[row(id, "new")]).await;
        assert_eq!(docs.ids_where(&format!("price = {id} AND text = 'new'")).await, [id]);
    }
    docs.run(Job::Flush).await;
    stall.lift();
    assert_eq!(merge.finish().await.unwrap().rows_merged, 10);

    let expected = [rows(0..5, "old"), rows(5..105, "new")].concat();
    assert_eq!(docs.scan(None).await, expected);
    assert_eq!(world.crash(docs).await.scan(None).await, expected);
}

#[tokio::test]
async fn a_merge_reads_no_row_of_the_base_table() {
    let world = World::new();
    let docs = world.create().await;
    merged(&docs, &rows(0..1000, "old")).await;
    let docs = world.crash(docs).await;
    docs.upsert(&rows(0..10, "new")).await;
    docs.delete(&[10]).await;
    let failing = docs.node.faults.always(Op::Get, DATA, Fault::Fail);
    assert_eq!(docs.run(Job::Compact).await.rows_merged, 10);
    failing.lift();
    assert_eq!(docs.scan(None).await, [rows(0..10, "new"), rows(11..1000, "old")].concat());
}

#[tokio::test]
async fn a_commit_whose_reply_is_lost_counts_once() {
    let docs = World::new().create().await;
    docs.node.faults.once(Op::Put, VERSIONS, Fault::LoseReply);
    merged(&docs, &rows(0..5, "red")).await;
    assert_eq!((base(&docs).version(), base(&docs).fragments().len(), docs.status().generations), (2, 1, 0));
}

#[tokio::test]
async fn background_merges_report_a_failure_and_try_again() {
    let mut world = World::new();
    (world.settings.maintain, world.settings.unmerged_generations) = (true, 2);
    let docs = world.create().await;
    let failing = docs.node.faults.always(Op::Put, DATA, Fault::Fail);
    docs.upsert(&rows(0..5, "red")).await;
    docs.run(Job::Flush).await;
    eventually("the failure shows", async || docs.table.status().await.error.is_some()).await;
    failing.lift();
    eventually("the merge is done", async || {
        docs.table.status().await.error.is_none() && docs.status().generations == 0
    })
    .await;
    assert_eq!(docs.scan(None).await, rows(0..5, "red"));
}

#[tokio::test]
async fn cleanup_removes_what_a_failed_merge_left() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&rows(0..5, "red")).await;
    let failing = docs.node.faults.always(Op::Put, VERSIONS, Fault::Fail);
    docs.table.start(Job::Compact).finish().await.unwrap_err();
    failing.lift();
    let orphans = world.objects(DATA).await;
    assert_eq!(orphans.len(), 1);

    docs.run(Job::Optimize { older_than: None, retention: None }).await;
    assert!(!world.objects(DATA).await.contains(&orphans[0]));
    docs.optimize().await;
    assert_eq!(docs.table.disk_use().await.unwrap()["history"], 0);
    assert_eq!(world.crash(docs).await.scan(None).await, rows(0..5, "red"));
}

#[tokio::test]
async fn a_job_that_fails_before_its_commit_leaves_no_file() {
    let world = World::new();
    let docs = world.create().await;
    merged(&docs, &rows(0..5, "red")).await;
    merged(&docs, &rows(5..9, "red")).await;
    let files = async || {
        [world.objects(DATA).await, world.objects("lance/_keys/").await, world.objects("lance/_indices/").await]
    };
    let before = files().await;
    for (failing, has_rows_to_merge) in [(VERSIONS, false), ("lance/_indices/", false), ("lance/_indices/", true)] {
        if has_rows_to_merge {
            docs.upsert(&[row(9, "red")]).await;
        }
        let failing = docs.node.faults.always(Op::Put, failing, Fault::Fail);
        docs.table.start(Job::Optimize { older_than: None, retention: None }).finish().await.unwrap_err();
        failing.lift();
        assert_eq!(files().await, before);
    }
}

#[tokio::test]
async fn a_store_that_takes_no_commit_is_still_cleaned() {
    let world = World::new();
    let docs = world.create().await;
    merged(&docs, &rows(0..5, "old")).await;
    let expired = world.objects(DATA).await;
    merged(&docs, &rows(0..5, "new")).await;
    docs.upsert(&[row(5, "new")]).await;
    let failing = docs.node.faults.always(Op::Put, VERSIONS, Fault::Fail);
    docs.table.start(Job::Optimize { older_than: Some(Duration::ZERO), retention: None }).finish().await.unwrap_err();
    failing.lift();

    // The failed merge's file stays, since for all that the node knows its commit may yet land.
    let left = world.objects(DATA).await;
    assert!(left.len() == 2 && !left.contains(&expired[0]), "{left:?}");
    assert_eq!(world.crash(docs).await.scan(None).await, rows(0..6, "new"));
}

#[tokio::test]
async fn compactions_and_checks_wait_for_a_slot_and_merges_do_not() {
    for job in [Job::Optimize { older_than: None, retention: None }, Job::Verify] {
        let docs = World::new().create().await;
        merged(&docs, &rows(0..5, "red")).await;
        merged(&docs, &rows(5..9, "red")).await;
        let budget = docs.node.catalog.store().budget();
        let (short, _long) = (budget.job_slot(0).await, budget.job_slot(u64::MAX).await);
        let waiting = docs.table.start(job);
        eventually("the job waits", async || waiting.progress.borrow().0 == "waiting for other jobs").await;
        merged(&docs, &[row(9, "red")]).await;
        assert_eq!(base(&docs).fragments().len(), 3);
        drop(short);
        waiting.finish().await.unwrap();
        assert_eq!(base(&docs).fragments().len() < 3, !matches!(job, Job::Verify));
    }
}

#[tokio::test]
async fn a_running_read_keeps_its_version() {
    let docs = World::new().create().await;
    merged(&docs, &rows(0..5, "old")).await;
    let view = docs.table.view().await.unwrap();
    docs.upsert(&rows(0..5, "new")).await;
    docs.optimize().await;

    docs.node.catalog.store().cache().forget(|_| true);
    let scan = query::scan(view, None, docs.table.columns(None).unwrap(), None, Arc::default()).await.unwrap();
    let batches: Vec<_> = scan.batches.try_collect().await.unwrap();
    assert_eq!(batches.iter().flat_map(Row::all_of).collect::<Vec<_>>(), rows(0..5, "old"));
    assert_eq!(docs.optimize().await.versions_removed, 1);
}

#[tokio::test]
async fn a_drop_that_a_crash_cuts_short_frees_the_name() {
    let world = World::new();
    let docs = world.create().await;
    merged(&docs, &rows(0..5, "old")).await;
    docs.node.faults.always(Op::Delete, DATA, Fault::Fail);
    docs.node.catalog.drop_table("docs", false).await.unwrap_err();

    assert!(matches!(world.node().open().await, Err(Error::NotFound(_))));
    let docs = world.create().await;
    assert_eq!((docs.count(None).await, world.objects(DATA).await), (0, vec![]));
}

#[tokio::test]
async fn shards_of_lance_14_are_drained_through_a_crash() {
    let shared = Shared::new();
    let keyed = TableSchema::define(&definition().columns, &definition().key, &[]).unwrap().arrow().clone();
    let batch = |rows: &[Row]| RecordBatch::try_new(keyed.clone(), Row::batch(rows).columns().to_vec()).unwrap();
    let first = RecordBatchIterator::new([Ok(batch(&rows(0..4, "base")))], keyed.clone());
    let location = shared.folder.path().join("docs.lance");
    let mut stock = lance::Dataset::write(first, location.to_str().unwrap(), None).await.unwrap();
    stock.initialize_mem_wal().execute().await.unwrap();
    let open = async |id| stock.mem_wal_writer(id, ShardWriterConfig::new(id)).await.unwrap();
    let (flushed, logged) = (open(Uuid::new_v4()).await, open(Uuid::new_v4()).await);
    flushed.put(vec![batch(&rows([1, 4], "flushed"))]).await.unwrap();
    flushed.close().await.unwrap();
    logged.put(vec![batch(&rows([2, 5], "logged"))]).await.unwrap();

    let crashing = shared.world.node();
    crashing.faults.always(Op::Delete, GENERATION, Fault::Fail);
    assert!(crashing.catalog.adopt("docs", Adoption::default()).await.is_err());
    assert_eq!(crashing.catalog.list().await.unwrap(), [""; 0]);
    shared.world.node().catalog.adopt("docs", Adoption::default()).await.unwrap();

    let texts = ["base", "flushed", "logged", "base", "flushed", "logged"];
    assert_eq!(shared.stock_rows().await, (0..).zip(texts).map(|(id, text)| row(id, text)).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_dir_id_that_lance_14_drops_is_put_back() {
    let shared = Shared::new();
    let docs = shared.world.create().await;
    let settings = Settings { dir_id: "0123abcd".into(), ..base(&docs).settings().unwrap().clone() };
    base(&docs).commit(&Edit { settings: Some(settings), ..Edit::default() }).await.unwrap().unwrap();
    let docs = shared.world.crash(docs).await;
    merged(&docs, &rows(0..3, "red")).await;
    docs.upsert(&[row(3, "red")]).await;
    shared.stock().await.drop_index("price_idx").await.unwrap();
    let latest = Dataset::latest(base(&docs).store(), base(&docs).root()).await.unwrap().unwrap();
    assert!(!latest.has_intact_mem_wal());

    let docs = shared.world.crash(docs).await;
    assert!(base(&docs).has_intact_mem_wal());
    assert_eq!(docs.scan(None).await, rows(0..4, "red"));
}
