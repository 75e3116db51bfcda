//! The life cycle of tables, and their descriptions.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use lance_namespace::ErrorCode;
use serde_json::{Value, json};

use super::call::reader;
use super::parts::Parts;
use super::{Call, Failure, Outcome, history, indexes, json_schema, reply, write};
use crate::error::Error;
use crate::format::dataset::{Dataset, physical_rows};
use crate::query;
use crate::runtime::compute_if_large;
use crate::server::access::Right;
use crate::server::convert;
use crate::table::{Definition, Files, Mode, Placement, Site, Table, location_of};

pub(super) const MODES: [(&str, Mode); 3] =
    [("create", Mode::Create), ("exist_ok", Mode::ExistOk), ("overwrite", Mode::Overwrite)];
/// `lancedb` calls a fragment with fewer rows small.
const SMALL_FRAGMENT_ROWS: u64 = 100_000;

/// Giving a name fails for want of its namespace, or because it is taken.
fn naming_failure(error: Error) -> Failure {
    Failure::about(ErrorCode::NamespaceNotFound, ErrorCode::TableAlreadyExists)(error)
}

/// Gravitino's clients send the location and the properties of a new table as headers.
fn placement(call: &mut Call) -> Outcome<Placement> {
    for (header, option) in [("x-lance-table-location", "location"), ("x-lance-table-properties", "properties")] {
        let value = call.headers.get(header).map(|value| String::from_utf8_lossy(value.as_bytes()));
        call.options.add(json!({ option: value }))?;
    }
    let options = &mut call.options;
    let (storage_options, properties) = (options.take("storage_options")?, options.take("properties")?);
    let placement =
        Placement::new(options.take("location")?, storage_options.unwrap_or_default(), properties.unwrap_or_default());
    call.caller.placing(&call.name, &placement)?;
    Ok(placement)
}

/// Pennon holds no credentials that it could give away, and the specification then leaves the client to its own.
fn site_json(site: &Site) -> Value {
    let storage_options = Some(site.storage_options()).filter(|options| !options.is_empty());
    json!({ "location": site.location, "properties": site.properties, "storage_options": storage_options })
}

pub(super) async fn create(call: &mut Call) -> Outcome {
    let catalog = call.catalog(Right::Admin)?;
    let (mode, placement) = (call.options.choice("mode", &MODES)?, placement(call)?);
    call.options.finish()?;
    let mut parts = Parts::default();
    let mut first = parts.first(call).await?;
    let (definition, budget) = (Definition::of(first.schema()), call.caller.budget().clone());
    let schema = definition.try_out(None, &budget)?;
    if mode == Mode::Overwrite {
        let check = |rows: RecordBatch| {
            let (definition, budget) = (definition.clone(), budget.clone());
            compute_if_large(rows.get_array_memory_size(), move || definition.try_out(Some(rows), &budget).map(|_| ()))
        };
        first = parts.check_all(call, first, check).await?;
    }
    let created = catalog.create_at(&call.name, definition, placement, mode).await;
    let (table, is_new) = created.map_err(naming_failure)?;
    if is_new {
        if let Err(failure) = write::append(call, &table, first, parts, 0).await {
            catalog.undo_create(&table).await?;
            return Err(failure.noting("the new table was dropped again"));
        }
        // The first rows are then in a version, as they are in a local table.
        table.checkpoint().await?;
    } else if call.is_lancedb && !has_columns(table.schema().arrow(), schema.arrow()) {
        return Err(Failure::invalid(format!(
            "the rows' schema does not match that of the existing table '{}'",
            call.name
        )));
    }
    let mut body = site_json(&catalog.describe(&call.name).await?.site);
    body["version"] = table.shards().base().dataset().version().into();
    reply(body)
}

fn has_columns(stored: &Schema, asked: &Schema) -> bool {
    let columns = |schema: &Schema| {
        Vec::from_iter(
            convert::shown(schema).fields().iter().map(|field| (field.name().clone(), field.data_type().clone())),
        )
    };
    columns(stored) == columns(asked)
}

pub(super) async fn declare(call: &mut Call) -> Outcome {
    let catalog = call.catalog(Right::Admin)?;
    call.read_options().await?;
    let placement = placement(call)?;
    call.options.flag("vend_credentials")?;
    call.options.finish()?;
    reply(site_json(&catalog.declare(&call.name, placement).await.map_err(naming_failure)?))
}

pub(super) async fn register(call: &mut Call) -> Outcome {
    let catalog = call.catalog(Right::Admin)?;
    call.read_options().await?;
    let (mode, placement) = (call.options.choice("mode", &MODES)?, placement(call)?);
    call.options.finish()?;
    reply(site_json(&catalog.register(&call.name, placement, mode, None).await.map_err(naming_failure)?))
}

pub(super) async fn deregister(call: &mut Call) -> Outcome {
    remove(call, Files::Keep).await
}

pub(super) async fn drop(call: &mut Call) -> Outcome {
    let files = if call.options.flag("purge")? { Files::Purge } else { Files::KeepIfExternal };
    remove(call, files).await
}

async fn remove(call: &mut Call, files: Files) -> Outcome {
    let catalog = call.catalog(Right::Admin)?;
    call.read_options().await?;
    call.options.finish()?;
    let mut body = site_json(&catalog.remove(&call.name, files).await?.0);
    body["id"] = call.levels().into();
    reply(body)
}

pub(super) async fn describe(call: &mut Call) -> Outcome {
    if call.is_lancedb {
        return describe_for_lancedb(call).await;
    }
    let catalog = call.catalog(Right::Read)?;
    call.read_options().await?;
    let found = catalog.describe(&call.name).await?;
    let (mut body, mut dataset) = (site_json(&found.site), found.dataset().cloned());
    if call.options.has("version") || call.options.has("tag") {
        let table = call.table(Right::Read).await?;
        dataset = Some(reader(table, &mut call.options).await?.base().dataset().as_ref().clone());
    }
    if call.options.flag("with_table_uri")? {
        let location = &found.site.location;
        body["table_uri"] = url::Url::from_file_path(location).map_or_else(|()| location.clone(), Into::into).into();
    }
    let is_detailed = call.options.take("load_detailed_metadata")?.unwrap_or(true);
    if call.options.flag("check_declared")? || is_detailed {
        body["is_only_declared"] = dataset.is_none().into();
    }
    call.options.flag("vend_credentials")?;
    call.options.finish()?;
    if let (Some(dataset), Some((table, namespace))) = (dataset.filter(|_| is_detailed), call.levels().split_last()) {
        let deleted: u64 = fragment_rows(&dataset).map(|(live, written)| written - live).sum();
        body["table"] = (*table).into();
        body["namespace"] = namespace.into();
        body["version"] = dataset.version().into();
        body["schema"] = json_schema::describe(&Schema::from(&dataset.manifest().schema), false)?;
        body["stats"] = json!({ "num_deleted_rows": deleted, "num_fragments": dataset.fragments().len() });
    }
    reply(body)
}

/// It asks often, and goes on to use the table, so the open table answers.
async fn describe_for_lancedb(call: &mut Call) -> Outcome {
    let table: Arc<Table> = call.open(Right::Read).await?;
    history::include_own_writes(call, &table).await?;
    let reader = reader(table, &mut call.options).await?;
    call.options.finish()?;
    let base = reader.base();
    reply(json!({
        "version": base.dataset().version(),
        "schema": json_schema::describe(reader.schema().arrow(), true)?,
        "location": location_of(base.dataset().store(), base.dataset().root()),
    }))
}

/// The rows are those of the whole table, and the rest is about its base table.
pub(super) async fn stats(call: &mut Call) -> Outcome {
    let reader = call.reader().await?;
    call.options.finish()?;
    let (base, rows) = (reader.base(), query::count(reader.view().await?, None, Arc::default()).await?);
    let mut lengths = Vec::from_iter(fragment_rows(base.dataset()).map(|(live, _)| live));
    lengths.sort_unstable();
    let percentile = |percent: usize| lengths.get(lengths.len() * percent / 100).or(lengths.last()).unwrap_or(&0);
    reply(json!({
        "total_bytes": base.dataset().data_bytes(),
        "num_rows": rows,
        "num_indices": indexes::all(&reader).len(),
        "fragment_stats": {
            "num_fragments": lengths.len(),
            "num_small_fragments": lengths.partition_point(|&rows| rows < SMALL_FRAGMENT_ROWS),
            "lengths": {
                "min": percentile(0), "max": percentile(100),
                "mean": lengths.iter().sum::<u64>() / lengths.len().max(1) as u64,
                "p25": percentile(25), "p50": percentile(50), "p75": percentile(75), "p99": percentile(99),
            },
        },
    }))
}

/// For each fragment, its live rows and all that were written.
fn fragment_rows(dataset: &Dataset) -> impl Iterator<Item = (u64, u64)> {
    dataset.fragments().iter().map(|fragment| {
        let written = u64::from(physical_rows(fragment));
        (fragment.num_rows().map_or(written, |live| live as u64), written)
    })
}
