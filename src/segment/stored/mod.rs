//! A generation, or one version of the base table.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, new_empty_array};
use arrow::compute::concat;
use async_trait::async_trait;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_table::format::Fragment;
use object_store::path::Path;
use smallvec::SmallVec;

use super::{Found, IndexPart, RowChunk, Segment};
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::file::{FileReader, FragmentReader, Reuse, data_path};
use crate::format::index::StoredIndex;
use crate::format::key_index;
use crate::index::{Bits, RowId, RowSet};
use crate::schema::{FieldId, Keys, TOMBSTONE, TableSchema};

/// Fragments that are opened or searched at a time.
const PARALLEL_FRAGMENTS: usize = 16;

#[derive(Clone)]
struct StoredFragment {
    id: u32,
    reader: Arc<FragmentReader>,
    key_index: Path,
    /// The newest row of each key, which in a generation may be a tombstone.
    undeleted: Arc<Bits>,
    /// `undeleted` without the tombstones.
    live: Arc<Bits>,
}

pub struct StoredSegment {
    name: String,
    dataset: Arc<Dataset>,
    schema: Arc<TableSchema>,
    /// Sorted by id.
    fragments: Vec<StoredFragment>,
    rows: RowSet,
    indexes: Vec<Arc<StoredIndex>>,
}

impl StoredSegment {
    /// Reads deletion files, and a generation's `_tombstone` column. Reuses what the cache holds of earlier versions.
    pub async fn open(name: String, dataset: Arc<Dataset>, schema: Arc<TableSchema>) -> Result<Self> {
        let opening: Vec<_> = dataset
            .manifest()
            .fragments
            .iter()
            .map(|fragment| StoredFragment::open(&dataset, fragment, &schema))
            .collect();
        let mut fragments: Vec<_> = stream::iter(opening).buffered(PARALLEL_FRAGMENTS).try_collect().await?;
        fragments.sort_by_key(|fragment: &StoredFragment| fragment.id);
        let rows = RowSet::from_fragments(fragments.iter().map(|fragment| (fragment.id, fragment.live.clone())));
        Ok(Self { name, indexes: dataset.indexes().to_vec(), dataset, schema, fragments, rows })
    }

    /// Has only some of its rows, and reads nothing of the fragments and indexes that hold none of them.
    pub fn narrowed(mut self, rows: RowSet) -> Self {
        self.fragments.retain(|fragment| rows.fragment(fragment.id).is_some());
        self.indexes.retain(|index| rows.fragments().any(|(id, _)| index.covers(id)));
        Self { rows, ..self }
    }

    pub fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    pub fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    /// `scan` for maintenance: it adds nothing to the cache.
    pub fn scan_once(&self, rows: RowSet, columns: Vec<FieldId>) -> BoxStream<'static, Result<RowChunk>> {
        self.read(&rows, &columns, Reuse::Never)
    }

    fn read(&self, rows: &RowSet, columns: &[FieldId], reuse: Reuse) -> BoxStream<'static, Result<RowChunk>> {
        let scan = |(id, offsets): (u32, &Arc<Bits>)| {
            let (fragment, ids) = (self.fragment(id)?.clone(), columns.to_vec());
            let (dataset, schema) = (self.dataset.clone(), self.schema.clone());
            let chunks = fragment.reader.clone().scan(offsets.clone(), ids.clone(), reuse);
            Ok::<_, Error>(chunks.map(move |chunk| {
                let (offsets, columns) = chunk?;
                fragment.check_nulls(&dataset, &schema, &offsets, &ids, &columns)?;
                Ok(RowChunk { rows: offsets.into_iter().map(|offset| RowId::new(id, offset)).collect(), columns })
            }))
        };
        let scans: Vec<_> = rows.fragments().filter(|(_, offsets)| offsets.count() > 0).map(scan).collect();
        stream::iter(scans).try_flatten().boxed()
    }

    fn fragment(&self, id: u32) -> Result<&StoredFragment> {
        match self.fragments.binary_search_by_key(&id, |fragment| fragment.id) {
            Ok(at) => Ok(&self.fragments[at]),
            Err(_) => Err(Error::internal(format!("{} has no fragment {id}", self.name))),
        }
    }

    /// `rows` are in one fragment.
    async fn take_together(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        let offsets: SmallVec<[u32; 32]> = rows.iter().map(|row| row.offset()).collect();
        let fragment = self.fragment(rows[0].fragment())?;
        let arrays = fragment.reader.take(&offsets, columns, Reuse::Lookup).await?;
        fragment.check_nulls(&self.dataset, &self.schema, &offsets, columns, &arrays)?;
        Ok(arrays)
    }
}

#[async_trait]
impl Segment for StoredSegment {
    fn name(&self) -> &str {
        &self.name
    }

    fn rows(&self) -> &RowSet {
        &self.rows
    }

    fn indexes(&self, column: FieldId) -> Vec<IndexPart> {
        let indexes = self.indexes.iter().filter(|index| index.metadata.fields == [column]);
        indexes.cloned().map(IndexPart::Stored).collect()
    }

    /// Where another program has repeated a key, the last undeleted row wins.
    async fn find(&self, keys: &Keys) -> Result<Vec<Found>> {
        let mut found = vec![Found::Absent; keys.len()];
        for fragments in self.fragments.chunks(PARALLEL_FRAGMENTS) {
            let searches = try_join_all(
                fragments.iter().map(|fragment| fragment.find(&self.dataset, self.schema.key().len(), keys)),
            )
            .await?;
            for (fragment, rows) in fragments.iter().zip(searches) {
                for (offset, key) in rows {
                    let is_live = fragment.live.contains(offset);
                    found[key] = if is_live { Found::Row(RowId::new(fragment.id, offset)) } else { Found::Deleted };
                }
            }
        }
        Ok(found)
    }

    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        let (Some(first), Some(last)) = (rows.first(), rows.last()) else {
            return Ok(columns.iter().map(|&column| new_empty_array(self.schema.field(column).data_type())).collect());
        };
        if first.fragment() == last.fragment() {
            return self.take_together(rows, columns).await;
        }
        let takes: Vec<_> =
            rows.chunk_by(|a, b| a.fragment() == b.fragment()).map(|rows| self.take_together(rows, columns)).collect();
        let parts = try_join_all(takes).await?;
        let joined = |column: usize| concat(&parts.iter().map(|part| part[column].as_ref()).collect::<Vec<_>>());
        Ok((0..columns.len()).map(joined).collect::<Result<_, _>>()?)
    }

    fn scan(self: Arc<Self>, rows: RowSet, columns: Vec<FieldId>) -> BoxStream<'static, Result<RowChunk>> {
        self.read(&rows, &columns, Reuse::Scan)
    }
}

impl StoredFragment {
    async fn open(dataset: &Dataset, fragment: &Fragment, schema: &TableSchema) -> Result<Self> {
        let undeleted = dataset.undeleted(fragment).await?;
        let (mut columns, mut live) = (fragment.clone(), undeleted.clone());
        if let Some(tombstone) = dataset.manifest().schema.field(TOMBSTONE) {
            for file in columns.files.iter_mut().filter(|file| file.fields.contains(&tombstone.id)) {
                // The table may since have given this id to a column of its own.
                file.fields = file.fields.iter().map(|&id| if id == tombstone.id { -1 } else { id }).collect();
                let file = FileReader::open(dataset.store(), &data_path(dataset.root(), file)).await?;
                let marks = file.read(0..file.rows(), &[TOMBSTONE]).await?;
                let marks = marks
                    .column(0)
                    .as_boolean_opt()
                    .ok_or_else(|| Error::damaged(file.path(), "its tombstones are not Boolean"))?;
                marks.values().set_indices_u32().for_each(|offset| Arc::make_mut(&mut live).remove(offset));
            }
        }
        let reader = Arc::new(FragmentReader::new(dataset.store(), dataset.root(), &columns, schema.lance())?);
        Ok(Self { id: fragment.id as u32, reader, key_index: dataset.key_index(fragment), undeleted, live })
    }

    /// Only a deleted row or a tombstone may be null in a required column.
    fn check_nulls(
        &self,
        dataset: &Dataset,
        schema: &TableSchema,
        offsets: &[u32],
        columns: &[FieldId],
        arrays: &[ArrayRef],
    ) -> Result<()> {
        for (&column, array) in columns.iter().zip(arrays).filter(|(_, array)| array.null_count() > 0) {
            let field = schema.field(column);
            if !field.is_nullable() && (0..offsets.len()).any(|at| array.is_null(at) && self.live.contains(offsets[at]))
            {
                let reason = format!("fragment {} has a null in the required column {:?}", self.id, field.name());
                return Err(Error::damaged(dataset.manifest_path(), reason));
            }
        }
        Ok(())
    }

    /// The undeleted rows of some keys, in ascending order, each with its key's position.
    async fn find(&self, dataset: &Dataset, key_columns: usize, keys: &Keys) -> Result<Vec<(u32, usize)>> {
        let mut rows = Vec::new();
        let mut found = |key, offset| rows.extend(self.undeleted.contains(offset).then_some((offset, key)));
        if self.undeleted.count() > 0 {
            key_index::find(dataset.store(), &self.key_index, key_columns, keys, &mut found).await?;
        }
        rows.sort_unstable();
        Ok(rows)
    }
}
