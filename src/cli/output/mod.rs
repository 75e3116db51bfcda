//! What commands print: results on standard output, and notes and progress on standard error.

mod csv;
mod json;
mod progress;
mod replacement;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::sync::Arc;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use arrow::util::pretty::pretty_format_batches;
use parking_lot::Mutex;
use serde_json::Value;

pub use self::csv::CsvWriter;
pub use json::lines as json_lines;
pub use progress::{clear_progress, progress, progress_of};
pub use replacement::Replacement;

use super::exit::Failure;

/// The longest cell of a table on a terminal. Elsewhere, cells are whole.
const CELL_CHARS: usize = 72;
const VECTOR_VALUES_SHOWN: usize = 3;

pub struct Output {
    pub json: bool,
    closed: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json, closed: false }
    }

    /// Whether the reader has gone, as `head` does. That is no error, and changes no exit code.
    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Prints a result in the form that was asked for. Users' text in `text` must have passed `printable`.
    pub fn result(&mut self, text: impl Display, json: Value) -> Result<()> {
        self.write(if self.json { format!("{json}\n") } else { format!("{text}\n") }.as_bytes())
    }

    pub fn rows(&mut self, rows: &RecordBatch) -> Result<()> {
        if self.json {
            return self.write(&json::lines(rows)?);
        }
        // One row has the screen to itself, and someone who asks for one wants to read it.
        let limit = if io::stdout().is_terminal() && rows.num_rows() > 1 { CELL_CHARS } else { usize::MAX };
        let column = |array: &ArrayRef| {
            let cells = cells(array)?.into_iter().map(|cell| shortened(cell, limit));
            Ok(cells.collect::<Vec<_>>())
        };
        let names = rows.schema_ref().fields().iter().map(|field| field.name().as_str());
        let columns = rows.columns().iter().map(column).collect::<Result<Vec<_>>>()?;
        self.write(format!("{}\n", table(names.zip(columns))?).as_bytes())
    }

    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        clear_progress();
        match io::stdout().write_all(bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => self.closed = true,
            written => written.map_err(|error| Failure(format!("cannot write the output: {error}")))?,
        }
        Ok(())
    }
}

/// Named columns of cells, aligned.
fn table<'a>(columns: impl Iterator<Item = (&'a str, Vec<String>)>) -> Result<String> {
    let column = |(name, cells): (&str, Vec<String>)| {
        let cells: ArrayRef = Arc::new(StringArray::from_iter_values(cells.iter().map(|cell| printable(cell))));
        (printable(name).into_owned(), cells)
    };
    Ok(pretty_format_batches(&[RecordBatch::try_from_iter(columns.map(column))?])?.to_string())
}

pub fn grid<const N: usize>(names: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<String> {
    let mut columns = names.map(|name| (name, Vec::new()));
    for row in rows {
        columns.iter_mut().zip(row).for_each(|((_, cells), cell)| cells.push(cell));
    }
    table(columns.into_iter())
}

fn cells(array: &ArrayRef) -> Result<Vec<String>> {
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("null"))?;
    let vectors = array.as_fixed_size_list_opt();
    let vectors = vectors.filter(|vectors| {
        vectors.value_type().is_numeric() && vectors.value_length() as usize > VECTOR_VALUES_SHOWN + 1
    });
    let cell = |row| match vectors {
        Some(vectors) if vectors.is_valid(row) => {
            let first = cast(&vectors.value(row).slice(0, VECTOR_VALUES_SHOWN), &DataType::Float64)?;
            let first: String =
                first.as_primitive::<Float64Type>().values().iter().map(|value| format!("{value:.3}, ")).collect();
            Ok(format!("[{first}… {} values]", vectors.value_length()))
        }
        _ => Ok(formatter.value(row).to_string()),
    };
    (0..array.len()).map(cell).collect()
}

pub fn shortened(mut text: String, limit: usize) -> String {
    if let Some((end, _)) = text.char_indices().nth(limit) {
        text.replace_range(end.., "…");
    }
    text
}

/// Escapes what a terminal would obey: control characters, and those that reorder a line.
pub fn printable(text: &str) -> Cow<'_, str> {
    let obeyed =
        |letter: char| letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(obeyed) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 16);
    for letter in text.chars() {
        if obeyed(letter) { escaped.extend(letter.escape_default()) } else { escaped.push(letter) }
    }
    escaped.into()
}

/// A line on standard error. If that is closed, there is nobody to tell.
pub fn note(line: impl AsRef<str>) {
    progress::above_progress(|| _ = writeln!(io::stderr(), "{}", printable(line.as_ref())));
}

/// For what each file of a folder would say again.
pub fn note_once(line: String) {
    static NOTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if NOTED.lock().insert(line.clone()) {
        note(line);
    }
}

/// With commas between thousands.
pub fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}
