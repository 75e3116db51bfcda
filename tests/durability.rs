//! An acknowledged write survives whatever happens to the node or its requests.

use arrow::array::RecordBatch;
use futures::FutureExt;
use futures::future::join_all;
use object_store::ObjectStoreExt;
use pennon::error::Error;
use pennon::format::ipc;
use pennon::format::wal::MAX_ENTRY_ROWS;
use pennon::shard::Sequence;
use pennon::table::{Definition, Job};

use crate::kit::*;

/// The number of rows in each WAL entry that has any.
async fn logged_rows(world: &World) -> Vec<usize> {
    let mut rows = Vec::new();
    for path in world.objects(WAL).await {
        let bytes = world.store.get(&path).await.unwrap().bytes().await.unwrap();
        let entry = ipc::read(bytes, ipc::Limits { bytes: usize::MAX, rows: usize::MAX }).unwrap();
        rows.push(entry.batches.iter().map(RecordBatch::num_rows).sum());
    }
    rows.retain(|&rows| rows > 0);
    rows.sort();
    rows
}

#[tokio::test]
async fn a_failed_flush_is_not_overtaken() {
    let mut world = World::new();
    world.settings.memtable_rows = 10;
    let docs = world.create().await;
    docs.node.faults.always(Op::Put, "_gen_1/", Fault::Fail);
    docs.upsert(&rows(1..=10, "red")).await;
    docs.upsert(&rows(11..=20, "red")).await;
    assert!(matches!(docs.shard().flush().await, Err(Error::Unavailable(_))));
    assert_eq!(docs.status().generations, 0);
    assert_eq!(world.crash(docs).await.scan(None).await, rows(1..=20, "red"));
}

#[tokio::test]
async fn flushing_goes_on_when_the_store_heals() {
    let world = World::new();
    let docs = world.create().await;
    let outage = docs.node.faults.always(Op::Put, GENERATION, Fault::Fail);
    docs.upsert(&rows(1..=10, "red")).await;
    assert!(docs.shard().flush().await.is_err() && docs.shard().error().is_some());
    outage.lift();
    eventually("the flush is tried again", async || docs.status().generations == 1).await;
    assert!(docs.shard().error().is_none());
    let docs = world.crash(docs).await;
    assert_eq!((docs.status().replayed_rows, docs.count(None).await), (0, 10));
}

#[tokio::test]
async fn a_flush_does_not_pass_a_write_that_is_logged_and_not_yet_applied() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&[row(1, "red")]).await;
    let stall = docs.node.faults.once(Op::Put, WAL, Fault::StallReply);
    let write = docs.send(&[row(2, "red")], &Sequence::default()).await.unwrap();
    stall.met().await;
    let mut flush = Box::pin(docs.shard().flush());
    assert!((&mut flush).now_or_never().is_none());
    stall.lift();
    write.wait().await.unwrap();
    assert_eq!(flush.await.unwrap().rows, 2);
    assert_eq!(world.crash(docs).await.scan(None).await, rows(1..=2, "red"));
}

#[tokio::test]
async fn an_acknowledgement_waits_for_its_own_entry() {
    for with_successor in [false, true] {
        let world = World::new();
        let docs = world.create().await;
        docs.upsert(&[row(1, "red")]).await;
        docs.run(Job::Flush).await;
        let stall = docs.node.faults.once(Op::Put, WAL, Fault::Stall);
        let mut ack = Box::pin(docs.send(&[row(2, "red")], &Sequence::default()).await.unwrap().wait());
        stall.met().await;
        assert_eq!(docs.get(&[1, 2]).await, [row(1, "red")]);
        assert!((&mut ack).now_or_never().is_none());

        if with_successor {
            world.open().await;
        } else {
            docs.node.faults.always(Op::Put, WAL, Fault::Fail);
            stall.refuse();
        }
        stall.lift();
        match ack.await {
            Err(Error::Fenced { ours: 1, theirs: 2, .. }) => assert!(with_successor),
            Err(Error::Unavailable(_)) => assert!(!with_successor),
            other => panic!("{other:?}"),
        }
        assert_eq!(world.crash(docs).await.scan(None).await, [row(1, "red")]);
    }
}

#[tokio::test]
async fn memory_is_never_ahead_of_the_log() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&[row(1, "a")]).await;
    let outage = docs.node.faults.always(Op::Put, WAL, Fault::Fail);
    assert!(matches!(docs.try_upsert(&[row(1, "b")]).await, Err(Error::Unavailable(_))));
    assert_eq!(docs.scan(None).await, [row(1, "a")]);
    outage.lift();
    docs.upsert(&[row(2, "c")]).await;
    assert_eq!(docs.scan(None).await, [row(1, "a"), row(2, "c")]);
    assert_eq!(world.crash(docs).await.scan(None).await, [row(1, "a"), row(2, "c")]);
}

#[tokio::test]
async fn a_failed_write_that_landed_reads_the_same_before_and_after_a_crash() {
    let world = World::new();
    let docs = world.create().await;
    let outage = docs.node.faults.always(Op::Put, WAL, Fault::LoseReply);
    assert!(docs.try_upsert(&[row(1, "a")]).await.is_err());
    outage.lift();
    docs.upsert(&[row(2, "b")]).await;
    assert_eq!(docs.scan(None).await, [row(1, "a"), row(2, "b")]);
    assert_eq!(world.crash(docs).await.scan(None).await, [row(1, "a"), row(2, "b")]);
}

#[tokio::test]
async fn replay_is_idempotent() {
    let (calm, world) = (World::new().create().await, World::new());
    calm.upsert(&rows(1..=8, "red fox")).await;
    let mut docs = world.create().await;
    docs.upsert(&rows(1..=5, "red fox")).await;
    for id in 6..=8 {
        docs = world.crash(docs).await;
        docs.upsert(&[row(id, "red fox")]).await;
    }
    assert_eq!(logged_rows(&world).await, [1, 1, 1, 5]);
    assert_eq!(docs.scan(None).await, rows(1..=8, "red fox"));
    assert_eq!(ids(&docs.nearest([0.0, 0.0], 20, None).await), Vec::from_iter(1..=8));
    assert_eq!(docs.matching("fox", 20, None).await, calm.matching("fox", 20, None).await);

    docs.run(Job::Compact).await;
    let docs = world.crash(docs).await;
    assert_eq!((docs.status().replayed_rows, docs.status().generations, docs.count(None).await), (0, 0, 8));
}

#[tokio::test]
async fn a_put_whose_reply_is_lost_or_whose_conflict_is_empty_counts_once() {
    for fault in [Fault::LoseReply, Fault::Conflict] {
        let world = World::new();
        let node = world.node();
        let mut rules = [SHARD_MANIFEST, WAL].map(|part| node.faults.once(Op::Put, part, fault)).to_vec();
        let docs = node.create(definition()).await.unwrap();
        rules.extend([SHARD_MANIFEST, WAL].map(|part| docs.node.faults.once(Op::Put, part, fault)));
        docs.upsert(&[row(1, "a")]).await;
        docs.run(Job::Flush).await;
        docs.upsert(&[row(2, "b")]).await;
        join_all(rules.iter().map(Rule::met)).await;

        let status = docs.status();
        assert_eq!((status.epoch, status.wal_position, status.generations), (1, 3, 1), "{fault:?}");
        assert_eq!(logged_rows(&world).await, [1, 1]);
        assert_eq!(world.crash(docs).await.scan(None).await, [row(1, "a"), row(2, "b")]);
    }
}

#[tokio::test]
async fn writes_that_wait_share_one_entry() {
    let world = World::new();
    let docs = world.create().await;
    let (stall, sequence) = (docs.node.faults.once(Op::Put, WAL, Fault::Stall), Sequence::default());
    let mut acks = vec![docs.send(&[row(1, "0")], &sequence).await.unwrap().wait()];
    stall.met().await;
    for number in 1..=100 {
        acks.push(docs.send(&[row(1, &number.to_string())], &sequence).await.unwrap().wait());
    }
    stall.lift();
    assert!(join_all(acks).await.iter().all(Result::is_ok));
    assert_eq!(logged_rows(&world).await, [1, 100]);
    assert_eq!(docs.scan(None).await, [row(1, "100")]);
}

#[tokio::test]
async fn a_stream_stops_at_its_first_failure() {
    let world = World::new();
    let (docs, stream) = (world.create().await, Sequence::default());
    docs.send(&[row(1, "1")], &stream).await.unwrap().wait().await.unwrap();
    let outage = docs.node.faults.always(Op::Put, WAL, Fault::Fail);
    assert!(docs.send(&[row(1, "2")], &stream).await.unwrap().wait().await.is_err());
    outage.lift();
    assert!(docs.send(&[row(1, "3")], &stream).await.unwrap().wait().await.is_err());
    assert_eq!(docs.scan(None).await, [row(1, "1")]);

    docs.upsert(&[row(1, "2")]).await;
    docs.upsert(&[row(1, "3")]).await;
    assert_eq!(world.crash(docs).await.scan(None).await, [row(1, "3")]);
}

#[tokio::test]
async fn a_write_too_long_for_one_entry_is_all_or_nothing() {
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..definition() }).await.unwrap();
    let long = rows(0..MAX_ENTRY_ROWS as i64 + 5, "");
    // The fence is entry 1, so the write's second entry is 3.
    let stall = docs.node.faults.once(Op::Put, &format!("{:064b}.arrow", 3_u64.reverse_bits()), Fault::Stall);
    docs.send(&long, &Sequence::default()).await.unwrap();
    stall.met().await;
    assert_eq!((logged_rows(&world).await, docs.count(None).await), (vec![MAX_ENTRY_ROWS], 0));

    let docs = world.crash(docs).await;
    docs.upsert(&[row(-1, "")]).await;
    assert_eq!(docs.count(None).await, 1);
    docs.upsert(&long).await;
    assert_eq!(world.crash(docs).await.count(None).await, long.len() + 1);
}

#[tokio::test]
async fn a_damaged_or_missing_entry_is_named() {
    let world = World::new();
    let docs = world.create().await;
    let fence = world.objects(WAL).await;
    docs.upsert(&[row(1, "red")]).await;
    let entry = world.objects(WAL).await.into_iter().find(|path| !fence.contains(path)).unwrap();
    docs.upsert(&[row(2, "red")]).await;
    let good = world.store.get(&entry).await.unwrap().bytes().await.unwrap();

    for damaged in [Some(good.slice(..good.len() / 2)), Some(good.slice(..0)), None] {
        match damaged {
            Some(bytes) => drop(world.store.put(&entry, bytes.into()).await.unwrap()),
            None => world.store.delete(&entry).await.unwrap(),
        }
        let error = world.node().open().await.err().unwrap();
        assert!(matches!(&error, Error::Damaged { object, .. } if *object == entry.to_string()), "{error}");
    }
    world.store.put(&entry, good.into()).await.unwrap();
    assert_eq!(world.open().await.scan(None).await, rows(1..=2, "red"));
}

#[tokio::test]
async fn a_log_larger_than_the_memtable_is_flushed_as_it_is_replayed() {
    let mut world = World::new();
    let docs = world.create().await;
    for id in 0..40 {
        docs.upsert(&[row(id % 25, &id.to_string())]).await;
    }
    let expected = docs.scan(None).await;
    (world.settings.memtable_rows, world.settings.unmerged_generations) = (3, 2);
    let docs = world.crash(docs).await;
    assert!(docs.status().memtable_rows <= 6);
    assert_eq!(docs.scan(None).await, expected);
}
