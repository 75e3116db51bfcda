//! What a table's bytes in the store are for.

use std::collections::{BTreeMap, HashSet};

use futures::TryStreamExt;

use super::ledger::{Entry, entries};
use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::format::dataset::layout::{
    BLOBS, DATA, DELETIONS, INDEXES, KEY_INDEXES, MEM_WAL_SUFFIX, TRANSACTIONS, VERSIONS,
};

/// `history` is whatever the newest version does not need: older ones, and files never committed.
pub(super) async fn measure(dataset: &Dataset) -> Result<BTreeMap<&'static str, u64>> {
    let (root, manifest) = (dataset.root(), dataset.manifest_path());
    let current: HashSet<_> = entries(dataset).into_iter().collect();
    let mut bytes =
        BTreeMap::from(["data", "indexes", "history", "generations", "wal", "metadata"].map(|kind| (kind, 0)));
    let mut objects = dataset.store().objects().list(Some(root));
    while let Some(object) = objects.try_next().await? {
        let entry = Entry::of(root, &object.location);
        let is_current = entry.as_ref().is_some_and(|entry| current.contains(entry)) || object.location == manifest;
        let kind = match entry.as_ref().map_or("", |entry| &entry.kind) {
            DATA | DELETIONS | INDEXES | KEY_INDEXES | TRANSACTIONS | VERSIONS if !is_current => "history",
            DATA | DELETIONS => "data",
            BLOBS => "blobs",
            INDEXES | KEY_INDEXES => "indexes",
            shards if shards.ends_with(MEM_WAL_SUFFIX) => {
                match object.location.parts().nth(root.parts().count() + 2).as_ref().map(AsRef::as_ref) {
                    Some("wal") => "wal",
                    Some("manifest" | "notes") => "metadata",
                    _ => "generations",
                }
            }
            _ => "metadata",
        };
        *bytes.entry(kind).or_default() += object.size;
    }
    Ok(bytes)
}
