//! A table's shards are replaced, and nothing that the old ones knew is lost.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use pennon::error::Error;
use pennon::format::dataset::layout;
use pennon::table::{At, FeedRequest, Merge};
use rand::SeedableRng;
use rand::rngs::StdRng;

use super::feed::{inserts, replay, since, with_feed};
use super::*;
use crate::kit::feed::{by_key, changes_of, read, request};
use crate::kit::model::Write;

async fn create(world: &World, shards: u32, definition: Definition) -> Docs {
    world.node().create(Definition { shards, ..definition }).await.unwrap()
}

/// Fails the puts to one shard's log.
fn break_log(docs: &Docs, shard: usize) {
    docs.node.faults.always(Op::Put, &format!("{}{WAL}", docs.table.shards().shards()[shard].id()), Fault::Fail);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_only_some_old_shards_got_is_completed_by_its_resend() {
    let world = World::new();
    let docs = create(&world, 3, definition()).await;
    write(&docs, upsert(&[row(0, "first")]), from("p", 1)).await.unwrap();
    break_log(&docs, 2);
    assert!(write(&docs, upsert(&rows(1..40, "sent")), from("p", 2)).await.is_err());
    let mut docs = world.crash(docs).await;
    let stored = docs.ids_where("id > 0").await;
    docs.upsert(&rows(stored.clone(), "later")).await;
    for shards in [1, 4] {
        docs.reshard(shards).await;
        assert_eq!(docs.table.last_applied("p").await.unwrap(), Some(1));
    }

    let resent = counts(&docs, upsert(&rows(1..40, "sent")), from("p", 2)).await;
    assert!((1..39).contains(&stored.len()) && resent == [39 - stored.len(), 0, stored.len()], "{resent:?}");
    assert_eq!((docs.ids_where("text = 'later'").await, docs.count(None).await), (stored, 40));
    docs.reshard(2).await;
    assert_eq!(docs.table.last_applied("p").await.unwrap(), Some(2));
    assert_eq!(counts(&docs, upsert(&rows(1..40, "sent")), from("p", 2)).await, [0, 0, 39]);
}

#[tokio::test(start_paused = true)]
async fn a_write_with_a_filter_is_resent_only_for_the_keys_of_the_shards_that_missed_it() {
    for replaces in [false, true] {
        let world = World::new();
        let docs = create(&world, 2, definition()).await;
        let change = |docs: &Docs| match filter(docs, "text = 'old'") {
            old if replaces => Change::Merge(Merge { delete_others: Some(old), ..Merge::new(Row::batch(&[])) }),
            old => Change::DeleteWhere(old),
        };
        docs.upsert(&rows(0..30, "old")).await;
        break_log(&docs, 1);
        assert!(write(&docs, change(&docs), from("p", 1)).await.is_err());
        let mut docs = world.crash(docs).await;
        let missed = docs.ids_where("true").await;
        let again = Vec::from_iter((0..30).filter(|id| !missed.contains(id)));
        docs.upsert(&rows(again.clone(), "old")).await;

        docs.reshard(3).await;
        assert_eq!(write(&docs, change(&docs), from("p", 1)).await.unwrap().deleted, missed.len());
        assert!(!again.is_empty() && !missed.is_empty() && docs.ids_where("true").await == again);
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_old_shards_had_in_part_goes_on_where_each_stopped() {
    let mut world = World::new();
    world.memory = 64 << 20;
    // The queue has room for one part.
    world.settings.memtable_bytes = 4 << 20;
    let mut docs = create(&world, 2, definition()).await;
    let (ids, mut done) = (Vec::from_iter(0..40_000), 0);
    docs.upsert(&[row(0, "red"), row(39_999, "red")]).await;
    for shards in [3, 2] {
        let stall = docs.node.faults.always(Op::Put, WAL, Fault::StallReply);
        tokio::select! {
            _ = write(&docs, Change::Delete(keys(&ids)), from("p", 1)) => panic!("its put is stalled"),
            () = async { stall.met().await; tokio::time::sleep(Duration::from_secs(1)).await } => {}
        }
        docs = world.crash(docs).await;
        done += docs.table.shards().shards().iter().map(|shard| shard.status().replayed_rows as usize).sum::<usize>();
        docs.reshard(shards).await;
    }
    let mut share = docs.table.route(Change::Delete(keys(&[]))).unwrap();
    share.restrict(&[0]).unwrap();
    assert!(matches!(
        docs.table.submit(share, from("p", 1), &Sequence::default(), PATIENCE).await,
        Err(Error::Invalid(_))
    ));
    docs.upsert(&[row(0, "again")]).await;
    let [applied, _, duplicates] = counts(&docs, Change::Delete(keys(&ids)), from("p", 1)).await;
    assert!(
        applied > 0 && duplicates == done - 2 && applied + duplicates == ids.len(),
        "{applied}, {duplicates}, {done}"
    );
    assert_eq!(docs.scan(None).await, [row(0, "again")]);
}

#[tokio::test]
async fn rounds_and_deleted_keys_are_remembered_without_being_copied() {
    let world = World::new();
    let mut docs = create(&world, 1, sequenced()).await;
    let attempt = |producer: &str, number| Origin { round: Some(("job".into(), number)), ..from(producer, 1) };
    let at = |ids: std::ops::Range<i64>, sequence| Vec::from_iter(ids.map(|id| version(id, sequence, "red")));
    docs.table.write(delete_at(&at(0..20, 10))).await.unwrap();
    assert_eq!(counts(&docs, upsert(&at(50..60, 1)), attempt("a", 7)).await, [10, 0, 0]);
    docs.reshard(3).await;
    docs.table.write(delete_at(&at(10..30, 20))).await.unwrap();
    docs.run(Job::Flush).await;
    let notes = world.objects(NOTES).await;
    docs.reshard(2).await;
    docs.optimize().await;
    assert_eq!(world.objects(NOTES).await, notes);

    let docs = world.crash(docs).await;
    assert_eq!(counts(&docs, upsert(&at(0..40, 9)), Origin::default()).await, [10, 30, 0]);
    assert_eq!(counts(&docs, upsert(&at(0..30, 15)), Origin::default()).await, [10, 20, 0]);
    assert!(matches!(write(&docs, upsert(&at(50..51, 1)), attempt("b", 6)).await, Err(Error::Invalid(_))));
    assert_eq!(counts(&docs, upsert(&at(50..65, 1)), attempt("c", 7)).await, [5, 0, 10]);
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_of_the_feed_keep_their_keys_and_their_order() {
    let mut world = World::new();
    (world.settings.memtable_rows, world.settings.maintain) = (100, true);
    let mut docs = create(&world, 2, with_feed()).await;
    let first = docs.table.cursors().await.unwrap().0;
    let mut readers = [None, Some(0), Some(1)].map(|shard| (shard, first.clone(), BTreeMap::new(), BTreeMap::new()));
    let mut random = StdRng::seed_from_u64(1);
    for shards in [2, 4, 3, 1, 6] {
        docs.reshard(shards).await;
        for _ in 0..15 {
            docs.table.write(Write::any(&mut random, None).change()).await.unwrap();
        }
        if shards == 4 {
            continue;
        }
        for (shard, cursor, copy, orders) in &mut readers {
            let wanted = FeedRequest { shard: *shard, ..request(&docs.table, Some(cursor)).await.unwrap() };
            let mut reader = docs.table.changes(wanted).await.unwrap();
            while let Some(batch) = reader.next().await.unwrap() {
                replay(copy, changes_of(&batch.rows));
                let numbers = |name| batch.rows[name].as_primitive::<Int64Type>().values().to_vec();
                for (id, order) in numbers("id").into_iter().zip(numbers("_order")) {
                    assert!(orders.insert(id, order) < Some(order));
                }
                *cursor = batch.cursor.unwrap();
            }
        }
        let [whole, even, odd] = readers.each_ref().map(|(_, _, copy, _)| Vec::from_iter(copy.values().cloned()));
        assert_eq!(whole, docs.scan(None).await);
        assert_eq!(by_key(inserts([even, odd].concat())), inserts(whole));
    }
    assert_eq!(docs.table.cursors().await.unwrap().0, first);

    // Nothing says how many readers share this cursor, or that the other one is for all keys.
    for (cursor, shard) in [(&first, Some(0)), (&readers[1].1, None)] {
        let wanted = FeedRequest { shard, ..request(&docs.table, Some(cursor)).await.unwrap() };
        assert!(matches!(docs.table.changes(wanted).await, Err(Error::Invalid(_))));
    }
}

#[tokio::test]
async fn a_snapshot_from_an_old_cursor_is_shared_among_any_number_of_readers() {
    let mut docs = create(&World::new(), 2, with_feed()).await;
    docs.upsert(&rows(0..30, "old")).await;
    let (_, cursor) = docs.table.cursors().await.unwrap();
    docs.upsert(&rows(25..30, "new")).await;
    docs.reshard(4).await;
    docs.upsert(&rows(20..25, "new")).await;
    for count in [1, 3, 4, 8] {
        let mut seen = Vec::new();
        for shard in 0..count {
            let wanted = request(&docs.table, Some(&cursor)).await.unwrap();
            let (until, shard, shards) = (Some(cursor.clone()), Some(shard), Some(count));
            seen.extend(
                read(&docs.table, FeedRequest { snapshot: true, until, shard, shards, ..wanted }).await.unwrap().0,
            );
        }
        assert_eq!(by_key(seen), inserts(rows(0..20, "old")));
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_at_any_step_leaves_the_old_shards_or_the_new() {
    let mut outcomes = BTreeMap::new();
    for part in [SHARD_MANIFEST, "/_versions/", WAL] {
        for (passed, fault) in (0..7).flat_map(|passed| [(passed, Fault::Stall), (passed, Fault::StallReply)]) {
            let world = World::new();
            let docs = create(&world, 2, Definition { indexes: Vec::new(), ..with_feed() }).await;
            let (cursor, _) = docs.table.cursors().await.unwrap();
            write(&docs, upsert(&rows(0..9, "old")), from("p", 1)).await.unwrap();
            docs.run(Job::Compact).await;
            let stalls = Vec::from_iter((0..=passed).map(|_| docs.node.faults.once(Op::Put, part, fault)));
            let crash = async {
                for stall in &stalls[..passed] {
                    stall.met().await;
                    stall.lift();
                }
                stalls[passed].met().await;
            };
            tokio::select! { () = crash => {}, done = docs.node.catalog.reshard("docs", 3, None) => drop(done.unwrap()) }

            let docs = world.crash(docs).await;
            *outcomes.entry(docs.table.shards().shards().len()).or_insert(0) += 1;
            assert_eq!(counts(&docs, upsert(&rows(0..9, "old")), from("p", 1)).await, [0, 0, 9]);
            docs.upsert(&rows(9..18, "old")).await;
            assert_eq!(by_key(since(&docs, &cursor).await.unwrap()), inserts(rows(0..18, "old")));
        }
    }
    assert_eq!(Vec::from_iter(outcomes.into_keys()), [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn a_node_that_stalls_before_its_commit_loses_no_write_of_its_successor() {
    let world = World::new();
    let old = create(&world, 2, definition()).await;
    let stall = old.node.faults.once(Op::Put, "/_versions/", Fault::Stall);
    let take_over = async {
        stall.met().await;
        let new = world.open().await;
        new.upsert(&rows(0..9, "kept")).await;
        stall.lift();
        new
    };
    let (resharded, new) = tokio::join!(old.node.catalog.reshard("docs", 3, None), take_over);
    assert!(resharded.is_err());
    let docs = world.crash(new).await;
    assert_eq!((docs.scan(None).await, docs.table.shards().shards().len()), (rows(0..9, "kept"), 2));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_opens_the_old_shards_late_claims_none() {
    let world = World::new();
    let mut docs = create(&world, 2, definition()).await;
    let late = world.node();
    let stall = late.faults.always(Op::List, SHARD_MANIFEST.trim_end_matches('/'), Fault::Stall);
    let reshard = async {
        stall.met().await;
        docs.reshard(3).await;
        stall.lift();
    };
    let (opened, ()) = tokio::join!(late.catalog.table("docs"), reshard);
    assert!(matches!(opened, Err(Error::Unavailable(_))));
    docs.upsert(&rows(0..9, "kept")).await;
}

#[tokio::test]
async fn old_fragments_become_fragments_of_the_new_shards_and_old_versions_can_be_restored() {
    let mut docs = create(&World::new(), 2, definition()).await;
    docs.upsert(&rows(0..60, "old")).await;
    let past = docs.table.checkpoint().await.unwrap();
    for shards in [3, 2] {
        docs.reshard(shards).await;
        docs.upsert(&rows(0..10, "new")).await;
        docs.run(Job::Optimize { older_than: None, retention: None }).await;
        let base = docs.table.shards().base();
        let owners =
            Vec::from_iter(base.dataset().fragments().iter().map(|fragment| layout::shard_of(fragment).unwrap()));
        assert!(owners.iter().all(|owner| base.dataset().shard_ids().contains(owner)));
        // Each merge looks only in its own shard's fragments.
        docs.upsert(&rows(0..30, "new")).await;
        docs.run(Job::Compact).await;
        assert_eq!(docs.scan(None).await, [rows(0..30, "new"), rows(30..60, "old")].concat());
        assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
    }
    docs.node.catalog.restore("docs", At::Version(past)).await.unwrap();
    docs.table = docs.node.catalog.table("docs").await.unwrap();
    docs.upsert(&rows(0..30, "last")).await;
    docs.run(Job::Compact).await;
    assert_eq!(docs.scan(None).await, [rows(0..30, "last"), rows(30..60, "old")].concat());
}

#[test]
fn old_shards_go_once_their_changes_and_notes_have_expired() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (world, docs, cursor) = runtime.block_on(async {
        let world = World::new();
        let mut docs = create(&world, 2, with_feed()).await;
        let (cursor, _) = docs.table.cursors().await.unwrap();
        write(&docs, upsert(&rows(0..9, "red")), from("p", 1)).await.unwrap();
        docs.reshard(1).await;
        docs.optimize().await;
        assert_eq!(since(&docs, &cursor).await.unwrap().len(), 9);
        (world, docs, cursor)
    });
    let after = |hours: u64, step: &dyn Fn()| {
        pennon::runtime::simulate(hours, pennon::runtime::now() + Duration::from_secs(hours * 3600), step)
    };
    after(2, &|| {
        runtime.block_on(async {
            let mut slow = docs.table.changes(request(&docs.table, Some(&cursor)).await.unwrap()).await.unwrap();
            docs.optimize().await;
            assert!(matches!(slow.next().await, Err(Error::Expired(_))));
            assert!(matches!(since(&docs, &cursor).await, Err(Error::Expired(_))));
            assert_eq!((world.objects(WAL).await.len(), world.objects(GENERATION).await.len()), (3, 0));
            assert_eq!(docs.table.last_applied("p").await.unwrap(), Some(1));
        })
    });
    after(8 * 24, &|| {
        runtime.block_on(async {
            docs.optimize().await;
            assert_eq!(
                (world.objects(NOTES).await.len(), docs.table.shards().base().dataset().retired().len()),
                (0, 0)
            );
        })
    });
}

#[tokio::test]
async fn a_resharded_table_can_be_released_and_adopted_or_dropped_and_made_anew() {
    let world = World::new();
    let mut docs = create(&world, 2, definition()).await;
    docs.upsert(&rows(0..9, "red")).await;
    docs.reshard(3).await;
    docs.node.catalog.remove("docs", pennon::table::Files::Keep).await.unwrap();
    let adoption = pennon::maintenance::Adoption { key: definition().key, ..Default::default() };
    docs.table = docs.node.catalog.adopt("docs", adoption).await.unwrap();
    assert_eq!((docs.count(None).await, docs.table.shards().shards().len()), (9, 3));

    docs.node.catalog.drop_table("docs", true).await.unwrap();
    let docs = create(&world, 2, definition()).await;
    docs.upsert(&rows(0..5, "new")).await;
    assert_eq!(docs.scan(None).await, rows(0..5, "new"));
}
