//! Reads an Arrow IPC stream that may be cut off, or lie about its lengths.
//!
//! Arrow's own readers allocate what a length field claims, and panic on some bad offsets.

mod decoder;
mod size;

use std::collections::HashMap;
use std::io::{self, Read};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{self, CompressionType, MessageHeader};
use bytes::Bytes;
use bytesize::ByteSize;

pub use self::decoder::Decoder;
pub use self::size::{Size, size};
use crate::error::{Error, Result};

const CONTINUATION: [u8; 4] = [0xFF; 4];
const FILE_MARK: &[u8] = b"ARROW1";
/// Four bytes can stand for a block of 128 KiB.
const ZSTD_BEST_RATIO: usize = 32 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Of all buffers, decompressed.
    pub bytes: usize,
    pub rows: usize,
}

/// The arrays share the memory that they were read from, where it is aligned and not compressed.
#[derive(Debug)]
pub struct Stream {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    /// What follows the end-of-stream marker.
    pub trailer: Buffer,
}

pub fn read(bytes: Bytes, limits: Limits) -> Result<Stream> {
    let mut reader = Reader::new(bytes, limits)?;
    while reader.message()? {}
    let (schema, batches) = reader.take_batches()?;
    Ok(Stream { schema, batches, trailer: reader.rest })
}

/// Arrow's file format is a stream between a padded mark and a footer, which only repeats where the batches lie.
pub fn read_file(bytes: Bytes, limits: Limits) -> Result<Stream> {
    let inner = bytes.strip_prefix(FILE_MARK).and_then(|rest| rest.strip_suffix(FILE_MARK));
    let inner = inner.ok_or_else(|| malformed("it does not start and end as a file in Arrow's format does"))?;
    let padding = inner.iter().take_while(|&&byte| byte == 0).count();
    read(bytes.slice_ref(&inner[padding..]), limits)
}

/// One batch as a whole stream.
pub fn write(rows: &RecordBatch) -> Result<Bytes> {
    let room = Vec::with_capacity(super::wal::payload_bytes(rows) + 4096);
    let mut writer = ipc::writer::StreamWriter::try_new(room, rows.schema_ref())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?.into())
}

/// The batch that another node has given to `write`.
pub fn read_own(bytes: Bytes) -> Result<RecordBatch> {
    let limits = Limits { bytes: u32::MAX as usize, rows: u32::MAX as usize };
    read(bytes, limits)?.batches.pop().ok_or_else(|| malformed("it has no batch"))
}

fn check_framing(start: &[u8]) -> Result<()> {
    if start.starts_with(FILE_MARK) { Err(malformed("it is in Arrow's file format")) } else { Ok(()) }
}

fn malformed(reason: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("not a valid Arrow IPC stream: {reason}"))
}

/// A buffer's bytes, and the size that it claims if it is compressed.
fn stored_buffer<'a>(
    batch: ipc::RecordBatch<'_>,
    buffer: &ipc::Buffer,
    body: &'a [u8],
) -> Result<(&'a [u8], Option<usize>)> {
    let stored = body.get(buffer.offset() as usize..).and_then(|rest| rest.get(..buffer.length() as usize));
    let stored = stored.ok_or_else(|| malformed("a buffer lies outside its message"))?;
    // A compressed buffer starts with its full size, or with -1 if it was left as it is.
    let claimed = batch.compression().and(stored.first_chunk()).map(|size| i64::from_le_bytes(*size));
    Ok((stored, claimed.and_then(|size| usize::try_from(size).ok())))
}

/// Arrow sets the claimed size aside before it decompresses, and reads LZ4 to its end whatever was claimed.
fn check_claims(batch: ipc::RecordBatch<'_>, body: &[u8]) -> Result<()> {
    let Some(compression) = batch.compression() else { return Ok(()) };
    for buffer in batch.buffers().into_iter().flatten() {
        let (stored, Some(claimed @ 1..)) = stored_buffer(batch, buffer, body)? else { continue };
        let is_credible = if compression.codec() == CompressionType::LZ4_FRAME {
            let mut bytes = lz4_flex::frame::FrameDecoder::new(&stored[8..]).take(claimed as u64 + 1);
            io::copy(&mut bytes, &mut io::sink()).is_ok_and(|size| size == claimed as u64)
        } else {
            claimed / ZSTD_BEST_RATIO <= stored.len()
        };
        if !is_credible {
            return Err(malformed("a compressed buffer is not of the size that it claims"));
        }
    }
    Ok(())
}

struct Reader {
    rest: Buffer,
    limits: Limits,
    bytes: usize,
    rows: usize,
    schema: Option<SchemaRef>,
    dictionaries: HashMap<i64, ArrayRef>,
    batches: Vec<RecordBatch>,
}

impl Reader {
    fn new(bytes: Bytes, limits: Limits) -> Result<Self> {
        check_framing(&bytes).map(|()| Self { rest: Buffer::from(bytes), ..Self::empty(limits) })
    }

    fn empty(limits: Limits) -> Self {
        let (schema, dictionaries, batches) = Default::default();
        Self { rest: Buffer::from(Bytes::new()), limits, bytes: 0, rows: 0, schema, dictionaries, batches }
    }

    /// Reads the next message, and says whether there was one before the end-of-stream marker.
    fn message(&mut self) -> Result<bool> {
        let Some(header) = self.header()? else { return Ok(false) };
        let decoded = catch_unwind(AssertUnwindSafe(|| self.decode(header)));
        decoded.unwrap_or_else(|_| Err(malformed("its parts do not agree"))).map(|()| true)
    }

    fn decode(&mut self, header: Buffer) -> Result<()> {
        let message = ipc::root_as_message(&header).map_err(malformed)?;
        let body = self.take(message.bodyLength())?;
        let version = message.version();
        let empty = || malformed("a message has no header");
        match (message.header_type(), self.schema.clone()) {
            (MessageHeader::Schema, None) => {
                self.schema = Some(Arc::new(ipc::convert::fb_to_schema(message.header_as_schema().ok_or_else(empty)?)));
            }
            (MessageHeader::DictionaryBatch, Some(schema)) => {
                let dictionary = message.header_as_dictionary_batch().ok_or_else(empty)?;
                let values = dictionary.data().ok_or_else(empty)?;
                self.check(values, &body)?;
                check_claims(values, &body)?;
                read_dictionary(&body, dictionary, &schema, &mut self.dictionaries, &version).map_err(malformed)?;
            }
            (MessageHeader::RecordBatch, Some(schema)) => {
                let batch = message.header_as_record_batch().ok_or_else(empty)?;
                self.rows = self.rows.saturating_add(batch.length() as usize);
                self.check(batch, &body)?;
                check_claims(batch, &body)?;
                let batch = read_record_batch(&body, batch, schema, &self.dictionaries, None, &version);
                self.batches.push(batch.map_err(malformed)?);
            }
            (kind, _) => return Err(malformed(format!("a {kind:?} message is out of place"))),
        }
        Ok(())
    }

    fn take_batches(&mut self) -> Result<(SchemaRef, Vec<RecordBatch>)> {
        Ok((self.schema.clone().ok_or_else(|| malformed("it has no schema"))?, std::mem::take(&mut self.batches)))
    }

    /// The next message's flatbuffer, or nothing at the end-of-stream marker.
    fn header(&mut self) -> Result<Option<Buffer>> {
        let mut word = self.take(4)?;
        if *word == CONTINUATION {
            word = self.take(4)?;
        }
        match i32::from_le_bytes([word[0], word[1], word[2], word[3]]) {
            0 => Ok(None),
            length => self.take(length.into()).map(Some),
        }
    }

    fn take(&mut self, length: i64) -> Result<Buffer> {
        let left = self.rest.len();
        let Some(length) = usize::try_from(length).ok().filter(|&length| length <= left) else {
            return Err(malformed(format!("it is cut off: {length} more bytes are called for, and {left} are left")));
        };
        let taken = self.rest.slice_with_length(0, length);
        self.rest.advance(length);
        Ok(taken)
    }

    /// Counts a batch against the limits before anything is allocated for it.
    fn check(&mut self, batch: ipc::RecordBatch<'_>, body: &[u8]) -> Result<()> {
        for buffer in batch.buffers().into_iter().flatten() {
            let (stored, claimed) = stored_buffer(batch, buffer, body)?;
            self.bytes = self.bytes.saturating_add(claimed.unwrap_or(stored.len()));
        }
        // Null and run-end arrays can claim any length without a buffer to match.
        let longest = batch.nodes().into_iter().flatten().map(|node| node.length() as usize).max().unwrap_or(0);
        let Limits { bytes, rows } = self.limits;
        if self.rows > rows {
            return Err(Error::TooLarge(format!("the batch has more than the limit of {rows} rows")));
        }
        if self.bytes > bytes || longest > bytes {
            return Err(Error::TooLarge(format!("the batch is over the limit of {}", ByteSize(bytes as u64))));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, StringArray};
    use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};

    use super::*;

    const LIMITS: Limits = Limits { bytes: 1 << 20, rows: 1 << 20 };

    fn written(column: ArrayRef, compression: Option<CompressionType>) -> (RecordBatch, Vec<u8>) {
        let batch = RecordBatch::try_from_iter([("a", column)]).unwrap();
        let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
        let mut writer = StreamWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
        writer.write(&batch).unwrap();
        (batch, writer.into_inner().unwrap())
    }

    #[test]
    fn every_cut_is_refused() {
        let (batch, bytes) = written(Arc::new(StringArray::from(vec!["one", "two"])), None);
        assert_eq!(read(bytes.clone().into(), LIMITS).unwrap().batches, [batch]);
        for length in 0..bytes.len() {
            let error = read(Bytes::copy_from_slice(&bytes[..length]), LIMITS).unwrap_err();
            assert!(matches!(error, Error::Invalid(_)), "{length}: {error}");
        }
    }

    #[test]
    fn the_limit_is_on_the_decompressed_size() {
        for compression in [CompressionType::ZSTD, CompressionType::LZ4_FRAME] {
            let (batch, small) = written(Arc::new(Int64Array::from(vec![7; 1000])), Some(compression));
            assert_eq!(read(small.into(), LIMITS).unwrap().batches, [batch]);
            let (_, large) = written(Arc::new(Int64Array::from(vec![7; 200_000])), Some(compression));
            assert!(large.len() < LIMITS.bytes);
            assert_eq!(read(large.into(), LIMITS).unwrap_err().to_string(), "the batch is over the limit of 1.0 MiB");
        }
    }

    #[test]
    fn a_compressed_buffer_that_lies_about_its_size_is_refused_before_it_is_unpacked() {
        for (compression, lie) in [(CompressionType::LZ4_FRAME, 8_i64), (CompressionType::ZSTD, 1 << 30)] {
            let (_, mut bytes) = written(Arc::new(Int64Array::from(vec![7; 1000])), Some(compression));
            let claim = bytes.windows(8).rposition(|word| word == 8000_i64.to_le_bytes()).unwrap();
            bytes[claim..][..8].copy_from_slice(&lie.to_le_bytes());
            let error = read(bytes.into(), Limits { bytes: usize::MAX, ..LIMITS }).unwrap_err();
            assert!(error.to_string().ends_with("is not of the size that it claims"), "{error}");
        }
    }
}
