//! Lance's BTree index: `page_data.lance` holds every value and its row, sorted by value, and
//! `page_lookup.lance` holds the first and last value of each page of those.

mod pages;
mod search;
mod sorter;
mod writer;

#[cfg(test)]
mod tests;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::compute::filter;
use futures::TryStreamExt;
use lance_index::pbold::BTreeIndexDetails;
use lance_index::scalar::btree::BTREE_ROW_ID_DOMAIN_VERSION;
use lance_table::format::IndexFile;

pub(super) use pages::{Directory, pages_of, read_page};
pub use search::StoredBTree;
pub(super) use sorter::Sorter;
pub(super) use writer::Writer;

use super::index::{ColumnSource, IndexTarget, StoredIndex, WrittenIndex};
use crate::error::{Error, Result};
use crate::index::scalar::{BTreeSnapshot, ordered_values};
use crate::index::{Bits, RowId};

const PAGES_FILE: &str = "page_data.lance";
const LOOKUP_FILE: &str = "page_lookup.lance";
const PAGE_COLUMNS: [&str; 2] = ["values", "ids"];
const PAGE_ROWS_KEY: &str = "batch_size";
const PARTITIONED_KEY: &str = "range_partitioned";
/// Lance's default.
const PAGE_ROWS: usize = 4096;
/// How many pages a search reads from the store at a time.
pub(super) const PARALLEL_READS: usize = 16;

/// Some values, and the row address of each.
pub(super) struct Entries {
    pub values: ArrayRef,
    pub rows: Vec<u64>,
}

/// Leaves out superseded rows. Nulls stay, because stock readers count a tombstone as a row of its generation.
pub async fn write(target: &IndexTarget, snapshot: &BTreeSnapshot, live: &Bits) -> Result<WrittenIndex> {
    let mut sorter = Sorter::new(&target.store, &target.folder);
    for (values, rows) in snapshot.entries() {
        let kept = |(at, &row): (usize, &u32)| live.contains(row) || values.is_null(at);
        let keep = BooleanArray::from(Vec::from_iter(rows.iter().enumerate().map(kept)));
        let rows = keep.values().set_indices().map(|at| rows[at].into()).collect();
        sorter.push(Entries { values: filter(&values, &keep)?, rows }).await?;
    }
    write_sorted(target, sorter).await
}

pub async fn promote(target: &IndexTarget, source: &StoredIndex, fragment: u32) -> Result<WrittenIndex> {
    let mut writer = Writer::create(&target.store, &target.folder, &target.column_type).await?;
    let mut run = pages::Run::open(&source.store, &source.folder.clone().join(PAGES_FILE)).await?;
    while !run.is_done() {
        let mut entries = run.next(16 * PAGE_ROWS).await?;
        entries.rows.iter_mut().for_each(|row| *row = RowId::new(fragment, RowId(*row).offset()).0);
        writer.write(entries).await?;
    }
    written(writer.finish(None).await?)
}

pub async fn build(target: &IndexTarget, source: &dyn ColumnSource) -> Result<WrittenIndex> {
    let mut sorter = Sorter::new(&target.store, &target.folder);
    let mut chunks = source.scan(1);
    while let Some(chunk) = chunks.try_next().await? {
        let rows = chunk.rows.iter().map(|row| row.0).collect();
        sorter.push(Entries { values: ordered_values(&chunk.values)?, rows }).await?;
    }
    write_sorted(target, sorter).await
}

async fn write_sorted(target: &IndexTarget, sorter: Sorter) -> Result<WrittenIndex> {
    let mut writer = Writer::create(&target.store, &target.folder, &target.column_type).await?;
    sorter.drain_into(&mut writer, &mut |_| Ok(())).await?;
    written(writer.finish(None).await?)
}

fn written(files: Vec<IndexFile>) -> Result<WrittenIndex> {
    let details = prost_types::Any::from_msg(&BTreeIndexDetails::default()).map_err(Error::internal)?;
    Ok(WrittenIndex { details, version: BTREE_ROW_ID_DOMAIN_VERSION as i32, files })
}
