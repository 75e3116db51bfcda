//! Writes a file of notes, from those in memory or from other files.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, LargeBinaryBuilder, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use prost::Message;

use super::{COLUMNS, DIRECTORY, Directory, PAGE_NOTES, Page, SECTION_NOTES};
use crate::error::Result;
use crate::format::file::{FileReader, FileVersion, FileWriter};
use crate::format::key_index::Bloom;
use crate::format::notes::keys::Sieve;
use crate::format::notes::{Note, Notes};
use crate::store::Store;

/// What a merge holds for its output, and again for each input.
const MERGE_BYTES: usize = 4 << 20;

/// What a new file holds.
#[derive(Debug, Clone, Copy, Default)]
pub struct Written {
    /// If none, no file was stored.
    pub notes: u64,
    /// When the last of them expires.
    pub expires: u64,
}

/// Stores the notes that are still of use at `now`.
pub async fn write(store: &Store, path: &Path, notes: Arc<Notes>, now: u64) -> Result<Written> {
    let unsorted = notes.clone();
    let order = crate::runtime::compute(move || {
        let mut order = Vec::from_iter(0..unsorted.len() as u32);
        order.sort_unstable_by_key(|&place| unsorted.at(place).0);
        Ok(order)
    });
    let mut writer = Writer::create(store, path, now).await?;
    for place in order.await? {
        let (key, note) = notes.at(place);
        writer.push(key, note).await?;
    }
    writer.finish().await
}

/// As `write`, for the newest note of each key in some files, which come oldest first.
pub async fn merge(store: &Store, path: &Path, sources: &[Path], now: u64) -> Result<Written> {
    let _memory = store.budget().reserve(MERGE_BYTES * (sources.len() + 1));
    let mut readers = Vec::new();
    for source in sources.iter().rev() {
        readers.extend(Reader::open(store, source).await?);
    }
    let (mut writer, mut key) = (Writer::create(store, path, now).await?, Vec::new());
    // Of equal keys this finds the first, which is the newest.
    while let Some(least) = (0..readers.len()).min_by_key(|&at| readers[at].key()) {
        readers[least].key().clone_into(&mut key);
        let note = readers[least].page.note(readers[least].at);
        writer.push(&key, note).await?;
        for at in (0..readers.len()).rev() {
            if readers[at].key() == key && !readers[at].advance().await? {
                readers.remove(at);
            }
        }
    }
    writer.finish().await
}

/// A place in a file, which is never its end.
struct Reader {
    pages: BoxStream<'static, Result<Page>>,
    page: Page,
    at: usize,
}

impl Reader {
    async fn open(store: &Store, path: &Path) -> Result<Option<Self>> {
        let (file, path) = (FileReader::open(store, path).await?, path.clone());
        let batches = file.stream(0..file.rows(), &COLUMNS, 8 * PAGE_NOTES as u32).await?;
        let mut pages = batches.map(move |batch| Page::new(&batch?, &path)).boxed();
        Ok(pages.try_next().await?.map(|page| Self { pages, page, at: 0 }))
    }

    fn key(&self) -> &[u8] {
        self.page.keys.value(self.at)
    }

    async fn advance(&mut self) -> Result<bool> {
        self.at += 1;
        if self.at == self.page.keys.len() {
            tokio::task::yield_now().await;
            let Some(page) = self.pages.try_next().await? else { return Ok(false) };
            (self.page, self.at) = (page, 0);
        }
        Ok(true)
    }
}

struct Writer {
    file: FileWriter,
    sieve: Sieve,
    keys: LargeBinaryBuilder,
    notes: Vec<Note>,
    directory: Directory,
    written: Written,
}

impl Writer {
    async fn create(store: &Store, path: &Path, now: u64) -> Result<Self> {
        let field =
            |name| Field::new(name, if name == "key" { DataType::LargeBinary } else { DataType::UInt64 }, false);
        let schema = Schema::new(COLUMNS.map(field).to_vec());
        Ok(Self {
            file: FileWriter::create(store, path, (&schema).try_into()?, FileVersion::V2_1).await?,
            sieve: Sieve::new(now),
            keys: LargeBinaryBuilder::new(),
            notes: Vec::new(),
            directory: Directory::default(),
            written: Written::default(),
        })
    }

    /// Keys must ascend.
    async fn push(&mut self, key: &[u8], note: Note) -> Result<()> {
        if self.sieve.keeps(key, note) {
            self.keys.append_value(key);
            self.notes.push(note);
            self.written = Written { notes: self.written.notes + 1, expires: self.written.expires.max(note.expires) };
        }
        if self.notes.len() == SECTION_NOTES { Box::pin(self.write_section()).await } else { Ok(()) }
    }

    async fn write_section(&mut self) -> Result<()> {
        let (keys, notes) = (self.keys.finish(), std::mem::take(&mut self.notes));
        let mut bloom = Bloom::for_keys(keys.len());
        keys.iter().flatten().for_each(|key| bloom.insert(key));
        let first_keys = Vec::from_iter((0..keys.len()).step_by(PAGE_NOTES).map(|at| keys.value(at).to_vec()));
        self.directory.first_keys.push(first_keys[0].clone());
        let section = Directory { first_keys, buffers: Vec::new(), bloom: bloom.to_bytes() };
        self.directory.buffers.push(self.file.add_global_buffer(section.encode_to_vec().into()).await?);

        let numbers: [fn(&Note) -> u64; 3] = [|note| note.value[0], |note| note.value[1], |note| note.expires];
        let numbers = numbers.map(|number| Arc::new(UInt64Array::from_iter_values(notes.iter().map(number))) as _);
        let columns = [Arc::new(keys) as ArrayRef].into_iter().chain(numbers);
        let batch = RecordBatch::try_from_iter(COLUMNS.into_iter().zip(columns))?;
        self.file.write(&batch).await
    }

    async fn finish(mut self) -> Result<Written> {
        if !self.notes.is_empty() {
            self.write_section().await?;
        }
        if self.written.notes > 0 {
            let buffer = self.file.add_global_buffer(self.directory.encode_to_vec().into()).await?;
            self.file.add_metadata(DIRECTORY, buffer.to_string());
            self.file.finish().await?;
        }
        Ok(self.written)
    }
}
