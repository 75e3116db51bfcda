//! A file that appears whole or not at all.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// Dropping it leaves whatever was there before.
pub struct Replacement {
    staged: NamedTempFile,
    path: PathBuf,
}

impl Replacement {
    pub fn of(path: &Path) -> Result<Self> {
        // A link stays a link, and a private file stays private.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let permissions = path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
        let folder = path.parent().filter(|folder| folder.is_dir()).context("its folder does not exist")?;
        Ok(Self { staged: tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?, path })
    }

    pub fn file(&self) -> &File {
        self.staged.as_file()
    }

    pub fn finish(self) -> Result<()> {
        self.file().sync_all()?;
        self.staged.persist(self.path)?;
        Ok(())
    }
}
