//! A node gets over faults by itself, relies on nothing that a power cut could undo, and raises no false alarm.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field};
use pennon::error::Error;
use pennon::format::dataset::Edit;
use pennon::schema::{Alteration, IndexKind};
use pennon::table::{Definition, FeedRequest, Job, Table};

use crate::kit::*;

const VERSIONS: &str = "docs.lance/_versions";

async fn break_down(docs: &Docs) {
    docs.node.faults.once(Op::Put, WAL, Fault::Panic);
    docs.try_upsert(&[row(99, "lost")]).await.unwrap_err();
}

async fn table_now(node: &Node) -> Arc<Table> {
    node.catalog.table("docs").await.unwrap()
}

#[tokio::test]
async fn a_shard_that_breaks_down_is_claimed_and_replayed_afresh() {
    let docs = World::new().create().await;
    docs.node.catalog.start_healing();
    docs.upsert(&[row(1, "red")]).await;
    break_down(&docs).await;
    eventually("a new table", async || !Arc::ptr_eq(&table_now(&docs.node).await, &docs.table)).await;

    let docs = docs.node.open().await.unwrap();
    docs.upsert(&[row(2, "red")]).await;
    assert_eq!((docs.status().epoch, docs.scan(None).await), (2, rows(1..=2, "red")));
}

#[tokio::test]
async fn a_call_that_outlasts_its_table_is_not_told_that_another_node_has_taken_it() {
    let docs = World::new().create().await;
    docs.node.catalog.start_healing();
    let stall = docs.node.faults.once(Op::Get, SHARD_MANIFEST, Fault::Stall);
    let heal = async {
        stall.met().await;
        break_down(&docs).await;
        eventually("a new table", async || !Arc::ptr_eq(&table_now(&docs.node).await, &docs.table)).await;
        stall.lift();
    };
    let (slow, ()) = tokio::join!(docs.table.shards().check_for_successors(), heal);
    assert!(matches!(slow, Err(Error::Unavailable(_))), "{slow:?}");
    assert!(matches!(docs.try_get(&[1]).await, Err(Error::Unavailable(_) | Error::Internal(_))));
}

#[tokio::test]
async fn a_shard_that_broke_down_is_not_taken_back_from_a_successor() {
    let world = World::new();
    let old = world.create().await;
    break_down(&old).await;
    let new = world.open().await;
    old.node.catalog.start_healing();
    eventually("it learns of its successor", async || matches!(old.try_get(&[1]).await, Err(Error::Fenced { .. })))
        .await;
    assert!(Arc::ptr_eq(&table_now(&old.node).await, &old.table));
    new.upsert(&[row(1, "red")]).await;
}

/// A node with no maintenance that heals its tables.
async fn healing(docs: Docs) -> Docs {
    docs.node.catalog.start_healing();
    tokio::task::yield_now().await;
    docs
}

async fn skip_a_minute() {
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(60)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn an_owner_whose_writes_fail_for_files_that_a_successor_removed_learns_of_that_successor() {
    let world = World::new();
    let old = world.node().create(Definition { sequence: Some("price".into()), ..definition() }).await.unwrap();
    old.upsert(&rows(1..=3, "red")).await;
    old.run(Job::Flush).await;
    let old = healing(world.crash(old).await).await;
    world.open().await.optimize().await;
    skip_a_minute().await;
    let is_fenced = async || matches!(old.try_upsert(&[row(1, "blue")]).await, Err(Error::Fenced { .. }));
    eventually("it learns of its successor", is_fenced).await;
}

#[tokio::test]
async fn a_node_without_maintenance_leaves_a_version_that_a_former_owner_has_removed() {
    let mut world = World::new();
    world.settings.lease = Duration::from_secs(3600);
    let old = with_deletion_files(&world).await;
    old.run(Job::Compact).await;
    world.settings.lease = Duration::from_millis(5);
    let new = healing(world.open().await).await;
    let served = new.table.shards().base().dataset().version();
    // Its long lease lets it go on as if it had stalled in the middle of the job.
    old.table.start(Job::Optimize { older_than: Some(Duration::ZERO), retention: None }).finish().await.unwrap();
    assert!(new.table.shards().base().dataset().at(served).await.unwrap().is_none());
    skip_a_minute().await;
    eventually("the rows can be read", async || new.try_get(&[1, 2, 3]).await.ok() == Some(rows(1..=3, "red"))).await;
}

fn new_column() -> Vec<Alteration> {
    vec![Alteration::Add(Field::new("spare", DataType::Int64, true))]
}

#[tokio::test]
async fn a_node_that_loses_its_shards_during_a_change_tells_writers_so() {
    let mut world = World::new();
    world.settings.lease = Duration::ZERO;
    let old = world.create().await;
    let commit = old.node.faults.once(Op::Put, VERSIONS, Fault::StallReply);
    let change = old.node.catalog.alter("docs", new_column());
    commit.met().await;
    let _new = world.open().await;
    commit.lift();
    assert!(matches!(change.finish().await, Err(Error::Fenced { .. })));
    assert!(matches!(old.node.catalog.writable("docs").await, Err(Error::Fenced { .. })));
}

#[tokio::test]
async fn a_table_whose_change_breaks_down_is_opened_afresh() {
    let docs = healing(World::new().create().await).await;
    docs.node.faults.once(Op::Put, VERSIONS, Fault::Panic);
    docs.node.catalog.alter("docs", new_column()).finish().await.unwrap_err();
    eventually("it takes writes", async || docs.node.catalog.writable("docs").await.is_ok()).await;
}

#[tokio::test]
async fn a_table_that_could_not_be_opened_at_the_start_is_opened_unasked() {
    let world = World::new();
    let old = world.create().await;
    let node = world.node();
    let outage = node.faults.always(Op::List, "", Fault::Fail);
    node.catalog.open_named(vec!["docs".into()]).await;
    outage.lift();
    eventually("the takeover", async || matches!(old.try_get(&[1]).await, Err(Error::Fenced { .. }))).await;
}

#[tokio::test]
async fn no_generation_is_retired_for_a_version_that_is_not_synced() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&[row(1, "red")]).await;
    let unsynced = docs.node.faults.once(Op::Put, VERSIONS, Fault::StallReply);
    docs.table.start(Job::Compact);
    unsynced.met().await;
    docs.node.faults.cut_off().await;

    let node = world.node();
    node.faults.always(Op::Sync, VERSIONS, Fault::Fail);
    let merged = async { node.open().await?.table.start(Job::Compact).finish().await };
    assert!(matches!(merged.await, Err(Error::Unavailable(_))));
    assert!(!world.objects(GENERATION).await.is_empty());
}

#[tokio::test]
async fn the_wal_is_not_collected_for_a_manifest_that_is_not_synced() {
    let docs = World::new().create().await;
    docs.upsert(&[row(1, "red")]).await;
    docs.node.faults.always(Op::Sync, "/manifest", Fault::Fail);
    docs.node.faults.once(Op::Put, SHARD_MANIFEST, Fault::LoseReply);
    docs.table.start(Job::Flush).finish().await.unwrap_err();
    // The lease has run out, so this read looks for a newer manifest.
    let _ = docs.try_get(&[1]).await;
    assert_eq!(docs.shard().collect_garbage().await.unwrap(), 0);
}

#[tokio::test]
async fn a_successors_cursor_is_not_called_invalid() {
    let mut world = World::new();
    world.settings.lease = Duration::from_secs(60);
    let old = world.node().create(Definition { options: feed::options(), ..definition() }).await.unwrap();
    let (_, after) = world.open().await.table.cursors().await.unwrap();
    let request = FeedRequest { after: Some(after), ..FeedRequest::default() };
    assert!(matches!(old.table.changes(request).await, Err(Error::Fenced { .. })));
}

/// A table whose one generation and whose base table both have a deletion file.
async fn with_deletion_files(world: &World) -> Docs {
    let docs = world.create().await;
    for job in [Job::Compact, Job::Flush] {
        docs.upsert(&rows([1, 2, 2, 3], "red")).await;
        docs.run(job).await;
    }
    docs
}

#[tokio::test]
async fn what_another_node_cleans_up_during_an_opening_is_not_damage() {
    for part in ["docs.lance/_deletions", GENERATION] {
        let world = World::new();
        with_deletion_files(&world).await;
        let node = world.node();
        let stall = node.faults.once(Op::Get, part, Fault::Stall);
        let opening = tokio::spawn(node.open());
        stall.met().await;
        world.open().await.optimize().await;
        stall.lift();
        let error = opening.await.unwrap().err();
        assert!(matches!(error, Some(Error::Unavailable(_) | Error::Fenced { .. })), "{error:?}");
    }
}

#[tokio::test]
async fn what_a_successor_cleans_up_during_a_check_is_not_damage() {
    let world = World::new();
    let old = with_deletion_files(&world).await;
    let stall = old.node.faults.once(Op::Get, "/data/", Fault::Stall);
    let check = old.table.start(Job::Verify);
    stall.met().await;
    world.open().await.optimize().await;
    stall.lift();
    assert!(matches!(check.finish().await, Err(Error::Fenced { .. })));
}

#[tokio::test]
async fn an_index_that_is_still_to_be_built_is_no_problem() {
    let world = World::new();
    let docs = with_deletion_files(&world).await;
    docs.run(Job::Compact).await;
    let full = docs.node.faults.always(Op::Put, "docs.lance/_indices/", Fault::Fail);
    let name = Some("by_price".into());
    let anew = Alteration::CreateIndex { column: "price".into(), kind: IndexKind::BTree, name, replace: true };
    docs.node.catalog.alter("docs", vec![anew]).finish().await.unwrap_err();
    assert!(full.is_in_force());

    let docs = world.crash(docs).await;
    let building = || Vec::from_iter(docs.table.shards().base().dataset().settings().unwrap().building.clone());
    assert_eq!(building(), ["by_price"]);
    assert_eq!(docs.run(Job::Verify).await.problems, [""; 0]);
    docs.run(Job::Compact).await;
    assert_eq!(building(), [""; 0]);

    // Once it is built, rows that it lacks are a problem again.
    let base = docs.table.shards().base().dataset().clone();
    let lost = base.listed_indexes().iter().filter(|index| index.name == "by_price").map(|index| index.uuid);
    base.commit(&Edit { removed_indexes: lost.collect(), ..Edit::default() }).await.unwrap().unwrap();
    let problems = world.crash(docs).await.run(Job::Verify).await.problems;
    assert_eq!(problems, ["index by_price lacks 3 rows of docs.lance; compact adds them"]);
}
