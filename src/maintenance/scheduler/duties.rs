//! Decides when a table is merged, compacted and cleaned up without being asked.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use super::Maintainer;
use crate::error::{Error, Result};
use crate::maintenance::compaction::Effort;
use crate::maintenance::{Progress, Urge};

/// A generation waits until its oldest row is this old, so that one commit takes several.
const MERGE_AGE: Duration = Duration::from_secs(10);
/// How often to probe for another program's commit, which takes two HEAD requests.
const PROBE_EVERY: Duration = Duration::from_secs(2);
/// How often to list the versions, for the commits that a probe can miss.
const LIST_EVERY: Duration = Duration::from_secs(30);
/// Cleanup lists the whole table. It runs at its retention's pace, within these bounds.
const CLEAN_EVERY: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(3600));
const FIRST_CLEANUP: Duration = Duration::from_secs(60);
/// The pause after a failure doubles from the first of these to the second.
const BACK_OFF: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(60));
/// Writers may be waiting for a merge, so it resumes soon after an outage of any length.
const MERGE_BACK_OFF: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Duty {
    Merge,
    Compact,
    Clean,
}

impl Maintainer {
    pub(super) async fn keep_merging(&self) -> Result<()> {
        let shards = &self.base.shards;
        let (mut list_at, mut has_garbage) = (Instant::now(), true);
        loop {
            let reshaped = shards.reshaped();
            let is_time_to_list = Instant::now() >= list_at;
            let is_due = self.is_merge_due();
            self.until_done(Duty::Merge, || async {
                if is_due {
                    self.merge_as(Urge::Due, &Progress::default()).await?;
                } else if is_time_to_list || !shards.base().dataset().seems_latest().await? {
                    let served = shards.base().dataset().version();
                    if self.base.latest().await?.dataset().version() != served {
                        self.new_version.notify_one();
                    }
                }
                // A read may have held on to a generation when its merge was done.
                if is_time_to_list && has_garbage {
                    self.collect_shards(&Progress::default()).await?;
                }
                Ok(())
            })
            .await?;
            has_garbage = is_due || has_garbage && !is_time_to_list;
            if is_time_to_list {
                list_at = Instant::now() + LIST_EVERY;
            }
            let _ = timeout(PROBE_EVERY, reshaped).await;
        }
    }

    /// Half the backlog that a shard allows leaves it room to flush while the merge runs.
    fn is_merge_due(&self) -> bool {
        let shards = &self.base.shards;
        shards.shards().iter().map(|shard| shard.generations()).any(|generations| {
            generations.first().is_some_and(|oldest| oldest.since.elapsed() >= MERGE_AGE)
                || generations.len() >= shards.settings().unmerged_generations.div_ceil(2)
        })
    }

    pub(super) async fn keep_compacting(&self) -> Result<()> {
        let progress = Progress::default();
        loop {
            self.until_done(Duty::Compact, || self.compact_base(Effort::Due, &progress)).await?;
            self.new_version.notified().await;
        }
    }

    pub(super) async fn keep_cleaning(&self) -> Result<()> {
        let (progress, mut cleaned) = (Progress::default(), None::<Instant>);
        sleep(FIRST_CLEANUP).await;
        loop {
            let retention = self.base.shards.base().dataset().settings().and_then(|settings| settings.retention);
            let period = retention.unwrap_or(Duration::MAX).clamp(CLEAN_EVERY.0, CLEAN_EVERY.1);
            if cleaned.is_none_or(|cleaned| cleaned.elapsed() >= period) {
                self.until_done(Duty::Clean, || self.clean(None, &progress)).await?;
                cleaned = Some(Instant::now());
            }
            sleep(CLEAN_EVERY.0).await;
        }
    }

    /// Fails only once the table is another node's, or is being replaced.
    async fn until_done<F: Future<Output = Result<()>>>(&self, duty: Duty, attempt: impl Fn() -> F) -> Result<()> {
        let (mut pause, longest) = (BACK_OFF.0, if duty == Duty::Merge { MERGE_BACK_OFF } else { BACK_OFF.1 });
        loop {
            let outcome = AssertUnwindSafe(self.unless_fenced(Box::pin(attempt()))).catch_unwind().await;
            let error = match outcome.unwrap_or_else(|_| Err(Error::internal("a maintenance job panicked"))) {
                Ok(()) => break,
                Err(fenced @ Error::Fenced { .. }) => return Err(fenced),
                Err(error) if self.is_retired() => return Err(error),
                Err(error) => error,
            };
            let table = self.base.shards.base().dataset().root().to_string();
            tracing::warn!(%table, %error, ?pause, "maintenance failed, and is tried again");
            self.errors.lock().insert(duty, error);
            sleep(pause).await;
            pause = longest.min(2 * pause);
        }
        self.errors.lock().remove(&duty);
        Ok(())
    }
}
