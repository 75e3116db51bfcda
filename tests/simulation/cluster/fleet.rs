//! The world's nodes as members of a cluster: starting and stopping them, and letting time pass for their network too.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use futures::FutureExt;
use pennon::cluster::{Member, Membership};
use pennon::table::Catalog;
use rand::RngExt;
use rand::seq::IteratorRandom;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use uuid::Uuid;

use super::network::Wires;
use super::plan::{ClusterPlan, a_while};
use super::port::{Port, Signal};
use crate::simulation::plan::Trouble;
use crate::simulation::world::{NodeId, World};

/// Few, so that a new node often has a dead one's.
const ADDRESSES: u16 = 6;
/// For each step of a clean stop.
const STOP_TIME: Duration = Duration::from_secs(12);

pub struct Fleet {
    pub world: World,
    pub plan: ClusterPlan,
    pub hosts: BTreeMap<NodeId, Host>,
    pub wires: Wires,
}

pub struct Host {
    pub cluster: Arc<Membership>,
    pub catalog: Arc<Catalog>,
    pub port: Port,
    signals: Receiver<Signal>,
    pub stopping: Option<JoinHandle<()>>,
    known_pause: Duration,
}

impl Fleet {
    pub fn new(seed: u64, is_printed: bool) -> Self {
        let mut world = World::new(seed, false);
        let plan = ClusterPlan::new(&mut world.random, &mut world.plan);
        world.record.is_printed = is_printed;
        if is_printed {
            println!("{:?}\n{plan:?}", world.plan);
            let _ = tracing_subscriber::fmt().without_time().with_ansi(false).with_env_filter("pennon=info").try_init();
        }
        Self { world, plan, hosts: BTreeMap::new(), wires: Wires::default() }
    }

    /// Starts a node as `pennon serve` does.
    pub fn start(&mut self) -> NodeId {
        let sockets = (0..ADDRESSES).map(|port| SocketAddr::from(([10, 0, 0, 1], port)));
        let free = Vec::from_iter(sockets.filter(|socket| self.at(&socket.to_string()).is_none()));
        let socket = free.into_iter().choose(&mut self.world.random).unwrap();
        let me = Member {
            id: Uuid::from_u128(self.world.random.random()),
            address: socket.to_string(),
            socket: self.plan.is_one_machine.then(|| ("the machine".into(), socket)),
            is_leaving: false,
        };
        let (node, (sender, signals)) = (self.world.start(), channel());
        self.world.note(node, &(me.id, socket));
        let port = Port::new(node, sender);
        let network = Arc::new(port.clone());
        let start = |catalog: Arc<Catalog>| async move { (Membership::start(me, catalog.clone(), network), catalog) };
        let started = self.world.nodes[&node].process.spawn(start);
        self.world.wake(node);
        let (cluster, catalog) = started.now_or_never().unwrap().unwrap();
        self.hosts.insert(node, Host { cluster, catalog, port, signals, stopping: None, known_pause: Duration::ZERO });
        node
    }

    /// As SIGTERM does.
    pub fn stop(&mut self, node: NodeId) {
        let host = self.hosts.get_mut(&node).unwrap();
        let cluster = host.cluster.clone();
        let stop = |_| async move {
            let _ = timeout(STOP_TIME, cluster.drain()).await;
            let _ = timeout(STOP_TIME, cluster.leave()).await;
        };
        host.stopping.get_or_insert_with(|| self.world.nodes[&node].process.spawn(stop));
        self.wake(node);
    }

    /// The node that listens at an address.
    pub fn at(&self, address: &str) -> Option<NodeId> {
        self.hosts.iter().find(|(_, host)| host.cluster.me().address == address).map(|(&node, _)| node)
    }

    pub fn is_alive(&self, node: NodeId) -> bool {
        self.hosts.contains_key(&node)
    }

    pub fn is_paused(&self, node: NodeId) -> bool {
        self.world.nodes[&node].paused_until > self.world.now
    }

    pub fn wake(&mut self, node: NodeId) {
        if self.is_alive(node) {
            self.world.wake(node);
        }
        self.look();
    }

    pub fn wake_all(&mut self) {
        Vec::from_iter(self.hosts.keys().copied()).into_iter().for_each(|node| self.wake(node));
    }

    pub fn befall(&mut self, node: NodeId, trouble: Trouble) {
        self.world.befall(node, trouble);
        self.look();
    }

    /// Lets the next thing happen, if it does by `end`.
    pub fn step(&mut self, end: Duration) -> bool {
        let next = self.wires.events.first_key_value().map(|(&(time, _), _)| time).filter(|&time| time <= end);
        if !self.world.step(next.unwrap_or(end)) {
            let Some(time) = next else { return false };
            self.world.now = time;
            let (_, event) = self.wires.events.pop_first().unwrap();
            self.happen(event);
        }
        self.look();
        true
    }

    /// Catches up with what the nodes have sent, and with what has become of them.
    fn look(&mut self) {
        let (World { nodes, random, now, .. }, mut signals) = (&mut self.world, Vec::new());
        let mut stopped = Vec::new();
        for (id, host) in &mut self.hosts {
            // What a crash has posted is left out, since tasks are dropped in no fixed order.
            let Some(node) = nodes.get_mut(id) else { continue };
            signals.extend(host.signals.try_iter().map(|signal| (*id, signal)));
            stopped.extend(host.stopping.as_ref().is_some_and(JoinHandle::is_finished).then_some(*id));
            // The world's own pauses seldom last until the others give a node up.
            if node.paused_until > host.known_pause {
                node.paused_until = *now + a_while(random);
                host.known_pause = node.paused_until;
            }
        }
        signals.into_iter().for_each(|(node, signal)| self.carry(node, signal));
        stopped.iter().for_each(|&node| self.world.befall(node, Trouble::Stop));
        for node in Vec::from_iter(self.hosts.keys().copied().filter(|id| !self.world.nodes.contains_key(id))) {
            self.hosts.remove(&node);
            if self.plan.refuses || stopped.contains(&node) {
                self.hang_up(node);
            }
        }
    }
}
