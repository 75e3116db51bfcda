//! The real shard, maintenance and table code under faults that follow from a seed.
//!
//! Each node is a `process`: a Tokio runtime with a stopped clock, which runs only when the `world`
//! says so. Its requests go through a `connection` to the one `disk`, and the world decides when each
//! lands and what the node is told. A `script` sends `clients` to the nodes and crashes and pauses
//! them, as the seed's `plan` says, and the `history` checks every answer. Those nodes are rivals,
//! and `cluster` has nodes that work together.
//!
//! `PENNON_SEEDS=0..10000` runs other seeds. A range of one also prints every event.

mod clients;
mod cluster;
mod connection;
mod disk;
mod encoder;
mod history;
mod plan;
mod process;
mod script;
mod world;

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;

use self::world::Record;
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

/// Makes a run of a seed, and prints its events if told to.
type Run = fn(u64, bool) -> Record;

fn check_seeds(usual: Range<u64>, run: Run) {
    alone(|| {
        let (seeds, mut failed, mut tally) = (seeds(usual), Vec::new(), BTreeMap::<_, u64>::new());
        for seed in seeds.clone() {
            match std::panic::catch_unwind(|| run(seed, seeds.end - seeds.start == 1)) {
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

fn check_replay(usual: Range<u64>, run: Run) {
    alone(|| {
        let digests = || seeds(usual.clone()).map(|seed| (seed, run(seed, false).digest())).collect::<Vec<_>>();
        let first = digests();
        assert_eq!(first, digests());
        assert!(first.windows(2).all(|pair| pair[0].1 != pair[1].1));
    });
}

#[test]
fn the_promises_hold_under_every_fault() {
    check_seeds(0..200, script::run);
}

#[test]
fn a_seed_replays_exactly() {
    check_replay(0..12, script::run);
}
