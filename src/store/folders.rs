//! What sets a file system apart from a bucket: a name shows before it is durable.

use std::path::PathBuf;

use async_trait::async_trait;
use object_store::path::Path;

use crate::error::{Error, Result};

#[async_trait]
pub trait Folders: std::fmt::Debug + Send + Sync {
    /// Makes the names in a folder durable, whoever put them there.
    async fn sync(&self, folder: &Path) -> Result<()>;
}

/// The folders under a local one.
#[derive(Debug)]
pub(super) struct LocalFolders(pub PathBuf);

#[async_trait]
impl Folders for LocalFolders {
    async fn sync(&self, folder: &Path) -> Result<()> {
        let folder = self.0.join(folder.as_ref());
        let synced = async { tokio::fs::File::open(&folder).await?.sync_all().await }.await;
        synced.map_err(|error| Error::Unavailable(format!("cannot sync {}: {error}", folder.display())))
    }
}
