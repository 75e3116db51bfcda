//! Notes sorted by key, in a Lance file of any size that is written and read in bounded memory.
//!
//! Rows form pages, and pages form sections. Each section has a global buffer with a Bloom filter and
//! its pages' first keys, and a last buffer lists the sections. A key that is absent seldom costs a page.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, LargeBinaryBuilder, RecordBatch, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, UInt64Type};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use prost::Message;

use super::keys::Sieve;
use super::{Note, Notes};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::btree_index::PARALLEL_READS;
use crate::format::file::{FileReader, FileVersion, FileWriter};
use crate::format::key_index::Bloom;
use crate::index::scalar::partition_point;
use crate::schema::Keys;
use crate::store::Store;

const COLUMNS: [&str; 4] = ["key", "first", "second", "expires"];
const DIRECTORY: &str = "pennon.notes";
const PAGE_NOTES: usize = 1024;
const SECTION_NOTES: usize = 64 * PAGE_NOTES;
/// What a merge holds for its output, and again for each input.
const MERGE_BYTES: usize = 4 << 20;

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

struct Section(Directory, Bloom);

impl Cached for Section {
    fn bytes(&self) -> usize {
        self.0.bytes() + self.1.bytes()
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

/// Fills in the notes that this file has, for those of `keys` that have none yet.
pub async fn find(store: &Store, path: &Path, keys: &Keys, found: &mut [Option<Note>]) -> Result<()> {
    let read = || async {
        let file = FileReader::open(store, path).await?;
        Directory::read(&file, file.schema().metadata.get(DIRECTORY).and_then(|buffer| buffer.parse().ok())).await
    };
    let directory = store.cache().get_or_load(path, 0, read).await?;
    let open = (0..keys.len()).filter(|&at| found[at].is_none());
    let mut probes = Vec::from_iter(open.filter_map(|at| Some((directory.place(keys.get(at))?, at))));
    probes.sort_unstable();
    let sections = probes.chunk_by(|a, b| a.0 == b.0).map(|probes| pages_for(store, path, &directory, keys, probes));
    let mut probes = stream::iter(Vec::from_iter(sections)).buffered(PARALLEL_READS).try_concat().await?;
    probes.sort_unstable();
    let pages = probes.chunk_by(|a, b| a.0 == b.0).map(|probes| notes_on(store, path, keys, probes));
    for (at, note) in stream::iter(Vec::from_iter(pages)).buffered(PARALLEL_READS).try_concat().await? {
        found[at] = Some(note);
    }
    Ok(())
}

/// From keys in one section, each after the section's number, to those that it may hold, each after its page's.
async fn pages_for(
    store: &Store,
    path: &Path,
    directory: &Directory,
    keys: &Keys,
    probes: &[(usize, usize)],
) -> Result<Vec<(usize, usize)>> {
    let number = probes[0].0;
    let read = || async {
        let file = FileReader::open(store, path).await?;
        let mut pages = Directory::read(&file, directory.buffers.get(number).copied()).await?;
        let bloom = Bloom::from_bytes(&std::mem::take(&mut pages.bloom));
        Ok(Section(pages, bloom.ok_or_else(|| Error::damaged(path, "a filter is cut"))?))
    };
    let section = store.cache().get_or_load(path, number as u64, read).await?;
    let likely = probes.iter().map(|&(_, at)| at).filter(|&at| section.1.may_hold(keys.get(at)));
    let first_page = number * (SECTION_NOTES / PAGE_NOTES);
    Ok(likely.filter_map(|at| Some((first_page + section.0.place(keys.get(at))?, at))).collect())
}

async fn notes_on(store: &Store, path: &Path, keys: &Keys, probes: &[(usize, usize)]) -> Result<Vec<(usize, Note)>> {
    let first = (probes[0].0 * PAGE_NOTES) as u64;
    let read = || async {
        let file = FileReader::open(store, path).await?;
        Page::new(&file.read(first..file.rows().min(first + PAGE_NOTES as u64), &COLUMNS).await?, path)
    };
    let page = store.cache().get_or_load(path, first, read).await?;
    Ok(probes.iter().filter_map(|&(_, at)| Some((at, page.get(keys.get(at))?))).collect())
}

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
