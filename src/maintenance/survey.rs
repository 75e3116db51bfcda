//! Finds a table's damaged objects, for `verify` to report and for `repair` to mend.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use lance_table::format::{Fragment, IndexMetadata};
use object_store::path::Path;
use uuid::Uuid;

use super::{Progress, keys};
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Version, layout, list_versions, physical_rows};
use crate::format::file::{self, FragmentReader, Reuse, data_path};
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::{Numbered, ShardPaths};
use crate::format::wal::WalCodec;
use crate::index::Bits;
use crate::schema::TableSchema;
use crate::store::Store;

const PARALLEL_MANIFESTS: usize = 16;

/// What a dataset's file is for, by the id of its fragment or index segment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Part {
    Data(u64),
    Deletions(u64),
    Keys(u64),
    Index(Uuid),
}

/// Each error is `Error::Damaged`, and so names its object.
pub(super) type Damage<T> = Vec<(T, Error)>;

pub(super) struct Survey<'a> {
    /// With a cache of its own, since the node's would hide what has happened to a file since.
    pub store: Store,
    pub progress: &'a Progress,
}

/// Gives damage as a value. Any other error, such as a newer format or a failing store, says nothing against the object.
pub(super) fn judge<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(Error::Damaged { .. }) | Ok(_) => Ok(outcome),
        Err(error) => Err(error),
    }
}

pub(super) fn missing(path: &Path) -> Error {
    Error::damaged(path, "it is missing")
}

impl<'a> Survey<'a> {
    pub fn new(store: &Store, progress: &'a Progress) -> Self {
        Self { store: Store::new(store.objects().clone(), Budget::new(store.budget().job_bytes())), progress }
    }

    /// The newest sound version, and those whose manifests are damaged.
    pub async fn versions(&self, root: &Path) -> Result<(Option<Dataset>, Damage<Version>)> {
        let (mut newest, mut damage) = (None, Damage::new());
        let read = |version: Version| async move { (Dataset::listed(&self.store, root, &version).await, version) };
        let mut versions = stream::iter(list_versions(&self.store, root).await?).map(read).buffered(PARALLEL_MANIFESTS);
        while let Some((dataset, version)) = versions.next().await {
            match judge(dataset)? {
                Ok(dataset) => newest = dataset.or(newest),
                Err(error) => damage.push((version, error)),
            }
        }
        Ok((newest, damage))
    }

    /// Reads every file that one version refers to.
    pub async fn files(&self, dataset: &Dataset) -> Result<Damage<Part>> {
        let has_key = !dataset.manifest().schema.unenforced_primary_key().is_empty();
        let mut damage = Damage::new();
        let mut note = |part, outcome: Result<()>| {
            judge(outcome).map(|outcome| damage.extend(outcome.err().map(|error| (part, error))))
        };
        for fragment in dataset.fragments() {
            let mut is_unchecked = false;
            for data in &fragment.files {
                let size = data.file_size_bytes.get().map(u64::from);
                let checked = self.lance_file(&data_path(dataset.root(), data), size).await;
                is_unchecked |= matches!(checked, Ok(false));
                note(Part::Data(fragment.id), checked.map(drop))?;
            }
            if is_unchecked {
                note(Part::Data(fragment.id), decode(dataset, fragment).await)?;
            }
            note(Part::Deletions(fragment.id), dataset.verify_deletions(fragment).await)?;
            for name in keys::KEY_INDEX_FILES.into_iter().filter(|_| has_key) {
                let checked = self.lance_file(&dataset.key_index(fragment).join(name), None).await;
                note(Part::Keys(fragment.id), checked.map(drop))?;
            }
        }
        for index in dataset.listed_indexes() {
            for outcome in self.index_files(dataset, index).await {
                note(Part::Index(index.uuid), outcome)?;
            }
        }
        Ok(damage)
    }

    /// A shard's newest sound manifest, and the versions that are damaged.
    pub async fn shard_manifests(&self, paths: &ShardPaths) -> Result<(Option<ShardManifest>, Damage<u64>)> {
        let (mut newest, mut damage) = (None, Damage::new());
        for (version, path) in self.numbered(&paths.manifests).await? {
            let Some(bytes) = self.store.get(&path).await? else { continue };
            match judge(ShardManifest::decode(&bytes, &path, version))? {
                Ok(manifest) => newest = Some(manifest),
                Err(error) => damage.push((version, error)),
            }
        }
        Ok((newest, damage))
    }

    /// The names of the damaged files among those that a shard's manifest lists.
    pub async fn notes(&self, paths: &ShardPaths, manifest: &ShardManifest) -> Result<Damage<String>> {
        let mut damage = Damage::new();
        for listed in manifest.note_files() {
            let checked = self.lance_file(&paths.notes.clone().join(listed.name.as_str()), None).await;
            damage.extend(judge(checked)?.err().map(|error| (listed.name.clone(), error)));
        }
        Ok(damage)
    }

    /// The positions of a shard's WAL entries that are damaged, or that are missing above `flushed`.
    pub async fn log(&self, paths: &ShardPaths, codec: &WalCodec, flushed: u64) -> Result<Damage<u64>> {
        let (entries, mut damage) = (self.numbered(&paths.wal).await?, Damage::new());
        let end = entries.keys().last().copied().unwrap_or(flushed);
        for position in entries.keys().copied().take_while(|&position| position <= flushed).chain(flushed + 1..=end) {
            let path = paths.wal.path(position);
            let outcome = match self.store.get(&path).await? {
                Some(bytes) => {
                    self.progress.add(|report| report.bytes_checked += bytes.len() as u64);
                    codec.decode(bytes, &path).map(drop)
                }
                None if position > flushed => Err(missing(&path)),
                None => Ok(()),
            };
            damage.extend(judge(outcome)?.err().map(|error| (position, error)));
        }
        Ok(damage)
    }

    pub async fn numbered(&self, objects: &Numbered) -> Result<BTreeMap<u64, Path>> {
        let paths = self.store.list(&objects.folder).await?.into_iter().map(|object| object.location);
        Ok(paths.filter_map(|path| Some((objects.number(&path)?, path))).collect())
    }

    /// Gives its size.
    pub async fn object(&self, path: &Path, listed_bytes: Option<u64>) -> Result<u64> {
        match (self.store.head(path).await?.ok_or_else(|| missing(path))?.size, listed_bytes) {
            (bytes, Some(listed)) if bytes != listed => {
                Err(Error::damaged(path, format!("it has {bytes} bytes, and the manifest says {listed}")))
            }
            (0, None) => Err(Error::damaged(path, "it is empty")),
            (bytes, _) => Ok(bytes),
        }
    }

    /// Says whether the file has checksums.
    async fn lance_file(&self, path: &Path, listed_bytes: Option<u64>) -> Result<bool> {
        let bytes = self.object(path, listed_bytes).await?;
        let has_checksums = file::verify(&self.store, path).await?;
        self.progress.add(|report| report.bytes_checked += bytes);
        Ok(has_checksums)
    }

    /// Another program's index may have files of any kind, so only their sizes are checked.
    async fn index_files(&self, dataset: &Dataset, index: &IndexMetadata) -> Vec<Result<()>> {
        let (folder, mut outcomes) = (layout::index_folder(dataset.root(), index.uuid), Vec::new());
        for listed in index.files.as_deref().unwrap_or_default() {
            let (path, bytes) = (listed.path.split('/').fold(folder.clone(), Path::join), Some(listed.size_bytes));
            outcomes.push(match layout::is_our_index(index.uuid) {
                true => self.lance_file(&path, bytes).await.map(drop),
                false => self.object(&path, bytes).await.map(drop),
            });
        }
        outcomes
    }
}

/// Where there are no checksums, the best evidence is that the rows can be decoded.
async fn decode(dataset: &Dataset, fragment: &Fragment) -> Result<()> {
    let schema = TableSchema::new(dataset.manifest().schema.clone(), Vec::new());
    let reader = Arc::new(FragmentReader::new(dataset.store(), dataset.root(), fragment, schema.unloaded())?);
    let columns = schema.columns().to_vec();
    let mut chunks = reader.scan(Arc::new(Bits::full(physical_rows(fragment))), columns, Reuse::Never);
    while chunks.try_next().await?.is_some() {}
    Ok(())
}
