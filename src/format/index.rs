//! What the three kinds of stored index have in common, and the way to each.

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use futures::stream::BoxStream;
use lance_table::format::{IndexFile, IndexMetadata};
use object_store::path::Path;

use super::{btree_index, text_index, vector_index};
use crate::error::Result;
use crate::index::{Bits, IndexSnapshot, RowId};
use crate::schema::{IndexKind, IndexSpec};
use crate::store::Store;

/// One index segment of a stored dataset. It may list rows that are deleted, or in fragments that are gone.
#[derive(Debug)]
pub struct StoredIndex {
    pub store: Store,
    /// `<dataset>/_indices/<uuid>`
    pub folder: Path,
    pub metadata: IndexMetadata,
}

impl StoredIndex {
    pub fn covers(&self, fragment: u32) -> bool {
        self.metadata.fragment_bitmap.as_ref().is_some_and(|fragments| fragments.contains(fragment))
    }

    /// Whether the index's details are the protobuf message of this name, such as `BTreeIndexDetails`.
    pub fn has_details(&self, message: &str) -> bool {
        self.metadata.index_details.as_ref().is_some_and(|details| details.type_url.ends_with(message))
    }
}

/// An index segment to write.
#[derive(Debug, Clone)]
pub struct IndexTarget {
    pub store: Store,
    pub folder: Path,
    pub spec: IndexSpec,
    pub column_type: DataType,
}

/// What a manifest must record of an index segment that was written.
#[derive(Debug, Clone)]
pub struct WrittenIndex {
    pub details: prost_types::Any,
    pub version: i32,
    pub files: Vec<IndexFile>,
}

/// Some values of one column, and their rows in ascending order.
pub struct ColumnChunk {
    pub rows: Vec<RowId>,
    pub values: ArrayRef,
}

/// The stored rows of one column that an index is to cover. They may be far larger than memory.
pub trait ColumnSource: Send + Sync {
    fn rows(&self) -> usize;

    /// Reads every `step`-th row, in ascending order. A build may scan more than once.
    fn scan(&self, step: usize) -> BoxStream<'_, Result<ColumnChunk>>;
}

impl IndexTarget {
    /// Writes a frozen memtable's index as it stands, for fragment 0. `live` are the rows that nothing in it supersedes.
    pub async fn write(&self, snapshot: &IndexSnapshot, live: &Bits) -> Result<WrittenIndex> {
        match snapshot {
            IndexSnapshot::Vector(snapshot) => vector_index::write(self, snapshot, live).await,
            IndexSnapshot::Text(snapshot) => text_index::write(self, snapshot, live).await,
            IndexSnapshot::BTree(snapshot) => btree_index::write(self, snapshot, live).await,
        }
    }

    /// Copies a generation's index, with its rows moved from fragment 0 to `fragment`.
    pub async fn promote(&self, source: &StoredIndex, fragment: u32) -> Result<WrittenIndex> {
        match self.spec.kind {
            IndexKind::Vector(_) => vector_index::promote(self, source, fragment).await,
            IndexKind::Text(_) => text_index::promote(self, source, fragment).await,
            IndexKind::BTree => btree_index::promote(self, source, fragment).await,
        }
    }

    /// Builds an index from stored rows, in about `Budget::job_bytes` of memory.
    pub async fn build(&self, source: &dyn ColumnSource) -> Result<WrittenIndex> {
        match self.spec.kind {
            IndexKind::Vector(_) => vector_index::build(self, source).await,
            IndexKind::Text(_) => text_index::build(self, source).await,
            IndexKind::BTree => btree_index::build(self, source).await,
        }
    }
}

/// The kind of live index that keeps up an index that another program made, if there is one.
pub async fn kind_of(index: &StoredIndex) -> Result<Option<IndexKind>> {
    Ok(if index.has_details("VectorIndexDetails") {
        vector_index::metric_of(index).await?.map(IndexKind::Vector)
    } else if index.has_details("InvertedIndexDetails") {
        text_index::options_of(index).await?.map(IndexKind::Text)
    } else {
        index.has_details("BTreeIndexDetails").then_some(IndexKind::BTree)
    })
}
