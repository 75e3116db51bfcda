//! JSON: an object on each line, an array of objects, or objects that span lines.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field};
use memchr::{memchr, memchr2};

use super::by_column::{self, IsValue};
use super::column::Column;
use super::literal::{Literal, Token};
use super::sample::Sample;
use super::text::{Chunk, Records, Text};
use super::{Pieces, Target, find_field, find_name, quoted};

fn chunks(text: Text, is_value: impl IsValue) -> impl Iterator<Item = Result<Chunk>> {
    objects(text).flat_map(move |chunk| match chunk.and_then(|chunk| by_column::in_rows(chunk, &is_value)) {
        Ok(chunks) => chunks.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    })
}

fn objects(text: Text) -> Box<dyn Iterator<Item = Result<Chunk>>> {
    let start = text.start();
    let first_line = &start[..memchr(text.line_break, start).unwrap_or(start.len())];
    // Cutting at line breaks is far quicker, and a broken row then spoils no other.
    if first_line.starts_with(b"{") && first_line.trim_ascii_end().ends_with(b"}") {
        let lines = text.lines();
        return Box::new(text.chunks(lines));
    }
    let mut in_array = false;
    Box::new(text.chunks(move |text: &[u8], is_last: bool| next_object(text, is_last, &mut in_array)))
}

/// `in_array` says whether the object before was in one.
fn next_object(text: &[u8], is_last: bool, in_array: &mut bool) -> Result<Option<Range<usize>>> {
    let (mut inside, mut wants_comma) = (*in_array, *in_array);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            _ if byte.is_ascii_whitespace() => {}
            b'[' if !inside => inside = true,
            b']' if inside => (inside, wants_comma) = (false, false),
            b',' if wants_comma => wants_comma = false,
            b'{' if !wants_comma => {
                let Some(length) = object_length(&text[at..]) else {
                    ensure!(!is_last, "the object that starts here is never closed");
                    return Ok(None);
                };
                *in_array = inside;
                return Ok(Some(at..at + length));
            }
            _ => {
                let found = String::from_utf8_lossy(&text[at..text.len().min(at + 300)]);
                let expected = if wants_comma { "',' or ']'" } else { "a JSON object" };
                bail!("expected {expected}, found {}", quoted(found.lines().next().unwrap_or_default()));
            }
        }
    }
    ensure!(!(is_last && inside), "the array has no closing ']', so the file may be cut off");
    Ok(None)
}

/// Counts braces outside strings, and leaves the rest of the syntax to the parser.
fn object_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0_usize);
    loop {
        at += memchr::memchr3(b'{', b'}', b'"', &text[at..])? + 1;
        match text[at - 1] {
            b'{' => depth += 1,
            b'}' if depth == 1 => return Some(at),
            b'}' => depth -= 1,
            _ => loop {
                at += memchr2(b'"', b'\\', text.get(at..)?)? + 1;
                if text[at - 1] == b'"' {
                    break;
                }
                at += 1;
            },
        }
    }
}

/// Has `read` take the object, unless the record is blank.
fn object(record: &str, read: impl FnOnce(&mut Literal) -> Result<()>) -> Result<()> {
    let record = record.trim_ascii();
    if record.is_empty() {
        return Ok(());
    }
    ensure!(record.starts_with('{'), "expected a JSON object, found {}", quoted(record));
    let mut literal = Literal::new(record);
    read(&mut literal)?;
    literal.end()
}

pub fn pieces(text: Text, target: &Arc<Target>) -> Pieces {
    let (target, fields) = (target.clone(), target.table.arrow().fields().clone());
    let is_value = move |name: &str, first: &str| {
        find_field(&fields, name).is_ok_and(|column| match fields[column].data_type() {
            DataType::Struct(members) => find_field(members, first).is_ok(),
            DataType::Map(..) => true,
            _ => lance_arrow::json::is_json_field(&fields[column]),
        })
    };
    Box::new(chunks(text, is_value).map(move |chunk| {
        let target = target.clone();
        Ok(chunk?.into_piece(move |records| parse(records, &target)))
    }))
}

fn parse(records: Records, target: &Target) -> Result<Vec<RecordBatch>> {
    let row = Field::new("", DataType::Struct(target.table.arrow().fields().clone()), false);
    let mut rows = Column::new(&row);
    // In a patch, a member that is left out is not a null. So rows go in runs that give the same columns.
    let mut runs: Vec<(Vec<bool>, usize)> = Vec::new();
    for record in records {
        object(record, |literal| {
            rows.push_literal(literal, target.spelling)?;
            let Column::Struct(rows) = &rows else { unreachable!("it was made for a struct") };
            match runs.last_mut() {
                Some((given, length)) if target.whole_rows || given == rows.given() => *length += 1,
                _ => runs.push((rows.given().to_vec(), 1)),
            }
            Ok(())
        })?;
    }
    let (rows, mut end) = (RecordBatch::from(rows.finish()?.as_struct()), 0);
    let run = |(given, length): (Vec<bool>, usize)| {
        let columns: Vec<_> = (0..given.len()).filter(|&column| target.whole_rows || given[column]).collect();
        end += length;
        Ok(rows.slice(end - length, length).project(&columns)?)
    };
    runs.into_iter().map(run).collect()
}

pub fn sample(text: Text, sample: &mut Sample, key: &[String]) -> Result<()> {
    let is_value = |name: &str, first: &str| find_name(key, name).is_none() && !by_column::is_row_number(first);
    // For each column, whether it is in the key, and the last row that gave it.
    let (mut seen, mut rows) = (HashMap::new(), 0);
    sample.read(chunks(text, is_value), |sample, record| {
        rows += 1;
        let member = |name: &str, value: &mut Literal| {
            let column = sample.position(name);
            let (is_key, last) = seen.entry(column).or_insert_with(|| (find_name(key, name).is_some(), 0));
            ensure!(std::mem::replace(last, rows) != rows, "column '{name}' is given twice");
            let is_nested = *is_key && matches!(value.clone().token()?, Token::List | Token::Object);
            ensure!(!is_nested, "column '{name}': a key cannot be a list or an object; give an object for each row");
            sample.columns[column].1.see_literal(value)
        };
        object(record, |row| row.object(member))
    })
}
