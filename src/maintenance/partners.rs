//! What maintenance needs of the other nodes that hold shards of a table.
//!
//! Each node compacts its own shards' fragments. The leader merges the generations of all in one commit,
//! builds the indexes that are missing, and cleans up.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Report;
use super::merge::Source;
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::shard_manifest::ListedGeneration;
use crate::format::shard_paths::ShardPaths;
use crate::schema::TableSchema;
use crate::segment::StoredSegment;

/// Each shard's generations, oldest first.
pub type Unmerged = Vec<(Uuid, ListedGeneration)>;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Urge {
    /// Somebody waits for it, and it takes every shard's generations or fails.
    Asked,
    /// It keeps its distance from other commits, and leaves out the nodes that do not answer.
    Due,
}

/// What cleanup must spare for a node.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Needs {
    /// The version that it serves. It may move to any later one.
    pub served: u64,
    /// Those that its reads use.
    pub versions: Vec<u64>,
    /// A job of its has files that no version names yet.
    pub is_writing: bool,
}

#[async_trait]
pub trait Partners: Send + Sync {
    async fn merge_at_leader(&self, urge: Urge) -> Result<Report>;

    async fn unmerged(&self, urge: Urge) -> Result<Unmerged>;

    /// Has the nodes move to the newest version, which they would soon find by themselves.
    async fn announce_merge(&self);

    async fn needs(&self) -> Result<Vec<Needs>>;
}

/// Opens another node's generation. Its owner keeps it until the base table has it.
pub(super) async fn source(
    base: &Dataset,
    schema: &Arc<TableSchema>,
    shard: Uuid,
    listed: &ListedGeneration,
) -> Result<Source> {
    let root = ShardPaths::new(&base.mem_wal_root(), shard).root.join(listed.name.as_str());
    let dataset = Dataset::latest(base.store(), &root).await?;
    let dataset = dataset.ok_or_else(|| Error::damaged(&root, "the shard's manifest lists it, and it is missing"))?;
    let segment = StoredSegment::open(root.to_string(), Arc::new(dataset), schema.clone()).await?;
    Ok(Source { shard, number: listed.number, segment: Arc::new(segment), is_routed: true })
}
