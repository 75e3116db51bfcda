//! The change feed of `docs`, as plain values.

use arrow::array::{Array, AsArray, RecordBatch};
use pennon::error::Result;
use pennon::table::{FeedRequest, StreamOptions, Table};

use super::Row;
use super::model::Changed;

/// A feed that keeps an hour of changes, and all of the previous row.
pub fn options() -> StreamOptions {
    let feed_previous = Some(["id", "price", "text", "vector"].map(String::from).into());
    StreamOptions { feed: Some(std::time::Duration::from_secs(3600)), feed_previous, ..StreamOptions::default() }
}

/// For every column, from a cursor up to the present.
pub async fn request(table: &Table, after: Option<&str>) -> Result<FeedRequest> {
    let (columns, until) = (table.columns(None)?, Some(table.cursors().await?.1));
    Ok(FeedRequest { after: after.map(String::from), until, previous: columns.clone(), columns, ..Default::default() })
}

/// The changes in the order that they came, and the last cursor.
pub async fn read(table: &std::sync::Arc<Table>, request: FeedRequest) -> Result<(Vec<Changed>, String)> {
    let mut reader = table.changes(request).await?;
    let (mut changes, mut cursor) = (Vec::new(), reader.position().cursor);
    while let Some(batch) = reader.next().await? {
        changes.extend(changes_of(&batch.rows));
        cursor = batch.cursor;
    }
    Ok((changes, cursor.expect("the last batch has a cursor")))
}

pub fn changes_of(batch: &RecordBatch) -> Vec<Changed> {
    let (kinds, previous) = (batch["_change"].as_string::<i32>(), batch["_previous"].as_struct());
    let (fields, columns, _) = previous.clone().into_parts();
    let old = Row::all_of(&RecordBatch::try_new(arrow::datatypes::Schema::new(fields).into(), columns).unwrap());
    let change = |(at, (old, new)): (usize, (Row, Row))| {
        assert_eq!(previous.is_null(at), kinds.value(at) == "insert");
        (previous.is_valid(at).then_some(old), (kinds.value(at) != "delete").then_some(new))
    };
    old.into_iter().zip(Row::all_of(batch)).enumerate().map(change).collect()
}

/// Keeps the order of each key's changes, which is all that a feed promises.
pub fn by_key(mut changes: Vec<Changed>) -> Vec<Changed> {
    changes.sort_by_key(|(old, new)| old.as_ref().or(new.as_ref()).map(|row| row.id));
    changes
}
