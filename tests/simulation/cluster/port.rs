//! A node's way to the others. It only posts signals, and the `network` carries them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use pennon::cluster::Network;
use pennon::error::Result;
use pennon::table::Messages;
use pennon_client::proto::PeerMessage;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use crate::simulation::world::NodeId;

/// The caller, and how many calls it had made before.
pub type CallId = (NodeId, u64);
pub type Inbox = mpsc::UnboundedSender<Result<PeerMessage>>;

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Way {
    Out,
    Back,
}

pub enum Packet {
    Message(PeerMessage),
    /// No more comes this way.
    End,
    /// The call is over both ways.
    Reset,
}

pub enum Signal {
    Call { call: CallId, address: String, replies: Inbox },
    Send(CallId, Way, Packet),
    IsVacant(SocketAddr, oneshot::Sender<bool>),
}

#[derive(Clone)]
pub struct Port {
    node: NodeId,
    signals: Sender<Signal>,
    calls: Arc<AtomicU64>,
}

/// A call lasts as long as its caller keeps the replies.
struct Calling {
    port: Port,
    call: CallId,
    _sending: AbortOnDropHandle<()>,
}

impl Port {
    pub fn new(node: NodeId, signals: Sender<Signal>) -> Self {
        Self { node, signals, calls: Arc::default() }
    }

    pub async fn send_all(self, call: CallId, way: Way, mut messages: BoxStream<'static, PeerMessage>) {
        while let Some(message) = messages.next().await {
            self.post(Signal::Send(call, way, Packet::Message(message)));
        }
        self.post(Signal::Send(call, way, Packet::End));
    }

    /// Nobody listens to a node that is ending.
    fn post(&self, signal: Signal) {
        let _ = self.signals.send(signal);
    }
}

#[async_trait]
impl Network for Port {
    fn call(&self, to: &pennon::cluster::Member, messages: BoxStream<'static, PeerMessage>) -> Messages {
        let (port, address) = (self.clone(), to.address.clone());
        let begin = move || {
            let call = (port.node, port.calls.fetch_add(1, Ordering::Relaxed));
            let (replies, received) = mpsc::unbounded_channel();
            port.post(Signal::Call { call, address, replies });
            let sending = AbortOnDropHandle::new(tokio::spawn(port.clone().send_all(call, Way::Out, messages)));
            let calling = Calling { port, call, _sending: sending };
            UnboundedReceiverStream::new(received).inspect(move |_| {
                let _kept = &calling;
            })
        };
        stream::once(futures::future::lazy(move |_| begin())).flatten().boxed()
    }

    async fn is_vacant(&self, socket: SocketAddr) -> bool {
        let (reply, answer) = oneshot::channel();
        self.post(Signal::IsVacant(socket, reply));
        answer.await.expect("the network answers every living node")
    }

    fn keep_only(&self, _: &[&str]) {}
}

impl Drop for Calling {
    fn drop(&mut self) {
        self.port.post(Signal::Send(self.call, Way::Out, Packet::Reset));
    }
}
