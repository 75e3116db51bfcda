//! JSON that holds a table by its columns, as pandas' `to_json` does by default: `{"id": {"0": "a", "1": "b"}, ...}`.

use anyhow::{Result, ensure};

use super::literal::{Literal, Token};
use super::text::Chunk;
use super::{PIECE_BYTES, PIECE_ROWS, quoted};
use crate::cli::output::note_once;

/// Given a member's name and the first name in its object, says whether that object can be one row's value.
pub trait IsValue: Fn(&str, &str) -> bool {}

impl<F: Fn(&str, &str) -> bool> IsValue for F {}

/// pandas labels rows with their numbers, unless the frame has an index of its own.
pub fn is_row_number(label: &str) -> bool {
    label.bytes().all(|byte| byte.is_ascii_digit())
}

/// The chunk as it is, or if it holds columns, their rows.
pub fn in_rows(chunk: Chunk, is_value: &impl IsValue) -> Result<Vec<Chunk>> {
    if !chunk.first().is_some_and(|record| holds_columns(record, is_value)) {
        return Ok(vec![chunk]);
    }
    let (mut chunks, mut rows, mut bytes, mut before) = (Vec::new(), Vec::new(), 0, 0);
    chunk.each(|record| {
        for row in rows_of(record)? {
            bytes += row.len();
            rows.push(row);
            if bytes >= PIECE_BYTES || rows.len() == PIECE_ROWS {
                chunks.push(Chunk::of_rows(&rows, before));
                (before, bytes, rows) = (before + rows.len(), 0, Vec::new());
            }
        }
        Ok(())
    })?;
    chunks.extend((!rows.is_empty()).then(|| Chunk::of_rows(&rows, before)));
    Ok(chunks)
}

/// Whether every member is an object, and not all of those can be values.
fn holds_columns(record: &str, is_value: &impl IsValue) -> bool {
    let (mut literal, mut are_values) = (Literal::new(record), true);
    let read = members(&mut literal, |name, column| {
        let mut is_first = true;
        members(column, |label, value| {
            are_values &= !std::mem::take(&mut is_first) || is_value(name, label);
            value.raw().map(drop)
        })
    });
    read.is_ok() && !are_values
}

fn members<'a>(literal: &mut Literal<'a>, member: impl FnMut(&str, &mut Literal<'a>) -> Result<()>) -> Result<()> {
    ensure!(matches!(literal.token()?, Token::Object), "expected an object of columns, as the file starts with");
    literal.object(member)
}

/// Each as a JSON object.
fn rows_of(record: &str) -> Result<impl Iterator<Item = String>> {
    let (mut literal, mut labels) = (Literal::new(record), Vec::new());
    let mut columns: Vec<(String, Vec<&str>)> = Vec::new();
    if !record.trim_ascii().is_empty() {
        members(&mut literal, |name, column| {
            let (mut values, mut is_even) = (Vec::with_capacity(labels.len()), true);
            members(column, |label, value| {
                labels.extend(columns.is_empty().then(|| label.to_owned()));
                is_even &= labels.get(values.len()).is_some_and(|first| first == label);
                value.raw().map(|value| values.push(value))
            })?;
            let first = || quoted(&columns[0].0);
            ensure!(is_even && values.len() == labels.len(), "column '{name}' has other rows than {}", first());
            columns.push((name.to_owned(), values));
            Ok(())
        })?;
        literal.end()?;
    }
    if !labels.iter().all(|label| is_row_number(label)) {
        note_once("skipping the labels of the rows; to keep them, call reset_index() before to_json()".into());
    }
    let names = Vec::from_iter(columns.iter().map(|(name, _)| serde_json::Value::from(name.as_str()).to_string()));
    Ok((0..labels.len()).map(move |row| {
        let mut object = String::new();
        for (name, (_, values)) in names.iter().zip(&columns) {
            object.extend([if object.is_empty() { "{" } else { "," }, name, ":", values[row]]);
        }
        object + "}"
    }))
}
