//! A text file, cut into chunks of whole records that know their lines.

use std::io::Read;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use arrow::array::RecordBatch;
use bytes::BytesMut;
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use memchr::{memchr, memchr_iter, memchr2};
use pennon_client::MAX_REQUEST_BYTES;

use super::{PIECE_BYTES, PIECE_ROWS, Piece, Reader};

/// Files that were joined end to end have one at each seam.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// How long rows from a slow pipe wait for company.
const LINGER: Duration = Duration::from_millis(100);

/// Finds the first record of some text, given whether the file ends there. `None` if it holds no whole one.
pub trait Framing: FnMut(&[u8], bool) -> Result<Option<Range<usize>>> {}

impl<F: FnMut(&[u8], bool) -> Result<Option<Range<usize>>>> Framing for F {}

pub struct Text {
    source: Box<dyn Read>,
    /// That of the file which `source` owns.
    descriptor: RawFd,
    has_ended: bool,
    unread: BytesMut,
    pub line_break: u8,
    pub lines_read: u64,
}

impl Text {
    pub fn new(reader: Reader, encoding: Option<&'static Encoding>) -> Result<Self> {
        let descriptor = reader.get_ref().as_raw_fd();
        // UTF-8 is passed through, so that a bad byte is refused and not replaced.
        let encoding = encoding.filter(|&encoding| encoding != encoding_rs::UTF_8);
        let source = Box::new(DecodeReaderBytesBuilder::new().encoding(encoding).utf8_passthru(true).build(reader));
        let mut text =
            Self { source, descriptor, has_ended: false, unread: BytesMut::new(), line_break: b'\n', lines_read: 0 };
        text.read_more()?;
        if let Some(at) = memchr2(b'\r', b'\n', &text.unread)
            && matches!(text.unread[at..], [b'\r', next, ..] if !b"\r\n".contains(&next))
        {
            text.line_break = b'\r';
        }
        Ok(text)
    }

    /// What one read shows of the text, from its first visible character.
    pub fn start(&self) -> &[u8] {
        self.unread.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.unread).trim_ascii_start()
    }

    /// Each line as a record.
    pub fn lines(&self) -> impl Framing + use<> {
        let line_break = self.line_break;
        move |text: &[u8], is_last: bool| {
            let end = memchr(line_break, text).map(|at| at + 1);
            Ok(end.or((is_last && !text.is_empty()).then_some(text.len())).map(|end| 0..end))
        }
    }

    /// Without its line break.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let mut lines = self.lines();
        let Some(chunk) = self.next_chunk(&mut lines, 1)? else { return Ok(None) };
        let line = chunk.texts(0..1).with_context(|| chunk.place(0))?.next();
        Ok(line.map(str::to_owned))
    }

    /// The rows before an unreadable record are given before the error.
    pub fn chunks(mut self, mut framing: impl Framing) -> impl Iterator<Item = Result<Chunk>> {
        std::iter::from_fn(move || self.next_chunk(&mut framing, PIECE_ROWS).transpose())
    }

    fn next_chunk(&mut self, framing: &mut impl Framing, most: usize) -> Result<Option<Chunk>> {
        let (mut records, mut end) = (Vec::new(), 0);
        while records.len() < most {
            let start = end + if self.unread[end..].starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
            match framing(&self.unread[start..], self.has_ended) {
                Ok(Some(record)) => {
                    end = start + record.end;
                    records.push(start + record.start..end);
                }
                // Behind `tail -f` the next read may take for ever, and the rows in hand must not wait.
                _ if !records.is_empty() => break,
                Ok(None) if self.has_ended => return Ok(None),
                Ok(None) => self.read_more().map_err(|error| self.at_next_record(error))?,
                Err(error) => return Err(self.at_next_record(error)),
            }
        }
        let (text, first_line) = (self.unread.split_to(end), self.lines_read + 1);
        self.lines_read += memchr_iter(self.line_break, &text).count() as u64;
        Ok(Some(Chunk { text, records, first_line, line_break: self.line_break, unit: "line" }))
    }

    fn at_next_record(&self, error: Error) -> Error {
        let blank = self.unread.iter().take_while(|byte| byte.is_ascii_whitespace() || **byte == b',');
        let lines = blank.filter(|&&byte| byte == self.line_break).count() as u64;
        error.context(format!("line {}", self.lines_read + lines + 1))
    }

    /// Reads at least as much again as is in hand, so that a long record is not searched over and over.
    fn read_more(&mut self) -> Result<()> {
        let mut filled = self.unread.len();
        ensure!(filled < MAX_REQUEST_BYTES, "a row is limited to 256 MiB; is a quote or a bracket left open?");
        self.unread.resize((filled + filled.max(PIECE_BYTES)).min(MAX_REQUEST_BYTES), 0);
        let mut deadline = None;
        let outcome = loop {
            match self.source.read(&mut self.unread[filled..]) {
                Ok(length) => (filled, self.has_ended) = (filled + length, length == 0),
                Err(error) => break Err(error.into()),
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + LINGER);
            if self.has_ended || filled == self.unread.len() || !self.has_more_by(deadline) {
                break Ok(());
            }
        };
        self.unread.truncate(filled);
        outcome
    }

    fn has_more_by(&self, deadline: Instant) -> bool {
        let patience = deadline.saturating_duration_since(Instant::now());
        let mut source = libc::pollfd { fd: self.descriptor, events: libc::POLLIN, revents: 0 };
        // SAFETY: `poll` is given one `pollfd`, which outlives the call.
        unsafe { libc::poll(&mut source, 1, patience.as_millis() as i32) > 0 }
    }
}

/// As `memchr`, for a byte that is most likely so close that a call would cost more than the search.
#[inline(always)]
pub fn find_near(wanted: u8, text: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let mut at = 0;
    for word in text.as_chunks::<8>().0.iter().take(3) {
        // The lowest byte that is zero here is the first to borrow.
        let differences = u64::from_le_bytes(*word) ^ (ONES * u64::from(wanted));
        let found = differences.wrapping_sub(ONES) & !differences & (ONES << 7);
        if found != 0 {
            return Some(at + found.trailing_zeros() as usize / 8);
        }
        at += 8;
    }
    memchr(wanted, &text[at..]).map(|found| at + found)
}

pub struct Chunk {
    text: BytesMut,
    records: Vec<Range<usize>>,
    first_line: u64,
    line_break: u8,
    /// What its lines are to the user.
    unit: &'static str,
}

pub type Records<'a, 'b> = &'a mut dyn ExactSizeIterator<Item = &'b str>;

impl Chunk {
    /// Records that are not lines of the file, and are known by their numbers.
    pub fn of_rows(rows: &[String], rows_before: usize) -> Self {
        let (mut text, mut records) = (BytesMut::new(), Vec::new());
        for row in rows {
            records.push(text.len()..text.len() + row.len());
            text.extend_from_slice(row.as_bytes());
            // No JSON has this byte, so it counts the rows whatever lines they span.
            text.extend_from_slice(&[0]);
        }
        Self { text, records, first_line: rows_before as u64 + 1, line_break: 0, unit: "row" }
    }

    pub fn first(&self) -> Option<&str> {
        self.texts(0..1).ok()?.next()
    }

    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    /// Without their final line breaks.
    fn texts(&self, records: Range<usize>) -> Result<impl ExactSizeIterator<Item = &str>> {
        let records = &self.records[records];
        let span = records.first().zip(records.last()).map_or(0..0, |(first, last)| first.start..last.end);
        let text = str::from_utf8(&self.text[span.clone()]).map_err(|_| {
            anyhow!("it is not UTF-8; save the file as UTF-8, or name its encoding, as in --encoding windows-1252")
        })?;
        let record = move |record: &Range<usize>| &text[record.start - span.start..record.end - span.start];
        Ok(records.iter().map(record).map(|record| {
            &record[..record.bytes().rposition(|byte| !b"\r\n".contains(&byte)).map_or(0, |last| last + 1)]
        }))
    }

    /// Shows `see` each record, and names the line of the first that fails.
    pub fn each<'a>(&'a self, mut see: impl FnMut(&'a str) -> Result<()>) -> Result<()> {
        (0..self.records.len()).try_for_each(|at| {
            self.texts(at..at + 1).and_then(|mut one| one.try_for_each(&mut see)).with_context(|| self.place(at))
        })
    }

    fn place(&self, record: usize) -> String {
        let above = memchr_iter(self.line_break, &self.text[..self.records[record].start]).count();
        format!("{} {}", self.unit, self.first_line + above as u64)
    }

    pub fn into_piece(self, parse: impl Fn(Records) -> Result<Vec<RecordBatch>> + Send + 'static) -> Box<dyn Piece> {
        Box::new((self, parse))
    }
}

impl<F: Fn(Records) -> Result<Vec<RecordBatch>> + Send> Piece for (Chunk, F) {
    fn records(&self) -> usize {
        self.0.records.len()
    }

    fn parse(&self, records: Range<usize>) -> Result<Vec<RecordBatch>> {
        self.1(&mut self.0.texts(records)?)
    }

    fn place(&self, record: usize) -> String {
        self.0.place(record)
    }

    fn file_bytes(&self) -> usize {
        self.0.bytes()
    }
}
