//! Finds the header and the delimiter, and tells rows from what else people leave in a file.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::cells::{Cell, record_length, split, split_into};
use crate::cli::input::text::{Chunk, Text};
use crate::cli::input::{find_name, numbers, quoted, storable};
use crate::cli::output::note;

const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: u64 = 50;

/// Whether a record is a label such as "Total", and then only numbers and blanks.
fn is_totals(record: &[u8], delimiter: u8) -> bool {
    let Ok(Ok(cells)) = str::from_utf8(record).map(|record| split(record.trim_end(), delimiter)) else { return false };
    let [Cell { written: label, quoted: false, .. }, first, others @ ..] = &cells[..] else { return false };
    ["total", "totals", "grand total", "sum"].iter().any(|word| word.eq_ignore_ascii_case(label.trim_end_matches(':')))
        && others.iter().chain([first]).all(|cell| cell.is_blank() || numbers::is_number(cell.written))
}

/// The next line, or several where a spreadsheet has wrapped a name within its cell.
fn next_names(text: &mut Text) -> Result<Option<String>> {
    let Some(mut line) = text.next_line()? else { return Ok(None) };
    let is_open = |line: &str| DELIMITERS.iter().any(|&by| record_length(line.as_bytes(), by, b'\n', true).is_err());
    while is_open(&line) && text.lines_read < MAX_TITLE_LINES {
        let Some(next) = text.next_line()? else { break };
        line = format!("{line} {next}");
    }
    Ok(Some(line))
}

pub struct Header {
    pub delimiter: u8,
    /// Empty where the header has a blank cell.
    pub names: Vec<String>,
    /// Whether a space follows each delimiter, and is no part of the cell.
    spaced: bool,
    /// How many cells a row must have, and whether each of those after the first has a name.
    width: usize,
    has_gaps: bool,
}

impl Header {
    /// The first line that names all of `key`, or with no key any of `others`. `None` if the file is blank.
    pub fn find(text: &mut Text, key: &[String], others: &[String]) -> Result<Option<Self>> {
        let best = |line: &str| {
            let known = |header: &Self, names: &[String]| {
                header.names.iter().filter(|name| find_name(names, name).is_some()).count()
            };
            let readings = DELIMITERS.iter().rev().filter_map(|&delimiter| Self::read(line, delimiter));
            let header =
                readings.max_by_key(|header| (known(header, key), known(header, others), header.names.len()))?;
            let fits = known(&header, key) >= key.len()
                && (!key.is_empty() || others.is_empty() || known(&header, others) > 0);
            Some((header, fits))
        };
        let mut above = Vec::new();
        while text.lines_read < MAX_TITLE_LINES || above.is_empty() {
            let number = text.lines_read + 1;
            let Some(line) = next_names(text)? else { break };
            ensure!(!line.contains('\0'), "line {number}: it is not text; if it is UTF-16, add --encoding utf-16le");
            // A lone name is a title, if a header of several follows.
            let is_title = |header: &Self| {
                let below = text.start().split(|&byte| byte == text.line_break).next().unwrap_or_default();
                let is_header = |(below, fits): (Self, bool)| {
                    fits && below.width > 1 && !below.spaced && !below.names.iter().any(|name| numbers::is_number(name))
                };
                // That line may end within a wrapped name.
                let closed = |below: &str| format!("{below}{}", "\"".repeat(below.matches('"').count() % 2));
                header.width == 1
                    && str::from_utf8(below).is_ok_and(|below| best(&closed(below)).is_some_and(is_header))
            };
            match best(&line) {
                Some((header, _)) if header.width == 0 => {}
                Some((header, true)) if !is_title(&header) => {
                    header.check_titles(&above, number)?;
                    return Ok(Some(header));
                }
                _ => above.push((line, number)),
            }
        }
        let Some((first, number)) = above.first() else { return Ok(None) };
        let wanted =
            if key.is_empty() { "a column of the table".into() } else { format!("the key ({})", key.join(", ")) };
        bail!("it needs a header that names {wanted}, and line {number} is {}", quoted(first))
    }

    fn read(line: &str, delimiter: u8) -> Option<Self> {
        let cells = split(line, delimiter).ok()?;
        let spaced = cells.len() > 1 && cells[1..].iter().all(|cell| cell.written.starts_with(' '));
        let names: Vec<_> = cells.iter().map(|cell| cell.text().trim().to_owned()).collect();
        let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let has_gaps = names[..width].iter().skip(1).any(String::is_empty);
        Some(Self { delimiter, names, spaced, width, has_gaps })
    }

    /// The position and the name of each cell that has one. A name that comes again gets a number, as in `price_1`.
    pub fn columns(&self) -> Vec<(usize, String)> {
        let (mut columns, mut seen) = (Vec::new(), HashSet::new());
        let mut taken: HashSet<_> = self.names.iter().map(|name| storable(name)).collect();
        for (position, name) in self.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let mut numbered = (1..).map(|count| format!("{name}_{count}"));
            let numbered =
                if seen.insert(storable(name)) { None } else { numbered.find(|new| taken.insert(storable(new))) };
            columns.push((position, numbered.unwrap_or_else(|| name.clone())));
        }
        columns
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

    pub fn chunks(&self, text: Text) -> impl Iterator<Item = Result<Chunk>> + use<> {
        let (delimiter, line_break) = (self.delimiter, text.line_break);
        text.chunks(move |text: &[u8], is_last: bool| {
            let Some(length) = record_length(text, delimiter, line_break, is_last)? else { return Ok(None) };
            let (record, rest) = text.split_at(length);
            if rest.iter().all(|&byte| byte.is_ascii_whitespace() || byte == delimiter) && is_totals(record, delimiter)
            {
                ensure!(!is_last, "it looks like a row of totals; remove it, or put its label in quotes to store it");
                return Ok(None);
            }
            Ok(Some(0..length))
        })
    }

    /// Puts a cell for each name in `cells`. Returns false for a blank row or the header again.
    #[inline]
    pub fn split<'a>(&self, record: &'a str, cells: &mut Vec<Cell<'a>>) -> Result<bool> {
        split_into(cells, record, self.delimiter)?;
        let is_header = cells.len() == self.names.len()
            && cells.iter().zip(&self.names).all(|(cell, name)| cell.text().trim_ascii() == name);
        if is_header && cells.len() > 1 || cells.iter().all(Cell::is_blank) {
            return Ok(false);
        }
        if cells.len() != self.width || self.has_gaps {
            self.check_unnamed(cells)?;
        }
        if self.spaced {
            for cell in cells.iter_mut().skip(1).filter(|cell| !cell.quoted) {
                cell.written = cell.written.strip_prefix(' ').unwrap_or(cell.written);
            }
        }
        Ok(true)
    }

    /// Spreadsheets pad rows with empty cells. Only the first column may have values and no name: that is how
    /// pandas and R write their row numbers.
    fn check_unnamed(&self, cells: &[Cell]) -> Result<()> {
        ensure!(cells.len() >= self.width, "it has {} of the header's {} cells", cells.len(), self.width);
        for (position, cell) in cells.iter().enumerate().skip(1) {
            ensure!(
                cell.is_blank() || self.names.get(position).is_some_and(|name| !name.is_empty()),
                "cell {}, {}, has no name in the header; a cell that holds {:?} needs quotes",
                position + 1,
                quoted(&cell.text()),
                char::from(self.delimiter),
            );
        }
        Ok(())
    }
}
