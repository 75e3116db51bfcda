//! Removes the objects of a shard that nothing needs.
//!
//! Everything here follows from one durable manifest, and stays true under later ones, so even an
//! owner that has been fenced removes nothing that its successor needs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak};

use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;

use super::manifests;
use super::notes::NoteFile;
use crate::error::{Error, Result};
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::{Numbered, ShardPaths};
use crate::format::wal::is_stored_fence;
use crate::segment::StoredSegment;
use crate::store::Store;

/// An entry whose rows were all skipped is as small as a fence, and must be read. Merges wait for that, so it has to
/// go much faster than the shards together write them.
const CHECKED_AT_ONCE: usize = 64;

/// What collection has to spare, and what it remembers so as to read each kept object once.
#[derive(Default)]
pub(super) struct Kept {
    generations: Mutex<Vec<(Path, Weak<StoredSegment>)>>,
    note_files: Mutex<Vec<Weak<NoteFile>>>,
    /// Files of notes that a manifest may come to list, or may list without our knowing.
    unlisted: Mutex<HashSet<Path>>,
    /// The WAL is collected up to here.
    wal_position: Mutex<u64>,
    /// By manifest version.
    epochs: Mutex<HashMap<u64, u64>>,
}

impl Kept {
    /// A retired generation stays until the last read of it has ended.
    pub fn keep_while_read(&self, segment: &Arc<StoredSegment>) {
        self.generations.lock().push((segment.dataset().root().clone(), Arc::downgrade(segment)));
    }

    pub fn inherit_reads(&self, old: &Self) {
        self.generations.lock().extend(old.generations.lock().iter().cloned());
    }

    pub fn keep_notes_while_read(&self, file: &Arc<NoteFile>) {
        self.note_files.lock().push(Arc::downgrade(file));
    }

    pub fn keep_until_listed(&self, notes: &Path) {
        self.unlisted.lock().insert(notes.clone());
    }

    /// The file is in the shard's layers, or never will be.
    pub fn listed(&self, notes: &Path) {
        self.unlisted.lock().remove(notes);
    }

    fn needs_notes(&self, path: &Path) -> bool {
        let is_unlisted = self.unlisted.lock().contains(path);
        let mut files = self.note_files.lock();
        files.retain(|file| file.strong_count() > 0);
        is_unlisted || files.iter().filter_map(Weak::upgrade).any(|file| file.path == *path)
    }

    /// Whether a read has the generation in this folder, or one below it.
    pub fn is_read(&self, root: &Path) -> bool {
        let mut generations = self.generations.lock();
        generations.retain(|(_, segment)| segment.strong_count() > 0);
        generations.iter().any(|(kept, _)| kept.prefix_matches(root))
    }
}

/// Spares the WAL entries after `unwanted` too. Returns the bytes removed.
pub(super) async fn collect(
    store: &Store,
    paths: &ShardPaths,
    manifest: &ShardManifest,
    unwanted: u64,
    kept: &Kept,
) -> Result<u64> {
    Ok(collect_wal(store, paths, manifest.flushed_position().min(unwanted), kept).await?
        + collect_notes(store, paths, manifest, kept).await?
        + collect_generations(store, paths, manifest, kept).await?
        + collect_manifests(store, paths, manifest, kept).await?)
}

async fn list(store: &Store, objects: &Numbered) -> Result<BTreeMap<u64, ObjectMeta>> {
    let listed = store.list(&objects.folder).await?;
    Ok(listed.into_iter().filter_map(|object| Some((objects.number(&object.location)?, object))).collect())
}

/// Fences stay: each is what stops a writer that stalled before it.
async fn collect_wal(store: &Store, paths: &ShardPaths, flushed: u64, kept: &Kept) -> Result<u64> {
    let collected = *kept.wal_position.lock();
    if collected >= flushed {
        return Ok(0);
    }
    let entries = list(store, &paths.wal).await?;
    let checks = Vec::from_iter(entries.range(collected + 1..=flushed).map(|(_, entry)| entry.clone()));
    let checks = stream::iter(checks).map(|entry| unless_fence(store, entry)).buffered(CHECKED_AT_ONCE);
    let doomed = checks.try_collect::<Vec<_>>().await?.into_iter().flatten().collect::<Vec<_>>();
    let bytes = store.delete(doomed).await?;
    *kept.wal_position.lock() = flushed;
    Ok(bytes)
}

async fn unless_fence(store: &Store, entry: ObjectMeta) -> Result<Option<ObjectMeta>> {
    match is_stored_fence(store, &entry).await {
        Ok(false) => Ok(Some(entry)),
        // A damaged entry this small may have been a fence.
        Ok(true) | Err(Error::Damaged { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Only this owner can come to list a file that its manifest does not, unless a later epoch wrote it.
async fn collect_notes(store: &Store, paths: &ShardPaths, manifest: &ShardManifest, kept: &Kept) -> Result<u64> {
    let mut doomed = store.list(&paths.notes).await?;
    doomed.retain(|object| {
        let name = object.location.filename().unwrap_or_default();
        ShardPaths::notes_epoch(name).is_some_and(|epoch| epoch <= manifest.epoch())
            && !manifest.note_files().iter().any(|listed| listed.name == name)
            && !kept.needs_notes(&object.location)
    });
    if doomed.is_empty() {
        return Ok(0);
    }
    store.cache().forget(|path| doomed.iter().any(|object| object.location == *path));
    store.delete(doomed).await
}

/// A generation is garbage once a manifest has passed its number without listing it.
async fn collect_generations(store: &Store, paths: &ShardPaths, manifest: &ShardManifest, kept: &Kept) -> Result<u64> {
    let mut bytes = 0;
    for root in store.folders(&paths.root).await? {
        let name = root.filename().unwrap_or_default();
        if ShardPaths::generation_number(name).is_some_and(|number| number < manifest.next_generation())
            && !manifest.generations().any(|listed| listed.name == name)
            && !kept.is_read(&root)
        {
            store.cache().forget(|path| path.prefix_matches(&root));
            bytes += store.delete_folder(&root).await?;
        }
    }
    Ok(bytes)
}

/// The first and last manifest of each epoch stay, for the reason given in `manifests`.
async fn collect_manifests(store: &Store, paths: &ShardPaths, current: &ShardManifest, kept: &Kept) -> Result<u64> {
    let mut versions = Vec::new();
    for (&version, object) in list(store, &paths.manifests).await?.range(..=current.version()) {
        let known = kept.epochs.lock().get(&version).copied();
        let epoch = match known {
            Some(epoch) => Some(epoch),
            None => manifests::read(store, paths, version).await?.map(|manifest| manifest.epoch()),
        };
        versions.extend(epoch.map(|epoch| (version, epoch, object.clone())));
    }
    *kept.epochs.lock() = versions.iter().map(|(version, epoch, _)| (*version, *epoch)).collect();
    let inner = versions.windows(3).filter(|run| run[0].1 == run[1].1 && run[1].1 == run[2].1);
    let doomed: Vec<_> = inner.map(|run| run[1].2.clone()).collect();
    if doomed.is_empty() {
        return Ok(0);
    }
    // Stock Lance probes upwards from the hinted version, and would stop at the gap.
    store.put(&paths.version_hint(), format!(r#"{{"version":{}}}"#, current.version())).await?;
    store.delete(doomed).await
}
