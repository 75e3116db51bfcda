//! STUB. Writes a frozen memtable as a Lance dataset.
#![allow(unused)]
use arrow::array::RecordBatch;
use object_store::path::Path;
use super::{dataset::Dataset, file::FileVersion};
use crate::{error::Result, index::{Bits, IndexSnapshot}, schema::TableSchema, store::Store};
pub struct GenerationRows<'a> {
    /// In arrival order, in the WAL's schema: the table's columns (nullable unless in the key), then `_tombstone`. May be thousands of one-row batches.
    pub batches: Vec<RecordBatch>,
    /// The newest row of each key, tombstones included.
    pub newest: &'a Bits,
    /// `newest` without the tombstones.
    pub live: &'a Bits,
    /// One for each of `TableSchema::indexes`, in order. Vector graphs are fully linked.
    pub indexes: &'a [IndexSnapshot],
}
/// Every file is durable when this returns the dataset and the bytes written. Row offsets are the memtable's.
pub async fn write(store: &Store, root: &Path, schema: &TableSchema, version: FileVersion, rows: GenerationRows<'_>) -> Result<(Dataset, u64)> { todo!() }
