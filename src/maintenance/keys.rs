//! The key index of each base fragment: writing it, and finding the rows that newer keys supersede.

use std::sync::Arc;

use arrow::array::{Array, BooleanArray};
use arrow::compute::filter;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_table::format::Fragment;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::data_files::all_rows;
use super::head::Head;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Edit, physical_rows, write_deletions};
use crate::format::key_index::{self, KeyChunk};
use crate::index::{Bits, RowId, RowSet};
use crate::schema::{Keys, TableSchema};
use crate::segment::{RowChunk, Segment, StoredSegment};
use crate::store::Store;

const PARALLEL_FRAGMENTS: usize = 4;
pub(super) const KEY_INDEX_FILES: [&str; 2] = ["page_data.lance", "page_lookup.lance"];

/// Gives a key index to each fragment that `known` does not have and that lacks one.
pub(super) async fn index_fragments(head: &Head, known: Option<&Dataset>) -> Result<()> {
    let dataset = head.dataset();
    let is_new = |fragment: &&Fragment| !head.schema.key().is_empty() && !has_same_keys(dataset, known, fragment);
    let jobs: Vec<_> =
        dataset.fragments().iter().filter(is_new).map(|fragment| index_if_needed(head, fragment)).collect();
    stream::iter(jobs).buffer_unordered(PARALLEL_FRAGMENTS).try_collect().await
}

async fn index_if_needed(head: &Head, fragment: &Fragment) -> Result<()> {
    let folder = head.dataset().key_index(fragment);
    let stored = head.dataset().store().list(&folder).await?;
    if !KEY_INDEX_FILES.iter().all(|&name| stored.iter().any(|object| object.location.filename() == Some(name))) {
        head.dataset().store().check_writable()?;
        write_key_index(&head.segment, &head.schema, fragment, &folder).await?;
    }
    Ok(())
}

/// Whether `known` has this fragment, with its keys in the same files.
pub(super) fn has_same_keys(dataset: &Dataset, known: Option<&Dataset>, fragment: &Fragment) -> bool {
    let Some((known, old)) = known.and_then(|known| Some((known, known.fragment(fragment.id as u32)?))) else {
        return false;
    };
    old.files == fragment.files || known.key_index(old) == dataset.key_index(fragment)
}

/// Indexes a fragment's keys into `folder`, and returns the bytes written. Deleted rows are listed
/// too, because restoring an old version brings them back.
pub(super) async fn write_key_index(
    segment: &Arc<StoredSegment>,
    schema: &TableSchema,
    fragment: &Fragment,
    folder: &Path,
) -> Result<u64> {
    let rows = all_rows(fragment);
    let types: Vec<_> = schema.key().iter().map(|&column| schema.field(column).data_type().clone()).collect();
    let chunks = segment.scan_once(rows, schema.key().to_vec()).map(|chunk| without_null_keys(chunk?));
    key_index::write(segment.dataset().store(), folder, &types, chunks.boxed()).await
}

/// Returns the bytes copied.
pub(super) async fn copy_key_index(store: &Store, from: &Path, to: &Path) -> Result<u64> {
    let copy = |name| async move {
        let copy = to.clone().join(name);
        store.objects().copy(&from.clone().join(name), &copy).await?;
        Ok::<_, Error>(store.objects().head(&copy).await?.size)
    };
    Ok(try_join_all(KEY_INDEX_FILES.map(copy)).await?.into_iter().sum())
}

/// Rows deleted before a table was adopted may have null keys.
fn without_null_keys(RowChunk { rows, columns }: RowChunk) -> Result<KeyChunk> {
    let has_key: Vec<_> = (0..rows.len()).map(|row| columns.iter().all(|column| column.is_valid(row))).collect();
    let offsets = rows.iter().zip(&has_key).filter(|(_, has_key)| **has_key).map(|(row, _)| row.offset()).collect();
    let has_key = BooleanArray::from(has_key);
    Ok(KeyChunk { columns: columns.iter().map(|column| filter(column, &has_key)).collect::<Result<_, _>>()?, offsets })
}

/// The keys of some rows, in chunks.
pub(super) fn scan_keys(
    segment: &Arc<StoredSegment>,
    schema: &TableSchema,
    rows: RowSet,
) -> BoxStream<'static, Result<(Vec<RowId>, Keys)>> {
    let chunks = segment.scan_once(rows, schema.key().to_vec());
    chunks.map(|chunk| chunk.and_then(|chunk| Ok::<_, Error>((chunk.rows, Keys::encode(&chunk.columns)?)))).boxed()
}

/// Adds to `found` the offsets at which a fragment holds any of `keys`, deleted or not.
pub(super) async fn find(dataset: &Dataset, fragment: &Fragment, keys: &Keys, found: &mut Bits) -> Result<()> {
    let (folder, rows) = (dataset.key_index(fragment), physical_rows(fragment));
    let mut stray = None;
    let note = &mut |_, offset| if offset < rows { found.insert(offset) } else { stray = Some(offset) };
    let columns = dataset.manifest().schema.unenforced_primary_key().len();
    key_index::find(dataset.store(), &folder, columns, keys, note).await?;
    stray.map_or(Ok(()), |offset| Err(Error::damaged(folder, format!("it names row {offset} of {rows}"))))
}

/// Writes the deletion files that take `dead` out of a version, and adds them to `edit`. A fragment
/// with no row left is removed instead. Returns the bytes written.
pub(super) async fn delete_rows(segment: &StoredSegment, dead: &RowSet, edit: &mut Edit) -> Result<u64> {
    let dataset = segment.dataset();
    let left = segment.rows().in_fragments(|id| dead.fragment(id).is_some()).difference(dead);
    let mut writes = Vec::new();
    for (id, left) in left.fragments() {
        let mut fragment = dataset.fragment(id).expect("a segment's rows are in its fragments").clone();
        if left.count() == 0 {
            edit.removed.push(id);
        } else if segment.rows().fragment(id).is_some_and(|before| before.count() > left.count()) {
            dataset.store().check_writable()?;
            writes.push(async move {
                let written =
                    write_deletions(dataset.store(), dataset.root(), dataset.version(), &mut fragment, left.clone());
                Ok::<_, Error>((written.await?, fragment))
            });
        }
    }
    let written: Vec<_> = stream::iter(writes).buffered(16).try_collect().await?;
    let bytes = written.iter().map(|(bytes, _)| bytes).sum();
    edit.updated.extend(written.into_iter().map(|(_, fragment)| fragment));
    Ok(bytes)
}
