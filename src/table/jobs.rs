//! The work that a user can ask for by name.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::Table;
use crate::error::Result;
use crate::maintenance::{Progress, Report};

#[derive(Debug, Clone, Copy)]
pub enum Job {
    Flush,
    Compact,
    Optimize { older_than: Option<Duration>, retention: Option<Duration> },
    Verify,
}

/// A job that goes on if this is dropped.
pub struct Running {
    /// Its stage, and what it has done so far.
    pub progress: watch::Receiver<(String, Report)>,
    task: JoinHandle<Result<()>>,
}

impl Running {
    pub async fn finish(self) -> Result<Report> {
        self.task.await??;
        Ok(self.progress.borrow().1.clone())
    }
}

impl Table {
    pub fn start(self: &Arc<Self>, job: Job) -> Running {
        let (table, (reporter, progress)) = (self.clone(), Progress::new());
        Running { progress, task: self.runtimes.background.spawn(async move { table.run(job, &reporter).await }) }
    }

    async fn run(&self, job: Job, progress: &Progress) -> Result<()> {
        self.shards.confirm_ownership().await?;
        if !matches!(job, Job::Verify) {
            progress.stage("flushing");
            for flushed in try_join_all(self.shards.shards().iter().map(|shard| shard.flush())).await? {
                progress.add(|report| {
                    report.rows_flushed += flushed.rows;
                    report.bytes_written += flushed.bytes;
                });
            }
        }
        match job {
            Job::Flush => Ok(()),
            Job::Compact => self.maintainer.compact(progress).await,
            Job::Optimize { older_than, retention } => self.maintainer.optimize(older_than, retention, progress).await,
            Job::Verify => self.maintainer.verify(progress).await,
        }
    }
}
