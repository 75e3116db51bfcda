//! Looks keys up in a file of notes, through the cache.

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;

use super::{COLUMNS, DIRECTORY, Directory, PAGE_NOTES, Page, SECTION_NOTES};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::btree_index::PARALLEL_READS;
use crate::format::file::FileReader;
use crate::format::key_index::Bloom;
use crate::format::notes::Note;
use crate::schema::Keys;
use crate::store::Store;

struct Section(Directory, Bloom);

impl Cached for Section {
    fn bytes(&self) -> usize {
        self.0.bytes() + self.1.bytes()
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
