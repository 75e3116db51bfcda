//! Turns the columns that a user asks for into ones that every layer can store.
//!
//! A row that is in the WAL must be flushable, so whatever Lance's writer would refuse is refused here.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Fields, TimeUnit, validate_decimal_precision_and_scale,
};
use lance_core::datatypes::{
    LANCE_UNENFORCED_PRIMARY_KEY as KEY_MARK, LANCE_UNENFORCED_PRIMARY_KEY_POSITION as KEY_POSITION,
};
use lance_core::utils::parse::str_is_truthy;

use super::{TOMBSTONE, blob, is_blob, unreadable_nesting};
use crate::error::{Error, Result};

/// Nested fields count too.
pub(super) const MAX_FIELDS: usize = 2048;
pub(super) const MAX_DEPTH: usize = 16;
const MAX_NAME_BYTES: usize = 255;
/// A null of a fixed-size type takes as much room as a value, and a delete is a row of nulls.
const MAX_FIXED_BYTES: usize = 1 << 20;

/// Names that Pennon or Lance's scanners add to rows, beside Lance's system columns.
const RESERVED: [&str; 6] = [TOMBSTONE, "_distance", "_score", "_relevance_score", "_memtable_gen", "*"];

/// Columns as they are stored, in a table that has `other_fields` fields besides.
pub(super) fn defined_columns(columns: &Fields, other_fields: usize) -> Result<Vec<Field>> {
    let fields = Definer { fields: other_fields }.fields(columns, "", 0)?;
    match fields.iter().find(|field| is_reserved(field.name())) {
        Some(field) => Err(refused(field.name(), "the name is reserved")),
        None => Ok(fields),
    }
}

pub(super) fn refused(column: &str, reason: impl Display) -> Error {
    Error::Invalid(format!("column '{column}': {reason}"))
}

fn is_reserved(name: &str) -> bool {
    RESERVED.contains(&name) || lance_core::is_system_column(name)
}

/// Where Lance's metadata puts a field in the key. Marked fields with no position come last.
pub(super) fn declared_position(field: &Field) -> Option<u32> {
    let position = field.metadata().get(KEY_POSITION).and_then(|position| position.parse().ok());
    let marked = position.is_some() || field.metadata().get(KEY_MARK).is_some_and(|mark| str_is_truthy(mark));
    marked.then(|| position.filter(|&position| position > 0).unwrap_or(u32::MAX))
}

/// Drops what instructs Lance: another table's field ids and keys, and encoding hints, some of
/// which fail only when a page is written.
pub(super) fn user_metadata(metadata: &HashMap<String, String>) -> HashMap<String, String> {
    let instructs = |key: &str| key == "packed" || ["lance:", "lance-"].iter().any(|prefix| key.starts_with(prefix));
    metadata.iter().filter(|(key, _)| !instructs(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The bytes that a row takes whatever it holds, leaving out what strings and lists point to.
pub fn fixed_bytes(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeBinary(width) => *width as usize,
        DataType::FixedSizeList(item, width) => fixed_bytes(item.data_type()).saturating_mul(*width as usize),
        DataType::Struct(fields) => {
            fields.iter().map(|field| fixed_bytes(field.data_type())).fold(1, usize::saturating_add)
        }
        DataType::Null | DataType::Boolean => 1,
        other => other.primitive_width().unwrap_or(size_of::<i32>()),
    }
}

/// Walks a schema, counting its fields. `path` is always the dotted name of the field in hand.
struct Definer {
    fields: usize,
}

impl Definer {
    fn fields(&mut self, fields: &Fields, parent: &str, depth: usize) -> Result<Vec<Field>> {
        if fields.is_empty() {
            return Err(match depth {
                0 => Error::invalid("a table needs at least one column"),
                _ => refused(parent, "Lance cannot store a struct with no fields"),
            });
        }
        let mut names = HashSet::new();
        let mut defined = Vec::new();
        for (position, field) in fields.iter().enumerate() {
            let name = field.name();
            let shown: String = name.chars().take(MAX_NAME_BYTES).collect();
            let path = if depth == 0 { shown } else { format!("{parent}.{shown}") };
            if name.is_empty() {
                return Err(refused(&path, format!("the name of field {} of {} is empty", position + 1, fields.len())));
            } else if name.len() > MAX_NAME_BYTES {
                return Err(Error::TooLarge(format!("column '{path}': a name is limited to {MAX_NAME_BYTES} bytes")));
            } else if name.contains(['.', '`']) {
                return Err(refused(&path, "a name cannot hold '.' or '`', which Lance reads as part of a path"));
            } else if !names.insert(name) {
                return Err(refused(&path, "the name is used twice"));
            }
            defined.push(self.field(field, &path, depth)?);
        }
        Ok(defined)
    }

    fn field(&mut self, field: &Field, path: &str, depth: usize) -> Result<Field> {
        self.fields += 1;
        if self.fields > MAX_FIELDS {
            return Err(Error::TooLarge(format!("a table is limited to {MAX_FIELDS} columns, nested fields included")));
        }
        if depth > MAX_DEPTH {
            return Err(Error::TooLarge(format!("column '{path}': nesting is limited to {MAX_DEPTH} levels")));
        }
        let metadata = field.metadata();
        if is_blob(field) {
            let plain = Field::new(field.name(), DataType::Null, field.is_nullable());
            return match depth {
                0 => Ok(blob::declared(plain.with_metadata(user_metadata(metadata)))),
                _ => Err(refused(path, "only a top-level column can hold blobs")),
            };
        }
        if depth > 0 && declared_position(field).is_some() {
            return Err(refused(path, "only a top-level column can be part of the key"));
        }
        let data_type = self.data_type(field.data_type(), path, depth)?;
        if fixed_bytes(&data_type) > MAX_FIXED_BYTES {
            return Err(Error::TooLarge(format!(
                "column '{path}': a fixed-size value is limited to {MAX_FIXED_BYTES} bytes"
            )));
        }
        if let Some(reason) = unreadable_nesting(&data_type).filter(|_| depth == 0) {
            return Err(refused(path, format!("it has {reason}")));
        }
        let nullable = field.is_nullable() || data_type.is_null();
        Ok(Field::new(field.name(), data_type, nullable).with_metadata(user_metadata(metadata)))
    }

    /// Producers disagree on the name of a list's item, and it carries no meaning.
    fn item(&mut self, item: &FieldRef, path: &str, depth: usize) -> Result<Field> {
        Ok(self.field(item, path, depth + 1)?.with_name(Field::LIST_FIELD_DEFAULT_NAME))
    }

    fn data_type(&mut self, given: &DataType, path: &str, depth: usize) -> Result<DataType> {
        use DataType::*;
        use TimeUnit::*;
        let unsupported = || refused(path, format!("Lance cannot store the type {given}"));
        Ok(match given {
            // These are ways to hold values, and Lance picks its own for each page. A dictionary's
            // index type could also overflow once the rows of many batches meet in one file.
            Dictionary(_, values) => self.data_type(values, path, depth)?,
            RunEndEncoded(_, values) => self.data_type(values.data_type(), path, depth)?,
            Utf8View => Utf8,
            BinaryView => Binary,

            List(item) | ListView(item) => List(self.item(item, path, depth)?.into()),
            LargeList(item) | LargeListView(item) => LargeList(self.item(item, path, depth)?.into()),
            Struct(fields) => Struct(self.fields(fields, path, depth + 1)?.into()),
            FixedSizeList(item, width @ 1..) => {
                // The items of a null list are null, and Lance refuses those in a non-nullable field.
                let item = self.item(item, path, depth)?.with_nullable(true);
                if !is_fixed(item.data_type()) && !matches!(item.data_type(), Struct(_)) {
                    return Err(unsupported());
                }
                FixedSizeList(item.into(), *width)
            }
            Map(entries, _) => {
                let Struct(pair) = entries.data_type() else { return Err(unsupported()) };
                let [key, value] = &pair[..] else { return Err(unsupported()) };
                let key = self.field(key, path, depth + 2)?.with_name("key").with_nullable(false);
                let value = self.field(value, path, depth + 2)?.with_name("value");
                Map(Arc::new(Field::new_struct("entries", vec![key, value], false)), false)
            }

            &(Decimal32(precision, scale) | Decimal64(precision, scale) | Decimal128(precision, scale)) => {
                validate_decimal_precision_and_scale::<Decimal128Type>(precision, scale).map_err(|_| unsupported())?;
                Decimal128(precision, scale)
            }
            &Decimal256(precision, scale) => {
                validate_decimal_precision_and_scale::<Decimal256Type>(precision, scale).map_err(|_| unsupported())?;
                given.clone()
            }
            Timestamp(_, Some(zone)) if zone.parse::<Tz>().is_err() => {
                return Err(refused(path, format!("there is no time zone '{zone}'")));
            }
            Null | Boolean | Utf8 | LargeUtf8 | Binary | LargeBinary | FixedSizeBinary(1..) => given.clone(),
            Timestamp(..) | Date32 | Date64 | Duration(_) => given.clone(),
            Time32(Second | Millisecond) | Time64(Microsecond | Nanosecond) => given.clone(),
            number if number.is_numeric() => given.clone(),
            _ => return Err(unsupported()),
        })
    }
}

fn is_fixed(data_type: &DataType) -> bool {
    match data_type {
        DataType::FixedSizeList(item, _) => is_fixed(item.data_type()),
        DataType::Boolean | DataType::FixedSizeBinary(_) => true,
        other => other.is_primitive(),
    }
}
