//! Finds the header and the delimiter, and tells rows from what else people leave in a file.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use pennon_client::MAX_REQUEST_BYTES;

use super::cells::{Cell, ends_in_quotes, split};
use crate::cli::input::lines::{Chunk, Lines};
use crate::cli::input::{find_name, numbers, quoted};
use crate::cli::output::note;

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
const MAX_TITLE_LINES: u64 = 50;

/// Whether a record is a label such as "Total", and then only numbers and blanks.
fn is_totals(record: &str, delimiter: char) -> bool {
    let Some((label, rest)) = record.split_once(delimiter).filter(|(label, _)| label.len() < 16) else { return false };
    ["total", "totals", "grand total", "sum"].iter().any(|word| word.eq_ignore_ascii_case(label.trim_end_matches(':')))
        && split(rest.trim_end(), delimiter)
            .is_ok_and(|cells| cells.iter().all(|cell| cell.is_blank() || numbers::is_number(&cell.text)))
}

pub struct Header {
    pub delimiter: char,
    /// Empty where the header has a blank cell.
    pub names: Vec<String>,
    /// Whether a space follows each delimiter, and is no part of the cell.
    spaced: bool,
}

impl Header {
    /// The first line that names all of `key`, or with no key any of `others`. `None` if the file is blank.
    pub fn find(lines: &mut Lines, key: &[String], others: &[String]) -> Result<Option<Self>> {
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

    pub fn chunks(&self, lines: Lines) -> impl Iterator<Item = Result<Chunk>> + use<> {
        let delimiter = self.delimiter;
        lines.chunks(move |lines, text| {
            let (start, first_line, mut open) = (text.len(), lines.number + 1, false);
            while let Some(line) = lines.next()?.filter(|_| text.len() - start < MAX_REQUEST_BYTES) {
                text.push_str(line);
                open = ends_in_quotes(line, delimiter, open);
                if !open {
                    let is_footer = is_totals(&text[start..], delimiter) && lines.is_at_end()?;
                    ensure!(!is_footer, "line {first_line}: it looks like a row of totals; remove it, or put its label in quotes to store it");
                    return Ok(true);
                }
            }
            ensure!(!open, "line {first_line}: a quote opens here and is never closed");
            Ok(false)
        })
    }

    /// A cell for each name, or `None` for a blank row or the header again.
    pub fn cells<'a>(&self, record: &'a str) -> Result<Option<Vec<Cell<'a>>>> {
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
