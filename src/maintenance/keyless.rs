//! Changes the rows of a table that has no key.
//!
//! The WAL names rows by key, so such a change goes straight to the base table, as one commit.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::TryStreamExt;
use lance_table::format::Fragment;

use super::head::{Head, MAX_LOSSES, contended};
use super::staging::Staging;
use super::{Maintainer, data_files, keys};
use crate::error::{Error, Result};
use crate::format::dataset::{Edit, layout};
use crate::index::RowSet;
use crate::query::Trace;
use crate::query::filter::Filter;
use crate::runtime::compute;
use crate::segment::{Masked, Segment};
use crate::shard::Rewrite;

/// What takes the place of the rows that go.
pub enum Successors {
    None,
    /// Each of them, changed. It takes and gives whole rows.
    Rewritten(Rewrite),
    /// These, which fit the table.
    Given(RecordBatch),
}

impl Maintainer {
    /// Removes the base table's rows that pass, and returns their number. Rows that are not merged count as newer.
    pub async fn amend(&self, filter: Option<Arc<Filter>>, successors: Successors) -> Result<usize> {
        self.job(async {
            let mut turn = self.base.turn().await?;
            for _ in 0..MAX_LOSSES {
                let head = turn.head().clone();
                if head.schema.arrow().fields() != self.base.shards.schema().arrow().fields() {
                    return Err(Error::Unavailable("another program has just changed the table's columns".into()));
                }
                let all = Masked { segment: head.segment.clone(), live: head.segment.rows().clone() };
                let gone = match &filter {
                    Some(filter) => filter.matching_in(&head.schema, &all, usize::MAX, &Trace::default()).await?,
                    None => all.live,
                };
                let (mut edit, staging) = (Edit::default(), Staging::default());
                let added = write(&head, &gone, &successors, &staging).await;
                edit.added.extend(staging.finish(head.dataset().store(), added).await?);
                keys::delete_rows(&head.segment, &gone, &mut edit).await?;
                edit.settings.insert(head.settings().clone()).streams.break_feed();
                if gone.is_empty() && edit.added.is_empty() || turn.commit(&head, &edit).await? {
                    self.new_version.notify_one();
                    return Ok(gone.count());
                }
            }
            Err(contended(turn.head().dataset()))
        })
        .await
    }
}

/// The new fragment has no index segments yet. Reads scan it until it has.
async fn write(head: &Head, gone: &RowSet, successors: &Successors, staging: &Staging) -> Result<Option<Fragment>> {
    let (dataset, name) = (head.dataset(), layout::new_data_file(None));
    let start = async {
        staging.data_file(dataset, &name);
        data_files::create(dataset, &head.schema, name.clone()).await
    };
    let writer = match successors {
        Successors::Given(rows) if rows.num_rows() > 0 => {
            let mut writer = start.await?;
            writer.write(rows).await.map(|()| writer)?
        }
        Successors::Rewritten(rewrite) if !gone.is_empty() => {
            let (mut writer, _memory) = (start.await?, data_files::reserve(dataset));
            let mut chunks = head.segment.scan_once(gone.clone(), head.schema.columns().to_vec());
            while let Some(chunk) = chunks.try_next().await? {
                let (rewrite, rows) =
                    (rewrite.clone(), RecordBatch::try_new(head.schema.arrow().clone(), chunk.columns)?);
                writer.write(&compute(move || rewrite(&rows)).await?).await?;
            }
            writer
        }
        _ => return Ok(None),
    };
    Ok(Some(Fragment { id: dataset.next_fragment_id().into(), ..writer.finish().await? }))
}
