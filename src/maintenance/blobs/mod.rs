//! Keeps the objects of a table's blobs for as long as some row refers to them.
//!
//! Merges and compactions copy descriptors and never bytes, so an object belongs to no one data file.

mod sweep;

use std::collections::BTreeSet;

use arrow::array::ArrayRef;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use lance_table::format::Fragment;
use object_store::path::Path;

pub(super) use self::sweep::sweep;
use super::Progress;
use super::data_files::all_rows;
use super::head::Head;
use crate::error::{Error, Result};
use crate::format::blob;
use crate::format::dataset::{Dataset, layout};
use crate::schema::{Blob, Descriptor};
use crate::segment::{RowChunk, Segment, StoredSegment};
use crate::store::Store;

/// Copies out the blobs that other programs have put in the data files that `known` does not have.
pub(super) async fn set_inline_apart(head: &Head, known: Option<&Dataset>) -> Result<()> {
    let (dataset, columns) = (head.dataset(), head.schema.blob_columns());
    let is_new = |fragment: &&Fragment| {
        !columns.is_empty()
            && known.and_then(|known| known.fragment(fragment.id as u32)).is_none_or(|old| old.files != fragment.files)
    };
    for fragment in Vec::from_iter(dataset.fragments().iter().filter(is_new)) {
        for file in &fragment.files {
            let (uri, held) = (
                blob::inline_copy(file),
                Vec::from_iter(columns.iter().copied().filter(|id| file.fields.contains(id))),
            );
            if held.is_empty()
                || layout::is_ours(layout::DATA, &file.path)
                || blob::stored_bytes(dataset.store(), dataset.root(), &uri).await?.is_some()
            {
                continue;
            }
            let mut is_needed = false;
            each_blob(head.segment.scan_once(all_rows(fragment), held), |blob| is_needed |= blob.uri == uri).await?;
            if is_needed {
                dataset.store().check_writable()?;
                blob::write_inline_copy(dataset.store(), dataset.root(), file).await?;
            }
        }
    }
    Ok(())
}

/// Reads the blobs of a segment's rows. They lie under `root`. Damage goes in the report.
pub(super) async fn verify(store: &Store, root: &Path, segment: &StoredSegment, progress: &Progress) -> Result<()> {
    let (columns, mut problems) = (segment.schema().blob_columns(), BTreeSet::new());
    if columns.is_empty() {
        return Ok(());
    }
    let mut chunks = segment.scan_once(segment.rows().clone(), columns.to_vec());
    while let Some(chunk) = chunks.try_next().await? {
        for blob in blobs(&chunk.columns) {
            let read =
                async { blob::read(store, root, &blob).await?.try_for_each(|_| std::future::ready(Ok(()))).await };
            match read.await {
                Ok(()) => progress.add(|report| report.bytes_checked += blob.size),
                Err(error @ Error::Damaged { .. }) => drop(problems.insert(error.to_string())),
                Err(Error::NotFound(_) | Error::Invalid(_)) => {
                    problems
                        .insert(Error::damaged(blob::path(root, &blob.uri), "it is missing or cut short").to_string());
                }
                Err(error) => return Err(error),
            }
        }
    }
    progress.add(|report| report.problems.extend(problems));
    Ok(())
}

/// Those in the table's own folder.
fn blobs(columns: &[ArrayRef]) -> Vec<Blob> {
    let values = columns.iter().flat_map(|column| Descriptor::all(column)).flatten();
    values.filter(Descriptor::is_managed).map(|value| value.blob).collect()
}

async fn each_blob(mut chunks: BoxStream<'static, Result<RowChunk>>, mut visit: impl FnMut(Blob)) -> Result<()> {
    while let Some(chunk) = chunks.try_next().await? {
        blobs(&chunk.columns).into_iter().for_each(&mut visit);
    }
    Ok(())
}
