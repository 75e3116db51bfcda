//! Values on the command line.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Float64Type, Schema};

use super::column::{Column, batch};
use super::guess::Guess;
use super::literal::Literal;
use super::{Spelling, csv, quoted};

/// A key of several columns is written as a row of CSV.
pub fn parse_keys(key: &Schema, keys: &[String]) -> Result<RecordBatch> {
    let names: Vec<_> = key.fields().iter().map(|field| field.name().as_str()).collect();
    ensure!(!names.is_empty(), "the table has no key");
    let mut columns: Vec<_> = key.fields().iter().map(|field| Column::new(field)).collect();
    for written in keys {
        let parts = match names.len() {
            1 => vec![written.into()],
            _ => csv::split(written, b',')?.into_iter().map(|cell| cell.text()).collect::<Vec<Cow<str>>>(),
        };
        ensure!(
            parts.len() == names.len(),
            "{} is not a key of this table; write it as {}",
            quoted(written),
            names.join(",")
        );
        for ((column, part), name) in columns.iter_mut().zip(parts).zip(&names) {
            column.push_text(&part, Spelling::default()).with_context(|| format!("key column '{name}'"))?;
        }
    }
    batch(key.fields().iter().map(|field| field.name()).zip(columns))
}

/// The value of `$name` in `sql`: as in JSON if `text` reads so, or else the text as it is.
pub fn parse_parameter(name: &str, text: &str, sql: &str, columns: &Schema) -> ArrayRef {
    let as_json = || -> Result<_> {
        // A script's `--param id=$ID` must not change its type when the id happens to be all digits.
        ensure!(!is_compared_with_strings(name, sql, columns));
        serde_json::from_str::<serde::de::IgnoredAny>(text)?;
        let mut guess = Guess::Unknown;
        guess.see_literal(&mut Literal::new(text))?;
        ensure!(!matches!(guess, Guess::Struct(_)));
        let mut column = Column::new(&guess.column("", false).field);
        column.push_literal(&mut Literal::new(text), Spelling::PLAIN)?;
        column.finish()
    };
    as_json().unwrap_or_else(|_| Arc::new(StringArray::from(vec![text])))
}

/// Whether `sql` has a string column, a comparison sign and `$name`, in that order.
fn is_compared_with_strings(name: &str, sql: &str, columns: &Schema) -> bool {
    let in_word = |letter: char| letter.is_alphanumeric() || letter == '_';
    let placeholder = format!("${name}");
    let uses = sql.match_indices(&placeholder).filter(|(at, _)| !sql[at + placeholder.len()..].starts_with(in_word));
    let mut words_before = uses.filter_map(|(at, _)| {
        let left = sql[..at].trim_end_matches([' ', '=', '<', '>', '!']);
        left.strip_suffix('`')
            .map_or_else(|| left.rsplit(|letter| !in_word(letter)).next(), |left| left.rsplit('`').next())
    });
    words_before.any(|word| columns.field_with_name(word).is_ok_and(|field| field.data_type().is_string()))
}

/// With or without brackets.
pub fn parse_vector(text: &str) -> Result<Vec<f32>> {
    let mut column = Column::new(&Field::new_list("", Field::new_list_field(DataType::Float64, true), true));
    let text = text.trim();
    column.push_text(&if text.starts_with('[') { text.to_owned() } else { format!("[{text}]") }, Spelling::PLAIN)?;
    let values = column.finish()?.as_list::<i32>().value(0);
    let values =
        values.as_primitive::<Float64Type>().iter().map(|value| Some(value? as f32).filter(|value| value.is_finite()));
    values.collect::<Option<_>>().context("each value must be a finite number")
}
