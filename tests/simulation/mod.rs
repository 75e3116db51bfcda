//! The real shard, maintenance and table code under faults that follow from a seed.
//!
//! Each node is a `process`: a Tokio runtime with a stopped clock, which runs only when the `world`
//! says so. Its requests go through a `connection` to the one `disk`, and the world decides when each
//! lands and what the node is told. A `script` sends `clients` to the nodes and crashes and pauses
//! them, as the seed's `plan` says, and the `history` checks every answer.
//!
//! `PENNON_SEEDS=0..10000` runs other seeds. A range of one also prints every event.

mod clients;
mod connection;
mod disk;
mod encoder;
mod history;
mod plan;
mod process;
mod script;
mod world;

use std::collections::BTreeMap;
use std::process::Command;

use crate::kit::oracle::seeds;

/// Read once in a process, by Lance and by Rayon.
const ONE_THREAD: [(&str, &str); 2] = [("LANCE_CPU_THREADS", "1"), ("RAYON_NUM_THREADS", "1")];
const IS_ALONE: &str = "PENNON_TEST_IS_ALONE";

/// Runs the calling test again in a process of its own, since a simulation stops threads that all tests share.
fn alone(test: impl FnOnce()) {
    if std::env::var_os(IS_ALONE).is_some() {
        world::watch_for_panics();
        return test();
    }
    let thread = std::thread::current();
    let name = thread.name().expect("a test's thread is named after it");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", name]).envs(ONE_THREAD).env(IS_ALONE, "yes");
    assert!(command.status().unwrap().success());
}

#[test]
fn the_promises_hold_under_every_fault() {
    alone(|| {
        let (seeds, mut failed, mut tally) = (seeds(0..200), Vec::new(), BTreeMap::<_, u64>::new());
        for seed in seeds.clone() {
            match std::panic::catch_unwind(|| script::run(seed, seeds.end - seeds.start == 1)) {
                Ok(record) => {
                    record.tally.into_iter().for_each(|(what, count)| *tally.entry(what).or_default() += count)
                }
                Err(_) => {
                    println!("replay that with PENNON_SEEDS={seed}..{}", seed + 1);
                    failed.push(seed);
                }
            }
        }
        println!("seeds {seeds:?}: {tally:#?}");
        assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    });
}

#[test]
fn a_seed_replays_exactly() {
    alone(|| {
        let digests = || seeds(0..12).map(|seed| (seed, script::run(seed, false).digest())).collect::<Vec<_>>();
        let first = digests();
        assert_eq!(first, digests());
        assert!(first.windows(2).all(|pair| pair[0].1 != pair[1].1));
    });
}
