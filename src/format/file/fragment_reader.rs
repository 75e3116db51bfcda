//! Reads a fragment's rows, deleted or not, in the columns that the table has now.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, make_array, new_null_array};
use arrow::datatypes::DataType;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use lance_core::datatypes::{Field, Schema};
use lance_file::versions::reader_projection_from_field_ids;
use lance_table::format::{DataFile, Fragment};
use object_store::path::Path;
use tokio::sync::OnceCell;

use super::blocks::width;
use super::column::{Column, Reuse};
use super::reader::detach;
use super::source::Source;
use super::{FileReader, FileVersion, data_path};
use crate::error::{Error, Result};
use crate::format::blob;
use crate::index::Bits;
use crate::schema::{FieldId, TableSchema};
use crate::store::Store;

/// A scan's chunk holds about this much of one column at most, and twice as much of them all.
const CHUNK_BYTES: usize = 3 << 20;
const CHUNK_ROWS: usize = 1 << 15;
/// Chunks that are asked of a bucket at a time, to hide its latency.
const REMOTE_CHUNKS: usize = 3;

/// A top-level column. It has no parts if it is newer than the fragment, and several if a nested field is.
struct Parts {
    data_type: DataType,
    parts: Vec<Column>,
    /// The file that holds it, if it is a blob column.
    blobs: Option<DataFile>,
}

pub struct FragmentReader {
    rows: u32,
    files: Vec<(DataFile, Arc<Source>)>,
    schema: Arc<Schema>,
    /// One for each of the schema's top-level fields, opened when first read.
    columns: Vec<OnceCell<Parts>>,
}

impl FragmentReader {
    /// Refuses a fragment that uses a feature of Lance which Pennon lacks. Reads nothing yet.
    pub fn new(store: &Store, root: &Path, fragment: &Fragment, schema: &Arc<Schema>) -> Result<Self> {
        let refuse = |reason| Error::Invalid(format!("cannot read fragment {} of {root}: {reason}", fragment.id));
        let is_readable = |file: &DataFile| file.file_version().is_ok_and(|version| version != FileVersion::V1);
        let Some(rows) = fragment.physical_rows.filter(|_| fragment.files.iter().all(is_readable)) else {
            return Err(refuse("its file format is not one of 2.0 to 2.3; copy the table with Lance"));
        };
        if fragment.files.iter().any(|file| file.base_id.is_some()) {
            return Err(refuse("its files lie outside the table, as a shallow clone's do; copy the table with Lance"));
        }
        if !fragment.overlays.is_empty() {
            return Err(refuse("it has overlay files; compact the table with Lance"));
        }
        Ok(Self {
            rows: rows as u32,
            files: fragment
                .files
                .iter()
                .map(|file| (file.clone(), Source::new(store, &data_path(root, file))))
                .collect(),
            schema: schema.clone(),
            columns: schema.fields.iter().map(|_| OnceCell::new()).collect(),
        })
    }

    /// Reads a data file of the dataset at `root` with no manifest. It was written with the schema `declared`.
    pub fn of_file(store: &Store, root: &Path, file: &FileReader, declared: &Schema) -> Result<Self> {
        let (fields, columns) = lance_file::versions::data_file_columns(file.version(), declared);
        let data =
            DataFile::new(file.path().filename().unwrap_or_default(), fields, columns, file.version(), None, None);
        let fragment = Fragment { files: vec![data], ..Fragment::new(0).with_physical_rows(file.rows() as usize) };
        Self::new(store, root, &fragment, TableSchema::new(declared.clone(), Vec::new()).unloaded())
    }

    /// One array for each column. `rows` are in strictly ascending order.
    pub async fn take(&self, rows: &[u32], columns: &[FieldId], reuse: Reuse) -> Result<Vec<ArrayRef>> {
        self.check(rows)?;
        let mut arrays = Vec::with_capacity(columns.len());
        let mut loads = Vec::new();
        for (position, &id) in columns.iter().enumerate() {
            let whole = self.cell(id).1.get().and_then(Parts::whole).filter(|_| !rows.is_empty());
            match whole.map(|column| column.read_now(rows)).transpose()?.flatten() {
                Some(array) => arrays.push(array),
                None => loads.push(
                    async move {
                        let array = match whole {
                            Some(column) => column.load(rows, reuse).await?,
                            None => self.column(id).await?.read(rows, reuse).await?,
                        };
                        Ok::<_, Error>((position, array))
                    }
                    .boxed(),
                ),
            }
        }
        for (position, array) in try_join_all(loads).await? {
            arrays.insert(position, array);
        }
        Ok(arrays)
    }

    /// Gives the rows in ascending order and in chunks of a few MiB, each with one array for each column.
    pub fn scan(
        self: Arc<Self>,
        rows: Arc<Bits>,
        columns: Vec<FieldId>,
        reuse: Reuse,
    ) -> BoxStream<'static, Result<(Vec<u32>, Vec<ArrayRef>)>> {
        let in_flight = if self.files.iter().all(|(_, source)| source.is_local()) { 1 } else { REMOTE_CHUNKS };
        let columns: Arc<[FieldId]> = columns.into();
        let cutter = Cutter { fragment: self.clone(), rows, columns: columns.clone(), next_word: 0, ahead: Vec::new() };
        let chunks =
            stream::try_unfold(cutter, |mut cutter| async { Ok(cutter.next().await?.map(|rows| (rows, cutter))) });
        let read = move |rows: Vec<u32>| {
            let (fragment, columns) = (self.clone(), columns.clone());
            async move { fragment.take(&rows, &columns, reuse).await.map(|arrays| (rows, arrays)) }
        };
        chunks.map_ok(read).try_buffered(in_flight).boxed()
    }

    /// An index can name a row that is not there only if it is damaged.
    fn check(&self, rows: &[u32]) -> Result<()> {
        match rows.last() {
            Some(row) if *row >= self.rows => {
                let file = self.files.first().map(|(_, source)| source.path.as_ref()).unwrap_or_default();
                Err(Error::damaged(format!("an index of {file}"), format!("it names row {row} of {}", self.rows)))
            }
            _ => Ok(()),
        }
    }

    fn cell(&self, id: FieldId) -> (&Field, &OnceCell<Parts>) {
        self.schema
            .fields
            .iter()
            .zip(&self.columns)
            .find(|(field, _)| field.id == id)
            .expect("the id comes from this schema")
    }

    async fn column(&self, id: FieldId) -> Result<&Parts> {
        let (field, cell) = self.cell(id);
        cell.get_or_try_init(|| self.open(field).boxed()).await
    }

    async fn open(&self, field: &Field) -> Result<Parts> {
        // A deleted row may be null in a column that allows no nulls.
        let mut field = Field { nullable: true, ..field.clone() };
        // A blob column is read as its descriptors.
        field.unloaded_mut();
        let wanted = Schema { fields: vec![field.clone()], metadata: Default::default() };
        let (mut parts, mut blobs) = (Vec::new(), None);
        for (data_file, source) in &self.files {
            let stored = data_file.schema(&wanted);
            if stored.fields.is_empty() {
                continue;
            }
            blobs = field.is_blob().then(|| data_file.clone());
            let file = FileReader::over(source).await?;
            if file.rows() != u64::from(self.rows) {
                let reason = format!("it has {} rows, and the manifest says {}", file.rows(), self.rows);
                return Err(Error::damaged(file.path(), reason));
            }
            let columns = data_file.fields.iter().zip(&*data_file.column_indices);
            let columns: BTreeMap<u32, u32> =
                columns.filter_map(|(&id, &column)| Some((id.try_into().ok()?, column.try_into().ok()?))).collect();
            parts.push(Column::new(
                source,
                &file,
                reader_projection_from_field_ids(file.version(), &stored, &columns)?,
            )?);
        }
        Ok(Parts { data_type: field.data_type(), parts, blobs })
    }
}

impl Parts {
    fn whole(&self) -> Option<&Column> {
        self.parts.first().filter(|part| part.data_type == self.data_type && self.blobs.is_none())
    }

    async fn read(&self, rows: &[u32], reuse: Reuse) -> Result<ArrayRef> {
        if rows.is_empty() || self.parts.is_empty() {
            return Ok(new_null_array(&self.data_type, rows.len()));
        }
        let mut parts = Vec::new();
        for part in &self.parts {
            let array = match part.read_now(rows)? {
                Some(array) => array,
                None => part.load(rows, reuse).await?,
            };
            if let Some(file) = &self.blobs {
                return Ok(blob::portable(&array, file));
            } else if self.whole().is_some() {
                return Ok(array);
            }
            // Copies start at offset 0, so the items of their lists line up.
            parts.push(detach(&array).to_data());
        }
        Ok(make_array(assemble(&self.data_type, &parts.iter().collect::<Vec<_>>(), rows.len())?))
    }
}

/// Puts a nested column together from parts that each have some of its fields. A field that none has is null.
fn assemble(data_type: &DataType, parts: &[&ArrayData], len: usize) -> Result<ArrayData> {
    let Some(&first) = parts.first() else { return Ok(ArrayData::new_null(data_type, len)) };
    let children = match data_type {
        DataType::Struct(fields) => {
            let child = |field: &Arc<arrow::datatypes::Field>| {
                let children = parts.iter().filter_map(|part| match part.data_type() {
                    DataType::Struct(fields) => Some(&part.child_data()[fields.find(field.name())?.0]),
                    _ => None,
                });
                assemble(field.data_type(), &children.collect::<Vec<_>>(), len)
            };
            fields.iter().map(child).collect::<Result<_>>()?
        }
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::FixedSizeList(item, _)
        | DataType::Map(item, _) => {
            let items: Vec<_> = parts.iter().map(|part| &part.child_data()[0]).collect();
            vec![assemble(item.data_type(), &items, items[0].len())?]
        }
        _ => return Ok(first.clone()),
    };
    Ok(first.clone().into_builder().data_type(data_type.clone()).child_data(children).build()?)
}

/// Cuts the rows of a scan into chunks.
struct Cutter {
    fragment: Arc<FragmentReader>,
    rows: Arc<Bits>,
    columns: Arc<[FieldId]>,
    /// The rows of the words before this one have been read, or are in `ahead`.
    next_word: usize,
    ahead: Vec<u32>,
}

impl Cutter {
    async fn next(&mut self) -> Result<Option<Vec<u32>>> {
        // Cached and local rows are read without waiting, so nothing else here lets a caller stop the scan.
        tokio::task::yield_now().await;
        while self.ahead.len() < CHUNK_ROWS
            && let Some(&(mut word)) = self.rows.words().get(self.next_word)
        {
            let first = self.next_word as u32 * 64;
            self.ahead.extend((0..word.count_ones()).map(|_| {
                let row = first + word.trailing_zeros();
                word &= word - 1;
                row
            }));
            self.next_word += 1;
        }
        if self.ahead.is_empty() {
            return Ok(None);
        }
        self.fragment.check(&self.ahead)?;
        let column_bytes = CHUNK_BYTES.min(2 * CHUNK_BYTES / self.columns.len().max(1));
        let mut count = self.ahead.len();
        for &id in &*self.columns {
            let column = self.fragment.column(id).await?;
            // Null vectors take as much room as any.
            count = count.min((column_bytes / width(&column.data_type).unwrap_or(1).max(1)).max(1));
            count =
                column.parts.iter().fold(count, |count, part| part.blocks.fitting(&self.ahead[..count], column_bytes));
        }
        Ok(Some(self.ahead.drain(..count).collect()))
    }
}
