//! A drop or an overwrite that is cut short leaves no half of a table, and takes nothing from the next of that name.

use pennon::table::{Definition, Files, Job, Mode, Placement};

use crate::kit::*;

/// Two tables that get these writes would have deletion files of the same name, if they had the same versions.
async fn fill(docs: &Docs, text: &str) {
    for ids in [1..=4, 1..=1] {
        docs.upsert(&rows(ids, text)).await;
        docs.run(Job::Compact).await;
    }
}

#[tokio::test]
async fn a_drop_that_stalls_at_any_request_spares_the_next_table_of_that_name() {
    for skipped in 0.. {
        let world = World::new();
        let create = async || world.node().create(Definition { indexes: Vec::new(), ..definition() }).await.unwrap();
        let old = create().await;
        fill(&old, "old").await;
        let (decided, catalog) = (old.node.faults.once(Op::Put, "/_versions/", Fault::StallReply), old.node.catalog);
        let mut dropping = tokio::spawn(async move { catalog.drop_table("docs", false).await });
        decided.met().await;
        let stall = old.node.faults.stall_after(skipped);
        decided.lift();
        tokio::select! {
            () = stall.met() => {}
            dropped = &mut dropping => {
                dropped.unwrap().unwrap();
                return assert!(skipped > 20, "a drop made only {skipped} requests");
            }
        }
        let new = create().await;
        fill(&new, "new").await;
        let stored = async || [world.objects("/_versions/").await, world.objects("/_deletions/").await];
        let before = stored().await;
        stall.lift();
        // It is told that the name is taken again, unless it had got past its last look.
        let _ = dropping.await.unwrap();

        assert_eq!(stored().await, before, "after {skipped} requests");
        let new = world.crash(new).await;
        assert_eq!(new.scan(None).await, rows(1..=4, "new"), "after {skipped} requests");
        assert_eq!(new.run(Job::Verify).await.problems, [""; 0], "after {skipped} requests");
    }
}

#[tokio::test]
async fn a_new_table_goes_on_from_the_versions_of_the_dropped_one_with_its_feed_unbroken() {
    let world = World::new();
    let mut last = 0;
    for _ in 0..3 {
        let docs = world.node().create(Definition { options: feed::options(), ..definition() }).await.unwrap();
        let first = docs.table.shards().base().dataset().clone();
        assert!(first.version() > last);
        fill(&docs, "red").await;
        let newest = docs.table.shards().base().dataset().clone();
        assert_eq!(newest.streams().feed.unwrap().id, first.streams().feed.unwrap().id);
        last = newest.version();
        docs.node.catalog.drop_table("docs", false).await.unwrap();
    }
}

#[tokio::test]
async fn a_crash_at_any_request_of_an_overwrite_leaves_the_old_table_or_the_new_one() {
    let (plain, mut left_old) = (|shards| Definition { indexes: Vec::new(), shards, ..definition() }, Vec::new());
    for skipped in 0.. {
        let world = World::new();
        // The new table has the shard that the old one began with, which is sealed by now.
        let mut old = world.node().create(plain(1)).await.unwrap();
        old.upsert(&rows(1..=4, "old")).await;
        old.reshard(2).await;
        old.upsert(&rows(5..=6, "old")).await;
        let (stall, catalog) = (old.node.faults.stall_after(skipped), old.node.catalog.clone());
        let is_done = tokio::select! {
            () = stall.met() => false,
            created = catalog.create_at("docs", plain(1), Placement::default(), Mode::Overwrite) => created.unwrap().1,
        };
        old.node.faults.cut_off().await;
        assert_eq!(world.node().catalog.list().await.unwrap(), ["docs"], "after {skipped} requests");
        let docs = world.open().await;
        let is_old = docs.table.shards().count() == 2;
        let expected = if is_old { rows(1..=6, "old") } else { Vec::new() };
        assert_eq!(docs.scan(None).await, expected, "after {skipped} requests");
        assert_eq!(world.objects("docs.lance/data/").await.is_empty(), !is_old, "after {skipped} requests");
        docs.upsert(&rows(1..=6, "new")).await;
        assert_eq!(world.crash(docs).await.scan(None).await, rows(1..=6, "new"), "after {skipped} requests");
        left_old.push(is_old);
        if is_done {
            break;
        }
    }
    assert!(left_old.contains(&true) && left_old.iter().filter(|&&is_old| !is_old).count() > 20, "{left_old:?}");
}

#[tokio::test]
async fn a_node_that_stalls_before_its_claim_does_not_serve_the_next_table_with_the_old_shards() {
    let world = World::new();
    world.create().await.upsert(&[row(1, "old")]).await;
    let node = world.node();
    let stall = node.faults.once(Op::List, "/manifest", Fault::Stall);
    let opening = tokio::spawn(node.open());
    stall.met().await;
    let sharded = Definition { shards: 2, ..definition() };
    world.node().catalog.create_at("docs", sharded, Placement::default(), Mode::Overwrite).await.unwrap();
    stall.lift();
    assert!(opening.await.unwrap().is_err());
}

#[tokio::test]
async fn a_node_that_stalls_before_its_claim_does_not_serve_a_table_that_was_dropped_meanwhile() {
    for files in [Files::Purge, Files::Keep] {
        let world = World::new();
        world.create().await.upsert(&[row(1, "old")]).await;
        let node = world.node();
        let stall = node.faults.once(Op::List, "/manifest", Fault::Stall);
        let opening = tokio::spawn(node.open());
        stall.met().await;
        world.node().catalog.remove("docs", files).await.unwrap();
        stall.lift();
        assert!(opening.await.unwrap().is_err());
    }
}
