//! Reads a stream as it arrives, so that it may be of any length. The limits are on each message.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use bytes::{Bytes, BytesMut};

use super::{CONTINUATION, Limits, Reader, check_framing, malformed};
use crate::error::Result;

pub struct Decoder {
    reader: Reader,
    pending: BytesMut,
    /// No message is complete before `pending` is this long.
    wanted: usize,
    /// Complete messages that wait for `take`.
    gathered: Vec<Bytes>,
    decoded_bytes: usize,
    has_ended: bool,
}

impl Decoder {
    pub fn new(limits: Limits) -> Self {
        let reader = Reader::empty(limits);
        Self { reader, pending: BytesMut::new(), wanted: 0, gathered: Vec::new(), decoded_bytes: 0, has_ended: false }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
    }

    /// The size of the messages that `take` would decode.
    pub fn gathered_bytes(&self) -> usize {
        self.gathered.iter().map(Bytes::len).sum()
    }

    /// The size of the batches that `take` would give.
    pub fn decoded_bytes(&self) -> usize {
        self.decoded_bytes
    }

    /// Sets complete messages aside, until their batches come to `enough` bytes. Says whether it stopped for that.
    pub fn gather(&mut self, enough: usize) -> Result<bool> {
        while self.decoded_bytes < enough && !self.has_ended && self.pending.len() >= self.wanted {
            self.wanted = message_bytes(&self.pending)?;
            if self.pending.len() >= self.wanted {
                let message = self.pending.split_to(std::mem::take(&mut self.wanted)).freeze();
                self.has_ended = !self.reading(message.clone()).skip()?;
                // A column of nulls has no bytes.
                self.decoded_bytes += self.reader.bytes.max(self.reader.rows);
                self.gathered.push(message);
            }
        }
        if self.has_ended && !self.pending.is_empty() {
            return Err(malformed("more bytes follow its end"));
        }
        Ok(self.decoded_bytes >= enough)
    }

    /// For when no more bytes will come, and all have been gathered.
    pub fn finish(&self) -> Result<()> {
        if self.has_ended { Ok(()) } else { Err(malformed("it is cut off")) }
    }

    pub fn take(&mut self) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        for message in std::mem::take(&mut self.gathered) {
            self.reading(message).message()?;
        }
        self.decoded_bytes = 0;
        self.reader.take_batches()
    }

    fn reading(&mut self, message: Bytes) -> &mut Reader {
        (self.reader.rest, self.reader.bytes, self.reader.rows) = (Buffer::from(message), 0, 0);
        &mut self.reader
    }
}

/// The length of the first message, or as much of it as `bytes` tell.
fn message_bytes(bytes: &[u8]) -> Result<usize> {
    check_framing(bytes)?;
    let start = if bytes.starts_with(&CONTINUATION) { 8 } else { 4 };
    let Some(&[a, b, c, d]) = bytes.get(start - 4..start) else { return Ok(start) };
    let length = |claimed: i64| usize::try_from(claimed).map_err(|_| malformed("a length is negative"));
    let end = start + length(i32::from_le_bytes([a, b, c, d]).into())?;
    let Some(header) = bytes.get(start..end).filter(|header| !header.is_empty()) else { return Ok(end) };
    Ok(end.saturating_add(length(arrow::ipc::root_as_message(header).map_err(malformed)?.bodyLength())?))
}
