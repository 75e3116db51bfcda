//! Writes whose effect depends on what is stored.

use std::time::Duration;

use futures::future::try_join_all;
use pennon::error::Error;
use pennon::table::{Matched, Merge, StreamOptions};

use super::*;

#[tokio::test]
async fn a_late_change_loses() {
    for place in PLACES {
        let world = World::new();
        let docs = world.node().create(sequenced()).await.unwrap();
        docs.upsert(&[version(1, 20, "new"), version(2, 20, "new"), version(3, 20, "new")]).await;
        docs.table.write(delete_at(&[version(2, 30, ""), version(4, -5, "")])).await.unwrap();
        docs.delete(&[3]).await;
        let docs = place.bring(&world, docs).await;

        assert_eq!(counts(&docs, delete_at(&[version(1, 10, "")]), Origin::default()).await, [0, 1, 0]);
        let late = [version(1, 15, "old"), version(2, 29, "old"), version(3, 19, "old"), version(4, -6, "old")];
        assert_eq!(counts(&docs, upsert(&late), Origin::default()).await, [0, 4, 0]);
        assert_eq!(docs.scan(None).await, [version(1, 20, "new")]);
        let ties = [version(1, 20, "tie"), version(2, 30, "tie"), version(3, 20, "tie"), version(4, -5, "tie")];
        docs.upsert(&ties).await;
        assert_eq!(docs.scan(None).await, ties);

        let error = docs.try_upsert(&[Row { price: None, ..row(1, "null") }]).await.unwrap_err();
        assert_eq!(error.to_string(), "column 'price', row 0: a sequence cannot be null");
    }
}

#[tokio::test]
async fn a_skipped_row_still_beats_older_ones() {
    let docs = World::new().node().create(sequenced()).await.unwrap();
    let matched = Matched::UpdateIfChanged(docs.table.schema().column("text").unwrap());
    let send = |row: Row| Change::Merge(Merge { matched: matched.clone(), ..Merge::new(Row::batch(&[row])) });
    for (row, applied) in [(version(1, 1, "a"), 1), (version(1, 3, "a"), 0), (version(1, 2, "b"), 0)] {
        assert_eq!(docs.table.write(send(row)).await.unwrap().applied, applied);
    }
    assert_eq!(docs.scan(None).await, [version(1, 1, "a")]);
}

#[tokio::test]
async fn many_deleted_keys_are_found_in_merged_files_until_their_time_is_up() {
    const EACH: i64 = 20_000;
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..sequenced() }).await.unwrap();
    let at = |ids: &mut dyn Iterator<Item = i64>, sequence| Vec::from_iter(ids.map(|id| version(id, sequence, "")));
    for turn in 0..4 {
        // The files overlap, and each has a newer note for key 0.
        docs.table.write(delete_at(&at(&mut (0..EACH).map(|n| 5 * n + turn).chain([0]), 10 + turn))).await.unwrap();
        docs.run(Job::Flush).await;
    }
    eventually("the files are merged", async || {
        docs.optimize().await;
        world.objects(NOTES).await.len() == 1
    })
    .await;
    let docs = world.crash(docs).await;
    // Of each five keys, those deleted at 10 and 11 come back, with the one that never was.
    let outcome = counts(&docs, upsert(&at(&mut (0..5 * EACH).step_by(7), 11)), Origin::default()).await;
    let expected = Vec::from_iter((7..5 * EACH).step_by(7).filter(|id| ![2, 3].contains(&(id % 5))));
    assert_eq!((outcome[0], docs.ids_where("true").await), (expected.len(), expected));

    docs.table.configure(&StreamOptions { deleted_keys: Some(Duration::ZERO), ..Default::default() }).await.unwrap();
    docs.table.write(delete_at(&[version(2, 99, "")])).await.unwrap();
    assert_eq!(counts(&docs, upsert(&[version(2, 1, "")]), Origin::default()).await, [1, 0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn patches_of_two_columns_are_both_kept() {
    for place in PLACES {
        let world = World::new();
        let docs = world.create().await;
        docs.upsert(&rows(0..100, "old")).await;
        let docs = place.bring(&world, docs).await;
        let patch = |(id, column)| {
            let (table, rows) = (docs.table.clone(), Row::batch(&[version(id, -1, "new")]).project(&[0, column]));
            tokio::spawn(async move { table.write(Change::Merge(Merge::patch(rows.unwrap()))).await.unwrap().applied })
        };
        let applied = try_join_all((0..101).flat_map(|id| [(id, 1), (id, 2)]).map(patch)).await.unwrap();
        assert_eq!(applied.iter().sum::<usize>(), 200);
        let expected = Vec::from_iter((0..100).map(|id| version(id, -1, "new")));
        assert_eq!(docs.scan(None).await, expected);
        assert_eq!(place.bring(&world, docs).await.scan(None).await, expected);
    }
}

#[tokio::test]
async fn a_queued_patch_reads_its_row_while_the_one_before_it_waits_for_the_store() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&[row(1, "old")]).await;
    docs.run(Job::Compact).await;
    docs.upsert(&[row(2, "old")]).await;
    docs.run(Job::Flush).await;
    let docs = world.crash(docs).await;
    assert_eq!(docs.count(None).await, 2);
    let stall = docs.node.faults.always(Op::Get, "docs.lance/data/", Fault::Stall);
    let second_read = docs.node.faults.always(Op::Get, "_gen_2/data/", Fault::StallReply);
    let mut pending = Vec::new();
    for id in [1, 2] {
        let patch = Merge::patch(Row::batch(&[version(id, 7, "")]).project(&[0, 1]).unwrap());
        pending.push(queue(&docs, Change::Merge(patch), Origin::default(), &Sequence::default()).await.unwrap().wait());
    }
    tokio::join!(stall.met(), second_read.met());
    [stall, second_read].iter().for_each(Rule::lift);
    try_join_all(pending).await.unwrap();
    assert_eq!(docs.scan(None).await, [version(1, 7, "old"), version(2, 7, "old")]);
}

#[tokio::test]
async fn a_merge_may_test_each_pair_of_rows_and_counts_what_it_did() {
    let docs = World::new().create().await;
    docs.upsert(&[version(1, 5, "old"), version(2, 5, "old")]).await;
    let given = Row::batch(&[version(1, 4, ""), version(2, 6, ""), version(3, 1, "")]).project(&[0, 1]).unwrap();
    let merge = Merge { partial: true, condition: Some("source.price > target.price".into()), ..Merge::new(given) };
    let outcome = docs.table.write(Change::Merge(merge)).await.unwrap();
    assert_eq!((outcome.inserted, outcome.updated, outcome.skipped), (1, 1, 1));
    let new = Row { id: 3, price: Some(1), ..Row::default() };
    assert_eq!(docs.scan(None).await, [version(1, 5, "old"), version(2, 6, "old"), new]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_sees_a_document_before_it_shrinks_or_after() {
    let world = World::new();
    let mut docs = world.create().await;
    let (long, short) = (rows(0..5, "long"), rows(0..3, "short"));
    docs.upsert(&long).await;
    for _ in 0..3 {
        let replace = |rows: &[Row]| {
            Change::Merge(Merge { delete_others: Some(filter(&docs, "id < 100")), ..Merge::new(Row::batch(rows)) })
        };
        let write = async {
            let mut pending = Vec::new();
            for rows in [&long, &short].repeat(20) {
                pending
                    .push(queue(&docs, replace(rows), Origin::default(), &Sequence::default()).await.unwrap().wait());
                tokio::task::yield_now().await;
            }
            try_join_all(pending).await.unwrap().iter().map(|outcome| outcome.deleted).sum::<usize>()
        };
        let read = async {
            loop {
                let seen = docs.scan(None).await;
                assert!(seen == long || seen == short, "{seen:?}");
                tokio::task::yield_now().await;
            }
        };
        tokio::select! { deleted = write => assert_eq!(deleted, 40), () = read => {} }
        docs = world.crash(docs).await;
        assert_eq!(docs.scan(None).await, short);
    }
}

#[tokio::test]
async fn a_delete_by_filter_spares_the_rows_that_stop_matching_while_it_runs() {
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), shards: 2, ..definition() }).await.unwrap();
    docs.upsert(&rows(0..100_000, "red")).await;
    docs.run(Job::Compact).await;
    let stall = docs.node.faults.once(Op::Put, WAL, Fault::Stall);
    let doomed = || Change::DeleteWhere(filter(&docs, "text = 'red' AND id >= 10"));
    let meanwhile = async {
        stall.met().await;
        let rewritten = docs.send(&[row(99_998, "red"), row(99_999, "blue")], &Sequence::default()).await.unwrap();
        stall.lift();
        rewritten.wait().await.unwrap();
    };
    let (outcome, ()) = tokio::join!(write(&docs, doomed(), from("p", 1)), meanwhile);
    assert_eq!(outcome.unwrap().deleted, 99_989);
    assert_eq!(docs.ids_where("true").await, Vec::from_iter((0..10).chain([99_999])));

    docs.upsert(&[row(50, "red")]).await;
    assert_eq!(write(&docs, doomed(), from("p", 1)).await.unwrap().deleted, 0);
    assert_eq!(world.crash(docs).await.count(None).await, 12);
}

#[tokio::test]
async fn writes_go_on_while_a_pause_waits_for_a_delete_by_filter() {
    let world = World::new();
    let docs = world.node().create(Definition { indexes: Vec::new(), ..definition() }).await.unwrap();
    docs.upsert(&rows(0..10, "red")).await;
    let docs = Place::MergedAndRestarted.bring(&world, docs).await;
    assert_eq!(docs.count(None).await, 10);
    let (catalog, stall) = (&docs.node.catalog, docs.node.faults.once(Op::Get, "docs.lance/data/", Fault::Stall));
    let write = async |change: Change| catalog.writable("docs").await.unwrap().write(change).await.unwrap();
    let pause = async {
        stall.met().await;
        drop(catalog.pause("docs").await.unwrap());
    };
    let others = async {
        stall.met().await;
        for _ in 0..20 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let admitted = tokio::time::timeout(Duration::from_secs(30), catalog.writable("docs")).await;
            drop(admitted.expect("a writer is let in").unwrap());
        }
        stall.lift();
    };
    let (outcome, (), ()) = tokio::join!(write(Change::DeleteWhere(filter(&docs, "text = 'red'"))), pause, others);
    assert_eq!(outcome.deleted, 10);
}

#[tokio::test]
async fn a_table_with_no_key_takes_no_conditions() {
    let docs = World::new().node().create(Definition { key: Vec::new(), ..definition() }).await.unwrap();
    let patch = Change::Merge(Merge::patch(Row::batch(&[row(1, "red")])));
    assert!(matches!(docs.table.write(patch).await, Err(Error::Invalid(_))));
}
