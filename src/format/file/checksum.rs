//! The checksums that end every Lance file of ours.
//!
//! ```text
//! a whole stock file | a CRC32 for each KiB of it | magic | CRC32 of magic and footer | its footer again
//! ```
//!
//! A stock reader starts from the last footer and finds all else by position, so it never uses the
//! rest. Ours reads whole blocks, and checks each. Blocks are small so that one row costs little more.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::Buf;
use futures::{StreamExt, TryStreamExt, stream};
use lance_io::object_writer::{ObjectWriter, WriteResult};
use lance_io::traits::Writer;
use object_store::path::Path;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::source::Source;
use crate::error::{Error, Result};
use crate::store::{SUMMED_BYTES, Store};

pub(super) const BLOCK_BYTES: u64 = SUMMED_BYTES;
pub(super) const SUM_BYTES: u64 = 4;
/// Its last byte is the format's number. Later formats end in the same way, so that this one can tell them from damage.
const MAGIC: &[u8; 8] = b"PENNCRC2";
pub(super) const FOOTER_BYTES: usize = 40;
const ENDING_BYTES: usize = MAGIC.len() + 4 + FOOTER_BYTES;
const VERIFY_STEP_BYTES: u64 = 4 << 20;
const PARALLEL_STEPS: usize = 3;

fn ending(magic: &[u8], footer: &[u8]) -> Vec<u8> {
    [magic, &crc32fast::hash(&[magic, footer].concat()).to_le_bytes(), footer].concat()
}

/// Makes what follows a stock file from its bytes.
#[derive(Default)]
struct Trailer {
    sums: Vec<u8>,
    block: crc32fast::Hasher,
    filled: usize,
    footer: Vec<u8>,
}

impl Trailer {
    pub fn update(&mut self, mut bytes: &[u8]) {
        self.footer.extend(&bytes[bytes.len().saturating_sub(FOOTER_BYTES)..]);
        self.footer.drain(..self.footer.len().saturating_sub(FOOTER_BYTES));
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(BLOCK_BYTES as usize - self.filled));
            self.block.update(part);
            self.filled += part.len();
            if self.filled == BLOCK_BYTES as usize {
                self.end_block();
            }
        }
    }

    fn end_block(&mut self) {
        self.sums.extend(std::mem::take(&mut self.block).finalize().to_le_bytes());
        self.filled = 0;
    }

    pub fn finish(mut self) -> Vec<u8> {
        if self.filled > 0 {
            self.end_block();
        }
        self.sums.extend(ending(MAGIC, &self.footer));
        self.sums
    }
}

/// Passes a file on to the store, and adds the trailer.
pub(super) struct Checksummed {
    upload: ObjectWriter,
    trailer: Trailer,
}

impl Checksummed {
    pub fn new(upload: ObjectWriter) -> Self {
        Self { upload, trailer: Trailer::default() }
    }
}

impl AsyncWrite for Checksummed {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.upload).poll_write(context, bytes))?;
        self.trailer.update(&bytes[..written]);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.upload).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.upload).poll_shutdown(context)
    }
}

#[async_trait]
impl Writer for Checksummed {
    async fn tell(&mut self) -> lance_core::Result<usize> {
        self.upload.tell().await
    }

    async fn shutdown(&mut self) -> lance_core::Result<WriteResult> {
        let trailer = std::mem::take(&mut self.trailer).finish();
        self.upload.write_all(&trailer).await?;
        Writer::shutdown(&mut self.upload).await
    }
}

/// How much of a stored file is the stock one.
#[derive(Debug, Clone, Copy)]
pub(super) struct Extent {
    pub bytes: u64,
    /// Another program's file has none.
    pub has_checksums: bool,
}

impl Extent {
    /// From the last bytes of a file of `file_bytes`.
    pub fn of(path: &Path, end: &[u8], file_bytes: u64) -> Result<Self> {
        let Some(stored) = end.last_chunk::<ENDING_BYTES>().filter(|end| end.ends_with(lance_file::format::MAGIC))
        else {
            return Err(Error::damaged(path, "it does not end as a Lance file does"));
        };
        let (magic, footer) = (&stored[..MAGIC.len()], &stored[ENDING_BYTES - FOOTER_BYTES..]);
        let (has_magic, is_sound) = (magic[..7] == MAGIC[..7], ending(magic, footer) == stored);
        if has_magic && is_sound && magic != MAGIC {
            return Err(Error::newer_format(path, String::from_utf8_lossy(magic)));
        }
        if !has_magic && footer[32..34] == [0, 0] && footer[34] < 3 {
            return Err(Error::Invalid(format!("cannot read {path}: it is in Lance's legacy file format")));
        }
        // In a stock file the table of global buffers ends where the footer starts. So the footer
        // tells of a trailer too, and damage to the magic cannot make our file pass for a stock one.
        let mut table = &footer[16..];
        let bytes = table.get_u64_le().saturating_add(16 * u64::from(table.get_u32_le()) + FOOTER_BYTES as u64);
        let room = file_bytes.checked_sub(bytes);
        let fits = room == Some(bytes.div_ceil(BLOCK_BYTES) * SUM_BYTES + ENDING_BYTES as u64);
        match (has_magic, fits) {
            (true, true) if is_sound => Ok(Self { bytes, has_checksums: true }),
            (false, false) if room.is_some() => Ok(Self { bytes: file_bytes, has_checksums: false }),
            _ => Err(Error::damaged(path, "its footer does not match its size or its checksum")),
        }
    }
}

/// Reads a whole file and checks it. Returns false if it has no checksums, as another program's has not.
pub async fn verify(store: &Store, path: &Path) -> Result<bool> {
    let source = Source::new(store, path);
    let extent = source.read_end().await?.0.extent;
    if extent.has_checksums {
        let read = |start: u64| source.read(start..extent.bytes.min(start + VERIFY_STEP_BYTES));
        let starts = stream::iter((0..extent.bytes).step_by(VERIFY_STEP_BYTES as usize));
        let mut steps = starts.map(read).buffered(PARALLEL_STEPS);
        while steps.try_next().await?.is_some() {}
    }
    Ok(extent.has_checksums)
}
