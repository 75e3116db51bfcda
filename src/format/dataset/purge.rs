//! The end of a table.
//!
//! A delete cannot be made conditional, and may land long after another node has finished the purge and created a
//! table of the same name. So a purge deletes only what it listed while its own version was the newest, and the next
//! table uses none of those names: they are random or hold a version, and its versions go on from the purged one's.

use std::path::PathBuf;

use bytes::Bytes;
use object_store::ObjectMeta;
use object_store::path::Path;

use super::{Dataset, State, layout};
use crate::error::{Error, Result};
use crate::runtime::compute;
use crate::store::Store;

/// With a version's number, the name of an empty object beside the shards, whose fences stay too.
const MARK: &str = "purged.";

/// The last version of any table that was purged at `root`, or 0.
pub(super) async fn last_version(store: &Store, root: &Path) -> Result<u64> {
    let beside_shards = store.objects().list_with_delimiter(Some(&layout::mem_wal_root(root, ""))).await?.objects;
    let version = |object: &ObjectMeta| object.location.filename()?.strip_prefix(MARK)?.parse::<u64>().ok();
    Ok(beside_shards.iter().filter_map(version).max().unwrap_or(0))
}

impl Dataset {
    /// Deletes the table's files, apart from its shards, and returns their size. This version goes
    /// last, so that after a crash it still says that the table is being purged. The first version of a table that
    /// overwrites another stays.
    pub async fn purge(&self) -> Result<u64> {
        const KINDS: [&str; 5] = [layout::BLOBS, layout::DATA, layout::DELETIONS, layout::INDEXES, layout::KEY_INDEXES];
        let (manifest, mut files, mut rest, mut last) = (self.manifest_path(), Vec::new(), Vec::new(), Vec::new());
        for object in self.store.list(&self.root).await? {
            let folder = object.location.prefix_match(&self.root).and_then(|mut parts| parts.next());
            let Some(folder) = folder.map(|folder| folder.as_ref().to_owned()) else { continue };
            if object.location == manifest {
                last.push(object);
            } else if KINDS.contains(&folder.as_str()) {
                files.push(object);
            } else if !folder.ends_with(layout::MEM_WAL_SUFFIX) {
                rest.push(object);
            }
        }
        if self.state() == Some(State::Overwriting) {
            // Other programs may append to the new table at once, even within the second to which S3 rounds its times.
            // Cleanup removes any old file that this spares.
            let began = last.pop().filter(|_| self.fragments().is_empty()).map(|first| first.last_modified);
            files.retain(|file| Some(file.last_modified) < began);
        }
        let local =
            Vec::from_iter(KINDS.iter().filter_map(|&kind| self.store.local_path(&self.root.clone().join(kind))));
        let unlisted = compute(move || Ok(Unlisted::under(local))).await?;
        // If another purge has finished, the listing may be that of a new table.
        if !self.is_latest().await? {
            return Ok(0);
        }
        // These go first, since on a full disk the mark needs their room.
        let mut bytes = self.store.delete(files).await?;
        compute(move || unlisted.remove()).await?;
        let mark = layout::mem_wal_root(&self.root, "").join(format!("{MARK}{}", self.version()));
        self.store.put(&mark, Bytes::new()).await?;
        bytes += self.store.delete(rest).await? + self.store.delete(last).await?;
        self.store.cache().forget(|path| path.prefix_matches(&self.root));
        Ok(bytes)
    }
}

/// What a listing of a local disk leaves out.
#[derive(Default)]
struct Unlisted {
    /// Each comes before those in it.
    folders: Vec<PathBuf>,
    /// A put goes through `<name>#<n>`, which a crash leaves behind.
    staged: Vec<PathBuf>,
}

impl Unlisted {
    fn under(mut unread: Vec<PathBuf>) -> Self {
        let mut found = Self::default();
        while let Some(folder) = unread.pop() {
            for child in folder.read_dir().into_iter().flatten().flatten() {
                if child.file_type().is_ok_and(|kind| kind.is_dir()) {
                    unread.push(child.path());
                } else if child.file_name().as_encoded_bytes().contains(&b'#') {
                    found.staged.push(child.path());
                }
            }
            found.folders.push(folder);
        }
        found
    }

    fn remove(self) -> Result<()> {
        for file in self.staged {
            if let Err(error) = std::fs::remove_file(&file)
                && error.kind() != std::io::ErrorKind::NotFound
            {
                return Err(Error::Unavailable(format!("cannot remove {}: {error}", file.display())));
            }
        }
        for folder in self.folders.iter().rev() {
            // This fails if a new table has put anything there.
            let _ = std::fs::remove_dir(folder);
        }
        Ok(())
    }
}
