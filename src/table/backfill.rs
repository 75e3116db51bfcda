//! Fills a column of a live table by key.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::blobs::Blobs;
use super::handover::Changing;
use super::{Gathered, Job, Table};
use crate::error::Result;
use crate::maintenance::{Filled, Filling, Lease, Progress};

/// Its calls are long work, for the background runtime. What is dropped unfinished keeps what it has committed.
pub struct Backfill {
    table: Arc<Table>,
    filling: Filling,
    leases: Vec<Lease>,
    /// Another node would compact the rows out of their places.
    _gathered: Gathered,
}

impl Table {
    /// Covers the rows that are null in `column` now. One that is written after this returns keeps what it was given.
    pub async fn backfill(self: Arc<Self>, column: &str) -> Result<Backfill> {
        let changing = self.begin_change().await?;
        let table = changing.table.clone();
        table.schema().column(column)?;
        table.merge_all(&Progress::default()).await?;
        let filling = table.maintainer.begin_backfill(column).await?;
        Ok(Backfill { table, filling, leases: Vec::new(), _gathered: changing.gathered.clone() })
    }
}

impl Backfill {
    /// Takes rows of the key and the column.
    pub async fn add(&mut self, rows: &RecordBatch) -> Result<Filled> {
        let mut blobs = Blobs::default();
        let rows = blobs.take_from(self.filling.schema(), rows.clone())?;
        let parts = self.filling.resolve(&rows).await?;
        let changing = self.hold().await?;
        self.leases.extend(changing.table.store_blobs(blobs).await?);
        changing.table.maintainer.fill(&mut self.filling, parts).await?;
        Ok(self.filling.report())
    }

    /// Commits the values that still wait, and returns once the column's indexes have them.
    pub async fn finish(mut self) -> Result<Filled> {
        while self.hold().await?.table.maintainer.fill_next(&mut self.filling).await? {}
        let report = self.filling.report();
        drop(self.filling);
        self.leases.into_iter().for_each(Lease::settle);
        self.table.run(Job::Compact, &Progress::default()).await?;
        Ok(report)
    }

    /// The table may be replaced between two steps, and not during one.
    async fn hold(&mut self) -> Result<Changing> {
        let changing = self.table.clone().begin_change().await?;
        self.table = changing.table.clone();
        Ok(changing)
    }
}
