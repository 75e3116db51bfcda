//! The status page: three fixed files, and the two calls that its script makes with the user's key.

mod search;

use axum::body::{Body, to_bytes};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use pennon_client::proto::StatusRequest;
use serde_json::Value;

use super::access::Caller;
use super::rest::Failure;
use super::status;
use crate::error::{Error, Result};

/// Nothing from elsewhere, no frame around it, and no string is ever parsed as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub(super) fn router() -> Router {
    Router::new()
        .route("/", file("text/html; charset=utf-8", include_str!("status.html")))
        .route("/status.css", file("text/css; charset=utf-8", include_str!("status.css")))
        .route("/status.js", file("text/javascript; charset=utf-8", include_str!("status.js")))
        .route("/status", get(node))
        .route("/status/search", post(search))
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter {
    get(([(CONTENT_TYPE, kind), (CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-cache")], text))
}

async fn node(Extension(caller): Extension<Caller>) -> impl IntoResponse {
    reply(status::of_node(&caller, StatusRequest::default()).await.map(|node| status::json(&node)))
}

async fn search(Extension(caller): Extension<Caller>, body: Body) -> Result<impl IntoResponse, Failure> {
    let body = to_bytes(body, usize::MAX).await.map_err(Failure::of_body)?;
    let query: search::Query = serde_json::from_slice(&body).map_err(Error::invalid)?;
    Ok(reply(query.run(&caller).await))
}

fn reply(value: Result<Value>) -> impl IntoResponse {
    ([(CACHE_CONTROL, "no-store")], value.map(Json).map_err(Failure::from))
}
