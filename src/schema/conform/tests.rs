use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType::*;
use arrow::datatypes::{DataType, Field, Float32Type, Int8Type, Schema, TimeUnit};

use crate::error::{Error, Result};
use crate::schema::TableSchema;

fn table(fields: Vec<Field>, key: &[&str]) -> TableSchema {
    TableSchema::define(&Schema::new(fields), &key.iter().map(|&name| name.into()).collect::<Vec<_>>(), &[]).unwrap()
}

fn batch(columns: Vec<(&str, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

/// An array from a JSON list of its values.
fn array(data_type: &DataType, values: &str) -> ArrayRef {
    let schema = Arc::new(Schema::new(vec![Field::new("c", data_type.clone(), true)]));
    let values: Vec<serde_json::Value> = serde_json::from_str(values).unwrap();
    let rows: String = values.iter().map(|value| format!("{{\"c\": {value}}}\n")).collect();
    arrow::json::ReaderBuilder::new(schema).build(rows.as_bytes()).unwrap().next().unwrap().unwrap().column(0).clone()
}

fn conform(given: ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let table = table(vec![Field::new("c", wanted.clone(), true)], &[]);
    Ok(table.conform_rows(&batch(vec![("c", given)]))?.column(0).clone())
}

fn list(item: DataType) -> DataType {
    DataType::new_list(item, true)
}

fn vector(item: DataType, width: i32) -> DataType {
    DataType::new_fixed_size_list(item, width, true)
}

fn record(fields: &[(&str, DataType)]) -> DataType {
    Struct(fields.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect())
}

fn stamp(unit: TimeUnit, zone: Option<&str>) -> DataType {
    Timestamp(unit, zone.map(Into::into))
}

#[test]
fn values_that_fit_are_converted() {
    let map = |key: &str, value| {
        Field::new_map("", "pairs", Field::new(key, Utf8, false), Field::new("v", value, true), false, true)
    };
    let entries =
        Field::new_map("", "entries", Field::new("key", Utf8, false), Field::new("value", Int8, true), false, true);
    let cases = [
        (Int64, Int32, "[1, null, -2147483648]"),
        (Int64, UInt8, "[0, 255]"),
        (Int64, Float64, "[9007199254740992]"),
        (Float64, Int64, "[3.0, -0.0, null]"),
        (Float64, Float32, "[0.1, 1e-60, 3e38]"),
        (Float64, Decimal128(5, 2), "[19.99]"),
        (Decimal128(9, 4), Decimal128(5, 2), "[19.99]"),
        (LargeUtf8, Utf8, r#"["é", null]"#),
        (Utf8View, LargeUtf8, r#"["longer than twelve bytes", null]"#),
        (Binary, FixedSizeBinary(2), r#"["00ff", null]"#),
        (Null, vector(Float32, 2), "[null, null]"),
        (Float64, Utf8, "[null]"),
        (stamp(TimeUnit::Nanosecond, None), stamp(TimeUnit::Second, None), r#"["1960-02-03T04:05:06", null]"#),
        (
            stamp(TimeUnit::Second, Some("+02:00")),
            stamp(TimeUnit::Microsecond, Some("UTC")),
            r#"["2024-02-03T04:05:06Z"]"#,
        ),
        (stamp(TimeUnit::Nanosecond, None), Date32, r#"["2024-02-03"]"#),
        (Time64(TimeUnit::Microsecond), Time32(TimeUnit::Second), r#"["04:05:06"]"#),
        (list(Float64), vector(Float32, 2), "[[0.1, 2], null, [3, 4]]"),
        (list(Int64), vector(Float16, 2), "[null, [1, 2049]]"),
        (vector(Float64, 2), vector(Float32, 2), "[[0.1, 2], null]"),
        (vector(Int64, 2), list(Int8), "[[1, 2], null, [3, null]]"),
        (list(Null), list(Utf8), "[[], null, [null]]"),
        (list(list(Int64)), DataType::new_large_list(list(Int8), true), "[[[1], null, []], null]"),
        (map("k", Int64).data_type().clone(), entries.data_type().clone(), r#"[{"a": 1}, null, {}]"#),
        (
            list(record(&[("b", LargeUtf8), ("a", Int64)])),
            list(record(&[("a", Int8), ("b", Utf8), ("absent", Float32)])),
            r#"[[{"a": 1, "b": "x"}, null], null]"#,
        ),
    ];
    for (given, wanted, values) in cases {
        let expected = array(&wanted, values);
        assert_eq!(&conform(array(&given, values), &wanted).unwrap(), &expected, "{given} as {wanted}");
        let tail = |array: ArrayRef| array.slice(1, array.len() - 1);
        assert_eq!(&conform(tail(array(&given, values)), &wanted).unwrap(), &tail(expected), "a slice of {given}");
    }
    let tags: DictionaryArray<Int8Type> = [Some("a"), None, Some("a")].into_iter().collect();
    assert_eq!(&conform(Arc::new(tags), &Utf8).unwrap(), &array(&Utf8, r#"["a", null, "a"]"#));
}

#[test]
fn nothing_lossy_passes_and_the_error_names_the_row() {
    let cases = [
        (Int64, Int32, "[1, 2147483648]", "'c', row 1: 2147483648 does not fit Int32"),
        (Int64, UInt64, "[-1]", "row 0: -1 does not fit"),
        (Int64, Float64, "[9007199254740993]", "row 0: 9007199254740993 does not fit"),
        (Int64, Float64, "[9223372036854775807]", "does not fit"),
        (Int64, Float16, "[100000]", "does not fit"),
        (Float64, Int64, "[1, null, 1.5]", "row 2: 1.5 does not fit"),
        (Float64, Int64, r#"["NaN"]"#, "NaN does not fit"),
        (Float64, Float32, "[1e39]", "does not fit Float32"),
        (Float64, Decimal128(5, 2), "[0.125]", "does not fit"),
        (Decimal128(9, 4), Int64, "[1.5]", "does not fit"),
        (Binary, FixedSizeBinary(2), r#"["00ff", "00"]"#, "row 1: 00 does not fit"),
        (Utf8, Int64, r#"["1"]"#, "'c': expected Int64, found Utf8"),
        (Int64, Utf8, "[1]", "expected Utf8, found Int64"),
        (Int64, Boolean, "[1]", "expected Boolean"),
        (Int64, Date32, "[1]", "expected Date32"),
        (Float64, vector(Float32, 1), "[1]", "found Float64"),
        (stamp(TimeUnit::Millisecond, None), stamp(TimeUnit::Second, None), "[1000, 1001]", "row 1"),
        (
            stamp(TimeUnit::Second, None),
            stamp(TimeUnit::Nanosecond, None),
            r#"["9999-01-01T00:00:00"]"#,
            "does not fit",
        ),
        (stamp(TimeUnit::Second, None), Date64, "[1]", "does not fit"),
        (stamp(TimeUnit::Second, None), stamp(TimeUnit::Second, Some("UTC")), "[1]", "time zone"),
        (list(Float64), vector(Float32, 2), "[[1, 2], null, [3]]", "row 2: expected 2 values, found 1"),
        (vector(Float32, 3), vector(Float32, 4), "[[1, 2, 3]]", "row 0: expected 4 values, found 3"),
        (vector(Float32, 2), vector(Float32, 2), "[null, [1, null]]", "row 1: value 1 of the vector is null"),
        (list(Float64), vector(Float16, 2), "[null, [1, 2], [1, 70000]]", "row 2: 70000.0 does not fit Float16"),
        (list(Utf8), vector(Float32, 1), r#"[["1"]]"#, "expected Float32, found Utf8"),
        (
            list(record(&[("a", Int64)])),
            list(record(&[("a", Int8)])),
            r#"[[], [{"a": 1}], [], [{"a": 300}]]"#,
            "'c.a', row 3",
        ),
        (record(&[("nmae", Utf8)]), record(&[("name", Utf8)]), r#"[{"nmae": "x"}]"#, "'c': there is no column 'nmae'"),
    ];
    for (given, wanted, values, expected) in cases {
        let error = conform(array(&given, values), &wanted).unwrap_err().to_string();
        assert!(error.contains(expected), "{given} as {wanted}: {error}");
    }
}

#[test]
fn what_lies_under_a_null_is_not_judged() {
    let nulls = Some(NullBuffer::from(vec![true, false]));
    let values = array(&Int64, "[1, 300]");
    let field = Arc::new(Field::new("a", Int64, true));
    let records = StructArray::new(vec![field.clone()].into(), vec![values.clone()], nulls.clone());
    let wanted = record(&[("a", Int8)]);
    assert_eq!(&conform(Arc::new(records), &wanted).unwrap(), &array(&wanted, r#"[{"a": 1}, null]"#));
    let lists = ListArray::new(field, OffsetBuffer::from_lengths([1, 1]), values, nulls);
    assert_eq!(&conform(Arc::new(lists), &list(Int8)).unwrap(), &array(&list(Int8), "[[1], null]"));
}

#[test]
fn matching_vectors_are_not_copied() {
    let given = array(&vector(Float32, 2), "[[1, 2], null]");
    let address =
        |array: &ArrayRef| array.as_fixed_size_list().values().as_primitive::<Float32Type>().values().as_ptr();
    assert_eq!(address(&conform(given.clone(), &vector(Float32, 2)).unwrap()), address(&given));
}

fn documents() -> TableSchema {
    let fields = vec![Field::new("id", Utf8, true), Field::new("rank", Int32, false), Field::new("note", Utf8, true)];
    table(fields, &["id"])
}

#[test]
fn columns_are_matched_by_name() {
    let (id, rank) = (array(&Utf8, r#"["a"]"#), array(&Int32, "[7]"));
    let rows = documents().conform_rows(&batch(vec![("rank", rank.clone()), ("id", id.clone())])).unwrap();
    assert_eq!(rows.columns(), [id.clone(), rank.clone(), new_null_array(&Utf8, 1)]);

    let long = Arc::new(StringArray::from(vec!["k".repeat(4097)]));
    let cases = [
        (vec![("id", id.clone())], "column 'rank': it is missing, and cannot be null"),
        (vec![("id", id.clone()), ("rank", array(&Int32, "[null]"))], "column 'rank', row 0: the value cannot be null"),
        (vec![("id", array(&Utf8, "[null]")), ("rank", rank.clone())], "column 'id', row 0: a key cannot be null"),
        (vec![("id", id.clone()), ("rnak", rank.clone())], "there is no column 'rnak'; the nearest is 'rank'"),
        (vec![("id", id.clone()), ("id", id)], "column 'id': it is given twice"),
        (vec![("id", long), ("rank", rank)], "column 'id', row 0: the key has 4097 bytes, and the limit is 4096"),
    ];
    for (columns, expected) in cases {
        assert_eq!(documents().conform_rows(&batch(columns)).unwrap_err().to_string(), expected);
    }
}

#[test]
fn keys_are_taken_by_name_or_from_a_lone_column() {
    let (id, rank) = (array(&Utf8, r#"["a"]"#), array(&Int32, "[7]"));
    let keys = |table: &TableSchema, columns| table.conform_keys(&batch(columns));
    assert_eq!(keys(&documents(), vec![("any", array(&LargeUtf8, r#"["a"]"#))]).unwrap(), std::slice::from_ref(&id));
    assert_eq!(
        keys(&documents(), vec![("extra", rank.clone()), ("id", id.clone())]).unwrap(),
        std::slice::from_ref(&id)
    );
    assert!(keys(&documents(), vec![("note", id.clone())]).unwrap_err().to_string().contains("'id'"));

    let pairs = table(vec![Field::new("id", Utf8, true), Field::new("rank", Int32, true)], &["rank", "id"]);
    assert_eq!(keys(&pairs, vec![("id", id.clone()), ("rank", array(&Int64, "[7]"))]).unwrap(), [rank, id.clone()]);
    assert!(keys(&pairs, vec![("id", id)]).unwrap_err().to_string().contains("'rank'"));
}

#[test]
fn a_small_message_cannot_stand_for_a_huge_batch() {
    assert!(matches!(conform(Arc::new(NullArray::new(1 << 40)), &vector(Float32, 768)), Err(Error::TooLarge(_))));
    let repeated =
        DictionaryArray::new(Int8Array::from(vec![0; 1 << 16]), Arc::new(StringArray::from(vec!["x".repeat(1 << 16)])));
    assert!(matches!(conform(Arc::new(repeated), &Utf8), Err(Error::TooLarge(_))));
}

#[test]
fn json_is_checked_and_stored_as_lance_does() {
    let marker = [(lance_arrow::ARROW_EXT_NAME_KEY.to_owned(), "arrow.json".to_owned())];
    let table = table(vec![Field::new("c", Utf8, true).with_metadata(marker.into())], &[]);
    let conform = |text| table.conform_rows(&batch(vec![("c", Arc::new(StringArray::from(vec![None, Some(text)])))]));
    let rows = conform(r#"{"a": [1]}"#).unwrap();
    assert_eq!(lance_arrow::json::decode_json(rows.column(0).as_binary::<i64>().value(1)), r#"{"a":[1]}"#);
    assert!(conform("{a").unwrap_err().to_string().contains("row 1: it is not JSON"));
}
