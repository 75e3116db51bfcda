//! Vector indexes in Lance's files. Pennon writes `IVF_HNSW_SQ`, and searches most kinds that Lance writes.
//!
//! `auxiliary.idx` holds each partition's row ids and codes, and `index.idx` its graph and the centroids.
//! Lance's codes share one range. Where that would blur them, Pennon adds `codes.idx`, which stock Lance
//! ignores and in which every code keeps its own range. Otherwise it adds a 1-bit sketch of each partition.

mod build;
mod layout;
mod load;
mod on_disk;
mod range;
mod search;
mod sketch;
mod spill;
mod sweep;
mod writer;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use futures::TryStreamExt;
use lance_core::ROW_ID;
use lance_table::format::IndexFile;
use object_store::ObjectStoreExt;

pub use build::build;
pub use search::StoredVectors;
pub use sweep::{Swept, sweep};

use super::file::{FileReader, FileWriter};
use super::index::{IndexTarget, StoredIndex, WrittenIndex};
use crate::error::{Error, Result};
use crate::index::vector::VectorSnapshot;
use crate::index::{Bits, RowId};
use crate::runtime::compute;
use crate::schema::Metric;
use layout::{Coding, GRAPH_FILE, IVF_KEY, Layout, OWN_CODES_FILE, VECTOR_FILE};
use load::Part;
use range::Ranges;
use writer::IndexWriter;

/// Writes a memtable's graph as it stands, as one partition.
pub async fn write(target: &IndexTarget, snapshot: &VectorSnapshot, live: &Bits) -> Result<WrittenIndex> {
    let dimensions = writer::dimensions(target);
    let _memory = target.store.budget().reserve(snapshot.rows() * load::bytes_per_node(dimensions));
    let (metric, snapshot, live) = (snapshot.metric(), snapshot.clone(), live.clone());
    let (packed, ranges) = compute(move || {
        let packed = snapshot.pack(&live);
        let mut ranges = Ranges::new(packed.codes.count());
        ranges.note(&packed.codes);
        Ok((Arc::new(packed), ranges))
    })
    .await?;
    let mut writer = IndexWriter::create(target, metric, ranges).await?;
    writer.add_partition(&vec![0.0; dimensions], &packed).await?;
    let written = writer.finish().await?;
    // Searches move from the memtable to this index at once, and should not wait for it to be read back.
    Part::keep(packed, target);
    Ok(written)
}

/// Copies a generation's index with its rows moved to `fragment`. Only the file with the row ids is rewritten.
pub async fn promote(target: &IndexTarget, source: &StoredIndex, fragment: u32) -> Result<WrittenIndex> {
    let unknown = || Error::damaged(&source.folder, "a generation's vector index must be IVF_HNSW_SQ");
    let layout = Layout::open(source).await?.ok_or_else(unknown)?;
    let has_own_codes = match layout.coding {
        Coding::OwnRanges => true,
        Coding::OneRange { .. } => false,
        _ => return Err(unknown()),
    };
    let details = source.metadata.index_details.as_deref().cloned().ok_or_else(unknown)?;
    let mut files =
        vec![IndexFile { path: VECTOR_FILE.into(), size_bytes: move_rows(target, source, fragment).await? }];
    for name in [GRAPH_FILE].into_iter().chain(has_own_codes.then_some(OWN_CODES_FILE)) {
        let (objects, to) = (target.store.objects(), target.folder.clone().join(name));
        objects.copy(&source.folder.clone().join(name), &to).await?;
        files.push(IndexFile { path: name.into(), size_bytes: objects.head(&to).await?.size });
    }
    if let Some(packed) = Part::kept(source, &layout) {
        let _memory = target.store.budget().reserve(packed.bytes());
        let moved = compute(move || {
            let mut packed = Arc::unwrap_or_clone(packed);
            packed.codes.move_to_fragment(fragment);
            Ok(Arc::new(packed))
        });
        Part::keep(moved.await?, target);
    }
    Ok(WrittenIndex { details, version: source.metadata.index_version, files })
}

async fn move_rows(target: &IndexTarget, source: &StoredIndex, fragment: u32) -> Result<u64> {
    let from = FileReader::open(&source.store, &source.folder.clone().join(VECTOR_FILE)).await?;
    let path = target.folder.clone().join(VECTOR_FILE);
    let mut to = FileWriter::create(&target.store, &path, from.schema().as_ref().clone(), from.version()).await?;
    let mut batches = from.stream(0..from.rows(), &[ROW_ID, layout::SQ_COLUMN], load::BATCH_ROWS).await?;
    while let Some(batch) = batches.try_next().await? {
        let rows = load::values::<UInt64Type>(batch.column(0)).map_err(|reason| Error::damaged(from.path(), reason))?;
        let moved = UInt64Array::from_iter_values(rows.iter().map(|&row| RowId::new(fragment, RowId(row).offset()).0));
        to.write(&RecordBatch::try_new(batch.schema(), vec![Arc::new(moved), batch.column(1).clone()])?).await?;
    }
    let partitions = to.add_global_buffer(layout::ivf_buffer(&from).await?).await?;
    to.add_metadata(IVF_KEY, partitions.to_string());
    to.finish().await
}

/// `None` if the index's metric is not one of Pennon's, or its files are of Lance's first format.
pub async fn metric_of(index: &StoredIndex) -> Result<Option<Metric>> {
    Ok(Layout::open(index).await?.map(|layout| layout.metric))
}
