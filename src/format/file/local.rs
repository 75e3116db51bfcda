//! Checked reads of a file on this machine: one in a local store, or a copy in the disk cache.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use smallvec::SmallVec;

use super::source::Source;
use super::sums::{SumTable, Sums};
use crate::error::{Error, Result};
use crate::runtime;
use crate::store::Kept;

/// A read of more than this is worth a hop to another thread.
const INLINE_BYTES: u64 = 1 << 20;
/// Small enough to stay in the processor's cache from the read to the check to the copy.
const SCRATCH_BYTES: usize = 64 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_BYTES]);
}

pub(super) struct Local<'a> {
    source: &'a Source,
    file: Arc<File>,
    copy: Option<Arc<Kept>>,
    sums: Option<SumTable>,
}

impl<'a> Local<'a> {
    pub fn new(source: &'a Source, file: Arc<File>, copy: Option<Arc<Kept>>) -> Self {
        let (extent, number) = (source.extent(), copy.as_ref().map_or(0, |copy| copy.number));
        // The cache appends checksums to a file that has none, so they lie where ours would.
        let sums = (extent.has_checksums || copy.is_some()).then(|| SumTable::local(extent.bytes, number));
        Self { source, file, copy, sums }
    }

    pub fn path(&self) -> &Path {
        &self.source.path
    }

    /// `None` if a copy has failed. It is then dropped, and the store has the last word.
    pub fn settle<T>(&self, outcome: Result<T>) -> Result<Option<T>> {
        match (outcome, self.copy.as_ref().zip(self.source.store.copies())) {
            (Err(error), Some((copy, copies))) => {
                copies.discard(copy, error);
                Ok(None)
            }
            (outcome, _) => outcome.map(Some),
        }
    }

    /// Fills `bytes`, on this thread.
    pub fn read_at(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        let blocks = self.blocks(&(position..position.saturating_add(bytes.len() as u64)))?;
        if self.sums.is_none() {
            return self.read_unchecked_at(position, bytes);
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let mut filled = 0;
            for start in blocks.clone().step_by(SCRATCH_BYTES) {
                let stored = &mut scratch[..SCRATCH_BYTES.min((blocks.end - start) as usize)];
                self.read_unchecked_at(start, stored)?;
                self.check(start, stored)?;
                let wanted = &stored[position.saturating_sub(start) as usize..];
                let len = wanted.len().min(bytes.len() - filled);
                bytes[filled..][..len].copy_from_slice(&wanted[..len]);
                filled += len;
            }
            Ok(())
        })
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if range.end - range.start <= INLINE_BYTES {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            self.read_at(range.start, &mut bytes)?;
            return Ok(bytes.into());
        }
        let (file, Range { start, end }) = (self.file.clone(), self.blocks(&range)?);
        let read = runtime::compute(move || {
            let mut bytes = vec![0; (end - start) as usize];
            Ok(file.read_exact_at(&mut bytes, start).map(|()| Bytes::from(bytes)))
        });
        let bytes = read.await?.map_err(|error| failed(self.path(), error))?;
        self.check(start, &bytes)?;
        Ok(bytes.slice((range.start - start) as usize..(range.end - start) as usize))
    }

    /// Has the system fetch ranges from the disk side by side, ahead of their reads.
    pub fn expect(&self, ranges: impl Iterator<Item = Range<u64>>) {
        for blocks in ranges.filter_map(|range| self.blocks(&range).ok()) {
            if let Some(sums) = self.sums {
                let missing = sums.pages(&blocks).filter(|&page| self.cached(sums, page).is_none());
                missing.for_each(|page| will_need(&self.file, sums.place(page)));
            }
            will_need(&self.file, blocks);
        }
    }

    /// What has to be read for a range.
    fn blocks(&self, range: &Range<u64>) -> Result<Range<u64>> {
        self.source.check_bounds(range)?;
        Ok(self.sums.map_or(range.clone(), |sums| sums.blocks(range)))
    }

    fn check(&self, start: u64, bytes: &[u8]) -> Result<()> {
        let Some(sums) = self.sums else { return Ok(()) };
        let pages = sums.pages(&(start..start + bytes.len() as u64)).map(|page| self.page(sums, page));
        sums.check(self.path(), start, bytes, &pages.collect::<Result<SmallVec<[_; 2]>>>()?)
    }

    fn cached(&self, sums: SumTable, page: u64) -> Option<Arc<Sums>> {
        self.source.store.cache().get(self.path(), sums.part(page))
    }

    fn page(&self, sums: SumTable, page: u64) -> Result<Arc<Sums>> {
        if let Some(cached) = self.cached(sums, page) {
            return Ok(cached);
        }
        let place = sums.place(page);
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.read_unchecked_at(place.start, &mut bytes)?;
        let read = Arc::new(Sums(bytes));
        self.source.store.cache().insert(self.path(), sums.part(page), read.clone());
        Ok(read)
    }

    fn read_unchecked_at(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, position).map_err(|error| failed(self.path(), error))
    }
}

pub(super) fn failed(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::damaged(path, "it is cut short"),
        _ => Error::Unavailable(format!("the store failed to read {path}: {error}")),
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
