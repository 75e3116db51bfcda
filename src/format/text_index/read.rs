//! A stored index as a search sees it: each fragment's row lengths, and each term's rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::metadata::Metadata;
use super::partition::{Dictionary, Documents, Entry, Packed, Partition};
use crate::budget::Cached;
use crate::error::Result;
use crate::format::index::StoredIndex;
use crate::index::Bits;
use crate::index::text::{Analyzer, Lengths, TermRows, TermRowsBuilder, Terms, Totals};
use crate::runtime::compute_if_large;

/// How many terms are fetched at a time.
const TERMS_AT_ONCE: usize = 16;
/// Lengths are kept by row, so a wrong row address could size an allocation. An index that needs room for more
/// rows than this, and this many more for each document, is not used.
const SPARE_ROWS: usize = 1 << 24;
const ROWS_PER_DOCUMENT: usize = 1 << 10;

pub struct StoredText {
    index: Arc<StoredIndex>,
    layout: Arc<Layout>,
}

struct Layout {
    metadata: Metadata,
    partitions: Vec<Partition>,
    /// By fragment. Stock Lance deals one fragment's rows out to several partitions.
    lengths: BTreeMap<u32, Lengths>,
}

/// Empty if Pennon cannot search the index.
struct Opened(Option<Arc<Layout>>);

impl StoredText {
    /// Nothing if the index is of another kind, has other terms than `analyzer` gives, or has a layout that Pennon lacks.
    pub async fn open(index: &Arc<StoredIndex>, analyzer: &Analyzer) -> Result<Option<Self>> {
        let opened = index.store.cache().get_or_load(&index.folder, 0, || Box::pin(Opened::read(index))).await?;
        let agrees =
            |layout: &Arc<Layout>| layout.metadata.options.as_ref().is_some_and(|own| analyzer.agrees_with(own));
        Ok(opened.0.clone().filter(agrees).map(|layout| Self { index: index.clone(), layout }))
    }

    pub fn covers(&self, fragment: u32) -> bool {
        self.index.covers(fragment) && !self.layout.metadata.stale_fragments.contains(fragment)
    }

    pub fn has_positions(&self) -> bool {
        self.layout.metadata.positions
    }

    pub fn totals(&self, fragment: u32, live: &Arc<Bits>) -> Totals {
        self.layout.lengths.get(&fragment).map(|lengths| lengths.totals(live)).unwrap_or_default()
    }

    /// The rows of each term that the index has.
    pub async fn rows(&self, terms: &Terms) -> Result<Vec<Option<Arc<TermRows>>>> {
        let store = &self.index.store;
        let dictionaries =
            try_join_all(self.layout.partitions.iter().map(|partition| partition.dictionary(store))).await?;
        let (mut rows, mut missing) = (Vec::new(), Vec::new());
        for (at, (term, placed)) in terms.iter().enumerate() {
            let placed = placed && self.has_positions();
            // In the cache, a term goes by its number in the first partition that has it.
            let mut numbers =
                dictionaries.iter().zip(0..).map(|(dictionary, partition)| (dictionary.number(term), partition));
            let key = numbers
                .find_map(|(number, partition): (_, u64)| Some(partition << 33 | number? << 1 | u64::from(placed)));
            rows.push(key.and_then(|key| store.cache().get(&self.index.folder, key)));
            if let (Some(key), None) = (key, &rows[at]) {
                let dictionaries = &dictionaries;
                missing.push(Box::pin(async move {
                    let read = || self.read_term(dictionaries, term, placed);
                    store.cache().get_or_load(&self.index.folder, key, read).await.map(|rows| (at, rows))
                }));
            }
        }
        if !missing.is_empty() {
            let mut loads = stream::iter(missing).buffer_unordered(TERMS_AT_ONCE);
            while let Some((at, loaded)) = loads.try_next().await? {
                rows[at] = Some(loaded);
            }
        }
        Ok(rows)
    }

    async fn read_term(&self, dictionaries: &[Arc<Dictionary>], term: &str, placed: bool) -> Result<TermRows> {
        let mut reads = Vec::new();
        for (partition, dictionary) in self.layout.partitions.iter().zip(dictionaries) {
            if let Some(number) = dictionary.number(term) {
                reads.push(partition.packed(&self.index.store, &self.layout.metadata, (dictionary, number), placed));
            }
        }
        let lists = try_join_all(reads).await?;
        compute_if_large(lists.iter().map(|list| list.count * size_of::<Entry>()).sum(), move || join(&lists)).await
    }
}

/// Puts one term's lists from all partitions in row order.
fn join(lists: &[Packed]) -> Result<TermRows> {
    let (mut entries, mut positions) = (Vec::new(), Vec::new());
    lists.iter().try_for_each(|list| list.unpack(&mut entries, &mut positions))?;
    entries.sort_by_key(|entry| entry.row);
    let mut rows = TermRowsBuilder::default();
    for Entry { row, uses, length, first_position } in entries {
        rows.push(row, uses, length, positions.get(first_position..first_position + uses as usize).unwrap_or_default());
    }
    Ok(rows.finish())
}

impl Opened {
    async fn read(index: &StoredIndex) -> Result<Self> {
        let Some(metadata) = Metadata::read(index).await?.filter(|metadata| metadata.options.is_some()) else {
            return Ok(Self(None));
        };
        let partitions: Vec<_> = metadata.partitions.iter().map(|&id| Partition::new(&index.folder, id)).collect();
        let (mut lengths, mut room) = (BTreeMap::<u32, Vec<u32>>::new(), SPARE_ROWS);
        for partition in &partitions {
            let documents = partition.documents(&index.store).await?;
            let Documents { rows, lengths: of_documents } = &*documents;
            room += rows.len() * ROWS_PER_DOCUMENT;
            let mut of_documents = of_documents.iter();
            for rows in rows.chunk_by(|a, b| a.fragment() == b.fragment()) {
                let stale = metadata.stale_fragments.contains(rows[0].fragment());
                let of_rows = lengths.entry(rows[0].fragment()).or_default();
                for (row, &length) in rows.iter().zip(&mut of_documents).filter(|_| !stale) {
                    let offset = row.offset() as usize;
                    let Some(left) = room.checked_sub((offset + 1).saturating_sub(of_rows.len())) else {
                        return Ok(Self(None));
                    };
                    room = left;
                    of_rows.resize(of_rows.len().max(offset + 1), 0);
                    // Older versions of Lance made a document of each string in a list.
                    if std::mem::replace(&mut of_rows[offset], length) > 0 {
                        return Ok(Self(None));
                    }
                }
            }
        }
        let lengths = lengths.into_iter().map(|(fragment, lengths)| (fragment, Lengths::new(0, lengths))).collect();
        Ok(Self(Some(Arc::new(Layout { metadata, partitions, lengths }))))
    }
}

impl Cached for Opened {
    fn bytes(&self) -> usize {
        self.0.iter().flat_map(|layout| layout.lengths.values()).map(Lengths::bytes).sum()
    }
}

impl Cached for TermRows {
    fn bytes(&self) -> usize {
        TermRows::bytes(self)
    }
}
