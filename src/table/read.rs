//! Starts reads: on a view that this node may serve, with the columns that a user names.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{ArrayRef, RecordBatch};

use super::{At, Table};
use crate::error::{Error, Result};
use crate::query::{self, Rows, Whole};
use crate::schema::{FieldId, Keys, TableSchema};
use crate::segment::{Masked, Segment, StoredSegment, View};

/// A table to read, as it is or as it was.
pub struct Reader {
    table: Arc<Table>,
    past: Option<Arc<StoredSegment>>,
}

impl Table {
    /// Without `at` it reads the present, and costs nothing.
    pub async fn reader(self: Arc<Self>, at: Option<At>) -> Result<Reader> {
        let past = match at {
            Some(At::Fresh) => return Ok(Reader { table: Box::pin(self.caught_up()).await?, past: None }),
            Some(at) => Some(Box::pin(self.past(&at)).await?),
            None => None,
        };
        Ok(Reader { table: self, past })
    }

    /// This node's share of the table, with every write that was acknowledged before this call.
    pub async fn view(&self) -> Result<Arc<View>> {
        self.confirm_ownership().await?;
        self.shards.view().await
    }

    pub async fn get(&self, keys: &RecordBatch, columns: Vec<FieldId>) -> Result<Rows> {
        let key = self.key_columns(keys)?;
        if self.others.is_some() {
            return Box::pin(self.get_everywhere(key, columns)).await;
        }
        let keys = Keys::encode(&key)?;
        query::get(self.schema().clone(), self.newest_first().await?, keys, columns).await
    }

    pub(super) async fn newest_first(&self) -> Result<Vec<Arc<dyn Segment>>> {
        self.confirm_ownership().await?;
        let segments = self.shards.newest_first();
        self.shards.check_not_superseded().map(|()| segments)
    }

    /// The named columns, or all of them.
    pub fn columns(&self, names: Option<&[String]>) -> Result<Vec<FieldId>> {
        named_columns(self.schema(), names)
    }

    pub(super) fn key_columns(&self, keys: &RecordBatch) -> Result<Vec<ArrayRef>> {
        self.check_keyed()?;
        self.schema().conform_keys(keys)
    }

    async fn confirm_ownership(&self) -> Result<()> {
        // The replay may have given a write that the last owner logged and has yet to show.
        self.shards.outlast_predecessors().await;
        let Err(error) = self.shards.confirm_ownership().await else { return Ok(()) };
        match self.answers_for_good.load(Ordering::SeqCst) {
            true => Ok(()),
            false if !self.is_aligned() => Err(super::moved(&self.name)),
            false => Err(error),
        }
    }
}

impl Reader {
    pub fn schema(&self) -> &Arc<TableSchema> {
        self.past.as_ref().map_or(self.table.schema(), |past| past.schema())
    }

    /// The base table's version, which is all there is to the past.
    pub fn base(&self) -> Arc<StoredSegment> {
        self.past.clone().unwrap_or_else(|| self.table.shards.base())
    }

    pub fn columns(&self, names: Option<&[String]>) -> Result<Vec<FieldId>> {
        named_columns(self.schema(), names)
    }

    pub async fn view(&self) -> Result<Whole> {
        let Some(past) = &self.past else { return self.table.whole().await };
        let segments = (!past.rows().is_empty()).then(|| Masked { segment: past.clone(), live: past.rows().clone() });
        Ok(Arc::new(View { schema: past.schema().clone(), segments: segments.into_iter().collect() }).into())
    }

    pub async fn get(&self, keys: &RecordBatch, columns: Vec<FieldId>) -> Result<Rows> {
        let Some(past) = &self.past else { return self.table.get(keys, columns).await };
        let keys = Keys::encode(&past.schema().conform_keys(keys)?)?;
        query::get(past.schema().clone(), vec![past.clone() as Arc<dyn Segment>], keys, columns).await
    }
}

fn named_columns(schema: &TableSchema, names: Option<&[String]>) -> Result<Vec<FieldId>> {
    let Some(names) = names else { return Ok(schema.columns().to_vec()) };
    let mut columns = Vec::new();
    for name in names {
        let column = schema.column(name)?;
        if columns.contains(&column) {
            return Err(Error::Invalid(format!("column '{name}' is asked for twice")));
        }
        columns.push(column);
    }
    Ok(columns)
}
