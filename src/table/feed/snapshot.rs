//! Starts a change feed from the table's rows, with no gap and no repeat.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::future::try_join;
use futures::stream::{BoxStream, select_all};
use futures::{StreamExt, stream};

use super::cursor::{Cursor, Share};
use super::shape::Shape;
use super::walk::Walk;
use crate::error::{Error, Result};
use crate::query;
use crate::schema::{FieldId, Keys};
use crate::segment::{Found, View};
use crate::shard::feed::order_after;
use crate::table::Table;

type Batches = BoxStream<'static, Result<RecordBatch>>;

impl Table {
    /// As `snapshot_here`, for the whole table, and in the shape of inserts.
    pub(super) async fn snapshot(
        self: &Arc<Self>,
        at: Cursor,
        is_given: bool,
        shape: Arc<Shape>,
    ) -> Result<(Cursor, Batches)> {
        let shards = Share::shards(at.share, self.shards.base().dataset().sharding());
        // No one moment is the present at several nodes, so they all go back to the cursor.
        let here = self.snapshot_here(at.clone(), is_given || !self.shards.is_whole(), shape.columns.clone());
        let ((at, own), theirs) = try_join(here, self.snapshots_of_others(&at, &shards, &shape.columns)).await?;
        let inserts = move |rows: RecordBatch| shape.inserts(rows.columns().to_vec(), rows.num_rows());
        Ok((at, select_all(theirs.into_iter().chain([own])).map(move |rows| inserts(rows?)).boxed()))
    }

    /// This node's rows that have not changed since a cursor, and that cursor. It is `at` if that `is_fixed`, and else
    /// the present. Rows outside its share may be among them.
    pub(in crate::table) async fn snapshot_here(
        self: &Arc<Self>,
        at: Cursor,
        is_fixed: bool,
        columns: Vec<FieldId>,
    ) -> Result<(Cursor, Batches)> {
        let (set, sharding) = (&self.shards, self.shards.base().dataset().sharding());
        let mut shards = Share::shards(at.share, sharding);
        shards.retain(|&shard| set.shard(shard).is_some());
        let (mut view, positions) = match shards[..] {
            [] => return Ok((at, stream::empty().boxed())),
            [only] => set.view_of(Some(only)).await?,
            _ => set.view_of(None).await?,
        };
        // The walk leaves out the shards of other nodes, which end at 0 here.
        let mut present = Cursor { since: sharding.since, orders: vec![0; set.count()], ..at };
        set.buckets()
            .iter()
            .zip(positions)
            .for_each(|(&shard, position)| present.orders[shard] = order_after(position));
        let at = if is_fixed { at } else { present.clone() };
        let mut walk = Walk::new(self.clone(), at.clone(), Some(present)).await?;
        while walk.next_turn().await? {
            while let Some((stretch, _)) = walk.next_in_turn().await? {
                if let Some((rows, _)) = stretch.rows {
                    hide(&mut view, &rows).await?;
                }
            }
        }
        Ok((at, query::scan(Arc::new(view), None, columns, None, Arc::default()).await?.batches))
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
