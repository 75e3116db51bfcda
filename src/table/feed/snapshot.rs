//! Starts a change feed from the table's rows, with no gap and no repeat.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::StreamExt;
use futures::stream::BoxStream;

use super::cursor::{Cursor, Share};
use super::shape::Shape;
use super::walk::{Leg, Walk};
use crate::error::{Error, Result};
use crate::query;
use crate::schema::Keys;
use crate::segment::{Found, View};
use crate::shard::feed::order_after;
use crate::table::Table;

impl Table {
    /// The rows that have not changed since `at`, which is in `leg`. Unless it `is_given`, it moves to the present.
    pub(super) async fn snapshot(
        &self,
        leg: &Leg,
        at: &mut Cursor,
        is_given: bool,
        shape: Arc<Shape>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let sharding = self.shards.base().dataset().sharding();
        let only = <[usize; 1]>::try_from(Share::shards(at.share, sharding)).ok().map(|[shard]| shard);
        let (mut view, positions) = self.shards.view_of(only).await?;
        let present = Cursor { since: sharding.since, orders: positions.into_iter().map(order_after).collect(), ..*at };
        if !is_given {
            *at = present.clone();
        }
        let mut walk = Walk::new(self.shards.clone(), leg.clone(), at.clone(), Some(present));
        while walk.next_turn().await? {
            while let Some((stretch, _)) = walk.next_in_turn().await? {
                if let Some((rows, _)) = stretch.rows {
                    hide(&mut view, &rows).await?;
                }
            }
        }
        let rows = query::scan(Arc::new(view), None, shape.columns.clone(), None, Arc::default()).await?;
        let inserts = move |rows: RecordBatch| shape.inserts(rows.columns().to_vec(), rows.num_rows());
        Ok(rows.batches.map(move |rows| inserts(rows?)).boxed())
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
