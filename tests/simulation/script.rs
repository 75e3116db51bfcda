//! One run: a storm of calls, faults and troubles, then a calm in which the node must recover by itself.

use std::time::Duration;

use futures::FutureExt;
use pennon::error::{Error, Result};
use pennon::format::wal::is_fence;
use pennon::table::Job;
use rand::rngs::StdRng;
use rand::seq::{IndexedMutRandom, IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use tokio::task::JoinHandle;

use super::clients::{ANONYMOUS, Client, TABLE};
use super::disk::Disk;
use super::plan::{CELLS, Doom, Fault, Trouble, pick};
use super::world::{NodeId, Record, World};
use crate::kit::{GENERATION, Row, WAL, read_with_stock_lance};

const MOST_NODES: usize = 3;
/// No call takes this long in a calm.
const STUCK: Duration = Duration::from_secs(600);
/// Stock Lance takes longer to open a table than a whole run does.
const STOCK_LANCE_EVERY: u64 = 10;
pub const CLEAN_UP: Job = Job::Optimize { older_than: Some(Duration::ZERO), retention: None };

struct Script {
    world: World,
    producers: [String; 3],
    calls: Vec<(NodeId, JoinHandle<Result<()>>)>,
    stopping: Vec<(NodeId, JoinHandle<()>)>,
}

pub fn run(seed: u64, is_printed: bool) -> Record {
    let mut script = Script::new(seed, is_printed);
    script.create();
    script.storm();
    let owner = script.calm();
    let rows = script.inspect(owner);

    let (record, disk) = script.world.end();
    check_with_stock_lance(seed, &disk, &rows);
    record
}

/// `rows` are all merged.
pub fn check_with_stock_lance(seed: u64, disk: &Disk, rows: &[Row]) {
    if seed.is_multiple_of(STOCK_LANCE_EVERY) {
        assert_eq!(read_base_table(disk), rows);
    }
}

impl Script {
    fn new(seed: u64, is_printed: bool) -> Self {
        let producers = ["named", "other", ANONYMOUS].map(String::from);
        Self { world: World::new(seed, is_printed), producers, calls: Vec::new(), stopping: Vec::new() }
    }

    fn create(&mut self) {
        let (node, definition) = (self.start(), self.world.plan.definition.clone());
        let cells = if self.world.plan.reshards { CELLS } else { definition.shards };
        let create = |client: Client| async move {
            let table = client.catalog.create(TABLE, definition).await?;
            let cursor = table.cursors().await.ok().map(|(earliest, _)| earliest);
            client.history.lock().follow(&table, cursor, cells);
            Result::<()>::Ok(())
        };
        self.finish(node, "create", create).unwrap();
    }

    fn storm(&mut self) {
        self.world.is_stormy = true;
        for _ in 0..self.world.plan.steps {
            self.tidy();
            // Clients mostly know of the newest node.
            let World { nodes, random, .. } = &mut self.world;
            let node = if random.random_bool(0.75) { nodes.keys().next_back() } else { nodes.keys().choose(random) };
            match (node.copied(), random.random_range(0..100)) {
                (None, _) => _ = self.start(),
                (Some(node), 0..45) => self.write(node),
                (Some(node), 45..50) => self.call(node, "follow", |client| async move { client.follow().await }),
                (Some(node), 50..62) => self.call(node, "get", |mut client| async move { client.get().await }),
                (Some(node), 62..75) => {
                    self.call(node, "read", |mut client| async move { client.read().await.map(drop) })
                }
                (Some(node), 75..78) if self.world.plan.reshards => {
                    self.call(node, "reshard", |mut client| async move { client.reshard().await })
                }
                (Some(node), 75..79) => self.call(node, "status", |client| async move { client.status().await }),
                (Some(node), 79..86) => self.job(node),
                (Some(node), 86..88) => self.call(node, "alter", |mut client| async move { client.alter().await }),
                (Some(node), _) => self.trouble(node),
            }
            let World { random, plan, .. } = &mut self.world;
            let longest = match random.random_range(0..100) {
                0..50 => 2 * plan.latency,
                50..90 => 40 * plan.latency,
                90..99 => Duration::from_secs(3),
                _ => Duration::from_secs(90),
            };
            let gap = longest.mul_f64(random.random());
            self.world.pass(gap);
        }
    }

    /// Starts a node as `pennon serve` does.
    fn start(&mut self) -> NodeId {
        if self.world.nodes.len() == MOST_NODES {
            let oldest = *self.world.nodes.keys().next().unwrap();
            self.world.befall(oldest, Trouble::Crash);
        }
        let node = self.world.start();
        self.world.nodes[&node].process.spawn(|catalog| async move {
            catalog.start_healing();
            catalog.open_named(vec![TABLE.into()]).await;
        });
        self.world.wake(node);
        node
    }

    fn write(&mut self, node: NodeId) {
        let World { random, history, plan, now, .. } = &mut self.world;
        let producer = self.producers.choose_mut(random).unwrap();
        // A producer whose stream hangs or has failed sends it again, or gives up and leaves its place to another.
        if !history.lock().unacknowledged(producer).is_empty() && random.random_bool(0.3) {
            producer.push('\'');
        }
        for _ in 0..pick(random, [1, 1, 3]) {
            history.lock().add(producer, plan.write(random, *now));
        }
        let producer = producer.clone();
        self.call(node, &format!("write {producer}"), |client| async move { client.write(&producer).await });
    }

    fn job(&mut self, node: NodeId) {
        let soon = Job::Optimize { older_than: None, retention: Some(Duration::from_secs(5)) };
        let job = pick(
            &mut self.world.random,
            [Job::Flush, Job::Compact, Job::Compact, CLEAN_UP, CLEAN_UP, soon, Job::Verify],
        );
        self.call(node, &format!("{job:?}"), |client| async move { client.run(job).await });
    }

    fn trouble(&mut self, id: NodeId) {
        let World { plan, random, nodes, .. } = &mut self.world;
        let node = nodes.get_mut(&id).unwrap();
        match plan.troubles.choose(random).copied() {
            None => {}
            Some(Trouble::Rival) => _ = self.start(),
            Some(Trouble::Stop) => self.stop(id),
            Some(trouble) if random.random_bool(0.8) => node.doom = Some(Doom::new(random, trouble)),
            Some(trouble) => self.world.befall(id, trouble),
        }
    }

    fn stop(&mut self, id: NodeId) {
        self.stopping.push((id, self.world.nodes[&id].process.spawn(|catalog| async move { catalog.close().await })));
        self.world.wake(id);
    }

    /// Ends the nodes that have stopped, and checks the calls that have ended.
    fn tidy(&mut self) {
        // A node that was told twice may have an earlier stop under way, which ends with it.
        while let Some(at) = self.stopping.iter().position(|(_, closing)| closing.is_finished()) {
            let (node, _) = self.stopping.remove(at);
            self.world.befall(node, Trouble::Stop);
        }
        let ended: Vec<_> = self.calls.extract_if(.., |(_, call)| call.is_finished()).collect();
        for (node, call) in ended {
            // A crash cancels a call.
            if let Ok(Err(error)) = call.now_or_never().unwrap() {
                self.check_error(node, &error);
            }
        }
    }

    /// No fault may pass for damage, a missing table or a bug.
    fn check_error(&mut self, node: NodeId, error: &Error) {
        let may_be_fenced = self.world.nodes.get(&node).is_none_or(|node| node.has_had_rival);
        match error {
            Error::Unavailable(_) | Error::Moved(_) => self.world.record.count("calls that were told to retry", 1),
            Error::Fenced { .. } if may_be_fenced => self.world.record.count("calls that were fenced", 1),
            Error::Internal(reason)
                if reason.contains("panicked") && self.world.plan.faults.contains(&Fault::Panic) =>
            {
                self.world.record.count("calls that met a planned panic", 1);
            }
            _ => panic!("node {node} answered: {error}"),
        }
    }

    /// Ends the faults, and returns the node that then serves the table. Only if all are fenced is one started.
    fn calm(&mut self) -> NodeId {
        self.world.is_stormy = false;
        self.world.nodes.values_mut().for_each(|node| node.doom = None);
        self.wait_until("the storm's calls", |script| {
            script.tidy();
            script.calls.is_empty() && script.stopping.is_empty()
        });
        let World { random, history, plan, now, .. } = &mut self.world;
        history.lock().add("last", plan.write(random, *now));
        let recover = |client: Client| async move { client.await_recovery("last").await };
        while let Some(&node) = self.world.nodes.keys().next_back() {
            let Err(error) = self.finish(node, "recover", recover) else { return node };
            self.check_error(node, &error);
            self.world.befall(node, Trouble::Crash);
        }
        let node = self.start();
        self.finish(node, "recover", recover).unwrap();
        node
    }

    /// Checks that the table is sound, that the store alone holds it, and that it holds no garbage. Returns its rows.
    fn inspect(&mut self, owner: NodeId) -> Vec<Row> {
        let read = |mut client: Client| async move { client.read().await };
        let before = self.finish(owner, "read", read).unwrap();
        self.world.befall(owner, Trouble::PowerCut);
        // Requests that outlive their nodes would leave garbage after the cleanup.
        self.wait_until("late requests", |script| script.world.is_quiet());
        let node = self.start();
        for job in [Job::Verify, CLEAN_UP] {
            self.finish(node, "inspect", |client| async move { client.run(job).await }).unwrap();
        }
        let rows = self.finish(node, "read", read).unwrap();
        assert_eq!(rows, before);
        self.finish(node, "follow", |client| async move { client.follow().await }).unwrap();
        let floor = self.world.history.lock().newest();
        self.world.history.lock().check(&floor, None, &rows);

        for object in self.world.disk.objects() {
            let path = &object.meta.location;
            let is_logged = path.as_ref().contains(WAL) && !is_fence(object.bytes.clone(), path).unwrap();
            assert!(
                (!is_logged || self.world.plan.has_feed()) && !path.as_ref().contains(GENERATION),
                "cleanup left {path}"
            );
        }
        rows
    }

    fn call<F>(&mut self, node: NodeId, what: &str, call: impl FnOnce(Client) -> F)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let call = self.spawn(node, what, call);
        self.calls.push((node, call));
    }

    fn finish<F>(&mut self, node: NodeId, what: &str, call: impl FnOnce(Client) -> F) -> F::Output
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let call = self.spawn(node, what, call);
        self.wait_until(what, |_| call.is_finished());
        call.now_or_never().unwrap().unwrap()
    }

    fn spawn<F>(&mut self, node: NodeId, what: &str, call: impl FnOnce(Client) -> F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let World { nodes, history, random, .. } = &mut self.world;
        let (history, random) = (history.clone(), StdRng::seed_from_u64(random.random()));
        let call = nodes[&node].process.spawn(|catalog| call(Client { catalog, history, random }).boxed());
        self.world.note(node, &what);
        self.world.wake(node);
        call
    }

    fn wait_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let end = self.world.now + STUCK;
        while !is_done(self) {
            assert!(self.world.step(end), "{what} never ended");
        }
    }
}

/// Copies the store to a folder, for stock Lance to read.
fn read_base_table(disk: &Disk) -> Vec<Row> {
    let folder = tempfile::tempdir().unwrap();
    for object in disk.objects() {
        let file = folder.path().join(object.meta.location.as_ref());
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, &object.bytes).unwrap();
    }
    let location = folder.path().join(format!("{TABLE}.lance")).display().to_string();
    let read = async { read_with_stock_lance(&lance::Dataset::open(&location).await.unwrap()).await };
    tokio::runtime::Runtime::new().unwrap().block_on(read)
}

#[test]
fn a_node_that_is_stopped_twice_leaves_no_call_to_wait_for() {
    super::alone(|| {
        let mut script = Script::new(0, false);
        script.create();
        script.world.pass(Duration::from_secs(2));
        // The first stop is still trying to release the shards when the second ends.
        script.world.refusing = (Duration::MAX, Trouble::Outage);
        script.stop(0);
        script.stop(0);
        script.tidy();
        assert!(script.stopping.is_empty() && script.world.nodes.is_empty());
    });
}
