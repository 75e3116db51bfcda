//! Changes to a table's columns.

use http::header::CONTENT_TYPE;
use lance_core::datatypes::{LANCE_UNENFORCED_PRIMARY_KEY, LANCE_UNENFORCED_PRIMARY_KEY_POSITION};
use lance_namespace::ErrorCode;
use serde_json::json;

use super::{Call, Failure, Outcome, reply};
use crate::schema::Alteration;
use crate::server::access::Right;
use crate::server::convert;
use crate::table::Table;

fn version(table: &Table) -> Outcome {
    reply(json!({ "version": table.shards().base().dataset().version() }))
}

/// `codes` are those for what the alterations find missing, and find there already.
pub(super) async fn apply(call: &mut Call, alterations: Vec<Alteration>, codes: (ErrorCode, ErrorCode)) -> Outcome {
    call.options.finish()?;
    let altering = call.catalog(Right::Admin)?.alter(&call.name, alterations);
    altering.finish().await.map_err(Failure::about(codes.0, codes.1))?;
    version(&*call.table(Right::Admin).await.map_err(|failure| failure.noting("the change was made"))?)
}

const CODES: (ErrorCode, ErrorCode) = (ErrorCode::TableColumnNotFound, ErrorCode::InvalidInput);

pub(super) async fn add(call: &mut Call) -> Outcome {
    call.table(Right::Admin).await?;
    // `lancedb` sends columns that start out null as an Arrow schema.
    if call.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/vnd.apache.arrow")) {
        let schema = convert::batch(call.bytes().await?)?.schema();
        return apply(
            call,
            schema.fields().iter().map(|field| Alteration::Add(field.as_ref().clone())).collect(),
            CODES,
        )
        .await;
    }
    call.read_options().await?;
    let mut alterations = Vec::new();
    for mut column in call.options.each("new_columns")? {
        let (name, sql) = (column.require("name")?, column.take("expression")?);
        column.finish()?;
        alterations
            .push(Alteration::Compute { name, sql: sql.ok_or_else(|| Failure::invalid("'expression' is missing"))? });
    }
    apply(call, alterations, CODES).await
}

pub(super) async fn alter(call: &mut Call) -> Outcome {
    let table = call.open(Right::Admin).await?;
    let mut alterations = Vec::new();
    for mut change in call.options.each("alterations")? {
        let column: String = change.require("path")?;
        match change.take("nullable")? {
            Some(true) => alterations.push(Alteration::AllowNulls(column.clone())),
            Some(false) if table.schema().field(table.schema().column(&column)?).is_nullable() => {
                return Err(Failure::unsupported("making a column non-nullable"));
            }
            _ => {}
        }
        alterations.extend(change.take("rename")?.map(|to| Alteration::Rename { from: column, to }));
        change.finish()?;
    }
    apply(call, alterations, CODES).await
}

pub(super) async fn drop(call: &mut Call) -> Outcome {
    call.open(Right::Admin).await?;
    let columns: Vec<String> = call.options.require("columns")?;
    apply(call, columns.into_iter().map(Alteration::Drop).collect(), CODES).await
}

/// `set_unenforced_primary_key` comes as a change of the key column's metadata.
pub(super) async fn declare_key(call: &mut Call) -> Outcome {
    call.open(Right::Admin).await?;
    let mut key = Vec::new();
    for mut update in call.options.each("updates")? {
        let mut metadata = update.nested("metadata")?.unwrap_or_default();
        let position: Option<u32> = metadata.take(LANCE_UNENFORCED_PRIMARY_KEY_POSITION)?;
        let is_marked = metadata.flag(LANCE_UNENFORCED_PRIMARY_KEY)?;
        if metadata.finish().is_err() || position.is_none() && !is_marked {
            return Err(Failure::unsupported("changing a column's metadata, other than to declare a key"));
        }
        key.push((position.unwrap_or(u32::MAX), update.require::<String>("path")?));
        update.only("replace", false)?;
        update.finish()?;
    }
    call.options.finish()?;
    key.sort_by_key(|(position, _)| *position);
    let key = key.into_iter().map(|(_, column)| column).collect();
    version(&*call.catalog(Right::Admin)?.declare_key(&call.name, key).await?)
}
