//! Runs a table's jobs: those that users and other nodes ask for, and its `duties`.

mod duties;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::duties::Duty;
use super::base::Base;
use super::cleanup::Cleaner;
use super::compaction::{self, Effort};
use super::head::Head;
use super::{Holds, Needs, Partners, Progress, Urge, disk_use, indexes, reroute, verify};
use crate::error::{Error, Result};
use crate::format::dataset::{Settings, Streams};
use crate::runtime::Runtimes;
use crate::segment::Segment;
use crate::shard::ShardSet;

/// Looks after one table until it is stopped.
pub struct Maintainer {
    pub(super) base: Base,
    /// Held by the long job that is running.
    pub(super) long_lane: Mutex<Cleaner>,
    pub(super) new_version: Notify,
    errors: parking_lot::Mutex<BTreeMap<Duty, Error>>,
    stopping: CancellationToken,
    running: TaskTracker,
}

impl Maintainer {
    pub fn start(
        shards: Arc<ShardSet>,
        holds: Arc<Holds>,
        partners: Option<Arc<dyn Partners>>,
        runtimes: Runtimes,
    ) -> Arc<Self> {
        let this = Arc::new(Self {
            base: Base::new(shards, holds, partners),
            long_lane: Mutex::default(),
            new_version: Notify::new(),
            errors: Default::default(),
            stopping: CancellationToken::new(),
            running: TaskTracker::new(),
        });
        if this.base.shards.settings().maintain {
            let (merger, compactor, cleaner) = (this.clone(), this.clone(), this.clone());
            runtimes.background.spawn(async move { merger.job(merger.keep_merging()).await });
            runtimes.background.spawn(async move { compactor.job(compactor.keep_compacting()).await });
            if this.base.shards.leads() {
                runtimes.background.spawn(async move { cleaner.job(cleaner.keep_cleaning()).await });
            }
        }
        this
    }

    /// Stops every job where it is, which leaves no more behind than a crash would.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.running.close();
        self.running.wait().await;
    }

    pub fn is_stopped(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Whether another program has changed the columns or indexes. It says so once each time that it looks.
    pub fn take_outdated(&self) -> bool {
        self.base.is_outdated.load(Ordering::Relaxed) && self.base.is_outdated.swap(false, Ordering::Relaxed)
    }

    /// Refuses further commits, since the table is about to be reopened.
    pub fn retire(&self) {
        self.base.is_retired.store(true, Ordering::SeqCst);
    }

    pub fn is_retired(&self) -> bool {
        self.base.is_retired.load(Ordering::SeqCst)
    }

    /// Merges every generation, and waits for no long job.
    pub async fn merge_generations(&self, urge: Urge, progress: &Progress) -> Result<()> {
        self.job(self.merge_as(urge, progress)).await
    }

    /// Moves to the version that the leader has merged into.
    pub async fn follow_merge(&self, progress: &Progress) -> Result<()> {
        self.job(async {
            self.base.latest().await?;
            self.base.retire_merged().await?;
            self.new_version.notify_one();
            self.collect_shards(progress).await
        })
        .await
    }

    /// Compacts this node's fragments in full, for the leader's `optimize`.
    pub async fn rewrite_own(&self, progress: &Progress) -> Result<()> {
        self.job(self.compact_base(Effort::Full, progress)).await
    }

    pub async fn needs(&self) -> Result<Needs> {
        self.refresh().await?;
        let Base { shards, holds, .. } = &self.base;
        let (is_writing, served) = (self.long_lane.try_lock().is_err(), shards.base().dataset().version());
        Ok(Needs { served, versions: [shards.pinned_versions(), holds.read_versions()].concat(), is_writing })
    }

    /// Why background work is failing, if it is. It is tried again, with growing pauses.
    pub fn last_error(&self) -> Option<Error> {
        self.errors.lock().values().next().cloned()
    }

    /// Moves reads to the store's newest version, once that is fit to read.
    pub async fn refresh(&self) -> Result<()> {
        self.job(async { self.base.latest().await.map(drop) }).await
    }

    /// Fails while another program's change of the columns means that new rows could not be merged.
    pub fn check_writable(&self) -> Result<()> {
        self.base.check_writable()
    }

    /// `change` may be called more than once.
    pub async fn change_streams(&self, change: impl Fn(Streams) -> Result<Streams>) -> Result<()> {
        let change = |head: &Head, old: Settings| Ok(Settings { streams: change(head.dataset().streams())?, ..old });
        self.job(self.base.change_settings(change)).await.map(drop)
    }

    /// Merges all generations into the base table, and leaves no row of that outside an index.
    pub async fn compact(&self, progress: &Progress) -> Result<()> {
        self.job(async {
            self.merge(progress).await?;
            if !indexes::behind(&self.base.latest().await?).is_empty() {
                let _lane = self.long_lane.lock().await;
                indexes::catch_up(&self.base, progress).await?;
            }
            Ok(())
        })
        .await
    }

    /// Merges, compacts in full, and cleans up. `older_than` overrides the table's retention this once, and
    /// `retention` replaces it. `others` has the other nodes compact their fragments.
    pub async fn optimize(
        &self,
        older_than: Option<Duration>,
        retention: Option<Duration>,
        others: impl Future<Output = Result<()>>,
        progress: &Progress,
    ) -> Result<()> {
        let rewrite = async {
            let retain = |_: &Head, old: Settings| Ok(Settings { retention: retention.or(old.retention), ..old });
            self.base.change_settings(retain).await?;
            self.merge(progress).await?;
            let (others, own) = tokio::join!(others, self.compact_base(Effort::Full, progress));
            own.and(others)
        };
        self.job(async {
            // The other steps fail on a full disk, which is when cleanup is needed most.
            let rewritten = rewrite.await;
            rewritten.and(self.clean(older_than, progress).await)
        })
        .await
    }

    /// Adds what it finds wrong to the report's problems.
    pub async fn verify(&self, progress: &Progress) -> Result<()> {
        self.job(async {
            let _lane = self.long_lane.lock().await;
            let budget = self.base.shards.base().dataset().store().budget().clone();
            let rows = self.base.shards.base().rows().count() as u64;
            let _slot = progress.wait_for_slot(&budget, rows).await;
            let checked = verify::run(&self.base, progress).await;
            // What a successor has cleaned up would pass for damage.
            self.base.shards.check_for_successors().await.and(checked)
        })
        .await
    }

    /// The bytes in the store, by kind.
    pub async fn disk_use(&self) -> Result<BTreeMap<&'static str, u64>> {
        disk_use::measure(self.base.shards.base().dataset()).await
    }

    pub(super) async fn job<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _running = self.running.token();
        let outcome = self.stopping.run_until_cancelled(self.unless_fenced(Box::pin(work))).await;
        outcome.unwrap_or_else(|| Err(Error::Unavailable("the table is closed".into())))
    }

    /// To a node that has a successor, the files that the successor has cleaned up look damaged.
    async fn unless_fenced<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = work.await;
        if matches!(outcome, Err(Error::Damaged { .. })) {
            self.base.shards.check_for_successors().await?;
        }
        outcome
    }

    async fn merge(&self, progress: &Progress) -> Result<()> {
        self.merge_as(Urge::Asked, progress).await
    }

    async fn merge_as(&self, urge: Urge, progress: &Progress) -> Result<()> {
        progress.stage("merging generations");
        Box::pin(self.base.merge(urge, progress)).await?;
        self.new_version.notify_one();
        self.collect_shards(progress).await
    }

    async fn collect_shards(&self, progress: &Progress) -> Result<()> {
        for shard in self.base.shards.shards() {
            let bytes = shard.collect_garbage().await?;
            progress.add(|report| report.bytes_removed += bytes);
        }
        Ok(())
    }

    /// Compaction indexes the rows that it rewrites, so only what it leaves is indexed afterwards.
    async fn compact_base(&self, effort: Effort, progress: &Progress) -> Result<()> {
        let _lane = self.long_lane.lock().await;
        let compacted = Box::pin(compaction::run(&self.base, effort, progress)).await;
        if !self.base.shards.leads() {
            return compacted;
        }
        compacted.and(Box::pin(indexes::catch_up(&self.base, progress)).await)
    }

    async fn clean(&self, older_than: Option<Duration>, progress: &Progress) -> Result<()> {
        let mut cleaner = self.long_lane.lock().await;
        progress.stage("cleaning up");
        let cleaned = Box::pin(cleaner.run(&self.base, older_than, progress)).await;
        cleaned
            .and(self.collect_shards(progress).await)
            .and(Box::pin(reroute::collect_retired(&self.base, progress)).await)
    }
}
