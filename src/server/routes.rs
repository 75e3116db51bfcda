//! Which handler answers which path.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::response::Response;
use axum::routing::get;
use http::header::X_CONTENT_TYPE_OPTIONS;
use http::{HeaderValue, StatusCode};
use pennon_client::proto::{self, pennon_server::PennonServer};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;
use uuid::Uuid;

use super::gate::Shape;
use super::service::Service;
use super::{limits, metrics};
use crate::error::Result;

pub(super) struct Routes {
    /// No other process has it.
    pub id: String,
    grpc: Router,
    http: Router,
}

impl Routes {
    /// `check_ready` says why the node should not be sent requests yet, or any more.
    pub async fn new(
        id: Uuid,
        check_ready: impl Fn() -> Result<()> + Clone + Send + Sync + 'static,
        stopping: CancellationToken,
    ) -> anyhow::Result<Self> {
        let service = PennonServer::new(Service { id, stopping });
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<PennonServer<Service>>().await;
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        // The gate limits the size of messages and bodies.
        let grpc = tonic::service::Routes::new(service.max_decoding_message_size(usize::MAX))
            .add_service(health_service)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        let readiness = move || {
            std::future::ready(match check_ready() {
                Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
                Ok(()) => (StatusCode::OK, "ready\n".into()),
            })
        };
        let http = Router::new()
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics::serve))
            .merge(super::page::router())
            .merge(super::rest::router())
            .layer(DefaultBodyLimit::disable());
        Ok(Self { id: id.to_string(), grpc: grpc.prepare().into_axum_router(), http: http.with_state(()) })
    }

    /// The paths that need no key, since they tell nothing about tables.
    pub fn is_public(path: &str) -> bool {
        matches!(
            path,
            "/" | "/status.css"
                | "/status.js"
                | "/healthz"
                | "/readyz"
                | "/pennon.v1.Pennon/Identify"
                | "/grpc.health.v1.Health/Check"
                | "/grpc.health.v1.Health/Watch"
        )
    }

    /// How the handler of an HTTP path reads its body, and the limit on what it holds of it.
    pub fn body_at(path: &str) -> (Shape, usize) {
        match path.strip_prefix("/v1/table/").and_then(|rest| rest.trim_end_matches('/').split_once('/')) {
            Some((_, "create" | "insert")) => (Shape::HttpStream, limits::REQUEST.bytes),
            Some((_, "merge_insert")) => (Shape::Http, limits::REQUEST.bytes),
            _ => (Shape::Http, limits::JSON_BYTES),
        }
    }

    pub async fn answer(&self, request: Request, shape: Shape) -> Response {
        let started = Instant::now();
        if let Shape::Grpc(rpc) = shape {
            let response = self.grpc(request).await;
            metrics::answered(&rpc.name, started);
            return response;
        }
        let uri = request.uri().clone();
        let mut response = self.http(request).await;
        // Every route ends in a fixed word, and only a success shows that the path is a route.
        if response.status().is_success() {
            let word = uri.path().trim_end_matches('/').rsplit('/').next().unwrap_or_default();
            // Escapes give a word any number of spellings, and can hide the slash before it.
            metrics::answered(&format!("/{}", if word.contains('%') { "other" } else { word }), started);
        }
        response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }

    pub async fn grpc(&self, request: Request) -> Response {
        let Ok(response) = self.grpc.clone().oneshot(request).await;
        response
    }

    pub async fn http(&self, request: Request) -> Response {
        let Ok(response) = self.http.clone().oneshot(request).await;
        response
    }
}
