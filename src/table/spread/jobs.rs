//! The calls between a table's nodes that have one reply: their parts in jobs, and what they know.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::future::{join_all, try_join_all};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Call, Exchange, Others, Owners, Remote, moved};
use crate::error::{Error, Result};
use crate::maintenance::{Needs, Partners, Progress, Report, Unmerged, Urge};
use crate::table::{Catalog, Running, Table, TableStatus};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::table) enum Work {
    Flush,
    Merge(Urge),
    FollowMerge,
    Rewrite,
    Verify,
    Unmerged,
    Needs,
    LastApplied(String),
    Status,
    WholeStatus { disk: bool },
}

type DiskUse = BTreeMap<String, u64>;

impl Remote {
    async fn work<T: DeserializeOwned>(self, work: Work) -> Result<T> {
        self.open(Call::Work(work))?.receive().await.map_err(|error| match error {
            // A job here that took this for its own would end for good.
            Error::Fenced { .. } | Error::Unavailable(_) => {
                Error::Unavailable(format!("the node at {}: {error}", self.node.address()))
            }
            error => error,
        })
    }
}

impl Others {
    /// What each node has to say.
    async fn ask_each<T: DeserializeOwned>(&self, work: Work) -> Result<Vec<Result<T>>> {
        Ok(join_all(Vec::from_iter(self.remotes()?.into_iter().map(|remote| remote.work(work.clone())))).await)
    }
}

#[async_trait]
impl Partners for Others {
    async fn merge_at_leader(&self, urge: Urge) -> Result<Report> {
        self.remotes()?.swap_remove(0).work(Work::Merge(urge)).await
    }

    async fn unmerged(&self, urge: Urge) -> Result<Unmerged> {
        let mut answers = self.ask_each::<Unmerged>(Work::Unmerged).await?;
        answers.retain(|answer| answer.is_ok() || urge == Urge::Asked);
        Ok(answers.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }

    async fn announce_merge(&self) {
        let _ = self.ask_each::<Report>(Work::FollowMerge).await;
    }

    async fn needs(&self) -> Result<Vec<Needs>> {
        self.ask_each(Work::Needs).await?.into_iter().collect()
    }
}

impl Table {
    pub(in crate::table) async fn ask_others<T: DeserializeOwned>(&self, work: Work) -> Result<Vec<T>> {
        try_join_all(Vec::from_iter(self.remotes()?.into_iter().map(|remote| remote.work(work.clone())))).await
    }

    /// Has the other nodes do their part of a job.
    pub(in crate::table) async fn share_out(&self, work: Work, progress: &Progress) -> Result<()> {
        self.ask_others(work).await?.into_iter().for_each(|report| progress.include(report));
        Ok(())
    }

    async fn whole_status(&self, disk: bool) -> Result<(TableStatus, DiskUse)> {
        let mut status = self.status().await;
        let ask =
            async |remote: Remote| (remote.node.address().to_owned(), remote.work::<TableStatus>(Work::Status).await);
        for (node, theirs) in join_all(Vec::from_iter(self.remotes()?.into_iter().map(ask))).await {
            match theirs {
                Ok(mut theirs) => {
                    theirs.shards.iter_mut().for_each(|shard| shard.node = Some(node.clone()));
                    status.shards.append(&mut theirs.shards);
                    status.rows += theirs.rows;
                    status.base_rows += theirs.base_rows;
                    status.error = status.error.or(theirs.error);
                }
                Err(error) => status.error = status.error.or(Some(error)),
            }
        }
        status.shards.sort_by_key(|shard| shard.bucket);
        let disk = if disk { self.disk_use().await? } else { BTreeMap::new() };
        Ok((status, disk.into_iter().map(|(kind, bytes)| (kind.into(), bytes)).collect()))
    }
}

impl Catalog {
    /// Of all a table's shards, wherever they are. With `disk`, it also gives the bytes in the store by kind.
    pub async fn status(self: &Arc<Self>, name: &str, disk: bool) -> Result<(TableStatus, DiskUse)> {
        let Owners::At(leader) = self.company().owners(name) else {
            return self.table(name).await?.whole_status(disk).await;
        };
        let node = leader.ok_or_else(|| moved(name))?;
        let asked = Remote { node: node.clone(), table: name.to_owned(), share: None }.work(Work::WholeStatus { disk });
        let (mut status, disk): (TableStatus, _) = asked.await?;
        status.shards.iter_mut().for_each(|shard| _ = shard.node.get_or_insert_with(|| node.address().into()));
        Ok((status, disk))
    }
}

pub(super) async fn answer(table: Arc<Table>, work: Work, mut exchange: Exchange) -> Result<()> {
    match work {
        Work::Unmerged => {
            let shards = table.shards.shards().iter().map(|shard| (shard.id(), shard.manifest()));
            let listed = shards.flat_map(|(id, manifest)| Vec::from_iter(manifest.generations().map(|it| (id, it))));
            exchange.send(&Unmerged::from_iter(listed)).await
        }
        Work::Needs => exchange.send(&table.maintainer.needs().await?).await,
        Work::LastApplied(producer) => exchange.send(&table.last_applied_here(&producer).await?).await,
        Work::Status => exchange.send(&table.status().await).await,
        Work::WholeStatus { disk } => exchange.send(&table.whole_status(disk).await?).await,
        job => {
            let running = Running::start(&table.runtimes.clone(), |progress| async move {
                table.shards.confirm_ownership().await?;
                match job {
                    Work::Merge(urge) => table.maintainer.merge_generations(urge, &progress).await,
                    Work::FollowMerge => table.maintainer.follow_merge(&progress).await,
                    Work::Rewrite => table.maintainer.rewrite_own(&progress).await,
                    Work::Verify => table.maintainer.verify(&progress).await,
                    _ => table.flush_here(&progress).await,
                }
            });
            exchange.send(&running.finish().await?).await
        }
    }
}
