//! How the answers of many segments become one.

mod explain;

pub mod filter;

pub mod text;

pub mod vector;

pub use explain::{Step, Trace};

use crate::index::RowId;

/// A row that a search found.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hit {
    /// Its segment's position in the view.
    pub segment: usize,
    pub row: RowId,
    /// A distance or a score.
    pub value: f32,
}

// STUB from here on: the reads that `table` calls.
use arrow::{array::RecordBatch, datatypes::SchemaRef};
use futures::stream::BoxStream;
use std::sync::Arc;
use crate::{error::Result, schema::{FieldId, Keys, TableSchema}, segment::{Segment, View}};
/// A reply of any size, read as it is sent.
pub struct Rows { pub schema: SchemaRef, pub batches: BoxStream<'static, Result<RecordBatch>> }
pub struct Search { pub vector: Option<vector::VectorQuery>, pub text: Option<text::TextQuery>, pub filter: Option<filter::Filter>, pub columns: Vec<FieldId>, pub limit: usize, pub offset: usize }
/// Needs no masks: for each key the first of `segments` (newest first) that knows it decides. Rows come in the order asked, each key once.
#[allow(unused)]
pub async fn get(schema: Arc<TableSchema>, segments: Vec<Arc<dyn Segment>>, keys: Keys, columns: Vec<FieldId>) -> Result<Rows> { todo!() }
#[allow(unused)]
pub async fn scan(view: Arc<View>, filter: Option<filter::Filter>, columns: Vec<FieldId>, limit: Option<usize>, trace: Arc<Trace>) -> Result<Rows> { todo!() }
#[allow(unused)]
pub async fn count(view: Arc<View>, filter: Option<filter::Filter>, trace: Arc<Trace>) -> Result<usize> { todo!() }
#[allow(unused)]
pub async fn search(view: Arc<View>, search: Search, trace: Arc<Trace>) -> Result<Rows> { todo!() }
