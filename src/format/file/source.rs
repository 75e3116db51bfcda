//! Ranges of one stored file, by the shortest way that the store allows, and checked if it has checksums.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::future::{try_join, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use smallvec::SmallVec;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::checksum::{BLOCK_BYTES, Extent, FOOTER_BYTES, SUM_BYTES};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::store::Store;

/// Files that may stay open: a quarter of the usual limit of a process. Others are opened for each read.
static DESCRIPTORS: Semaphore = Semaphore::const_new(256);

/// A local read of more than this is worth a hop to another thread.
const INLINE_BYTES: u64 = 1 << 20;
/// Ranges nearer than this are read as one, from a folder and from a bucket.
const LOCAL_GAP_BYTES: u64 = 4 << 10;
const REMOTE_GAP_BYTES: u64 = 128 << 10;
/// Gaps stop being bridged at this size, so that the bytes between scattered ranges are not all held at once.
const JOINED_BYTES: u64 = 2 << 20;
const PARALLEL_READS: usize = 16;
/// What is read to open a file, in the hope that it holds the metadata.
const LOCAL_END_BYTES: u64 = 64 << 10;
const REMOTE_END_BYTES: u64 = 256 << 10;
/// Checksums are read and cached in pages of this many.
const LOCAL_PAGE_BLOCKS: u64 = 1 << 10;
const REMOTE_PAGE_BLOCKS: u64 = 1 << 16;
/// Small enough to stay in the processor's cache from the read to the check to the copy.
const SCRATCH_BYTES: usize = 64 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_BYTES]);
}

/// One page of a file's checksums.
struct Sums(Vec<u8>);

impl Cached for Sums {
    fn bytes(&self) -> usize {
        self.0.len()
    }
}

#[derive(Debug)]
pub(super) struct Source {
    pub store: Store,
    pub path: Path,
    local: Option<PathBuf>,
    open: OnceLock<(File, SemaphorePermit<'static>)>,
    extent: OnceLock<Extent>,
}

impl Source {
    pub fn new(store: &Store, path: &Path) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            path: path.clone(),
            local: store.local_path(path),
            open: OnceLock::new(),
            extent: OnceLock::new(),
        })
    }

    pub fn is_local(&self) -> bool {
        self.local.is_some()
    }

    /// Learns whether the file has checksums. This or `read_end` comes before any other read.
    pub fn set_extent(&self, extent: Extent) {
        self.extent.get_or_init(|| extent);
    }

    /// The extent of the stock file, and its last bytes.
    pub async fn read_end(&self) -> Result<(Extent, Bytes)> {
        let wanted = if self.is_local() { LOCAL_END_BYTES } else { REMOTE_END_BYTES };
        let (end, file_bytes) = self.store.get_end(&self.path, wanted).await?;
        let extent = Extent::of(&self.path, &end, file_bytes)?;
        self.set_extent(extent);
        if !extent.has_checksums {
            return Ok((extent, end));
        }
        match self.checked_end(extent, end, file_bytes).await {
            // The damage may lie in rows, and then the file's other rows can still be read.
            Err(Error::Damaged { .. }) => {
                Ok((extent, self.read(extent.bytes - FOOTER_BYTES as u64..extent.bytes).await?))
            }
            end => Ok((extent, end?)),
        }
    }

    /// The last bytes of the stock file, from the last bytes of the stored one.
    async fn checked_end(&self, extent: Extent, end: Bytes, file_bytes: u64) -> Result<Bytes> {
        let end_start = file_bytes - end.len() as u64;
        let start = end_start.next_multiple_of(BLOCK_BYTES);
        // A large file's checksums leave no room for its metadata.
        if start > extent.bytes.saturating_sub(BLOCK_BYTES) {
            return self.read(extent.bytes.saturating_sub(LOCAL_END_BYTES)..extent.bytes).await;
        }
        let part = |range: Range<u64>| end.slice((range.start - end_start) as usize..(range.end - end_start) as usize);
        let keep = |page| {
            let sums = Arc::new(Sums(part(self.sums_range(page, extent.bytes)).to_vec()));
            self.store.cache().insert(&self.path, page, sums.clone());
            sums
        };
        let sums: Vec<_> = self.pages(&(start..extent.bytes)).map(keep).collect();
        let bytes = part(start..extent.bytes);
        self.check(start, &bytes, &sums)?;
        Ok(bytes)
    }

    /// Fills `bytes` from a local file, on this thread.
    pub fn read_at(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        let Some((blocks, size)) = self.blocks(position..position.saturating_add(bytes.len() as u64))? else {
            return self.read_unchecked_at(position, bytes);
        };
        SCRATCH.with_borrow_mut(|scratch| {
            let mut filled = 0;
            for start in blocks.clone().step_by(SCRATCH_BYTES) {
                let step = start..blocks.end.min(start + SCRATCH_BYTES as u64);
                let stored = &mut scratch[..(step.end - start) as usize];
                self.read_unchecked_at(start, stored)?;
                let sums = self.pages(&step).map(|page| self.local_sums(page, size));
                self.check(start, stored, &sums.collect::<Result<SmallVec<[_; 2]>>>()?)?;
                let wanted = &stored[position.saturating_sub(start) as usize..];
                let len = wanted.len().min(bytes.len() - filled);
                bytes[filled..][..len].copy_from_slice(&wanted[..len]);
                filled += len;
            }
            Ok(())
        })
    }

    /// Has the system fetch ranges of a local file from the disk side by side, ahead of their reads.
    pub fn expect(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let Some((file, _)) = self.open.get() else { return };
        for (blocks, size) in
            ranges.filter_map(|range| self.blocks(range.clone()).ok().map(|found| found.unwrap_or((range, 0))))
        {
            let is_missing = |&page: &u64| size > 0 && self.store.cache().get::<Sums>(&self.path, page).is_none();
            self.pages(&blocks).filter(is_missing).for_each(|page| will_need(file, self.sums_range(page, size)));
            will_need(file, blocks);
        }
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        if len == 0 {
            return Ok(Bytes::new());
        } else if self.is_local() && len <= INLINE_BYTES {
            let mut bytes = vec![0; len as usize];
            self.read_at(range.start, &mut bytes)?;
            return Ok(bytes.into());
        }
        let Some((blocks, size)) = self.blocks(range.clone())? else { return self.read_unchecked(range).await };
        let sums = try_join_all(self.pages(&blocks).map(|page| self.sums(page, size)));
        let (bytes, sums) = try_join(self.read_unchecked(blocks.clone()), sums).await?;
        self.check(blocks.start, &bytes, &sums)?;
        Ok(bytes.slice((range.start - blocks.start) as usize..(range.end - blocks.start) as usize))
    }

    /// One buffer for each range. Neighbours share a request.
    pub async fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let gap = if self.is_local() { LOCAL_GAP_BYTES } else { REMOTE_GAP_BYTES };
        let mut requests: Vec<(Range<u64>, Vec<Range<u64>>)> = Vec::new();
        for range in ranges {
            match requests.last_mut() {
                Some((joined, parts))
                    if (joined.start..=joined.end + gap).contains(&range.start)
                        && joined.end - joined.start < JOINED_BYTES =>
                {
                    joined.end = joined.end.max(range.end);
                    parts.push(range.clone());
                }
                _ => requests.push((range.clone(), vec![range.clone()])),
            }
        }
        let replies = stream::iter(requests).map(|(joined, parts)| self.read_joined(joined, parts));
        replies.buffered(PARALLEL_READS).try_concat().await
    }

    async fn read_joined(&self, joined: Range<u64>, parts: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let bytes = self.read(joined.clone()).await?;
        let mostly_gaps = parts.iter().map(|part| part.end - part.start).sum::<u64>() < bytes.len() as u64 / 2;
        let cut = |part: Range<u64>| {
            let part = bytes.slice((part.start - joined.start) as usize..(part.end - joined.start) as usize);
            if mostly_gaps { Bytes::copy_from_slice(&part) } else { part }
        };
        Ok(parts.into_iter().map(cut).collect())
    }

    /// The whole blocks around a range, and the size of the stock file, if it has checksums.
    fn blocks(&self, range: Range<u64>) -> Result<Option<(Range<u64>, u64)>> {
        let extent = self.extent.get().expect("the file's end was read first");
        if range.end > extent.bytes {
            return Err(Error::damaged(&self.path, "it refers to bytes past its end"));
        }
        let blocks = range.start - range.start % BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES).min(extent.bytes);
        Ok(extent.has_checksums.then_some((blocks, extent.bytes)))
    }

    fn page_blocks(&self) -> u64 {
        if self.is_local() { LOCAL_PAGE_BLOCKS } else { REMOTE_PAGE_BLOCKS }
    }

    /// The pages that hold the checksums of these bytes.
    fn pages(&self, range: &Range<u64>) -> Range<u64> {
        let covered = self.page_blocks() * BLOCK_BYTES;
        range.start / covered..range.end.div_ceil(covered)
    }

    /// Where a page lies after a stock file of `size` bytes.
    fn sums_range(&self, page: u64, size: u64) -> Range<u64> {
        let position = |page: u64| size + (page * self.page_blocks()).min(size.div_ceil(BLOCK_BYTES)) * SUM_BYTES;
        position(page)..position(page + 1)
    }

    async fn sums(&self, page: u64, size: u64) -> Result<Arc<Sums>> {
        if self.is_local() {
            return self.local_sums(page, size);
        }
        let load = || async move { Ok(Sums(self.read_unchecked(self.sums_range(page, size)).await?.to_vec())) };
        self.store.cache().get_or_load(&self.path, page, load).await
    }

    fn local_sums(&self, page: u64, size: u64) -> Result<Arc<Sums>> {
        if let Some(sums) = self.store.cache().get(&self.path, page) {
            return Ok(sums);
        }
        let range = self.sums_range(page, size);
        let mut sums = vec![0; (range.end - range.start) as usize];
        self.read_unchecked_at(range.start, &mut sums)?;
        let sums = Arc::new(Sums(sums));
        self.store.cache().insert(&self.path, page, sums.clone());
        Ok(sums)
    }

    /// `bytes` are whole blocks from `start` on, and `pages` hold their checksums.
    fn check(&self, start: u64, bytes: &[u8], pages: &[Arc<Sums>]) -> Result<()> {
        let skipped = (start / BLOCK_BYTES % self.page_blocks()) as usize;
        let mut sums = pages.iter().flat_map(|page| page.0.as_chunks::<4>().0).skip(skipped);
        let is_wrong = |block: &[u8]| sums.next() != Some(&crc32fast::hash(block).to_le_bytes());
        match bytes.chunks(BLOCK_BYTES as usize).position(is_wrong) {
            Some(block) => {
                let at = start + block as u64 * BLOCK_BYTES;
                Err(Error::damaged(&self.path, format!("the KiB from byte {at} does not match its checksum")))
            }
            None => Ok(()),
        }
    }

    fn read_unchecked_at(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        let mut read = || {
            if let Some((file, _)) = self.open.get() {
                return file.read_exact_at(bytes, position);
            }
            let file = File::open(self.local.as_ref().expect("the caller checked that the file is local"))?;
            file.read_exact_at(bytes, position)?;
            if let Ok(permit) = DESCRIPTORS.try_acquire() {
                self.open.get_or_init(|| (file, permit));
            }
            Ok(())
        };
        read().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::damaged(&self.path, "it is cut short"),
            _ => Error::Unavailable(format!("the store failed to read {}: {error}", self.path)),
        })
    }

    async fn read_unchecked(&self, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        let bytes = self.store.objects().get_range(&self.path, range).await?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(Error::damaged(&self.path, "it is cut short")) }
    }
}

#[cfg(target_os = "linux")]
fn will_need(file: &File, range: Range<u64>) {
    let (descriptor, len) = (std::os::fd::AsRawFd::as_raw_fd(file), range.end - range.start);
    // SAFETY: the call takes no pointer, and is only a hint.
    unsafe { libc::posix_fadvise(descriptor, range.start as i64, len as i64, libc::POSIX_FADV_WILLNEED) };
}

#[cfg(not(target_os = "linux"))]
fn will_need(_: &File, _: Range<u64>) {}
