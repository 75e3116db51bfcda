//! Proof that an owner's process has ended, so that its successor on the same machine has no lease to wait for.
//!
//! The process locks an empty temporary file, and the system lets go of that once none of its threads can run.
//! A file that is there and not locked is the proof. Anything else, a missing file too, proves nothing.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;
use uuid::Uuid;

use crate::runtime::new_id;

/// The witnesses whose files this process has found unlocked, and has removed.
static ENDED: Mutex<Vec<Uuid>> = Mutex::new(Vec::new());

/// Testifies that this process runs.
pub struct Witness {
    id: Uuid,
    path: PathBuf,
    locked: File,
}

impl Witness {
    /// Fails on any system but Linux.
    pub fn new() -> io::Result<Self> {
        let id = new_id();
        let path = path_of(id)?;
        let witness = Self { id, locked: File::create_new(&path)?, path };
        witness.locked.try_lock()?;
        Ok(witness)
    }

    pub fn id(&self) -> Uuid {
        self.id
    }

    pub fn path(&self) -> &std::path::Path {
        &self.path
    }
}

impl Drop for Witness {
    /// The file goes before the lock does, since the process may run on.
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

pub(super) fn has_ended(witness: Uuid) -> bool {
    let mut ended = ENDED.lock();
    let take_proof = || -> io::Result<()> {
        let path = path_of(witness)?;
        File::open(&path)?.try_lock_shared()?;
        // This fails if a living process has dropped its witness since the file was opened.
        fs::remove_file(path)
    };
    if !ended.contains(&witness) && take_proof().is_ok() {
        ended.push(witness);
    }
    ended.contains(&witness)
}

/// The name is of one machine's one boot, since a shared file system may not share its locks.
fn path_of(witness: Uuid) -> io::Result<PathBuf> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(std::env::temp_dir().join(format!("pennon-{witness}-{}.lock", boot.trim())))
}
