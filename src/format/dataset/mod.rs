//! STUB. One version of a Lance dataset: the base table, or a generation.
#![allow(unused)]
use std::sync::Arc;
use lance_table::format::{Fragment, Manifest};
use object_store::path::Path;
use uuid::Uuid;
use super::index::StoredIndex;
use crate::{error::Result, index::Bits, schema::TableSchema, store::Store};
#[derive(Debug)]
pub struct Dataset;
impl Dataset {
    /// The newest version at `root`, if a dataset is there.
    pub async fn latest(store: &Store, root: &Path) -> Result<Option<Self>> { todo!() }
    pub fn store(&self) -> &Store { todo!() }
    pub fn root(&self) -> &Path { todo!() }
    pub fn version(&self) -> u64 { todo!() }
    pub fn manifest(&self) -> &Arc<Manifest> { todo!() }
    /// Index segments, without the system ones.
    pub fn indexes(&self) -> &[Arc<StoredIndex>] { todo!() }
    /// The rows of a fragment that its deletion file leaves. Cached, so versions that share the file share the `Arc`.
    pub async fn undeleted(&self, fragment: &Fragment) -> Result<Arc<Bits>> { todo!() }
    /// Where a fragment's key index is: `_pk_index` for a generation, a folder of Pennon's own for the base table.
    pub fn key_index(&self, fragment: &Fragment) -> Path { todo!() }

    // The base table alone:
    /// Commits version 1 of an empty table, with its MemWAL index, sharding spec and Pennon's settings.
    pub async fn create(store: &Store, root: &Path, schema: &TableSchema, shards: u32) -> Result<Self> { todo!() }
    /// The columns, key and index specs.
    pub fn table_schema(&self) -> Result<TableSchema> { todo!() }
    /// The folder of the shards: `_mem_wal` or `_<dir_id>_mem_wal`.
    pub fn mem_wal_root(&self) -> Path { todo!() }
    /// Shard n takes bucket n of the first key column.
    pub fn shard_ids(&self) -> Vec<Uuid> { todo!() }
    /// The last generation of a shard that this version holds, or 0.
    pub fn merged_generation(&self, shard: Uuid) -> u64 { todo!() }
    pub fn file_version(&self) -> super::file::FileVersion { todo!() }
}
