//! One version of a Lance dataset: the base table, or a generation.
//!
//! Manifests are built here rather than by Lance's commit path, which would rebase a commit onto
//! a version whose keys it never resolved, drop what it does not know of the MemWAL index, and
//! need one commit for rows and another for their indexes.

mod commit;
mod create;
mod deletions;
mod history;
pub mod layout;
mod manifest_file;
mod mem_wal;
mod purge;
mod settings;
mod sharding;
mod soundness;
mod streams;
mod support;
mod tags;
#[cfg(test)]
mod tests;
mod versions;

use std::sync::Arc;

use lance_table::format::{Fragment, IndexMetadata, Manifest};
use lance_table::io::commit::ManifestNamingScheme;
use lance_table::system_index::frag_reuse::FRAG_REUSE_INDEX_NAME;
use lance_table::system_index::is_system_index;
use object_store::path::Path;
use roaring::RoaringBitmap;
use uuid::Uuid;

pub use commit::Edit;
pub use deletions::write_deletions;
pub use mem_wal::MAX_SHARDS;
pub use settings::{Column, DEFAULT_RETENTION, Settings, State};
pub use sharding::{Retired, Sharding};
pub use streams::{Feed, Streams};
pub use tags::Tag;
pub use versions::{Version, list_versions};

use self::manifest_file::ManifestFile;
use self::mem_wal::MemWal;
use super::file::FileVersion;
use super::index::StoredIndex;
use crate::error::{Error, Result};
use crate::schema::{FieldId, TOMBSTONE, TableSchema};
use crate::store::Store;

#[derive(Debug, Clone)]
pub struct Dataset {
    store: Store,
    root: Path,
    naming: ManifestNamingScheme,
    file: ManifestFile,
    indexes: Vec<Arc<StoredIndex>>,
    mem_wal: Option<MemWal>,
    settings: Option<Settings>,
}

impl Dataset {
    fn new(store: &Store, root: &Path, naming: ManifestNamingScheme, file: ManifestFile) -> Result<Self> {
        let path = naming.manifest_path(root, file.manifest.version);
        soundness::check(&path, &file.manifest)?;
        let damaged = |reason| Error::damaged(&path, reason);
        // A compaction with `defer_index_remap` leaves the segments before it pointing at rows that have moved.
        let remap = file.indexes.iter().find(|index| index.name == FRAG_REUSE_INDEX_NAME);
        let is_current =
            |index: &IndexMetadata| remap.is_none_or(|remap| index.dataset_version > remap.dataset_version);
        let stored = |metadata: &IndexMetadata| Arc::new(stored_index(store, root, metadata));
        Ok(Self {
            store: store.clone(),
            root: root.clone(),
            naming,
            indexes: file
                .indexes
                .iter()
                .filter(|index| !is_system_index(index) && is_current(index) && !is_untrained(index))
                .map(stored)
                .collect(),
            mem_wal: MemWal::find(&file.indexes).map_err(damaged)?,
            settings: Settings::find(&file.manifest.config).map_err(damaged)?,
            file,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn version(&self) -> u64 {
        self.manifest().version
    }

    pub fn manifest(&self) -> &Arc<Manifest> {
        &self.file.manifest
    }

    pub fn manifest_path(&self) -> Path {
        self.naming.manifest_path(&self.root, self.version())
    }

    /// In ascending order of id.
    pub fn fragments(&self) -> &[Fragment] {
        &self.manifest().fragments
    }

    /// The size of the data files, as far as the manifest records it.
    pub fn data_bytes(&self) -> u64 {
        let files = self.fragments().iter().flat_map(|fragment| &fragment.files);
        files.filter_map(|file| file.file_size_bytes.get()).map(u64::from).sum()
    }

    pub fn fragment(&self, id: u32) -> Option<&Fragment> {
        let fragments = self.fragments();
        fragments.binary_search_by_key(&id.into(), |fragment| fragment.id).ok().map(|at| &fragments[at])
    }

    /// No fragment has had this id or a higher one, and none is reserved.
    pub fn next_fragment_id(&self) -> u32 {
        self.manifest().max_fragment_id().map_or(0, |id| id as u32 + 1)
    }

    /// The index segments that can be searched, which leaves out the system ones.
    pub fn indexes(&self) -> &[Arc<StoredIndex>] {
        &self.indexes
    }

    /// Every entry of the manifest's index list.
    pub fn listed_indexes(&self) -> &[IndexMetadata] {
        &self.file.indexes
    }

    /// The files of an entry in that list.
    pub fn stored_index(&self, metadata: &IndexMetadata) -> StoredIndex {
        stored_index(&self.store, &self.root, metadata)
    }

    /// The fragments that no searchable segment of the named index covers.
    pub fn unindexed(&self, name: &str) -> RoaringBitmap {
        uncovered(self.fragments(), self.indexes.iter().map(|index| &index.metadata), name)
    }

    /// Where a fragment's key index is: `_pk_index` for a generation, a folder of Pennon's own for the base table.
    pub fn key_index(&self, fragment: &Fragment) -> Path {
        let schema = &self.manifest().schema;
        if schema.fields.last().is_some_and(|field| field.name == TOMBSTONE) {
            return layout::generation_key_index(&self.root);
        }
        let key: Vec<_> = schema.unenforced_primary_key().iter().map(|field| field.id).collect();
        layout::key_index(&self.root, fragment, &key)
    }

    pub fn file_version(&self) -> FileVersion {
        self.manifest().data_storage_format.version
    }

    /// What Pennon records about a base table that it created or adopted.
    pub fn settings(&self) -> Option<&Settings> {
        self.settings.as_ref()
    }

    pub fn state(&self) -> Option<State> {
        Some(self.settings()?.state)
    }

    pub fn is_dropped(&self) -> bool {
        matches!(self.state(), Some(State::Released | State::Purging))
    }

    /// Differs between tables that have had the same name.
    pub fn incarnation(&self) -> Option<&str> {
        Some(&self.settings()?.incarnation)
    }

    /// The columns, key and index specs of a base table.
    pub fn table_schema(&self) -> Result<TableSchema> {
        self.check_supported()?;
        let schema = &self.manifest().schema;
        let mut indexes = self.settings().map(|settings| settings.indexes.clone()).unwrap_or_default();
        indexes.retain(|index| schema.fields.iter().any(|field| field.id == index.column));
        Ok(TableSchema::new(schema.clone(), indexes))
    }

    /// What pylance 15 puts in the name of the shards' folder. Lance 14 drops it from the MemWAL index.
    pub fn dir_id(&self) -> &str {
        let recorded = self.settings().map(|settings| settings.dir_id.as_str());
        recorded.or(self.mem_wal.as_ref().map(MemWal::dir_id)).unwrap_or_default()
    }

    /// The folder of the shards: `_mem_wal` or `_<dir_id>_mem_wal`.
    pub fn mem_wal_root(&self) -> Path {
        layout::mem_wal_root(&self.root, self.dir_id())
    }

    pub fn is_adopted(&self) -> bool {
        self.settings().is_some_and(|settings| settings.adopted)
    }

    /// The key column that routes rows, unless the table has no key.
    pub fn shard_column(&self) -> Option<FieldId> {
        self.settings()?.shard_by
    }

    /// The last generation of a shard that this version holds, or 0.
    pub fn merged_generation(&self, shard: Uuid) -> u64 {
        self.mem_wal.as_ref().map_or(0, |mem_wal| mem_wal.merged_generation(shard))
    }

    /// The column and the number of buckets, if the MemWAL index routes rows by bucket.
    pub fn bucketing(&self) -> Option<(FieldId, u32)> {
        self.mem_wal.as_ref()?.bucketing()
    }

    pub fn has_mem_wal(&self) -> bool {
        self.mem_wal.is_some()
    }

    /// Whether the MemWAL index is as the settings say. Another program's commit can remove or change it.
    pub fn has_intact_mem_wal(&self) -> bool {
        self.mem_wal.as_ref().is_some_and(|mem_wal| mem_wal.dir_id() == self.dir_id())
    }
}

fn stored_index(store: &Store, root: &Path, metadata: &IndexMetadata) -> StoredIndex {
    StoredIndex { store: store.clone(), folder: layout::index_folder(root, metadata.uuid), metadata: metadata.clone() }
}

fn uncovered<'a>(
    fragments: &[Fragment],
    indexes: impl Iterator<Item = &'a IndexMetadata>,
    name: &str,
) -> RoaringBitmap {
    let all: RoaringBitmap = fragments.iter().map(|fragment| fragment.id as u32).collect();
    let segments = indexes.filter(|index| index.name == name).filter_map(|index| index.fragment_bitmap.as_ref());
    segments.fold(all, |left, covered| left - covered)
}

/// The rows in a fragment's files, deleted or not. Lance leaves the number out only where it is 0.
pub fn physical_rows(fragment: &Fragment) -> u32 {
    fragment.physical_rows.unwrap_or(0) as u32
}

/// Whether this entry only declares an index, as Lance's `train=False` does. It has no files to open.
pub fn is_untrained(index: &IndexMetadata) -> bool {
    index.files.is_none() && index.fragment_bitmap.as_ref().is_some_and(RoaringBitmap::is_empty)
}
