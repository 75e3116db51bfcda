//! The work that a user can ask for by name.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::spread::Work;
use super::{Table, moved};
use crate::error::{Error, Result};
use crate::maintenance::{Progress, Report, Urge};
use crate::runtime::Runtimes;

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
    pub(super) fn start<F: Future<Output = Result<()>> + Send + 'static>(
        runtimes: &Runtimes,
        work: impl FnOnce(Progress) -> F,
    ) -> Self {
        let (reporter, progress) = Progress::new();
        Self { progress, task: runtimes.background.spawn(work(reporter)) }
    }

    pub async fn finish(self) -> Result<Report> {
        self.task.await??;
        Ok(self.progress.borrow().1.clone())
    }
}

impl Table {
    pub fn start(self: &Arc<Self>, job: Job) -> Running {
        let table = self.clone();
        Running::start(&self.runtimes, |progress| async move { table.run(job, &progress).await })
    }

    pub(super) async fn run(self: &Arc<Self>, job: Job, progress: &Progress) -> Result<()> {
        self.across_handovers(|table| async move { table.run_here(job, progress).await }).await
    }

    /// Puts every acknowledged write in the base table.
    pub(super) async fn merge_all(&self, progress: &Progress) -> Result<()> {
        self.flush(progress).await?;
        self.maintainer.merge_generations(Urge::Asked, progress).await
    }

    /// As `Job::Compact`, for a caller that holds the name's turn. A handover waits for that turn, so this waits for
    /// none, and need not: a table is replaced only once its rows are all merged.
    pub(super) async fn compact_for_good(self: &Arc<Self>) -> Result<()> {
        let table = self.clone();
        let compact = |progress: Progress| async move { table.run_here(Job::Compact, &progress).await };
        match Running::start(&self.runtimes, compact).finish().await {
            Err(error) if !self.is_replaced() => Err(error),
            _ => Ok(()),
        }
    }

    async fn run_here(&self, job: Job, progress: &Progress) -> Result<()> {
        self.shards.confirm_ownership().await?;
        match job {
            Job::Flush => self.flush(progress).await,
            Job::Compact => {
                self.flush(progress).await?;
                self.maintainer.compact(progress).await
            }
            _ if !self.shards.leads() => Err(moved(&self.name)),
            // On a full disk the flush fails, and cleanup is what makes room.
            Job::Optimize { older_than, retention } => {
                let others = self.share_out(Work::Rewrite, progress);
                self.flush(progress).await.and(self.maintainer.optimize(older_than, retention, others, progress).await)
            }
            Job::Verify => {
                tokio::try_join!(self.share_out(Work::Verify, progress), self.maintainer.verify(progress)).map(drop)
            }
        }
    }

    pub(super) async fn flush(&self, progress: &Progress) -> Result<()> {
        tokio::try_join!(Box::pin(self.share_out(Work::Flush, progress)), self.flush_here(progress)).map(drop)
    }

    /// Flushes this node's shards.
    pub async fn flush_here(&self, progress: &Progress) -> Result<()> {
        progress.stage("flushing");
        let flushes = tokio::select! {
            biased;
            flushes = try_join_all(self.shards.shards().iter().map(|shard| shard.flush())) => flushes?,
            error = self.stuck_merge() => return Err(error),
        };
        for flushed in flushes {
            progress.add(|report| {
                report.rows_flushed += flushed.rows;
                report.bytes_written += flushed.bytes;
            });
        }
        Ok(())
    }

    /// Returns once a flush has to wait for a merge, and maintenance is failing.
    async fn stuck_merge(&self) -> Error {
        let backlog = self.shards.settings().unmerged_generations;
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            if self.shards.shards().iter().any(|shard| shard.generations().len() >= backlog)
                && let Some(error) = self.maintainer.last_error()
            {
                return error;
            }
        }
    }
}
