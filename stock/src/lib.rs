//! Extends an index with stock Lance's builders.
//!
//! An async function is compiled in the crate that calls it, and these bring in as much code as all
//! the rest of the node. In a crate of their own they are compiled once, and without optimisation.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lance::dataset::builder::DatasetBuilder;
use lance::index::optimize::plan_optimize_indices;
use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance::session::Session;
use lance::{Dataset, Result};
use lance_index::IndexType;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::optimize::OptimizeOptions;
use lance_io::object_store::{ObjectStore, ObjectStoreParams, ObjectStoreProvider, ObjectStoreRegistry};
use lance_table::format::IndexMetadata;
use lance_table::io::commit::ConditionalPutCommitHandler;
use url::Url;
use uuid::Uuid;

/// Asks for one segment, with the rows that an index lacks.
pub struct Extension {
    pub store: Arc<ObjectStore>,
    /// The table's path in the store.
    pub root: String,
    pub version: u64,
    pub index: String,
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
            let mut dataset = Box::pin(dataset.load()).await?;
            if let Some(segment) = Box::pin(write_nested(&mut dataset, &self.index)).await? {
                return Ok(Segments { added: vec![segment], replaced: Vec::new() });
            }
            let options = OptimizeOptions::append().index_names(vec![self.index]);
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

/// Writes the segment if this is a scalar index on a field of a struct. Lance 14's own upkeep looks
/// such a field up by its last name alone, and fails.
async fn write_nested(dataset: &mut Dataset, name: &str) -> Result<Option<IndexMetadata>> {
    let Some(model) = dataset.load_indices_by_name(name).await?.pop() else { return Ok(None) };
    let details = model.index_details.as_ref().map_or("", |details| &details.type_url);
    let is_scalar = !details.ends_with("VectorIndexDetails") && !details.ends_with("InvertedIndexDetails");
    let nested = model.keyed_field().filter(|id| is_scalar && !dataset.schema().top_level_field_ids().contains(id));
    let Some(path) = nested.map(|id| dataset.schema().field_path(id)).transpose()? else { return Ok(None) };

    let params = dataset.open_scalar_index(&path, &model.uuid, &NoOpMetricsCollector).await?.derive_index_params()?;
    let fragments = dataset.unindexed_fragments(name).await?.iter().map(|fragment| fragment.id as u32).collect();
    let columns = [path.as_str()];
    let builder = dataset.create_index_builder(&columns, IndexType::Scalar, &params);
    builder.name(name.into()).replace(true).fragments(fragments).execute_uncommitted().await.map(Some)
}
