//! Opens the store that a user names, and makes sure that writers can agree through it.

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::SpawnedReqwestConnector;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::folders::LocalFolders;
use super::options::GOOGLE_TOKEN;
use super::requests::Counted;
use super::{Copies, Created, DiskCache, DiskOptions, StorageOptions, Store, aws};
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::{runtime, secrets};

const KINDS: &str = "a store is a folder, s3://bucket/prefix, az://container/prefix, \
                     abfss://container@account.dfs.core.windows.net/prefix or gs://bucket/prefix";

impl Store {
    /// Opens a folder or a bucket. A bucket's connections live on the calling runtime.
    pub async fn connect(location: &str, options: &StorageOptions, budget: Budget, is_read_only: bool) -> Result<Self> {
        let open = |folder: &str, budget| {
            if !is_read_only {
                return Self::open(folder, budget);
            }
            std::fs::read_dir(folder).map_err(|error| refused(folder, error))?;
            Self::open(folder, budget).map(Self::read_only)
        };
        let hidden = secrets::hide(options.secrets());
        options.check().map_err(Error::invalid)?;
        let url = match location.split_once("://") {
            None => return open(location, budget),
            Some(("file", folder)) => return open(folder, budget),
            // Until it is known to hold no secret, the location is not quoted.
            Some(_) => parse(location).map_err(|error| Error::Invalid(format!("cannot open the store: {error}")))?,
        };
        let objects = bucket(&url, options).await.map_err(|error| refused(location, error))?;
        let store = Self::new(objects, budget).with(|shared| {
            (shared.location, shared.hidden, shared.is_encrypted) = (location.to_owned(), hidden, options.encrypts());
        });
        if is_read_only {
            return Ok(store.read_only());
        }
        store.check_conditional_puts().await?;
        Ok(store)
    }

    /// Opens a folder, which is created if need be.
    pub fn open(folder: &str, budget: Budget) -> Result<Self> {
        Self::open_folder(folder, budget).map_err(|error| refused(folder, error))
    }

    /// Comes before any HTTP client is built.
    pub fn install_tls_provider() {
        // This fails only where a provider is installed already.
        #[expect(deprecated, reason = "the successor adds only post-quantum key exchange, and a long C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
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
        let location = folder.display().to_string();
        let store = Self::new(objects, budget).with_folders(Arc::new(LocalFolders(folder.clone())));
        Ok(store.with(|shared| (shared.location, shared.folder) = (location, Some(folder))))
    }

    /// Gives a node's new store its disk cache.
    pub async fn with_disk_cache(self, options: DiskOptions) -> Result<Self> {
        let named = options.folder.clone();
        if options.bytes == Some(0) || (named.is_none() && !self.is_cached_by_default()) {
            return Ok(self);
        }
        match (runtime::compute(move || Ok(DiskCache::open(&options))).await?, named) {
            (Ok(disk), _) => Ok(self.sharing(disk)),
            (Err(error), Some(folder)) => {
                Err(Error::Invalid(format!("cannot keep the disk cache in {}: {error}", folder.display())))
            }
            (Err(error), None) => {
                tracing::warn!(
                    "the disk cache is off, since its default folder cannot be used; see --cache-dir: {error}"
                );
                Ok(self)
            }
        }
    }

    /// Has a new store use the disk cache of the node's own.
    pub fn with_disk_cache_of(self, home: &Self) -> Self {
        match home.0.disk.clone().filter(|disk| disk.is_named || self.is_cached_by_default()) {
            Some(disk) => self.sharing(disk),
            None => self,
        }
    }

    /// Whoever has a bucket's objects encrypted would not expect plain copies in a home folder.
    fn is_cached_by_default(&self) -> bool {
        self.0.folder.is_none() && !self.0.is_encrypted
    }

    fn sharing(self, disk: Arc<DiskCache>) -> Self {
        self.with(|shared| {
            if shared.folder.is_none() {
                let copies = Copies::new(disk.clone(), shared.objects.clone(), &shared.location, shared.budget.clone());
                shared.objects = Arc::new(copies.clone());
                shared.copies = Some((copies.clone(), AbortOnDropHandle::new(tokio::spawn(copies.keep_sweeping()))));
            }
            shared.disk = Some(disk);
        })
    }

    /// Some stores, and some proxies, answer a create-only put by overwriting.
    async fn check_conditional_puts(&self) -> Result<()> {
        let path = Path::from(format!("_pennon_probe_{}", uuid::Uuid::new_v4().simple()));
        let probe = async {
            self.create(&path, "first").await?;
            let second = self.create(&path, "second").await?;
            self.objects().delete(&path).await?;
            Ok::<_, Error>(second == Created::Theirs("first".into()))
        };
        match probe.await {
            Ok(true) => Ok(()),
            Ok(false) => Err(refused(
                self.location(),
                "it ignores conditional puts (If-None-Match), so two writers could overwrite each other's rows",
            )),
            Err(error) => Err(Error::Unavailable(format!("cannot write to {}: {error}", self.location()))),
        }
    }
}

fn refused(location: &str, reason: impl std::fmt::Display) -> Error {
    Error::Invalid(secrets::scrub(format!("cannot open the store {location}: {reason:#}")))
}

fn parse(location: &str) -> anyhow::Result<Url> {
    let url = Url::parse(location).ok().filter(Url::has_host).context(KINDS)?;
    // Azure writes its container where other URLs have a user. A secret key may hold a slash.
    let has_user = !url.username().is_empty() && !["az", "abfss"].contains(&url.scheme());
    ensure!(
        !has_user && url.password().is_none() && url.port().is_none() && url.query().is_none(),
        "its URL has a user, a password, a port or a query: give credentials and endpoints as storage options"
    );
    Ok(url)
}

async fn bucket(url: &Url, options: &StorageOptions) -> anyhow::Result<Arc<dyn ObjectStore>> {
    Store::install_tls_provider();
    let connector = Counted(SpawnedReqwestConnector::new(tokio::runtime::Handle::current()));
    let retry = options.retry()?;
    let bucket: Arc<dyn ObjectStore> = match url.scheme() {
        // Lance's `s3+ddb` is left out: its writers agree through DynamoDB, and would not see our commits.
        "s3" => {
            let builder = aws::builder(url.host_str().context(KINDS)?, options).await?;
            Arc::new(builder.with_retry(retry).with_http_connector(connector).build()?)
        }
        "az" | "abfss" => {
            let mut builder = MicrosoftAzureBuilder::new().with_client_options(options.client()?);
            // App Service and Container Apps name their identity's endpoint so.
            let identity = std::env::var("IDENTITY_ENDPOINT").ok().map(|url| (AzureConfigKey::MsiEndpoint, url));
            for (key, value) in identity.into_iter().chain(options.with_variables("AZURE_")) {
                builder = builder.with_config(key, value);
            }
            Arc::new(builder.with_url(url.as_str()).with_retry(retry).with_http_connector(connector).build()?)
        }
        "gs" => {
            let mut builder = GoogleCloudStorageBuilder::new().with_client_options(options.client()?);
            let token = options.own(GOOGLE_TOKEN).map(|token| (GoogleConfigKey::BearerToken, token));
            for (key, value) in options.with_variables("GOOGLE_").into_iter().chain(token) {
                builder = builder.with_config(key, value);
            }
            Arc::new(builder.with_url(url.as_str()).with_retry(retry).with_http_connector(connector).build()?)
        }
        _ => bail!(KINDS),
    };
    Ok(Arc::new(PrefixStore::new(bucket, Path::from_url_path(url.path())?)))
}
