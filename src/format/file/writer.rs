//! Writes a Lance file in bounded memory, in pages of even size however the rows arrive.

use arrow::array::{Array, ArrayRef, AsArray, GenericListArray, OffsetSizeTrait, RecordBatch};
use arrow::compute::concat;
use arrow::datatypes::DataType;
use bytes::Bytes;
use lance_core::datatypes::Schema;
use lance_file::writer::FileWriterOptions;
use lance_io::object_writer::ObjectWriter;
use object_store::path::Path;

use super::checksum::Checksummed;
use super::{FileVersion, lance_store};
use crate::error::{Error, Result};
use crate::store::Store;

/// Larger pages compress no better, and fall out of the processor's cache while they are encoded.
const PAGE_BYTES: usize = 4 << 20;
/// What all columns together hold back. A wide table gets smaller pages.
const HELD_BYTES: usize = 32 << 20;
/// What an array costs besides its values.
const ARRAY_BYTES: usize = 128;

/// One column's next page.
struct Page {
    column: String,
    arrays: Vec<ArrayRef>,
    bytes: usize,
}

/// Dropping it before `finish` leaves nothing in the store.
pub struct FileWriter {
    file: lance_file::writer::FileWriter,
    pages: Vec<Page>,
    page_bytes: usize,
}

impl FileWriter {
    pub async fn create(store: &Store, path: &Path, schema: Schema, version: FileVersion) -> Result<Self> {
        let page = |column: &String| Page { column: column.clone(), arrays: Vec::new(), bytes: 0 };
        let pages: Vec<_> = schema.fields.iter().map(|field| page(&field.name)).collect();
        // Lance would size pages by the buffers behind the arrays, and all of a message's arrays
        // share one. So it is handed whole pages, and told to hold nothing back.
        let options =
            FileWriterOptions { data_cache_bytes: Some(0), keep_original_array: Some(true), max_page_bytes: None };
        let upload = Checksummed::new(ObjectWriter::new(&lance_store(store), path).await?);
        let file = lance_file::versions::create_writer(version, Box::new(upload), schema, options)?;
        Ok(Self { file, page_bytes: PAGE_BYTES.min(HELD_BYTES / pages.len().max(1)), pages })
    }

    /// Takes the file's columns from a batch of any size, by name.
    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        for column in 0..self.pages.len() {
            let name = &self.pages[column].column;
            let array =
                batch.column_by_name(name).ok_or_else(|| Error::internal(format!("no column '{name}' to write")))?;
            self.write_column(column, array).await?;
        }
        Ok(())
    }

    pub(super) async fn write_column(&mut self, column: usize, array: &ArrayRef) -> Result<()> {
        let bytes = value_bytes(array);
        let pieces = (bytes / self.page_bytes).max(1);
        let piece_rows = array.len().div_ceil(pieces).max(1);
        for start in (0..array.len()).step_by(piece_rows) {
            let page = &mut self.pages[column];
            page.arrays.push(array.slice(start, piece_rows.min(array.len() - start)));
            page.bytes += bytes / pieces + ARRAY_BYTES;
            if page.bytes >= self.page_bytes {
                self.write_page(column).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn write_page(&mut self, column: usize) -> Result<()> {
        let arrays = std::mem::take(&mut self.pages[column].arrays);
        self.pages[column].bytes = 0;
        if !arrays.is_empty() {
            let page = concat(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
            drop(arrays);
            self.file.write_column(column, page).await?;
        }
        Ok(())
    }

    pub fn add_metadata(&mut self, key: &str, value: String) {
        self.file.add_schema_metadata(key, value);
    }

    pub async fn add_global_buffer(&mut self, bytes: Bytes) -> Result<u32> {
        Ok(self.file.add_global_buffer(bytes).await?)
    }

    /// The file is durable when this returns its size.
    pub async fn finish(mut self) -> Result<u64> {
        for column in 0..self.pages.len() {
            self.write_page(column).await?;
        }
        Ok(self.file.finish().await?.size_bytes)
    }
}

/// About the size of the values that an array shows. Arrow's own count takes in all of a sliced list's items.
fn value_bytes(array: &dyn Array) -> usize {
    fn items<O: OffsetSizeTrait>(offsets: &[O], items: &dyn Array) -> usize {
        let (first, last) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
        size_of_val(offsets) + value_bytes(&items.slice(first, last - first))
    }
    fn list<O: OffsetSizeTrait>(list: &GenericListArray<O>) -> usize {
        items(list.offsets(), list.values())
    }
    match array.data_type() {
        DataType::List(_) => list(array.as_list::<i32>()),
        DataType::LargeList(_) => list(array.as_list::<i64>()),
        DataType::Map(..) => items(array.as_map().offsets(), array.as_map().entries()),
        DataType::FixedSizeList(..) => value_bytes(array.as_fixed_size_list().values()),
        DataType::Struct(_) => array.as_struct().columns().iter().map(|column| value_bytes(column)).sum(),
        _ => array.to_data().get_slice_memory_size().unwrap_or_else(|_| array.get_buffer_memory_size()),
    }
}
