//! Time, and everything that happens in it, one event after another.

mod requests;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::connection::{Connection, ReplyTo};
use super::disk::{Call, Disk, Reply};
use super::encoder::Encoder;
use super::history::History;
use super::plan::{Doom, Fault, Plan, Trouble, pick};
use super::process::Process;

/// A node looks at its timers after this long, doubling while nothing else wakes it. So timers fire a little late.
const TICK: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(500));

static HAS_PANICKED: AtomicBool = AtomicBool::new(false);

/// Makes a panic fail the run even if a task or the engine catches it.
pub fn watch_for_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        HAS_PANICKED.store(true, Ordering::Relaxed);
        report(panic);
    }));
}

/// Nodes are numbered in the order of their starts.
pub type NodeId = usize;

pub struct Node {
    pub process: Process,
    requests: Receiver<(Call, ReplyTo)>,
    /// How far its time of day is off.
    skew: TimeDelta,
    tick: Duration,
    pub paused_until: Duration,
    /// Until then it alone cannot reach the store.
    pub cut_off_until: Duration,
    pub doom: Option<Doom>,
    /// Another node has run during its life.
    pub has_had_rival: bool,
}

enum Event {
    Land { node: NodeId, call: Call, reply_to: Option<ReplyTo>, fault: Option<Fault> },
    Reply { node: NodeId, call: Call, reply_to: ReplyTo, reply: object_store::Result<Reply> },
    Encode,
}

/// What has happened in a run.
#[derive(Default)]
pub struct Record {
    hasher: DefaultHasher,
    pub is_printed: bool,
    pub tally: BTreeMap<String, u64>,
}

pub struct World {
    pub plan: Plan,
    pub random: StdRng,
    pub now: Duration,
    pub nodes: BTreeMap<NodeId, Node>,
    pub disk: Disk,
    pub history: Arc<Mutex<History>>,
    pub record: Record,
    /// Whether requests meet the plan's faults.
    pub is_stormy: bool,
    /// Until then the store refuses puts, and in an `Outage` everything else too.
    pub refusing: (Duration, Trouble),
    started: usize,
    requests: usize,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    encoder: Encoder,
    is_encode_due: bool,
}

impl Record {
    /// Two runs have the same digest if they had the same events at the same times.
    pub fn digest(&self) -> u64 {
        self.hasher.finish()
    }

    pub fn count(&mut self, what: impl Into<String>, count: usize) {
        *self.tally.entry(what.into()).or_default() += count as u64;
    }
}

impl World {
    pub fn new(seed: u64, is_printed: bool) -> Self {
        HAS_PANICKED.store(false, Ordering::Relaxed);
        let mut random = StdRng::seed_from_u64(seed);
        let plan = Plan::new(seed, &mut random);
        if is_printed {
            println!("{plan:?}");
        }
        Self {
            now: Duration::ZERO,
            nodes: BTreeMap::new(),
            disk: Disk::new(plan.page_length),
            history: Arc::default(),
            record: Record { is_printed, ..Record::default() },
            is_stormy: false,
            refusing: (Duration::ZERO, Trouble::Outage),
            started: 0,
            requests: 0,
            events: BTreeMap::new(),
            scheduled: 0,
            encoder: Encoder::hold(),
            is_encode_due: false,
            plan,
            random,
        }
    }

    pub fn note(&mut self, node: NodeId, event: &(impl Debug + Hash)) {
        (self.now, node, event).hash(&mut self.record.hasher);
        if self.record.is_printed {
            println!("{:>12.6} node {node}: {event:?}", self.now.as_secs_f64());
        }
    }

    pub fn start(&mut self) -> NodeId {
        let (id, (sender, requests)) = (self.started, channel());
        self.started += 1;
        self.note(id, &"starts");
        self.nodes.values_mut().for_each(|node| node.has_had_rival = true);
        let node = Node {
            // Leases allow for a tenth between two clocks.
            process: Process::start(&self.plan, Connection(sender), self.random.random_range(0.96..1.04), self.now),
            requests,
            skew: TimeDelta::seconds(self.random.random_range(-600..600)),
            tick: TICK.0,
            paused_until: Duration::ZERO,
            cut_off_until: Duration::ZERO,
            doom: None,
            has_had_rival: !self.nodes.is_empty(),
        };
        self.nodes.insert(id, node);
        id
    }

    /// Brings a trouble about now. That of the whole store befalls it whichever the node.
    pub fn befall(&mut self, id: NodeId, trouble: Trouble) {
        self.note(id, &trouble);
        self.record.count(format!("{trouble:?}"), 1);
        let until = self.now + self.a_while();
        match trouble {
            Trouble::Crash | Trouble::Stop => drop(self.nodes.remove(&id)),
            Trouble::Pause => self.nodes.get_mut(&id).unwrap().paused_until = until,
            Trouble::Rival => unreachable!("the script starts rivals"),
            Trouble::Outage | Trouble::FullStore => self.refusing = (until, trouble),
            Trouble::PowerCut => {
                self.nodes.clear();
                let lost = self.disk.lose_power(&mut self.random);
                self.record.count("unsynced changes lost", lost);
                self.show_history();
            }
        }
    }

    /// Whether no request is on its way.
    pub fn is_quiet(&self) -> bool {
        self.events.is_empty()
    }

    /// Lets Lance's thread go.
    pub fn end(self) -> (Record, Disk) {
        let (mut record, history) = (self.record, self.history.lock());
        record.count("acknowledged writes", history.acknowledged_writes());
        record.count("checked reads", history.checked_reads);
        record.count("requests", self.requests);
        record.count("seconds", self.now.as_secs() as usize);
        (record, self.disk)
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.step(end) {}
        self.now = end;
    }

    /// Lets the next thing happen, if it does by `end`.
    pub fn step(&mut self, end: Duration) -> bool {
        let due = |node: &Node| (node.process.ran_at + node.tick).max(node.paused_until);
        let tick = self.nodes.iter().map(|(&id, node)| (due(node).max(self.now), Some(id)));
        let event = self.events.first_key_value().map(|(&(time, _), _)| (time, None));
        let Some((time, node)) = tick.chain(event).min().filter(|&(time, _)| time <= end) else { return false };
        self.now = time;
        if let Some(id) = node {
            self.run(id, None);
            return true;
        }
        match self.events.pop_first().unwrap().1 {
            Event::Land { node, call, reply_to, fault } => self.land(node, call, reply_to, fault),
            Event::Reply { node, call, reply_to, reply } => self.reply(node, &call, reply_to, reply),
            Event::Encode => {
                self.is_encode_due = false;
                self.encoder.catch_up();
                let woken = self.nodes.iter().filter(|(_, node)| node.process.is_woken());
                woken.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.wake(id));
            }
        }
        true
    }

    /// Runs a node that has been given something to do.
    pub fn wake(&mut self, id: NodeId) {
        self.nodes.get_mut(&id).unwrap().tick = TICK.0 / 2;
        self.run(id, None);
    }

    fn run(&mut self, id: NodeId, polls: Option<usize>) {
        let (now, time_of_day) = (self.now, self.time_of_day());
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.paused_until <= now) else { return };
        node.tick = TICK.1.min(2 * node.tick);
        pennon::runtime::simulate(self.random.random(), time_of_day + node.skew, || node.process.run(now, polls));
        if HAS_PANICKED.load(Ordering::Relaxed) {
            panic!("node {id} panicked at {now:?}");
        }
        for (call, reply_to) in node.requests.try_iter().collect::<Vec<_>>() {
            self.send(id, call, reply_to);
        }
        if !std::mem::replace(&mut self.is_encode_due, true) {
            let delay = self.delay(false);
            self.schedule(delay, Event::Encode);
        }
    }

    fn show_history(&mut self) {
        self.disk.durable.drain(..).for_each(|object| self.history.lock().stored(&object));
    }

    fn schedule(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), event);
    }

    fn delay(&mut self, is_long: bool) -> Duration {
        if is_long { self.a_while() } else { self.plan.latency.mul_f64(self.random.random()) }
    }

    /// Long enough for a few requests, for a takeover, or for a whole round of maintenance.
    fn a_while(&mut self) -> Duration {
        let longest = pick(&mut self.random, [20, 20, 20, 300, 300, 3000]) * self.plan.latency;
        longest.mul_f64(self.random.random())
    }

    fn time_of_day(&self) -> DateTime<Utc> {
        DateTime::from_timestamp(1_800_000_000, 0).unwrap() + self.now
    }
}
