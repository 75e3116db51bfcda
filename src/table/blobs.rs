//! Moves the values of blob columns into objects of their own before their rows are logged, and reads them back.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::buffer::Buffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt64Type};
use bytes::Bytes;
use bytesize::ByteSize;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use ring::digest::{SHA256, digest};

use super::{Change, Table};
use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::format::blob::{self, BlobWriter, MAX_BLOB_BYTES};
use crate::format::dataset::layout;
use crate::maintenance::Lease;
use crate::runtime::compute_if_large;
use crate::schema::{Blob, Descriptor, TableSchema};
use crate::shard::BlobHashes;

const PARALLEL_CHECKS: usize = 16;

/// What must be in the store before some rows may be logged.
#[derive(Default)]
pub(super) struct Blobs {
    /// The object for the values that came with the rows.
    uri: Option<String>,
    values: Vec<(Blob, Buffer)>,
    bytes: u64,
    /// The objects that the rows refer to, and how many bytes each must have.
    referred: BTreeMap<String, u64>,
}

/// A value on its way into the store. Dropping it leaves nothing there.
pub struct Upload {
    uri: String,
    writer: BlobWriter,
    lease: Lease,
    _memory: Reservation,
}

/// Fails if a write of these rows would be refused for not fitting.
pub(super) fn check_rows(schema: &TableSchema, rows: &RecordBatch) -> Result<()> {
    schema.conform_rows(&Blobs::default().take_from(schema, rows.clone())?).map(drop)
}

impl Blobs {
    /// Gives `rows` with descriptors in place of the values of their blob columns.
    pub fn take_from(&mut self, schema: &TableSchema, rows: RecordBatch) -> Result<RecordBatch> {
        let is_blob = |name: &str| schema.blob_columns().iter().any(|&column| schema.field(column).name() == name);
        if schema.blob_columns().is_empty() || rows.num_columns() == 0 {
            return Ok(rows);
        }
        let mut columns = Vec::new();
        for (field, column) in rows.schema_ref().fields().iter().zip(rows.columns()) {
            let named = |reason| Error::Invalid(format!("column '{}': {reason}", field.name()));
            let column = if is_blob(field.name()) { self.describe(column).map_err(named)? } else { column.clone() };
            columns.push((field.name(), column));
        }
        Ok(RecordBatch::try_from_iter(columns)?)
    }

    /// A value is bytes, or a struct with either bytes in `data` or the fields of a descriptor.
    fn describe(&mut self, given: &ArrayRef) -> Result<ArrayRef, String> {
        use DataType::{Binary, BinaryView, LargeBinary, Null, Struct, UInt64, Utf8};
        let is_bytes = |column: &ArrayRef| matches!(column.data_type(), Binary | LargeBinary | BinaryView);
        let part = |name, data_type| match given.as_struct_opt().and_then(|given| given.column_by_name(name)) {
            Some(part) => cast(part, data_type).map_err(|error| format!("its field '{name}' does not fit: {error}")),
            None => Ok(new_null_array(data_type, given.len())),
        };
        let data = match given.data_type() {
            _ if is_bytes(given) => cast(given, &LargeBinary).map_err(|error| error.to_string())?,
            Struct(_) | Null => part("data", &LargeBinary)?,
            _ if given.logical_null_count() == given.len() => part("data", &LargeBinary)?,
            other => return Err(format!("a blob is bytes or the descriptor of a stored one, not {other}")),
        };
        let (data, uris) = (data.as_binary::<i64>(), part("blob_uri", &Utf8)?);
        let (positions, sizes) = (part("position", &UInt64)?, part("size", &UInt64)?);
        let (positions, sizes) = (positions.as_primitive::<UInt64Type>(), sizes.as_primitive::<UInt64Type>());
        let (all, nulls) = (data.values(), given.logical_nulls());

        let mut descriptors = Vec::with_capacity(given.len());
        for row in 0..given.len() {
            let blob = if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                None
            } else if data.is_valid(row) {
                let ends = &data.value_offsets()[row..];
                Some(self.pack(all.slice_with_length(ends[0] as usize, (ends[1] - ends[0]) as usize)))
            } else if uris.is_valid(row) && positions.is_valid(row) && sizes.is_valid(row) {
                let uri = uris.as_string::<i32>().value(row).to_owned();
                let blob = Blob { uri, position: positions.value(row), size: sizes.value(row) };
                blob.check().map_err(|error| format!("row {row}: {error}"))?;
                let end = self.referred.entry(blob.uri.clone()).or_default();
                *end = (blob.position + blob.size).max(*end);
                Some(blob)
            } else {
                return Err(format!(
                    "row {row} has neither bytes nor a stored blob's descriptor; a node fetches no URI"
                ));
            };
            descriptors.push(blob.map(Descriptor::managed));
        }
        Ok(Descriptor::column(&descriptors))
    }

    fn pack(&mut self, value: Buffer) -> Blob {
        let uri = self.uri.get_or_insert_with(layout::new_blob).clone();
        let blob = Blob { uri, position: self.bytes, size: value.len() as u64 };
        self.bytes += blob.size;
        self.values.push((blob.clone(), value));
        blob
    }

    /// Of the values that came with the rows.
    pub async fn hashes(&self) -> Result<BlobHashes> {
        let hash = |(blob, value): (Blob, Buffer)| {
            (blob, *digest(&SHA256, &value).as_ref().first_chunk().expect("a digest has 32 bytes"))
        };
        let values = self.values.clone();
        compute_if_large(self.bytes as usize, move || Ok(values.into_iter().map(hash).collect())).await
    }

    /// One of the stored objects that the rows refer to, if they do.
    pub fn any_referred(&self) -> Option<&String> {
        self.referred.keys().next()
    }

    pub fn is_empty(&self) -> bool {
        self.uri.is_none() && self.referred.is_empty()
    }
}

impl Table {
    /// Makes the blobs durable. The leases keep them from cleanup, and are to be settled once the rows are applied.
    pub(super) async fn store_blobs(&self, blobs: Blobs) -> Result<Vec<Lease>> {
        let (base, leases) = (self.shards.base(), &self.seat.holds.leases);
        let (store, root) = (base.dataset().store(), base.dataset().root());
        let mut held = Vec::from_iter(self.hold_referred(blobs.referred).await?);
        if let Some(uri) = blobs.uri {
            let _memory = self.budget.reserve(blob::WRITER_BYTES.min(blobs.bytes as usize));
            let lease = leases.on_new(uri.clone());
            let mut writer = BlobWriter::create(store, root, &uri).await?;
            for (_, value) in &blobs.values {
                writer.write(value).await?;
            }
            writer.finish().await?;
            held.push(lease.lingering());
        }
        Ok(held)
    }

    /// Fails if a write of these rows would be refused, and writes nothing.
    pub async fn check_upsert(self: Arc<Self>, rows: RecordBatch) -> Result<()> {
        let table = self.clone();
        let routed = compute_if_large(rows.get_array_memory_size(), move || table.route(Change::Upsert(rows))).await?;
        self.hold_referred(routed.blobs.referred).await.map(drop)
    }

    /// Checks that each object has so many bytes, and keeps it from cleanup.
    async fn hold_referred(&self, referred: BTreeMap<String, u64>) -> Result<Option<Lease>> {
        if referred.is_empty() {
            return Ok(None);
        }
        let (base, lease) =
            (self.shards.base(), self.seat.holds.leases.on_stored(referred.keys().cloned().collect()).await);
        let (store, root) = (base.dataset().store(), base.dataset().root());
        let check = |(uri, end): (String, u64)| async move {
            match blob::stored_bytes(store, root, &uri).await? {
                Some(bytes) if end <= bytes => Ok(()),
                Some(bytes) => Err(Error::Invalid(format!("{uri} has {bytes} bytes, and not {end}"))),
                None => Err(Error::Invalid(format!("this table has no blob {uri}, or no longer; upload it again"))),
            }
        };
        stream::iter(referred).map(check).buffered(PARALLEL_CHECKS).try_collect::<()>().await?;
        Ok(Some(lease.lingering()))
    }

    /// Starts a value that is too large to send with its row, and has at least `size` bytes. Waits while the node is
    /// short of memory.
    pub async fn upload_blob(self: Arc<Self>, size: u64) -> Result<Upload> {
        check_blob_size(size)?;
        if self.schema().blob_columns().is_empty() {
            return Err(Error::Invalid(format!("table '{}' has no blob column", self.name)));
        }
        self.budget.room().await;
        let (base, uri, _memory) = (self.shards.base(), layout::new_blob(), self.budget.reserve(blob::WRITER_BYTES));
        let lease = self.seat.holds.leases.on_new(uri.clone());
        let writer = BlobWriter::create(base.dataset().store(), base.dataset().root(), &uri).await?;
        Ok(Upload { uri, writer, lease, _memory })
    }

    /// The bytes of a blob, or of any range of it.
    pub async fn read_blob(self: Arc<Self>, blob: Blob) -> Result<BoxStream<'static, Result<Bytes>>> {
        let (base, lease) = (self.shards.base(), self.seat.holds.leases.on_stored(vec![blob.uri.clone()]).await);
        let held = (lease, self.budget.reserve(blob::READER_BYTES.min(blob.size as usize)));
        let parts = blob::read(base.dataset().store(), base.dataset().root(), &blob).await?;
        let holding = move |part| {
            let _held = &held;
            part
        };
        Ok(parts.map(holding).boxed())
    }
}

impl Upload {
    pub fn size(&self) -> u64 {
        self.writer.size()
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        check_blob_size(self.size() + bytes.len() as u64)?;
        self.writer.write(bytes).await
    }

    /// The blob is durable, and waits an hour for a row that refers to it.
    pub async fn finish(self) -> Result<Blob> {
        let blob = Blob { position: 0, size: self.size(), uri: self.uri };
        self.writer.finish().await?;
        drop(self.lease.lingering());
        Ok(blob)
    }
}

fn check_blob_size(bytes: u64) -> Result<()> {
    if bytes > MAX_BLOB_BYTES {
        let limit = ByteSize(MAX_BLOB_BYTES);
        return Err(Error::TooLarge(format!("a blob is limited to {limit}, and this one has {bytes} bytes or more")));
    }
    Ok(())
}
