//! STUB
#![allow(unused)]
use arrow::array::RecordBatch;
use super::Trace;
use crate::{error::Result, index::RowSet, schema::TableSchema, segment::View};
pub struct Filter;
impl Filter {
    /// `parameters` has one row, and a column for each `$name`.
    pub fn parse(schema: &TableSchema, sql: &str, parameters: Option<&RecordBatch>) -> Result<Self> { todo!() }
    /// The live rows that pass, for each segment of the view.
    pub async fn matching(&self, view: &View, trace: &Trace) -> Result<Vec<RowSet>> { todo!() }
}
