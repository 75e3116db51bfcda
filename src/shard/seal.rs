//! Ends the shards of a table that is being resharded, and empties them once nothing needs them.
//!
//! The owner seals each shard for one base version, and commits the new sharding on exactly that version. A claim that
//! comes before a seal makes the seal fail. A claim that meets a seal first sees to it that the next version is
//! taken, and goes on only if the table has kept the shard. So a shard takes no write once the table has left it,
//! and a crash at any step leaves the old sharding or the new one.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use uuid::Uuid;

use super::garbage::{self, Kept};
use super::{Shard, ShardSet, manifests};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Edit, Retired};
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::ShardPaths;
use crate::runtime::new_id;
use crate::store::Store;

pub(super) const SHARDS_AT_ONCE: usize = 32;

/// The shards of a retired sharding, in the order of their buckets. Any node may read them.
pub(super) struct Sealed(pub Vec<(ShardPaths, ShardManifest)>);

impl Cached for Sealed {
    fn bytes(&self) -> usize {
        self.0
            .iter()
            .map(|(paths, manifest)| 512 + 4 * paths.root.as_ref().len() + 96 * manifest.note_files().len())
            .sum()
    }
}

impl Sealed {
    pub async fn of(base: &Dataset, retired: &Retired) -> Result<Arc<Self>> {
        base.store().cache().get_or_load(base.root(), retired.id, || Self::read(base, retired)).await
    }

    async fn read(base: &Dataset, retired: &Retired) -> Result<Self> {
        let read = |id| async move {
            let paths = ShardPaths::new(&base.mem_wal_root(), id);
            let manifest = manifests::newest(base.store(), &paths).await?;
            let manifest = manifest.ok_or_else(|| Error::damaged(&paths.manifests.folder, "it is missing"))?;
            Ok::<_, Error>((paths, manifest))
        };
        let reads = Vec::from_iter(base.ids_of(retired.sharding).into_iter().map(read));
        stream::iter(reads).buffered(SHARDS_AT_ONCE).try_collect().await.map(Self)
    }
}

impl Shard {
    /// The shard is closed, and `base` has all its rows. Its manifest then changes no more, unless it is sealed again.
    pub async fn seal(&self, base: &Dataset) -> Result<ShardManifest> {
        let (state, layers) = (&self.state, self.state.layers.load_full());
        if layers.above(base.merged_generation(self.id())).next().is_some()
            || layers.memtables.iter().any(|memtable| memtable.since.is_some())
        {
            return Err(Error::Unavailable(format!("{} has writes that are not merged", state.paths.root)));
        }
        // The new shards have no predecessors to wait for.
        state.lease.outlast_predecessors().await;
        let seal = |next: &mut ShardManifest| {
            // Only fences follow the last flush, and the change feed ends after them.
            next.set_flushed_position(layers.active().wal_position);
            next.remove_generations(u64::MAX);
            next.seal(base.version());
            next.release();
        };
        state.manifests.commit(seal).await?;
        Ok(self.manifest())
    }
}

/// Returns once a shard that was sealed for `version` can no longer be left behind by a commit on that version.
pub(super) async fn void(store: &Store, paths: &ShardPaths, version: u64) -> Result<()> {
    // With no table there, the shard is a dropped one's.
    while let Some(latest) = Dataset::owning_shards(store, &paths.table()).await? {
        if !latest.shard_ids().contains(&paths.id) {
            return Err(Error::Unavailable(format!("{} has been given other shards", latest.root())));
        } else if latest.version() != version {
            break;
        }
        latest.commit(&Edit::default()).await?;
    }
    Ok(())
}

/// Whether a resharding has left this shard behind.
pub async fn is_retired(base: &Dataset, id: Uuid) -> Result<bool> {
    let manifest = manifests::newest(base.store(), &ShardPaths::new(&base.mem_wal_root(), id)).await?;
    Ok(manifest.is_some_and(|manifest| manifest.sealed_for().is_some()) && !base.shard_ids().contains(&id))
}

impl ShardSet {
    /// Removes what retired shards hold in vain, apart from their fences. Returns its size, and whether a read
    /// still holds on to a generation.
    pub async fn collect_retired(&self, base: &Dataset, retired: &Retired, keeps_notes: bool) -> Result<(u64, bool)> {
        let (store, unwanted) = (base.store(), if retired.feed.is_some() { 0 } else { u64::MAX });
        let collect = |(paths, mut manifest): (ShardPaths, ShardManifest)| async move {
            if !keeps_notes && !manifest.note_files().is_empty() {
                manifest = manifest.next(new_id());
                manifest.note_files_mut().clear();
                manifest = manifests::write(store, &paths, &manifest).await?.unwrap_or(manifest);
            }
            let kept = Kept::default();
            self.shards().iter().for_each(|shard| kept.inherit_reads(&shard.state.garbage));
            let is_read = kept.is_read(&paths.root);
            Ok::<_, Error>((garbage::collect(store, &paths, &manifest, unwanted, &kept).await?, is_read))
        };
        let jobs = Vec::from_iter(Sealed::read(base, retired).await?.0.into_iter().map(collect));
        let collected: Vec<_> = stream::iter(jobs).buffered(SHARDS_AT_ONCE).try_collect().await?;
        Ok((collected.iter().map(|(bytes, _)| bytes).sum(), collected.iter().any(|(_, is_read)| *is_read)))
    }
}
