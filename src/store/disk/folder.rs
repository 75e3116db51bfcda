//! The disk cache's folder. Nodes that are given the same parent each lock a numbered folder in it, and touch
//! nothing else there.

use std::fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

const PREFIX: &str = "pennon-cache-";
/// Ends the search on a file system that gives every new folder to another user.
const MOST_NODES: u32 = 64;
const PRIVATE: u32 = 0o700;
/// The cache leaves one in so many of its disk's bytes free, up to a limit.
const FREE_SHARE: u64 = 20;
const MOST_FREE_BYTES: u64 = 1 << 30;

#[derive(Debug)]
pub(super) struct Folder {
    path: PathBuf,
    locked: Mutex<File>,
}

pub(super) fn default_parent() -> io::Result<PathBuf> {
    let caches = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let caches = caches.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(caches.ok_or_else(|| io::Error::other("the user has no home folder"))?.join("pennon"))
}

pub(super) fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(PRIVATE).create(folder)
}

impl Folder {
    /// The first folder that no running node has.
    pub fn take(parent: &Path) -> io::Result<Self> {
        let parent = std::path::absolute(parent)?;
        for number in 0..MOST_NODES {
            let path = parent.join(format!("{PREFIX}{number}"));
            create_private(&path)?;
            if let Some(locked) = lock(&path)? {
                return Ok(Self { path, locked: Mutex::new(locked) });
            }
        }
        Err(io::Error::other("no folder in it is both free and this user's own"))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the folder again if it has been deleted, and says whether it had.
    pub fn renew(&self) -> io::Result<bool> {
        let mut locked = self.locked.lock();
        let identity = |about: Metadata| (about.dev(), about.ino());
        if fs::symlink_metadata(&self.path).map(identity).ok() == Some(identity(locked.metadata()?)) {
            return Ok(false);
        }
        create_private(&self.path)?;
        *locked = lock(&self.path)?.ok_or_else(|| io::Error::other("its folder was deleted, and is another's now"))?;
        Ok(true)
    }

    /// Every file, by its path from here.
    pub fn files(&self) -> io::Result<Vec<(PathBuf, Metadata)>> {
        let (mut folders, mut files) = (vec![PathBuf::new()], Vec::new());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.path.join(&folder))? {
                let entry = entry?;
                let (path, about) = (folder.join(entry.file_name()), entry.metadata()?);
                if about.is_dir() { folders.push(path) } else { files.push((path, about)) }
            }
        }
        Ok(files)
    }

    /// How much more the disk can give. It is below 0 if the disk is nearly full.
    pub fn spare_bytes(&self) -> io::Result<i64> {
        // SAFETY: the struct holds only integers, for which zero is valid.
        let mut disk: libc::statvfs = unsafe { std::mem::zeroed() };
        // SAFETY: the pointer is to a live struct of the type that the call fills.
        if unsafe { libc::fstatvfs(self.locked.lock().as_raw_fd(), &raw mut disk) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let bytes = |blocks| (u128::from(blocks) * u128::from(disk.f_frsize)).min(1 << 60) as u64;
        Ok(bytes(disk.f_bavail) as i64 - (bytes(disk.f_blocks) / FREE_SHARE).min(MOST_FREE_BYTES) as i64)
    }

    /// Removes a file, which may be gone already, and the folders that this leaves empty.
    pub fn remove(&self, file: &Path) {
        _ = fs::remove_file(file);
        _ = file.ancestors().skip(1).take_while(|&folder| folder != self.path).try_for_each(fs::remove_dir);
    }

    /// Removes the folders of nodes that no longer run.
    pub fn remove_abandoned(&self) -> io::Result<()> {
        for entry in fs::read_dir(self.path.parent().expect("the path is absolute")).into_iter().flatten() {
            let path = entry?.path();
            let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix(PREFIX)?.parse::<u32>().ok());
            if number.is_some()
                && let Some(_locked) = lock(&path)?
            {
                fs::remove_dir_all(&path)?;
            }
        }
        Ok(())
    }
}

/// `None` if a node has the folder, or if it is a link or another user's, who could read and change the copies.
fn lock(path: &Path) -> io::Result<Option<File>> {
    let about = fs::symlink_metadata(path)?;
    // SAFETY: the call takes nothing, and cannot fail.
    if !about.is_dir() || about.uid() != unsafe { libc::geteuid() } {
        return Ok(None);
    }
    let folder = File::open(path)?;
    match folder.try_lock() {
        Ok(()) => folder.set_permissions(Permissions::from_mode(PRIVATE)).map(|()| Some(folder)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
