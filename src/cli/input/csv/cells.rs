//! Finds the end of a record, and splits it into cells.
//!
//! The readers of `arrow` and `csv` do not say whether a cell was quoted, which tells the empty string from null.
//! They also take a quote that never closes for a cell that runs to the end of the file, which loses rows silently.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use memchr::{memchr, memchr2};

use crate::cli::input::quoted;

pub struct Cell<'a> {
    pub text: Cow<'a, str>,
    pub quoted: bool,
}

impl Cell<'_> {
    pub fn is_blank(&self) -> bool {
        self.text.chars().all(char::is_whitespace)
    }
}

pub fn split(record: &str, delimiter: u8) -> Result<Vec<Cell<'_>>> {
    let mut cells = Vec::new();
    split_into(&mut cells, record, delimiter).map(|()| cells)
}

/// A cell that starts with a quote runs to the closing one. A quote elsewhere is an ordinary character.
pub fn split_into<'a>(cells: &mut Vec<Cell<'a>>, mut record: &'a str, delimiter: u8) -> Result<()> {
    cells.clear();
    loop {
        if let Some(inside) = after_spaces(record).strip_prefix('"') {
            let (end, has_quotes) = closing_quote(inside.as_bytes())
                .with_context(|| format!("the quote before {} is never closed", quoted(inside)))?;
            let text = if has_quotes { undoubled(&inside[..end]).into() } else { inside[..end].into() };
            cells.push(Cell { text, quoted: true });
            record = after_spaces(&inside[end + 1..]);
        } else {
            let (text, rest) = record.split_at(memchr(delimiter, record.as_bytes()).unwrap_or(record.len()));
            cells.push(Cell { text: text.into(), quoted: false });
            record = rest;
        }
        let Some(next) = record.bytes().next() else { return Ok(()) };
        ensure!(next == delimiter, "{} follows a closing quote; inside quotes, write a quote as \"\"", quoted(record));
        record = &record[1..];
    }
}

fn after_spaces(text: &str) -> &str {
    &text[text.bytes().take_while(|&byte| byte == b' ').count()..]
}

/// And whether there are doubled quotes before it.
fn closing_quote(inside: &[u8]) -> Option<(usize, bool)> {
    let mut at = 0;
    loop {
        let quote = at + memchr(b'"', &inside[at..])?;
        if inside.get(quote + 1) != Some(&b'"') {
            return Some((quote, at > 0));
        }
        at = quote + 2;
    }
}

fn undoubled(mut inside: &str) -> String {
    let mut text = String::with_capacity(inside.len());
    while let Some(quote) = memchr(b'"', inside.as_bytes()) {
        text.push_str(&inside[..=quote]);
        inside = &inside[quote + 2..];
    }
    text + inside
}

/// The length of the first record with its line break, if `text` holds all of it.
pub fn record_length(text: &[u8], delimiter: u8, line_break: u8, is_last: bool) -> Result<Option<usize>> {
    let mut at = 0;
    while let Some(found) = memchr2(b'"', line_break, &text[at..]) {
        at += found + 1;
        if text[at - 1] == line_break {
            return Ok(Some(at));
        }
        if text[..at - 1].iter().rfind(|&&byte| byte != b' ').is_none_or(|&byte| byte == delimiter) {
            let Some((end, _)) = closing_quote(&text[at..]) else {
                ensure!(!is_last, "a quote opens here and is never closed");
                return Ok(None);
            };
            at += end + 1;
        }
    }
    Ok((is_last && !text.is_empty()).then_some(text.len()))
}
