//! What kind of run a seed makes. Each leaves some faults out, so that the others get further.

use std::time::Duration;

use object_store::path::Path;
use pennon::budget::Budget;
use pennon::shard::Settings;
use pennon::table::Definition;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use crate::kit::model::Write;
use crate::kit::{definition, feed};

/// What may become of a request to the store.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Fault {
    /// An error, with nothing done.
    Fail,
    /// It is carried out, and the node gets an error. In a folder, the name is then not synced.
    LoseReply,
    /// The node gets an error, and the request is carried out some time later.
    LandLate,
    /// "Already exists", with nothing stored.
    Conflict,
    SlowRequest,
    SlowReply,
    /// The task that put a WAL entry panics, as if at a bug of its own.
    Panic,
}

/// What may become of a node, or of the whole store.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Trouble {
    Crash,
    Pause,
    Stop,
    /// Another node starts while this one runs.
    Rival,
    /// Every node crashes, and a folder loses what was not synced.
    PowerCut,
    Outage,
    /// Puts fail, and the rest works.
    FullStore,
}

/// A trouble that waits until a node is in the middle of its work.
#[derive(Debug, Clone, Copy)]
pub struct Doom {
    pub trouble: Trouble,
    /// How many replies from the store to let pass.
    replies: usize,
    /// If set, only changes count, in folders whose path ends so.
    part: Option<&'static str>,
}

pub const CELLS: u32 = 6;

#[derive(Debug)]
pub struct Plan {
    /// In a folder, a name shows before it is durable. In a bucket, a request can outlive its sender.
    pub is_folder: bool,
    /// What a request usually takes at most, each way.
    pub latency: Duration,
    pub page_length: usize,
    pub faults: Vec<Fault>,
    pub fault_rate: f64,
    pub troubles: Vec<Trouble>,
    pub memory: usize,
    pub settings: Settings,
    pub definition: Definition,
    pub steps: usize,
    /// Whether clients change the number of shards, to any that divides `CELLS`.
    pub reshards: bool,
}

impl Plan {
    pub fn new(seed: u64, random: &mut StdRng) -> Self {
        use {Fault::*, Trouble::*};
        let is_folder = random.random_bool(0.5);
        let mut faults = vec![Fail, LoseReply, SlowRequest, SlowReply];
        faults.extend([LandLate, Conflict].into_iter().filter(|_| !is_folder));
        faults.retain(|_| random.random_bool(0.7));
        faults.extend(random.random_bool(0.2).then_some(Panic));
        let mut troubles = vec![Crash, Pause, Stop, Rival, PowerCut, Outage, FullStore];
        troubles.retain(|_| random.random_bool(0.6));

        // Index files are most of a run's cost, and have little part in the protocol.
        let mut definition = Definition { shards: pick(random, [1, 1, 2, 3]), ..definition() };
        definition.indexes.retain(|_| random.random_bool(0.3));
        definition.sequence = random.random_bool(0.3).then(|| "price".into());
        if random.random_bool(0.3) {
            definition.options = feed::options();
        }
        let memory = pick(random, [16 << 20, 1 << 30]);
        let mut settings = Settings {
            memtable_rows: random.random_range(15..100),
            memtable_age: Some(Duration::from_secs(pick(random, [2, 30]))),
            unmerged_generations: pick(random, [1, 2, 8]),
            lease: Duration::from_millis(pick(random, [50, 1000])),
            ..Settings::new(&Budget::new(memory))
        };
        if random.random_bool(0.2) {
            settings = settings.without_maintenance();
        }
        Self {
            is_folder,
            latency: Duration::from_millis(pick(random, [1, 5, 30])),
            page_length: pick(random, [7, 1000, 1000]),
            fault_rate: pick(random, [0.002, 0.01, 0.04, 0.1]),
            steps: pick(random, [20, 20, 30, 30, 30, 40, 40, 120]),
            reshards: seed % 4 == 3,
            faults,
            troubles,
            memory,
            settings,
            definition,
        }
    }

    pub fn has_feed(&self) -> bool {
        self.definition.options.feed.is_some()
    }

    pub fn least_sequence(&self, now: Duration) -> Option<i64> {
        self.definition.sequence.as_ref().map(|_| (now.as_secs() as i64 / 2).min(15))
    }

    /// A delete or update by filter is left out. It finds its keys before its turn, so its place in the WAL is not
    /// the whole of its order among other clients' writes.
    pub fn write(&self, random: &mut StdRng, now: Duration) -> Write {
        let mut writes = std::iter::repeat_with(|| Write::any(random, self.least_sequence(now)));
        writes.find(|write| !matches!(write, Write::DeleteWithText(_) | Write::RaisePrices { .. })).unwrap()
    }
}

impl Doom {
    pub fn new(random: &mut StdRng, trouble: Trouble) -> Self {
        // The commits are few among the requests, and matter most.
        let part = random.random_bool(0.6).then(|| pick(random, ["/wal", "/manifest", ".lance/_versions"]));
        Self { trouble, replies: random.random_range(0..if part.is_some() { 3 } else { 40 }), part }
    }

    /// Counts the reply to a request that changed `folder`, if any.
    pub fn is_due(&mut self, folder: Option<&Path>) -> bool {
        let counts = self.part.is_none_or(|part| folder.is_some_and(|folder| folder.as_ref().ends_with(part)));
        let is_due = counts && self.replies == 0;
        self.replies = self.replies.saturating_sub(counts.into());
        is_due
    }
}

pub fn pick<T: Copy, const N: usize>(random: &mut StdRng, choices: [T; N]) -> T {
    *choices.choose(random).unwrap()
}
