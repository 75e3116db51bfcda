//! A base version and its shards' manifests that, with the WAL after them, hold every write once.

use std::sync::Arc;

use futures::future::try_join_all;

use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::ShardPaths;
use crate::shard::manifests;

pub(super) struct Survey {
    pub base: Arc<Dataset>,
    /// In the order of their buckets.
    pub shards: Vec<(ShardPaths, ShardManifest)>,
}

impl Survey {
    /// `guess` is an earlier version, whose shards are likely still the table's.
    ///
    /// The manifests are read first, so the base holds every generation that they have retired. They are read again
    /// if it holds one that they have yet to list.
    pub async fn take<F: Future<Output = Result<Arc<Dataset>>>>(
        guess: &Dataset,
        newest: impl Fn() -> F,
    ) -> Result<Self> {
        let mut shards = read_manifests(guess).await?;
        loop {
            let survey = Self { base: newest().await?, shards };
            if survey.fits() {
                return Ok(survey);
            }
            shards = read_manifests(&survey.base).await?;
            // A table that was copied without its shards' folder has marks beyond their manifests.
            if are_same(&shards, &survey.shards) {
                return Ok(survey);
            }
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.base.version() == other.base.version() && are_same(&self.shards, &other.shards)
    }

    fn fits(&self) -> bool {
        let is_listed = |(paths, manifest): &(ShardPaths, ShardManifest)| {
            self.base.merged_generation(paths.id) < manifest.next_generation()
        };
        let roots = self.shards.iter().map(|(paths, _)| paths.root.clone());
        roots.eq(paths_of(&self.base).map(|paths| paths.root)) && self.shards.iter().all(is_listed)
    }
}

fn paths_of(base: &Dataset) -> impl Iterator<Item = ShardPaths> {
    base.shard_ids().into_iter().map(|id| ShardPaths::new(&base.mem_wal_root(), id))
}

async fn read_manifests(base: &Dataset) -> Result<Vec<(ShardPaths, ShardManifest)>> {
    let read = |paths: ShardPaths| async move {
        let manifest = manifests::newest(base.store(), &paths).await?;
        let manifest = manifest.unwrap_or(ShardManifest::unclaimed(paths.id, None));
        Ok((paths, manifest))
    };
    try_join_all(Vec::from_iter(paths_of(base).map(read))).await
}

fn are_same(a: &[(ShardPaths, ShardManifest)], b: &[(ShardPaths, ShardManifest)]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.0.root == b.0.root && a.1 == b.1)
}
