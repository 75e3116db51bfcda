//! The columns, key and indexes of a new table, from what a user asks for.

use arrow::datatypes::Schema;
use lance_core::datatypes::Schema as LanceSchema;

use super::storable::{declared_position, defined_columns, refused, user_metadata};
use super::{IndexKind, IndexSpec, TableSchema};
use crate::error::{Error, Result};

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
        if self.indexes.iter().any(|index| index.rules_out(column, kind)) {
            return Err(refused(column_name, "the same kind of index is asked for twice"));
        }
        let name = IndexSpec::free_name(column_name, |name| self.indexes.iter().any(|index| index.name == name));
        self.indexes.push(IndexSpec { name, column, kind: kind.clone() });
        Ok(())
    }
}

fn declared_key(columns: &Schema) -> Vec<String> {
    let mut key: Vec<_> = columns.fields().iter().filter(|field| declared_position(field).is_some()).collect();
    key.sort_by_key(|field| declared_position(field));
    key.into_iter().map(|field| field.name().clone()).collect()
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType::*;
    use arrow::datatypes::{DataType, Field, Fields, IntervalUnit, TimeUnit};
    use lance_arrow::BLOB_META_KEY;
    use lance_core::datatypes::{
        LANCE_UNENFORCED_PRIMARY_KEY as KEY_MARK, LANCE_UNENFORCED_PRIMARY_KEY_POSITION as KEY_POSITION,
    };

    use super::*;
    use crate::schema::TextOptions;
    use crate::schema::storable::{MAX_DEPTH, MAX_FIELDS};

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
        let list = |item| DataType::new_list(item, true);
        let record = |first| Struct(vec![field("f", first)].into());
        let pair = |item| DataType::new_fixed_size_list(item, 2, true);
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
            (field("c", list(pair(record(Int32)))), "'c': it has a fixed-size list of structs"),
            (field("c", record(pair(record(Int32)))), "'c': it has a fixed-size list of structs"),
            (field("c", pair(record(list(Int32)))), "'c': it has a fixed-size list of structs"),
            (field("c", list(record(list(list(Int32))))), "'c': it has a list of structs that begin with"),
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
