//! Users' files, as batches in a table's types.
//!
//! One thread cuts a file into pieces, which is cheap, and any thread can then parse a piece.

mod arguments;
mod by_column;
mod column;
mod csv;
mod dates;
mod guess;
mod json;
mod literal;
mod names;
mod numbers;
mod pandas;
mod sample;
mod source;
mod target;
#[cfg(test)]
mod tests;
mod text;
mod typed;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow::array::RecordBatch;
use encoding_rs::Encoding;

pub use arguments::{parse_keys, parse_parameter, parse_vector};
pub use column::with_value;
pub use names::storable;
use names::{find_field, find_name};
pub use sample::{Sampled, sample};
pub use source::Source;
pub use target::Target;
use text::Text;

use super::output::shortened;

/// Large enough to amortise a request, and small enough that those in flight take little memory.
const PIECE_BYTES: usize = 2 << 20;
const PIECE_ROWS: usize = 8192;

/// How files that are not read begin, and what to do with each.
const UNREAD: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "it is a spreadsheet's own format, or a ZIP archive; save it as CSV, or unpack it"),
    (b"\xD0\xCF\x11\xE0", "it is a spreadsheet's own format; save it as CSV"),
    (b"\x1F\x8B", "it is compressed; pipe it through `zcat`, and give - as the file"),
    (b"\x28\xB5\x2F\xFD", "it is compressed; pipe it through `zstdcat`, and give - as the file"),
];

type Reader = BufReader<File>;

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Encoded {
    /// That of a text file, such as windows-1252 [default: UTF-8, or UTF-16 after its byte-order mark]
    #[arg(long, value_name = "NAME", value_parser = encoding, help_heading = "Text files")]
    encoding: Option<&'static Encoding>,
}

fn encoding(name: &str) -> Result<&'static Encoding> {
    Encoding::for_label_no_replacement(name.as_bytes()).context("expected one such as windows-1252 or shift_jis")
}

/// What text can leave ambiguous.
#[derive(clap::Args, Clone, Copy, Default)]
pub struct Spelling {
    /// The decimal mark, needed only if the file's numbers do not show it (1,234)
    #[arg(long, value_name = "MARK", help_heading = "Text files")]
    decimal: Option<numbers::Mark>,
    /// The order in dates, needed only if the file's dates do not show it (01/02/2024)
    #[arg(long, value_name = "ORDER", help_heading = "Text files")]
    dates: Option<dates::Order>,
    /// Semicolons part cells mostly where the comma is the decimal mark, and 1.234 is a thousand and more.
    #[arg(skip)]
    doubt_points: bool,
}

/// Some consecutive records of a file.
pub trait Piece: Send {
    fn records(&self) -> usize;

    /// In order. There are several batches only where the rows differ in which columns they give.
    fn parse(&self, records: Range<usize>) -> Result<Vec<RecordBatch>>;

    /// Where a user finds a record, such as "line 7".
    fn place(&self, record: usize) -> String;

    /// Roughly, for showing progress.
    fn file_bytes(&self) -> usize;
}

pub type Pieces = Box<dyn Iterator<Item = Result<Box<dyn Piece>>>>;

pub enum Input {
    Typed(typed::Batches),
    Json(Text),
    Csv(Text),
}

impl Input {
    /// The format is told by the first bytes.
    pub fn open(source: &Source, Encoded { encoding }: Encoded) -> Result<Self> {
        let mut reader = BufReader::new(source.open()?);
        let start = reader.fill_buf()?;
        if start.starts_with(b"PAR1") {
            return typed::parquet(seekable(reader)?).map(Self::Typed);
        } else if start.starts_with(b"ARROW1") {
            return typed::arrow_file(seekable(reader)?).map(Self::Typed);
        } else if start.starts_with(&[0xFF; 4]) {
            return typed::arrow_stream(reader).map(Self::Typed);
        } else if let Some((_, advice)) = UNREAD.iter().find(|(magic, _)| start.starts_with(magic)) {
            bail!("{advice}");
        }
        let text = Text::new(reader, encoding)?;
        let opens_rows = |array: &[u8]| matches!(array.trim_ascii_start(), [b'{' | b']', ..]);
        let is_json = source.has_extension(&["json", "jsonl", "ndjson"])
            || text.start().starts_with(b"{")
            || text.start().strip_prefix(b"[").is_some_and(opens_rows);
        Ok(if is_json { Self::Json(text) } else { Self::Csv(text) })
    }

    pub fn pieces(self, target: &Arc<Target>) -> Result<Pieces> {
        match self {
            Self::Typed(batches) => Ok(typed::pieces(batches, target)),
            Self::Json(text) => Ok(json::pieces(text, target)),
            Self::Csv(text) => csv::pieces(text, target),
        }
    }
}

/// Parquet and Arrow files are read from their end, so a pipe is copied to disk first.
fn seekable(mut reader: Reader) -> Result<File> {
    if reader.get_ref().metadata()?.is_file() {
        return Ok(reader.into_inner());
    }
    let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
    io::copy(&mut reader, &mut copy)?;
    Ok(copy)
}

/// The start of a value, for a message.
fn quoted(text: &str) -> String {
    format!("'{}'", shortened(text.into(), 60))
}
