//! The files of one partition, as the cache holds them.
//!
//! Postings are read a page of neighbouring terms at a time. A read has a high fixed cost and most
//! lists are tiny, so after a few searches the others find their terms in memory.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{ArrowPrimitiveType, UInt32Type, UInt64Type};
use lance_core::ROW_ID;
use lance_index::scalar::inverted::{
    COMPRESSED_POSITION_COL, DOCS_FILE, INVERT_LIST_FILE, LENGTH_COL, NUM_TOKEN_COL, POSTING_COL, TOKEN_FST_BYTES_COL,
    TOKENS_FILE,
};
use object_store::path::Path;

use super::metadata::Metadata;
use super::{decode, partition_file};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::index::RowId;
use crate::store::Store;

/// A page holds about this many bytes, or one list that is larger.
const PAGE_BYTES: usize = 1 << 20;
/// About what a posting takes, and what a term takes besides its postings.
const POSTING_BYTES: usize = 2;
const TERM_BYTES: usize = 16;

pub(super) struct Partition {
    tokens: Path,
    postings: Path,
    pub documents: Path,
}

/// Each document's row and number of terms.
pub(super) struct Documents {
    pub rows: Vec<RowId>,
    pub lengths: Vec<u32>,
}

pub(super) struct Dictionary {
    numbers: fst::Map<Vec<u8>>,
    /// How many documents use each term.
    counts: Vec<u32>,
    /// The first term of each page, and then the number of terms.
    pages: Vec<usize>,
}

/// One column of a page's terms, still packed.
struct Page(ArrayRef);

/// One term of one partition, with all that is needed to unpack it.
pub(super) struct Packed {
    file: Path,
    documents: Arc<Documents>,
    pub count: usize,
    at: usize,
    blocks: Arc<Page>,
    positions: Option<Arc<Page>>,
    varint_tails: bool,
}

/// A row that uses a term. Its positions, if they were read, start at `first_position`.
pub(super) struct Entry {
    pub row: RowId,
    pub uses: u32,
    pub length: u32,
    pub first_position: usize,
}

impl Partition {
    pub(super) fn new(folder: &Path, id: u64) -> Self {
        let path = |file| folder.clone().join(partition_file(id, file));
        Self { tokens: path(TOKENS_FILE), postings: path(INVERT_LIST_FILE), documents: path(DOCS_FILE) }
    }

    pub(super) async fn documents(&self, store: &Store) -> Result<Arc<Documents>> {
        store.cache().get_or_load(&self.documents, 0, || Documents::read(store, &self.documents)).await
    }

    pub(super) async fn dictionary(&self, store: &Store) -> Result<Arc<Dictionary>> {
        store.cache().get_or_load(&self.tokens, 0, || Box::pin(self.read_dictionary(store))).await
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

    pub(super) async fn packed(
        &self,
        store: &Store,
        metadata: &Metadata,
        (dictionary, term): (&Dictionary, u64),
        with_positions: bool,
    ) -> Result<Packed> {
        let term = term as usize;
        let count = *dictionary.counts.get(term).ok_or_else(|| Error::damaged(&self.tokens, "a term has no list"))?;
        let page = dictionary.pages.partition_point(|&first| first <= term) - 1;
        let (first, end) = (dictionary.pages[page], dictionary.pages[page + 1]);
        let read = |part: usize, column: &'static str| {
            store.cache().get_or_load(&self.postings, (2 * page + part) as u64, move || async move {
                let file = FileReader::open(store, &self.postings).await?;
                Ok(Page(file.read(first as u64..end as u64, &[column]).await?.column(0).clone()))
            })
        };
        let positions =
            async { if with_positions { read(1, COMPRESSED_POSITION_COL).await.map(Some) } else { Ok(None) } };
        let (documents, blocks, positions) =
            futures::try_join!(self.documents(store), read(0, POSTING_COL), positions)?;
        let (file, count, varint_tails) = (self.postings.clone(), count as usize, metadata.varint_tails);
        Ok(Packed { file, documents, count, at: term - first, blocks, positions, varint_tails })
    }
}

impl Documents {
    pub(super) async fn read(store: &Store, path: &Path) -> Result<Self> {
        let (rows, lengths) = futures::try_join!(
            read_numbers::<UInt64Type>(store, path, ROW_ID),
            read_numbers::<UInt32Type>(store, path, NUM_TOKEN_COL)
        )?;
        Ok(Self { rows: rows.into_iter().map(RowId).collect(), lengths })
    }
}

impl Dictionary {
    pub(super) fn number(&self, term: &str) -> Option<u64> {
        self.numbers.get(term)
    }
}

impl Packed {
    /// Appends the term's rows in document order, and their positions.
    pub(super) fn unpack(&self, entries: &mut Vec<Entry>, positions: &mut Vec<u32>) -> Result<()> {
        self.try_unpack(entries, positions).ok_or_else(|| Error::damaged(&self.file, "a posting list is malformed"))
    }

    fn try_unpack(&self, entries: &mut Vec<Entry>, positions: &mut Vec<u32>) -> Option<()> {
        let Documents { rows, lengths } = &*self.documents;
        let blocks = self.blocks.0.as_list_opt::<i32>().filter(|_| self.count <= rows.len())?.value(self.at);
        let blocks = blocks.as_binary_opt::<i64>()?.iter().flatten();
        let (documents, uses) = decode::postings(blocks, self.count, self.varint_tails)?;
        let mut first_position = positions.len();
        entries.reserve(self.count);
        for (&document, &uses) in documents.iter().zip(&uses) {
            let length = *lengths.get(document as usize).filter(|length| **length >= uses)?;
            entries.push(Entry { row: rows[document as usize], uses, length, first_position });
            first_position += uses as usize;
        }
        if let Some(page) = &self.positions {
            positions.extend(decode::positions(page.0.as_binary_opt::<i64>()?.value(self.at), &uses)?);
        }
        Some(())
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

impl Cached for Documents {
    fn bytes(&self) -> usize {
        size_of_val(&self.rows[..]) + size_of_val(&self.lengths[..])
    }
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
