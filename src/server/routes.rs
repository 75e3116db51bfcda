//! Which handler answers which path.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::response::Response;
use axum::routing::get;
use http::StatusCode;
use pennon_client::proto::{self, pennon_server::PennonServer};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::gate::Shape;
use super::service::Service;
use super::{limits, metrics};

pub(super) struct Routes {
    grpc: Router,
    http: Router,
}

impl Routes {
    /// `replayed` is cancelled once the tables found at start-up are open.
    pub async fn new(replayed: CancellationToken, stopping: CancellationToken) -> anyhow::Result<Self> {
        let service = PennonServer::new(Service { stopping });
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
            std::future::ready(match replayed.is_cancelled() {
                false => (StatusCode::SERVICE_UNAVAILABLE, "replaying\n"),
                true => (StatusCode::OK, "ready\n"),
            })
        };
        let http = Router::new()
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics::serve))
            .merge(super::page::router())
            .merge(super::rest::router())
            .layer(DefaultBodyLimit::disable());
        Ok(Self { grpc: grpc.prepare().into_axum_router(), http: http.with_state(()) })
    }

    /// The paths that need no key, since they tell nothing about tables.
    pub fn is_public(path: &str) -> bool {
        matches!(
            path,
            "/" | "/status.css"
                | "/status.js"
                | "/healthz"
                | "/readyz"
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

    pub async fn grpc(&self, request: Request) -> Response {
        let Ok(response) = self.grpc.clone().oneshot(request).await;
        response
    }

    pub async fn http(&self, request: Request) -> Response {
        let Ok(response) = self.http.clone().oneshot(request).await;
        response
    }
}
