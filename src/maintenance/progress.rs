//! What a job is doing, and what it has done.

use tokio::sync::{MutexGuard, watch};

use crate::budget::Budget;

#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Report {
    pub rows_flushed: u64,
    pub rows_merged: u64,
    pub rows_rewritten: u64,
    pub rows_checked: u64,
    pub bytes_written: u64,
    pub bytes_removed: u64,
    pub bytes_checked: u64,
    pub versions_removed: u64,
    pub problems: Vec<String>,
    pub repairs: Vec<String>,
    pub losses: Vec<String>,
    pub rows_lost: u64,
    pub set_aside: String,
}

/// A job goes on whether or not anyone watches.
#[derive(Debug, Clone, Default)]
pub struct Progress(watch::Sender<(String, Report)>);

impl Progress {
    pub fn new() -> (Self, watch::Receiver<(String, Report)>) {
        let (sender, receiver) = watch::channel(Default::default());
        (Self(sender), receiver)
    }

    pub fn stage(&self, stage: &str) {
        self.0.send_modify(|state| state.0 = stage.into());
    }

    pub fn add(&self, change: impl FnOnce(&mut Report)) {
        self.0.send_modify(|state| change(&mut state.1));
    }

    /// Adds what another node has done for the job.
    pub fn include(&self, other: Report) {
        self.add(|report| {
            report.rows_flushed += other.rows_flushed;
            report.rows_merged += other.rows_merged;
            report.rows_rewritten += other.rows_rewritten;
            report.rows_checked += other.rows_checked;
            report.bytes_written += other.bytes_written;
            report.bytes_removed += other.bytes_removed;
            report.bytes_checked += other.bytes_checked;
            report.problems.extend(other.problems);
        });
    }

    pub fn report(&self) -> Report {
        self.0.borrow().1.clone()
    }

    /// As `Budget::job_slot`.
    pub(super) async fn wait_for_slot<'a>(&self, budget: &'a Budget, rows: u64) -> MutexGuard<'a, ()> {
        self.stage("waiting for other jobs");
        budget.job_slot(rows).await
    }
}
