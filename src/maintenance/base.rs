//! A served table's head, shared by its jobs. They take turns to commit, and reads follow each commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam::atomic::AtomicCell;
use futures::future::try_join_all;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::{Instant, sleep_until};

use super::head::{Head, MAX_LOSSES, check_columns, contended, latest};
use super::merge::{Source, merge_among};
use super::{Holds, Partners, Progress, Urge, partners};
use crate::error::{Error, Result};
use crate::format::dataset::{Edit, Settings};
use crate::shard::ShardSet;

/// Unasked rewrites of a table with several shards, and unasked merges of one on several nodes, commit no sooner than
/// this after the last commit that their node knows of. So more shards or nodes bring no more commits. Merges go first.
const MERGE_GAP: Duration = Duration::from_millis(400);
pub(super) const REWRITE_GAP: Duration = Duration::from_millis(500);
/// A node that asks for a merge this soon after the last one shares the next with the others that do.
const BETWEEN_MERGES: Duration = Duration::from_secs(2);

pub(super) struct Base {
    pub shards: Arc<ShardSet>,
    /// Unless this node holds every shard.
    pub partners: Option<Arc<dyn Partners>>,
    /// When this node learnt of the head.
    changed: AtomicCell<Instant>,
    next_merge: Mutex<Instant>,
    head: Mutex<Option<Head>>,
    /// Why rows that are written now could not be merged.
    refusal: parking_lot::RwLock<Option<Error>>,
    pub holds: Arc<Holds>,
    /// The head has other columns or indexes than the shards.
    pub is_outdated: AtomicBool,
    /// The shards are to be replaced. Until then their reads stay on the version that they have.
    pub is_retired: AtomicBool,
}

/// The right to commit. Merges wait while it is held, so long work is done before taking it.
pub(super) struct Turn<'a> {
    base: &'a Base,
    head: MappedMutexGuard<'a, Head>,
}

impl Base {
    pub fn new(shards: Arc<ShardSet>, holds: Arc<Holds>, partners: Option<Arc<dyn Partners>>) -> Self {
        let (head, refusal, is_outdated, is_retired) = Default::default();
        let (changed, next_merge) = (Instant::now().into(), Instant::now().into());
        Self { shards, partners, changed, next_merge, head, refusal, holds, is_outdated, is_retired }
    }

    pub fn check_writable(&self) -> Result<()> {
        self.refusal.read().clone().map_or(Ok(()), Err)
    }

    /// Waits for the turn, and brings the head and the table's reads up to the store's newest version.
    pub async fn turn(&self) -> Result<Turn<'_>> {
        let slot = self.head.lock().await;
        if self.is_retired.load(Ordering::SeqCst) {
            return Err(Error::Unavailable("the table is being reopened".into()));
        }
        // A node that has lost its shards leaves the table to their new owner.
        self.shards.confirm_ownership().await?;
        let head = match slot.clone() {
            Some(head) => head,
            None => {
                let served = self.shards.base().dataset().clone();
                match Head::settle(served.clone(), None).await {
                    // A former owner or another program may have pruned that version since the table was opened.
                    Err(_) if !served.is_latest().await? => Head::settle(latest(&served).await?, Some(&served)).await?,
                    settled => settled?,
                }
            }
        };
        let mut turn = Turn { base: self, head: MutexGuard::map(slot, |slot| slot.insert(head)) };
        if let Err(error) = turn.head.refresh().await {
            if matches!(error, Error::Invalid(_)) {
                let newest = latest(turn.head.dataset()).await?;
                *self.refusal.write() = check_columns(&newest, Some(turn.head.dataset())).err();
            }
            return Err(error);
        }
        *self.refusal.write() = None;
        self.is_outdated.store(!turn.head.schema.is_same(self.shards.schema()), Ordering::Relaxed);
        turn.publish().await?;
        Ok(turn)
    }

    pub async fn latest(&self) -> Result<Head> {
        Ok(self.turn().await?.head().clone())
    }

    /// Returns a head that has the change, which may be asked for more than once.
    pub async fn change_settings(&self, change: impl Fn(&Head, Settings) -> Result<Settings>) -> Result<Head> {
        let mut turn = self.turn().await?;
        for _ in 0..MAX_LOSSES {
            let head = turn.head().clone();
            let settings = change(&head, head.settings().clone())?;
            if settings == *head.settings()
                || turn.commit(&head, &Edit { settings: Some(settings), ..Edit::default() }).await?
            {
                return Ok(turn.head().clone());
            }
        }
        Err(contended(turn.head().dataset()))
    }

    /// Waits until the newest version is `gap` old. One shard's work is too little to need that.
    pub async fn keep_distance(&self, gap: Duration) -> Result<()> {
        while self.shards.count() > 1 {
            self.latest().await?;
            if self.changed.load().elapsed() >= gap {
                break;
            }
            sleep_until(self.changed.load() + gap).await;
        }
        Ok(())
    }

    /// Merges every generation of every shard in one commit, and retires them.
    pub async fn merge(&self, urge: Urge, progress: &Progress) -> Result<()> {
        match &self.partners {
            None => self.commit_generations(Vec::new(), progress).await?,
            Some(partners) if self.shards.leads() => self.merge_for_all(partners.as_ref(), urge, progress).await?,
            Some(partners) => {
                progress.include(partners.merge_at_leader(urge).await?);
                self.latest().await?;
            }
        }
        self.retire_merged().await
    }

    /// The leader's part. Nodes whose merges fall due at about the same time share one.
    async fn merge_for_all(&self, partners: &dyn Partners, urge: Urge, progress: &Progress) -> Result<()> {
        let mut pace = None;
        if urge == Urge::Due {
            sleep_until(**pace.insert(self.next_merge.lock().await)).await;
        }
        let theirs = partners.unmerged(urge).await?;
        let has_theirs = !theirs.is_empty();
        if let Some(next_merge) = &mut pace {
            if !has_theirs && self.shards.shards().iter().all(|shard| shard.generations().is_empty()) {
                return Ok(());
            }
            self.keep_distance(MERGE_GAP).await?;
            **next_merge = Instant::now() + BETWEEN_MERGES;
        }
        self.commit_generations(theirs, progress).await?;
        if has_theirs {
            partners.announce_merge().await;
        }
        Ok(())
    }

    async fn commit_generations(&self, mut theirs: partners::Unmerged, progress: &Progress) -> Result<()> {
        let mut turn = self.turn().await?;
        let (dataset, schema) = (turn.head().dataset().clone(), self.shards.schema());
        theirs.retain(|(shard, listed)| listed.number > dataset.merged_generation(*shard));
        let opening = theirs.iter().map(|(shard, listed)| partners::source(&dataset, schema, *shard, listed));
        let mut sources = try_join_all(Vec::from_iter(opening)).await?;
        sources.extend(self.shards.shards().iter().flat_map(|shard| Source::all(shard, true)));
        merge_among(&mut turn.head, &sources, self.partners.is_some(), progress).await?;
        turn.publish().await
    }

    /// Lets go of the generations that the served version holds.
    pub async fn retire_merged(&self) -> Result<()> {
        let served = self.shards.base().dataset().clone();
        let retiring = self.shards.shards().iter().map(|shard| shard.retire(served.merged_generation(shard.id())));
        try_join_all(Vec::from_iter(retiring)).await?;
        // The last view holds the retired generations, which keeps cleanup from their files.
        self.shards.view().await.map(drop)
    }
}

impl Turn<'_> {
    pub fn head(&self) -> &Head {
        &self.head
    }

    /// As `Head::commit`. After a loss, `head` is the version to try next.
    pub async fn commit(&mut self, began: &Head, edit: &Edit) -> Result<bool> {
        let won = self.head.commit(began, edit).await?;
        self.publish().await?;
        Ok(won)
    }

    /// As `Head::reserve_fragments`.
    pub async fn reserve_fragments(&mut self, count: u32) -> Result<u32> {
        let first = self.head.reserve_fragments(count).await?;
        self.publish().await?;
        Ok(first)
    }

    /// Commits what these shards cannot serve. Whatever the outcome, the table must then be reopened.
    pub async fn commit_last(mut self, edit: impl Fn(&Head) -> Result<Edit>) -> Result<()> {
        let began = self.head.clone();
        for _ in 0..MAX_LOSSES {
            let edit = edit(&self.head)?;
            self.base.is_retired.store(true, Ordering::SeqCst);
            if self.head.commit(&began, &edit).await? {
                return Ok(());
            }
        }
        Err(contended(began.dataset()))
    }

    async fn publish(&self) -> Result<()> {
        let shards = &self.base.shards;
        if !Arc::ptr_eq(shards.base().dataset(), self.head.dataset()) {
            shards.install_base(self.head.dataset().clone()).await?;
            self.base.changed.store(Instant::now());
        }
        Ok(())
    }
}
