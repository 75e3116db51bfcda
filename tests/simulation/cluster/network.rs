//! A call's way between two nodes, and the faults that it meets.
//!
//! A call's packets keep their order, and those of two calls do not. They wait while the way is cut or their receiver is
//! paused. When a call breaks, its caller may hear of it before the other node has had what was sent.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use pennon::error::Error;
use rand::RngExt;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::fleet::Fleet;
use super::plan::a_while;
use super::port::{CallId, Inbox, Packet, Signal, Way};
use crate::simulation::world::NodeId;

/// As over gRPC, a call ends once its other end has missed this many pings.
const MISSED_PINGS: u32 = 5;
const PING_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Wires {
    calls: BTreeMap<CallId, Call>,
    pub events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    /// Until when the first node cannot call the second.
    pub cuts: BTreeMap<(NodeId, NodeId), Duration>,
}

pub enum Event {
    Arrive(CallId, Way),
    Ping(CallId),
    IsVacant(NodeId, SocketAddr, oneshot::Sender<bool>),
}

#[derive(Default)]
struct Call {
    callee: Option<NodeId>,
    /// Each way: the packets under way, and when the last of them is due.
    packets: [(VecDeque<Packet>, Duration); 2],
    requests: Option<Inbox>,
    replies: Option<Inbox>,
    answering: Option<JoinHandle<()>>,
    missed_pings: u32,
    is_broken: bool,
}

impl Fleet {
    /// Takes up what a node has posted.
    pub(super) fn carry(&mut self, node: NodeId, signal: Signal) {
        match signal {
            Signal::Call { call, address, replies } => {
                let callee = self.at(&address);
                self.wires.calls.insert(call, Call { callee, replies: Some(replies), ..Call::default() });
                self.schedule(self.world.now + PING_EVERY, Event::Ping(call));
            }
            Signal::Send(id, way, packet) => {
                if self.wires.calls.get(&id).is_none_or(|call| call.is_broken) {
                    return;
                }
                let random = &mut self.world.random;
                let is_faulty = self.world.is_stormy && random.random_bool(self.plan.fault_rate);
                let (is_slow, breaks) = if is_faulty { (random.random(), random.random()) } else { (false, false) };
                let delay = if is_slow { a_while(random).div_f64(4.0) } else { self.latency() };
                self.send(id, way, packet, delay);
                if breaks {
                    self.sever(id);
                }
            }
            Signal::IsVacant(socket, reply) => self.schedule(self.world.now, Event::IsVacant(node, socket, reply)),
        }
    }

    pub(super) fn happen(&mut self, event: Event) {
        match event {
            Event::Arrive(id, way) => self.arrive(id, way),
            Event::Ping(id) => self.ping(id),
            Event::IsVacant(node, socket, reply) => {
                let _ = reply.send(self.at(&socket.to_string()).is_none());
                self.wake(node);
            }
        }
    }

    /// A process that ends closes its connections.
    pub(super) fn hang_up(&mut self, node: NodeId) {
        let calls = self.wires.calls.iter().filter(|(id, call)| id.0 == node || call.callee == Some(node));
        Vec::from_iter(calls.map(|(&id, _)| id)).into_iter().for_each(|id| self.sever(id));
    }

    /// What was sent may still reach the callee.
    fn sever(&mut self, id: CallId) {
        let call = self.wires.calls.get_mut(&id).unwrap();
        if std::mem::replace(&mut call.is_broken, true) {
            return;
        }
        self.world.record.count("broken calls", 1);
        for way in [Way::Out, Way::Back] {
            if self.world.random.random() {
                self.wires.calls.get_mut(&id).unwrap().packets[way as usize].0.pop_back();
            }
            let delay = self.latency();
            self.send(id, way, Packet::Reset, delay);
        }
    }

    fn send(&mut self, id: CallId, way: Way, packet: Packet, delay: Duration) {
        let (packets, due) = &mut self.wires.calls.get_mut(&id).unwrap().packets[way as usize];
        packets.push_back(packet);
        *due = (self.world.now + delay).max(*due);
        let due = *due;
        self.schedule(due, Event::Arrive(id, way));
    }

    fn arrive(&mut self, id: CallId, way: Way) {
        let Some(callee) = self.wires.calls.get(&id).map(|call| call.callee) else { return };
        let receiver = if way == Way::Out { callee } else { Some(id.0) };
        let receiver = receiver.filter(|&node| self.is_alive(node));
        if receiver.is_some_and(|node| self.is_paused(node)) || self.is_cut(id.0, callee) {
            let again = self.world.now + PING_EVERY.mul_f64(self.world.random.random());
            return self.schedule(again, Event::Arrive(id, way));
        }
        let call = self.wires.calls.get_mut(&id).unwrap();
        let Some(packet) = call.packets[way as usize].0.pop_front() else { return };
        let Some(node) = receiver else {
            if self.plan.refuses {
                self.sever(id);
            }
            return;
        };
        if way == Way::Out && call.answering.is_none() {
            let ((requests, received), host) = (mpsc::unbounded_channel(), &self.hosts[&node]);
            let (cluster, port) = (host.cluster.clone(), host.port.clone());
            let answer = |_| async move {
                port.send_all(id, Way::Back, cluster.answer(UnboundedReceiverStream::new(received).boxed())).await
            };
            (call.requests, call.answering) = (Some(requests), Some(self.world.nodes[&node].process.spawn(answer)));
        }
        let inbox = if way == Way::Out { &mut call.requests } else { &mut call.replies };
        let what = match packet {
            Packet::Message(message) => {
                let _ = inbox.as_ref().map(|inbox| inbox.send(Ok(message)));
                "message"
            }
            Packet::End => {
                *inbox = None;
                "end"
            }
            Packet::Reset => {
                fail(inbox, "the connection was reset");
                call.answering.iter().filter(|_| way == Way::Out).for_each(JoinHandle::abort);
                "reset"
            }
        };
        self.world.note(node, &(id, way, what));
        self.wake(node);
    }

    /// Also forgets a call that is over.
    fn ping(&mut self, id: CallId) {
        let callee = self.wires.calls[&id].callee;
        let is_heard = callee.is_some_and(|node| self.is_alive(node) && !self.is_paused(node));
        let (is_heard, is_wanted) = (is_heard && !self.is_cut(id.0, callee), self.is_alive(id.0));
        let call = self.wires.calls.get_mut(&id).unwrap();
        if call.packets.iter().all(|(packets, _)| packets.is_empty())
            && call.replies.as_ref().is_none_or(Inbox::is_closed)
            && call.answering.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.wires.calls.remove(&id);
            return;
        }
        call.missed_pings = if is_heard && is_wanted { 0 } else { call.missed_pings + 1 };
        if call.missed_pings == MISSED_PINGS {
            fail(&mut call.replies, "the keep-alive timed out");
            self.world.record.count("calls that timed out", 1);
            self.sever(id);
            self.wake(id.0);
        }
        self.schedule(self.world.now + PING_EVERY, Event::Ping(id));
    }

    fn is_cut(&self, caller: NodeId, callee: Option<NodeId>) -> bool {
        callee.and_then(|callee| self.wires.cuts.get(&(caller, callee))).is_some_and(|&end| self.world.now < end)
    }

    fn latency(&mut self) -> Duration {
        self.plan.latency.mul_f64(self.world.random.random())
    }

    fn schedule(&mut self, time: Duration, event: Event) {
        self.wires.scheduled += 1;
        self.wires.events.insert((time, self.wires.scheduled), event);
    }
}

fn fail(inbox: &mut Option<Inbox>, reason: &str) {
    if let Some(inbox) = inbox.take() {
        let _ = inbox.send(Err(Error::Unavailable(reason.into())));
    }
}
