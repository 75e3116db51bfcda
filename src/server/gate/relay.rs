//! Passes a request on to a node that has its table, and makes it again while the table's shards move.
//!
//! It goes with the caller's own key, so the other node checks the rights as this one would.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_TYPE, HeaderName};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Request, Uri, Version};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use pennon_client::proto::TableRequest;
use prost::Message;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

use super::request::PREFIX_BYTES;
use super::{Caller, Failure, Routes, Shape};
use crate::cluster::{Grpc, Member, Membership};
use crate::error::Error;
use crate::server::rest;

/// On a refusal: nothing was done, and the request is to be routed anew.
pub(in crate::server) const MOVED: &str = "pennon-moved";
/// On a request: another node has passed it on, so it goes no further.
pub(super) const RELAYED: &str = "pennon-relayed";
/// On a request: only the node with this id is to take it.
pub(super) const ADDRESSEE: &str = "pennon-node";
/// These are about one hop, or about the page that a browser shows, which the first node has checked.
const DROPPED: [&str; 8] =
    ["connection", "expect", "host", "keep-alive", "origin", "sec-fetch-site", "transfer-encoding", "upgrade"];

/// Longer than a failover takes.
const PATIENCE: Duration = Duration::from_secs(15);
/// For a request that another node has passed on, and whose map may be the newer one.
const RELAYED_PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));

/// Any node with a shard of the table serves these calls and REST actions. The others are for its leader.
const SHARED: [&str; 20] = [
    "Write",
    "WriteStream",
    "Flush",
    "LastApplied",
    "Changes",
    "Cursors",
    "Get",
    "Scan",
    "Count",
    "Search",
    "Routing",
    "insert",
    "merge_insert",
    "update",
    "delete",
    "query",
    "count_rows",
    "explain_plan",
    "analyze_plan",
    "search",
];
/// These may be made again after the other node has fallen silent.
const REPEATABLE: [&str; 21] = [
    "Flush",
    "Compact",
    "LastApplied",
    "Changes",
    "Cursors",
    "Get",
    "Scan",
    "Count",
    "Search",
    "Routing",
    "OpenTable",
    "ListVersions",
    "ListTags",
    "ReadBlob",
    "query",
    "count_rows",
    "explain_plan",
    "analyze_plan",
    "search",
    "describe",
    "stats",
];

#[derive(Clone)]
pub(in crate::server) struct Relay {
    pub cluster: Arc<Membership>,
    pub network: Arc<Grpc>,
    pub stopping: CancellationToken,
}

/// A request that names a table.
struct Routable {
    head: Parts,
    shape: Shape,
    table: String,
    action: String,
    read: Vec<Bytes>,
    /// A request with a stream is made only once.
    unread: Option<Body>,
}

impl Relay {
    /// `request` has passed the gate.
    pub(super) async fn answer(&self, routes: &Arc<Routes>, request: Request<Body>, shape: Shape) -> Response {
        let (this, routes) = (self.clone(), routes.clone());
        match shape {
            _ if Routes::is_public(request.uri().path()) => routes.answer(request, shape).await,
            Shape::Grpc(rpc) if rpc.name == "Peer" => routes.answer(request, shape).await,
            Shape::Http if request.uri().path() == "/metrics" => routes.answer(request, shape).await,
            Shape::Grpc(rpc) if !rpc.is_routed => self.keep(&routes, request, shape).await,
            // Its client may wait for the reply's headers before it sends the message that names the table.
            Shape::Grpc(rpc) if rpc.takes_stream => {
                let frames = stream::once(async move { frames(this.route(&routes, request, shape).await) }).flatten();
                ([(CONTENT_TYPE, "application/grpc")], Body::new(StreamBody::new(frames))).into_response()
            }
            _ => this.route(&routes, request, shape).await,
        }
    }

    /// Answers a request that names no table, once this node has joined.
    async fn keep(&self, routes: &Routes, request: Request<Body>, shape: Shape) -> Response {
        let joined = async {
            while let (changed, Err(_)) = (self.cluster.changed(), self.cluster.check_member()) {
                changed.await;
            }
        };
        self.stopping.run_until_cancelled(timeout(PATIENCE, joined)).await;
        match self.cluster.check_member() {
            Ok(()) => routes.answer(request, shape).await,
            Err(error) => refusal(shape, error.into()),
        }
    }

    async fn route(&self, routes: &Routes, request: Request<Body>, shape: Shape) -> Response {
        let mut routable = match Routable::of(request, shape).await {
            Ok(Ok(routable)) => routable,
            Ok(Err(request)) => return self.keep(routes, request, shape).await,
            Err(error) => return refusal(shape, Status::from_error(error.into())),
        };
        let (is_relayed, is_once) = (routable.head.headers.contains_key(RELAYED), routable.unread.is_some());
        let (end, mut pause) = (Instant::now() + if is_relayed { RELAYED_PATIENCE } else { PATIENCE }, PAUSE.0);
        loop {
            let changed = self.cluster.changed();
            let response = match self.cluster.relay_to(&routable.table, !SHARED.contains(&&*routable.action)) {
                Ok(None) => Ok(routes.answer(routable.request(), shape).await),
                Ok(Some(_)) if is_relayed => Err(crate::table::moved(&routable.table)),
                Ok(Some(node)) => Ok(self.pass_on(&node, &mut routable).await),
                Err(error) => Err(error),
            };
            let is_final = response.as_ref().is_ok_and(|response| is_once || !response.headers().contains_key(MOVED));
            if is_final || Instant::now() >= end || self.stopping.is_cancelled() {
                return response.unwrap_or_else(|error| refusal(shape, error.into()));
            }
            let _ = timeout(pause, changed).await;
            pause = PAUSE.1.min(2 * pause);
        }
    }

    async fn pass_on(&self, Member { id, address, .. }: &Member, routable: &mut Routable) -> Response {
        let (shape, (mut head, mut body)) = (routable.shape, routable.request().into_parts());
        if let (Shape::HttpStream, Some(caller)) = (shape, head.extensions.remove::<Caller>()) {
            body = Body::from_stream(body.into_data_stream().inspect(move |_| caller.release_request()));
        }
        DROPPED.into_iter().for_each(|name| drop(head.headers.remove(name)));
        head.headers.insert(HeaderName::from_static(RELAYED), HeaderValue::from_static("1"));
        // A node of another store may have got the address, and would acknowledge a write to its own table.
        let id = HeaderValue::try_from(id.to_string()).expect("an id is plain text");
        head.headers.insert(HeaderName::from_static(ADDRESSEE), id);
        head.extensions.clear();
        (head.version, head.uri) =
            (Version::HTTP_2, head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default());
        let channel = match self.network.channel(address) {
            Ok(channel) => channel,
            Err(error) => return refusal(shape, error.into()),
        };
        match (channel.oneshot(Request::from_parts(head, tonic::body::Body::new(body))).await, shape) {
            (Ok(response), Shape::Grpc(_)) => {
                // These have no end of their own.
                let is_endless = ["WriteStream", "Changes"].contains(&&*routable.action);
                let stopping = if is_endless { self.stopping.clone() } else { CancellationToken::new() };
                response.map(|body| {
                    if http_body::Body::is_end_stream(&body) { Body::empty() } else { whole_messages(body, stopping) }
                })
            }
            (Ok(response), _) => response.map(Body::new),
            (Err(error), _) => {
                let causes =
                    || std::iter::successors(Some(&error as &(dyn std::error::Error + 'static)), |it| it.source());
                // The gate has refused the rest of the request.
                if let Some(status) = causes().find_map(|cause| cause.downcast_ref::<Status>()) {
                    return refusal(shape, status.clone());
                }
                let mut kinds =
                    causes().filter_map(|cause| cause.downcast_ref::<std::io::Error>().map(std::io::Error::kind));
                let is_harmless =
                    kinds.any(|kind| kind == ErrorKind::ConnectionRefused) || REPEATABLE.contains(&&*routable.action);
                let cause = causes().last().map(ToString::to_string).unwrap_or_default();
                let message = format!("table '{}' is at {address}, which does not answer: {cause}", routable.table);
                match (is_harmless, shape) {
                    (true, _) => refusal(shape, Error::Moved(message).into()),
                    (false, Shape::Grpc(_)) => refusal(shape, Status::unavailable(message)),
                    (false, _) => Failure::from(Error::Unavailable(message)).not_to_be_repeated().into_response(),
                }
            }
        }
    }
}

impl Routable {
    /// Reads as much as names the table, and all of a request that is no stream. Gives back one that names none.
    async fn of(request: Request<Body>, shape: Shape) -> Result<Result<Self, Request<Body>>, axum::Error> {
        let ((head, body), mut read) = (request.into_parts(), Vec::<Bytes>::new());
        let in_path = rest::table_in(&head.uri);
        if matches!(shape, Shape::Http) && in_path.is_none() && head.uri.path() != "/status/search" {
            return Ok(Err(Request::from_parts(head, body)));
        }
        let (mut body, takes_stream) = (body.into_data_stream(), shape.takes_stream());
        let (mut bytes, mut length) = (0, None);
        while !matches!(shape, Shape::HttpStream) && !(takes_stream && length.is_some_and(|length| bytes >= length)) {
            let Some(piece) = body.try_next().await? else { break };
            bytes += piece.len();
            read.push(piece);
            length = length.or_else(|| message_length(&start(&read, PREFIX_BYTES)));
        }
        let (table, action) = match shape {
            Shape::Grpc(rpc) => (table_in_message(&read), rpc.name.clone()),
            _ => {
                in_path.map_or_else(|| (table_in_json(&read), "search".into()), |(table, action)| (Some(table), action))
            }
        };
        let unread = takes_stream.then(|| Body::from_stream(body));
        let mut routable = Self { head, shape, table: table.clone().unwrap_or_default(), action, read, unread };
        Ok(if table.is_some() { Ok(routable) } else { Err(routable.request()) })
    }

    fn request(&mut self) -> Request<Body> {
        let unread = self.unread.take();
        let read = if unread.is_some() { std::mem::take(&mut self.read) } else { self.read.clone() };
        let pieces = stream::iter(read).map(Ok).chain(unread.unwrap_or_default().into_data_stream());
        Request::from_parts(self.head.clone(), Body::from_stream(pieces))
    }
}

fn start(pieces: &[Bytes], bytes: usize) -> Vec<u8> {
    pieces.iter().flatten().take(bytes).copied().collect()
}

/// With its prefix.
fn message_length(start: &[u8]) -> Option<usize> {
    let [_, length @ ..] = start.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(*length) as usize)
}

/// The name is field 1, which encoders put first, so the rows after it are seldom copied.
fn table_in_message(pieces: &[Bytes]) -> Option<String> {
    let (first, mut table) = (start(pieces, 1024), String::new());
    if let [0x0A, rest @ ..] = first.get(PREFIX_BYTES..)? {
        let (kind, context) = (prost::encoding::WireType::LengthDelimited, Default::default());
        return prost::encoding::string::merge(kind, &mut table, &mut &*rest, context).ok().map(|()| table);
    }
    TableRequest::decode(&pieces.concat()[PREFIX_BYTES..]).ok().map(|request| request.table)
}

fn table_in_json(pieces: &[Bytes]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Named {
        table: String,
    }
    serde_json::from_slice::<Named>(&pieces.concat()).ok().map(|named| named.table)
}

fn refusal(shape: Shape, status: Status) -> Response {
    if matches!(shape, Shape::Grpc(_)) { status.into_http() } else { Failure::from(&status).into_response() }
}

/// The frames of a gRPC reply. One that is only headers has its status in those.
fn frames(response: Response) -> impl futures::Stream<Item = Result<Frame<Bytes>, axum::Error>> {
    let (mut head, body) = response.into_parts();
    head.headers.remove(CONTENT_TYPE);
    let status = head.headers.contains_key("grpc-status").then(|| Ok(Frame::trailers(head.headers)));
    http_body_util::BodyStream::new(body).chain(stream::iter(status))
}

/// Passes a gRPC reply on in whole messages, so that it can end with a status wherever it breaks off.
fn whole_messages(body: tonic::body::Body, stopping: CancellationToken) -> Body {
    let frames = stream::unfold(Some((body, BytesMut::new(), VecDeque::new())), move |state| {
        let stopping = stopping.clone();
        async move {
            let (mut body, mut partial, mut whole) = state?;
            let failure = loop {
                if let Some(message) = whole.pop_front() {
                    return Some((Frame::data(message), Some((body, partial, whole))));
                }
                match stopping.run_until_cancelled(body.frame()).await {
                    Some(Some(Ok(frame))) if frame.is_trailers() => return Some((frame, None)),
                    Some(Some(Ok(frame))) => partial.extend_from_slice(frame.data_ref()?),
                    Some(Some(Err(error))) => {
                        break format!("the table's node has stopped answering: {}", error.message());
                    }
                    Some(None) => return None,
                    None => break "the node is stopping".into(),
                }
                while let Some(length) = message_length(&partial).filter(|&length| length <= partial.len()) {
                    whole.push_back(partial.split_to(length).freeze());
                }
            };
            let mut trailers = HeaderMap::new();
            Status::unavailable(failure).add_header(&mut trailers).ok()?;
            Some((Frame::trailers(trailers), None))
        }
    });
    Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}
