//! What a table holds: its columns, key and indexes, and whether given rows fit them.

mod alter;
mod blob;
mod conform;
mod declare_key;
mod define;
mod index_spec;
mod key;
mod nesting;
mod storable;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema, SchemaRef};
use lance_core::datatypes::Schema as LanceSchema;

pub use alter::{Alteration, Draft};
pub use blob::{Blob, Descriptor, is_blob};
pub use conform::Misfit;
pub use index_spec::{IndexKind, IndexSpec, Metric, TextOptions};
pub use key::Keys;
pub use nesting::unreadable_nesting;
pub use storable::fixed_bytes;

use crate::error::{Error, Result};

/// Lance's id of a column, which outlasts a rename. Segments name top-level columns by it.
pub type FieldId = i32;

/// The Boolean column that marks a delete in the WAL and in a generation.
pub const TOMBSTONE: &str = "_tombstone";

#[derive(Debug)]
pub struct TableSchema {
    lance: Arc<LanceSchema>,
    unloaded: Arc<LanceSchema>,
    arrow: SchemaRef,
    ids: Vec<FieldId>,
    key: Vec<FieldId>,
    blobs: Vec<FieldId>,
    indexes: Vec<IndexSpec>,
}

impl TableSchema {
    /// The schema of a stored table. The key is the one that `lance` declares.
    pub fn new(lance: LanceSchema, indexes: Vec<IndexSpec>) -> Self {
        let mut unloaded = lance.clone();
        unloaded.fields.iter_mut().for_each(|field| field.unloaded_mut());
        Self {
            arrow: Arc::new(Schema::from(&unloaded)),
            unloaded: Arc::new(unloaded),
            blobs: lance.fields.iter().filter(|field| field.is_blob()).map(|field| field.id).collect(),
            ids: lance.top_level_field_ids(),
            key: lance.unenforced_primary_key().iter().map(|field| field.id).collect(),
            lance: Arc::new(lance),
            indexes,
        }
    }

    /// As a manifest declares it.
    pub fn lance(&self) -> &Arc<LanceSchema> {
        &self.lance
    }

    /// As rows have it, which is with a descriptor for each blob.
    pub fn unloaded(&self) -> &Arc<LanceSchema> {
        &self.unloaded
    }

    pub fn arrow(&self) -> &SchemaRef {
        &self.arrow
    }

    /// The top-level columns, in order.
    pub fn columns(&self) -> &[FieldId] {
        &self.ids
    }

    /// The key's columns, in key order. A table may have none.
    pub fn key(&self) -> &[FieldId] {
        &self.key
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key.iter().map(|&column| self.field(column).name().clone()).collect()
    }

    /// What a row takes even if it is all nulls.
    pub fn fixed_row_bytes(&self) -> usize {
        self.arrow().fields().iter().map(|field| fixed_bytes(field.data_type())).sum()
    }

    pub fn indexes(&self) -> &[IndexSpec] {
        &self.indexes
    }

    /// Where a top-level column of this schema stands.
    pub fn position(&self, column: FieldId) -> usize {
        self.ids.iter().position(|&id| id == column).expect("the id comes from this schema")
    }

    pub fn field(&self, column: FieldId) -> &Field {
        self.arrow.field(self.position(column))
    }

    /// The column that a user names.
    pub fn column(&self, name: &str) -> Result<FieldId> {
        let position = self.arrow.index_of(name).map_err(|_| unknown_column(name, &self.arrow))?;
        Ok(self.ids[position])
    }

    /// As `column`, for one that is to route rows.
    pub fn shard_column(&self, name: &str) -> Result<FieldId> {
        let reason = "it is not a key column, so one key could end up in two shards";
        let column = Some(self.column(name)?).filter(|column| self.key().contains(column));
        column.ok_or_else(|| Error::Invalid(format!("cannot shard by '{name}': {reason}")))
    }

    pub fn project(&self, columns: &[FieldId]) -> SchemaRef {
        let fields = columns.iter().map(|&column| self.arrow.fields()[self.position(column)].clone());
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }

    /// A table of just these columns, with no indexes.
    pub fn only(&self, columns: &[FieldId]) -> Self {
        let fields = columns.iter().map(|&column| self.lance.fields[self.position(column)].clone());
        Self::new(LanceSchema { fields: fields.collect(), metadata: Default::default() }, Vec::new())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.lance == other.lance && self.indexes == other.indexes
    }
}

/// The error for a name that is not among `columns`, with the one that was likely meant, or else the first few.
pub fn unknown_column(name: &str, columns: &Schema) -> Error {
    let name: String = name.chars().take(200).collect();
    let likeness = |column: &&String| strsim::jaro_winkler(&column.to_lowercase(), &name.to_lowercase());
    let nearest = columns.fields().iter().map(|field| field.name()).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match nearest {
        Some(nearest) if likeness(&nearest) >= 0.8 || strsim::osa_distance(nearest, &name) == 1 => {
            format!("; the nearest is '{nearest}'")
        }
        Some(_) => {
            let first = Vec::from_iter(columns.fields().iter().take(12).map(|field| format!("'{}'", field.name())));
            let more = if first.len() < columns.fields().len() { " and more" } else { "" };
            format!(" among {}{more}", first.join(", "))
        }
        None => String::new(),
    };
    Error::Invalid(format!("there is no column '{name}'{hint}"))
}
