//! Users' files, as batches in a table's types.
//!
//! One thread cuts a file into pieces, which is cheap, and any thread can then parse a piece.

mod arguments;
mod column;
mod csv;
mod dates;
mod guess;
mod json;
mod lines;
mod literal;
mod numbers;
#[cfg(test)]
mod tests;
mod typed;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow};
use arrow::array::{RecordBatch, RecordBatchReader};
use arrow::datatypes::Field;

pub use arguments::{parse_keys, parse_parameter, parse_vector};
use lines::Lines;

use super::output::note;
use crate::schema::TableSchema;

/// Large enough to amortise a request, and small enough that those in flight take little memory.
const PIECE_BYTES: usize = 2 << 20;
const PIECE_ROWS: usize = 8192;

type Reader = BufReader<File>;

/// What text can leave ambiguous.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct Spelling {
    /// The decimal mark in a text file, needed only if its numbers do not show it (1,234)
    #[arg(long, value_name = "MARK")]
    decimal: Option<numbers::Mark>,
    /// The order of a text file's dates, needed only if they do not show it (01/02/2024)
    #[arg(long, value_name = "ORDER")]
    dates: Option<dates::Order>,
    /// Semicolons part cells mostly where the comma is the decimal mark, and 1.234 is a thousand and more.
    #[arg(skip)]
    doubt_points: bool,
}

/// Some consecutive records of a file.
pub trait Piece: Send {
    fn records(&self) -> usize;

    fn parse(&self, records: Range<usize>) -> Result<RecordBatch>;

    /// Where a user finds a record, such as "line 7".
    fn place(&self, record: usize) -> String;
}

pub type Pieces = Box<dyn Iterator<Item = Result<Box<dyn Piece>>>>;

/// A column as a file suggests it.
pub struct Sampled {
    pub field: Field,
    /// For lists, their length if the file's first rows all have the same.
    pub width: Option<usize>,
}

pub enum Input {
    Typed(Box<dyn RecordBatchReader>),
    Json(Lines),
    Csv(Lines),
}

impl Input {
    /// `-` is standard input. The format is told by the first bytes.
    pub fn open(path: &Path) -> Result<Self> {
        let source = if is_stdin(path) { io::stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
        let mut reader = BufReader::with_capacity(1 << 18, source);
        let start = reader.fill_buf()?;
        if start.starts_with(b"PAR1") {
            return typed::parquet(seekable(reader)?).map(Self::Typed);
        } else if start.starts_with(b"ARROW1") {
            return typed::arrow_file(seekable(reader)?).map(Self::Typed);
        } else if start.starts_with(&[0xFF; 4]) {
            return typed::arrow_stream(reader).map(Self::Typed);
        }
        let named_json =
            path.extension().is_some_and(|extension| ["json", "jsonl", "ndjson"].iter().any(|json| extension == *json));
        let text = start.strip_prefix(lines::BYTE_ORDER_MARK.as_bytes()).unwrap_or(start).trim_ascii_start();
        let is_json = named_json || text.strip_prefix(b"[").unwrap_or(text).trim_ascii_start().starts_with(b"{");
        let lines = Lines::new(reader);
        Ok(if is_json { Self::Json(lines) } else { Self::Csv(lines) })
    }

    pub fn pieces(self, table: &Arc<TableSchema>, spelling: Spelling) -> Result<Pieces> {
        match self {
            Self::Typed(batches) => {
                note_missing(table, |name| batches.schema().index_of(name).is_ok());
                Ok(typed::pieces(batches, table.arrow()))
            }
            Self::Json(lines) => Ok(json::pieces(lines, table.arrow().clone(), spelling)),
            Self::Csv(lines) => csv::pieces(lines, table, spelling),
        }
    }

    /// The columns of the first rows. The names in `key` and `indexed` help to find a CSV file's header.
    pub fn sample(self, key: &[String], indexed: &[String]) -> Result<Vec<Sampled>> {
        match self {
            Self::Typed(batches) => typed::sample(batches),
            Self::Json(lines) => json::sample(lines, key),
            Self::Csv(lines) => csv::sample(lines, key, indexed),
        }
    }
}

pub fn is_stdin(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call a file.
pub fn name(path: &Path) -> String {
    if is_stdin(path) { "standard input".into() } else { path.display().to_string() }
}

/// Parquet and Arrow files are read from their end, so a pipe is copied to disk first.
fn seekable(mut reader: Reader) -> Result<File> {
    if reader.get_ref().metadata()?.is_file() {
        return Ok(reader.into_inner());
    }
    let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
    io::copy(&mut reader, &mut copy)?;
    Ok(copy)
}

/// The rows of a piece up to its first bad record, and what is wrong with that one.
pub fn load(piece: &dyn Piece, table: &TableSchema) -> (Option<RecordBatch>, Option<Error>) {
    // The node takes JSON as text, and fitting would encode it.
    let has_json = table.arrow().fields().iter().any(|field| lance_arrow::json::has_json_fields(field));
    let attempt = |records: Range<usize>| {
        let rows = piece.parse(records)?;
        let fitted = table.fit_rows(&rows).map_err(|misfit| anyhow!("{}", misfit.without_row()))?;
        Ok::<_, Error>(if has_json { rows } else { fitted })
    };
    let mut error = match attempt(0..piece.records()) {
        Ok(rows) => return (Some(rows), None),
        Err(error) => error,
    };
    // The records before `good` fit, and `error` is about one of `good..bad`.
    let (mut good, mut bad) = (0, piece.records());
    while bad - good > 1 {
        let middle = good.midpoint(bad);
        if attempt(good..middle).is_ok() { good = middle } else { bad = middle }
    }
    // With several bad records, the whole piece's error may have been about a later one.
    error = attempt(good..bad).err().unwrap_or(error);
    let error = error.context(piece.place(good));
    match attempt(0..good) {
        Ok(rows) => (Some(rows), Some(error)),
        Err(_) if good == 0 => (None, Some(error)),
        Err(error) => (None, Some(error.context(piece.place(0)))),
    }
}

/// An upsert replaces whole rows, which surprises someone who meant to update a few columns.
fn note_missing(table: &TableSchema, is_given: impl Fn(&str) -> bool) {
    let missing = table.arrow().fields().iter().filter(|field| field.is_nullable() && !is_given(field.name()));
    if let Some(names) = missing.map(|field| quoted(field.name())).reduce(|before, name| format!("{before}, {name}")) {
        note(format!("the file has no column {names}: its rows get null there"));
    }
}

/// A name without what people vary: case, spaces and punctuation.
fn loosely(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The one of `names` that `given` means, if it means only one.
fn find_name(names: &[impl AsRef<str>], given: &str) -> Option<usize> {
    names.iter().position(|name| name.as_ref() == given).or_else(|| {
        let given = Some(loosely(given)).filter(|given| !given.is_empty())?;
        let mut alike = (0..names.len()).filter(|&position| loosely(names[position].as_ref()) == given);
        alike.next().filter(|_| alike.next().is_none())
    })
}

/// The start of a value, for a message.
fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(60).collect();
    format!("'{shown}{}'", if shown.len() < text.len() { "…" } else { "" })
}
