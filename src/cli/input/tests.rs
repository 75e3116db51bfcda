use std::io::Write;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use clap::ValueEnum;
use serde_json::{Value, json};

use super::*;
use crate::schema::TableSchema;

fn table(columns: &[(&str, DataType)]) -> Arc<TableSchema> {
    let fields: Vec<_> = columns.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect();
    Arc::new(TableSchema::define(&Schema::new(fields), &["id".into()], &[]).unwrap())
}

fn saved(contents: impl AsRef<[u8]>) -> (Source, tempfile::NamedTempFile) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    (Source { path: file.path().into(), ..Source::default() }, file)
}

/// The rows that would be sent, and the error that would end the file.
fn read_as(contents: impl AsRef<[u8]>, table: &Arc<TableSchema>, spelling: Spelling) -> (Vec<Value>, String) {
    let mut rows = arrow::json::ArrayWriter::new(Vec::new());
    let target = Arc::new(Target { table: table.clone(), whole_rows: true, spelling, partitions: Vec::new() });
    let outcome = Input::open(&saved(contents).0, Encoded::default()).and_then(|input| input.pieces(&target)).and_then(
        |mut pieces| {
            pieces.try_for_each(|piece| {
                let (batch, error) = target.load(piece?.as_ref());
                batch.iter().for_each(|batch| rows.write(batch).unwrap());
                error.map_or(Ok(()), Err)
            })
        },
    );
    rows.finish().unwrap();
    (
        serde_json::from_slice(&rows.into_inner()).unwrap(),
        outcome.err().map(|error| format!("{error:#}")).unwrap_or_default(),
    )
}

fn read(contents: impl AsRef<[u8]>, table: &Arc<TableSchema>) -> (Vec<Value>, String) {
    read_as(contents, table, Spelling::default())
}

fn orders() -> Arc<TableSchema> {
    let vector = DataType::new_fixed_size_list(DataType::Float32, 2, true);
    table(&[("id", DataType::Utf8), ("unit_price", DataType::Float64), ("day", DataType::Date32), ("v", vector)])
}

#[test]
fn a_file_as_people_save_it_gives_the_clean_file_s_rows() {
    let expected = vec![
        json!({"id": "007", "unit_price": 1234.5, "day": "2024-02-03", "v": [0.5, -1.0]}),
        json!({"id": "a \"b\"\nc", "day": "2024-12-31"}),
    ];
    let files = [
        "id,unit_price,day,v\n007,1234.5,2024-02-03,\"[0.5,-1]\"\n\"a \"\"b\"\"\nc\",,2024-12-31,\n",
        "\u{feff}id,unit_price,day,v\r\n007,1234.5,2024-02-03,\"[0.5,-1]\"\r\n\r\n,,,\r\n\"a \"\"b\"\"\nc\",NULL,2024-12-31,",
        "id,unit_price,day,v\r007,1234.5,2024/02/03,\"[0.5,-1]\"\r\"a \"\"b\"\"\nc\",,\"Dec 31, 2024\",\r",
        "Orders, all\n\nID;Unit Price;Day;V;\n007;1.234,5;03.02.2024;[0.5, -1];\n\"a \"\"b\"\"\nc\";;31.12.2024;;\n",
        "day\tv\tid\tunit_price\n2/3/2024\t[ 0.5 -1. ]\t007\t1,234.50\n12/31/2024\t\t\"a \"\"b\"\"\nc\"\t\n",
        "unit_price, id, day, v\n1234.5, 007, 3 Feb 2024, \"[0.5,-1]\"\n, \"a \"\"b\"\"\nc\", 2024-12-31 00:00:00, \n",
        ",id,unit_price,day,v\n0,007,1234.5,03/02/2024,\"[0.5,-1]\"\n,id,unit_price,day,v\n1,\"a \"\"b\"\"\nc\",,31/12/2024,\n",
        "\u{feff}{\"id\": \"007\", \"unit_price\": 1234.5, \"day\": \"2024-02-03\", \"v\": [0.5, -1]}\r\n\r\n\
         {\"Day\": \"2024-12-31\", \"id\": \"a \\\"b\\\"\\n\\u0063\", \"v\": null}",
    ];
    for file in files {
        assert_eq!(read(file, &orders()), (expected.clone(), String::new()), "{file}");
    }
}

#[test]
fn a_bad_row_is_named_by_its_line_and_those_before_it_are_kept() {
    let cases: [(&[u8], &str); 13] = [
        (b"b,cheap,,", "line 4: column 'unit_price': 'cheap' is not a number"),
        (b"b,\"1,234\",,", "line 4: column 'unit_price': '1,234' is either 1234 or 1.234; say which with --decimal"),
        (b"b,1e999,,", "line 4: column 'unit_price': '1e999' is too large"),
        (b"b,,01/02/2024,", "line 4: column 'day': '01/02/2024' is either 2024-02-01 or 2024-01-02"),
        (b"b,,13/02/24,", "line 4: column 'day': '13/02/24' is not a date with a four-digit year"),
        (b"b,,2024-02-03 10:00,", "line 4: column 'day': 2024-02-03T10:00:00 does not fit Date32"),
        (b"b,,,[1]", "line 4: column 'v': expected 2 values, found 1"),
        (b"b,,,\"[0,5 1,5]\"", "line 4: column 'v': expected ',' or ']'"),
        (b",,,\"[1,2]\"", "line 4: column 'id': a key cannot be null"),
        (b"b,1", "line 4: it has 2 of the header's 4 cells"),
        (b"b,,,[1,2]", "line 4: cell 5, '2]', has no name in the header"),
        (b"\"b,,,", "line 4: a quote opens here and is never closed"),
        (b"caf\xe9,,,", "line 4: it is not UTF-8"),
    ];
    for (bad, expected) in cases {
        let (rows, error) = read([b"id,unit_price,day,v\n\"a\n\",,,\n", bad, b"\nc,also bad,,\n"].concat(), &orders());
        assert_eq!(rows, [json!({"id": "a\n"})], "{error}");
        assert!(error.starts_with(expected), "{error}");
    }
    let cases = [
        (r#"{"id": "b", "unit_prize": 1}"#, "line 2: there is no column 'unit_prize'; the nearest is 'unit_price'"),
        (r#"{"id": "b", "id": "c"}"#, "line 2: column 'id' is given twice"),
        (r#"{"id": ["b"]}"#, "line 2: column 'id': expected a string, found '[\"b\"]'"),
        (r#"{"id": "b", "v": [1, 2"#, "line 2: column 'v': expected ',' or ']', found the end"),
        (r#"{"id": "b"} {"id": "c"}"#, "line 2: expected nothing more"),
        (r#"{"unit_price": 1}"#, "line 2: column 'id': a key cannot be null"),
    ];
    for (bad, expected) in cases {
        let (rows, error) = read(format!("{{\"id\": 1.10}}\n{bad}\n{{\"id\": \"z\"}}\n"), &orders());
        assert_eq!(rows, [json!({"id": "1.10"})], "{error}");
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_file_with_no_header_is_refused() {
    let (rows, error) = read("a,1,,\nb,2,,\n", &orders());
    assert_eq!((rows.len(), error.as_str()), (0, "it needs a header that names the key (id), and line 1 is 'a,1,,'"));
    assert!(read("a,1,2024-02-03,\nid,unit_price,day,v\n", &orders()).1.contains("line 1 looks like a row"));
}

#[test]
fn options_settle_what_is_ambiguous() {
    let file = "id;unit_price;day\na;1.234;01/02/2024\n";
    assert!(read(file, &orders()).1.contains("--decimal"));
    for (decimal, dates, price, day) in [("comma", "dmy", 1234.0, "2024-02-01"), ("point", "mdy", 1.234, "2024-01-02")]
    {
        let (decimal, dates) = (ValueEnum::from_str(decimal, false).ok(), ValueEnum::from_str(dates, false).ok());
        let rows = read_as(file, &orders(), Spelling { decimal, dates, ..Spelling::default() }).0;
        assert_eq!(rows, [json!({"id": "a", "unit_price": price, "day": day})]);
    }
}

#[test]
fn text_is_read_exactly_by_the_column_s_type() {
    let zoned = DataType::Timestamp(TimeUnit::Millisecond, Some("+01:00".into()));
    let naive = DataType::Timestamp(TimeUnit::Second, None);
    let cases = [
        (DataType::UInt64, "18446744073709551615", Ok(json!(u64::MAX))),
        (DataType::Int64, "9007199254740993.0", Ok(json!(9007199254740993_i64))),
        (DataType::Int64, "1 234 567", Ok(json!(1234567))),
        (DataType::Int64, "1.5", Err("not a whole number")),
        (DataType::Int64, "1.23457E+15", Err("may have lost digits")),
        (DataType::Int8, "128", Err("128 does not fit Int8")),
        (DataType::Decimal128(5, 2), "-0.50", Ok(json!(-0.5))),
        (DataType::Decimal128(5, 2), "0.125", Err("2 decimal places")),
        (DataType::Decimal128(5, 2), "1000", Err("does not fit")),
        (DataType::Boolean, "Yes", Ok(json!(true))),
        (DataType::Binary, "00fF", Ok(json!("00ff"))),
        (DataType::Utf8, "NULL", Ok(json!("NULL"))),
        (DataType::Time32(TimeUnit::Second), "4:05 PM", Ok(json!("16:05:00"))),
        (DataType::Duration(TimeUnit::Millisecond), "-PT1.5S", Ok(json!("-PT1.5S"))),
        (zoned.clone(), "2024-02-03T04:05:06.5Z", Ok(json!("2024-02-03T05:05:06.500+01:00"))),
        (zoned.clone(), "2024-02-03 04:05:06-02", Ok(json!("2024-02-03T07:05:06+01:00"))),
        (zoned, "2024-02-03 04:05", Ok(json!("2024-02-03T04:05:00+01:00"))),
        (naive.clone(), "9999-12-31 23:59:59", Ok(json!("9999-12-31T23:59:59"))),
        (naive.clone(), "1969-12-31T23:59:59", Ok(json!("1969-12-31T23:59:59"))),
        (naive.clone(), "2024-02-03 24:00:00", Err("not a date and time")),
        (naive.clone(), "2023-02-29 00:00:00", Err("not a date")),
        (naive.clone(), "2024-02-03T04:05:06Z", Err("the column has none")),
        (naive, "2024-02-03T04:05:06.5", Err("does not fit")),
        (DataType::new_list(DataType::Utf8, true), r#"['a', 'b\'s', None]"#, Ok(json!(["a", "b's", null]))),
    ];
    for (data_type, text, expected) in cases {
        let (rows, error) = read(format!("id\tc\na\t{text}\n"), &table(&[("id", DataType::Utf8), ("c", data_type)]));
        match expected {
            Ok(value) => assert_eq!(rows, [json!({"id": "a", "c": value})], "{text}: {error}"),
            Err(reason) => assert!(error.contains(reason), "{text}: {error}"),
        }
    }
}

#[test]
fn a_short_float_is_read_as_a_long_one_is() {
    let odd =
        ["", ".", "-.", "5.", ".5", "-0.0", "1.2.3", "--1", "1-", "999999999999", "0.0000000001"].map(String::from);
    let even = (0..100_000_u64).map(|step| format!("{:.*}", step as usize % 8, (step * 7919) as f64 / 1e6 - 400.0));
    for text in even.chain(odd) {
        let expected = text.parse::<f64>().ok().map(f64::to_bits);
        assert_eq!(Spelling::PLAIN.plain_float(&text).map(f64::to_bits), expected, "{text}");
    }
}

#[test]
fn guessed_types_keep_every_value() {
    let guess = |contents: &str| -> Vec<String> {
        let columns = {
            let (source, _file) = saved(contents);
            sample(&[source], &["id".into()], &[], Encoded::default()).unwrap()
        };
        columns
            .iter()
            .map(|column| format!("{} {} {:?}", column.field.name(), column.field.data_type(), column.width))
            .collect()
    };
    assert_eq!(
        guess(
            "ID,zip,n,x,day,phone,note,v\n1.1,01234,1,2,2024-02-03,+4420,[sic],\"[1,2]\"\n1.10,99999,,2.5,,+4421,,\"[1,2.5]\"\n"
        ),
        [
            "id Utf8 None",
            "zip Utf8 None",
            "n Int64 None",
            "x Float64 None",
            "day Date32 None",
            "phone Utf8 None",
            "note Utf8 None",
            "v List(Float64) Some(2)"
        ],
    );
    assert_eq!(
        guess(
            "{\"id\": 1, \"tags\": [], \"m\": {\"a\": null}}\n{\"id\": 2, \"tags\": [\"x\"], \"m\": {\"a\": true}, \"s\": \"5\"}\n"
        ),
        ["id Int64 None", "tags List(Utf8) None", "m Struct(\"a\": Boolean) None", "s Utf8 None"],
    );
}

#[test]
fn a_parameter_is_text_unless_it_reads_as_json_and_meets_no_string_column() {
    let columns = orders();
    let parse = |text, sql| parse_parameter("p", text, sql, columns.arrow());
    let cases =
        [("5", "Int64"), ("-1.5", "Float64"), ("true", "Boolean"), ("\"5\"", "Utf8"), ("[1, 2]", "List(Int64)")];
    for (text, expected) in cases {
        assert_eq!(parse(text, "length(id) > $p AND id = $p2").data_type().to_string(), expected, "{text}");
    }
    let as_text = ["007", "None", "nan", "'a'", "5 cats", ""].map(|text| (text, "$p IS NULL"));
    for (text, sql) in as_text.into_iter().chain([("5", "id=$p"), ("1.10", "(`id` >= $p)"), ("\"a\"", "id != $p")]) {
        assert_eq!(parse(text, sql).as_string::<i32>().value(0), text);
    }
}

#[test]
fn a_last_row_of_totals_is_not_taken_for_data() {
    let (rows, error) = read("id,unit_price\nTotal,1\nb,2\nTotal,3\n\n", &orders());
    assert_eq!(rows.len(), 2);
    assert!(error.starts_with("line 4: it looks like a row of totals"), "{error}");
    assert_eq!(read("id,unit_price\n\"Total\",3\n", &orders()).0.len(), 1);
}

#[test]
fn quotes_tell_the_empty_string_from_null_unless_every_cell_has_them() {
    let table = table(&[("id", DataType::Int8), ("note", DataType::Utf8)]);
    let rows = read("id,note\n1,\n2,\"\"\n\"3\",\"\"\n", &table).0;
    assert_eq!(rows, [json!({"id": 1}), json!({"id": 2, "note": ""}), json!({"id": 3})]);
}
