//! Searches a stored BTree through the cache.

use futures::{StreamExt, TryStreamExt, stream};

use super::{Directory, Entries, LOOKUP_FILE, PARALLEL_READS, pages_of, read_page};
use crate::budget::Cached;
use crate::error::Result;
use crate::format::index::StoredIndex;
use crate::index::scalar::{Marks, ValueSet};
use crate::index::{RowId, RowSet};

struct Lookup(Option<Directory>);

impl Cached for Lookup {
    fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |directory| directory.bounds.get_array_memory_size())
    }
}

impl Cached for Entries {
    fn bytes(&self) -> usize {
        self.values.get_array_memory_size() + size_of_val(&self.rows[..])
    }
}

/// The pages of a stored index that may hold some values.
pub struct StoredBTree<'a> {
    index: &'a StoredIndex,
    wanted: &'a ValueSet,
    page_rows: usize,
    pages: Vec<usize>,
}

impl<'a> StoredBTree<'a> {
    /// Whether the manifest describes a BTree in one pair of files.
    pub fn describes(index: &StoredIndex) -> bool {
        let files = index.metadata.files.as_ref();
        index.has_details("BTreeIndexDetails")
            && files.is_none_or(|files| files.iter().any(|file| file.path == LOOKUP_FILE))
    }

    /// `None` if the index cannot answer, so that its rows must be scanned.
    pub async fn plan(index: &'a StoredIndex, wanted: &'a ValueSet) -> Result<Option<Self>> {
        if !Self::describes(index) {
            return Ok(None);
        }
        let load = || async { Ok(Lookup(Directory::read(&index.store, &index.folder).await?)) };
        let lookup = index.store.cache().get_or_load(&index.folder, 0, load).await?;
        let Some(directory) = lookup.0.as_ref().filter(|it| it.bounds.data_type() == wanted.data_type()) else {
            return Ok(None);
        };
        let mut pages: Vec<usize> = wanted.spans(&directory.bounds)?.into_iter().flat_map(pages_of).collect();
        pages.dedup();
        Ok(Some(Self { index, wanted, page_rows: directory.page_rows, pages }))
    }

    /// The entries on the pages that lie between the first and the last: about how many a search must visit.
    pub fn cost(&self) -> usize {
        self.pages.len().saturating_sub(2) * self.page_rows
    }

    /// The rows of `within` that the index lists under a wanted value.
    pub async fn search(self, within: &RowSet) -> Result<RowSet> {
        let StoredIndex { store, folder, .. } = self.index;
        let mut marks = Marks::new(within);
        let mut mark = |page: &Entries| -> Result<()> {
            for span in self.wanted.spans(&page.values)? {
                marks.extend(page.rows[span].iter().map(|&row| RowId(row)));
            }
            Ok(())
        };
        let mut missing = Vec::new();
        for &page in &self.pages {
            match store.cache().get::<Entries>(folder, page as u64) {
                Some(entries) => mark(&entries)?,
                None => missing.push(page),
            }
            tokio::task::coop::consume_budget().await;
        }
        let load = |page: usize| {
            let read = move || read_page(store, folder, self.page_rows, page);
            store.cache().get_or_load(folder, page as u64, read)
        };
        let mut loaded = stream::iter(missing).map(load).buffer_unordered(PARALLEL_READS);
        while let Some(entries) = loaded.try_next().await? {
            mark(&entries)?;
        }
        Ok(marks.finish())
    }
}
