//! The files of one partition, as the cache holds them.
//!
//! A read has a high fixed cost and most lists are tiny. So while the cache has room, postings are read a page of
//! neighbouring terms at a time, and later searches find theirs in memory. Once it is full, a term is read alone.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{ArrowPrimitiveType, UInt32Type, UInt64Type};
use futures::TryFutureExt;
use lance_core::ROW_ID;
use lance_index::scalar::inverted::{
    COMPRESSED_POSITION_COL, DOCS_FILE, INVERT_LIST_FILE, LENGTH_COL, NUM_TOKEN_COL, POSTING_COL, TOKEN_FST_BYTES_COL,
    TOKENS_FILE,
};
use object_store::path::Path;

use super::{decode, partition_file};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::index::RowId;
use crate::index::text::gallop;
use crate::store::Store;

/// A page holds about this many bytes, or one list that is larger.
const PAGE_BYTES: usize = 1 << 20;
/// The room that a page asks for, so that it leaves some for the lists made from it.
const PAGE_ROOM: usize = 8 * PAGE_BYTES;
/// About what a posting takes, and what a term takes besides its postings.
const POSTING_BYTES: usize = 2;
const TERM_BYTES: usize = 16;

pub(super) struct Partition {
    tokens: Path,
    postings: Path,
    /// Each stretch of documents that are consecutive rows: its first document, and that one's row.
    stretches: Vec<(u32, RowId)>,
    documents: usize,
}

/// Each document's row and number of terms.
pub(super) struct Documents {
    pub rows: Vec<RowId>,
    pub lengths: Vec<u32>,
}

struct Dictionary {
    numbers: fst::Map<Vec<u8>>,
    /// How many documents use each term.
    counts: Vec<u32>,
    /// The first term of each page, and then the number of terms.
    pages: Vec<usize>,
}

/// One column of a page's terms, still packed.
struct Page(ArrayRef);

/// One term of one partition, as a row of each column that was read.
pub(super) struct Packed {
    pub count: usize,
    blocks: ArrayRef,
    positions: Option<ArrayRef>,
}

/// A row that uses a term. Its positions, if they were read, start at `first_position`.
pub(super) struct Entry {
    pub row: RowId,
    pub uses: u32,
    pub first_position: usize,
}

impl Partition {
    pub(super) fn new(folder: &Path, id: u64, documents: &Documents) -> Self {
        let path = |file| folder.clone().join(partition_file(id, file));
        let mut next = 0;
        let stretches = documents.rows.chunk_by(|a, b| a.0.checked_add(1) == Some(b.0)).map(|rows| {
            next += rows.len();
            ((next - rows.len()) as u32, rows[0])
        });
        let (mut stretches, documents) = (Vec::from_iter(stretches), documents.rows.len());
        stretches.shrink_to_fit();
        Self { tokens: path(TOKENS_FILE), postings: path(INVERT_LIST_FILE), stretches, documents }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.stretches[..])
    }

    async fn read_dictionary(&self, store: &Store) -> Result<Dictionary> {
        let (fst, counts) = futures::try_join!(
            read_column(store, &self.tokens, TOKEN_FST_BYTES_COL),
            read_numbers::<UInt32Type>(store, &self.postings, LENGTH_COL)
        )?;
        let fst = fst.as_binary_opt::<i64>().and_then(|column| column.iter().next().flatten()).unwrap_or_default();
        let numbers = fst::Map::new(fst.to_vec()).map_err(|error| Error::damaged(&self.tokens, error))?;
        // A lookup trusts the bytes that it walks.
        numbers.as_fst().verify().map_err(|error| Error::damaged(&self.tokens, error))?;
        let (mut pages, mut bytes) = (vec![0], 0);
        for (term, &count) in counts.iter().enumerate() {
            let size = count as usize * POSTING_BYTES + TERM_BYTES;
            if bytes > 0 && bytes + size > PAGE_BYTES {
                pages.push(term);
                bytes = 0;
            }
            bytes += size;
        }
        pages.push(counts.len());
        Ok(Dictionary { numbers, counts, pages })
    }

    /// Nothing if no document uses the term.
    pub(super) async fn packed(&self, store: &Store, term: &str, with_positions: bool) -> Result<Option<Packed>> {
        let dictionary = store.cache().get_or_load(&self.tokens, 0, || Box::pin(self.read_dictionary(store))).await?;
        let Some(term) = dictionary.numbers.get(term).map(|term| term as usize) else { return Ok(None) };
        let count = dictionary.counts.get(term).map(|&count| count as usize).filter(|&count| count <= self.documents);
        let count = count.ok_or_else(|| Error::damaged(&self.tokens, "a term has no sound list"))?;
        let page = dictionary.pages.partition_point(|&first| first <= term) - 1;
        let (first, end) = (dictionary.pages[page], dictionary.pages[page + 1]);
        let row_of = |part: usize, column: &'static str| async move {
            let (cache, part) = (store.cache(), (2 * page + part) as u64);
            let page = match cache.get::<Page>(&self.postings, part) {
                Some(page) => page,
                None if end - first > 1 && cache.has_room(PAGE_ROOM) => {
                    let read = || self.read(store, column, first..end).map_ok(Page);
                    cache.get_or_load(&self.postings, part, read).await?
                }
                None => return self.read(store, column, term..term + 1).await,
            };
            Ok(page.0.slice(term - first, 1))
        };
        let positions =
            async { if with_positions { row_of(1, COMPRESSED_POSITION_COL).await.map(Some) } else { Ok(None) } };
        let (blocks, positions) = futures::try_join!(row_of(0, POSTING_COL), positions)?;
        Ok(Some(Packed { count, blocks, positions }))
    }

    async fn read(&self, store: &Store, column: &str, terms: Range<usize>) -> Result<ArrayRef> {
        let file = FileReader::open(store, &self.postings).await?;
        Ok(file.read(terms.start as u64..terms.end as u64, &[column]).await?.column(0).clone())
    }

    /// Appends a term's rows in document order, and their positions.
    pub(super) fn unpack(
        &self,
        packed: &Packed,
        varint_tails: bool,
        (entries, positions): &mut (Vec<Entry>, Vec<u32>),
    ) -> Result<()> {
        let mut unpack = || {
            let blocks = packed.blocks.as_list_opt::<i32>()?.value(0);
            let blocks = blocks.as_binary_opt::<i64>()?.iter().flatten();
            let (documents, uses) = decode::postings(blocks, packed.count, varint_tails)?;
            if documents.last().is_some_and(|&last| last as usize >= self.documents) {
                return None;
            }
            let (mut stretches, mut end) = (&self.stretches[..], positions.len());
            entries.extend(documents.iter().zip(&uses).map(|(&document, &uses)| {
                stretches = &stretches[gallop(stretches, 0, |(first, _)| *first <= document) - 1..];
                let (first, row) = stretches[0];
                end += uses as usize;
                Entry { row: RowId(row.0 + u64::from(document - first)), uses, first_position: end - uses as usize }
            }));
            if let Some(packed) = &packed.positions {
                positions.extend(decode::positions(packed.as_binary_opt::<i64>()?.value(0), &uses)?);
            }
            Some(())
        };
        unpack().ok_or_else(|| Error::damaged(&self.postings, "a posting list is malformed"))
    }
}

impl Documents {
    pub(super) async fn read(store: &Store, folder: &Path, partition: u64) -> Result<Self> {
        let path = &folder.clone().join(partition_file(partition, DOCS_FILE));
        let (rows, lengths) = futures::try_join!(
            read_numbers::<UInt64Type>(store, path, ROW_ID),
            read_numbers::<UInt32Type>(store, path, NUM_TOKEN_COL)
        )?;
        Ok(Self { rows: rows.into_iter().map(RowId).collect(), lengths })
    }
}

async fn read_column(store: &Store, path: &Path, column: &str) -> Result<ArrayRef> {
    let file = FileReader::open(store, path).await?;
    Ok(file.read(0..file.rows(), &[column]).await?.column(0).clone())
}

async fn read_numbers<T: ArrowPrimitiveType>(store: &Store, path: &Path, column: &str) -> Result<Vec<T::Native>> {
    let values = read_column(store, path, column).await?;
    let values =
        values.as_primitive_opt::<T>().ok_or_else(|| Error::damaged(path, format!("{column} has the wrong type")))?;
    Ok(values.values().to_vec())
}

impl Cached for Dictionary {
    fn bytes(&self) -> usize {
        self.numbers.as_fst().size() + size_of_val(&self.counts[..]) + size_of_val(&self.pages[..])
    }
}

impl Cached for Page {
    fn bytes(&self) -> usize {
        self.0.get_array_memory_size()
    }
}
