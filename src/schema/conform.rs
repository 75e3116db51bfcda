//! STUB
#![allow(unused)]
use arrow::array::{ArrayRef, RecordBatch};
use crate::error::Result;
impl super::TableSchema {
    /// A user's rows in exactly this schema, or an error that names the column.
    pub fn conform_rows(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        Ok(RecordBatch::try_new(self.arrow.clone(), rows.columns().to_vec())?)
    }
    /// The key's columns, in key order and in the table's types, from a user's keys.
    pub fn conform_keys(&self, keys: &RecordBatch) -> Result<Vec<ArrayRef>> { Ok(keys.columns().to_vec()) }
}
