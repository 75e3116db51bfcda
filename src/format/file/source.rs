//! Ranges of one stored file, by the shortest way that the store allows, and checked if it has checksums.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::future::{try_join, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::checksum::{BLOCK_BYTES, Extent, FOOTER_BYTES};
use super::local::{self, Local};
use super::sums::{SumTable, Sums};
use crate::error::{Error, Result};
use crate::store::{Copies, LocalFile, Object, Store};

/// Ranges nearer than this are read as one, from a disk and from a bucket.
const LOCAL_GAP_BYTES: u64 = 4 << 10;
const REMOTE_GAP_BYTES: u64 = 128 << 10;
/// Gaps stop being bridged at this size, so that the bytes between scattered ranges are not all held at once.
const JOINED_BYTES: u64 = 2 << 20;
const PARALLEL_READS: usize = 16;
/// What is read to open a file, in the hope that it holds the metadata.
const LOCAL_END_BYTES: u64 = 64 << 10;
const REMOTE_END_BYTES: u64 = 256 << 10;

/// What the store said of a file when it was opened.
#[derive(Debug, Clone)]
pub(super) struct Opened {
    pub extent: Extent,
    /// What the disk cache knows it by.
    object: Option<Arc<Object>>,
}

#[derive(Debug)]
pub(super) struct Source {
    pub store: Store,
    pub path: Path,
    /// If the store is a folder.
    file: Option<LocalFile>,
    opened: OnceLock<Opened>,
}

impl Source {
    pub fn new(store: &Store, path: &Path) -> Arc<Self> {
        let file = store.local_path(path).map(LocalFile::new);
        Arc::new(Self { store: store.clone(), path: path.clone(), file, opened: OnceLock::new() })
    }

    /// Whether the file is on this machine at the moment.
    pub fn is_local(&self) -> bool {
        self.file.is_some() || self.in_cache().is_some_and(|(copies, object)| copies.find(object).is_some())
    }

    pub fn may_be_local(&self) -> bool {
        self.file.is_some() || self.in_cache().is_some()
    }

    /// This or `read_end` comes before any other read.
    pub fn set_opened(&self, opened: &Opened) {
        self.opened.get_or_init(|| opened.clone());
    }

    pub fn extent(&self) -> Extent {
        self.opened.get().expect("the file's end was read first").extent
    }

    /// Asks the store itself about the file, and gives the last bytes of the stock file too.
    pub async fn read_end(&self) -> Result<(Opened, Bytes)> {
        let wanted = if self.file.is_some() { LOCAL_END_BYTES } else { REMOTE_END_BYTES };
        let (end, stored) = self.store.get_end(&self.path, wanted).await?;
        let extent = Extent::of(&self.path, &end, stored.size)?;
        let object = self.store.copies().and_then(|all| all.object(&self.path, &stored, &end, extent.has_checksums));
        let opened = Opened { extent, object };
        self.set_opened(&opened);
        if !extent.has_checksums {
            return Ok((opened, end));
        }
        match self.checked_end(extent.bytes, end, stored.size).await {
            // The damage may lie in rows, and then the file's other rows can still be read.
            Err(Error::Damaged { .. }) => {
                Ok((opened, self.read(extent.bytes - FOOTER_BYTES as u64..extent.bytes).await?))
            }
            end => Ok((opened, end?)),
        }
    }

    /// The last bytes of a stock file of `size`, from the last bytes of the stored one.
    async fn checked_end(&self, size: u64, end: Bytes, file_bytes: u64) -> Result<Bytes> {
        let end_start = file_bytes - end.len() as u64;
        let start = end_start.next_multiple_of(BLOCK_BYTES);
        // A large file's checksums leave no room for its metadata.
        if start > size.saturating_sub(BLOCK_BYTES) {
            return self.read(size.saturating_sub(LOCAL_END_BYTES)..size).await;
        }
        let sums = if self.file.is_some() { SumTable::local(size, 0) } else { SumTable::remote(size) };
        let part = |range: Range<u64>| end.slice((range.start - end_start) as usize..(range.end - end_start) as usize);
        let keep = |page| {
            let read = Arc::new(Sums(part(sums.place(page)).to_vec()));
            self.store.cache().insert(&self.path, sums.part(page), read.clone());
            read
        };
        let pages: Vec<_> = sums.pages(&(start..size)).map(keep).collect();
        let bytes = part(start..size);
        sums.check(&self.path, start, &bytes, &pages)?;
        Ok(bytes)
    }

    /// Does some reads on this thread, if the file is on this machine. If not, the caller takes the long way.
    pub fn read_now<T>(&self, reads: impl FnOnce(&Local<'_>) -> Result<T>) -> Result<Option<T>> {
        self.local()?.map_or(Ok(None), |local| local.settle(reads(&local)))
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if range.start == range.end {
            return Ok(Bytes::new());
        } else if let Some(local) = self.local()?
            && let Some(bytes) = local.settle(local.read(range.clone()).await)?
        {
            return Ok(bytes);
        }
        self.check_bounds(&range)?;
        if let Some((copies, object)) = self.in_cache() {
            copies.missed(object, range.end - range.start);
        }
        let extent = self.extent();
        if !extent.has_checksums {
            return self.request(range).await;
        }
        let sums = SumTable::remote(extent.bytes);
        let blocks = sums.blocks(&range);
        let pages = try_join_all(sums.pages(&blocks).map(|page| self.remote_page(sums, page)));
        let (bytes, pages) = try_join(self.request(blocks.clone()), pages).await?;
        sums.check(&self.path, blocks.start, &bytes, &pages)?;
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

    pub fn check_bounds(&self, range: &Range<u64>) -> Result<()> {
        let is_inside = range.end <= self.extent().bytes;
        if is_inside { Ok(()) } else { Err(Error::damaged(&self.path, "it refers to bytes past its end")) }
    }

    fn in_cache(&self) -> Option<(&Copies, &Arc<Object>)> {
        self.store.copies().zip(self.opened.get()?.object.as_ref())
    }

    fn local(&self) -> Result<Option<Local<'_>>> {
        if let Some(file) = &self.file {
            let file = file.open(|_| Ok(())).map_err(|error| local::failed(&self.path, error))?;
            return Ok(Some(Local::new(self, file, None)));
        }
        let copy = self.in_cache().and_then(|(copies, object)| copies.open(object));
        Ok(copy.map(|(file, kept)| Local::new(self, file, Some(kept))))
    }

    async fn remote_page(&self, sums: SumTable, page: u64) -> Result<Arc<Sums>> {
        let load = || async move { Ok(Sums(self.request(sums.place(page)).await?.to_vec())) };
        self.store.cache().get_or_load(&self.path, sums.part(page), load).await
    }

    async fn request(&self, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        let bytes = self.store.objects().get_range(&self.path, range).await?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(Error::damaged(&self.path, "it is cut short")) }
    }
}
