//! A served table's head, shared by its jobs. They take turns to commit, and reads follow each commit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::head::{Head, MAX_LOSSES, check_columns, contended, latest};
use super::merge::{Source, merge};
use super::{Holds, Maintainer, Progress};
use crate::error::{Error, Result};
use crate::format::dataset::Edit;
use crate::shard::ShardSet;

pub(super) struct Base {
    pub shards: Arc<ShardSet>,
    head: Mutex<Option<Head>>,
    /// Why rows that are written now could not be merged.
    refusal: parking_lot::RwLock<Option<Error>>,
    pub holds: Arc<Holds>,
    /// The head has other columns or indexes than the shards.
    is_outdated: AtomicBool,
    /// The shards are to be replaced. Until then their reads stay on the version that they have.
    is_retired: AtomicBool,
}

/// The right to commit. Merges wait while it is held, so long work is done before taking it.
pub(super) struct Turn<'a> {
    base: &'a Base,
    head: MappedMutexGuard<'a, Head>,
}

impl Base {
    pub fn new(shards: Arc<ShardSet>, holds: Arc<Holds>) -> Self {
        let (head, refusal, is_outdated, is_retired) = Default::default();
        Self { shards, head, refusal, holds, is_outdated, is_retired }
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

    /// Merges every generation of every shard in one commit, and retires them.
    pub async fn merge(&self, progress: &Progress) -> Result<()> {
        let mut turn = self.turn().await?;
        let sources: Vec<_> = self.shards.shards().iter().flat_map(|shard| Source::all(shard, true)).collect();
        merge(&mut turn.head, &sources, progress).await?;
        turn.publish().await?;
        let merged = turn.head().dataset().clone();
        drop(turn);
        let retiring = self.shards.shards().iter().map(|shard| (shard, merged.merged_generation(shard.id())));
        for (shard, through) in retiring.collect::<Vec<_>>() {
            shard.retire(through).await?;
        }
        // The last view holds the retired generations, which keeps cleanup from their files.
        self.shards.view().await.map(drop)
    }
}

impl Maintainer {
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
    pub async fn merge_generations(&self, progress: &Progress) -> Result<()> {
        self.job(self.merge(progress)).await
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

    /// As `Head::commit_anywhere`.
    pub async fn commit_anywhere(&mut self, edit: impl Fn(&Head) -> Edit) -> Result<()> {
        self.head.commit_anywhere(edit).await?;
        self.publish().await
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
        }
        Ok(())
    }
}
