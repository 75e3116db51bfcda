//! Checks what a user asks of a new table, before anything is stored.

use arrow::datatypes::SchemaRef;

use super::StreamOptions;
use crate::error::Result;
use crate::format::dataset::{Dataset, Streams};
use crate::index::LiveIndex;
use crate::schema::{FieldId, IndexKind, TableSchema};

#[derive(Debug, Clone)]
pub struct Definition {
    pub columns: SchemaRef,
    /// If empty, the key that `columns` declares, if any.
    pub key: Vec<String>,
    pub indexes: Vec<(String, IndexKind)>,
    pub shards: u32,
    /// Default: the first key column.
    pub shard_by: Option<String>,
    /// For each key, the row with the greatest value in this column wins.
    pub sequence: Option<String>,
    pub options: StreamOptions,
}

impl Definition {
    /// One shard and no indexes, with the key that the columns declare.
    pub fn of(columns: SchemaRef) -> Self {
        let (key, indexes, options) = Default::default();
        Self { columns, key, indexes, shards: 1, shard_by: None, sequence: None, options }
    }

    pub(super) fn streams(&self, schema: &TableSchema) -> Result<Streams> {
        self.options.applied_to(Streams::new(schema, self.sequence.as_deref())?, schema)
    }

    /// The table's schema, and the column that routes its rows.
    pub(super) fn check(&self) -> Result<(TableSchema, Option<FieldId>)> {
        let schema = TableSchema::define(&self.columns, &self.key, &self.indexes)?;
        Dataset::check_shards(&schema, self.shards)?;
        for spec in schema.indexes() {
            LiveIndex::check(&spec.kind, schema.field(spec.column))?;
        }
        let column = self.shard_by.as_ref().map(|name| schema.shard_column(name)).transpose()?;
        let column = column.or(schema.key().first().copied());
        Ok((schema, column))
    }
}
