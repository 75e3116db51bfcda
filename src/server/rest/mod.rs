//! The Lance Namespace REST API, and the routes that stock `lancedb` adds to it.
//!
//! A handler takes the options that it knows from its `Call`, and then calls `Options::finish` before it
//! acts. So an option that nothing here honours is refused, and never passed over.

mod call;
mod columns;
mod failure;
mod history;
mod indexes;
mod json_schema;
mod mem_wal;
mod namespaces;
mod options;
mod parts;
mod query;
mod tables;
mod text_query;
mod write;

use axum::extract::{Path, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Json, Router};
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{HeaderValue, Method};
use serde_json::Value;

use self::call::Call;
pub(super) use self::call::table_in;
pub(super) use self::failure::Failure;

type Outcome<T = Response> = Result<T, Failure>;
type Handler = for<'a> fn(&'a mut Call) -> BoxFuture<'a, Outcome>;

/// `lancedb` picks its requests by this. From 0.3 on it describes a text query in full, and from 0.4 on it would
/// upload in parts, which a stream makes needless.
const LANCEDB_SERVER_VERSION: &str = "0.3.0";

pub(super) fn router() -> Router {
    let all_tables = || get(|request: Request| answer("", None, |call| namespaces::all_tables(call).boxed(), request));
    let unknown = || any(|| async { Failure::unsupported("this operation") });
    Router::new()
        .route("/v1/table", all_tables())
        .route("/v1/table/", all_tables())
        .route("/v1/{kind}/{id}/{*action}", any(route))
        .route("/v1/{kind}/{id}", unknown())
        .route("/v1/{kind}", unknown())
}

async fn route(Path((kind, id, action)): Path<(String, String, String)>, request: Request) -> Response {
    let action = action.trim_end_matches('/');
    let index = action.strip_prefix("index/").and_then(|rest| rest.rsplit_once('/'));
    macro_rules! to {
        ($handler:path) => {{
            let handler: Handler = |call| $handler(call).boxed();
            handler
        }};
    }
    let handler = match (request.method(), kind.as_str(), index.map_or(action, |_| "index")) {
        (&Method::GET, "namespace", "list") => to!(namespaces::list),
        (&Method::GET, "namespace", "table/list") => to!(namespaces::tables),
        (&Method::POST, "namespace", "create") => to!(namespaces::create),
        (&Method::POST, "namespace", "describe" | "exists") => to!(namespaces::describe),
        (&Method::POST, "namespace", "drop") => to!(namespaces::drop),
        (&Method::POST, "table", "index") if action.ends_with("/stats") => to!(indexes::stats),
        (&Method::POST, "table", "index") if action.ends_with("/drop") => to!(indexes::drop),
        (&Method::POST, "table", known) => match known {
            "create" => to!(tables::create),
            "declare" => to!(tables::declare),
            "register" => to!(tables::register),
            "describe" | "exists" => to!(tables::describe),
            "deregister" => to!(tables::deregister),
            "drop" => to!(tables::drop),
            "stats" => to!(tables::stats),
            "insert" => to!(write::insert),
            "merge_insert" => to!(write::merge_insert),
            "update" => to!(write::update),
            "delete" => to!(write::delete),
            "query" => to!(query::query),
            "count_rows" => to!(query::count),
            "explain_plan" => to!(query::explain),
            "analyze_plan" => to!(query::analyze),
            "create_index" | "create_scalar_index" => to!(indexes::create),
            "index/list" => to!(indexes::list),
            "add_columns" => to!(columns::add),
            "alter_columns" => to!(columns::alter),
            "drop_columns" => to!(columns::drop),
            "update_field_metadata" => to!(columns::declare_key),
            "version/list" => to!(history::versions),
            "version/describe" => to!(history::version),
            "restore" => to!(history::restore),
            "tags/list" => to!(history::tags),
            "tags/version" => to!(history::tagged_version),
            "tags/create" => to!(history::create_tag),
            "tags/update" => to!(history::update_tag),
            "tags/delete" => to!(history::delete_tag),
            "enable_rte" => to!(mem_wal::enable),
            "get_rte_spec" => to!(mem_wal::spec),
            "get_rte_stats" => to!(mem_wal::stats),
            "flush_rte" => to!(mem_wal::flush),
            "compact_rte" => to!(mem_wal::compact),
            _ => return Failure::unsupported(format!("the operation '{action}' on a table")).into_response(),
        },
        (method, ..) => return Failure::unsupported(format!("{method} of '{action}' on a {kind}")).into_response(),
    };
    answer(&id, index.map(|(name, _)| name), handler, request).await
}

async fn answer(id: &str, index: Option<&str>, handler: Handler, request: Request) -> Response {
    let mut call = match Call::new(id, index, request) {
        Ok(call) => call,
        Err(failure) => return failure.into_response(),
    };
    let outcome = handler(&mut call).await.map_err(|failure| failure.for_client(call.is_lancedb));
    call.discard_body().await;
    let mut response = outcome.into_response();
    response.headers_mut().insert("phalanx-version", HeaderValue::from_static(LANCEDB_SERVER_VERSION));
    response
}

fn reply(body: Value) -> Outcome {
    Ok(Json(body).into_response())
}
