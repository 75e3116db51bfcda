//! The shares of a table that other nodes hold, as a read sees them.
//!
//! Each key is in one share, so counts and statistics add up, and rankings merge. To a read, a share is one
//! more segment after those of its view, whose rows have whatever ids the other node gave them.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use async_trait::async_trait;
use futures::stream::BoxStream;

use super::filter::Filter;
use super::text::TextQuery;
use super::vector::VectorQuery;
use super::{Hit, Trace};
use crate::error::Result;
use crate::index::RowId;
use crate::index::text::Statistics;
use crate::schema::FieldId;
use crate::segment::View;

/// A whole table: this node's share, and the others.
#[derive(Clone)]
pub struct Whole {
    pub view: Arc<View>,
    pub others: Vec<Arc<dyn Holder>>,
}

pub trait Holder: Send + Sync {
    fn read(&self, filter: Option<&Filter>, trace: &Arc<Trace>) -> Result<Arc<dyn Share>>;
}

/// The rows that pass a filter in one snapshot of another node's share.
#[async_trait]
pub trait Share: Send + Sync {
    async fn count(&self) -> Result<usize>;

    /// Returns once the filter is settled.
    async fn scan(
        self: Arc<Self>,
        columns: Vec<FieldId>,
        limit: Option<usize>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>>;

    async fn nearest(&self, query: &VectorQuery, k: usize) -> Result<Vec<(RowId, f32)>>;

    /// Of all its live rows, for each column that is searched.
    async fn statistics(&self, query: &TextQuery) -> Result<Vec<Statistics>>;

    /// For the query of `statistics`, under those of the whole table.
    async fn best(&self, statistics: &[Statistics], k: usize) -> Result<Vec<(RowId, f32)>>;

    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>>;
}

impl From<Arc<View>> for Whole {
    fn from(view: Arc<View>) -> Self {
        Self { view, others: Vec::new() }
    }
}

impl Whole {
    pub(super) fn shares(&self, filter: Option<&Filter>, trace: &Arc<Trace>) -> Result<Vec<Arc<dyn Share>>> {
        self.others.iter().map(|holder| holder.read(filter, trace)).collect()
    }
}

/// The first `k` of the view's ranking and the shares' together. `sign` is 1 if low values come first, or else -1.
pub(super) fn merged(view: &View, mut own: Vec<Hit>, others: Vec<Vec<(RowId, f32)>>, sign: f32, k: usize) -> Vec<Hit> {
    if !others.is_empty() {
        for (segment, ranking) in (view.segments.len()..).zip(others) {
            own.extend(ranking.into_iter().map(|(row, value)| Hit { segment, row, value }));
        }
        // A stable sort, so that ties keep one order from page to page.
        own.sort_by(|a, b| (sign * a.value).total_cmp(&(sign * b.value)));
        own.truncate(k);
    }
    own
}
