//! Which shards there are, and whether one holds rows that its base table lacks, found without claiming it.

use object_store::path::Path;
use uuid::Uuid;

use super::manifests;
use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::is_stored_fence;
use crate::store::Store;

/// The shards that have a folder under `root`, whoever wrote them, in order.
pub async fn stored_ids(store: &Store, root: &Path) -> Result<Vec<Uuid>> {
    let mut ids =
        Vec::from_iter(store.folders(root).await?.iter().filter_map(|folder| folder.filename()?.parse::<Uuid>().ok()));
    ids.sort();
    Ok(ids)
}

pub async fn has_unmerged_rows(base: &Dataset, id: Uuid) -> Result<bool> {
    let (store, paths) = (base.store(), ShardPaths::new(&base.mem_wal_root(), id));
    // The log is listed first, so that rows that a flush moves meanwhile show in the manifest.
    let entries = store.list(&paths.wal.folder).await?;
    let Some(manifest) = manifests::newest(store, &paths).await? else { return Ok(false) };
    if manifest.generations().any(|listed| listed.number > base.merged_generation(id)) {
        return Ok(true);
    }
    for entry in entries {
        if paths.wal.number(&entry.location).is_some_and(|position| position > manifest.flushed_position())
            && !is_stored_fence(store, &entry).await?
        {
            return Ok(true);
        }
    }
    Ok(false)
}
