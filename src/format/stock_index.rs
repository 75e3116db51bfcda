//! Extends indexes of the kinds that only stock Lance can write, such as IVF_PQ and bitmaps.

use pennon_stock::Extension;
use serde_json::Value;

use super::dataset::{Dataset, Edit, is_untrained};
use super::file::{FileReader, lance_store};
use super::index::{StoredIndex, kind_of};
use crate::error::Result;

/// Whether Pennon's own segments can join this one in an index. Lance wants all the segments of a
/// vector index to agree in how they search and quantise.
pub async fn is_native(index: &StoredIndex) -> Result<bool> {
    if !index.has_details("VectorIndexDetails") {
        return Ok(kind_of(index).await?.is_some());
    }
    if index.metadata.index_version < 1 || is_untrained(&index.metadata) {
        return Ok(false);
    }
    let file = FileReader::open(&index.store, &index.folder.clone().join("index.idx")).await?;
    let kind = file.schema().metadata.get("lance:index").and_then(|json| serde_json::from_str::<Value>(json).ok());
    Ok(kind.is_some_and(|kind| kind["type"] == "IVF_HNSW_SQ"))
}

/// Writes one segment for the rows that the index lacks.
/// Nothing is committed. The edit is empty if Lance finds nothing to do.
pub async fn extend(dataset: &Dataset, name: &str) -> Result<Edit> {
    let budget = dataset.store().budget();
    let _memory = budget.reserve(budget.job_bytes() / 2);
    let extension = Extension {
        store: lance_store(dataset.store()),
        root: dataset.root().to_string(),
        version: dataset.version(),
        index: name.into(),
        cache_bytes: budget.job_bytes() / 8,
    };
    let segments = extension.write().await?;
    Ok(Edit { added_indexes: segments.added, removed_indexes: segments.replaced, ..Edit::default() })
}
