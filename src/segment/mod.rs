//! One way to read rows, whether they are in a memtable, a generation or the base table.

pub mod memtable;
pub mod scalar;

mod stored;
pub mod text;
mod vector;

use std::sync::Arc;

use arrow::array::ArrayRef;
use async_trait::async_trait;
use futures::stream::BoxStream;

pub use stored::StoredSegment;
pub use vector::VectorPart;

use crate::error::Result;
use crate::format::index::StoredIndex;
use crate::index::{IndexSnapshot, RowId, RowSet};
use crate::schema::{FieldId, Keys, TableSchema};

/// What a segment says about a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Found {
    /// Nothing. Ask the next older segment.
    Absent,
    /// It is deleted, whatever older segments hold.
    Deleted,
    Row(RowId),
}

/// One of the indexes that a segment has on a column.
#[derive(Clone)]
pub enum IndexPart {
    /// Covers the whole memtable.
    Live(IndexSnapshot),
    /// Covers some fragments, and may be of any kind that Lance has.
    Stored(Arc<StoredIndex>),
}

/// Some rows in ascending order, and one array for each column that was asked for.
pub struct RowChunk {
    pub rows: Vec<RowId>,
    pub columns: Vec<ArrayRef>,
}

/// An immutable set of rows. Arrays come in the table's types, and a column that a segment predates is null.
#[async_trait]
pub trait Segment: Send + Sync {
    /// What `explain` and errors call it.
    fn name(&self) -> &str;

    /// The rows that hold values and that nothing in this segment supersedes.
    fn rows(&self) -> &RowSet;

    fn indexes(&self, column: FieldId) -> Vec<IndexPart>;

    /// One answer for each key.
    async fn find(&self, keys: &Keys) -> Result<Vec<Found>>;

    /// Reads a few rows, given in strictly ascending order, live or not. Tuned for latency.
    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>>;

    /// Reads any number of rows, live or not, in ascending order and in chunks of a few MiB at most.
    fn scan(self: Arc<Self>, rows: RowSet, columns: Vec<FieldId>) -> BoxStream<'static, Result<RowChunk>>;
}

/// A segment, and those of its rows that a read may return.
#[derive(Clone)]
pub struct Masked {
    pub segment: Arc<dyn Segment>,
    pub live: RowSet,
}

/// A whole table at one moment. Each live key is live in exactly one segment.
#[derive(Clone)]
pub struct View {
    pub schema: Arc<TableSchema>,
    pub segments: Vec<Masked>,
}
