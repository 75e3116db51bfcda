//! A shard has one owner, and a key has one shard.

use std::time::Duration;

use pennon::error::Error;
use pennon::format::wal::Origin;
use pennon::shard::{Action, Columns, Part, Plan, Sequence, Witness};
use pennon::table::{Definition, Job};

use crate::kit::*;

/// Writes, flushes and merges several times, so that cleanup has entries and manifests to remove.
async fn churn(docs: &Docs, ids: std::ops::RangeInclusive<i64>) {
    for id in ids {
        docs.upsert(&[row(id, "red")]).await;
        docs.run(Job::Compact).await;
    }
    docs.shard().collect_garbage().await.unwrap();
}

#[tokio::test]
async fn a_stalled_owner_stays_fenced_after_cleanup() {
    for first_call in ["write", "read", "flush"] {
        let world = World::new();
        let old = world.create().await;
        for id in 1..=3 {
            old.upsert(&[row(id, "red")]).await;
        }
        let new = world.open().await;
        churn(&new, 5..=8).await;
        // Two fences, and the first and last manifest of the second epoch after the one of the first.
        assert_eq!((world.objects(WAL).await.len(), world.objects(".binpb").await.len()), (2, 3));

        let error = match first_call {
            "write" => old.try_upsert(&[row(99, "red")]).await.err(),
            "read" => old.try_get(&[5]).await.err(),
            _ => old.shard().flush().await.err(),
        };
        assert!(matches!(error, Some(Error::Fenced { ours: 1, theirs: 2, .. })), "{first_call}: {error:?}");
        assert!(matches!(old.try_upsert(&[row(99, "red")]).await, Err(Error::Fenced { .. })));
        assert_eq!(world.crash(new).await.scan(None).await, rows([1, 2, 3, 5, 6, 7, 8], "red"));
    }
}

#[tokio::test]
async fn a_slow_fence_lands_at_the_true_end() {
    let world = World::new();
    let old = world.create().await;
    let node = world.node();
    let stall = node.faults.once(Op::Put, WAL, Fault::Stall);
    let opening = tokio::spawn(node.open());
    stall.met().await;
    for id in 1..=3 {
        old.upsert(&[row(id, "red")]).await;
    }
    assert!(matches!(old.shard().flush().await, Err(Error::Fenced { .. })));
    old.shard().collect_garbage().await.unwrap();
    stall.lift();
    assert_eq!(opening.await.unwrap().unwrap().scan(None).await, rows(1..=3, "red"));
    assert!(old.try_upsert(&[row(4, "red")]).await.is_err());
}

#[tokio::test]
async fn a_fence_in_a_collected_slot_opens_nothing() {
    let world = World::new();
    let first = world.create().await;
    let node = world.node();
    let stall = node.faults.once(Op::Put, WAL, Fault::Stall);
    let opening = tokio::spawn(node.open());
    stall.met().await;
    first.upsert(&[row(1, "red")]).await;
    let third = world.open().await;
    churn(&third, 2..=3).await;
    stall.lift();
    assert!(matches!(opening.await.unwrap(), Err(Error::Fenced { ours: 2, theirs: 3, .. })));
    third.upsert(&[row(4, "red")]).await;
    assert_eq!(world.crash(third).await.scan(None).await, rows(1..=4, "red"));
}

#[tokio::test]
async fn a_claim_in_a_collected_slot_is_made_again() {
    let world = World::new();
    let old = world.create().await;
    let node = world.node();
    let stall = node.faults.once(Op::Put, SHARD_MANIFEST, Fault::Stall);
    let opening = tokio::spawn(node.open());
    stall.met().await;
    churn(&old, 1..=3).await;
    stall.lift();
    let new = opening.await.unwrap().unwrap();
    assert_eq!(new.scan(None).await, rows(1..=3, "red"));
    assert!(matches!(old.try_upsert(&[row(99, "red")]).await, Err(Error::Fenced { .. })));
}

#[tokio::test]
async fn an_old_owner_serves_no_read_that_misses_a_write_of_the_new_one() {
    let mut world = World::new();
    world.settings.lease = Duration::from_millis(300);
    let old = world.create().await;
    old.upsert(&[row(1, "old")]).await;
    // It cannot find out about its successor, so only the lease's end stops it.
    old.node.faults.always(Op::Get, SHARD_MANIFEST, Fault::Fail);
    world.open().await.upsert(&[row(1, "new")]).await;
    assert!(matches!(old.try_get(&[1]).await, Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn an_old_owner_serves_no_read_that_misses_what_a_read_of_the_new_one_saw() {
    let mut world = World::new();
    world.settings.lease = Duration::from_millis(300);
    let old = world.create().await;
    old.upsert(&[row(1, "old")]).await;
    old.node.faults.always(Op::Get, SHARD_MANIFEST, Fault::Fail);
    let logged = old.node.faults.once(Op::Put, WAL, Fault::StallReply);
    let _unanswered = old.send(&[row(1, "new")], &Sequence::default()).await.unwrap();
    logged.met().await;
    assert_eq!(world.open().await.get(&[1]).await, [row(1, "new")]);
    assert!(matches!(old.try_get(&[1]).await, Err(Error::Unavailable(_))));
}

#[tokio::test]
async fn a_released_shard_has_no_lease_to_wait_for() {
    let mut world = World::new();
    world.settings.lease = Duration::from_secs(3600);
    let old = world.create().await;
    old.upsert(&[row(1, "old")]).await;
    old.node.catalog.close().await;
    assert!(old.try_get(&[1]).await.is_err());
    let new = world.open().await;
    tokio::time::timeout(Duration::from_secs(600), new.upsert(&[row(1, "new")])).await.unwrap();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_successor_skips_the_lease_only_if_every_earlier_owner_is_known_to_have_ended() {
    let mut world = World::new();
    world.settings.lease = Duration::from_secs(3600);
    let next_process = |world: &mut World| {
        let witness = Witness::new().unwrap();
        world.settings.witness = Some(witness.id());
        witness
    };
    // A killed process leaves its file, unlocked.
    let kill = |witness: Witness| {
        let path = witness.path().to_owned();
        drop(witness);
        std::fs::File::create(&path).unwrap();
        path
    };
    let answers = async |world: &World, patience| {
        let docs = world.open().await;
        tokio::time::timeout(Duration::from_millis(patience), docs.get(&[1])).await.ok()
    };

    let first = next_process(&mut world);
    world.create().await.upsert(&[row(1, "old")]).await;
    let left = kill(first);
    let _alive = next_process(&mut world);
    assert_eq!(answers(&world, 600_000).await, Some(vec![row(1, "old")]));
    assert!(!left.exists());

    let third = next_process(&mut world);
    assert_eq!(answers(&world, 500).await, None);
    // It ends while the second may still be serving reads.
    let left = kill(third);
    let _fourth = next_process(&mut world);
    assert_eq!(answers(&world, 500).await, None);
    std::fs::remove_file(left).unwrap();
}

#[tokio::test]
async fn a_writer_from_before_a_drop_cannot_write_into_the_new_table() {
    for shards in [1, 3] {
        let world = World::new();
        let old = world.create().await;
        old.upsert(&[row(0, "old")]).await;
        old.run(Job::Flush).await;
        old.upsert(&[row(1, "old")]).await;
        let node = world.node();
        node.catalog.drop_table("docs", false).await.unwrap();
        assert_eq!(world.objects(GENERATION).await, []);
        let new = node.create(Definition { shards, ..definition() }).await.unwrap();
        new.upsert(&[row(2, "new")]).await;
        assert!(matches!(old.try_upsert(&[row(3, "old")]).await, Err(Error::Fenced { .. })));
        assert_eq!(new.scan(None).await, [row(2, "new")]);
        assert_eq!(world.crash(new).await.scan(None).await, [row(2, "new")]);
    }
}

#[tokio::test]
async fn rows_that_an_interrupted_drop_left_in_the_log_do_not_come_back() {
    let world = World::new();
    let old = world.create().await;
    old.upsert(&[row(1, "old")]).await;
    old.node.faults.always(Op::List, "_mem_wal", Fault::Fail);
    assert!(old.node.catalog.drop_table("docs", false).await.is_err());
    assert_eq!(world.create().await.scan(None).await, []);
}

#[tokio::test]
async fn one_key_has_one_shard() {
    let world = World::new();
    let by = |column: &str| Definition { shards: 4, shard_by: Some(column.into()), ..definition() };
    let error = world.node().create(by("text")).await.err().unwrap();
    assert!(error.to_string().contains("cannot shard by 'text'"), "{error}");

    let docs = world.node().create(by("id")).await.unwrap();
    docs.upsert(&[row(1, "eu")]).await;
    docs.upsert(&[row(1, "us")]).await;
    let shards = docs.table.shards().shards();
    // Lance hashes the int64 1 to 1392991556.
    assert_eq!(Vec::from_iter(shards.iter().map(|shard| shard.status().memtable_rows)), [2, 0, 0, 0]);

    let stray =
        Columns { ids: docs.table.schema().columns().into(), arrays: Row::batch(&[row(1, "asia")]).into_parts().1 };
    let stray = Part::split(&stray, 0, 0, docs.table.shard_column(), 4).unwrap().remove(0);
    let plan = Plan {
        action: Action::Upsert,
        origin: Origin::default(),
        returns_keys: false,
        blob_hashes: Default::default(),
    };
    assert!(matches!(shards[1].submit(stray, plan.into(), Sequence::default()), Err(Error::Invalid(_))));
    assert_eq!(docs.scan(None).await, [row(1, "us")]);
}
