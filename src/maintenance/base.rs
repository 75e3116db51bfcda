//! A served table's head, shared by its jobs. They take turns to commit, and reads follow each commit.

use std::sync::Arc;

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};

use super::Progress;
use super::head::{Head, check_columns, latest};
use super::merge::{Source, merge};
use crate::error::{Error, Result};
use crate::format::dataset::Edit;
use crate::shard::ShardSet;

pub(super) struct Base {
    pub shards: Arc<ShardSet>,
    head: Mutex<Option<Head>>,
    /// Why rows that are written now could not be merged.
    refusal: parking_lot::RwLock<Option<Error>>,
}

/// The right to commit. Merges wait while it is held, so long work is done before taking it.
pub(super) struct Turn<'a> {
    shards: &'a ShardSet,
    head: MappedMutexGuard<'a, Head>,
}

impl Base {
    pub fn new(shards: Arc<ShardSet>) -> Self {
        Self { shards, head: Mutex::default(), refusal: Default::default() }
    }

    pub fn check_writable(&self) -> Result<()> {
        self.refusal.read().clone().map_or(Ok(()), Err)
    }

    /// Waits for the turn, and brings the head and the table's reads up to the store's newest version.
    pub async fn turn(&self) -> Result<Turn<'_>> {
        let slot = self.head.lock().await;
        // A node that has lost its shards leaves the table to their new owner.
        self.shards.confirm_ownership().await?;
        let head = match slot.clone() {
            Some(head) => head,
            None => Head::settle(self.shards.base().dataset().clone(), None).await?,
        };
        let mut turn = Turn { shards: &self.shards, head: MutexGuard::map(slot, |slot| slot.insert(head)) };
        if let Err(error) = turn.head.refresh().await {
            if matches!(error, Error::Invalid(_)) {
                let newest = latest(turn.head.dataset()).await?;
                *self.refusal.write() = check_columns(&newest, Some(turn.head.dataset())).err();
            }
            return Err(error);
        }
        *self.refusal.write() = None;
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

    async fn publish(&self) -> Result<()> {
        if !Arc::ptr_eq(self.shards.base().dataset(), self.head.dataset()) {
            self.shards.install_base(self.head.dataset().clone()).await?;
        }
        Ok(())
    }
}
