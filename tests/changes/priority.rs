//! Work that writers wait for does not run at low priority.

use pennon::runtime::Background;
use pennon::schema::Alteration;
use pennon::table::Job;
use tokio::runtime::{Builder, Handle};

use crate::kit::*;

#[test]
fn a_pause_flushes_and_merges_at_normal_priority_and_other_jobs_do_not() {
    let low = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut world = World::new();
        world.runtimes.background = Background::new(low.handle().clone(), Handle::current());
        let mut docs = world.create().await;
        for (step, is_pause) in [("compact", false), ("reshard", true), ("alter", true), ("compact", false)] {
            docs.upsert(&rows(0..4, step)).await;
            let puts =
                [GENERATION, "docs.lance/_versions/"].map(|part| docs.node.faults.once(Op::Put, part, Fault::Stall));
            let job = async {
                match step {
                    "reshard" => docs.reshard(2).await,
                    "alter" => {
                        let change = vec![Alteration::DropIndex("price_idx".into())];
                        docs.node.catalog.alter("docs", change).finish().await.unwrap();
                        docs.table = docs.node.catalog.table("docs").await.unwrap();
                    }
                    _ => drop(docs.run(Job::Compact).await),
                }
            };
            let watch = async {
                for put in &puts {
                    put.met().await;
                    assert_eq!(put.thread() == Some(std::thread::current().id()), is_pause, "{step}");
                    put.lift();
                }
            };
            tokio::join!(job, watch);
        }
        assert_eq!(docs.scan(None).await, rows(0..4, "compact"));
    });
}
