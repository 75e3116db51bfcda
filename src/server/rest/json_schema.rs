//! A table's columns as JSON. The specification and `lancedb` give the types different names.

use arrow::datatypes::{DataType, Field, Schema};
use lance_core::datatypes::LogicalType;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::server::convert;

pub(super) fn describe(stored: &Schema, is_lancedb: bool) -> Result<Value> {
    let schema = convert::shown(stored);
    if is_lancedb {
        let fields = schema.fields().iter().map(|column| field(column)).collect::<Result<Vec<_>>>()?;
        return Ok(json!({ "fields": fields, "metadata": schema.metadata }));
    }
    serde_json::to_value(lance_namespace::schema::arrow_schema_to_json(&schema)?).map_err(Error::internal)
}

/// With the names that Lance's manifests use, which keep a timestamp's unit and zone.
fn field(column: &Field) -> Result<Value> {
    let kind = match column.data_type() {
        DataType::List(item) => json!({ "type": "list", "fields": [field(item)?] }),
        DataType::LargeList(item) => json!({ "type": "large_list", "fields": [field(item)?] }),
        DataType::Map(entries, _) => json!({ "type": "map", "fields": [field(entries)?] }),
        DataType::FixedSizeList(item, length) => {
            json!({ "type": "fixed_size_list", "fields": [field(item)?], "length": length })
        }
        DataType::FixedSizeBinary(length) => json!({ "type": "fixed_size_binary", "length": length }),
        DataType::Struct(fields) => {
            json!({ "type": "struct", "fields": fields.iter().map(|child| field(child)).collect::<Result<Vec<_>>>()? })
        }
        plain => json!({ "type": LogicalType::try_from(plain)?.to_string() }),
    };
    Ok(json!({ "name": column.name(), "type": kind, "nullable": column.is_nullable(), "metadata": column.metadata() }))
}
