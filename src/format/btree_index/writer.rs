//! Writes sorted entries as the two files of a BTree.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array, new_empty_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use bytes::Bytes;
use lance_table::format::IndexFile;
use object_store::path::Path;

use super::pages::EXTRA_KEY;
use super::{Entries, LOOKUP_FILE, PAGE_COLUMNS, PAGE_ROWS, PAGE_ROWS_KEY, PAGES_FILE, PARTITIONED_KEY};
use crate::error::Result;
use crate::format::file::{FileVersion, FileWriter};
use crate::index::scalar::{joined, ordered_type};
use crate::store::Store;

/// A file of entries: a BTree's pages, or a run that a sort has put aside.
pub(super) struct RunWriter {
    file: FileWriter,
    schema: SchemaRef,
}

impl RunWriter {
    pub async fn create(store: &Store, path: &Path, values: &DataType) -> Result<Self> {
        let [values_name, rows_name] = PAGE_COLUMNS;
        let fields =
            vec![Field::new(values_name, values.clone(), true), Field::new(rows_name, DataType::UInt64, false)];
        let schema = Arc::new(Schema::new(fields));
        Ok(Self { file: create_file(store, path, &schema).await?, schema })
    }

    pub async fn write(&mut self, entries: Entries) -> Result<()> {
        let columns = vec![entries.values, Arc::new(UInt64Array::from(entries.rows))];
        self.file.write(&RecordBatch::try_new(self.schema.clone(), columns)?).await
    }

    pub async fn finish(self) -> Result<u64> {
        self.file.finish().await
    }
}

pub struct Writer {
    store: Store,
    folder: Path,
    pages: RunWriter,
    /// The first and the last value of each page so far, in turn.
    bounds: Vec<ArrayRef>,
    last: Option<ArrayRef>,
    rows: usize,
    nulls: usize,
}

impl Writer {
    pub async fn create(store: &Store, folder: &Path, column: &DataType) -> Result<Self> {
        let values = ordered_type(column).unwrap_or(column);
        let pages = RunWriter::create(store, &folder.clone().join(PAGES_FILE), values).await?;
        let bounds = vec![new_empty_array(values)];
        Ok(Self { store: store.clone(), folder: folder.clone(), pages, bounds, last: None, rows: 0, nulls: 0 })
    }

    /// `entries` are sorted, and follow those written before.
    pub(in crate::format) async fn write(&mut self, entries: Entries) -> Result<()> {
        let Some(last) = entries.rows.len().checked_sub(1) else { return Ok(()) };
        let is_bound = |at: &u32| (self.rows + *at as usize + 1) % PAGE_ROWS < 2;
        self.bounds.push(pick(&entries.values, (0..=last as u32).filter(is_bound))?);
        self.last = Some(entries.values.slice(last, 1));
        self.rows += entries.rows.len();
        self.nulls += entries.values.null_count();
        self.pages.write(entries).await
    }

    /// `extra` goes into a buffer of the lookup file that stock readers ignore.
    pub async fn finish(mut self, extra: Option<Bytes>) -> Result<Vec<IndexFile>> {
        self.bounds.extend(self.last.filter(|_| !self.rows.is_multiple_of(PAGE_ROWS)));
        let bounds = joined(&self.bounds)?;
        let pages = 0..self.rows.div_ceil(PAGE_ROWS) as u32;
        let nulls = |page: u32| self.nulls.saturating_sub(page as usize * PAGE_ROWS).min(PAGE_ROWS) as u32;
        let lookup = RecordBatch::try_from_iter_with_nullable([
            ("min", pick(&bounds, pages.clone().map(|page| 2 * page))?, true),
            ("max", pick(&bounds, pages.clone().map(|page| 2 * page + 1))?, true),
            ("null_count", Arc::new(UInt32Array::from_iter_values(pages.clone().map(nulls))) as ArrayRef, false),
            ("page_idx", Arc::new(UInt32Array::from_iter_values(pages)), false),
        ])?;
        let write_lookup = async {
            let mut file = create_file(&self.store, &self.folder.join(LOOKUP_FILE), lookup.schema_ref()).await?;
            file.write(&lookup).await?;
            file.add_metadata(PAGE_ROWS_KEY, PAGE_ROWS.to_string());
            file.add_metadata(PARTITIONED_KEY, false.to_string());
            if let Some(extra) = extra {
                let buffer = file.add_global_buffer(extra).await?;
                file.add_metadata(EXTRA_KEY, buffer.to_string());
            }
            file.finish().await
        };
        let (page_bytes, lookup_bytes) = futures::try_join!(self.pages.finish(), write_lookup)?;
        let file = |(name, size_bytes): (&str, u64)| IndexFile { path: name.into(), size_bytes };
        Ok([(PAGES_FILE, page_bytes), (LOOKUP_FILE, lookup_bytes)].map(file).into())
    }
}

async fn create_file(store: &Store, path: &Path, schema: &Schema) -> Result<FileWriter> {
    FileWriter::create(store, path, schema.try_into()?, FileVersion::V2_0).await
}

fn pick(values: &ArrayRef, positions: impl Iterator<Item = u32>) -> Result<ArrayRef> {
    Ok(take(values, &UInt32Array::from_iter_values(positions), None)?)
}
