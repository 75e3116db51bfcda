//! What every request passes, gRPC or HTTP: who sent it, and whether the node has room for it.

mod direct;
mod fields;
pub(super) mod http1;
mod relay;
mod request;
mod response;
mod room;
mod site;

use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Request, Version};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;

pub use self::direct::Direct;
use self::relay::RELAYED;
pub(super) use self::relay::{MOVED, Relay};
pub(super) use self::request::Shape;
use self::request::{Reader, check_size};
use self::response::Counted;
pub(super) use self::room::Room;
use self::room::Share;
use super::Access;
use super::access::{Caller, Rights};
use super::descriptors::Rpc;
use super::limits::{self, CALLS_PER_CONNECTION};
use super::listener::Connection;
use super::metrics;
use super::rest::Failure;
use super::routes::Routes;
use crate::error::Error;
use crate::table::Catalog;

pub(super) struct Gate {
    routes: Arc<Routes>,
    relay: Option<Relay>,
    catalog: Arc<Catalog>,
    access: Access,
    all_rights: Arc<Rights>,
    calls: Arc<Semaphore>,
    max_calls: usize,
    /// For clients' requests, for those that another node has passed on, and for the calls between nodes. A request
    /// waits only for those of later kinds, so nodes cannot use up each other's room in a circle.
    shares: [Arc<Share>; 3],
}

impl Gate {
    pub fn new(
        routes: Routes,
        relay: Option<Relay>,
        catalog: Arc<Catalog>,
        access: Access,
        max_connections: usize,
    ) -> Self {
        let (shares, max_calls) =
            (std::array::from_fn(|_| Share::new(catalog.store().budget())), max_connections * CALLS_PER_CONNECTION);
        let calls = Semaphore::new(max_calls).into();
        Self {
            routes: routes.into(),
            relay,
            catalog,
            access,
            all_rights: Rights::all().into(),
            calls,
            max_calls,
            shares,
        }
    }

    pub async fn answer(&self, mut request: Request<Incoming>, connection: Arc<Connection>) -> Response {
        let path = request.uri().path();
        let (shape, limit) = match (is_grpc(&request), Rpc::at(path)) {
            (true, Some(rpc)) => (Shape::Grpc(rpc), limits::REQUEST.bytes),
            (true, None) => return refuse(request, Status::unimplemented("this node has no such call")),
            (false, _) => Routes::body_at(path),
        };
        if request.headers().get(pennon_client::NODE_HEADER).is_some_and(|id| *id != self.routes.id) {
            return refuse(request, Error::Moved("another node answers at that address".into()).into());
        }
        let is_from_peer = matches!(shape, Shape::Grpc(rpc) if rpc.name == "Peer");
        let kind = if is_from_peer { 2 } else { request.headers().contains_key(RELAYED).into() };
        let room = Room::new(self.shares[kind].clone());
        // It gets no caller, so it reaches no table, and it takes nothing that others need.
        if Routes::is_public(path) {
            return self.route(request, shape, limits::PUBLIC_REQUEST_BYTES, room).await;
        }
        let (rights, place) = match self.admit(&request, shape, limit) {
            Ok(admitted) => admitted,
            Err(refusal) => return refuse(request, refusal),
        };
        let cluster = self.relay.as_ref().map(|relay| relay.cluster.clone());
        request.extensions_mut().insert(Caller::new(self.catalog.clone(), cluster, rights, &room));
        let _call = (connection.call(), place);
        let response = self.route(request, shape, limit, room).await;
        let budget = self.catalog.store().budget().clone();
        response.map(|body| Body::new(Counted { body, connection, budget, rest: Bytes::new(), _call }))
    }

    fn admit(
        &self,
        request: &Request<Incoming>,
        shape: Shape,
        limit: usize,
    ) -> Result<(Arc<Rights>, OwnedSemaphorePermit), Status> {
        let rights = match &self.access {
            // A browser adds no key by itself, so another site's page has none.
            Access::Keys(keys) => keys.rights(request.headers())?,
            Access::Open { hosts } => {
                site::check(request, is_grpc(request), hosts).map(|()| self.all_rights.clone())?
            }
        };
        if let Shape::Http = shape {
            check_size(request.body().size_hint().lower() as usize, limit)?;
        }
        let place = self.calls.clone().try_acquire_owned().map_err(|_| {
            let limit = self.max_calls;
            Status::unavailable(format!("the node is at its limit of {limit} calls at a time (--max-connections)"))
        })?;
        Ok((rights, place))
    }

    async fn route(&self, request: Request<Incoming>, shape: Shape, limit: usize, room: Arc<Room>) -> Response {
        let request = request.map(|body| Reader::new(body, shape, limit, room.clone()).into_body());
        match self.relay.as_ref().filter(|relay| !relay.cluster.is_alone()) {
            Some(relay) => Box::pin(relay.answer(&self.routes, request, shape)).await,
            None => self.routes.answer(request, shape).await,
        }
    }
}

fn is_grpc<B>(request: &Request<B>) -> bool {
    request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// Answers a request that no handler will see, in its own protocol.
pub(super) fn refuse(request: Request<Incoming>, refusal: Status) -> Response {
    tracing::debug!(path = request.uri().path(), "refused a request: {}", refusal.message());
    metrics::refused(refusal.code());
    let response = if is_grpc(&request) { refusal.into_http() } else { Failure::from(&refusal).into_response() };
    // Most HTTP/1.1 clients read nothing until they have sent everything, and would see only a broken connection.
    if request.version() < Version::HTTP_2 {
        let mut body = request.into_body();
        let discard = async move { while let Some(Ok(_)) = body.frame().await {} };
        tokio::spawn(tokio::time::timeout(limits::CONTENDED_TIME, discard));
    }
    response
}
