//! Starts a change feed from the table's rows, with no gap and no repeat.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::cursor::Cursor;
use super::shape::Shape;
use crate::error::{Error, Result};
use crate::query;
use crate::schema::Keys;
use crate::segment::{Found, View};
use crate::shard::Columns;
use crate::shard::feed::order_after;
use crate::table::Table;

impl Table {
    /// The rows that have not changed since `after`, and that cursor. By default it is the present.
    pub(super) async fn snapshot(
        &self,
        feed: u64,
        after: Option<Cursor>,
        only: Option<usize>,
        shape: Arc<Shape>,
    ) -> Result<(Cursor, BoxStream<'static, Result<RecordBatch>>)> {
        let (mut view, positions) = self.shards.view_of(only).await?;
        let present = Cursor { feed, orders: positions.into_iter().map(order_after).collect() };
        let after = after.unwrap_or_else(|| present.clone());
        for (number, shard) in self.shards.shards().iter().enumerate() {
            let since = after.orders[number]..present.orders[number];
            if only.is_none_or(|only| only == number) && !since.is_empty() {
                let mut changes = shard.changes(feed, since);
                while let Some(stretch) = changes.try_next().await? {
                    if let Some((rows, _)) = stretch.rows {
                        hide(&mut view, &rows).await?;
                    }
                }
            }
        }
        let shard = only.map(|only| self.shards.shards()[only].clone());
        let rows = query::scan(Arc::new(view), None, shape.columns.clone(), None, Arc::default()).await?;
        let inserts = move |rows: RecordBatch| {
            let Some(shard) = shard.as_ref().filter(|_| rows.num_columns() > 0) else {
                return shape.inserts(rows.columns().to_vec(), rows.num_rows());
            };
            let own = shard.own_rows(Columns { ids: shape.columns[..].into(), arrays: rows.into_parts().1 })?;
            let count = own.rows();
            shape.inserts(own.arrays, count)
        };
        Ok((after, rows.batches.map(move |rows| inserts(rows?)).boxed()))
    }
}

/// Leaves the keys of some changes to the feed.
async fn hide(view: &mut View, changes: &RecordBatch) -> Result<()> {
    let key = Vec::from_iter(view.schema.key().iter().map(|&id| changes.column(view.schema.position(id)).clone()));
    if key.is_empty() {
        return Err(Error::invalid("a table with no key has a snapshot only as of the present, so give no cursor"));
    }
    let keys = Keys::encode(&key)?;
    for masked in &mut view.segments {
        for found in masked.segment.find(&keys).await? {
            if let Found::Row(row) = found {
                masked.live.remove(row);
            }
        }
    }
    Ok(())
}
