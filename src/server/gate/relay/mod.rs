//! Passes a request on to a node that has its table, and makes it again while the table's shards move.
//!
//! It goes with a pass for the caller's own key, so the other node checks the rights as this one would.

mod reply;
mod routable;

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http::header::{CONTENT_TYPE, HeaderName};
use http::{HeaderValue, Request, Uri, Version};
use http_body_util::StreamBody;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

pub(super) use self::reply::frames;
use self::reply::whole_messages;
use self::routable::Routable;
use super::{Caller, Failure, Routes, Shape};
use crate::cluster::{Grpc, Member, Membership};
use crate::error::Error;
use crate::server::Keys;

/// On a refusal: nothing was done, and the request is to be routed anew.
pub(in crate::server) const MOVED: &str = "pennon-moved";
/// On a request: another node has passed it on, so it goes no further.
pub(super) const RELAYED: &str = "pennon-relayed";
/// These are about one hop, or about the page that a browser shows, which the first node has checked.
const DROPPED: [&str; 8] =
    ["connection", "expect", "host", "keep-alive", "origin", "sec-fetch-site", "transfer-encoding", "upgrade"];

/// Longer than a failover takes.
const PATIENCE: Duration = Duration::from_secs(15);
/// For a request that another node has passed on, and whose map may be the newer one.
const RELAYED_PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));

#[derive(Clone)]
pub(in crate::server) struct Relay {
    pub cluster: Arc<Membership>,
    pub network: Arc<Grpc>,
    pub stopping: CancellationToken,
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
        let routable = match Routable::of(request, shape).await {
            Ok(Ok(routable)) => routable,
            Ok(Err(request)) => return self.keep(routes, request, shape).await,
            Err(error) => return refusal(shape, Status::from_error(error.into())),
        };
        let is_relayed = routable.head.headers.contains_key(RELAYED);
        let (end, mut pause) = (Instant::now() + if is_relayed { RELAYED_PATIENCE } else { PATIENCE }, PAUSE.0);
        loop {
            let changed = self.cluster.changed();
            let response = match self.cluster.relay_to(&routable.table, routable.needs_leader()) {
                Ok(None) => Ok(routes.answer(routable.request(), shape).await),
                Ok(Some(_)) if is_relayed => Err(crate::table::moved(&routable.table)),
                Ok(Some(node)) => Ok(self.pass_on(&node, &routable).await),
                Err(error) => Err(error),
            };
            let is_final =
                response.as_ref().is_ok_and(|response| routable.is_spent() || !response.headers().contains_key(MOVED));
            if is_final || Instant::now() >= end || self.stopping.is_cancelled() {
                return response.unwrap_or_else(|error| refusal(shape, error.into()));
            }
            let _ = timeout(pause, changed).await;
            pause = PAUSE.1.min(2 * pause);
        }
    }

    async fn pass_on(&self, Member { id, address, .. }: &Member, routable: &Routable) -> Response {
        let (shape, (mut head, mut body)) = (routable.shape, routable.request().into_parts());
        if let (Shape::HttpStream, Some(caller)) = (shape, head.extensions.remove::<Caller>()) {
            body = Body::from_stream(body.into_data_stream().inspect(move |_| caller.release_request()));
        }
        DROPPED.into_iter().for_each(|name| drop(head.headers.remove(name)));
        Keys::exchange_for_passes(&mut head.headers, *id);
        head.headers.insert(HeaderName::from_static(RELAYED), HeaderValue::from_static("1"));
        // A node of another store may have got the address, and would acknowledge a write to its own table.
        let id = HeaderValue::try_from(id.to_string()).expect("an id is plain text");
        head.headers.insert(HeaderName::from_static(pennon_client::NODE_HEADER), id);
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
                let is_harmless = kinds.any(|kind| kind == ErrorKind::ConnectionRefused) || routable.is_repeatable();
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

fn refusal(shape: Shape, status: Status) -> Response {
    if matches!(shape, Shape::Grpc(_)) { status.into_http() } else { Failure::from(&status).into_response() }
}
