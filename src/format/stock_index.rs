//! Extends indexes of the kinds that only stock Lance can write, such as IVF_PQ and bitmaps.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lance::dataset::builder::DatasetBuilder;
use lance::index::optimize::plan_optimize_indices;
use lance::session::Session;
use lance_index::optimize::OptimizeOptions;
use lance_io::object_store::{ObjectStore, ObjectStoreParams, ObjectStoreProvider, ObjectStoreRegistry};
use lance_table::io::commit::ConditionalPutCommitHandler;
use serde_json::Value;
use url::Url;

use super::dataset::{Dataset, Edit};
use super::file::{FileReader, lance_store};
use super::index::{StoredIndex, kind_of};
use crate::error::Result;

#[derive(Debug)]
struct Provider(Arc<ObjectStore>);

#[async_trait]
impl ObjectStoreProvider for Provider {
    async fn new_store(&self, _: Url, _: &ObjectStoreParams) -> lance_core::Result<ObjectStore> {
        Ok(self.0.as_ref().clone())
    }
}

/// Whether Pennon's own segments can join this one in an index. Lance wants all the segments of a
/// vector index to agree in how they search and quantise.
pub async fn is_native(index: &StoredIndex) -> Result<bool> {
    if !index.has_details("VectorIndexDetails") {
        return Ok(kind_of(index).await?.is_some());
    }
    // An index that was declared and never trained has no files.
    if index.metadata.index_version < 1
        || index.metadata.files.is_none() && index.store.list(&index.folder).await?.is_empty()
    {
        return Ok(false);
    }
    let file = FileReader::open(&index.store, &index.folder.clone().join("index.idx")).await?;
    let kind = file.schema().metadata.get("lance:index").and_then(|json| serde_json::from_str::<Value>(json).ok());
    Ok(kind.is_some_and(|kind| kind["type"] == "IVF_HNSW_SQ"))
}

/// Writes one segment for the rows that the index lacks and those of its newest `merged` segments.
/// Nothing is committed. The edit is empty if Lance finds nothing to do.
pub fn extend<'a>(dataset: &'a Dataset, name: &'a str, merged: usize) -> BoxFuture<'a, Result<Edit>> {
    // Lance's futures are too deep for the compiler to prove a caller's `Send`.
    Box::pin(write_segment(dataset, name, merged))
}

async fn write_segment(dataset: &Dataset, name: &str, merged: usize) -> Result<Edit> {
    let registry = ObjectStoreRegistry::empty();
    registry.insert("pennon", Arc::new(Provider(lance_store(dataset.store()))));
    let job_bytes = dataset.store().budget().job_bytes();
    let _memory = dataset.store().budget().reserve(job_bytes / 2);
    let stock = DatasetBuilder::from_uri(format!("pennon:///{}", dataset.root()))
        .with_session(Arc::new(Session::new(job_bytes / 8, job_bytes / 8, Arc::new(registry))))
        .with_commit_handler(Arc::new(ConditionalPutCommitHandler))
        .with_version(dataset.version());
    let stock = Box::pin(stock.load()).await?;
    let options = OptimizeOptions::merge(merged).index_names(vec![name.into()]);
    let plan = Box::pin(plan_optimize_indices(&stock, &options)).await?;
    let mut parts = Vec::new();
    for task in &plan.tasks {
        parts.extend(Box::pin(task.execute(&stock)).await?);
    }
    let mut edit = Edit::default();
    for merge in &plan.merges {
        if let Some(result) = Box::pin(merge.execute(&stock, &parts)).await? {
            edit.added_indexes.push(result.segment);
            edit.removed_indexes.extend(result.replaces);
        }
    }
    Ok(edit)
}
