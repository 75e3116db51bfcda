//! What a caller asks of a vector search, and whether it makes sense for the table.

use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::index::vector::{Query, dimensions_of};
use crate::schema::{FieldId, IndexKind, Metric, TableSchema};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct VectorQuery {
    pub values: Vec<f32>,
    /// Needed only if the table has several vector columns.
    pub column: Option<String>,
    /// By default the index's, or L2. Under any other, every row is compared.
    pub metric: Option<Metric>,
    pub ef: Option<usize>,
    pub exact: bool,
    /// Inclusive.
    pub min_distance: Option<f32>,
    /// Exclusive.
    pub max_distance: Option<f32>,
}

impl VectorQuery {
    pub(super) fn resolve(&self, schema: &TableSchema) -> Result<(FieldId, Query)> {
        let column = match &self.column {
            Some(name) => schema.column(name)?,
            None => only_vector_column(schema)?,
        };
        let (name, data_type) = (schema.field(column).name(), schema.field(column).data_type());
        let dimensions = dimensions_of(data_type)
            .ok_or_else(|| Error::Invalid(format!("column '{name}' holds {data_type}, not vectors")))?;
        if self.values.len() != dimensions {
            let given = self.values.len();
            return Err(Error::Invalid(format!(
                "column '{name}' has {dimensions} dimensions, and the query vector {given}"
            )));
        }
        if self.ef == Some(0) {
            return Err(Error::invalid("ef must be at least 1"));
        }
        match (self.min_distance.unwrap_or(f32::NEG_INFINITY), self.max_distance.unwrap_or(f32::INFINITY)) {
            (min, max) if min <= max => {}
            (min, max) => {
                return Err(Error::Invalid(format!("min_distance {min} to max_distance {max} is not a range")));
            }
        }
        let indexed = schema.indexes().iter().find_map(|index| match index.kind {
            IndexKind::Vector(metric) if index.column == column => Some(metric),
            _ => None,
        });
        Ok((column, Query::new(self.metric.or(indexed).unwrap_or_default(), &self.values)?))
    }

    pub(super) fn distances(&self) -> (Bound<f32>, Bound<f32>) {
        let min = self.min_distance.map_or(Bound::Unbounded, Bound::Included);
        (min, self.max_distance.map_or(Bound::Unbounded, Bound::Excluded))
    }
}

fn only_vector_column(schema: &TableSchema) -> Result<FieldId> {
    let is_vector = |column: &FieldId| dimensions_of(schema.field(*column).data_type()).is_some();
    match *schema.columns().iter().copied().filter(is_vector).collect::<Vec<_>>() {
        [] => Err(Error::invalid("the table has no vector column, which is a fixed-size list of floats")),
        [column] => Ok(column),
        ref several => {
            let names: Vec<_> = several.iter().map(|&column| format!("'{}'", schema.field(column).name())).collect();
            Err(Error::Invalid(format!("the table has several vector columns, so name one of {}", names.join(", "))))
        }
    }
}
