//! A table's versions and tags, and the way back to one.
//!
//! A version is one of the base table, so it lacks the writes that were not yet merged when it was made.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use object_store::ObjectMeta;

use super::{Catalog, Table};
use crate::error::{Error, Result};
use crate::format::dataset::{Tag, Version, list_versions};
use crate::maintenance::Progress;
use crate::segment::StoredSegment;

/// A point in a table's history.
#[derive(Debug, Clone, PartialEq)]
pub enum At {
    Version(u64),
    Tag(String),
    /// The present, with every write that has been acknowledged, even on a replica.
    Fresh,
}

#[derive(Debug, Clone)]
pub struct VersionInfo {
    pub version: u64,
    pub time: DateTime<Utc>,
    pub manifest: ObjectMeta,
}

impl Table {
    /// Oldest first.
    pub async fn versions(&self) -> Result<Vec<VersionInfo>> {
        let base = self.shards.base();
        let versions = list_versions(base.dataset().store(), base.dataset().root()).await?;
        let info =
            |Version { number, object }| VersionInfo { version: number, time: object.last_modified, manifest: object };
        Ok(versions.into_iter().map(info).collect())
    }

    /// Merges every acknowledged write, and returns a version that holds them.
    pub async fn checkpoint(self: &Arc<Self>) -> Result<u64> {
        Ok(self.merged().await?.dataset().version())
    }

    /// Names a version, by default one with every acknowledged write, and keeps it from cleanup.
    pub async fn tag(self: &Arc<Self>, name: &str, version: Option<u64>, replace: bool) -> Result<u64> {
        let base = if version.is_some() { self.shards.base() } else { self.merged().await? };
        let version = version.unwrap_or(base.dataset().version());
        self.seat.holds.tag(base.dataset(), version, name, replace).await?;
        Ok(version)
    }

    /// By name.
    pub async fn tags(&self) -> Result<Vec<Tag>> {
        self.shards.base().dataset().tags().await
    }

    pub async fn delete_tag(&self, name: &str) -> Result<()> {
        self.shards.base().dataset().delete_tag(name).await
    }

    /// Cleanup leaves a version alone while its segment is held.
    pub(super) async fn past(&self, at: &At) -> Result<Arc<StoredSegment>> {
        let base = self.shards.base();
        let version = match at {
            At::Version(version) => *version,
            At::Tag(name) => base.dataset().tagged_version(name).await?,
            At::Fresh => return Err(Error::invalid("name a version or a tag")),
        };
        self.seat.holds.open(base.dataset(), version).await
    }

    async fn merged(self: &Arc<Self>) -> Result<Arc<StoredSegment>> {
        let merge = |table: Arc<Self>| async move {
            table.merge_all(&Progress::default()).await?;
            Ok(table.shards.base())
        };
        let table = self.clone();
        self.runtimes.background.spawn(async move { table.across_handovers(merge).await }).await?
    }
}

impl Catalog {
    /// Makes the table what it was, in a new version, whose number it returns. What it is now stays in the one before.
    pub async fn restore(self: &Arc<Self>, name: &str, at: At) -> Result<u64> {
        let (catalog, table) = (self.clone(), self.table(name).await?);
        let restore = async move {
            let past = table.past(&at).await?;
            let changing = table.begin_change().await?;
            let schema = changing.table.maintainer.check_restore(&past).await?;
            let paused = changing.pause(&catalog, None, &Progress::default()).await?;
            let restored = paused.table().maintainer.restore(past.dataset(), &schema).await;
            Ok(paused.conclude(restored).await?.shards.base().dataset().version())
        };
        self.runtimes().background.spawn(restore).await?
    }
}
