//! Cleanup removes what failed jobs leave and keeps every file in use, and long jobs take turns.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use pennon::error::Error;
use pennon::query;
use pennon::table::Job;

use super::{DATA, VERSIONS, base, merged};
use crate::kit::*;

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
