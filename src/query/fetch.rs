//! Reads the columns of chosen rows, which may lie in many segments, as a stream of bounded batches.

use std::sync::Arc;
use std::time::Instant;

use arrow::array::{Array, ArrayRef, Float32Array, RecordBatch, RecordBatchOptions};
use arrow::compute::interleave;
use arrow::datatypes::SchemaRef;
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};

use super::{Share, Trace};
use crate::error::Result;
use crate::index::RowId;
use crate::schema::FieldId;
use crate::segment::Segment;

/// Nothing is known of the rows' size before the first batch, so it is short.
const FIRST_BATCH_ROWS: usize = 16;
/// A batch has at most this many times the rows of the one before.
const GROWTH: usize = 16;
const BATCH_BYTES: usize = 2 << 20;
const MAX_BATCH_ROWS: usize = 8192;

/// A reply of any size, read as it is sent.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

pub struct Fetch {
    /// That of `columns`, and then of `values` if there are any.
    pub schema: SchemaRef,
    pub segments: Vec<Arc<dyn Segment>>,
    /// Their positions follow those of `segments`.
    pub others: Vec<Arc<dyn Share>>,
    /// Distinct rows in the order of the reply, each after its segment's position.
    pub rows: Vec<(usize, RowId)>,
    pub columns: Vec<FieldId>,
    /// A distance or a score for each row.
    pub values: Option<Float32Array>,
    pub trace: Option<Arc<Trace>>,
}

impl Fetch {
    pub fn start(self) -> Rows {
        let schema = self.schema.clone();
        let batches = stream::try_unfold((self, 0, FIRST_BATCH_ROWS), |(fetch, first, at_most)| async move {
            let count = at_most.min(fetch.rows.len() - first);
            if count == 0 {
                return Ok(None);
            }
            let batch = fetch.batch(first, count).await?;
            let next = if first + count < fetch.rows.len() { rows_after(&batch)? } else { 0 };
            Ok(Some((batch, (fetch, first + count, next))))
        });
        Rows { schema, batches: batches.boxed() }
    }

    async fn batch(&self, first: usize, count: usize) -> Result<RecordBatch> {
        let mut columns =
            if self.columns.is_empty() { Vec::new() } else { self.read(&self.rows[first..][..count]).await? };
        columns.extend(self.values.as_ref().map(|values| Arc::new(values.slice(first, count)) as ArrayRef));
        batch_of(&self.schema, columns, count)
    }

    /// The columns of some of the rows.
    pub async fn read(&self, rows: &[(usize, RowId)]) -> Result<Vec<ArrayRef>> {
        let mut order = Vec::from_iter(0..rows.len());
        order.sort_unstable_by_key(|&at| rows[at]);
        let groups = || order.chunk_by(|&a, &b| rows[a].0 == rows[b].0);
        let mut taken = try_join_all(Vec::from_iter(
            groups().map(|group| self.take(rows[group[0]].0, group.iter().map(|&at| rows[at].1).collect())),
        ))
        .await?;
        if taken.len() == 1 && order.is_sorted() {
            return Ok(taken.remove(0));
        }
        let mut sources = vec![(0, 0); rows.len()];
        for (number, group) in groups().enumerate() {
            group.iter().enumerate().for_each(|(place, &at)| sources[at] = (number, place));
        }
        let gather = |column: usize| {
            Ok(interleave(&Vec::from_iter(taken.iter().map(|arrays| arrays[column].as_ref())), &sources)?)
        };
        (0..self.columns.len()).map(gather).collect()
    }

    async fn take(&self, segment: usize, rows: Vec<RowId>) -> Result<Vec<ArrayRef>> {
        if let Some(other) = segment.checked_sub(self.segments.len()) {
            return self.others[other].take(&rows, &self.columns).await;
        }
        let (segment, start) = (&self.segments[segment], Instant::now());
        let arrays = segment.take(&rows, &self.columns).await?;
        if let Some(trace) = &self.trace {
            trace.record(segment.name(), "fetch", "", (rows.len(), rows.len()), start);
        }
        Ok(arrays)
    }
}

/// How many rows the next batch may have, if they are like these.
fn rows_after(batch: &RecordBatch) -> Result<usize> {
    let sizes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
    let fitting = BATCH_BYTES * batch.num_rows() / sizes.sum::<Result<usize, _>>()?.max(1);
    Ok(fitting.clamp(1, MAX_BATCH_ROWS.min(GROWTH * batch.num_rows())))
}

/// A batch that may have no columns.
pub(super) fn batch_of(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}
