//! A copy that is being written. It gets its name once it is complete, and leaves nothing if it is dropped.
//!
//! Everything here blocks. `None` means that the cache does without the copy.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use object_store::PutPayload;
use tempfile::NamedTempFile;

use super::{DiskCache, Room};

#[derive(Debug)]
pub(super) struct Draft {
    disk: Arc<DiskCache>,
    file: NamedTempFile,
    room: Room,
}

impl Draft {
    /// With room for `bytes`, which no copy gives up that has been read since `spared`.
    pub fn new(disk: &Arc<DiskCache>, bytes: u64, spared: i64) -> Option<Self> {
        let mut room = disk.no_room();
        disk.grow(&mut room, bytes, spared)?;
        Some(Self { file: disk.attempt(NamedTempFile::new_in(disk.folder.path()))?, disk: disk.clone(), room })
    }

    pub fn write_at(&self, position: u64, bytes: &[u8]) -> Option<()> {
        self.disk.attempt(self.file.as_file().write_all_at(bytes, position))
    }

    /// Adds a part of an upload. Its whole size is not known yet, so it may not empty the cache and then not fit.
    pub fn add(&mut self, mut position: u64, part: &PutPayload) -> Option<()> {
        let end = Some(position + part.content_length() as u64).filter(|&end| end <= self.disk.capacity / 2)?;
        self.disk.grow(&mut self.room, end, i64::MAX)?;
        for bytes in part {
            self.write_at(position, bytes)?;
            position += bytes.len() as u64;
        }
        Some(())
    }

    pub fn finish(self, name: &str, version: &str, bytes: u64) {
        let Self { disk, file, room } = self;
        disk.place(name, version, bytes, room, |path| file.persist(path).map(drop).map_err(|failed| failed.error));
    }
}
