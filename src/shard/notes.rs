//! Keeps a shard's notes: in memory beside each memtable, and once that is flushed in files.
//!
//! Files are merged in tiers, so a lookup asks few of them, and each note is rewritten only as often as
//! the notes double. What has expired is left out.

use std::sync::Arc;

use object_store::path::Path;
use parking_lot::{RwLock, RwLockReadGuard};

use super::flush::retry;
use super::state::State;
use crate::error::Result;
use crate::format::notes::Notes;
use crate::format::notes::file::{self, Written};
use crate::format::shard_manifest::{ListedNotes, ShardManifest};
use crate::format::shard_paths::ShardPaths;
use crate::runtime::{new_id, unix_seconds as now};

/// Fewer files than this are not worth a merge.
const MERGED_AT_ONCE: usize = 4;

/// One writer adds to them. A reader wants the newest, so there are no snapshots.
#[derive(Clone, Default)]
pub(super) struct SharedNotes(Arc<RwLock<Arc<Notes>>>);

impl SharedNotes {
    pub fn read(&self) -> RwLockReadGuard<'_, Arc<Notes>> {
        self.0.read()
    }

    /// Returns by how many bytes they have grown.
    pub fn add(&self, newer: &Notes) -> usize {
        let mut notes = self.0.write();
        let before = notes.bytes();
        Arc::make_mut(&mut notes).extend(newer);
        notes.bytes().saturating_sub(before)
    }
}

/// A file of notes. It is not removed while this lives.
pub(super) struct NoteFile {
    pub listed: ListedNotes,
    pub path: Path,
}

pub(super) fn open(state: &State, listed: ListedNotes) -> Arc<NoteFile> {
    let file = Arc::new(NoteFile { path: state.paths.notes.clone().join(listed.name.as_str()), listed });
    state.garbage.keep_notes_while_read(&file);
    file
}

/// Writes a frozen memtable's notes. The caller lists the file, and then calls `Kept::listed`.
pub(super) async fn flush(state: &State, notes: &SharedNotes) -> Result<Option<Arc<NoteFile>>> {
    let notes = notes.read().clone();
    if notes.is_empty() {
        return Ok(None);
    }
    create(state, |path| async move { file::write(&state.store, &path, notes, now()).await }).await
}

async fn create<F: Future<Output = Result<Written>>>(
    state: &State,
    write: impl FnOnce(Path) -> F,
) -> Result<Option<Arc<NoteFile>>> {
    let name = ShardPaths::notes_name(state.manifests.writer().epoch, new_id());
    let path = state.paths.notes.clone().join(name.as_str());
    state.garbage.keep_until_listed(&path);
    match write(path.clone()).await {
        Ok(Written { notes: notes @ 1.., expires }) => Ok(Some(open(state, ListedNotes { name, notes, expires }))),
        other => {
            state.garbage.listed(&path);
            other.map(|_| None)
        }
    }
}

/// Merges files as flushes add them. It runs beside the flushes, which a large merge must not hold up.
pub(super) async fn keep_merging(state: Arc<State>) -> Result<()> {
    loop {
        let sources = state.wait(&state.reshaped, || due(&state.layers.load().note_files)).await?;
        let live = sources.iter().filter(|source| source.listed.expires > now());
        let paths = Vec::from_iter(live.map(|source| source.path.clone()));
        let (store, paths) = (&state.store, &paths[..]);
        let merge = || create(&state, |path| async move { file::merge(store, &path, paths, now()).await });
        let merged = retry(&state, "merging the notes of", merge, drop).await?;

        let is_source = |listed: &ListedNotes| sources.iter().any(|source| source.listed == *listed);
        let list = |next: &mut ShardManifest| {
            replace(next.note_files_mut(), is_source, merged.as_ref().map(|merged| merged.listed.clone()));
        };
        retry(&state, "listing the notes of", || state.manifests.commit(list), drop).await?;
        state.reshape(|layers| replace(&mut layers.note_files, |file| is_source(&file.listed), merged.clone()));
        merged.iter().for_each(|merged| state.garbage.listed(&merged.path));
    }
}

/// Puts `new` in the place of some neighbours, unless they are gone already.
fn replace<T>(files: &mut Vec<T>, is_old: impl Fn(&T) -> bool, new: Option<T>) {
    if let Some(first) = files.iter().position(&is_old) {
        files.retain(|file| !is_old(file));
        files.splice(first..first, new);
    }
}

/// A file that has expired whole, or the newest ones, up to one that is much larger than they are.
fn due(files: &[Arc<NoteFile>]) -> Option<Vec<Arc<NoteFile>>> {
    if let Some(expired) = files.iter().find(|file| file.listed.expires <= now()) {
        return Some(vec![expired.clone()]);
    }
    let (mut first, mut notes) = (files.len(), 0);
    while first > 0 && (files.len() - first < MERGED_AT_ONCE - 1 || files[first - 1].listed.notes <= 2 * notes) {
        first -= 1;
        notes += files[first].listed.notes;
    }
    (files.len() - first >= MERGED_AT_ONCE).then(|| files[first..].to_vec())
}
