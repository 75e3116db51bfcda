//! The change feed has every change once, or says that it cannot.

use std::collections::BTreeMap;
use std::time::Duration;

use pennon::error::Error;
use pennon::table::{At, FeedRequest, StreamOptions};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::*;
use crate::kit::feed::{by_key, changes_of, options, read, request};
use crate::kit::model::{Changed, Write};

pub fn with_feed() -> Definition {
    Definition { options: options(), ..definition() }
}

pub async fn since(docs: &Docs, cursor: &str) -> Result<Vec<Changed>> {
    Ok(read(&docs.table, request(&docs.table, Some(cursor)).await?).await?.0)
}

pub fn inserts(rows: Vec<Row>) -> Vec<Changed> {
    rows.into_iter().map(|row| (None, Some(row))).collect()
}

/// Each change must start from the row that the one before left.
pub fn replay(copy: &mut BTreeMap<i64, Row>, changes: Vec<Changed>) {
    for (old, new) in changes {
        let id = old.as_ref().or(new.as_ref()).unwrap().id;
        assert_eq!(if let Some(new) = new { copy.insert(id, new) } else { copy.remove(&id) }, old);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_rebuilt_from_its_feed_equals_it() {
    let mut world = World::new();
    (world.settings.memtable_rows, world.settings.maintain) = (100, true);
    let mut docs = world.node().create(Definition { shards: 3, ..definition() }).await.unwrap();
    docs.upsert(&rows(0..40, "red")).await;
    docs.table.configure(&options()).await.unwrap();
    let (mut copy, mut cursor) = (BTreeMap::new(), None);
    for life in 0..3 {
        let writer = |seed: u64| {
            let (table, mut random) = (docs.table.clone(), StdRng::seed_from_u64(10 * life + seed));
            tokio::spawn(async move {
                for _ in 0..40 {
                    table.write(Write::any(&mut random, None).change()).await.unwrap();
                }
            })
        };
        let writers = futures::future::try_join_all((0..3).map(writer));
        let follow = async {
            let request = request(&docs.table, cursor.as_deref()).await.unwrap();
            let request = FeedRequest { until: None, snapshot: cursor.is_none(), ..request };
            let mut reader = docs.table.changes(request).await.unwrap();
            while let Some(batch) = reader.next().await.unwrap() {
                replay(&mut copy, changes_of(&batch.rows));
                cursor = batch.cursor;
            }
        };
        tokio::select! { (written, _) = async { tokio::join!(writers, docs.optimize()) } => drop(written.unwrap()), () = follow => {} }
        docs.optimize().await;
        docs = world.crash(docs).await;
    }
    replay(&mut copy, since(&docs, &cursor.unwrap()).await.unwrap());
    assert_eq!(Vec::from_iter(copy.into_values()), docs.scan(None).await);
}

#[tokio::test]
async fn a_snapshot_from_a_cursor_leaves_later_changes_to_the_feed() {
    let docs = World::new().node().create(Definition { shards: 2, ..with_feed() }).await.unwrap();
    docs.upsert(&rows(0..10, "old")).await;
    docs.run(Job::Compact).await;
    let (_, cursor) = docs.table.cursors().await.unwrap();
    docs.upsert(&rows(8..12, "new")).await;
    let mut seen = Vec::new();
    for shard in [Some(0), Some(1)] {
        let request = request(&docs.table, Some(&cursor)).await.unwrap();
        let request = FeedRequest { snapshot: true, until: Some(cursor.clone()), shard, ..request };
        seen.extend(read(&docs.table, request).await.unwrap().0);
    }
    assert_eq!(by_key(seen), inserts(rows(0..8, "old")));
    assert_eq!(since(&docs, &cursor).await.unwrap().len(), 4);
}

#[tokio::test]
async fn retention_holds_back_cleanup_and_then_cursors_expire() {
    let world = World::new();
    let docs = world.node().create(with_feed()).await.unwrap();
    let (first, _) = docs.table.cursors().await.unwrap();
    for id in 0..5 {
        docs.upsert(&[row(id, "red")]).await;
    }
    docs.optimize().await;
    assert_eq!(since(&docs, &first).await.unwrap(), inserts(rows(0..5, "red")));
    let mut slow = docs.table.changes(request(&docs.table, Some(&first)).await.unwrap()).await.unwrap();
    let (_, caught_up) = docs.table.cursors().await.unwrap();

    docs.table.configure(&StreamOptions { feed: Some(Duration::from_nanos(1)), ..Default::default() }).await.unwrap();
    docs.optimize().await;
    assert_eq!(world.objects(WAL).await.len(), 1);
    assert!(matches!(slow.next().await, Err(Error::Expired(_))));
    let docs = world.crash(docs).await;
    docs.upsert(&[row(5, "red")]).await;
    assert!(matches!(since(&docs, &first).await, Err(Error::Expired(_))));
    for cursor in [caught_up, docs.table.cursors().await.unwrap().0] {
        assert_eq!(since(&docs, &cursor).await.unwrap(), inserts(rows(5..6, "red")));
    }
}

#[tokio::test]
async fn a_cursor_from_before_a_gap_is_refused() {
    let world = World::new();
    let mut docs = world.node().create(Definition { options: options(), ..sequenced() }).await.unwrap();
    let off = StreamOptions { feed: Some(Duration::ZERO), ..Default::default() };
    let (cursor, _) = docs.table.cursors().await.unwrap();
    let mut waiting = docs.table.changes(FeedRequest::default()).await.unwrap();
    let (woken, _) = tokio::join!(waiting.next(), docs.table.configure(&off));
    assert!(matches!(woken, Err(Error::Expired(_))) && matches!(since(&docs, &cursor).await, Err(Error::Invalid(_))));
    docs.upsert(&[row(1, "unseen")]).await;
    docs.table.configure(&options()).await.unwrap();
    assert!(matches!(since(&docs, &cursor).await, Err(Error::Expired(_))));

    let (cursor, _) = docs.table.cursors().await.unwrap();
    let past = docs.table.checkpoint().await.unwrap();
    docs.table.write(delete_at(&[version(1, 99, "")])).await.unwrap();
    docs.node.catalog.restore("docs", At::Version(past)).await.unwrap();
    docs.table = docs.node.catalog.table("docs").await.unwrap();
    assert!(matches!(since(&docs, &cursor).await, Err(Error::Expired(_))));
    // The delete is undone, and its sequence with it.
    docs.upsert(&[version(1, 2, "again")]).await;
    for text in ["", "x", "1-2-3", &format!("{cursor}-0")] {
        assert!(since(&docs, text).await.is_err());
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_write_is_in_the_feed_whole_or_not_at_all() {
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..with_feed() }).await.unwrap();
    let (cursor, _) = docs.table.cursors().await.unwrap();
    let stall = docs.node.faults.once(Op::Put, WAL, Fault::StallReply);
    docs.send(&rows(0..70_000, "lost"), &Sequence::default()).await.unwrap();
    stall.met().await;
    let docs = world.crash(docs).await;
    docs.upsert(&rows(0..70_000, "kept")).await;

    // Each batch is read by a reader of its own.
    let (mut cursor, mut seen, mut readers) = (cursor, Vec::new(), 0);
    while let Some(batch) =
        docs.table.changes(request(&docs.table, Some(&cursor)).await.unwrap()).await.unwrap().next().await.unwrap()
    {
        seen.extend(changes_of(&batch.rows));
        (cursor, readers) = (batch.cursor.unwrap(), readers + 1);
    }
    assert!(readers > 1 && seen == inserts(rows(0..70_000, "kept")), "{} changes in {readers} batches", seen.len());
}

#[tokio::test]
async fn a_shard_with_a_long_feed_is_reopened_at_its_end() {
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..with_feed() }).await.unwrap();
    let (cursor, _) = docs.table.cursors().await.unwrap();
    for id in 0..4100 {
        docs.upsert(&[row(id, "red")]).await;
        if id == 4020 {
            docs.optimize().await;
        }
    }
    docs.node.faults.cut_off().await;
    let node = world.node();
    node.faults.always(Op::List, WAL.trim_end_matches('/'), Fault::Fail);
    let docs = node.open().await.unwrap();
    assert_eq!(docs.count(None).await, 4100);
    assert_eq!(since(&docs, &cursor).await.unwrap(), inserts(rows(0..4100, "red")));
}
