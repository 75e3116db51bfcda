//! Finds a dataset's versions, under either of Lance's ways of naming them.

use std::io;

use futures::TryStreamExt;
use lance_table::format::pb;
use lance_table::io::commit::ManifestNamingScheme;
use object_store::ObjectMeta;
use object_store::path::Path;

use super::{Dataset, ManifestFile, State, layout};
use crate::error::{Error, Result};
use crate::runtime::compute;
use crate::store::Store;

/// A listing that starts with this many versions, newest first, is sorted. It is under one page of S3's.
const SORTED_RUN: usize = 500;

/// A manifest in a listing.
#[derive(Debug, Clone)]
pub struct Version {
    pub number: u64,
    pub object: ObjectMeta,
}

/// Every version at `root`, oldest first.
pub async fn list_versions(store: &Store, root: &Path) -> Result<Vec<Version>> {
    let objects = store.list(&root.clone().join(layout::VERSIONS)).await?;
    let version = |object: ObjectMeta| Some(Version { number: parse(object.location.filename()?)?.0, object });
    let mut versions: Vec<_> = objects.into_iter().filter_map(version).collect();
    versions.sort_by_key(|version| version.number);
    Ok(versions)
}

impl Dataset {
    /// The newest version at `root`, if a dataset is there. It is durable, so files may be removed on its word.
    pub async fn latest(store: &Store, root: &Path) -> Result<Option<Self>> {
        let mut vanished = None;
        while let Some((version, naming)) = newest(store, root).await? {
            if let Some(dataset) = Self::read(store, root, naming, version).await? {
                store.sync_name(&dataset.manifest_path()).await?;
                return Ok(Some(dataset));
            }
            // A cleanup may have come between the listing and the read.
            if vanished.replace(version) == Some(version) {
                return Err(Error::Unavailable(format!("version {version} of {root} is listed but cannot be read")));
            }
        }
        Ok(None)
    }

    /// As `latest`, for the table that the shards at `root` belong to. One that is overwriting another has none yet.
    pub async fn owning_shards(store: &Store, root: &Path) -> Result<Option<Self>> {
        Ok(Self::latest(store, root).await?.filter(|latest| latest.state() != Some(State::Overwriting)))
    }

    /// Another version of this dataset, if it is still there.
    pub async fn at(&self, version: u64) -> Result<Option<Self>> {
        Self::read(&self.store, &self.root, self.naming, version).await
    }

    /// A version from `list_versions`, if it is still there.
    pub async fn listed(store: &Store, root: &Path, version: &Version) -> Result<Option<Self>> {
        let (_, naming) = version.object.location.filename().and_then(parse).expect("it was listed by this name");
        Self::read(store, root, naming, version.number).await
    }

    /// Overwrites this version's manifest with the bytes that it had.
    pub async fn store_again(&self) -> Result<()> {
        self.store.put(&self.manifest_path(), self.file.bytes.clone()).await
    }

    /// Whether this is still the newest version, and not one of the same number in a table made anew.
    pub async fn is_latest(&self) -> Result<bool> {
        Ok(newest(&self.store, &self.root).await? == Some((self.version(), self.naming))
            && self.store.get(&self.manifest_path()).await?.as_ref() == Some(&self.file.bytes))
    }

    /// A guess at `is_latest` that lists nothing. It is wrong if a cleanup has kept this version and removed the next.
    pub async fn seems_latest(&self) -> Result<bool> {
        let next = self.naming.manifest_path(&self.root, self.version() + 1);
        Ok(self.store.head(&next).await?.is_none() && self.store.head(&self.manifest_path()).await?.is_some())
    }

    /// If this version is a compaction: for each of its groups, the fragments replaced and those made of them.
    pub fn rewrites(&self) -> Vec<(Vec<u32>, Vec<u32>)> {
        let Some(pb::transaction::Operation::Rewrite(rewrite)) = self.file.operation() else { return Vec::new() };
        let ids = |fragments: &[pb::DataFragment]| fragments.iter().map(|fragment| fragment.id as u32).collect();
        rewrite.groups.iter().map(|group| (ids(&group.old_fragments), ids(&group.new_fragments))).collect()
    }

    async fn read(store: &Store, root: &Path, naming: ManifestNamingScheme, version: u64) -> Result<Option<Self>> {
        let path = naming.manifest_path(root, version);
        let Some(bytes) = store.get(&path).await? else { return Ok(None) };
        let file = ManifestFile::decode(&path, bytes)?;
        if file.manifest.version != version {
            return Err(Error::damaged(path, format!("it holds version {}", file.manifest.version)));
        }
        Self::new(store, root, naming, file).map(Some)
    }
}

fn parse(name: &str) -> Option<(u64, ManifestNamingScheme)> {
    let naming = ManifestNamingScheme::detect_scheme(name)?;
    Some((naming.parse_version(name)?, naming))
}

/// A week of history can be 100,000 manifests, and every commit asks this.
async fn newest(store: &Store, root: &Path) -> Result<Option<(u64, ManifestNamingScheme)>> {
    let folder = root.clone().join(layout::VERSIONS);
    if let Some(local) = store.local_path(&folder) {
        return compute(move || {
            newest_in_folder(&local).map_err(|error| Error::Unavailable(format!("cannot list {folder}: {error}")))
        })
        .await;
    }
    let mut listing = store.objects().list(Some(&folder));
    let mut versions = Vec::new();
    while let Some(object) = listing.try_next().await? {
        versions.extend(object.location.filename().and_then(parse));
        if versions.len() == SORTED_RUN && versions.is_sorted_by(|a, b| a.0 > b.0) {
            break;
        }
    }
    Ok(versions.into_iter().max_by_key(|(version, _)| *version))
}

/// The store's own listing would also ask for each file's size.
fn newest_in_folder(folder: &std::path::Path) -> io::Result<Option<(u64, ManifestNamingScheme)>> {
    let entries = match folder.read_dir() {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        entries => entries?,
    };
    let versions =
        entries.filter_map(|entry| entry.map(|entry| entry.file_name().to_str().and_then(parse)).transpose());
    Ok(versions.collect::<io::Result<Vec<_>>>()?.into_iter().max_by_key(|(version, _)| *version))
}
