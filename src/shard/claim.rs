//! Becoming a shard's owner: claim the next epoch, put a fence at the WAL's end, and check.
//!
//! An old owner never reads the manifest before it appends. It stops because its next put collides
//! with the fence, which cleanup keeps for ever. Whatever it appended before lies below the fence,
//! and is replayed. A create-only put also succeeds in a slot that cleanup has emptied, so each put
//! here is followed by a listing that shows whether it was really the newest.

use futures::future::try_join_all;
use object_store::path::Path;
use tokio::time::Instant;
use uuid::Uuid;

use super::backlog::stored_ids;
use super::garbage::{self, Kept};
use super::manifests::{self, Manifests};
use super::{seal, witness};
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::dataset::layout::MEM_WAL_SUFFIX;
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::Writer;
use crate::runtime::new_id;
use crate::store::{Created, Store};

/// A change feed can keep millions of entries. Past this many, probing finds their end sooner than a listing.
const LONG_LOG: u64 = 4000;
const PROBES: u64 = 32;

pub(super) struct Claim {
    pub manifests: Manifests,
    /// The position of our fence.
    pub fence: u64,
    /// There was no successor at this time.
    pub confirmed: Instant,
    /// No earlier owner serves reads any more.
    pub was_released: bool,
}

impl Claim {
    pub async fn take(store: &Store, paths: &ShardPaths, bucket: Option<u32>, witness: Option<Uuid>) -> Result<Self> {
        let id = new_id();
        let (claim, was_released) = claim_epoch(store, paths, bucket, id, witness).await?;
        let writer = Writer { epoch: claim.epoch(), id };
        let last = last_position(store, paths, &claim).await?;
        let manifests = Manifests::new(store.clone(), paths.clone(), writer, claim);

        let (mut fence, entry) = (last + 1, writer.fence()?);
        while store.create(&paths.wal.path(fence), entry.clone()).await? != Created::Ours {
            fence += 1;
        }

        // Only a successor can have flushed since the claim, so with none the fence is in a fresh slot.
        let confirmed = Instant::now();
        manifests.refresh().await?;
        Ok(Self { manifests, fence, confirmed, was_released })
    }
}

/// Of the WAL. An entry beyond a missing one counts, so that replay reports the loss.
pub(super) async fn last_position(store: &Store, paths: &ShardPaths, manifest: &ShardManifest) -> Result<u64> {
    let mut last = manifest.flushed_position();
    if manifest.feed().is_none_or(|start| last.saturating_sub(start.after) < LONG_LOG) {
        let listed = store.list(&paths.wal.folder).await?;
        return Ok(listed.iter().filter_map(|object| paths.wal.number(&object.location)).fold(last, u64::max));
    }
    let probe =
        |position| async move { store.head(&paths.wal.path(position)).await.map(|found| found.and(Some(position))) };
    while let Some(found) = try_join_all((last + 1..=last + PROBES).map(probe)).await?.into_iter().flatten().max() {
        last = found;
    }
    Ok(last)
}

/// Returns our manifest, and whether the last owner has released the shard or has ended.
async fn claim_epoch(
    store: &Store,
    paths: &ShardPaths,
    bucket: Option<u32>,
    id: Uuid,
    witness: Option<Uuid>,
) -> Result<(ShardManifest, bool)> {
    let newest = || async {
        Ok::<_, Error>(manifests::newest(store, paths).await?.unwrap_or(ShardManifest::unclaimed(paths.id, bucket)))
    };
    let mut previous = newest().await?;
    loop {
        if let Some(version) = previous.sealed_for() {
            Box::pin(seal::void(store, paths, version)).await?;
        } else if previous.is_sealed() {
            return Err(Error::Invalid(format!("{} is sealed: another program is dropping it", paths.root)));
        }
        let mut claim = previous.next(id);
        claim.raise_epoch();
        claim.unseal();
        let was_released = previous.is_released() || previous.witness().is_some_and(witness::has_ended);
        claim.set_witness(witness.filter(|_| was_released));
        manifests::write(store, paths, &claim).await?;
        let found = newest().await?;
        if found == claim {
            return Ok((claim, was_released));
        }
        if found.epoch() >= claim.epoch() {
            return Err(Error::Unavailable(format!("another node is claiming {} at the same time", paths.root)));
        }
        previous = found;
    }
}

/// Fences and empties the shards that a dropped table has left, and returns the bytes removed.
///
/// Their epochs go on, so a writer from before the drop cannot acknowledge into a new table of that name.
pub async fn discard_shards(store: &Store, table: &Path) -> Result<u64> {
    let discard = async |paths: ShardPaths| {
        let Claim { manifests, fence, was_released, .. } = Claim::take(store, &paths, None, None).await?;
        // Whoever creates the table claims its shards afterwards. So either the table shows here, or
        // that claim comes after ours and fails the commit below.
        if Dataset::owning_shards(store, table).await?.is_some() {
            return Err(Error::AlreadyExists(format!("another program has just created {table}")));
        }
        let empty = |next: &mut ShardManifest| {
            next.remove_generations(u64::MAX);
            next.note_files_mut().clear();
            next.set_flushed_position(fence);
            if was_released {
                next.release();
            }
        };
        manifests.commit(empty).await?;
        garbage::collect(store, &paths, &manifests.current(), fence, &Kept::default()).await
    };
    let mut shards = Vec::new();
    for root in store.folders(table).await?.iter().filter(|folder| folder.as_ref().ends_with(MEM_WAL_SUFFIX)) {
        shards.extend(stored_ids(store, root).await?.into_iter().map(|id| ShardPaths::new(root, id)));
    }
    Ok(try_join_all(shards.into_iter().map(discard)).await?.into_iter().sum())
}
