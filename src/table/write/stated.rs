//! The parts of a write that are given in SQL. They are kept as text, so that another node can make the same of them.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StructArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{Field, Fields, Schema};
use lance_arrow::json::JsonEncoding;
use serde::{Deserialize, Serialize};

use super::route::checked;
use crate::error::{Error, Result};
use crate::query::Formula;
use crate::schema::TableSchema;
use crate::shard::{Matched, Rewrite};
use crate::table::Table;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::table) struct Stated {
    /// That of a merge.
    pub condition: Option<String>,
    /// Those of an update.
    pub values: Option<Vec<(String, String)>>,
}

impl Stated {
    pub fn test(&self, schema: &TableSchema) -> Result<Option<Matched>> {
        self.condition.as_ref().map(|sql| update_if(schema, sql)).transpose()
    }

    pub fn rewrite(&self, table: &Table) -> Result<Option<Rewrite>> {
        let (Some(values), schema) = (&self.values, table.schema()) else { return Ok(None) };
        let parse = |(column, sql): &(String, String)| {
            let column = schema.column(column)?;
            if schema.key().contains(&column) {
                let name = schema.field(column).name();
                return Err(Error::Invalid(format!("column '{name}' is in the key, and cannot change")));
            }
            Ok((schema.field(column).clone(), Formula::parse(schema.arrow(), sql)?))
        };
        let values = values.iter().map(parse).collect::<Result<Vec<_>>>()?;
        if values.is_empty() {
            return Err(Error::invalid("the update sets no column"));
        }
        let rewrite = move |rows: &RecordBatch| {
            let column = |(field, formula): &(Field, Formula)| {
                Ok((field.name().clone(), cast_for(field, formula.evaluate(rows)?)?))
            };
            Ok(RecordBatch::try_from_iter(values.iter().map(column).collect::<Result<Vec<_>>>()?)?)
        };
        Ok(Some(checked(schema, table.sequence_column(), Arc::new(rewrite))))
    }
}

fn update_if(schema: &TableSchema, sql: &str) -> Result<Matched> {
    // A key's mark means nothing on a field of a struct.
    let fields = schema.arrow().fields().iter().map(|field| field.as_ref().clone().with_metadata(Default::default()));
    let fields = Fields::from_iter(fields);
    let pair = Arc::new(Schema::new(Vec::from(
        ["target", "source"].map(|name| Field::new_struct(name, fields.clone(), false)),
    )));
    let condition = Formula::condition(&pair, sql)?;
    Ok(Matched::UpdateIf(Arc::new(move |stored: &RecordBatch, given: &RecordBatch| {
        let side = |rows: &RecordBatch| {
            Ok(Arc::new(StructArray::try_new(fields.clone(), rows.columns().to_vec(), None)?) as ArrayRef)
        };
        let sides: Result<Vec<_>> = [stored, given].into_iter().map(side).collect();
        condition.test(&RecordBatch::try_new(pair.clone(), sides?)?)
    })))
}

/// SQL has few literals, so Lance casts a value to its column's type: a string to a date, for one.
fn cast_for(field: &Field, values: ArrayRef) -> Result<ArrayRef> {
    if JsonEncoding::of_field(field).is_some() {
        return Ok(values);
    }
    let strict = CastOptions { safe: false, ..CastOptions::default() };
    let failed = |error| Error::Invalid(format!("column '{}': {error}", field.name()));
    cast_with_options(&values, field.data_type(), &strict).map_err(failed)
}
