//! A merge leaves one copy of each key, through races and crashes.

use pennon::table::Job;

use super::{DATA, Shared, VERSIONS, base, merge_without_retiring, merged};
use crate::kit::*;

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
