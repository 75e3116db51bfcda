//! A writer that outruns flushing or merging is slowed, within the budget, and loses nothing.

use std::sync::Arc;
use std::time::Duration;

use pennon::budget::Budget;
use pennon::error::{Error, Result};
use pennon::query::{self, filter::Filter};
use pennon::segment::View;
use pennon::shard::{Sequence, Settings};
use pennon::table::{Change, Definition, Job};

use crate::kit::*;

/// Writes with a short deadline.
async fn hurry(docs: &Docs, rows: &[Row]) -> Result<usize> {
    let change = Change::Upsert(Row::batch(rows));
    Ok(docs.submit(change, &Sequence::default(), Duration::from_millis(500)).await?.wait().await?.applied)
}

#[tokio::test]
async fn the_backlog_of_generations_is_bounded() {
    let mut world = World::new();
    world.settings = Settings { memtable_rows: 10, unmerged_generations: 8, maintain: true, ..world.settings };
    let docs = world.create().await;
    let stall = docs.node.faults.always(Op::Put, "docs.lance/_versions/", Fault::Stall);
    let batch = |number: i64| rows(number * 10..number * 10 + 10, "red");
    // Eight generations and two frozen memtables.
    for number in 0..10 {
        docs.upsert(&batch(number)).await;
    }
    eventually("the backlog is full", async || docs.status().generations == 8).await;
    assert!(matches!(hurry(&docs, &batch(10)).await, Err(Error::Unavailable(_))));
    assert_eq!((docs.status().generations, docs.count(None).await), (8, 100));

    stall.lift();
    for number in 10..100 {
        docs.upsert(&batch(number)).await;
        assert!(docs.status().generations <= 8);
    }
    assert_eq!(docs.scan(None).await, rows(0..1000, "red"));
}

#[tokio::test]
async fn a_flush_that_waits_for_a_failing_merge_says_so() {
    let mut world = World::new();
    world.settings = Settings { memtable_rows: 1, unmerged_generations: 1, maintain: true, ..world.settings };
    let docs = world.create().await;
    docs.node.faults.always(Op::Put, "docs.lance/data/", Fault::Fail);
    docs.upsert(&[row(1, "red")]).await;
    docs.upsert(&[row(2, "red")]).await;
    let error = docs.table.start(Job::Flush).finish().await.unwrap_err();
    assert!(error.to_string().contains("docs.lance/data/"), "{error}");
}

#[tokio::test]
async fn indexes_count_as_memory_and_writers_wait_for_it() {
    let mut world = World::new();
    world.memory = 64 << 20;
    world.settings.memtable_bytes = Settings::new(&Budget::new(world.memory)).memtable_bytes;
    let docs = world.node().create(Definition { shards: 16, ..definition() }).await.unwrap();
    let budget = docs.node.catalog.store().budget().clone();
    docs.upsert(&rows(0..100, "red")).await;
    assert!(docs.table.shards().shards().iter().all(|shard| shard.status().memtable_rows > 0));
    assert!(budget.reserved() < 8 << 20, "{budget:?}");

    let stall = docs.node.faults.always(Op::Put, GENERATION, Fault::Stall);
    let (mut written, mut row_bytes) = (100, 0);
    let error = loop {
        let batch: Vec<_> =
            (written..written + 2000).map(|id| row(id, &format!("word{id}")).at(id as f32, id as f32 % 97.0)).collect();
        if let Err(error) = hurry(&docs, &batch).await {
            assert!(docs.shard().error().is_none(), "{error}");
            if stall.is_in_force() {
                break error;
            }
            continue;
        }
        written += 2000;
        row_bytes += pennon::format::wal::payload_bytes(&Row::batch(&batch));
        assert!(budget.reserved() <= budget.limit(), "{budget:?}");
    };
    assert!(matches!(error, Error::Unavailable(_)), "{error}");
    assert!(budget.reserved() > 3 * row_bytes, "{budget:?} for {row_bytes} bytes of rows");

    stall.lift();
    docs.upsert(&[row(written, "red")]).await;
    docs.run(Job::Flush).await;
    assert_eq!(docs.count(None).await, written as usize + 1);
    eventually("the memtables are given back", async || budget.reserved() < 1 << 20).await;
}

#[tokio::test]
async fn a_quiet_shard_is_flushed_after_a_while() {
    let mut world = World::new();
    world.settings.memtable_age = Some(Duration::from_millis(20));
    let docs = world.create().await;
    for id in 1..=2 {
        docs.upsert(&[row(id, "red")]).await;
        eventually("the row is flushed", async || docs.status().generations == id as u64).await;
    }
}

#[tokio::test]
async fn a_cancelled_read_lets_go_of_its_snapshot() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&rows(0..1000, "red")).await;
    docs.run(Job::Flush).await;
    let docs = world.crash(docs).await;
    let view = Arc::new(View::clone(&docs.table.view().await.unwrap()));
    let (held, stall) = (Arc::downgrade(&view), docs.node.faults.always(Op::Get, GENERATION, Fault::Stall));
    let filter = Filter::parse(&view.schema, "text = 'red'", None).unwrap();
    tokio::select! {
        _ = world.runtimes.read(query::count(view, Some(filter), Arc::default())) => panic!("it must read the store"),
        () = stall.met() => {}
    }
    eventually("the read has stopped", async || held.strong_count() == 0).await;
}

#[tokio::test]
async fn a_job_goes_on_without_its_caller() {
    let docs = World::new().create().await;
    docs.upsert(&rows(0..10, "red")).await;
    drop(docs.table.start(Job::Compact));
    eventually("the rows are merged", async || docs.table.status().await.base_rows == 10).await;
}
