//! Namespaces, and the listings of their tables.

use lance_namespace::ErrorCode;
use serde_json::json;

use super::tables::MODES;
use super::{Call, Failure, Outcome, reply};
use crate::error::Error;
use crate::table::{SEPARATOR, check_namespace};

fn failure(error: Error) -> Failure {
    Failure::about(ErrorCode::NamespaceNotFound, ErrorCode::NamespaceAlreadyExists)(error)
}

pub(super) async fn create(call: &mut Call) -> Outcome {
    let catalog = call.caller.governing(&call.name)?.clone();
    call.read_options().await?;
    let (mode, properties) = (call.options.choice("mode", &MODES)?, call.options.take("properties")?);
    call.options.finish()?;
    let properties = catalog.create_namespace(&call.name, properties.unwrap_or_default(), mode).await;
    reply(json!({ "properties": properties.map_err(failure)? }))
}

pub(super) async fn describe(call: &mut Call) -> Outcome {
    let catalog = call.caller.looking_into(&call.name)?.clone();
    call.read_options().await?;
    call.options.finish()?;
    reply(json!({ "properties": catalog.namespace(&call.name).await.map_err(failure)? }))
}

pub(super) async fn drop(call: &mut Call) -> Outcome {
    let catalog = call.caller.governing(&call.name)?.clone();
    call.read_options().await?;
    let skips = call.options.choice("mode", &[("fail", false), ("skip", true)])?;
    let cascade = call.options.choice("behavior", &[("restrict", false), ("cascade", true)])?;
    call.options.finish()?;
    check_namespace(&call.name)?;
    match catalog.drop_namespace(&call.name, cascade).await {
        Err(Error::NotFound(_)) if skips => {}
        Err(error @ Error::Invalid(_)) if !cascade && !call.name.is_empty() => {
            return Err(Failure::conflict(ErrorCode::NamespaceNotEmpty, error));
        }
        dropped => dropped.map_err(failure)?,
    }
    reply(json!({}))
}

pub(super) async fn list(call: &mut Call) -> Outcome {
    let names = call.caller.namespaces_in(&call.name).await.map_err(failure)?;
    page(call, "namespaces", names.iter().map(|name| last_level(name)).collect())
}

pub(super) async fn tables(call: &mut Call) -> Outcome {
    let include_declared = call.options.take("include_declared")?.unwrap_or(true);
    let names = call.caller.tables_in(&call.name, include_declared).await.map_err(failure)?;
    page(call, "tables", names.iter().map(|name| last_level(name)).collect())
}

/// Those of every namespace. `lancedb` asks here for those of the root.
pub(super) async fn all_tables(call: &mut Call) -> Outcome {
    if call.is_lancedb {
        return tables(call).await;
    }
    let include_declared = call.options.take("include_declared")?.unwrap_or(true);
    let (mut namespaces, mut ids) = (vec![String::new()], Vec::new());
    while let Some(namespace) = namespaces.pop() {
        namespaces.extend(call.caller.namespaces_in(&namespace).await?);
        let names = call.caller.tables_in(&namespace, include_declared).await?;
        ids.extend(names.iter().map(|name| name.replace(SEPARATOR, &call.delimiter)));
    }
    page(call, "tables", ids)
}

fn last_level(name: &str) -> String {
    name.rsplit(SEPARATOR).next().unwrap_or(name).to_owned()
}

fn page(call: &mut Call, field: &str, names: Vec<String>) -> Outcome {
    let (names, next) = call.options.page_by_name(names, String::as_str)?;
    call.options.finish()?;
    reply(json!({ field: names, "page_token": next }))
}
