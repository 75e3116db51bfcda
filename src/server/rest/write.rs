//! Inserts, merges, updates and deletes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use serde_json::{Value, json};

use super::parts::Parts;
use super::{Call, Failure, Outcome, history, reply};
use crate::error::Error;
use crate::runtime::compute_if_large;
use crate::server::access::Right;
use crate::server::convert;
use crate::table::{Catalog, Change, MergeInsert, Table};

/// A write makes no version of its own, and `lancedb` knows 0 to mean that.
fn written(mut body: Value) -> Outcome {
    body["version"] = 0.into();
    reply(body).map(history::mark_as_writer)
}

/// Opens the table first, which may adopt it.
async fn catalog(call: &mut Call) -> Outcome<Arc<Catalog>> {
    call.table(Right::Write).await?;
    call.catalog(Right::Write)
}

fn once(error: Error) -> Failure {
    Failure::from(error).not_to_be_repeated()
}

pub(super) async fn insert(call: &mut Call) -> Outcome {
    let catalog = catalog(call).await?;
    let overwrites = call.options.choice("mode", &[("append", false), ("overwrite", true)])?;
    call.options.finish()?;
    let mut parts = Parts::default();
    let (mut first, mut stored) = (parts.first(call).await?, 0);
    let table = catalog.table(&call.name).await?;
    if overwrites {
        // The first part deletes the other keys at its greatest sequence, so their later rows would count as stale.
        if parts.may_have_more() && table.sequence_column().is_some() {
            let refusal = "an overwrite of a table with a sequence column must fit in one write; nothing was stored";
            return Err(Error::TooLarge(refusal.into()).into());
        }
        if parts.may_have_more() {
            first = parts.check_all(call, first, |rows| table.clone().check_upsert(rows)).await?;
        }
        stored = first.num_rows();
        catalog.overwrite(&call.name, first.clone()).await?;
        first = RecordBatch::new_empty(first.schema());
    }
    written(json!({ "num_inserted_rows": append(call, &table, first, parts, stored).await? }))
}

/// Writes `first` and the parts after it, and returns their rows together with those `stored` before.
/// None of them goes to another table that takes the name meanwhile.
pub(super) async fn append(
    call: &mut Call,
    table: &Arc<Table>,
    first: RecordBatch,
    mut parts: Parts,
    mut stored: usize,
) -> Outcome<usize> {
    let write_all = async {
        let mut next = Some(first);
        while let Some(rows) = next {
            let (table, count) = (table.clone().writable().await?, rows.num_rows());
            let has_key = !table.schema().key().is_empty();
            table
                .write(Change::Upsert(rows))
                .await
                .map_err(|error| if has_key { error.into() } else { once(error) })?;
            stored += count;
            next = parts.next(call).await?;
        }
        Ok::<_, Failure>(())
    };
    match write_all.await {
        Err(failure) if stored > 0 => {
            Err(failure.noting(format!("the first {stored} rows were stored")).not_to_be_repeated())
        }
        outcome => outcome.map(|()| stored),
    }
}

pub(super) async fn merge_insert(call: &mut Call) -> Outcome {
    let (table, options) = (call.table(Right::Write).await?, &mut call.options);
    let on: Vec<String> = match options.raw("on") {
        Some(Value::String(column)) => vec![column],
        Some(columns) => serde_json::from_value(columns).map_err(Failure::invalid)?,
        None => return Err(Failure::invalid("'on' is missing")),
    };
    // A condition counts only with its switch. With none, the switch applies to every row.
    let mut clause = |switch: &str| {
        let (is_on, condition) = (options.flag(switch)?, options.take::<String>(&format!("{switch}_filt"))?);
        if condition.is_some() && !is_on {
            return Err(Failure::invalid(format!("'{switch}_filt' needs '{switch}'")));
        }
        Ok(is_on.then_some(condition))
    };
    let (update_matched, delete_others) =
        (clause("when_matched_update_all")?, clause("when_not_matched_by_source_delete")?);
    let insert_missing = options.flag("when_not_matched_insert_all")?;
    // Keys are always matched through their index, which finds what a scan would.
    options.flag("use_index")?;
    let reaches_base = options.take("use_rte")? == Some(false);
    options.finish()?;
    if update_matched.is_none() && delete_others.is_none() && !insert_missing {
        return Err(Failure::invalid("the merge neither updates, inserts nor deletes"));
    }
    let (key, bytes) = (table.schema().key_names(), call.bytes().await?);
    let size = call.caller.make_room(&bytes).await?.bytes.max(bytes.len());
    let rows = compute_if_large(size, move || convert::batch(bytes)).await?;
    let merge = MergeInsert { rows, update_matched, insert_missing, delete_others };
    if key.is_empty() {
        let denied = |failure: Failure| failure.noting("a table's first merge_insert gives it a key");
        let catalog = call.catalog(Right::Admin).map_err(denied)?;
        merge.check(table.schema(), &on)?;
        catalog.declare_key(&call.name, on).await?;
    } else if on.len() != key.len() || !key.iter().all(|column| on.contains(column)) {
        return Err(Failure::unsupported(format!("merge_insert on {on:?} in a table whose key is {key:?}")));
    }
    let outcome = call.catalog(Right::Write)?.merge_insert(&call.name, merge).await?;
    if reaches_base {
        table.checkpoint().await.map_err(Error::after_effect)?;
    }
    written(json!({
        "num_inserted_rows": outcome.inserted,
        "num_updated_rows": outcome.updated,
        "num_deleted_rows": outcome.deleted,
        "num_attempts": 1,
    }))
}

pub(super) async fn update(call: &mut Call) -> Outcome {
    let catalog = catalog(call).await?;
    call.read_options().await?;
    let filter: Option<String> = call.options.take("predicate")?;
    let values: Vec<(String, String)> = call.options.require("updates")?;
    call.options.finish()?;
    written(json!({ "updated_rows": catalog.update(&call.name, filter.as_deref(), &values).await.map_err(once)? }))
}

pub(super) async fn delete(call: &mut Call) -> Outcome {
    let catalog = catalog(call).await?;
    call.read_options().await?;
    let filter: String = call.options.require("predicate")?;
    call.options.finish()?;
    written(json!({ "num_deleted_rows": catalog.delete_where(&call.name, &filter).await? }))
}
