//! Where each key of one fragment lies: a generation's `_pk_index/`, in Lance's BTree format.
//!
//! A base fragment has one of the same format in a folder of Pennon's own. It maps keys to offsets,
//! so it can be copied as it is. Most keys that are looked up are absent, so ours also carry a
//! Bloom filter, and only the pages that a key may be on are ever read.

mod bloom;
mod sorted_keys;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;

pub(super) use self::bloom::Bloom;
use self::sorted_keys::SortedKeys;
use super::btree_index::{Directory, Entries, PARALLEL_READS, Sorter, Writer, pages_of, read_page};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::schema::Keys;
use crate::store::Store;

/// The key columns of some rows of one fragment, and their offsets.
pub struct KeyChunk {
    pub columns: Vec<ArrayRef>,
    pub offsets: Vec<u32>,
}

/// Sorts the chunks in bounded memory and writes the index. Returns the bytes written. A key may repeat.
pub async fn write(
    store: &Store,
    folder: &Path,
    key_types: &[DataType],
    mut chunks: BoxStream<'_, Result<KeyChunk>>,
) -> Result<u64> {
    let (mut sorter, mut rows) = (Sorter::new(store, folder), 0);
    while let Some(KeyChunk { columns, offsets }) = chunks.try_next().await? {
        let values = match &columns[..] {
            [column] => column.clone(),
            _ => cast(Keys::encode(&columns)?.as_array(), &DataType::Binary)?,
        };
        rows += offsets.len();
        sorter.push(Entries { values, rows: offsets.into_iter().map(u64::from).collect() }).await?;
    }
    let stored_type = if let [column] = key_types { column } else { &DataType::Binary };
    let mut writer = Writer::create(store, folder, stored_type).await?;
    let mut bloom = Bloom::for_keys(rows);
    let _memory = store.budget().reserve(2 * bloom.bytes());
    let insert = &mut |values: &ArrayRef| {
        encoded(values, key_types.len() > 1)?.iter().for_each(|key| bloom.insert(key));
        Ok(())
    };
    sorter.drain_into(&mut writer, insert).await?;
    Ok(writer.finish(Some(bloom.to_bytes())).await?.iter().map(|file| file.size_bytes).sum())
}

/// Calls `found(position in keys, offset)` for every entry of every given key, through the cache.
pub async fn find(
    store: &Store,
    folder: &Path,
    key_columns: usize,
    keys: &Keys,
    found: &mut (dyn FnMut(usize, u32) + Send),
) -> Result<()> {
    let cache = store.cache();
    let lookup = cache.get_or_load(folder, 0, || Lookup::read(store, folder, key_columns > 1)).await?;
    let mut probes: Vec<(u32, u32)> = Vec::new();
    for (position, key) in keys.iter().enumerate() {
        if lookup.bloom.as_ref().is_none_or(|bloom| bloom.may_hold(key)) {
            probes.extend(pages_of(lookup.bounds.span(key)).map(|page| (page as u32, position as u32)));
        }
    }
    probes.sort_unstable_by_key(|(page, _)| *page);
    let mut probe = |page: &Page, probes: &[(u32, u32)]| {
        for &(_, position) in probes {
            let span = page.keys.span(keys.get(position as usize));
            page.offsets[span].iter().for_each(|&offset| found(position as usize, offset));
        }
    };
    let mut loads = Vec::new();
    for probes in probes.chunk_by(|a, b| a.0 == b.0) {
        let number = probes[0].0;
        match cache.get::<Page>(folder, number.into()) {
            Some(page) => probe(&page, probes),
            None => loads.push(Box::pin(Page::load(store, folder, &lookup, probes))),
        }
        tokio::task::coop::consume_budget().await;
    }
    if !loads.is_empty() {
        let mut loaded = stream::iter(loads).buffer_unordered(PARALLEL_READS);
        while let Some((page, probes)) = loaded.try_next().await? {
            probe(&page, probes);
        }
    }
    Ok(())
}

struct Lookup {
    bounds: SortedKeys,
    bloom: Option<Bloom>,
    page_rows: usize,
    is_composite: bool,
}

impl Lookup {
    async fn read(store: &Store, folder: &Path, is_composite: bool) -> Result<Self> {
        let directory = Directory::read(store, folder).await?;
        let Directory { bounds, page_rows, extra } =
            directory.ok_or_else(|| Error::damaged(folder, "its pages are out of order"))?;
        let bloom =
            extra.map(|bytes| Bloom::from_bytes(&bytes).ok_or_else(|| Error::damaged(folder, "its filter is cut")));
        let bounds = encoded(&bounds, is_composite).map_err(|error| Error::damaged(folder, error))?;
        Ok(Self { bounds: SortedKeys::new(&bounds), bloom: bloom.transpose()?, page_rows, is_composite })
    }
}

impl Cached for Lookup {
    fn bytes(&self) -> usize {
        self.bounds.bytes() + self.bloom.as_ref().map_or(0, Bloom::bytes)
    }
}

struct Page {
    keys: SortedKeys,
    offsets: Vec<u32>,
}

impl Page {
    async fn load<'a>(
        store: &Store,
        folder: &Path,
        lookup: &Lookup,
        probes: &'a [(u32, u32)],
    ) -> Result<(Arc<Self>, &'a [(u32, u32)])> {
        let number = probes[0].0;
        let read = || async move {
            let Entries { values, rows } = read_page(store, folder, lookup.page_rows, number as usize).await?;
            let keys = encoded(&values, lookup.is_composite).map_err(|error| Error::damaged(folder, error))?;
            Ok(Self { keys: SortedKeys::new(&keys), offsets: rows.iter().map(|&row| row as u32).collect() })
        };
        Ok((store.cache().get_or_load(folder, number.into(), read).await?, probes))
    }
}

impl Cached for Page {
    fn bytes(&self) -> usize {
        self.keys.bytes() + size_of_val(&self.offsets[..])
    }
}

fn encoded(values: &ArrayRef, is_composite: bool) -> Result<Keys> {
    match values.as_binary_opt::<i32>().filter(|_| is_composite) {
        Some(keys) => Ok(keys.iter().map(Option::unwrap_or_default).collect()),
        None => Keys::encode(std::slice::from_ref(values)),
    }
}
