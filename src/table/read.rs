//! Starts reads: on a view that this node may serve, with the columns that a user names.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};

use super::Table;
use crate::error::{Error, Result};
use crate::query::{self, Rows};
use crate::schema::{FieldId, Keys};
use crate::segment::View;

impl Table {
    /// The table with every write that was acknowledged before this call, for the reads in `query`.
    pub async fn view(&self) -> Result<Arc<View>> {
        self.shards.confirm_ownership().await?;
        self.shards.view().await
    }

    pub async fn get(&self, keys: &RecordBatch, columns: Vec<FieldId>) -> Result<Rows> {
        let keys = Keys::encode(&self.key_columns(keys)?)?;
        self.shards.confirm_ownership().await?;
        query::get(self.schema().clone(), self.shards.newest_first(), keys, columns).await
    }

    /// The named columns, or all of them.
    pub fn columns(&self, names: Option<&[String]>) -> Result<Vec<FieldId>> {
        let Some(names) = names else { return Ok(self.schema().columns().to_vec()) };
        let mut columns = Vec::new();
        for name in names {
            let column = self.schema().column(name)?;
            if columns.contains(&column) {
                return Err(Error::Invalid(format!("column '{name}' is asked for twice")));
            }
            columns.push(column);
        }
        Ok(columns)
    }

    pub(super) fn key_columns(&self, keys: &RecordBatch) -> Result<Vec<ArrayRef>> {
        if self.schema().key().is_empty() {
            return Err(Error::Invalid(format!("table '{}' has no key, so rows cannot be named by one", self.name)));
        }
        self.schema().conform_keys(keys)
    }
}
