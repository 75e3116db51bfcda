//! The newest version of the base table that a node which cannot write may serve.
//!
//! Another program's version is not one until a writing node has made it a head.

use std::sync::Arc;

use super::head::{Head, check_same_table, gone, latest};
use super::{blobs, columns, keys, repeats};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Edit, State};

/// `table` is any version, and `known` an earlier answer. Fails with `NotFound` once that table has been dropped.
pub async fn newest_settled(table: Arc<Dataset>, known: Option<Arc<Dataset>>) -> Result<Arc<Dataset>> {
    loop {
        let newest = latest(&table).await?;
        let has_shards = matches!(newest.state(), Some(State::Served | State::Draining));
        if !has_shards || newest.incarnation() != table.incarnation() {
            return Err(gone(&table));
        }
        match Box::pin(look_back(&newest, known.as_ref())).await {
            // Cleanup may have removed its files.
            Err(_) if !newest.is_latest().await? => {}
            found => return found,
        }
    }
}

async fn look_back(newest: &Arc<Dataset>, known: Option<&Arc<Dataset>>) -> Result<Arc<Dataset>> {
    let ids = newest.shard_ids();
    // The generations that a later version has merged may be gone.
    let has_merges = |older: &Dataset| {
        older.shard_ids() == ids && ids.iter().all(|&id| older.merged_generation(id) >= newest.merged_generation(id))
    };
    let mut version = newest.clone();
    loop {
        if let Some(known) = known.filter(|known| known.version() == version.version()) {
            return Ok(known.clone());
        }
        if is_settled(&version, known.map(Arc::as_ref)).await? {
            return Ok(version);
        }
        let Some(older) = version.at(version.version() - 1).await?.filter(|older| has_merges(older)) else {
            return Err(Error::Unavailable(format!(
                "a writing node has yet to take in the last commit to {}",
                newest.root()
            )));
        };
        version = Arc::new(older);
    }
}

/// Takes the steps of `Head::settle` that change what a read gives. On this store they fail where they would write.
async fn is_settled(dataset: &Arc<Dataset>, known: Option<&Dataset>) -> Result<bool> {
    let takes_rows = dataset.settings().is_some_and(|settings| columns::loosened(dataset, settings).is_none());
    // Lance's restore brings old shards back.
    let has_the_writes = known.is_none_or(|known| known.sharding().since <= dataset.sharding().since);
    if !(takes_rows && has_the_writes && dataset.state() == Some(State::Served) && dataset.has_intact_mem_wal())
        || check_same_table(dataset, None).is_err()
    {
        return Ok(false);
    }
    let (head, mut edit) = (Head::open(dataset.clone()).await?, Edit::default());
    let settle = async {
        keys::index_fragments(&head, known).await?;
        blobs::set_inline_apart(&head, known).await?;
        repeats::remove_new(&head, known, &mut edit).await
    };
    match settle.await {
        Err(Error::Denied(_)) => Ok(false),
        settled => settled.map(|()| edit.removed.is_empty()),
    }
}
