//! One run: a storm of calls and upsets, and then a `calm`.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use pennon::error::{Error, Result};
use pennon::table::Job;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;

use super::clients::Caller;
use super::fleet::{Fleet, Host};
use super::history::History;
use super::plan::{Upset, a_while};
use super::producers::Producer;
use crate::kit::model::Model;
use crate::simulation::clients::{ANONYMOUS, Client, TABLE};
use crate::simulation::plan::{CELLS, Doom, Fault, pick};
use crate::simulation::script::{CLEAN_UP, check_with_stock_lance};
use crate::simulation::world::{NodeId, Record, World};

const NODES: (usize, usize) = (2, 4);
/// Once the faults have ended, nothing takes this long.
const RECOVERY: Duration = Duration::from_secs(180);

pub struct Script {
    pub fleet: Fleet,
    pub history: Arc<Mutex<History>>,
    pub producers: [Producer; 3],
    pub calls: Vec<(NodeId, String, JoinHandle<Result<()>>)>,
    /// While a reader holds a copy, no write begins.
    hush: Arc<()>,
}

pub fn run(seed: u64, is_printed: bool) -> Record {
    let mut script = Script {
        fleet: Fleet::new(seed, is_printed),
        history: Arc::new(History::new(is_printed).into()),
        producers: ["named", "other", ANONYMOUS].map(Producer::new),
        calls: Vec::new(),
        hush: Arc::default(),
    };
    script.create();
    script.storm();
    script.check_history();
    let rows = script.calm(seed);
    script.check_history();

    let (writes, reads) = script.history.lock().counts();
    let (mut record, disk) = script.fleet.world.end();
    record.count("acknowledged writes", writes);
    record.count("checked reads", reads);
    check_with_stock_lance(seed, &disk, &rows);
    record
}

impl Script {
    /// The table may be older than the cluster.
    fn create(&mut self) {
        let nodes = Vec::from_iter((0..pick(&mut self.fleet.world.random, [1, 2, 3])).map(|_| self.fleet.start()));
        self.wait_until("joining", |script| script.fleet.hosts.values().all(|it| it.cluster.check_ready().is_ok()));
        let definition = self.fleet.world.plan.definition.clone();
        let has_feed = self.fleet.world.plan.has_feed();
        let create = |caller: Caller| async move {
            let table = caller.client.catalog.create(TABLE, definition).await?;
            if has_feed {
                let (earliest, _) = table.cursors().await?;
                caller.history.lock().mirror = Some((earliest, Default::default()));
            }
            Result::<()>::Ok(())
        };
        self.finish(nodes[0], "create", create).unwrap();
    }

    fn storm(&mut self) {
        self.fleet.world.is_stormy = true;
        for _ in 0..self.fleet.world.plan.steps {
            if self.fleet.hosts.len() < NODES.0 && self.fleet.world.random.random_bool(0.3) {
                self.fleet.start();
            }
            let (is_hushed, is_settled) = (Arc::strong_count(&self.hush) > 1, self.history.lock().is_settled());
            match self.fleet.world.random.random_range(0..100) {
                0..8 if !is_hushed && self.fleet.plan.has_bare_writes => self.write_once(),
                0..45 if !is_hushed => self.produce(),
                0..55 => self.call("get", false, |mut caller| async move { caller.get().await }),
                55..59 if self.fleet.world.plan.has_feed() => {
                    self.call("follow", false, |caller| async move { caller.follow().await.map(drop) })
                }
                55..65 => self.call("scan", false, |mut caller| async move { caller.scan().await.map(drop) }),
                65..76 if is_settled => {
                    let hush = self.hush.clone();
                    let check = |mut caller: Caller| async move { caller.check_reads().await.map(|_| drop(hush)) };
                    self.call("check reads", false, check);
                }
                65..76 => self.call("search", false, |mut caller| async move { caller.search().await }),
                76..84 => self.job(),
                _ => self.upset(),
            }
            let World { random, plan, .. } = &mut self.fleet.world;
            let longest = match random.random_range(0..100) {
                0..40 => 2 * plan.latency,
                40..80 => Duration::from_millis(300),
                80..98 => Duration::from_secs(2),
                _ => Duration::from_secs(12),
            };
            let gap = longest.mul_f64(random.random());
            self.pass(gap);
        }
    }

    fn write_once(&mut self) {
        let write = self.any_write();
        let at = self.history.lock().add(None, write);
        self.call("write once", false, move |caller| async move { caller.write_once(at).await });
    }

    fn job(&mut self) {
        let soon = Job::Optimize { older_than: None, retention: Some(Duration::from_secs(5)) };
        let job = pick(&mut self.fleet.world.random, [Job::Flush, Job::Compact, CLEAN_UP, CLEAN_UP, soon, Job::Verify]);
        let needs_leader = !matches!(job, Job::Flush);
        self.call(&format!("{job:?}"), needs_leader, move |caller| async move { caller.client.run(job).await });
    }

    fn upset(&mut self) {
        let Fleet { world, plan, hosts, wires } = &mut self.fleet;
        let Some(&node) = hosts.keys().choose(&mut world.random) else { return };
        let (upset, until) = (*plan.upsets.choose(&mut world.random).unwrap(), world.now + a_while(&mut world.random));
        world.note(node, &(upset, until));
        if !matches!(upset, Upset::Trouble(_)) {
            world.record.count(format!("{upset:?}"), 1);
        }
        let (random, victim) = (&mut world.random, world.nodes.get_mut(&node).unwrap());
        match upset {
            Upset::Join if hosts.len() < NODES.1 => _ = self.fleet.start(),
            Upset::Join => {}
            Upset::Drain => self.fleet.stop(node),
            Upset::Partition => {
                let (outward, inward) = pick(random, [(true, true), (true, false), (false, true)]);
                for &other in hosts.keys().filter(|_| random.random_bool(0.8)) {
                    wires.cuts.extend(outward.then_some(((node, other), until)));
                    wires.cuts.extend(inward.then_some(((other, node), until)));
                }
            }
            Upset::LoseStore => victim.cut_off_until = until,
            Upset::Alter => self.call("alter", true, |mut caller| async move { caller.client.alter().await }),
            Upset::Reshard => self.call("reshard", true, |mut caller| async move { caller.client.reshard().await }),
            Upset::Trouble(trouble) if random.random_bool(0.7) => victim.doom = Some(Doom::new(random, trouble)),
            Upset::Trouble(trouble) => self.fleet.befall(node, trouble),
        }
    }

    fn check_history(&self) {
        let has_sequence = self.fleet.world.plan.definition.sequence.is_some();
        self.history.lock().check(&if has_sequence { Model::with_sequence() } else { Model::default() });
    }

    /// Checks the calls that have ended. No fault may pass for damage, a missing table or a bug.
    fn tidy(&mut self) {
        for (node, what, call) in Vec::from_iter(self.calls.extract_if(.., |(_, _, call)| call.is_finished())) {
            // A crash cancels a call.
            let Ok(outcome) = call.now_or_never().unwrap() else { continue };
            let World { record, plan, .. } = &mut self.fleet.world;
            let kind = match &outcome {
                Ok(()) => "calls that succeeded",
                Err(Error::Moved(_)) => "calls that were to be routed anew",
                Err(Error::Unavailable(_) | Error::Fenced { by_pennon: true, .. }) => "calls that were told to retry",
                Err(Error::Internal(reason)) if reason.contains("panicked") && plan.faults.contains(&Fault::Panic) => {
                    "calls that met a planned panic"
                }
                Err(error) => panic!("node {node} answered '{what}' with: {error}"),
            };
            record.count(kind, 1);
            if record.is_printed {
                println!("node {node} answers '{what}': {outcome:?}");
            }
        }
        self.resend();
    }

    /// Makes a call through any node.
    pub fn call<F>(&mut self, what: &str, needs_leader: bool, call: impl FnOnce(Caller) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let Some(&entry) = self.fleet.hosts.keys().choose(&mut self.fleet.world.random) else { return };
        let node = self.route(entry, needs_leader);
        let call = self.spawn(node, what, call);
        self.calls.push((node, what.into(), call));
    }

    /// The node that `entry` passes a call on to. If there is none, it gets the call itself, as it would have if its
    /// map had changed just after it looked.
    pub fn route(&self, entry: NodeId, needs_leader: bool) -> NodeId {
        let member = self.fleet.hosts[&entry].cluster.relay_to(TABLE, needs_leader).ok().flatten();
        member.and_then(|member| self.fleet.at(&member.address)).unwrap_or(entry)
    }

    pub fn finish<F>(&mut self, node: NodeId, what: &str, call: impl FnOnce(Caller) -> F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let call = self.spawn(node, what, call);
        self.wait_until(what, |_| call.is_finished());
        call.now_or_never().unwrap().unwrap()
    }

    fn spawn<F>(&mut self, node: NodeId, what: &str, call: impl FnOnce(Caller) -> F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let World { nodes, history, random, .. } = &mut self.fleet.world;
        let (history, random) = (history.clone(), StdRng::seed_from_u64(random.random()));
        let caller = |catalog| Caller { client: Client { catalog, history, random }, history: self.history.clone() };
        let call = nodes[&node].process.spawn(|catalog| call(caller(catalog)).boxed());
        self.fleet.world.note(node, &what);
        self.fleet.wake(node);
        call
    }

    fn describe(&self) -> String {
        let mut lines = Vec::from_iter(self.calls.iter().map(|(node, what, _)| format!("node {node} is at '{what}'")));
        for (node, Host { cluster, catalog, .. }) in &self.fleet.hosts {
            let (address, ready, owners) =
                (&cluster.me().address, cluster.check_ready(), cluster.addresses(TABLE, CELLS as usize));
            lines.push(format!("node {node} at {address} is ready: {ready:?}, and knows of {owners:?}"));
            for shard in catalog.open_tables().iter().flat_map(|table| table.shards().shards()) {
                let (status, error) = (shard.status(), shard.error());
                let (bucket, unmerged) = (status.bucket, (status.memtable_rows, status.generations));
                lines.push(format!("it has shard {bucket}, with {unmerged:?} rows and generations, and {error:?}"));
            }
        }
        lines.join("\n")
    }

    pub fn pass(&mut self, time: Duration) {
        let end = self.fleet.world.now + time;
        while self.fleet.step(end) {
            self.tidy();
        }
        self.fleet.world.now = end;
    }

    pub fn wait_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let end = self.fleet.world.now + RECOVERY;
        while !is_done(self) {
            assert!(self.fleet.step(end), "{what} never ended: {}", self.describe());
            self.tidy();
        }
    }
}
