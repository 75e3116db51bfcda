//! Versions and tags.

use std::sync::Arc;

use axum::response::Response;
use http::HeaderValue;
use lance_namespace::ErrorCode;
use serde_json::{Map, Value, json};

use super::{Call, Failure, Outcome, reply};
use crate::error::Error;
use crate::server::access::Right;
use crate::table::{At, Table, VersionInfo};

/// `lancedb` sends back the highest version that a table's handle has heard of. No table gets near this one.
const HAS_WRITTEN: u64 = 1 << 62;

pub(super) fn mark_as_writer(mut response: Response) -> Response {
    response.headers_mut().insert("x-lancedb-version", HeaderValue::from(HAS_WRITTEN));
    response
}

/// A program that writes, notes `table.version` and later returns to it expects its rows there. So a handle that has
/// written is told only of versions that hold its writes. Readers, who may open a table for each query, cost no merge.
pub(super) async fn include_own_writes(call: &mut Call, table: &Arc<Table>) -> Outcome<()> {
    let heard = call.headers.get("x-lancedb-min-read-version").and_then(|value| value.to_str().ok()?.parse().ok());
    if heard == Some(HAS_WRITTEN) && call.caller.may(&call.name, Right::Write) {
        table.checkpoint().await?;
    }
    Ok(())
}

fn version_failure(error: Error) -> Failure {
    Failure::about(ErrorCode::TableVersionNotFound, ErrorCode::TableTagAlreadyExists)(error)
}

fn tag_failure(error: Error) -> Failure {
    Failure::about(ErrorCode::TableTagNotFound, ErrorCode::TableTagAlreadyExists)(error)
}

fn version_json(info: &VersionInfo) -> Value {
    json!({
        "version": info.version,
        "manifest_path": info.manifest.location.as_ref(),
        "manifest_size": info.manifest.size,
        "e_tag": info.manifest.e_tag,
        "timestamp_millis": info.time.timestamp_millis(),
    })
}

pub(super) async fn versions(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    include_own_writes(call, &table).await?;
    let (mut versions, descending) = (table.versions().await?, call.options.flag("descending")?);
    if descending {
        versions.reverse();
    }
    let is_past = |info: &VersionInfo, token: &str| {
        token.parse::<u64>().is_ok_and(|last| if descending { info.version < last } else { info.version > last })
    };
    let (versions, next) = call.options.page(versions, |info| info.version.to_string(), is_past)?;
    call.options.finish()?;
    reply(json!({ "versions": Vec::from_iter(versions.iter().map(version_json)), "page_token": next }))
}

pub(super) async fn version(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    let wanted = call.options.take("version")?.unwrap_or(table.shards().base().dataset().version());
    call.options.finish()?;
    let info = table.versions().await?.into_iter().find(|info| info.version == wanted);
    let info = info.ok_or_else(|| version_failure(Error::NotFound(format!("there is no version {wanted}"))))?;
    reply(json!({ "version": version_json(&info) }))
}

pub(super) async fn restore(call: &mut Call) -> Outcome {
    call.open(Right::Admin).await?;
    let at = At::Version(call.options.require("version")?);
    call.options.finish()?;
    call.catalog(Right::Admin)?.restore(&call.name, at).await.map_err(version_failure)?;
    reply(json!({}))
}

pub(super) async fn tags(call: &mut Call) -> Outcome {
    let tags = call.open(Right::Read).await?.tags().await?;
    let (tags, next) = call.options.page_by_name(tags, |tag| &tag.name)?;
    call.options.finish()?;
    let tags =
        tags.into_iter().map(|tag| (tag.name, json!({ "version": tag.version, "manifestSize": tag.manifest_bytes })));
    let tags = Map::from_iter(tags);
    reply(if call.is_lancedb { tags.into() } else { json!({ "tags": tags, "page_token": next }) })
}

async fn tagged(table: &Table, name: &str) -> Outcome<u64> {
    let tag = table.tags().await?.into_iter().find(|tag| tag.name == name);
    Ok(tag.ok_or_else(|| tag_failure(Error::NotFound(format!("there is no tag '{name}'"))))?.version)
}

pub(super) async fn tagged_version(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    let name: String = call.options.require("tag")?;
    call.options.finish()?;
    reply(json!({ "version": tagged(&table, &name).await? }))
}

pub(super) async fn create_tag(call: &mut Call) -> Outcome {
    set_tag(call, false).await
}

pub(super) async fn update_tag(call: &mut Call) -> Outcome {
    set_tag(call, true).await
}

async fn set_tag(call: &mut Call, replace: bool) -> Outcome {
    let table = call.open(Right::Admin).await?;
    let (name, version): (String, _) = (call.options.require("tag")?, call.options.require("version")?);
    call.options.finish()?;
    if replace {
        tagged(&table, &name).await?;
    }
    table.tag(&name, Some(version), replace).await.map_err(version_failure)?;
    reply(json!({}))
}

pub(super) async fn delete_tag(call: &mut Call) -> Outcome {
    let table = call.open(Right::Admin).await?;
    let name: String = call.options.require("tag")?;
    call.options.finish()?;
    table.delete_tag(&name).await.map_err(tag_failure)?;
    reply(json!({}))
}
