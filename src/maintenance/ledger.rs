//! Which versions of the base table refer to which of its files.
//!
//! A week of history can be 100,000 manifests. The ledger reads each once in the life of the
//! process, and keeps sixteen bytes for each file.

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use lance_core::datatypes::Schema;
use lance_table::format::Fragment;
use lance_table::io::deletion::deletion_file_path;
use object_store::path::Path;

use crate::error::Result;
use crate::format::dataset::{Dataset, layout};
use crate::schema::FieldId;

const PARALLEL_READS: usize = 8;

/// A file or a folder of files that a manifest names as one: the folder of the table that it lies
/// directly in, and its name there.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Entry {
    pub kind: String,
    pub name: String,
}

impl Entry {
    /// The entry that an object is, or lies in.
    pub fn of(root: &Path, object: &Path) -> Option<Self> {
        let mut parts = object.prefix_match(root)?;
        let (kind, name) = (parts.next()?.as_ref().to_owned(), parts.next()?.as_ref().to_owned());
        // A data file's blobs lie in a folder named after it.
        let is_blob = kind == layout::DATA && parts.next().is_some();
        Some(Self { name: if is_blob { format!("{name}.lance") } else { name }, kind })
    }

    pub fn is_ours(&self) -> bool {
        layout::is_ours(&self.kind, &self.name)
    }
}

/// What one version refers to.
pub(super) fn entries(dataset: &Dataset) -> Vec<Entry> {
    let (root, mut paths) = (dataset.root(), Vec::new());
    for fragment in dataset.fragments() {
        paths.extend(fragment.referenced_lance_files().map(|file| crate::format::file::data_path(root, file)));
        paths.extend(fragment.deletion_file.iter().map(|file| deletion_file_path(root, fragment.id, file)));
        paths.push(dataset.key_index(fragment));
    }
    paths.extend(dataset.listed_indexes().iter().map(|index| layout::index_folder(root, index.uuid)));
    let transaction = dataset.manifest().transaction_file.as_deref();
    paths.extend(transaction.map(|name| root.clone().join(layout::TRANSACTIONS).join(name)));
    paths.iter().filter_map(|path| Entry::of(root, path)).collect()
}

#[derive(Default)]
pub(super) struct Ledger {
    hasher: foldhash::quality::RandomState,
    /// By the hash of an entry. A collision could only keep a file for longer.
    last_use: HashMap<u64, u64>,
    read_through: u64,
    /// Each blob column of each data file: the file as a fragment of its own, and that column.
    blob_files: BTreeMap<(Entry, FieldId), (Fragment, Arc<Schema>)>,
}

impl Ledger {
    /// Reads those of `versions`, in ascending order, that it has not read before.
    pub async fn read(&mut self, dataset: &Dataset, versions: Vec<u64>) -> Result<()> {
        let read_through = self.read_through;
        let unread = stream::iter(versions.into_iter().filter(move |&version| version > read_through));
        let mut reads = unread.map(|version| dataset.at(version)).buffered(PARALLEL_READS).boxed();
        while let Some(found) = reads.try_next().await? {
            let Some(version) = found else { continue };
            for entry in entries(&version) {
                self.last_use.insert(self.hasher.hash_one(&entry), version.version());
            }
            self.note_blob_files(&version);
            self.read_through = version.version();
        }
        Ok(())
    }

    /// Each column is noted by itself, since a restore can bring back one that the file's oldest version has dropped.
    fn note_blob_files(&mut self, version: &Dataset) {
        let root = version.root();
        for field in version.manifest().schema.fields.iter().filter(|field| field.is_blob()) {
            let mut column = Schema { fields: vec![field.clone()], metadata: HashMap::new() };
            column.fields[0].unloaded_mut();
            let column = Arc::new(column);
            for fragment in version.fragments() {
                for file in fragment.files.iter().filter(|file| file.fields.contains(&field.id)) {
                    let alone = || (Fragment { files: vec![file.clone()], ..fragment.clone() }, column.clone());
                    if let Some(entry) = Entry::of(root, &crate::format::file::data_path(root, file)) {
                        self.blob_files.entry((entry, field.id)).or_insert_with(alone);
                    }
                }
            }
        }
    }

    /// Those that were in use last come first.
    pub fn blob_files(&self) -> Vec<&(Fragment, Arc<Schema>)> {
        let mut files = Vec::from_iter(&self.blob_files);
        files.sort_by_key(|((entry, _), _)| std::cmp::Reverse(self.last_use(entry)));
        files.into_iter().map(|(_, file)| file).collect()
    }

    /// `keep` is asked about each file, and the last version that refers to it.
    pub fn keep_blob_files(&mut self, keep: impl Fn(&Entry, u64) -> bool) {
        let last_use = |entry: &Entry| self.last_use.get(&self.hasher.hash_one(entry)).copied();
        self.blob_files.retain(|(entry, _), _| last_use(entry).is_some_and(|last_use| keep(entry, last_use)));
    }

    /// The newest version known to refer to an entry.
    pub fn last_use(&self, entry: &Entry) -> Option<u64> {
        self.last_use.get(&self.hasher.hash_one(entry)).copied()
    }

    pub fn forget(&mut self, entry: &Entry) {
        self.last_use.remove(&self.hasher.hash_one(entry));
    }
}
