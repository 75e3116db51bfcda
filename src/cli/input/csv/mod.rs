//! CSV as people save it.

mod blocks;
mod cells;
mod header;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, FieldRef};

pub use cells::split;
use header::Header;

use super::column::{Column, batch};
use super::sample::Sample;
use super::text::{Chunk, Records, Text};
use super::{PIECE_BYTES, Pieces, Spelling, Target, dates, find_field, numbers};
use crate::cli::output::note_once;

/// A number or a date that shows how the file spells them is looked for in this many rows.
const LEARNT_ROWS: usize = 2000;

struct Layout {
    header: Header,
    /// Each column of the table that the file has, and the position of its cell.
    columns: Vec<(usize, FieldRef)>,
    /// For each of those, a little more than its first cells take on average.
    cell_bytes: Vec<usize>,
    key: Vec<String>,
    spelling: Spelling,
}

impl Layout {
    /// Settles what the options leave open, where the first rows show it and agree, and how long cells are.
    fn learn(&mut self, chunk: &Chunk) {
        fn agreed<T: PartialEq + Copy>(mut shown: impl Iterator<Item = T>) -> Option<T> {
            shown.next().filter(|&first| shown.all(|other| other == first))
        }
        let mut rows = Vec::new();
        // What is wrong with a record is said when it is parsed.
        _ = chunk.each(|record| {
            let mut cells = Vec::new();
            if rows.len() < LEARNT_ROWS && self.header.split(record, &mut cells)? {
                rows.push(cells);
            }
            Ok(())
        });
        let cells = |of_type: fn(&DataType) -> bool| {
            let columns = self.columns.iter().filter(move |(_, field)| of_type(field.data_type()));
            columns.flat_map(|(position, _)| rows.iter().map(|cells| cells[*position].written.trim()))
        };
        // In a column of integers, 1.5 is a mistake and shows nothing.
        let fractional = |data_type: &DataType| data_type.is_numeric() && !data_type.is_integer();
        let decimal = self.spelling.decimal.or_else(|| agreed(cells(fractional).filter_map(numbers::mark_shown_by)));
        let dates =
            self.spelling.dates.or_else(|| agreed(cells(DataType::is_temporal).filter_map(dates::order_shown_by)));
        let bytes = |position: usize| rows.iter().map(|cells| cells[position].written.len()).sum::<usize>();
        self.cell_bytes = self.columns.iter().map(|(at, _)| bytes(*at) * 9 / 8 / rows.len().max(1) + 1).collect();
        self.spelling = Spelling { decimal, dates, doubt_points: self.header.delimiter == b';' };
    }

    fn parse(&self, records: Records) -> Result<Vec<RecordBatch>> {
        let mut columns: Vec<_> = self.columns.iter().map(|(_, field)| Column::new(field)).collect();
        for (column, bytes) in columns.iter_mut().zip(&self.cell_bytes) {
            column.reserve(records.len(), (records.len() * bytes).min(PIECE_BYTES));
        }
        let has_numbers = self.columns.iter().any(|(_, field)| field.data_type().is_numeric());
        let mut cells = Vec::new();
        for record in records {
            if !self.header.split(record, &mut cells)? {
                continue;
            }
            // Quotes tell the empty string from null, unless the writer quoted even the numbers.
            let quotes_tell = || !has_numbers || cells.iter().any(|cell| !cell.quoted);
            for (column, (position, field)) in columns.iter_mut().zip(&self.columns) {
                let cell = &cells[*position];
                if cell.written.is_empty()
                    && !(cell.quoted && quotes_tell())
                    && (field.is_nullable() || self.key.contains(field.name()))
                {
                    column.push_null();
                } else {
                    column
                        .push_text(&cell.text(), self.spelling)
                        .with_context(|| format!("column '{}'", field.name()))?;
                }
            }
        }
        Ok(vec![batch(self.columns.iter().map(|(_, field)| field.name()).zip(columns))?])
    }
}

pub fn pieces(mut text: Text, target: &Target) -> Result<Pieces> {
    let fields = target.table.arrow().fields();
    let key: Vec<_> = target.table.key_names().into_iter().filter(|name| !target.is_partition(name)).collect();
    let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
    let Some(header) = Header::find(&mut text, &key, &names)? else { return Ok(Box::new(std::iter::empty())) };
    let line = || format!("line {}", text.lines_read.max(1));
    let mut columns: Vec<(usize, FieldRef)> = Vec::new();
    for (position, name) in header.columns() {
        // A table that has no column for a repeat gets the plainer message below.
        let found = find_field(fields, &name).or_else(|_| find_field(fields, &header.names[position]));
        let field = &fields[found.with_context(line)?];
        ensure!(
            columns.iter().all(|(_, known)| known != field),
            "{}: column '{}' is given twice",
            line(),
            field.name()
        );
        columns.push((position, field.clone()));
    }
    target.note_missing(|name| columns.iter().any(|(_, field)| field.name() == name));
    if header.names[0].is_empty() {
        note_once("skipping the first column, which has no name".into());
    }

    let mut chunks = header.chunks(text).peekable();
    let mut layout = Layout { header, columns, cell_bytes: Vec::new(), key, spelling: target.spelling };
    if let Some(Ok(first)) = chunks.peek() {
        layout.learn(first);
    }
    let layout = Arc::new(layout);
    Ok(Box::new(chunks.map(move |chunk| {
        let layout = layout.clone();
        Ok(chunk?.into_piece(move |records| layout.parse(records)))
    })))
}

pub fn sample(mut text: Text, sample: &mut Sample, key: &[String], indexed: &[String]) -> Result<()> {
    let Some(header) = Header::find(&mut text, key, indexed)? else { return Ok(()) };
    let columns: Vec<_> = header.columns().iter().map(|(cell, name)| (*cell, sample.position(name))).collect();
    sample.read(header.chunks(text), |sample, record| {
        let mut cells = Vec::new();
        if header.split(record, &mut cells)? {
            for &(cell, column) in &columns {
                sample.columns[column].1.see_cell(&cells[cell].text(), header.delimiter);
            }
        }
        Ok(())
    })
}
