//! Fills a column of a live table by key.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::{Job, Table};
use crate::error::Result;
use crate::maintenance::{Filled, Filling, Progress};

/// Its calls are long work, for the background runtime. What is dropped unfinished keeps what it has committed.
pub struct Backfill {
    table: Arc<Table>,
    filling: Filling,
}

impl Table {
    /// Covers the rows that are null in `column` now. One that is written after this returns keeps what it was given.
    pub async fn backfill(self: Arc<Self>, column: &str) -> Result<Backfill> {
        let changing = self.begin_change().await?;
        let table = changing.table.clone();
        table.schema().column(column)?;
        table.merge_all(&Progress::default()).await?;
        let filling = table.maintainer.begin_backfill(column).await?;
        drop(changing);
        Ok(Backfill { table, filling })
    }
}

impl Backfill {
    /// Takes rows of the key and the column.
    pub async fn add(&mut self, rows: &RecordBatch) -> Result<Filled> {
        let complete = self.filling.add(rows).await?;
        self.write(complete).await
    }

    /// Commits the values that still wait, and returns once the column's indexes have them.
    pub async fn finish(mut self) -> Result<Filled> {
        let report = self.write(self.filling.unwritten()).await?;
        drop(self.filling);
        self.table.run(Job::Compact, &Progress::default()).await?;
        Ok(report)
    }

    async fn write(&mut self, fragments: Vec<u32>) -> Result<Filled> {
        for fragment in fragments {
            let changing = self.table.clone().begin_change().await?;
            self.table = changing.table.clone();
            self.table.maintainer.fill(&mut self.filling, fragment).await?;
            drop(changing);
        }
        Ok(self.filling.report())
    }
}
