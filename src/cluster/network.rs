//! How a node reaches the others: over gRPC, with the rights of an API key, and with TLS as any client would.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pennon_client::proto::PeerMessage;
use pennon_client::proto::pennon_client::PennonClient;
use pennon_client::{NODE_HEADER, Options};
use ring::digest::{SHA256, digest};
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use uuid::Uuid;

use super::Member;
use crate::error::{Error, Result};
use crate::table::Messages;

/// A connection takes 256 calls at a time, and each stream of writes holds one.
const CONNECTIONS: usize = 8;
/// Calls to a node that has frozen end about when its shards move.
const PING_EVERY: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// What waits here of a reply whose client has stopped reading. Calls of many clients share a connection, so its own
/// window has to hold this much for each of them.
const STREAM_WINDOW: u32 = 2 << 20;

#[async_trait]
pub trait Network: Send + Sync {
    /// A call to the `Membership::answer` of whoever is at the member's address.
    fn call(&self, to: &Member, messages: BoxStream<'static, PeerMessage>) -> Messages;

    /// Whether it is certain that nothing listens on a socket of this node's own network stack.
    async fn is_vacant(&self, socket: SocketAddr) -> bool;

    /// No call will go to any other address.
    fn keep_only(&self, addresses: &[&str]);
}

pub struct Grpc {
    options: Options,
    /// The hash of an admin key.
    key: Option<Vec<u8>>,
    channels: Mutex<HashMap<String, Vec<Channel>>>,
    turn: AtomicUsize,
    /// A connection's task must not run at the priority of whoever happens to need it first.
    home: tokio::runtime::Handle,
}

impl Grpc {
    pub fn new(options: Options, key: Option<Vec<u8>>) -> Self {
        let (channels, turn) = Default::default();
        Self { options, key, channels, turn, home: tokio::runtime::Handle::current() }
    }

    /// It connects when it is first used, and again after it breaks.
    pub fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if !channels.contains_key(address) {
            let endpoint = self.options.endpoint(address).map_err(Error::invalid)?.connect_timeout(CONNECT_TIMEOUT);
            let endpoint = endpoint.http2_keep_alive_interval(PING_EVERY).keep_alive_timeout(PING_TIMEOUT);
            let endpoint =
                endpoint.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(i32::MAX as u32);
            let _home = self.home.enter();
            channels.insert(address.to_owned(), (0..CONNECTIONS).map(|_| endpoint.connect_lazy()).collect());
        }
        Ok(channels[address][self.turn.fetch_add(1, Ordering::Relaxed) % CONNECTIONS].clone())
    }
}

#[async_trait]
impl Network for Grpc {
    fn call(&self, to: &Member, messages: BoxStream<'static, PeerMessage>) -> Messages {
        let (channel, mut request) = (self.channel(&to.address), Request::new(Outgoing(messages)));
        let bearer = self.key.as_ref().map(|key| ("authorization", format!("Bearer {}", pass(key, to.id))));
        for (name, value) in bearer.into_iter().chain([(NODE_HEADER, to.id.to_string())]) {
            request.metadata_mut().insert(name, value.parse().expect("it is plain text"));
        }
        let replies = async move {
            let mut client = PennonClient::new(channel?).max_decoding_message_size(usize::MAX);
            Ok::<_, Error>(client.peer(request).await.map_err(failure)?.into_inner().map_err(failure))
        };
        stream::once(replies).try_flatten().boxed()
    }

    async fn is_vacant(&self, socket: SocketAddr) -> bool {
        let connecting = tokio::time::timeout(PING_EVERY, tokio::net::TcpStream::connect(socket));
        matches!(connecting.await, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused)
    }

    fn keep_only(&self, addresses: &[&str]) {
        self.channels.lock().retain(|address, _| addresses.contains(&address.as_str()));
    }
}

/// What a node sends in place of a key. Only that very node takes it, so whoever gets a dead member's address
/// learns nothing of use.
pub fn pass(key_hash: &[u8], node: Uuid) -> String {
    digest(&SHA256, &[node.as_bytes(), key_hash].concat()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The compiler cannot show that a call is `Send` if its stream's type names a lifetime.
struct Outgoing(BoxStream<'static, PeerMessage>);

impl futures::Stream for Outgoing {
    type Item = PeerMessage;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<PeerMessage>> {
        self.0.poll_next_unpin(context)
    }
}

/// The other node's own errors come as messages, so this is one of the connection or of its gate.
fn failure(status: Status) -> Error {
    let causes = std::iter::successors(std::error::Error::source(&status), |cause| cause.source());
    let cause = causes.last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    match status.code() {
        Code::Unauthenticated | Code::PermissionDenied => {
            Error::Unavailable(format!("{cause}; the nodes need the same API keys, with an admin key for every table"))
        }
        Code::OutOfRange => Error::TooLarge(cause),
        _ => Error::Unavailable(cause),
    }
}

/// Two processes have the same only if loopback and every port are the same to them. Only Linux tells.
pub fn network_stack() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/net").ok()?.display()))
}
