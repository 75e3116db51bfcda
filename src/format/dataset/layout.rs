//! The names of a dataset's files.
//!
//! Each name that Pennon chooses shows that it is Pennon's. Cleanup can then tell what a failed job
//! of its own left behind from what another program has yet to commit.

use lance_table::format::{Fragment, IndexMetadata};
use object_store::path::Path;
use uuid::Uuid;

use crate::format::index::{IndexTarget, WrittenIndex};
use crate::runtime;
use crate::schema::{FieldId, IndexSpec, TableSchema};
use crate::store::Store;

pub const BLOBS: &str = "_blobs";
const BRANCHES: &str = "tree";
/// What a repair has set aside.
pub const DAMAGED: &str = "_damaged";
pub const DATA: &str = "data";
pub const DELETIONS: &str = "_deletions";
pub const INDEXES: &str = "_indices";
pub const KEY_INDEXES: &str = "_keys";
pub const TRANSACTIONS: &str = "_transactions";
pub const VERSIONS: &str = "_versions";
pub const MEM_WAL_SUFFIX: &str = "_mem_wal";

/// Ends the id of an index segment, and starts that of a deletion file.
const MARK: [u8; 4] = *b"penn";
const DATA_SUFFIX: &str = ".pennon.lance";
const BLOB_SUFFIX: &str = ".pennon.blob";

pub(super) fn mem_wal_root(root: &Path, dir_id: &str) -> Path {
    root.clone().join(if dir_id.is_empty() { MEM_WAL_SUFFIX.into() } else { format!("_{dir_id}{MEM_WAL_SUFFIX}") })
}

/// The root of another table within `root`, if `object` is one of that table's versions.
pub fn inner_table(root: &Path, object: &Path) -> Option<Path> {
    let parts = Vec::from_iter(object.prefix_match(root)?);
    let (top, depth) = (parts.first()?.as_ref(), parts.iter().position(|part| part.as_ref() == VERSIONS)?);
    // Branches and generations are datasets too, and part of the table.
    let is_own = depth == 0 || [BRANCHES, DAMAGED].contains(&top) || top.ends_with(MEM_WAL_SUFFIX);
    (!is_own).then(|| root.parts().chain(parts[..depth].iter().cloned()).collect())
}

/// A new name for a base table's data file. It records the shard that owns all its keys, if one does.
pub fn new_data_file(shard: Option<Uuid>) -> String {
    let shard = shard.map(|shard| format!(".{}", shard.simple())).unwrap_or_default();
    format!("{}{shard}{DATA_SUFFIX}", runtime::new_id().simple())
}

/// A new name for an object of blobs, as a descriptor gives it.
pub fn new_blob() -> String {
    format!("{BLOBS}/{}{BLOB_SUFFIX}", runtime::new_id().simple())
}

/// The shard that owns every key of a base fragment, if one is known to.
pub fn shard_of(fragment: &Fragment) -> Option<Uuid> {
    // Another program's file may hold other keys. Further files of ours hold other columns.
    let file = fragment.files.first().filter(|_| fragment.files.iter().all(|file| is_ours(DATA, &file.path)))?;
    let (_, shard) = file.path.strip_suffix(DATA_SUFFIX)?.split_once('.')?;
    shard.parse().ok()
}

pub fn generation_key_index(root: &Path) -> Path {
    root.clone().join("_pk_index")
}

/// Named after the files that hold the key, so that it cannot outlive a rewrite of those columns.
pub fn key_index(root: &Path, fragment: &Fragment, key: &[FieldId]) -> Path {
    let holder = |column| fragment.files.iter().find(|file| file.fields.contains(column)).map_or("", |file| &file.path);
    let holders: Vec<_> = key.iter().map(|column| format!("{column}:{}", holder(column))).collect();
    let id = Uuid::new_v5(&Uuid::NAMESPACE_URL, holders.join("/").as_bytes());
    root.clone().join(KEY_INDEXES).join(id.to_string())
}

pub fn index_folder(root: &Path, id: Uuid) -> Path {
    root.clone().join(INDEXES).join(id.to_string())
}

pub fn new_index_id() -> Uuid {
    let mut id = runtime::new_id().into_bytes();
    id[12..].copy_from_slice(&MARK);
    Uuid::from_bytes(id)
}

pub fn is_our_index(id: Uuid) -> bool {
    id.as_bytes().ends_with(&MARK)
}

/// A deletion file's id holds the checksum of its bytes, since the format has no other place for one.
pub(super) fn deletion_id(bytes: &[u8]) -> u64 {
    u64::from(u32::from_be_bytes(MARK)) << 32 | u64::from(crc32fast::hash(bytes))
}

pub(super) fn is_our_deletion(id: u64) -> bool {
    id.to_be_bytes().starts_with(&MARK)
}

/// Whether Pennon wrote `name`, a file or folder directly in the dataset's folder `kind`.
pub fn is_ours(kind: &str, name: &str) -> bool {
    match kind {
        BLOBS => name.ends_with(BLOB_SUFFIX),
        DATA => name.ends_with(DATA_SUFFIX),
        DELETIONS => name.rsplit(['-', '.']).nth(1).and_then(|id| id.parse().ok()).is_some_and(is_our_deletion),
        INDEXES => name.parse().is_ok_and(is_our_index),
        _ => kind == KEY_INDEXES,
    }
}

/// An index segment that no manifest lists yet.
pub struct NewIndex {
    id: Uuid,
    pub target: IndexTarget,
}

impl NewIndex {
    pub fn new(store: &Store, root: &Path, schema: &TableSchema, spec: &IndexSpec) -> Self {
        let id = new_index_id();
        let column_type = schema.arrow().field(schema.position(spec.column)).data_type().clone();
        let folder = index_folder(root, id);
        Self { id, target: IndexTarget { store: store.clone(), folder, spec: spec.clone(), column_type } }
    }

    /// Its entry in a manifest, which the commit stamps with a version.
    pub fn entry(self, written: WrittenIndex, fragments: impl IntoIterator<Item = u32>) -> IndexMetadata {
        IndexMetadata {
            uuid: self.id,
            fields: vec![self.target.spec.column],
            covering_fields: Vec::new(),
            name: self.target.spec.name,
            dataset_version: 1,
            fragment_bitmap: Some(fragments.into_iter().collect()),
            index_details: Some(written.details.into()),
            index_version: written.version,
            created_at: Some(runtime::now()),
            base_id: None,
            files: Some(written.files),
        }
    }
}
