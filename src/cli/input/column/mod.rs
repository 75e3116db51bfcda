//! Builds a column from text, by the table's type.
//!
//! Values are built in the widest type of their kind. `schema` then narrows them, as it does for any client.

mod nested;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::timezone::Tz;
use arrow::array::{
    ArrayRef, BinaryBuilder, BooleanBuilder, Decimal256Builder, Float64Array, Int64Builder, NullBufferBuilder,
    RecordBatch, StringBuilder, UInt64Builder,
};
use arrow::compute::cast;
use arrow::datatypes::{DECIMAL256_MAX_PRECISION, DataType, Field, TimeUnit};

use super::guess::Guess;
use super::literal::{Literal, Token};
use super::{Spelling, dates, numbers, quoted};

/// What exports write for a missing value. In a string column, these are text like any other.
pub const NULL_WORDS: [&str; 9] = ["", "NULL", "null", "None", "NA", "N/A", "n/a", "#N/A", "\\N"];

pub enum Column {
    /// Whether it takes a list or an object too, as its JSON text. Keys and other required columns do not.
    Text(StringBuilder, bool),
    Json(StringBuilder),
    Binary(BinaryBuilder),
    Boolean(BooleanBuilder),
    Signed(Int64Builder),
    Unsigned(UInt64Builder),
    Float(Vec<f64>, NullBufferBuilder),
    Decimal(Decimal256Builder, i8),
    /// In micro- or nanoseconds, as the type says.
    Temporal(Int64Builder, DataType, Option<Tz>),
    List(nested::List),
    /// A list of pairs, which may also be written as an object.
    Map(nested::List),
    Struct(nested::Struct),
}

impl Column {
    pub fn new(field: &Field) -> Self {
        use DataType::*;
        let fine = |unit: &TimeUnit| TimeUnit::Microsecond.max(*unit);
        let temporal = |data_type, zone| Self::Temporal(Int64Builder::new(), data_type, zone);
        match field.data_type() {
            _ if lance_arrow::json::is_json_field(field) => Self::Json(StringBuilder::new()),
            Dictionary(_, values) => Self::new(&Field::new("", values.as_ref().clone(), true)),
            Binary | LargeBinary | FixedSizeBinary(_) => Self::Binary(BinaryBuilder::new()),
            Boolean => Self::Boolean(BooleanBuilder::new()),
            UInt64 => Self::Unsigned(UInt64Builder::new()),
            integer if integer.is_integer() => Self::Signed(Int64Builder::new()),
            float if float.is_floating() => Self::Float(Vec::new(), NullBufferBuilder::new(0)),
            Decimal128(_, scale) | Decimal256(_, scale) => Self::Decimal(Decimal256Builder::new(), (*scale).max(0)),
            Timestamp(unit, zone) => {
                temporal(Timestamp(fine(unit), zone.clone()), zone.as_ref().and_then(|zone| zone.parse().ok()))
            }
            Date32 | Date64 => temporal(Timestamp(TimeUnit::Microsecond, None), None),
            Time32(unit) | Time64(unit) => temporal(Time64(fine(unit)), None),
            Duration(unit) => temporal(Duration(fine(unit)), None),
            List(item) | LargeList(item) | FixedSizeList(item, _) => Self::List(nested::List::new(item)),
            Map(entries, _) => Self::Map(nested::List::new(entries)),
            Struct(fields) => Self::Struct(nested::Struct::new(fields)),
            _ => Self::Text(StringBuilder::new(), field.is_nullable()),
        }
    }

    /// Makes room in an empty column for so many values, and for strings their `bytes`.
    pub fn reserve(&mut self, rows: usize, bytes: usize) {
        match self {
            Self::Text(values, _) => *values = StringBuilder::with_capacity(rows, bytes),
            Self::Signed(values) | Self::Temporal(values, ..) => *values = Int64Builder::with_capacity(rows),
            Self::Float(values, _) => values.reserve(rows),
            _ => {}
        }
    }

    pub fn push_null(&mut self) {
        match self {
            Self::Text(values, _) | Self::Json(values) => values.append_null(),
            Self::Binary(values) => values.append_null(),
            Self::Boolean(values) => values.append_null(),
            Self::Signed(values) | Self::Temporal(values, ..) => values.append_null(),
            Self::Unsigned(values) => values.append_null(),
            Self::Float(values, nulls) => {
                values.push(0.0);
                nulls.append_null();
            }
            Self::Decimal(values, _) => values.append_null(),
            Self::List(list) | Self::Map(list) => list.push_null(),
            Self::Struct(record) => record.push_null(),
        }
    }

    /// A CSV cell, a JSON string or an argument.
    #[inline(always)]
    pub fn push_text(&mut self, written: &str, spelling: Spelling) -> Result<()> {
        // Nearly every value is a string, or is spelt as programs spell it.
        match self {
            Self::Text(values, _) => {
                values.append_value(written);
                return Ok(());
            }
            Self::Signed(values) => {
                if let Ok(value) = written.parse() {
                    values.append_value(value);
                    return Ok(());
                }
            }
            Self::Float(values, nulls) => {
                if let Some(value) = spelling.plain_float(written) {
                    values.push(value);
                    nulls.append_non_null();
                    return Ok(());
                }
            }
            Self::Boolean(values) => {
                if let Ok(value) = written.parse() {
                    values.append_value(value);
                    return Ok(());
                }
            }
            Self::Temporal(values, DataType::Timestamp(TimeUnit::Microsecond, zone), _) => {
                if let Some(value) = dates::plain_microseconds(written, zone.is_some()) {
                    values.append_value(value);
                    return Ok(());
                }
            }
            _ => {}
        }
        self.push_spelt(written, spelling)
    }

    fn push_spelt(&mut self, written: &str, spelling: Spelling) -> Result<()> {
        let text = written.trim();
        match self {
            Self::Text(values, _) => values.append_value(written),
            Self::Binary(values) if written.is_empty() => values.append_value([]),
            Self::Json(values) => values.append_option(Some(text).filter(|text| !text.is_empty())),
            _ if NULL_WORDS.contains(&text) => self.push_null(),
            Self::Binary(values) => {
                values.append_value(hex(text).with_context(|| format!("{} is not hexadecimal", quoted(text)))?)
            }
            Self::Boolean(values) => values.append_value(numbers::boolean(text)?),
            Self::Signed(values) => values.append_value(spelling.integer(text)?),
            Self::Unsigned(values) => values.append_value(spelling.integer(text)?),
            Self::Float(values, nulls) => {
                values.push(spelling.float(text)?);
                nulls.append_non_null();
            }
            Self::Decimal(values, scale) => values.append_value(spelling.scaled(text, *scale as usize)?),
            Self::Temporal(values, data_type, zone) => {
                let (time, unit) = match data_type {
                    DataType::Time64(unit) => (dates::time_of_day(text)?, *unit),
                    DataType::Duration(unit) => (dates::duration(text)?, *unit),
                    DataType::Timestamp(unit, _) => (dates::timestamp(text, *zone, spelling.dates)?, *unit),
                    _ => unreachable!("`new` makes no other temporal type"),
                };
                let ticks = match unit {
                    TimeUnit::Nanosecond => time.num_nanoseconds(),
                    _ => time.num_microseconds().filter(|_| time.subsec_nanos() % 1000 == 0),
                };
                let Some(ticks) = ticks else { bail!("{} does not fit the column's unit", quoted(text)) };
                values.append_value(ticks);
            }
            Self::List(_) | Self::Map(_) | Self::Struct(_) => {
                ensure!(text.starts_with(['[', '{']), "expected {}, found {}", self.kind(), quoted(text));
                let mut literal = Literal::new(text);
                self.push_literal(&mut literal, spelling)?;
                literal.end()?;
            }
        }
        Ok(())
    }

    pub fn push_literal(&mut self, literal: &mut Literal, spelling: Spelling) -> Result<()> {
        match (literal.token()?, self) {
            (Token::Null, column) => column.push_null(),
            (Token::String(text), column) => column.push_text(&text, spelling)?,
            (Token::Bare(word), column) => {
                // A column of numbers judges the word as it reads it.
                let is_value = matches!(column, Self::Signed(_) | Self::Float(..)) || Guess::of_bare(word).is_some();
                ensure!(is_value, "expected {}, found {}", column.kind(), quoted(word));
                column.push_text(word, Spelling::PLAIN)?;
            }
            (_, Self::Json(values) | Self::Text(values, true)) => values.append_value(literal.raw()?),
            (Token::List, Self::List(list) | Self::Map(list)) => list.push(literal, spelling)?,
            (Token::Object, Self::Map(list)) => list.push_pairs(literal, spelling)?,
            (Token::Object, Self::Struct(record)) => record.push(literal, spelling)?,
            (_, column) => bail!("expected {}, found {}", column.kind(), quoted(literal.raw()?)),
        }
        Ok(())
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::Text(..) | Self::Json(_) | Self::Binary(_) | Self::Temporal(..) => "a string",
            Self::Boolean(_) => "true or false",
            Self::Signed(_) | Self::Unsigned(_) | Self::Float(..) | Self::Decimal(..) => "a number",
            Self::List(_) => "a list in [brackets]",
            Self::Map(_) | Self::Struct(_) => "an object in {braces}",
        }
    }

    pub fn finish(self) -> Result<ArrayRef> {
        Ok(match self {
            Self::Text(mut values, _) | Self::Json(mut values) => Arc::new(values.finish()),
            Self::Binary(mut values) => Arc::new(values.finish()),
            Self::Boolean(mut values) => Arc::new(values.finish()),
            Self::Signed(mut values) => Arc::new(values.finish()),
            Self::Unsigned(mut values) => Arc::new(values.finish()),
            Self::Float(values, mut nulls) => Arc::new(Float64Array::new(values.into(), nulls.finish())),
            Self::Decimal(mut values, scale) => {
                Arc::new(values.finish().with_precision_and_scale(DECIMAL256_MAX_PRECISION, scale)?)
            }
            Self::Temporal(mut values, data_type, _) => cast(&values.finish(), &data_type)?,
            Self::List(list) | Self::Map(list) => list.finish()?,
            Self::Struct(record) => record.finish()?,
        })
    }
}

pub fn batch<'a>(columns: impl Iterator<Item = (&'a String, Column)>) -> Result<RecordBatch> {
    let columns = columns.map(|(name, column)| Ok((name, column.finish()?, true)));
    Ok(RecordBatch::try_from_iter_with_nullable(columns.collect::<Result<Vec<_>>>()?)?)
}

/// Gives every row the same value in a column. An empty one is null.
pub fn with_value(rows: &RecordBatch, field: &Field, value: &str) -> Result<RecordBatch> {
    let mut column = Column::new(field);
    for _ in 0..rows.num_rows() {
        if value.is_empty() { column.push_null() } else { column.push_text(value, Spelling::PLAIN)? }
    }
    let columns = rows.schema_ref().fields().iter().map(|field| field.name()).zip(rows.columns().iter().cloned());
    let others = columns.filter(|(name, _)| *name != field.name());
    Ok(RecordBatch::try_from_iter(others.chain([(field.name(), column.finish()?)]))?)
}

fn hex(text: &str) -> Option<Vec<u8>> {
    let digits = ["0x", "\\x"].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
    let digit = |byte: &u8| (*byte as char).to_digit(16).map(|digit| digit as u8);
    digits.as_bytes().chunks(2).map(|pair| Some(digit(&pair[0])? << 4 | digit(pair.get(1)?)?)).collect()
}
