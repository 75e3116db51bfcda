//! Where the checksums of a file's blocks lie, and the pages in which they are read and cached.

use std::ops::Range;
use std::sync::Arc;

use object_store::path::Path;

use super::checksum::{BLOCK_BYTES, SUM_BYTES};
use crate::budget::Cached;
use crate::error::{Error, Result};

const LOCAL_PAGE_BLOCKS: u64 = 1 << 10;
const REMOTE_PAGE_BLOCKS: u64 = 1 << 16;

/// One page.
pub(super) struct Sums(pub Vec<u8>);

impl Cached for Sums {
    fn bytes(&self) -> usize {
        self.0.len()
    }
}

/// The checksums that follow a stock file of `size` bytes.
#[derive(Clone, Copy)]
pub(super) struct SumTable {
    size: u64,
    page_blocks: u64,
    copy: u64,
}

impl SumTable {
    pub fn remote(size: u64) -> Self {
        Self { size, page_blocks: REMOTE_PAGE_BLOCKS, copy: 0 }
    }

    /// `copy` is the number of a copy in the disk cache, or 0 for the file itself.
    pub fn local(size: u64, copy: u64) -> Self {
        Self { size, page_blocks: LOCAL_PAGE_BLOCKS, copy }
    }

    /// The whole blocks around a range.
    pub fn blocks(self, range: &Range<u64>) -> Range<u64> {
        range.start - range.start % BLOCK_BYTES..range.end.next_multiple_of(BLOCK_BYTES).min(self.size)
    }

    /// The pages that hold the checksums of these bytes.
    pub fn pages(self, range: &Range<u64>) -> Range<u64> {
        let covered = self.page_blocks * BLOCK_BYTES;
        range.start / covered..range.end.div_ceil(covered)
    }

    /// Where a page lies in the file.
    pub fn place(self, page: u64) -> Range<u64> {
        let position = |page: u64| (page * self.page_blocks).min(self.size.div_ceil(BLOCK_BYTES)) * SUM_BYTES;
        self.size + position(page)..self.size + position(page + 1)
    }

    /// A page's number in the cache. One from a damaged copy must not outlive that copy.
    pub fn part(self, page: u64) -> u64 {
        self.copy << 24 | page
    }

    /// `bytes` are whole blocks from `start` on, and `pages` hold their checksums.
    pub fn check(self, path: &Path, start: u64, bytes: &[u8], pages: &[Arc<Sums>]) -> Result<()> {
        let skipped = (start / BLOCK_BYTES % self.page_blocks) as usize;
        let mut sums = pages.iter().flat_map(|page| page.0.as_chunks::<4>().0).skip(skipped);
        let is_wrong = |block: &[u8]| sums.next() != Some(&crc32fast::hash(block).to_le_bytes());
        match bytes.chunks(BLOCK_BYTES as usize).position(is_wrong) {
            Some(block) => {
                let at = start + block as u64 * BLOCK_BYTES;
                Err(Error::damaged(path, format!("the KiB from byte {at} does not match its checksum")))
            }
            None => Ok(()),
        }
    }
}
