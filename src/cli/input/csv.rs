//! CSV as people save it.
//!
//! Arrow's reader cannot name a line, and takes a quote that never closes for a cell that runs to
//! the end of the file. So cells are split here.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, FieldRef};
use pennon_client::MAX_REQUEST_BYTES;

use super::column::{Column, batch, find_field};
use super::guess::Guess;
use super::lines::{Chunk, Lines, first_chunks};
use super::{Pieces, Sampled, Spelling, dates, find_name, numbers, quoted};
use crate::cli::output::note;
use crate::schema::TableSchema;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
const MAX_TITLE_LINES: u64 = 50;

pub struct Cell<'a> {
    pub text: Cow<'a, str>,
    quoted: bool,
}

impl Cell<'_> {
    fn is_blank(&self) -> bool {
        self.text.trim().is_empty()
    }
}

/// A cell that starts with a quote runs to the closing one. A quote elsewhere is an ordinary character.
pub fn split(mut record: &str, delimiter: char) -> Result<Vec<Cell<'_>>> {
    let mut cells = Vec::new();
    loop {
        if let Some(inside) = record.trim_start_matches(' ').strip_prefix('"') {
            let end = closing_quote(inside)
                .with_context(|| format!("the quote before {} is never closed", quoted(inside)))?;
            let text = &inside[..end];
            cells.push(Cell {
                text: if text.contains('"') { text.replace("\"\"", "\"").into() } else { text.into() },
                quoted: true,
            });
            record = inside[end + 1..].trim_start_matches(' ');
        } else {
            let (text, rest) = record.split_at(record.find(delimiter).unwrap_or(record.len()));
            cells.push(Cell { text: text.into(), quoted: false });
            record = rest;
        }
        if record.is_empty() {
            return Ok(cells);
        }
        let stray = || format!("{} follows a closing quote; inside quotes, write a quote as \"\"", quoted(record));
        record = record.strip_prefix(delimiter).with_context(stray)?;
    }
}

fn closing_quote(inside: &str) -> Option<usize> {
    let mut at = 0;
    loop {
        at += inside[at..].find('"')?;
        if !inside[at + 1..].starts_with('"') {
            return Some(at);
        }
        at += 2;
    }
}

/// Whether a quoted cell is open at the end of `line`, given whether one was at its start.
fn ends_in_quotes(line: &str, delimiter: char, mut open: bool) -> bool {
    let mut at = 0;
    while let Some(found) = if open { closing_quote(&line[at..]) } else { line[at..].find('"') } {
        let before = line[..at + found].trim_end_matches(' ');
        open = !open && (before.is_empty() || before.ends_with(delimiter));
        at += found + 1;
    }
    open
}

struct Header {
    delimiter: char,
    /// Empty where the header has a blank cell.
    names: Vec<String>,
    /// Whether a space follows each delimiter, and is no part of the cell.
    spaced: bool,
}

impl Header {
    /// The first line that names all of `key`, or with no key any of `others`. `None` if the file is blank.
    fn find(lines: &mut Lines, key: &[String], others: &[String]) -> Result<Option<Self>> {
        let mut above = Vec::new();
        while lines.number < MAX_TITLE_LINES || above.is_empty() {
            let Some(line) = lines.next()?.map(|line| line.trim_end_matches(['\r', '\n']).to_owned()) else { break };
            let known = |header: &Self, names: &[String]| {
                header.names.iter().filter(|name| find_name(names, name).is_some()).count()
            };
            let readings = DELIMITERS.iter().rev().filter_map(|&delimiter| Self::read(&line, delimiter));
            match readings.max_by_key(|header| (known(header, key), known(header, others), header.names.len())) {
                Some(header) if header.names.iter().all(String::is_empty) => {}
                Some(header)
                    if known(&header, key) >= key.len()
                        && (!key.is_empty() || others.is_empty() || known(&header, others) > 0) =>
                {
                    header.check_titles(&above, lines.number)?;
                    return Ok(Some(header));
                }
                _ => above.push((line, lines.number)),
            }
        }
        let Some((first, number)) = above.first() else { return Ok(None) };
        let wanted =
            if key.is_empty() { "a column of the table".into() } else { format!("the key ({})", key.join(", ")) };
        bail!("it needs a header that names {wanted}, and line {number} is {}", quoted(first))
    }

    fn read(line: &str, delimiter: char) -> Option<Self> {
        let cells = split(line, delimiter).ok()?;
        let spaced = cells.len() > 1 && cells[1..].iter().all(|cell| cell.text.starts_with(' '));
        Some(Self { delimiter, names: cells.iter().map(|cell| cell.text.trim().to_owned()).collect(), spaced })
    }

    fn check_titles(&self, above: &[(String, u64)], header_line: u64) -> Result<()> {
        for (line, number) in above {
            let cells = split(line, self.delimiter).unwrap_or_default();
            let filled = cells.iter().filter(|cell| !cell.is_blank()).count();
            let is_row = cells.len() == self.names.len() && filled >= self.names.len().clamp(2, 3);
            ensure!(!is_row, "line {number} looks like a row, but the header is below it, on line {header_line}");
            note(format!("skipping line {number}, above the header: {}", quoted(line)));
        }
        Ok(())
    }

    fn chunks(&self, lines: Lines) -> impl Iterator<Item = Result<Chunk>> + use<> {
        let delimiter = self.delimiter;
        lines.chunks(move |lines, text| {
            let (start, first_line, mut open) = (text.len(), lines.number + 1, false);
            while let Some(line) = lines.next()?.filter(|_| text.len() - start < MAX_REQUEST_BYTES) {
                text.push_str(line);
                open = ends_in_quotes(line, delimiter, open);
                if !open {
                    return Ok(true);
                }
            }
            ensure!(!open, "line {first_line}: a quote opens here and is never closed");
            Ok(false)
        })
    }

    /// A cell for each name, or `None` for a blank row or the header again.
    fn cells<'a>(&self, record: &'a str) -> Result<Option<Vec<Cell<'a>>>> {
        let mut cells = split(record, self.delimiter)?;
        let is_header = cells.len() == self.names.len()
            && cells.iter().zip(&self.names).all(|(cell, name)| cell.text.trim() == name);
        if is_header && cells.len() > 1 || cells.iter().all(Cell::is_blank) {
            return Ok(None);
        }
        // Spreadsheets pad rows with empty cells. Only the first column may have values and no name:
        // that is how pandas and R write their row numbers.
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let unnamed = |position| position > 0 && self.names.get(position).is_none_or(String::is_empty);
        ensure!(cells.len() >= named, "it has {} of the header's {named} cells", cells.len());
        if let Some((position, cell)) =
            cells.iter().enumerate().find(|(position, cell)| unnamed(*position) && !cell.is_blank())
        {
            let (position, delimiter) = (position + 1, self.delimiter);
            bail!(
                "cell {position}, {}, has no name in the header; a cell that holds {delimiter:?} needs quotes",
                quoted(&cell.text)
            );
        }
        for cell in cells.iter_mut().skip(1).filter(|cell| self.spaced && !cell.quoted) {
            if let Cow::Borrowed(text) = cell.text {
                cell.text = text.strip_prefix(' ').unwrap_or(text).into();
            }
        }
        Ok(Some(cells))
    }
}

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
        for record in records {
            let Some(cells) = self.header.cells(record)? else { continue };
            for (column, (position, field)) in columns.iter_mut().zip(&self.columns) {
                let cell = &cells[*position];
                // Quotes tell the empty string from null, in a column that can hold both.
                if cell.text.is_empty() && !cell.quoted && (field.is_nullable() || self.key.contains(field.name())) {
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
            guesses.iter_mut().zip(cells).for_each(|(guess, cell)| guess.see_cell(&cell.text));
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
