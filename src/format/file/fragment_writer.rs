//! Writes rows as a fragment of one data file.

use std::num::NonZero;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, RecordBatch, make_array};
use lance_core::datatypes::Schema;
use lance_table::format::{DataFile, Fragment};
use object_store::path::Path;

use super::{FileVersion, FileWriter, data_path};
use crate::error::Result;
use crate::format::blob;
use crate::runtime;
use crate::store::Store;

pub struct FragmentWriter {
    writer: FileWriter,
    file: DataFile,
    rows: usize,
    /// For each column.
    is_blob: Vec<bool>,
}

impl FragmentWriter {
    /// Starts a new data file in the dataset at `root`. `schema` has the dataset's field ids.
    pub async fn create(store: &Store, root: &Path, schema: &Schema, version: FileVersion) -> Result<Self> {
        Self::named(store, root, format!("{}.lance", runtime::new_id().simple()), schema, version).await
    }

    /// Like `create`, under a file name that has never been used.
    pub async fn named(
        store: &Store,
        root: &Path,
        name: String,
        schema: &Schema,
        version: FileVersion,
    ) -> Result<Self> {
        let (fields, columns) = lance_file::versions::data_file_columns(version, schema);
        let file = DataFile::new(name, fields, columns, version, None, None);
        let writer = FileWriter::create(store, &data_path(root, &file), schema.clone(), version).await?;
        Ok(Self { writer, file, rows: 0, is_blob: schema.fields.iter().map(|field| field.is_blob()).collect() })
    }

    /// Takes a batch of any size, with its columns in the schema's order.
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.write_columns(batch.columns()).await
    }

    pub async fn write_columns(&mut self, columns: &[ArrayRef]) -> Result<()> {
        for (position, column) in columns.iter().enumerate() {
            let column = if self.is_blob[position] { blob::prepared(column)? } else { without_hidden_nulls(column)? };
            self.writer.write_column(position, &column).await?;
        }
        self.rows += columns.first().map_or(0, |column| column.len());
        Ok(())
    }

    /// The file is durable when this returns. The fragment's id is 0.
    pub async fn finish(mut self) -> Result<Fragment> {
        self.file.file_size_bytes = NonZero::new(self.writer.finish().await?).into();
        Ok(Fragment { files: vec![self.file], ..Fragment::new(0).with_physical_rows(self.rows) })
    }
}

/// The items of a null vector are often null too. One such row would make Lance store a validity
/// bit for every item of its page.
pub(in crate::format) fn without_hidden_nulls(column: &ArrayRef) -> Result<ArrayRef> {
    if let Some(vectors) = column.as_fixed_size_list_opt()
        && vectors.value_type().is_primitive()
        && let (Some(rows), Some(items)) = (vectors.nulls(), vectors.values().nulls())
        && rows.expand(vectors.value_length() as usize).contains(items)
    {
        let (field, width, items, rows) = vectors.clone().into_parts();
        let items = make_array(items.to_data().into_builder().nulls(None).build()?);
        return Ok(Arc::new(FixedSizeListArray::try_new(field, width, items, rows)?));
    }
    Ok(column.clone())
}
