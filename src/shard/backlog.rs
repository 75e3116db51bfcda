//! Whether a shard holds rows that its base table lacks, found without claiming it.

use uuid::Uuid;

use super::manifests;
use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::is_stored_fence;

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
