//! Opens the store that a user names.

use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use object_store::client::SpawnedReqwestConnector;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use url::Url;

use super::{Shared, Store};
use crate::budget::Budget;
use crate::error::{Error, Result};

impl Store {
    /// `location` is a folder, which is created if need be, or `s3://bucket/prefix`. S3 takes its
    /// settings from the `AWS_*` variables, and its connections live on the calling runtime.
    pub fn open(location: &str, budget: Budget) -> Result<Self> {
        let opened = match location.split_once("://") {
            None => Self::open_folder(location, budget),
            Some(("file", folder)) => Self::open_folder(folder, budget),
            Some(("s3", _)) => Self::open_s3(location, budget),
            Some(_) => Err(anyhow::anyhow!("a store is a folder or s3://bucket/prefix")),
        };
        opened.map_err(|error| Error::Invalid(format!("cannot open the store {location}: {error:#}")))
    }

    fn open_folder(folder: &str, budget: Budget) -> anyhow::Result<Self> {
        let missing = std::path::absolute(folder)?.ancestors().take_while(|folder| !folder.exists()).count();
        std::fs::create_dir_all(folder)?;
        let folder = std::fs::canonicalize(folder)?;
        // A new folder survives a power cut only once its parent is synced.
        for parent in folder.ancestors().skip(1).take(missing) {
            std::fs::File::open(parent)?.sync_all()?;
        }
        let objects = Arc::new(LocalFileSystem::new_with_prefix(&folder)?.with_fsync(true));
        Ok(Self(Arc::new(Shared { objects, folder: Some(folder), budget })))
    }

    fn open_s3(location: &str, budget: Budget) -> anyhow::Result<Self> {
        // This fails only where a provider is installed already.
        #[expect(deprecated, reason = "the successor adds only post-quantum key exchange, and a long C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let bucket = AmazonS3Builder::from_env()
            .with_url(location)
            .with_http_connector(SpawnedReqwestConnector::new(tokio::runtime::Handle::current()))
            .build()?;
        let prefix = Path::from_url_path(Url::parse(location)?.path())?;
        Ok(Self::new(Arc::new(PrefixStore::new(bucket, prefix)), budget))
    }
}
