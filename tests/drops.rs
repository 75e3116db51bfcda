//! A drop that stalls takes nothing from the next table of that name.

use pennon::table::{Definition, Job};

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
