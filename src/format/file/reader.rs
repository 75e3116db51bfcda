//! Reads rows of a Lance file with Lance's decoders.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::error::ArrowError;
use bytes::Bytes;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use lance_arrow::deepcopy::deep_copy_array_sliced;
use lance_core::cache::LanceCache;
use lance_core::datatypes::{BLOB_V2_DESC_LANCE_FIELD, Schema};
use lance_core::deepsize::DeepSizeOf;
use lance_encoding::decoder::{
    ColumnInfo, DecoderConfig, FilterExpression, RequestedRows, SchedulerDecoderConfig, schedule_and_decode,
};
use lance_file::reader::{CachedFileMetadata, ReaderProjection};
use lance_file::versions::reader_projection_from_column_names;
use lance_io::scheduler::{ScanScheduler, SchedulerConfig};
use object_store::path::Path;

use super::blocks::{page_bytes, page_ends};
use super::lent::Lent;
use super::plain::PlainRows;
use super::source::{Opened, Source};
use super::{FileVersion, lance_store};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::store::Store;

/// A stream reads ahead in steps of about this many stored bytes, however small its batches are.
const STEP_BYTES: u64 = 2 << 20;
/// And of no more rows than this, unless a batch has, since stored bytes can stand for many more.
const STEP_ROWS: u64 = 1 << 16;
const INLINE_ROWS: u64 = 1 << 14;

struct Metadata(CachedFileMetadata, Opened);

impl Cached for Metadata {
    fn bytes(&self) -> usize {
        self.0.deep_size_of()
    }
}

#[derive(Clone)]
pub struct FileReader {
    source: Arc<Source>,
    metadata: Arc<Metadata>,
}

impl FileReader {
    /// Cheap when warm: the file's metadata is kept in the cache.
    pub async fn open(store: &Store, path: &Path) -> Result<Self> {
        Self::over(&Source::new(store, path)).await
    }

    pub(super) async fn over(source: &Arc<Source>) -> Result<Self> {
        let metadata = source.store.cache().get_or_load(&source.path, 0, || read_metadata(source).boxed()).await?;
        source.set_opened(&metadata.1);
        Ok(Self { source: source.clone(), metadata })
    }

    pub fn path(&self) -> &Path {
        &self.source.path
    }

    pub fn rows(&self) -> u64 {
        self.metadata.0.num_rows
    }

    pub fn version(&self) -> FileVersion {
        self.metadata.0.version
    }

    /// With field ids, and the file's metadata in `.metadata`.
    pub fn schema(&self) -> &Arc<Schema> {
        &self.metadata.0.file_schema
    }

    pub async fn global_buffer(&self, index: u32) -> Result<Bytes> {
        if let Some(bytes) = self.metadata.0.retained_global_buffers.get(&index) {
            return Ok(bytes.clone());
        }
        let buffer = self.metadata.0.file_buffers.get(index as usize);
        let buffer = buffer.ok_or_else(|| Error::damaged(self.path(), format!("it has no global buffer {index}")))?;
        self.source.read(buffer.position..buffer.position.saturating_add(buffer.size)).await
    }

    /// Top-level columns by name, uncached. The batch owns its buffers and no more.
    pub async fn read(&self, rows: Range<u64>, columns: &[&str]) -> Result<RecordBatch> {
        let batch = self.decode(&self.project(columns)?, vec![rows]).await?;
        let columns = batch.columns().iter().map(|column| detach(column)).collect();
        Ok(RecordBatch::try_new(batch.schema(), columns)?)
    }

    /// Every batch but the last has `batch_rows` rows. Batches may share their buffers.
    pub async fn stream(
        &self,
        rows: Range<u64>,
        columns: &[&str],
        batch_rows: u32,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let (file, projection, batch_rows) = (self.clone(), self.project(columns)?, batch_rows.max(1) as usize);
        let bytes: u64 = self.columns(&projection)?.iter().flat_map(|column| &*column.page_infos).map(page_bytes).sum();
        let step = (STEP_BYTES * self.rows() / bytes.max(1)).min(STEP_ROWS);
        let step = (step as usize / batch_rows).max(1) * batch_rows;
        let steps = stream::iter(rows.clone().step_by(step)).map(move |start| {
            let (file, projection, rows) = (file.clone(), projection.clone(), start..rows.end.min(start + step as u64));
            async move { file.decode(&projection, vec![rows]).await }
        });
        let split = move |step: RecordBatch| {
            let starts = stream::iter((0..step.num_rows()).step_by(batch_rows));
            starts.map(move |start| Ok(step.slice(start, batch_rows.min(step.num_rows() - start))))
        };
        Ok(steps.buffered(2).map_ok(split).try_flatten().boxed())
    }

    /// A column whose rows are `width` bytes each, if the file is local and holds them as they are.
    pub fn plain_rows(&self, column: &str, width: usize) -> Result<Option<PlainRows>> {
        let columns = self.columns(&self.project(&[column])?)?;
        let ([column], FileVersion::V2_0, true) = (&columns[..], self.version(), self.source.is_local()) else {
            return Ok(None);
        };
        let (mut pages, mut first) = (Vec::new(), 0);
        for page in column.page_infos.iter() {
            match *page.buffer_offsets_and_sizes {
                [(position, bytes)] if bytes == page.num_rows * width as u64 => pages.push((first, position)),
                _ => return Ok(None),
            }
            first += page.num_rows;
        }
        Ok((first == self.rows()).then(|| PlainRows { source: self.source.clone(), pages }))
    }

    fn project(&self, columns: &[&str]) -> Result<ReaderProjection> {
        reader_projection_from_column_names(self.version(), self.schema(), columns)
            .map_err(|error| Error::damaged(self.path(), error))
    }

    /// The physical columns behind a projection.
    pub(super) fn columns(&self, projection: &ReaderProjection) -> Result<Vec<&ColumnInfo>> {
        let column = |&index: &u32| match self.metadata.0.column_infos.get(index as usize) {
            Some(column) => Ok(column.as_ref()),
            None => Err(Error::damaged(self.path(), format!("it has no column {index}"))),
        };
        projection.column_indices.iter().map(column).collect()
    }

    /// `ranges` ascend and do not overlap. The batch may hold on to larger buffers than it shows.
    pub(super) async fn decode(&self, projection: &ReaderProjection, ranges: Vec<Range<u64>>) -> Result<RecordBatch> {
        if let Some(range) = ranges.iter().find(|range| range.start > range.end || range.end > self.rows()) {
            return Err(Error::damaged(self.path(), format!("it has {} rows, and not rows {range:?}", self.rows())));
        }
        if !projection.schema.fields_pre_order().any(|field| field.logical_type.is_struct()) {
            return self.decode_together(projection, ranges).await;
        }
        // Lance 14 miscounts the nulls of structs when it joins a page that has some to one that has none.
        let pages = self.columns(projection)?.into_iter().flat_map(|leaf| page_ends(leaf, self.rows() as u32));
        let ends: BTreeSet<u64> = pages.map(|(end, _)| end.into()).collect();
        let parts = cut(&ranges, ends).map(|ranges| self.decode_together(projection, ranges));
        Ok(joined(projection, try_join_all(parts).await?)?)
    }

    async fn decode_together(&self, projection: &ReaderProjection, ranges: Vec<Range<u64>>) -> Result<RecordBatch> {
        let lent = Arc::new(Lent::new(&self.source, self.metadata.0.file_size_bytes, Bytes::new()));
        let config = SchedulerDecoderConfig {
            decoder_plugins: Arc::default(),
            batch_size: u32::MAX,
            io: lent.clone(),
            cache: Arc::new(LanceCache::with_backend(lent.clone())),
            decoder_config: DecoderConfig { inline_scheduling: Some(true), ..DecoderConfig::default() },
            batch_size_bytes: None,
        };
        let wanted: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        // Lance decodes ranges on another task and indices on this one, and the hop costs more than a small read.
        let rows = match wanted {
            ..=INLINE_ROWS => RequestedRows::Indices(ranges.into_iter().flatten().collect()),
            _ => RequestedRows::Ranges(ranges),
        };
        let decode = async {
            let columns = self.metadata.0.column_infos.clone();
            let ReaderProjection { schema, column_indices } = projection.clone();
            let tasks =
                schedule_and_decode(columns, rows, FilterExpression::no_filter(), column_indices, schema, config);
            Ok(joined(projection, tasks.await?.then(|batch| batch.task).try_collect().await?)?)
        };
        let batch = lent.run(decode.boxed()).await?;
        // Lance gives what it finds when a column is not of the type that the manifest says.
        if batch.num_rows() as u64 != wanted {
            return Err(Error::damaged(self.path(), format!("{wanted} of its rows decode to {}", batch.num_rows())));
        }
        Ok(batch)
    }
}

/// The parts of some ascending ranges that lie between one end and the next, where there are any.
fn cut(ranges: &[Range<u64>], ends: BTreeSet<u64>) -> impl Iterator<Item = Vec<Range<u64>>> {
    let mut next = 0;
    let part = move |end: u64| {
        let start = std::mem::replace(&mut next, end);
        let from_start = ranges[ranges.partition_point(|range| range.end <= start)..].iter();
        let inside = from_start.take_while(|range| range.start < end);
        inside.map(|range| range.start.max(start)..range.end.min(end)).filter(|range| !range.is_empty()).collect()
    };
    ends.into_iter().chain([u64::MAX]).map(part).filter(|part: &Vec<_>| !part.is_empty())
}

fn joined(projection: &ReaderProjection, mut batches: Vec<RecordBatch>) -> Result<RecordBatch, ArrowError> {
    match &batches[..] {
        [] => Ok(RecordBatch::new_empty(Arc::new(projection.schema.as_ref().into()))),
        [_] => Ok(batches.remove(0)),
        [first, ..] => concat_batches(first.schema_ref(), &batches),
    }
}

async fn read_metadata(source: &Arc<Source>) -> Result<Metadata> {
    let (opened, end) = source.read_end().await?;
    let lent = Lent::new(source, opened.extent.bytes, end);
    let store = lance_store(&source.store);
    let config = SchedulerConfig::max_bandwidth(&store).with_lite_scheduler();
    let scheduler = ScanScheduler::new(store, config).open_reader(Arc::new(lent.clone()));
    let mut metadata = lent.run(lance_file::reader::FileReader::read_all_metadata(&scheduler).boxed()).await?;
    // These repeat `column_infos`, undecoded.
    metadata.column_metadatas = Vec::new();
    // Lance 14 stores the fields of a blob's descriptor with no ids, so they read back as columns, and shift the later ones.
    if metadata.file_schema.fields.iter().any(|field| field.is_blob()) {
        let fields = &mut Arc::make_mut(&mut metadata.file_schema).fields;
        fields.retain(|field| field.id != -1);
        for field in fields.iter_mut().filter(|field| field.is_blob() && field.is_packed_struct()) {
            field.children = BLOB_V2_DESC_LANCE_FIELD.children.clone();
        }
    }
    Ok(Metadata(metadata, opened))
}

/// A copy that holds no memory beyond its own values.
pub(super) fn detach(array: &dyn Array) -> ArrayRef {
    let mut copy = deep_copy_array_sliced(array);
    copy.shrink_to_fit();
    copy
}
