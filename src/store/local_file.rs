//! A file on this machine that is read many times, and so stays open if it may.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

/// Files that may stay open: a quarter of the usual limit of a process. Others are opened for each use.
static DESCRIPTORS: Semaphore = Semaphore::const_new(256);

#[derive(Debug)]
pub struct LocalFile {
    path: PathBuf,
    open: Mutex<Option<(Arc<File>, SemaphorePermit<'static>)>>,
}

impl LocalFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, open: Mutex::new(None) }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    /// `check` sees the file unless it is open already.
    pub fn open(&self, check: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Arc<File>> {
        if let Some((file, _)) = &*self.open.lock() {
            return Ok(file.clone());
        }
        let file = Arc::new(File::open(&self.path)?);
        check(&file)?;
        if let Ok(permit) = DESCRIPTORS.try_acquire() {
            *self.open.lock() = Some((file.clone(), permit));
        }
        Ok(file)
    }

    pub(super) fn close(&self) {
        // Closing a deleted file frees its blocks, which should not hold the lock.
        let open = self.open.lock().take();
        drop(open);
    }
}

/// Only a hint, and only on Linux.
pub(super) fn drop_pages(path: &Path) {
    #[cfg(target_os = "linux")]
    if let Ok(file) = File::open(path) {
        // SAFETY: the descriptor is open, and the call takes no pointer.
        unsafe { libc::posix_fadvise(std::os::fd::AsRawFd::as_raw_fd(&file), 0, 0, libc::POSIX_FADV_DONTNEED) };
    }
    let _ = path;
}
