//! Reads the files of a BTree, ours or stock Lance's. Callers cache what they make of them.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::interleave;
use arrow::datatypes::{UInt32Type, UInt64Type};
use bytes::Bytes;
use object_store::path::Path;

use super::{Entries, LOOKUP_FILE, PAGE_COLUMNS, PAGE_ROWS, PAGE_ROWS_KEY, PAGES_FILE, PARTITIONED_KEY};
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::index::scalar::{comparator, ordered_values};
use crate::store::Store;

/// Names the global buffer that holds a key index's filter.
pub(super) const EXTRA_KEY: &str = "pennon:key_filter";

/// What the lookup file says.
pub struct Directory {
    /// The first and the last value of each page in turn, so they are sorted.
    pub bounds: ArrayRef,
    pub page_rows: usize,
    pub extra: Option<Bytes>,
}

/// The pages that a span of `Directory::bounds` touches. An empty span lies inside a page, or between two.
pub fn pages_of(span: Range<usize>) -> Range<usize> {
    span.start / 2..span.end.div_ceil(2)
}

impl Directory {
    /// `None` if the pages are not one sorted file, as after a distributed build.
    pub async fn read(store: &Store, folder: &Path) -> Result<Option<Self>> {
        let file = FileReader::open(store, &folder.clone().join(LOOKUP_FILE)).await?;
        let metadata = &file.schema().metadata;
        let number = |key: &str| {
            let parsed = metadata.get(key).map(|text| text.parse::<std::num::NonZeroU32>()).transpose();
            parsed.map_err(|error| Error::damaged(file.path(), format!("its {key} is wrong: {error}")))
        };
        let page_rows = number(PAGE_ROWS_KEY)?.map_or(PAGE_ROWS, |rows| rows.get() as usize);
        let lookup = file.read(0..file.rows(), &["min", "max", "page_idx"]).await?;
        let (first, last) = (ordered_values(lookup.column(0))?, ordered_values(lookup.column(1))?);
        let in_turn = Vec::from_iter((0..2 * lookup.num_rows()).map(|at| (at % 2, at / 2)));
        let bounds = interleave(&[&first, &last], &in_turn).map_err(|error| Error::damaged(file.path(), error))?;
        let compare = comparator(&bounds, &bounds)?;
        let numbers = lookup.column(2).as_primitive_opt::<UInt32Type>();
        let is_plain = metadata.get(PARTITIONED_KEY).is_none_or(|partitioned| partitioned != "true")
            && numbers.is_some_and(|numbers| numbers.values().iter().copied().eq(0..numbers.len() as u32))
            && (1..bounds.len()).all(|at| compare(at - 1, at).is_le());
        let extra = match number(EXTRA_KEY)? {
            Some(buffer) => Some(file.global_buffer(buffer.get()).await?),
            None => None,
        };
        Ok(is_plain.then_some(Self { bounds, page_rows, extra }))
    }
}

pub(in crate::format) async fn read_page(
    store: &Store,
    folder: &Path,
    page_rows: usize,
    page: usize,
) -> Result<Entries> {
    let mut run = Run::open(store, &folder.clone().join(PAGES_FILE)).await?;
    run.position = (page * page_rows) as u64;
    if run.position >= run.file.rows() {
        return Err(Error::damaged(run.file.path(), format!("it has no page {page}")));
    }
    run.next(page_rows).await
}

/// A file of entries, read in order.
pub(super) struct Run {
    file: FileReader,
    position: u64,
}

impl Run {
    pub async fn open(store: &Store, path: &Path) -> Result<Self> {
        Ok(Self { file: FileReader::open(store, path).await?, position: 0 })
    }

    pub fn is_done(&self) -> bool {
        self.position == self.file.rows()
    }

    pub async fn next(&mut self, at_most: usize) -> Result<Entries> {
        let end = self.file.rows().min(self.position + at_most as u64);
        let batch = self.file.read(std::mem::replace(&mut self.position, end)..end, &PAGE_COLUMNS).await?;
        let rows = batch.column(1).as_primitive_opt::<UInt64Type>();
        let rows = rows.ok_or_else(|| Error::damaged(self.file.path(), "its ids are not row addresses"))?;
        Ok(Entries { values: ordered_values(batch.column(0))?, rows: rows.values().to_vec() })
    }
}
