//! Lance files, written with checksums and read through the store.
//!
//! `FileWriter` and `FileReader` serve any file, and name columns. `FragmentWriter` and
//! `FragmentReader` serve a dataset's data files, and go by field id.

mod blocks;
mod checksum;
mod column;
mod fragment_reader;
mod fragment_writer;
mod lent;
mod local;
mod plain;
mod reader;
mod source;
mod sums;
#[cfg(test)]
mod tests;
mod writer;
mod zipped;

use std::sync::Arc;

use lance_io::object_store::ObjectStore;
use lance_table::format::DataFile;
use object_store::path::Path;

pub use checksum::verify;
pub use column::Reuse;
pub use fragment_reader::FragmentReader;
pub use fragment_writer::FragmentWriter;
pub(super) use fragment_writer::without_hidden_nulls;
pub use lance_file::version::ConcreteFileVersion as FileVersion;
pub use plain::PlainRows;
pub use reader::FileReader;
pub use writer::FileWriter;

use crate::store::Store;

/// The store as Lance's own readers and writers want it. Paths are the same in both.
pub fn lance_store(store: &Store) -> Arc<ObjectStore> {
    // Under `file://`, Lance would write past the store, and so never sync.
    let url = "pennon:///".parse().expect("the URL is well formed");
    // Some stores that speak S3 insist on equal parts. A folder is listed in no order.
    let (equal_parts, sorted_lists, parallel_requests, retries) = (true, false, 16, 3);
    let objects = store.objects().clone();
    Arc::new(ObjectStore::new(objects, url, None, None, equal_parts, sorted_lists, parallel_requests, retries, None))
}

/// Where a data file of the dataset at `root` lies.
pub fn data_path(root: &Path, file: &DataFile) -> Path {
    file.path.split('/').fold(root.clone().join("data"), Path::join)
}
