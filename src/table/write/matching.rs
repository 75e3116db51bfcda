//! Deletes or updates the rows that pass a filter, however many they are.
//!
//! Their keys are read from one snapshot and sent in parts, between which other writes go on. The shard
//! applies the filter again to what each key has by then. Only the last part marks the batch as applied.

use std::sync::Arc;

use arrow::compute::concat_batches;
use futures::TryStreamExt;
use futures::future::try_join_all;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{Pending, Submission};
use crate::error::{Error, Result};
use crate::format::wal::column_bytes;
use crate::query::filter::Filter;
use crate::query::{self, Trace};
use crate::segment::View;
use crate::shard::Columns;

/// Enough to fill a put well, and few enough that other writes hardly wait.
const PART_KEYS: usize = 16_384;

impl Submission<'_> {
    pub(super) async fn queue_matching(
        &mut self,
        filter: Option<Arc<Filter>>,
        rewrites: bool,
        buckets: Vec<usize>,
    ) -> Result<Pending> {
        let table = self.table;
        if buckets.is_empty() {
            return Ok(Pending::default());
        }
        // This fails while a pause waits, so that a run of these writes cannot put it off for ever.
        let _long = table.seat.long_writes.try_read();
        // The snapshot must hold the earlier batches of a stream.
        try_join_all(Vec::from_iter(table.shards.shards().iter().map(|shard| shard.catch_up()))).await?;
        table.shards.confirm_ownership().await?;
        let (shards, (sender, mut found)) = (table.shards.clone(), mpsc::channel(1));
        let finder = AbortOnDropHandle::new(table.runtimes.query.spawn(async move {
            let (view, _) = shards.view_of(None).await?;
            drop(shards);
            find(view, filter, sender).await
        }));
        let (growth, mut pending) = (table.matching_growth(rewrites), Pending::default());
        while let Some((keys, is_last)) = found.recv().await {
            let mut parts = table.split(&keys, column_bytes(&keys.arrays), growth)?;
            parts.retain(|part| buckets.binary_search(&part.bucket()).is_ok());
            parts.iter_mut().for_each(|part| part.ends = is_last);
            let queued = self.queue(parts, is_last && !self.plan.origin.producer.is_empty()).await?;
            // One part is logged while the next is decided.
            let done = pending.wait().await?;
            pending = Pending { done, ..queued };
        }
        finder.await??;
        Ok(pending)
    }
}

/// Sends the keys that pass in parts, each with whether it is the last.
async fn find(mut view: View, filter: Option<Arc<Filter>>, sender: mpsc::Sender<(Columns, bool)>) -> Result<()> {
    if let Some(filter) = filter {
        let passing = filter.matching(&view, &Trace::default()).await?;
        view.segments.iter_mut().zip(passing).for_each(|(masked, rows)| masked.live = rows);
    }
    let key = view.schema.key().to_vec();
    let mut rows = query::scan(Arc::new(view), None, key.clone(), None, Arc::default()).await?;
    let (mut held, mut count) = (Vec::new(), 0);
    loop {
        let next = rows.batches.try_next().await?;
        if count >= PART_KEYS || next.is_none() {
            let arrays = concat_batches(&rows.schema, &std::mem::take(&mut held))?.into_parts().1;
            let sent = sender.send((Columns { ids: key[..].into(), arrays }, next.is_none())).await;
            sent.map_err(|_| Error::Unavailable("the write was given up".into()))?;
            count = 0;
        }
        let Some(batch) = next else { return Ok(()) };
        count += batch.num_rows();
        held.push(batch);
    }
}
