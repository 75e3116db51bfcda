//! Writes a frozen memtable as a Lance dataset, in the form that Lance's MemWAL calls an SSTable.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::{DataType, Field};
use futures::future::try_join_all;
use futures::{StreamExt, stream, try_join};
use lance_core::datatypes::Schema;
use lance_table::format::{Fragment, IndexMetadata};
use object_store::path::Path;

use super::dataset::layout::{self, NewIndex};
use super::dataset::{Dataset, write_deletions};
use super::file::{FileVersion, FragmentWriter};
use super::key_index::{self, KeyChunk};
use crate::error::{Error, Result};
use crate::index::{Bits, IndexSnapshot};
use crate::schema::{TOMBSTONE, TableSchema};
use crate::store::Store;

pub struct GenerationRows<'a> {
    /// In arrival order, in the WAL's schema: the table's columns (nullable unless in the key), then
    /// `_tombstone`. May be thousands of one-row batches.
    pub batches: Vec<RecordBatch>,
    /// The newest row of each key, tombstones included.
    pub newest: &'a Bits,
    /// `newest` without the tombstones.
    pub live: &'a Bits,
    /// One for each of `TableSchema::indexes`, in order. Vector graphs are fully linked.
    pub indexes: &'a [IndexSnapshot],
}

/// Every file is durable when this returns the dataset and the bytes written. Row offsets are the memtable's.
pub async fn write(
    store: &Store,
    root: &Path,
    schema: &TableSchema,
    version: FileVersion,
    rows: GenerationRows<'_>,
) -> Result<(Dataset, u64)> {
    let stored = stored_schema(schema)?;
    let ((fragment, data_bytes), key_bytes, indexes) = try_join!(
        write_rows(store, root, &stored, version, &rows),
        write_keys(store, root, schema, &rows),
        write_indexes(store, root, schema, &rows),
    )?;
    let bytes = data_bytes + key_bytes + indexes.iter().filter_map(IndexMetadata::total_size_bytes).sum::<u64>();
    Ok((Dataset::create_generation(store, root, stored, version, fragment, indexes).await?, bytes))
}

/// The table's columns under their ids, able to hold a tombstone's nulls, and then `_tombstone`.
fn stored_schema(schema: &TableSchema) -> Result<Schema> {
    let mut stored = schema.lance().as_ref().clone();
    for field in &mut stored.fields {
        field.nullable |= !schema.key().contains(&field.id);
    }
    stored.extend(&[Field::new(TOMBSTONE, DataType::Boolean, false)])?;
    stored.try_set_field_id(None)?;
    Ok(stored)
}

async fn write_rows(
    store: &Store,
    root: &Path,
    stored: &Schema,
    version: FileVersion,
    rows: &GenerationRows<'_>,
) -> Result<(Fragment, u64)> {
    let mut writer = FragmentWriter::create(store, root, stored, version).await?;
    for batch in &rows.batches {
        writer.write(batch).await?;
    }
    let mut fragment = writer.finish().await?;
    let data: u64 = fragment.files.iter().filter_map(|file| file.file_size_bytes.get()).map(u64::from).sum();
    let deletions = write_deletions(store, root, 1, &mut fragment, Arc::new(rows.newest.clone())).await?;
    Ok((fragment, data + deletions))
}

async fn write_keys(store: &Store, root: &Path, schema: &TableSchema, rows: &GenerationRows<'_>) -> Result<u64> {
    if schema.key().is_empty() {
        return Ok(0);
    }
    let positions: Vec<_> = schema.key().iter().map(|&column| schema.position(column)).collect();
    let types: Vec<_> = positions.iter().map(|&at| schema.arrow().field(at).data_type().clone()).collect();
    let mut end = 0;
    let chunks = stream::iter(0..rows.batches.len()).map(|at| {
        let (batch, start) = (&rows.batches[at], end);
        end += batch.num_rows() as u32;
        let offsets: Vec<u32> = (start..end).filter(|&offset| rows.newest.contains(offset)).collect();
        let newest = UInt32Array::from_iter_values(offsets.iter().map(|offset| offset - start));
        Ok(KeyChunk { columns: take_arrays(batch.project(&positions)?.columns(), &newest, None)?, offsets })
    });
    key_index::write(store, &layout::generation_key_index(root), &types, chunks.boxed()).await
}

async fn write_indexes(
    store: &Store,
    root: &Path,
    schema: &TableSchema,
    rows: &GenerationRows<'_>,
) -> Result<Vec<IndexMetadata>> {
    if rows.live.count() == 0 {
        return Ok(Vec::new());
    }
    try_join_all(schema.indexes().iter().zip(rows.indexes).map(|(spec, snapshot)| async move {
        let index = NewIndex::new(store, root, schema, spec);
        let written = index.target.write(snapshot, rows.live).await?;
        Ok::<_, Error>(index.entry(written, [0]))
    }))
    .await
}
