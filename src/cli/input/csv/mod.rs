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
use super::sample::Sample;
use super::text::{Chunk, Records, Text};
use super::{Pieces, Spelling, Target, dates, numbers};
use crate::cli::output::note_once;

/// A number or a date that shows how the file spells them is looked for in this many rows.
const LEARNT_ROWS: usize = 2000;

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
        self.spelling = Spelling { decimal, dates, doubt_points: self.header.delimiter == b';' };
    }

    fn parse(&self, records: Records) -> Result<Vec<RecordBatch>> {
        let mut columns: Vec<_> = self.columns.iter().map(|(_, field)| Column::new(field)).collect();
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
    let key: Vec<_> = target.key_names().into_iter().filter(|name| !target.is_partition(name)).collect();
    let names: Vec<_> = fields.iter().map(|field| field.name().clone()).collect();
    let Some(header) = Header::find(&mut text, &key, &names)? else { return Ok(Box::new(std::iter::empty())) };
    let line = || format!("line {}", text.lines_read.max(1));
    let mut columns: Vec<(usize, FieldRef)> = Vec::new();
    for (position, name) in header.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
        let field = &fields[find_field(fields, name).with_context(line)?];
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
    let mut layout = Layout { header, columns, key, spelling: target.spelling };
    if let Some(Ok(first)) = chunks.peek() {
        layout.learn_spelling(first);
    }
    let layout = Arc::new(layout);
    Ok(Box::new(chunks.map(move |chunk| {
        let layout = layout.clone();
        Ok(chunk?.into_piece(move |records| layout.parse(records)))
    })))
}

pub fn sample(mut text: Text, sample: &mut Sample, key: &[String], indexed: &[String]) -> Result<()> {
    let Some(header) = Header::find(&mut text, key, indexed)? else { return Ok(()) };
    let named = header.names.iter().enumerate().filter(|(_, name)| !name.is_empty());
    let columns: Vec<_> = named.map(|(cell, name)| (cell, sample.position(name))).collect();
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
