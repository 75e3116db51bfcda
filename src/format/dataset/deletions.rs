//! Deletion files, read and written as the rows that they leave.

use std::sync::Arc;

use anyhow::{Context, ensure};
use arrow::array::AsArray;
use arrow::datatypes::UInt32Type;
use bytes::Bytes;
use lance_table::format::{DeletionFile, DeletionFileType, Fragment};
use lance_table::io::deletion::deletion_file_path;
use object_store::path::Path;
use roaring::RoaringBitmap;

use super::{Dataset, layout, physical_rows};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::{FileReader, data_path};
use crate::format::ipc;
use crate::index::Bits;
use crate::store::Store;

/// A manifest's word is not enough to allocate a bitmap of more rows than this.
const TRUSTED_ROWS: u32 = 1 << 24;

struct Undeleted(Arc<Bits>);

impl Cached for Undeleted {
    fn bytes(&self) -> usize {
        size_of_val(self.0.words())
    }
}

impl Dataset {
    /// The rows of a fragment that its deletion file leaves. Cached, so versions that share the file share the `Arc`.
    pub async fn undeleted(&self, fragment: &Fragment) -> Result<Arc<Bits>> {
        let rows = physical_rows(fragment);
        let path = match &fragment.deletion_file {
            Some(file) => deletion_file_path(&self.root, fragment.id, file),
            None => self.root.clone(),
        };
        let load = || async {
            if let Some(data) = fragment.files.first().filter(|_| rows > TRUSTED_ROWS) {
                let held = FileReader::open(&self.store, &data_path(&self.root, data)).await?.rows();
                if held != u64::from(rows) {
                    return Err(Error::damaged(
                        self.manifest_path(),
                        format!("{} has {held} rows, not {rows}", data.path),
                    ));
                }
            }
            let bits = match &fragment.deletion_file {
                Some(file) => match read(&self.store, &path, file, rows).await {
                    // Cleanup removes a version's manifest before its files.
                    Err(Error::Damaged { .. }) if self.store.get(&self.manifest_path()).await?.is_none() => {
                        return Err(Error::Unavailable(format!(
                            "{} was cleaned up while it was read",
                            self.manifest_path()
                        )));
                    }
                    bits => bits?,
                },
                None => Bits::full(rows),
            };
            Ok(Undeleted(Arc::new(bits)))
        };
        Ok(self.store.cache().get_or_load(&path, rows.into(), load).await?.0.clone())
    }

    /// Checks a fragment's deletion file as stored, whatever the cache holds.
    pub async fn verify_deletions(&self, fragment: &Fragment) -> Result<()> {
        let Some(file) = &fragment.deletion_file else { return Ok(()) };
        read(&self.store, &deletion_file_path(&self.root, fragment.id, file), file, physical_rows(fragment)).await?;
        Ok(())
    }
}

/// Gives `fragment` a deletion file that leaves just `undeleted`, and returns the bytes written.
pub async fn write_deletions(
    store: &Store,
    root: &Path,
    read_version: u64,
    fragment: &mut Fragment,
    undeleted: Arc<Bits>,
) -> Result<u64> {
    let rows = physical_rows(fragment);
    let gone = Bits::full(rows).combine(&undeleted, |all, left| all & !left);
    // Not `from_lsb0_bytes`: in roaring 0.11.5 a block of just 4,096 rows made that way is written unreadable.
    let deleted = RoaringBitmap::from_sorted_iter(gone.iter()).map_err(Error::internal)?;
    if deleted.is_empty() {
        fragment.deletion_file = None;
        return Ok(0);
    }
    let mut bytes = Vec::with_capacity(deleted.serialized_size());
    deleted.serialize_into(&mut bytes).map_err(Error::internal)?;
    let file = DeletionFile {
        read_version,
        id: layout::deletion_id(&bytes),
        file_type: DeletionFileType::Bitmap,
        num_deleted_rows: Some(deleted.len() as usize),
        base_id: None,
    };
    let (path, size) = (deletion_file_path(root, fragment.id, &file), bytes.len() as u64);
    // This node goes on from its cache, and would not find a bad file until the versions before it were gone.
    let bytes = Bytes::from(bytes);
    decode(bytes.clone(), &file, rows).map_err(|reason| Error::internal(format!("{path} is unreadable: {reason}")))?;
    store.put(&path, bytes).await?;
    store.cache().insert(&path, rows.into(), Arc::new(Undeleted(undeleted)));
    fragment.deletion_file = Some(file);
    Ok(size)
}

async fn read(store: &Store, path: &Path, file: &DeletionFile, rows: u32) -> Result<Bits> {
    let bytes = store.get(path).await?.ok_or_else(|| Error::damaged(path, "it is missing"))?;
    decode(bytes, file, rows).map_err(|reason| Error::damaged(path, reason))
}

fn decode(bytes: Bytes, file: &DeletionFile, rows: u32) -> anyhow::Result<Bits> {
    ensure!(!layout::is_our_deletion(file.id) || layout::deletion_id(&bytes) == file.id, "its checksum does not match");
    let mut bits = Bits::full(rows);
    match file.file_type {
        DeletionFileType::Bitmap => RoaringBitmap::deserialize_from(&*bytes)?.iter().for_each(|row| bits.remove(row)),
        DeletionFileType::Array => {
            // A compressed offset takes four bytes and a bit once it is unpacked.
            let limits = ipc::Limits { bytes: bytes.len() + 8 * rows as usize, rows: rows as usize };
            for batch in ipc::read_file(bytes, limits)?.batches {
                let offsets = batch.columns().first().and_then(|column| column.as_primitive_opt::<UInt32Type>());
                offsets.context("it holds no row offsets")?.values().iter().for_each(|&row| bits.remove(row));
            }
        }
    }
    let deleted = rows as usize - bits.count();
    let listed = file.num_deleted_rows.unwrap_or(deleted);
    ensure!(deleted == listed, "it deletes {deleted} rows, and the manifest says {listed}");
    Ok(bits)
}
