//! Turns the schema that a user asks for into one that every layer can store.
//!
//! A row that is in the WAL must be flushable, so whatever Lance's writer would refuse is refused here.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::datatypes::{
    DataType, Decimal128Type, Decimal256Type, Field, FieldRef, Fields, Schema, TimeUnit,
    validate_decimal_precision_and_scale,
};
use lance_core::datatypes::{
    LANCE_UNENFORCED_PRIMARY_KEY as KEY_MARK, LANCE_UNENFORCED_PRIMARY_KEY_POSITION as KEY_POSITION,
    Schema as LanceSchema,
};
use lance_core::utils::parse::str_is_truthy;

use super::{IndexKind, IndexSpec, TOMBSTONE, TableSchema, blob, is_blob};
use crate::error::{Error, Result};

/// Nested fields count too.
const MAX_FIELDS: usize = 2048;
const MAX_DEPTH: usize = 16;
const MAX_NAME_BYTES: usize = 255;
/// A null of a fixed-size type takes as much room as a value, and a delete is a row of nulls.
const MAX_FIXED_BYTES: usize = 1 << 20;

/// Names that Pennon or Lance's scanners add to rows, beside Lance's system columns.
const RESERVED: [&str; 6] = [TOMBSTONE, "_distance", "_score", "_relevance_score", "_memtable_gen", "*"];

impl TableSchema {
    /// Checks what a user asks for, and gives the columns their ids.
    ///
    /// If `key` is empty, the key is the one that Lance's metadata in `columns` declares, if any.
    pub fn define(columns: &Schema, key: &[String], indexes: &[(String, IndexKind)]) -> Result<Self> {
        let fields = defined_columns(columns.fields(), 0)?;
        let key = if key.is_empty() { declared_key(columns) } else { key.to_vec() };
        let arrow = Schema::new_with_metadata(fields, user_metadata(columns.metadata()));
        let mut schema =
            Self::new(LanceSchema::try_from(&arrow).map_err(Error::invalid)?, Vec::new()).with_key(&key)?;
        for (column, kind) in indexes {
            schema.add_index(column, kind)?;
        }
        Ok(schema)
    }

    /// A table as a node describes it to a client, for checking rows before they are sent.
    pub fn described(columns: &Schema, key: &[String]) -> Result<Self> {
        let mut schema = Self::new(LanceSchema::try_from(columns)?, Vec::new());
        schema.key = key.iter().map(|name| schema.column(name)).collect::<Result<_>>()?;
        Ok(schema)
    }

    fn add_index(&mut self, column_name: &str, kind: &IndexKind) -> Result<()> {
        let column = self.column(column_name)?;
        let same_kind = |index: &IndexSpec| std::mem::discriminant(&index.kind) == std::mem::discriminant(kind);
        if self.indexes.iter().any(|index| index.column == column && same_kind(index)) {
            return Err(refused(column_name, "the same kind of index is asked for twice"));
        }
        let name = IndexSpec::free_name(column_name, |name| self.indexes.iter().any(|index| index.name == name));
        self.indexes.push(IndexSpec { name, column, kind: kind.clone() });
        Ok(())
    }
}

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
fn declared_position(field: &Field) -> Option<u32> {
    let position = field.metadata().get(KEY_POSITION).and_then(|position| position.parse().ok());
    let marked = position.is_some() || field.metadata().get(KEY_MARK).is_some_and(|mark| str_is_truthy(mark));
    marked.then(|| position.filter(|&position| position > 0).unwrap_or(u32::MAX))
}

fn declared_key(columns: &Schema) -> Vec<String> {
    let mut key: Vec<_> = columns.fields().iter().filter(|field| declared_position(field).is_some()).collect();
    key.sort_by_key(|field| declared_position(field));
    key.into_iter().map(|field| field.name().clone()).collect()
}

/// Drops what instructs Lance: another table's field ids and keys, and encoding hints, some of
/// which fail only when a page is written.
fn user_metadata(metadata: &HashMap<String, String>) -> HashMap<String, String> {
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

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType::*;
    use arrow::datatypes::IntervalUnit;
    use lance_arrow::BLOB_META_KEY;

    use super::*;
    use crate::schema::TextOptions;

    fn field(name: &str, data_type: DataType) -> Field {
        Field::new(name, data_type, true)
    }

    fn with(field: Field, key: &str, value: &str) -> Field {
        field.with_metadata([(key.to_owned(), value.to_owned())].into())
    }

    fn define(fields: Vec<Field>, key: &[&str]) -> Result<TableSchema> {
        TableSchema::define(&Schema::new(fields), &key.iter().map(|&name| name.into()).collect::<Vec<_>>(), &[])
    }

    #[test]
    fn what_would_fail_a_flush_is_refused_by_name() {
        let deep = (0..=MAX_DEPTH).fold(Int32, |inner, _| DataType::new_list(inner, true));
        let cases = [
            (field("id", Utf8), "column 'id': the name is used twice"),
            (field("", Utf8), "field 2 of 2 is empty"),
            (field("_tombstone", Boolean), "'_tombstone': the name is reserved"),
            (field("_rowid", UInt64), "'_rowid': the name is reserved"),
            (field("a.b", Utf8), "'a.b': a name cannot hold"),
            (field(&"n".repeat(256), Utf8), "limited to 255 bytes"),
            (field("c", Interval(IntervalUnit::DayTime)), "'c': Lance cannot store"),
            (field("c", DataType::new_fixed_size_list(Utf8, 2, true)), "'c': Lance cannot store"),
            (field("c", DataType::new_fixed_size_list(Float32, 0, true)), "'c': Lance cannot store"),
            (field("c", DataType::new_fixed_size_list(Float32, i32::MAX, true)), "'c': a fixed-size value is limited"),
            (field("c", Decimal128(50, 2)), "'c': Lance cannot store"),
            (field("c", Timestamp(TimeUnit::Second, Some("Mars".into()))), "no time zone 'Mars'"),
            (field("c", Struct(vec![field("s", Struct(Fields::empty()))].into())), "'c.s': Lance cannot store"),
            (field("c", Struct(vec![with(field("k", Int32), KEY_MARK, "true")].into())), "'c.k': only a top-level"),
            (field("c", List(with(field("item", LargeBinary), BLOB_META_KEY, "true").into())), "can hold blobs"),
            (field("c", deep), "'c': nesting is limited to 16"),
        ];
        for (bad, expected) in cases {
            let error = define(vec![field("id", Int64), bad], &["id"]).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
        let many = (0..=MAX_FIELDS).map(|number| field(&format!("c{number}"), Int8)).collect();
        assert!(matches!(define(many, &[]), Err(Error::TooLarge(_))));
    }

    #[test]
    fn a_bad_key_is_refused_by_name() {
        let cases: [(&[&str], _); 3] = [
            (&["idd"], "no column 'idd'; the nearest is 'id'"),
            (&["id", "id"], "'id': it is in the key twice"),
            (&["price"], "'price': a key is an integer, a Boolean, a string or variable-length binary, not Float64"),
        ];
        for (key, expected) in cases {
            let error = define(vec![field("id", Int64), field("price", Float64)], key).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn the_key_comes_from_the_argument_or_else_the_metadata() {
        let fields = vec![
            with(field("a", Utf8), KEY_MARK, "yes"),
            with(field("b", Int32), KEY_POSITION, "1"),
            with(field("c", Int32), "lance:field_id", "0"),
        ];
        assert_eq!(define(fields.clone(), &[]).unwrap().key(), [1, 0]);
        let schema = define(fields, &["c"]).unwrap();
        assert_eq!((schema.key(), schema.columns()), (&[2][..], &[0, 1, 2][..]));
        assert!(!schema.field(2).is_nullable() && schema.field(0).is_nullable());
    }

    #[test]
    fn encodings_are_stored_as_their_values() {
        let tags = DataType::new_list(Dictionary(Box::new(Int8), Box::new(Utf8)), true);
        let schema = define(vec![field("id", Utf8View), field("tags", tags)], &["id"]).unwrap();
        let types: Vec<_> = schema.arrow().fields().iter().map(|field| field.data_type().clone()).collect();
        assert_eq!(types, [Utf8, DataType::new_list(Utf8, true)]);
    }

    #[test]
    fn indexes_of_one_column_get_different_names() {
        let columns = Schema::new(vec![field("title", Utf8)]);
        let mut indexes =
            vec![("title".into(), IndexKind::BTree), ("title".into(), IndexKind::Text(TextOptions::default()))];
        let schema = TableSchema::define(&columns, &[], &indexes).unwrap();
        assert_eq!(schema.indexes().iter().map(|index| &index.name).collect::<Vec<_>>(), ["title_idx", "title_idx2"]);
        indexes.push(("title".into(), IndexKind::BTree));
        assert!(TableSchema::define(&columns, &[], &indexes).unwrap_err().to_string().contains("twice"));
    }
}
