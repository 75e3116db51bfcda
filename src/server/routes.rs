//! Which handler answers which path.

use std::collections::HashSet;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::response::Response;
use axum::routing::get;
use http::StatusCode;
use pennon_client::proto::{self, pennon_server::PennonServer};
use prost::Message;
use prost_types::FileDescriptorSet;
use tokio_util::sync::CancellationToken;
use tonic_reflection::pb::{v1, v1alpha};
use tower::ServiceExt;

use super::service::Service;

pub(super) struct Routes {
    grpc: Router,
    http: Router,
    /// The paths of the calls in which the client sends a stream.
    streams: HashSet<String>,
}

impl Routes {
    /// `replayed` is cancelled once the tables found at start-up are open.
    pub async fn new(replayed: CancellationToken, stopping: CancellationToken) -> anyhow::Result<Self> {
        let service = PennonServer::new(Service { stopping: stopping.clone() });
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
            std::future::ready(match (replayed.is_cancelled(), stopping.is_cancelled()) {
                (_, true) => (StatusCode::SERVICE_UNAVAILABLE, "stopping\n"),
                (false, _) => (StatusCode::SERVICE_UNAVAILABLE, "replaying\n"),
                (true, _) => (StatusCode::OK, "ready\n"),
            })
        };
        let http = Router::new()
            .route("/healthz", get("alive\n"))
            .route("/readyz", get(readiness))
            .merge(super::page::router())
            .layer(DefaultBodyLimit::disable());
        Ok(Self { grpc: grpc.prepare().into_axum_router(), http: http.with_state(()), streams: client_streams()? })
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

    /// Whether the handler reads its request a part at a time, so that it may be of any length.
    pub fn takes_stream(&self, path: &str) -> bool {
        let operation = path.strip_prefix("/v1/table/").and_then(|rest| rest.trim_end_matches('/').split_once('/'));
        self.streams.contains(path) || matches!(operation, Some((_, "create" | "insert")))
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

fn client_streams() -> anyhow::Result<HashSet<String>> {
    let mut paths = HashSet::new();
    for descriptors in [proto::DESCRIPTORS, v1::FILE_DESCRIPTOR_SET, v1alpha::FILE_DESCRIPTOR_SET] {
        for file in FileDescriptorSet::decode(descriptors)?.file {
            for service in &file.service {
                let streams = service.method.iter().filter(|method| method.client_streaming());
                paths.extend(streams.map(|method| format!("/{}.{}/{}", file.package(), service.name(), method.name())));
            }
        }
    }
    Ok(paths)
}
