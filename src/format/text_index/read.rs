//! A stored index as a search sees it: each fragment's row lengths, and each term's rows.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use super::metadata::Metadata;
use super::partition::{Documents, Entry, Packed, Partition};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::index::StoredIndex;
use crate::index::text::{Analyzer, Census, Lengths, TermRows, TermRowsBuilder, Terms};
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
    censuses: BTreeMap<u32, Arc<Census>>,
}

/// Empty if Pennon cannot search the index.
struct Opened(Option<Arc<Layout>>);

/// The cache knows it by a hash, so a search that finds its terms there needs no dictionary.
struct Term {
    text: Box<str>,
    rows: Arc<TermRows>,
}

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

    /// Nothing if none of the fragment's rows has a term.
    pub fn census(&self, fragment: u32) -> Option<&Arc<Census>> {
        self.layout.censuses.get(&fragment)
    }

    /// The rows of each term.
    pub async fn rows(&self, terms: &Terms) -> Result<Vec<Arc<TermRows>>> {
        let (cache, folder) = (self.index.store.cache(), &self.index.folder);
        let keyed = || {
            terms.iter().map(|(term, placed)| {
                let placed = placed && self.has_positions();
                (term, placed, FixedState::default().hash_one(term) << 1 | u64::from(placed))
            })
        };
        let rows_if = |found: Arc<Term>, term: &str| (*found.text == *term).then(|| found.rows.clone());
        if let Some(all) = keyed().map(|(term, _, key)| rows_if(cache.get(folder, key)?, term)).collect() {
            return Ok(all);
        }
        let mut loads = Vec::new();
        for (term, placed, key) in keyed() {
            loads.push(Box::pin(async move {
                let read = || self.read_term(term, placed);
                match rows_if(cache.get_or_load(folder, key, read).await?, term) {
                    Some(rows) => Ok(rows),
                    // Another term has the same hash.
                    None => Box::pin(read()).await.map(|term| term.rows),
                }
            }));
        }
        stream::iter(loads).buffered(TERMS_AT_ONCE).try_collect().await
    }

    async fn read_term(&self, term: &str, placed: bool) -> Result<Term> {
        let (store, layout) = (&self.index.store, self.layout.clone());
        let lists = try_join_all(self.layout.partitions.iter().map(|it| it.packed(store, term, placed))).await?;
        let bytes = lists.iter().flatten().map(|list| list.count * size_of::<Entry>()).sum();
        let folder = self.index.folder.clone();
        let rows = compute_if_large(bytes, move || layout.join(&folder, &lists)).await?;
        Ok(Term { text: term.into(), rows: Arc::new(rows) })
    }
}

impl Layout {
    /// Puts one term's lists, one from each partition, in row order.
    fn join(&self, folder: &Path, lists: &[Option<Packed>]) -> Result<TermRows> {
        let mut unpacked = Default::default();
        for (partition, list) in self.partitions.iter().zip(lists) {
            list.iter().try_for_each(|list| partition.unpack(list, self.metadata.varint_tails, &mut unpacked))?;
        }
        let (mut entries, positions): (Vec<Entry>, Vec<u32>) = unpacked;
        entries.sort_by_key(|entry| entry.row);
        let mut rows = TermRowsBuilder::default();
        for entries in entries.chunk_by(|a, b| a.row.fragment() == b.row.fragment()) {
            let Some(census) = self.censuses.get(&entries[0].row.fragment()) else { continue };
            for &Entry { row, uses, first_position } in entries {
                let length = census.lengths.get(row.offset());
                if uses > length {
                    return Err(Error::damaged(folder, format!("a row of {length} terms uses one {uses} times")));
                }
                let positions = positions.get(first_position..first_position + uses as usize).unwrap_or_default();
                rows.push(row, uses, length, positions);
            }
        }
        Ok(rows.finish())
    }
}

impl Opened {
    async fn read(index: &StoredIndex) -> Result<Self> {
        let Some(metadata) = Metadata::read(index).await?.filter(|metadata| metadata.options.is_some()) else {
            return Ok(Self(None));
        };
        let (mut partitions, mut lengths, mut room) = (Vec::new(), BTreeMap::<u32, Vec<u32>>::new(), SPARE_ROWS);
        for &id in &metadata.partitions {
            let documents = Documents::read(&index.store, &index.folder, id).await?;
            partitions.push(Partition::new(&index.folder, id, &documents));
            let Documents { rows, lengths: of_documents } = &documents;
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
        lengths.retain(|_, lengths| !lengths.is_empty());
        let censuses = lengths.into_iter().map(|(id, lengths)| (id, Census::new(Lengths::new(0, &lengths)))).collect();
        Ok(Self(Some(Arc::new(Layout { metadata, partitions, censuses }))))
    }
}

impl Cached for Opened {
    fn bytes(&self) -> usize {
        let Some(layout) = &self.0 else { return 0 };
        layout
            .censuses
            .values()
            .map(|census| census.bytes())
            .chain(layout.partitions.iter().map(Partition::bytes))
            .sum()
    }
}

impl Cached for Term {
    fn bytes(&self) -> usize {
        size_of::<TermRows>() + self.text.len() + self.rows.bytes()
    }
}
