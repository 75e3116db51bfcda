//! Finds the end of a record, and splits it into cells.
//!
//! The readers of `arrow` and `csv` do not say whether a cell was quoted, which tells the empty string from null.
//! They also take a quote that never closes for a cell that runs to the end of the file, which loses rows silently.

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use memchr::memchr;

use super::blocks;
use crate::cli::input::quoted;
use crate::cli::input::text::find_near;

/// It owns nothing, which makes collecting cells much cheaper.
#[derive(Clone, Copy, PartialEq)]
pub struct Cell<'a> {
    /// Without the quotes around it, but with those inside it still doubled.
    pub written: &'a str,
    pub quoted: bool,
    pub(super) has_quotes: bool,
}

impl<'a> Cell<'a> {
    #[inline]
    pub fn text(&self) -> Cow<'a, str> {
        if self.has_quotes { undoubled(self.written).into() } else { self.written.into() }
    }

    pub fn is_blank(&self) -> bool {
        self.written.chars().all(char::is_whitespace)
    }
}

pub fn split(record: &str, delimiter: u8) -> Result<Vec<Cell<'_>>> {
    let mut cells = Vec::new();
    split_into(&mut cells, record, delimiter).map(|()| cells)
}

#[inline]
pub fn split_into<'a>(cells: &mut Vec<Cell<'a>>, record: &'a str, delimiter: u8) -> Result<()> {
    cells.clear();
    if blocks::split_into(cells, record, delimiter) { Ok(()) } else { split_any_into(cells, record, delimiter) }
}

/// A cell that starts with a quote runs to the closing one. A quote elsewhere is an ordinary character.
pub(super) fn split_any_into<'a>(cells: &mut Vec<Cell<'a>>, mut record: &'a str, delimiter: u8) -> Result<()> {
    cells.clear();
    loop {
        if let Some(inside) = after_spaces(record).strip_prefix('"') {
            let Some((end, has_quotes)) = closing_quote(inside.as_bytes()) else {
                bail!("the quote before {} is never closed", quoted(inside));
            };
            cells.push(Cell { written: &inside[..end], quoted: true, has_quotes });
            record = after_spaces(&inside[end + 1..]);
        } else {
            let (text, rest) = record.split_at(find_near(delimiter, record.as_bytes()).unwrap_or(record.len()));
            cells.push(Cell { written: text, quoted: false, has_quotes: false });
            record = rest;
        }
        let Some(next) = record.bytes().next() else { return Ok(()) };
        ensure!(next == delimiter, "{} follows a closing quote; inside quotes, write a quote as \"\"", quoted(record));
        record = &record[1..];
    }
}

fn after_spaces(text: &str) -> &str {
    if text.starts_with(' ') { text.trim_start_matches(' ') } else { text }
}

/// And whether there are doubled quotes before it.
#[inline(always)]
fn closing_quote(inside: &[u8]) -> Option<(usize, bool)> {
    let mut at = 0;
    loop {
        let quote = at + find_near(b'"', &inside[at..])?;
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
#[inline]
pub fn record_length(text: &[u8], delimiter: u8, line_break: u8, is_last: bool) -> Result<Option<usize>> {
    match blocks::record_length(text, delimiter, line_break) {
        None => any_record_length(text, delimiter, line_break, is_last),
        length => Ok(length),
    }
}

pub(super) fn any_record_length(text: &[u8], delimiter: u8, line_break: u8, is_last: bool) -> Result<Option<usize>> {
    let line_end = |from: usize| memchr(line_break, &text[from..]).map_or(text.len(), |at| from + at);
    let (mut at, mut end) = (0, line_end(0));
    while let Some(found) = find_near(b'"', &text[at..end]) {
        at += found + 1;
        if text[..at - 1].iter().rfind(|&&byte| byte != b' ').is_none_or(|&byte| byte == delimiter) {
            let Some((closing, _)) = closing_quote(&text[at..]) else {
                ensure!(!is_last, "a quote opens here and is never closed");
                return Ok(None);
            };
            at += closing + 1;
            if at > end {
                end = line_end(at);
            }
        }
    }
    Ok(if end < text.len() { Some(end + 1) } else { (is_last && end > 0).then_some(end) })
}
