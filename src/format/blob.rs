//! The objects that hold blobs, in Lance's Blob v2 layout.
//!
//! A descriptor names a range of an object, so Lance never reads what follows the values in one of ours:
//!
//! ```text
//! values | a CRC32 for each 64 KiB of them | MAGIC
//! ```

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StructArray, UInt32Array, new_null_array};
use arrow::datatypes::{DataType, UInt8Type, UInt32Type};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_core::datatypes::{BLOB_V2_PREPARED_FIELDS, BlobKind};
use lance_core::utils::blob::blob_path;
use lance_io::object_writer::ObjectWriter;
use lance_io::traits::Writer;
use lance_table::format::DataFile;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;

use super::dataset::layout::{self, BLOBS, DATA};
use super::file::{data_path, lance_store};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::schema::{Blob, Descriptor};
use crate::store::Store;

/// Of one value.
pub const MAX_BLOB_BYTES: u64 = 2 << 30;
const MAGIC: &[u8; 8] = b"PENNBLB1";
const BLOCK_BYTES: u64 = 64 << 10;
/// A multiple of a block, and under what a gRPC client takes in one message.
const READ_BYTES: u64 = 2 << 20;
const PARALLEL_READS: usize = 4;
/// What a read holds at a time.
pub const READER_BYTES: usize = READ_BYTES as usize * (PARALLEL_READS + 2);
/// The parts that a writer uploads at a time.
pub const WRITER_BYTES: usize = 55 << 20;

pub fn path(root: &Path, uri: &str) -> Path {
    uri.split('/').fold(root.clone(), Path::join)
}

fn is_ours(uri: &str) -> bool {
    uri.split_once('/').is_some_and(|(folder, name)| folder == BLOBS && layout::is_ours(folder, name))
}

/// Dropping it before `finish` leaves nothing in the store.
pub struct BlobWriter {
    upload: ObjectWriter,
    size: u64,
    block: crc32fast::Hasher,
    checksums: Vec<u8>,
}

impl BlobWriter {
    pub async fn create(store: &Store, root: &Path, uri: &str) -> Result<Self> {
        let upload = ObjectWriter::new(&lance_store(store), &path(root, uri)).await?;
        Ok(Self { upload, size: 0, block: crc32fast::Hasher::new(), checksums: Vec::new() })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let mut rest = bytes;
        while !rest.is_empty() {
            let part;
            (part, rest) = rest.split_at(rest.len().min((BLOCK_BYTES - self.size % BLOCK_BYTES) as usize));
            self.block.update(part);
            self.size += part.len() as u64;
            if self.size.is_multiple_of(BLOCK_BYTES) {
                self.checksums.extend(std::mem::take(&mut self.block).finalize().to_le_bytes());
            }
        }
        self.upload.write_all(bytes).await.map_err(failed)
    }

    /// The object is durable when this returns.
    pub async fn finish(mut self) -> Result<()> {
        if !self.size.is_multiple_of(BLOCK_BYTES) {
            self.checksums.extend(self.block.finalize().to_le_bytes());
        }
        self.checksums.extend(MAGIC);
        self.upload.write_all(&self.checksums).await.map_err(failed)?;
        Writer::shutdown(&mut self.upload).await?;
        Ok(())
    }
}

fn failed(error: std::io::Error) -> Error {
    Error::Unavailable(format!("the store failed to take a blob: {}", crate::secrets::scrub(error)))
}

/// How many of an object's bytes are values, or nothing if it is not there.
pub async fn stored_bytes(store: &Store, root: &Path, uri: &str) -> Result<Option<u64>> {
    let Some(size) = store.head(&path(root, uri)).await?.map(|found| found.size) else { return Ok(None) };
    let checked = size.saturating_sub(MAGIC.len() as u64);
    Ok(Some(if is_ours(uri) { checked.saturating_sub(4 * checked.div_ceil(BLOCK_BYTES + 4)) } else { size }))
}

/// What a read must know of an object. Another program's has no checksums.
struct Outline {
    bytes: u64,
    checksums: Option<Vec<u8>>,
}

impl Cached for Outline {
    fn bytes(&self) -> usize {
        self.checksums.as_ref().map_or(0, Vec::len)
    }
}

impl Outline {
    async fn read(store: &Store, root: &Path, uri: &str) -> Result<Self> {
        let gone = || Error::NotFound(format!("there is no blob {uri}: no row that is kept refers to it"));
        let bytes = stored_bytes(store, root, uri).await?.ok_or_else(gone)?;
        if !is_ours(uri) {
            return Ok(Self { bytes, checksums: None });
        }
        let (path, table_bytes) = (path(root, uri), 4 * bytes.div_ceil(BLOCK_BYTES));
        let (end, _) = store.get_end(&path, table_bytes + MAGIC.len() as u64).await?;
        let checksums = end.strip_suffix(MAGIC).filter(|checksums| checksums.len() as u64 == table_bytes);
        let checksums = checksums.ok_or_else(|| Error::damaged(&path, "it does not end as a blob of ours does"))?;
        Ok(Self { bytes, checksums: Some(checksums.to_vec()) })
    }

    /// `wanted` does not cross a multiple of `READ_BYTES`.
    async fn get(&self, store: &Store, path: &Path, wanted: Range<u64>) -> Result<Bytes> {
        let Some(checksums) = &self.checksums else { return Ok(store.objects().get_range(path, wanted).await?) };
        let start = wanted.start / BLOCK_BYTES * BLOCK_BYTES;
        let end = self.bytes.min(wanted.end.next_multiple_of(BLOCK_BYTES));
        let bytes = store.objects().get_range(path, start..end).await?;
        let mut blocks =
            bytes.chunks(BLOCK_BYTES as usize).zip(checksums.chunks(4).skip((start / BLOCK_BYTES) as usize));
        if bytes.len() as u64 != end - start || !blocks.all(|(block, sum)| crc32fast::hash(block).to_le_bytes() == sum)
        {
            return Err(Error::damaged(path, format!("a checksum of bytes {start} to {end} does not match")));
        }
        Ok(bytes.slice((wanted.start - start) as usize..(wanted.end - start) as usize))
    }
}

/// The blob's bytes, in order.
pub async fn read(store: &Store, root: &Path, blob: &Blob) -> Result<BoxStream<'static, Result<Bytes>>> {
    blob.check()?;
    let (store, path, (start, end)) =
        (store.clone(), path(root, &blob.uri), (blob.position, blob.position + blob.size));
    let outline = store.cache().get_or_load(&path, 0, || Outline::read(&store, root, &blob.uri)).await?;
    if end > outline.bytes {
        return Err(Error::Invalid(format!("{} has {} bytes, and not {end}", blob.uri, outline.bytes)));
    }
    let steps = (start / READ_BYTES..end.div_ceil(READ_BYTES)).filter(move |_| start < end);
    let get = move |step: u64| {
        let (store, path, outline) = (store.clone(), path.clone(), outline.clone());
        async move { outline.get(&store, &path, start.max(step * READ_BYTES)..end.min((step + 1) * READ_BYTES)).await }
    };
    Ok(stream::iter(steps).map(get).buffered(PARALLEL_READS).boxed())
}

fn sidecar_folder(file: &DataFile) -> &str {
    let name = file.path.rsplit('/').next().unwrap_or_default();
    name.strip_suffix(".lance").unwrap_or(name)
}

/// Where the blobs that another program has put in a data file itself are read from. Lance's cleanup would not
/// keep a data file for a descriptor's sake, but it keeps this copy of it.
pub fn inline_copy(file: &DataFile) -> String {
    format!("{DATA}/{}/inline.blob", sidecar_folder(file))
}

/// On a local disk the copy is a hard link. A bucket may not copy so large a file by itself.
pub async fn write_inline_copy(store: &Store, root: &Path, file: &DataFile) -> Result<()> {
    let (source, uri) = (data_path(root, file), inline_copy(file));
    if store.local_path(root).is_some() {
        return Ok(store.objects().copy(&source, &path(root, &uri)).await?);
    }
    let _memory = store.budget().reserve(WRITER_BYTES);
    let mut writer = BlobWriter::create(store, root, &uri).await?;
    let mut parts = store.objects().get(&source).await?.into_stream();
    while let Some(part) = parts.try_next().await? {
        writer.write(&part).await?;
    }
    writer.finish().await
}

/// The descriptors of a data file, made to mean the same in any other.
pub(super) fn portable(column: &ArrayRef, file: &DataFile) -> ArrayRef {
    let kinds = column.as_struct().column(0).as_primitive::<UInt8Type>();
    if (0..column.len()).all(|row| column.is_null(row) || kinds.value(row) >= BlobKind::External as u8) {
        return column.clone();
    }
    let moved = |old: Descriptor| {
        let uri = match BlobKind::try_from(old.kind) {
            Ok(BlobKind::Inline) => inline_copy(file),
            Ok(BlobKind::Packed | BlobKind::Dedicated) => blob_path(&DATA.into(), sidecar_folder(file), old.id).into(),
            _ => return old,
        };
        Descriptor::managed(Blob { uri, ..old.blob })
    };
    Descriptor::column(&Vec::from_iter(Descriptor::all(column).map(|value| value.map(moved))))
}

/// Portable descriptors, as Lance's encoder wants them.
pub(super) fn prepared(column: &ArrayRef) -> Result<ArrayRef> {
    let (_, columns, nulls) = column.as_struct().clone().into_parts();
    let [kinds, positions, sizes, ids, uris] = &columns[..] else { return Err(Error::internal("not a blob column")) };
    let each = kinds.as_primitive::<UInt8Type>().values().iter().zip(ids.as_primitive::<UInt32Type>().values());
    let ids = UInt32Array::from_iter(each.map(|(&kind, &id)| (kind != BlobKind::Managed as u8).then_some(id)));
    let data = new_null_array(&DataType::LargeBinary, column.len());
    let columns = vec![kinds.clone(), data, uris.clone(), Arc::new(ids), sizes.clone(), positions.clone()];
    Ok(Arc::new(StructArray::try_new(BLOB_V2_PREPARED_FIELDS.clone(), columns, nulls)?))
}
