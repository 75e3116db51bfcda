//! Extends an index with stock Lance's builders.
//!
//! An async function is compiled in the crate that calls it, and these bring in as much code as all
//! the rest of the node. In a crate of their own they are compiled once, and without optimisation.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lance::Result;
use lance::dataset::builder::DatasetBuilder;
use lance::index::optimize::plan_optimize_indices;
use lance::session::Session;
use lance_index::optimize::OptimizeOptions;
use lance_io::object_store::{ObjectStore, ObjectStoreParams, ObjectStoreProvider, ObjectStoreRegistry};
use lance_table::format::IndexMetadata;
use lance_table::io::commit::ConditionalPutCommitHandler;
use url::Url;
use uuid::Uuid;

/// Asks for one segment, with the rows that an index lacks and those of its newest `merged` segments.
pub struct Extension {
    pub store: Arc<ObjectStore>,
    /// The table's path in the store.
    pub root: String,
    pub version: u64,
    pub index: String,
    pub merged: usize,
    /// For each of Lance's two caches.
    pub cache_bytes: usize,
}

#[derive(Default)]
pub struct Segments {
    pub added: Vec<IndexMetadata>,
    pub replaced: Vec<Uuid>,
}

#[derive(Debug)]
struct Provider(Arc<ObjectStore>);

#[async_trait]
impl ObjectStoreProvider for Provider {
    async fn new_store(&self, _: Url, _: &ObjectStoreParams) -> Result<ObjectStore> {
        Ok(self.0.as_ref().clone())
    }
}

impl Extension {
    /// Writes the files, and commits nothing. The box keeps the code in this crate.
    #[inline(never)]
    pub fn write(self) -> BoxFuture<'static, Result<Segments>> {
        Box::pin(async move {
            let registry = ObjectStoreRegistry::empty();
            registry.insert("pennon", Arc::new(Provider(self.store)));
            let dataset = DatasetBuilder::from_uri(format!("pennon:///{}", self.root))
                .with_session(Arc::new(Session::new(self.cache_bytes, self.cache_bytes, Arc::new(registry))))
                .with_commit_handler(Arc::new(ConditionalPutCommitHandler))
                .with_version(self.version);
            let dataset = Box::pin(dataset.load()).await?;
            let options = OptimizeOptions::merge(self.merged).index_names(vec![self.index]);
            let plan = Box::pin(plan_optimize_indices(&dataset, &options)).await?;
            let mut parts = Vec::new();
            for task in &plan.tasks {
                parts.extend(Box::pin(task.execute(&dataset)).await?);
            }
            let mut segments = Segments::default();
            for merge in &plan.merges {
                if let Some(result) = Box::pin(merge.execute(&dataset, &parts)).await? {
                    segments.added.push(result.segment);
                    segments.replaced.extend(result.replaces);
                }
            }
            Ok(segments)
        })
    }
}
