//! Searches a partition that the cache has no room for, from a local disk.
//!
//! Loading it would evict another that the same search needs, and every search would then read much
//! of the index. So only its graph is cached, and the codes that a walk reaches are read from the file.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::layout::{Coding, Layout, SQ_COLUMN, VECTOR_FILE};
use super::load::{Part, bytes_per_node, outline};
use crate::budget::Cached;
use crate::error::Result;
use crate::format::file::{FileReader, PlainRows};
use crate::format::index::StoredIndex;
use crate::index::RowSet;
use crate::index::vector::{Method, Outline, Shortlist};

/// Once searches have read each code this often on average, the partition is loaded after all, so
/// that one in use displaces what is not. Loading then costs a small share of the reading so far.
const READS_PER_LOAD: usize = 4;

struct Kept {
    outline: Outline,
    /// Codes read since the partition was last loaded.
    reads: AtomicUsize,
}

impl Cached for Kept {
    fn bytes(&self) -> usize {
        self.outline.bytes()
    }
}

pub struct OnDisk {
    kept: Arc<Kept>,
    codes: PlainRows,
    first_row: u64,
    dimensions: usize,
    offset: f32,
    step: f32,
}

impl OnDisk {
    /// `None` if the partition is cached or had better be loaded, or if its codes cannot be read singly.
    pub async fn open(index: &StoredIndex, layout: &Layout, partition: usize) -> Result<Option<Self>> {
        let (cache, dimensions, partition) = (index.store.cache(), layout.dimensions, &layout.partitions[partition]);
        let (Coding::OneRange { offset, step }, Some(graph)) = (&layout.coding, &partition.graph) else {
            return Ok(None);
        };
        let (rows, count) = (partition.vectors.clone(), partition.rows());
        let bytes = count * bytes_per_node(dimensions);
        // Loading reserves as much again, which the cache gives up meanwhile.
        if cache.get::<Part>(&index.folder, rows.end).is_some() || cache.has_room(2 * bytes) {
            return Ok(None);
        }
        let file = FileReader::open(&index.store, &index.folder.clone().join(VECTOR_FILE)).await?;
        let Some(codes) = file.plain_rows(SQ_COLUMN, dimensions)? else { return Ok(None) };
        let load =
            || async { Ok(Kept { outline: outline(index, layout, rows.clone(), graph).await?, reads: 0.into() }) };
        let kept = cache.get_or_load(&index.folder, rows.end, load).await?;
        if kept.reads.load(Ordering::Relaxed) > READS_PER_LOAD * count && count as u64 <= Part::most_rows(index, layout)
        {
            kept.reads.store(0, Ordering::Relaxed);
            return Ok(None);
        }
        Ok(Some(Self { kept, codes, first_row: rows.start, dimensions, offset: *offset, step: *step }))
    }

    /// Tells `note` how it searched. Returns false, with the list as it was, if the file has left the disk cache.
    pub fn search(
        &self,
        allowed: &RowSet,
        share: f64,
        shortlist: &mut Shortlist<'_>,
        note: impl FnOnce(Option<Method>),
    ) -> Result<bool> {
        let (bytes, failure, reads) = (RefCell::new(vec![0; self.dimensions]), Cell::new(None), Cell::new(0));
        let mut list = shortlist.clone();
        let searched = self.codes.read(|read| {
            let method = self.kept.outline.search(allowed, share, &mut list, |node, row, codes| {
                let mut bytes = bytes.borrow_mut();
                if let Err(error) = read(self.first_row + u64::from(node), &mut bytes) {
                    failure.set(Some(error));
                }
                reads.set(reads.get() + 1);
                codes.push_bytes(row, self.offset, self.step, &bytes);
            });
            failure.take().map_or(Ok(method), Err)
        });
        self.kept.reads.fetch_add(reads.get(), Ordering::Relaxed);
        let Some(method) = searched? else { return Ok(false) };
        *shortlist = list;
        note(method);
        Ok(true)
    }
}
