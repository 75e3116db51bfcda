//! The checksums that end every Lance file of ours.
//!
//! A whole stock file is followed by a trailer: a magic, the CRC32 of that file, the CRC32 of its
//! last 64 KiB, and its footer once more. A reader starts from the last footer and finds all else
//! by position, so it never sees the rest. Opening a file checks the end, which holds the metadata,
//! and `verify` checks every byte.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use lance_io::object_writer::{ObjectWriter, WriteResult};
use lance_io::traits::Writer;
use object_store::path::Path;
use object_store::{GetOptions, GetRange};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::source::Source;
use crate::error::{Error, Result};
use crate::store::Store;

const MAGIC: &[u8; 8] = b"PENNCRC1";
const FOOTER_BYTES: usize = 40;
const TRAILER_BYTES: usize = MAGIC.len() + 8 + FOOTER_BYTES;
const END_BYTES: usize = 64 << 10;
const VERIFY_STEP_BYTES: usize = 4 << 20;
const PARALLEL_STEPS: usize = 3;

/// `end` is the last `END_BYTES` of the stock file.
fn trailer(file_crc: u32, end: &[u8]) -> Vec<u8> {
    let footer = &end[end.len().saturating_sub(FOOTER_BYTES)..];
    // Starting from the first checksum makes the second cover it.
    let mut end_crc = crc32fast::Hasher::new_with_initial(file_crc);
    end_crc.update(end);
    [MAGIC, &file_crc.to_le_bytes()[..], &end_crc.finalize().to_le_bytes(), footer].concat()
}

/// Passes a file on to the store, and adds the trailer.
pub(super) struct Checksummed {
    upload: ObjectWriter,
    crc: crc32fast::Hasher,
    end: VecDeque<u8>,
}

impl Checksummed {
    pub fn new(upload: ObjectWriter) -> Self {
        Self { upload, crc: crc32fast::Hasher::new(), end: VecDeque::new() }
    }
}

impl AsyncWrite for Checksummed {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = &bytes[..ready!(Pin::new(&mut self.upload).poll_write(context, bytes))?];
        self.crc.update(written);
        self.end.extend(&written[written.len().saturating_sub(END_BYTES)..]);
        let excess = self.end.len().saturating_sub(END_BYTES);
        self.end.drain(..excess);
        Poll::Ready(Ok(written.len()))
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
        let trailer = trailer(self.crc.clone().finalize(), self.end.make_contiguous());
        self.upload.write_all(&trailer).await?;
        Writer::shutdown(&mut self.upload).await
    }
}

/// The last bytes of a file, checked if it is one of ours.
pub(super) struct Tail {
    pub bytes: Bytes,
    pub file_bytes: u64,
    file_crc: Option<u32>,
}

impl Tail {
    pub async fn read(store: &Store, path: &Path) -> Result<Self> {
        let range = Some(GetRange::Suffix((END_BYTES + TRAILER_BYTES) as u64));
        let found = store.objects().get_opts(path, GetOptions { range, ..GetOptions::default() }).await?;
        let file_bytes = found.meta.size;
        let bytes = found.bytes().await?;
        if bytes.len() < TRAILER_BYTES || !bytes.ends_with(lance_file::format::MAGIC) {
            return Err(Error::damaged(path, "it does not end as a Lance file does"));
        }
        let (end, stored) = bytes.split_at(bytes.len() - TRAILER_BYTES);
        let (major, minor) = (&stored[TRAILER_BYTES - 8..][..2], stored[TRAILER_BYTES - 6]);
        if major == [0, 0] && minor < 3 && !stored.starts_with(MAGIC) {
            return Err(Error::Invalid(format!("cannot read {path}: it is in Lance's legacy file format")));
        }
        // In a stock file the table of global buffers ends where the footer starts. So the footer
        // tells of a trailer too, and damage to the magic cannot make our file pass for a stock one.
        let mut footer = &stored[TRAILER_BYTES - FOOTER_BYTES + 16..];
        let table_end = footer.get_u64_le().saturating_add(16 * u64::from(footer.get_u32_le()));
        let room = (file_bytes - FOOTER_BYTES as u64).checked_sub(table_end);
        let is_ours = stored.starts_with(MAGIC) || room == Some(TRAILER_BYTES as u64);
        let file_crc = is_ours.then(|| (&stored[MAGIC.len()..]).get_u32_le());
        if room.is_none() || file_crc.is_some_and(|crc| trailer(crc, end) != stored) {
            return Err(Error::damaged(path, "its footer or the checksum of its metadata does not match"));
        }
        Ok(Self { bytes, file_bytes, file_crc })
    }
}

/// Reads a whole file and checks it. Returns false if it has no checksum, as another program's has not.
pub async fn verify(store: &Store, path: &Path) -> Result<bool> {
    let tail = Tail::read(store, path).await?;
    let Some(stored) = tail.file_crc else { return Ok(false) };
    let (source, end) = (Source::new(store, path), tail.file_bytes - TRAILER_BYTES as u64);
    let mut crc = crc32fast::Hasher::new();
    let read = |start: u64| source.read(start..end.min(start + VERIFY_STEP_BYTES as u64));
    let mut steps = stream::iter((0..end).step_by(VERIFY_STEP_BYTES)).map(read).buffered(PARALLEL_STEPS);
    while let Some(bytes) = steps.try_next().await? {
        crc.update(&bytes);
    }
    if crc.finalize() != stored {
        return Err(Error::damaged(path, "its checksum does not match"));
    }
    Ok(true)
}
