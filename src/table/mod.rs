//! Which tables exist, and which shard owns a key.
//!
//! `Catalog` and `Table` are the whole engine as an adapter sees it.

mod alter;
mod backfill;
mod blobs;
mod catalog;
mod definition;
mod directory;
mod feed;
mod handover;
mod heal;
mod history;
mod jobs;
mod life_cycle;
mod names;
mod namespaces;
mod read;
mod rekey;
mod repair;
mod replica;
mod spread;
mod statements;
mod streams;
mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures::future::join_all;
use parking_lot::RwLock;

pub use self::backfill::Backfill;
pub use self::blobs::Upload;
pub use self::catalog::{Catalog, Found};
pub use self::definition::Definition;
pub use self::directory::{Elsewhere, Placement, Properties, RemoteCatalog, Site, location_of};
pub use self::feed::{ChangeBatch, ChangeReader, FeedRequest};
use self::handover::Seat;
pub use self::handover::{Paused, Writable};
pub use self::history::{At, VersionInfo};
pub use self::jobs::{Job, Running};
pub use self::life_cycle::{Files, Mode};
pub use self::names::{SEPARATOR, check_namespace};
pub use self::read::Reader;
use self::replica::Replica;
use self::spread::Others;
pub use self::spread::{Cluster, Exchange, Gathered, Lane, Messages, Node, Owners, Spread, moved};
pub use self::statements::MergeInsert;
pub use self::streams::StreamOptions;
pub use self::write::{Change, Merge, PATIENCE, Pending, Routed};
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::maintenance::{Maintainer, Partners};
use crate::query;
use crate::runtime::Runtimes;
use crate::schema::{FieldId, TableSchema};
use crate::segment::Segment;
pub use crate::shard::{Matched, Outcome, Rewrite, Test};
use crate::shard::{Settings, ShardSet, ShardStatus};

pub struct Table {
    name: String,
    shards: Arc<ShardSet>,
    /// Unless those are all.
    others: Option<Arc<Others>>,
    shard_column: Option<FieldId>,
    maintainer: Arc<Maintainer>,
    runtimes: Runtimes,
    budget: Budget,
    /// Held for reading while a write is queued, so that none is queued after this turns false.
    takes_writes: RwLock<bool>,
    seat: Arc<Seat>,
    /// It has been replaced, and the reads that still have it began while this node owned the shards.
    answers_for_good: AtomicBool,
    replica: Option<Arc<Replica>>,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct TableStatus {
    pub rows: u64,
    pub shards: Vec<ShardStatus>,
    pub base_version: u64,
    pub base_rows: u64,
    pub base_fragments: u64,
    pub replica_lag: Option<std::time::Duration>,
    pub error: Option<Error>,
}

impl TableStatus {
    pub fn merge_lag(&self) -> std::time::Duration {
        self.shards.iter().map(|shard| shard.merge_lag).max().unwrap_or_default()
    }
}

impl Table {
    /// Claims the shards that are this node's.
    async fn open(name: &str, base: Dataset, seat: Arc<Seat>, settings: Settings, runtimes: &Runtimes) -> Result<Self> {
        let may_spread = base.table_schema()?.blob_columns().is_empty();
        let (claim, prepared) = (seat.company.take(name, base.shard_ids().len(), may_spread).await?, base.version());
        let shards = ShardSet::open_buckets(base, claim.buckets.clone(), settings, runtimes).await?;
        seat.newest().inspect(|predecessor| shards.inherit_reads(&predecessor.shards));
        Self::over(name, shards, seat, prepared, runtimes).await
    }

    /// `prepared` is a base version that is known to be fit to read.
    async fn over(
        name: &str,
        shards: Arc<ShardSet>,
        seat: Arc<Seat>,
        prepared: u64,
        runtimes: &Runtimes,
    ) -> Result<Self> {
        let table = Self::new(name, shards, seat, runtimes);
        // Another program may have committed while the shards were being claimed.
        if table.shards.base().dataset().version() != prepared
            && let Err(error) = table.maintainer.refresh().await
        {
            table.close().await;
            return Err(error);
        }
        Ok(table)
    }

    fn new(name: &str, shards: Arc<ShardSet>, seat: Arc<Seat>, runtimes: &Runtimes) -> Self {
        let (others, shard_column) =
            (Others::beside(&shards, name, &seat.company), shards.base().dataset().shard_column());
        let partners = others.clone().map(|others| others as Arc<dyn Partners>);
        Self {
            name: name.to_owned(),
            maintainer: Maintainer::start(shards.clone(), seat.holds.clone(), partners, runtimes.clone()),
            others,
            runtimes: runtimes.clone(),
            budget: shards.base().dataset().store().budget().clone(),
            takes_writes: true.into(),
            answers_for_good: false.into(),
            seat,
            replica: None,
            shard_column,
            shards,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn schema(&self) -> &Arc<TableSchema> {
        self.shards.schema()
    }

    pub fn shards(&self) -> &Arc<ShardSet> {
        &self.shards
    }

    /// Those of the schema's indexes, in order, and then those of kinds that only stock Lance builds.
    pub fn index_names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.schema().indexes().iter().map(|spec| spec.name.clone()));
        for index in self.shards.base().dataset().indexes() {
            names.extend(Some(index.metadata.name.clone()).filter(|name| !names.contains(name)));
        }
        names
    }

    /// The key column that routes rows.
    pub fn shard_column(&self) -> Option<FieldId> {
        self.shard_column
    }

    /// Of this node's shards, and their part of the base table.
    pub async fn status(&self) -> TableStatus {
        let rows = async { query::count(self.view().await?, None, Arc::default()).await }.await;
        let (shards, base) = (self.shards.shards(), self.shards.base());
        TableStatus {
            rows: *rows.as_ref().unwrap_or(&0) as u64,
            shards: shards.iter().map(|shard| shard.status()).collect(),
            base_version: base.dataset().version(),
            base_rows: base.rows().count() as u64,
            base_fragments: base.dataset().manifest().fragments.len() as u64,
            replica_lag: self.replica.as_ref().map(|replica| replica.lag()),
            error: rows.err().or_else(|| self.failure()).or_else(|| self.replica.as_ref()?.error()),
        }
    }

    /// Why a shard has stopped or cannot flush, or else why maintenance is failing.
    fn failure(&self) -> Option<Error> {
        self.shards.shards().iter().find_map(|shard| shard.error()).or_else(|| self.maintainer.last_error())
    }

    pub async fn disk_use(&self) -> Result<std::collections::BTreeMap<&'static str, u64>> {
        self.maintainer.disk_use().await
    }

    /// Finishes the queued writes and gives the shards up. Whatever is not flushed stays in the WAL.
    async fn close(&self) {
        if self.replica.is_some() {
            return;
        }
        self.maintainer.stop().await;
        self.close_shards(|_| true).await;
    }

    async fn close_shards(&self, chosen: impl Fn(usize) -> bool) {
        let shards = self.shards.buckets().iter().zip(self.shards.shards()).filter(|(bucket, _)| chosen(**bucket));
        for closed in join_all(Vec::from_iter(shards.map(|(_, shard)| shard.close()))).await {
            if let Err(error) = closed {
                tracing::warn!(table = %self.name, %error, "a shard was not released");
            }
        }
    }
}
