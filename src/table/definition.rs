//! Checks what a user asks of a new table, before anything is stored.

use arrow::datatypes::SchemaRef;
use object_store::path::Path;

use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::index::LiveIndex;
use crate::schema::{FieldId, IndexKind, TableSchema};

const EXTENSION: &str = ".lance";
const MAX_NAME_BYTES: usize = 200;

#[derive(Debug, Clone)]
pub struct Definition {
    pub columns: SchemaRef,
    /// If empty, the key that `columns` declares, if any.
    pub key: Vec<String>,
    pub indexes: Vec<(String, IndexKind)>,
    pub shards: u32,
    /// Default: the first key column.
    pub shard_by: Option<String>,
}

impl Definition {
    /// The table's schema, and the column that routes its rows.
    pub(super) fn check(&self) -> Result<(TableSchema, Option<FieldId>)> {
        let schema = TableSchema::define(&self.columns, &self.key, &self.indexes)?;
        Dataset::check_shards(&schema, self.shards)?;
        for spec in schema.indexes() {
            let field = schema.field(spec.column);
            LiveIndex::new(&spec.kind, field.data_type())
                .map_err(|error| Error::Invalid(format!("cannot index column '{}': {error}", field.name())))?;
        }
        let Some(name) = &self.shard_by else {
            let first = schema.key().first().copied();
            return Ok((schema, first));
        };
        let column = schema.column(name)?;
        if !schema.key().contains(&column) {
            return Err(Error::Invalid(format!(
                "cannot shard by '{name}': it is not a key column, so one key could end up in two shards"
            )));
        }
        Ok((schema, Some(column)))
    }
}

/// Where the table of this name lies. A name is never a path.
pub(super) fn root_of(name: &str) -> Result<Path> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::Invalid(format!("a table name is limited to {MAX_NAME_BYTES} characters")));
    }
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    if name.is_empty() || name.starts_with(['.', '-']) || !name.bytes().all(is_plain) {
        return Err(Error::Invalid(format!(
            "{name:?} is not a table name: use ASCII letters, digits and '_', and after the first also '-' and '.'"
        )));
    }
    Ok(Path::from(format!("{name}{EXTENSION}")))
}

pub(super) fn name_of(root: &Path) -> Option<&str> {
    root.filename()?.strip_suffix(EXTENSION).filter(|name| root_of(name).is_ok())
}
