//! Splits a record into cells.
//!
//! Arrow's reader cannot name a line, and takes a quote that never closes for a cell that runs to
//! the end of the file.

use std::borrow::Cow;

use anyhow::{Context, Result};

use crate::cli::input::quoted;

pub struct Cell<'a> {
    pub text: Cow<'a, str>,
    pub quoted: bool,
}

impl Cell<'_> {
    pub fn is_blank(&self) -> bool {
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
pub fn ends_in_quotes(line: &str, delimiter: char, mut open: bool) -> bool {
    let mut at = 0;
    while let Some(found) = if open { closing_quote(&line[at..]) } else { line[at..].find('"') } {
        let before = line[..at + found].trim_end_matches(' ');
        open = !open && (before.is_empty() || before.ends_with(delimiter));
        at += found + 1;
    }
    open
}
