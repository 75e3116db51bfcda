//! A batch that is sent again is applied once.

use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use object_store::path::Path;
use pennon::error::Error;
use pennon::format::notes::{Note, Notes, file, keys as note_keys};
use pennon::table::{Merge, StreamOptions};

use super::*;

#[tokio::test]
async fn a_resend_after_a_lost_acknowledgement_is_a_duplicate() {
    for place in PLACES {
        let world = World::new();
        let docs = world.create().await;
        let batch = |number: u64| upsert(&[row(1, &number.to_string())]);
        for number in 1..=8 {
            assert_eq!(counts(&docs, batch(number), from("p", number)).await, [1, 0, 0]);
        }
        let docs = place.bring(&world, docs).await;
        assert_eq!(counts(&docs, batch(1), from("p", 1)).await, [0, 0, 1]);
        assert_eq!(docs.scan(None).await, [row(1, "8")]);
        assert_eq!(docs.table.last_applied("p").await.unwrap(), Some(8));
        assert_eq!(docs.table.last_applied("q").await.unwrap(), None);
        assert_eq!(counts(&docs, batch(1), from("q", 1)).await, [1, 0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_goes_on_from_its_failed_batch_whether_or_not_that_landed() {
    for (fault, duplicates) in [(Fault::Fail, 0), (Fault::LoseReply, 1)] {
        let docs = World::new().node().create(Definition { key: Vec::new(), ..definition() }).await.unwrap();
        let batch = |number: u64| upsert(&[row(number as i64, "red")]);
        let stream = Sequence::default();
        queue(&docs, batch(1), from("p", 1), &stream).await.unwrap().wait().await.unwrap();
        let rules = [docs.node.faults.always(Op::Put, WAL, fault), docs.node.faults.always(Op::Get, WAL, Fault::Fail)];
        let second = queue(&docs, batch(2), from("p", 2), &stream).await.unwrap();
        rules[0].met().await;
        let third = queue(&docs, batch(3), from("p", 3), &stream).await.unwrap();
        assert!(second.wait().await.is_err() && third.wait().await.is_err());
        rules.iter().for_each(Rule::lift);

        assert_eq!(counts(&docs, batch(2), from("p", 2)).await, [1 - duplicates, 0, duplicates]);
        assert_eq!(counts(&docs, batch(3), from("p", 3)).await, [1, 0, 0]);
        assert_eq!(docs.scan(None).await, rows(1..4, "red"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_or_a_skip_is_answered_only_once_its_cause_is_durable() {
    let docs = World::new().node().create(sequenced()).await.unwrap();
    let stall = docs.node.faults.always(Op::Put, WAL, Fault::Stall);
    let send =
        async |row: Row, origin| queue(&docs, upsert(&[row]), origin, &Sequence::default()).await.unwrap().wait();
    let first = send(version(1, 20, "new"), from("p", 1)).await;
    stall.met().await;
    let resent = send(version(1, 20, "new"), from("p", 1)).await;
    let mut answers = join_all([first, resent, send(version(1, 10, "old"), Origin::default()).await]).boxed();
    assert!(tokio::time::timeout(Duration::from_secs(60), &mut answers).await.is_err());

    let failing = docs.node.faults.always(Op::Put, WAL, Fault::Fail);
    stall.refuse();
    stall.lift();
    assert!(answers.await.iter().all(Result::is_err));
    failing.lift();
    assert_eq!(counts(&docs, upsert(&[version(1, 10, "old")]), Origin::default()).await, [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_only_some_shards_got_is_completed_by_its_resend() {
    let world = World::new();
    let docs = world.node().create(Definition { shards: 2, ..definition() }).await.unwrap();
    write(&docs, upsert(&[row(0, "red")]), from("p", 1)).await.unwrap();
    docs.node.faults.always(Op::Put, &format!("{}{WAL}", docs.table.shards().shards()[1].id()), Fault::Fail);
    assert!(write(&docs, upsert(&rows(0..20, "red")), from("p", 2)).await.is_err());
    let stored = docs.count(None).await;

    let docs = world.crash(docs).await;
    assert_eq!(docs.table.last_applied("p").await.unwrap(), Some(1));
    let [applied, _, duplicates] = counts(&docs, upsert(&rows(0..20, "red")), from("p", 2)).await;
    assert!(applied + duplicates == 20 && (stored - 1..=stored).contains(&duplicates) && applied > 0);
    assert_eq!((docs.table.last_applied("p").await.unwrap(), docs.count(None).await), (Some(2), 20));
}

#[tokio::test]
async fn a_batch_in_several_requests_is_applied_once_it_has_them_all() {
    let docs = World::new().create().await;
    let request = |part: u32, more| Origin { part, more, ..from("p", 0) };
    assert_eq!(counts(&docs, upsert(&rows(0..3, "red")), request(3, true)).await, [3, 0, 0]);
    assert_eq!(docs.table.last_applied("p").await.unwrap(), None);
    assert_eq!(counts(&docs, upsert(&rows(0..3, "red")), request(3, true)).await, [0, 0, 3]);
    assert_eq!(counts(&docs, upsert(&rows(3..5, "red")), request(5, false)).await, [2, 0, 0]);
    assert_eq!(docs.table.last_applied("p").await.unwrap(), Some(0));
    assert_eq!(counts(&docs, upsert(&rows(0..9, "red")), request(9, false)).await, [0, 0, 9]);
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_is_cut_into_parts_goes_on_where_it_failed() {
    let mut world = World::new();
    world.memory = 64 << 20;
    // The queue has room for one part.
    world.settings.memtable_bytes = 8 << 20;
    let docs = world.create().await;
    docs.upsert(&[row(0, "red"), row(29_999, "red")]).await;
    let (ids, stall) = (Vec::from_iter(0..30_000), docs.node.faults.once(Op::Put, WAL, Fault::StallReply));
    tokio::select! {
        _ = write(&docs, Change::Delete(keys(&ids)), from("p", 1)) => panic!("its put is stalled"),
        () = stall.met() => {}
    }
    let docs = world.crash(docs).await;
    docs.upsert(&[row(0, "again")]).await;
    let [applied, _, duplicates] = counts(&docs, Change::Delete(keys(&ids)), from("p", 1)).await;
    assert!(applied > 0 && duplicates > 0 && applied + duplicates == ids.len(), "{applied} and {duplicates}");
    assert_eq!(docs.scan(None).await, [row(0, "again")]);
}

#[tokio::test]
async fn a_round_applies_each_row_once_however_it_is_shared_out() {
    let attempt = |producer: &str, number| Origin { round: Some(("job".into(), number)), ..from(producer, 1) };
    let [on, off, other] = [row(1, "on"), row(1, "off"), row(2, "on")];
    for place in PLACES {
        let world = World::new();
        let docs = world.create().await;
        assert_eq!(counts(&docs, upsert(&[on.clone(), off.clone()]), attempt("a", 7)).await, [2, 0, 0]);
        let docs = place.bring(&world, docs).await;
        let all = [other.clone(), on.clone(), off.clone(), on.clone()];
        assert_eq!(counts(&docs, upsert(&all), attempt("b", 7)).await, [2, 0, 2]);
        assert_eq!(docs.scan(None).await, [on.clone(), other.clone()]);
        let docs = place.bring(&world, docs).await;
        assert_eq!(counts(&docs, upsert(&all[..3]), attempt("c", 7)).await, [0, 0, 3]);
        assert_eq!(counts(&docs, upsert(&all[3..]), Origin { number: 2, ..attempt("c", 7) }).await, [0, 0, 1]);

        assert_eq!(counts(&docs, upsert(&all[2..3]), attempt("d", 8)).await, [1, 0, 0]);
        let docs = place.bring(&world, docs).await;
        assert!(matches!(write(&docs, upsert(&all), attempt("e", 7)).await, Err(Error::Invalid(_))));
        assert_eq!(docs.get(&[1]).await, all[2..3]);
    }
}

#[tokio::test]
async fn a_merge_of_notes_leaves_out_past_rounds_and_what_has_expired() {
    let (store, round) = (World::new().node().catalog.store().clone(), note_keys::round("job"));
    let row = |number| note_keys::row_in_round(&round, number, b"row");
    let [older, newer, merged] = ["older", "newer", "merged"].map(Path::from);
    let keys = [round.clone(), row(1), row(2), note_keys::applied("gone"), note_keys::applied("kept")];
    for (path, number, listed) in
        [(&older, 1, vec![(0, 99), (1, 99), (3, 50), (4, 51)]), (&newer, 2, vec![(0, 99), (2, 99)])]
    {
        let mut notes = Notes::default();
        listed.into_iter().for_each(|(key, expires)| notes.insert(&keys[key], Note { value: [number, 0], expires }));
        file::write(&store, path, notes.into(), 0).await.unwrap();
    }
    file::merge(&store, &merged, &[older, newer], 50).await.unwrap();
    let mut found = [None; 5];
    file::find(&store, &merged, &keys.iter().map(Vec::as_slice).collect(), &mut found).await.unwrap();
    assert_eq!(found.map(|note| Some(note?.value[0])), [Some(2), None, Some(2), None, Some(1)]);
}

#[tokio::test]
async fn writes_that_change_nothing_leave_the_log_when_flushed() {
    let world = World::new();
    let docs = world.create().await;
    let patch = || Change::Merge(Merge::patch(Row::batch(&[row(1, "late")])));
    for number in 0..20 {
        assert_eq!(counts(&docs, patch(), from("p", number)).await, [0, 1, 0]);
        docs.run(Job::Flush).await;
    }
    eventually("old files of notes are merged and removed", async || {
        docs.optimize().await;
        world.objects(NOTES).await.len() < 4
    })
    .await;
    assert_eq!((world.objects(WAL).await.len(), world.objects(GENERATION).await.len()), (1, 0));
    let docs = world.crash(docs).await;
    docs.upsert(&[row(1, "red")]).await;
    assert_eq!(counts(&docs, patch(), from("p", 19)).await, [0, 0, 1]);
}

#[tokio::test]
async fn a_table_made_anew_has_forgotten_its_producers() {
    let world = World::new();
    let docs = world.create().await;
    write(&docs, upsert(&[row(1, "old")]), from("p", 5)).await.unwrap();
    docs.run(Job::Flush).await;
    docs.node.catalog.drop_table("docs", false).await.unwrap();
    assert_eq!(world.objects(NOTES).await, []);
    assert_eq!(counts(&world.create().await, upsert(&[row(1, "new")]), from("p", 1)).await, [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_gap_between_puts_gathers_the_writes_that_come_in_it() {
    let world = World::new();
    let docs = world.create().await;
    let gap = StreamOptions { wal_gap: Some(Duration::from_secs(1)), ..StreamOptions::default() };
    docs.table.configure(&gap).await.unwrap();
    let (docs, mut pending) = (world.crash(docs).await, Vec::new());
    let before = world.objects(WAL).await.len();
    for id in 0..100 {
        pending.push(docs.send(&[row(id, "red")], &Sequence::default()).await.unwrap().wait());
        tokio::time::sleep(Duration::from_millis(45)).await;
    }
    assert!(join_all(pending).await.iter().all(Result::is_ok));
    assert_eq!((world.objects(WAL).await.len() - before, docs.count(None).await), (6, 100));
}

#[tokio::test]
async fn a_resent_delete_spares_the_rows_that_followed_it_in_a_table_with_no_key() {
    for anonymous in [false, true] {
        let docs = World::new().node().create(Definition { key: Vec::new(), ..definition() }).await.unwrap();
        docs.upsert(&[row(1, "old")]).await;
        let origin = |number| Origin { anonymous, ..from("p", number) };
        for _ in 0..2 {
            write(&docs, Change::DeleteWhere(filter(&docs, "id = 1")), origin(1)).await.unwrap();
            write(&docs, upsert(&[row(1, "new")]), origin(2)).await.unwrap();
            assert_eq!(docs.scan(None).await, [row(1, "new")]);
        }
    }
}
