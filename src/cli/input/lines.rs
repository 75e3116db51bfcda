//! A text file as numbered lines, and those as pieces.

use std::io::{BufRead, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, ensure};
use arrow::array::RecordBatch;
use pennon_client::MAX_REQUEST_BYTES;

use super::{PIECE_BYTES, PIECE_ROWS, Piece, Reader};

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

/// How long rows from a slow pipe wait for company.
const LINGER: Duration = Duration::from_millis(100);

pub struct Lines {
    reader: Reader,
    terminator: u8,
    /// That of the line last read, from 1.
    pub number: u64,
    line: Vec<u8>,
}

impl Lines {
    pub fn new(reader: Reader) -> Self {
        let start = reader.buffer();
        let first_break = start.iter().position(|byte| b"\r\n".contains(byte)).map_or(&[][..], |at| &start[at..]);
        let terminator =
            if matches!(first_break, [b'\r', next, ..] if !b"\r\n".contains(next)) { b'\r' } else { b'\n' };
        Self { reader, terminator, number: 0, line: Vec::new() }
    }

    /// The next line, with its line break.
    pub fn next(&mut self) -> Result<Option<&str>> {
        self.line.clear();
        self.number += 1;
        let length = (&mut self.reader).take(MAX_REQUEST_BYTES as u64).read_until(self.terminator, &mut self.line)?;
        ensure!(length < MAX_REQUEST_BYTES, "line {}: a row is limited to 256 MiB", self.number);
        let line = str::from_utf8(&self.line).map_err(|_| {
            anyhow!("line {}: it is not UTF-8; give Parquet, Arrow, or text that is saved as UTF-8", self.number)
        })?;
        // Files that were joined end to end have a mark at each seam.
        Ok((length > 0).then(|| line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)))
    }

    /// Whether only blank space follows, as far as one read shows.
    pub fn is_at_end(&mut self) -> Result<bool> {
        Ok(self.reader.fill_buf()?.trim_ascii().is_empty())
    }

    /// Whether reading on would not block. Behind `tail -f` it may for ever, and the rows in hand must not wait.
    fn has_more_by(&self, deadline: Instant) -> bool {
        if self.reader.buffer().contains(&self.terminator) {
            return true;
        }
        let Some(patience) = deadline.checked_duration_since(Instant::now()) else { return false };
        let mut source = libc::pollfd { fd: self.reader.get_ref().as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `poll` is given one `pollfd`, which outlives the call.
        unsafe { libc::poll(&mut source, 1, patience.as_millis() as i32) > 0 }
    }

    /// Gathers records. `append` adds the next one to the text, or returns false at the end.
    pub fn chunks(
        mut self,
        mut append: impl FnMut(&mut Self, &mut String) -> Result<bool>,
    ) -> impl Iterator<Item = Result<Chunk>> {
        // The rows before an unreadable line are given first.
        let mut end: Option<Option<Error>> = None;
        std::iter::from_fn(move || {
            let mut chunk = Chunk::default();
            let mut first_read = None;
            while end.is_none() {
                let (start, line) = (chunk.text.len(), self.number + 1);
                match append(&mut self, &mut chunk.text) {
                    Ok(true) if chunk.text[start..].trim().is_empty() => chunk.text.truncate(start),
                    Ok(true) => chunk.records.push((start..chunk.text.len(), line)),
                    outcome => end = Some(outcome.err()),
                }
                let full = chunk.text.len() >= PIECE_BYTES || chunk.records.len() >= PIECE_ROWS;
                if full
                    || !chunk.records.is_empty()
                        && !self.has_more_by(*first_read.get_or_insert_with(Instant::now) + LINGER)
                {
                    break;
                }
            }
            if chunk.records.is_empty() { end.as_mut()?.take().map(Err) } else { Some(Ok(chunk)) }
        })
    }
}

#[derive(Default)]
pub struct Chunk {
    text: String,
    /// Each with the line where it starts.
    records: Vec<(Range<usize>, u64)>,
}

impl Chunk {
    /// Without their final line breaks.
    pub fn records(&self) -> impl ExactSizeIterator<Item = (&str, u64)> {
        self.records.iter().map(|(range, line)| (self.text[range.clone()].trim_end_matches(['\r', '\n']), *line))
    }

    pub fn into_piece(
        self,
        parse: impl Fn(&mut dyn Iterator<Item = &str>) -> Result<RecordBatch> + Send + 'static,
    ) -> Box<dyn Piece> {
        Box::new((self, parse))
    }
}

impl<F: Fn(&mut dyn Iterator<Item = &str>) -> Result<RecordBatch> + Send> Piece for (Chunk, F) {
    fn records(&self) -> usize {
        self.0.records.len()
    }

    fn parse(&self, records: Range<usize>) -> Result<RecordBatch> {
        self.1(&mut self.0.records().skip(records.start).take(records.len()).map(|(record, _)| record))
    }

    fn place(&self, record: usize) -> String {
        format!("line {}", self.0.records[record].1)
    }
}

/// The chunks from which a file's types are guessed.
pub fn first_chunks(chunks: impl Iterator<Item = Result<Chunk>>) -> impl Iterator<Item = Result<Chunk>> {
    const SAMPLE_BYTES: usize = 16 << 20;
    chunks.scan(0, |bytes, chunk| {
        let wanted = *bytes < SAMPLE_BYTES;
        *bytes += chunk.as_ref().map_or(0, |chunk| chunk.text.len());
        wanted.then_some(chunk)
    })
}
