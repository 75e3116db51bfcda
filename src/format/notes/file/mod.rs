//! Notes sorted by key, in a Lance file of any size that is written and read in bounded memory.
//!
//! Rows form pages, and pages form sections. Each section has a global buffer with a Bloom filter and
//! its pages' first keys, and a last buffer lists the sections. A key that is absent seldom costs a page.

mod find;
mod write;

use arrow::array::{Array, AsArray, LargeBinaryArray, RecordBatch, UInt64Array};
use arrow::datatypes::UInt64Type;
use bytes::Bytes;
use object_store::path::Path;
use prost::Message;

pub use self::find::find;
pub use self::write::{Written, merge, write};
use super::Note;
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::index::scalar::partition_point;

const COLUMNS: [&str; 4] = ["key", "first", "second", "expires"];
const DIRECTORY: &str = "pennon.notes";
const PAGE_NOTES: usize = 1024;
const SECTION_NOTES: usize = 64 * PAGE_NOTES;

/// The directory of a file, or of one section.
#[derive(Clone, PartialEq, Message)]
struct Directory {
    /// Of each section, or page.
    #[prost(bytes = "vec", repeated, tag = "1")]
    first_keys: Vec<Vec<u8>>,
    /// Of each section.
    #[prost(uint32, repeated, tag = "2")]
    buffers: Vec<u32>,
    #[prost(bytes = "bytes", tag = "3")]
    bloom: Bytes,
}

impl Directory {
    async fn read(file: &FileReader, buffer: Option<u32>) -> Result<Self> {
        let buffer = buffer.ok_or_else(|| Error::damaged(file.path(), "a directory of its notes is missing"))?;
        Self::decode(file.global_buffer(buffer).await?).map_err(|error| Error::damaged(file.path(), error))
    }

    fn place(&self, key: &[u8]) -> Option<usize> {
        self.first_keys.partition_point(|first| first[..] <= *key).checked_sub(1)
    }
}

impl Cached for Directory {
    fn bytes(&self) -> usize {
        self.first_keys.iter().map(|key| key.len() + 32).sum()
    }
}

struct Page {
    keys: LargeBinaryArray,
    numbers: [UInt64Array; 3],
}

impl Page {
    fn new(batch: &RecordBatch, path: &Path) -> Result<Self> {
        let numbers = |at: usize| batch.column(at).as_primitive_opt::<UInt64Type>().cloned();
        let keys = batch.column(0).as_binary_opt().cloned();
        let page = || Some(Self { keys: keys?, numbers: [numbers(1)?, numbers(2)?, numbers(3)?] });
        page().ok_or_else(|| Error::damaged(path, "its columns are not those of notes"))
    }

    fn note(&self, at: usize) -> Note {
        let [first, second, expires] = self.numbers.each_ref().map(|numbers| numbers.value(at));
        Note { value: [first, second], expires }
    }

    fn get(&self, key: &[u8]) -> Option<Note> {
        let at = partition_point(self.keys.len(), |at| self.keys.value(at) < key);
        (at < self.keys.len() && self.keys.value(at) == key).then(|| self.note(at))
    }
}

impl Cached for Page {
    fn bytes(&self) -> usize {
        self.keys.get_array_memory_size() + 24 * self.keys.len()
    }
}
