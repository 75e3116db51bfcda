//! CSV as people save it.

mod cells;
mod header;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, FieldRef};

pub use cells::split;
use header::Header;

use super::column::{Column, batch, find_field};
use super::guess::Guess;
use super::lines::{Chunk, Lines, first_chunks};
use super::{Pieces, Sampled, Spelling, dates, find_name, note_missing, numbers};
use crate::cli::output::note;
use crate::schema::TableSchema;

struct Layout {
    header: Header,
    /// Each column of the table that the file has, and the position of its cell.
    columns: Vec<(usize, FieldRef)>,
    key: Vec<String>,
    spelling: Spelling,
}

impl Layout {
    /// Settles what the options leave open, where the first rows show it and agree.
    fn learn_spelling(&mut self, chunk: &Chunk) {
        fn agreed<T: PartialEq + Copy>(mut shown: impl Iterator<Item = T>) -> Option<T> {
            shown.next().filter(|&first| shown.all(|other| other == first))
        }
        let rows: Vec<_> = chunk.records().filter_map(|(record, _)| self.header.cells(record).ok()?).collect();
        let cells = |of_type: fn(&DataType) -> bool| {
            let columns = self.columns.iter().filter(move |(_, field)| of_type(field.data_type()));
            columns.flat_map(|(position, _)| rows.iter().map(|cells| cells[*position].text.trim()))
        };
        // In a column of integers, 1.5 is a mistake and shows nothing.
        let fractional = |data_type: &DataType| data_type.is_numeric() && !data_type.is_integer();
        let decimal = self.spelling.decimal.or_else(|| agreed(cells(fractional).filter_map(numbers::mark_shown_by)));
        let dates =
            self.spelling.dates.or_else(|| agreed(cells(DataType::is_temporal).filter_map(dates::order_shown_by)));
        self.spelling = Spelling { decimal, dates, doubt_points: self.header.delimiter == ';' };
    }

    fn parse(&self, records: &mut dyn Iterator<Item = &str>) -> Result<RecordBatch> {
        let mut columns: Vec<_> = self.columns.iter().map(|(_, field)| Column::new(field)).collect();
        let has_numbers = self.columns.iter().any(|(_, field)| field.data_type().is_numeric());
        for record in records {
            let Some(cells) = self.header.cells(record)? else { continue };
            // Quotes tell the empty string from null, unless the writer quoted even the numbers.
            let quotes_tell = !has_numbers || cells.iter().any(|cell| !cell.quoted);
            for (column, (position, field)) in columns.iter_mut().zip(&self.columns) {
                let cell = &cells[*position];
                if cell.text.is_empty()
                    && !(cell.quoted && quotes_tell)
                    && (field.is_nullable() || self.key.contains(field.name()))
                {
                    column.push_null();
                } else {
                    column
                        .push_text(&cell.text, self.spelling)
                        .with_context(|| format!("column '{}'", field.name()))?;
                }
            }
        }
        batch(self.columns.iter().map(|(_, field)| field.name()).zip(columns))
    }
}

pub fn pieces(mut lines: Lines, table: &TableSchema, spelling: Spelling) -> Result<Pieces> {
    let fields = table.arrow().fields();
    let key: Vec<_> = table.key().iter().map(|&column| table.field(column).name().clone()).collect();
    let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
    let Some(header) = Header::find(&mut lines, &key, &names)? else { return Ok(Box::new(std::iter::empty())) };
    let mut columns: Vec<(usize, FieldRef)> = Vec::new();
    for (position, name) in header.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
        let field = &fields[find_field(fields, name).with_context(|| format!("line {}", lines.number))?];
        ensure!(
            columns.iter().all(|(_, known)| known != field),
            "line {}: column '{}' is given twice",
            lines.number,
            field.name()
        );
        columns.push((position, field.clone()));
    }
    note_missing(table, |name| columns.iter().any(|(_, field)| field.name() == name));
    if header.names[0].is_empty() {
        note("skipping the first column, which has no name");
    }

    let mut chunks = header.chunks(lines).peekable();
    let mut layout = Layout { header, columns, key, spelling };
    if let Some(Ok(first)) = chunks.peek() {
        layout.learn_spelling(first);
    }
    let layout = Arc::new(layout);
    Ok(Box::new(chunks.map(move |chunk| {
        let layout = layout.clone();
        Ok(chunk?.into_piece(move |records| layout.parse(records)))
    })))
}

pub fn sample(mut lines: Lines, key: &[String], indexed: &[String]) -> Result<Vec<Sampled>> {
    let header = Header::find(&mut lines, key, indexed)?.context("it is empty")?;
    let mut guesses: Vec<_> = header.names.iter().map(|_| Guess::Unknown).collect();
    for chunk in first_chunks(header.chunks(lines)) {
        for (record, line) in chunk?.records() {
            let cells = header.cells(record).with_context(|| format!("line {line}"))?.unwrap_or_default();
            guesses.iter_mut().zip(cells).for_each(|(guess, cell)| guess.see_cell(&cell.text, header.delimiter));
        }
    }
    // A column that the user has named gets that spelling.
    let mut spelt = [key, indexed].concat();
    spelt.sort();
    spelt.dedup();
    let column = |(name, guess): (&String, Guess)| {
        let name = find_name(&spelt, name)
            .map(|position| &spelt[position])
            .filter(|name| !header.names.contains(name))
            .unwrap_or(name);
        guess.column(name, key.contains(name))
    };
    Ok(header.names.iter().zip(guesses).filter(|(name, _)| !name.is_empty()).map(column).collect())
}
