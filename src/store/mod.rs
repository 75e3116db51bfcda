//! The one way to the bytes: a local folder or a cloud's bucket, with paths relative to its root.
//!
//! A put that returns is durable. Agreement between writers rests on create-only puts alone.

mod aws;
mod disk;
mod folders;
mod local_file;
mod location;
mod options;
mod private_copy;
mod requests;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, GetRange, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use prometheus_client::registry::Registry;
use tokio_util::task::AbortOnDropHandle;

use self::disk::DiskCache;
pub use self::disk::{Copies, DiskOptions, Kept, Object, SUMMED_BYTES};
pub use self::folders::Folders;
pub use self::local_file::LocalFile;
pub use self::options::StorageOptions;
use crate::budget::{Budget, Cache};
use crate::error::{Error, Result};
use crate::secrets::Hidden;

/// The pauses between the tries of a create-only put, in milliseconds.
const CREATE_PAUSES_MS: [u64; 6] = [2, 10, 50, 150, 400, 1000];
/// The pages of a smaller file are not worth a thread's waking.
const UNCACHED_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
pub struct Store(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    objects: Arc<dyn ObjectStore>,
    folder: Option<PathBuf>,
    folders: Option<Arc<dyn Folders>>,
    location: String,
    budget: Budget,
    cache: Cache,
    is_read_only: bool,
    /// Whether its options ask the cloud to encrypt what is put.
    is_encrypted: bool,
    /// The node's, which a folder only hands on to the buckets that its tables lie in.
    disk: Option<Arc<DiskCache>>,
    /// With the task that sweeps them.
    copies: Option<(Copies, AbortOnDropHandle<()>)>,
    hidden: Hidden,
}

/// Who holds a name after a create-only put.
#[derive(Debug, PartialEq)]
pub enum Created {
    Ours,
    Theirs(Bytes),
}

impl Store {
    pub fn new(objects: Arc<dyn ObjectStore>, budget: Budget) -> Self {
        let location = objects.to_string();
        Self(Arc::new(Shared {
            objects,
            folder: None,
            folders: None,
            location,
            cache: budget.cache().for_new_store(),
            budget,
            is_read_only: false,
            is_encrypted: false,
            disk: None,
            copies: None,
            hidden: Hidden::default(),
        }))
    }

    /// Changes a store that nobody else holds yet.
    fn with(mut self, change: impl FnOnce(&mut Shared)) -> Self {
        change(Arc::get_mut(&mut self.0).expect("the store is new"));
        self
    }

    /// The folder or URL, which holds no secret.
    pub fn location(&self) -> &str {
        &self.0.location
    }

    /// Makes a new store one whose names show before they are durable.
    pub fn with_folders(self, folders: Arc<dyn Folders>) -> Self {
        self.with(|shared| shared.folders = Some(folders))
    }

    /// Makes a new store a replica's.
    pub fn read_only(self) -> Self {
        self.with(|shared| shared.is_read_only = true)
    }

    pub fn is_read_only(&self) -> bool {
        self.0.is_read_only
    }

    /// Comes before whatever a replica must leave to others.
    pub fn check_writable(&self) -> Result<()> {
        let refusal = || Error::Denied("this node is a read replica; send this call to a writing node".into());
        if self.is_read_only() { Err(refusal()) } else { Ok(()) }
    }

    pub fn objects(&self) -> &Arc<dyn ObjectStore> {
        &self.0.objects
    }

    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    pub fn cache(&self) -> &Cache {
        &self.0.cache
    }

    /// Where an object lies if the store is a local folder, for reads too small to be worth a thread hop.
    pub fn local_path(&self, path: &Path) -> Option<PathBuf> {
        self.0.folder.as_ref().map(|folder| folder.join(path.as_ref()))
    }

    /// Says that a durable object of this size will hardly be read again. In a folder, the system then uses its pages
    /// for the next one, instead of taking fresh ones or those of files that are searched.
    pub fn uncache(&self, path: &Path, bytes: usize) {
        if bytes >= UNCACHED_BYTES
            && let Some(file) = self.local_path(path)
        {
            tokio::task::spawn_blocking(move || local_file::drop_pages(&file));
        }
    }

    /// This store's part of the disk cache.
    pub fn copies(&self) -> Option<&Copies> {
        self.0.copies.as_ref().map(|(copies, _)| copies)
    }

    /// Whether files of this size in all are read from a local disk, once they are in use.
    pub fn fits_on_disk(&self, bytes: u64) -> bool {
        self.0.folder.is_some() || self.0.disk.as_ref().is_some_and(|disk| bytes <= disk.capacity)
    }

    /// Those of all the node's stores.
    pub fn register_metrics(&self, registry: &mut Registry) {
        requests::register_metrics(registry.sub_registry_with_prefix("store"));
        self.0.disk.iter().for_each(|disk| disk.register_metrics(registry));
    }

    pub async fn get(&self, path: &Path) -> Result<Option<Bytes>> {
        let Some(found) = if_found(self.objects().get(path).await)? else { return Ok(None) };
        Ok(Some(found.bytes().await?))
    }

    pub async fn head(&self, path: &Path) -> Result<Option<ObjectMeta>> {
        if_found(self.objects().head(path).await)
    }

    /// An object's last `bytes` bytes, or all of a shorter one, and what the store says of it.
    pub async fn get_end(&self, path: &Path, bytes: u64) -> Result<(Bytes, ObjectMeta)> {
        let get = |range| self.objects().get_opts(path, GetOptions { range, ..GetOptions::default() });
        let found = match get(Some(GetRange::Suffix(bytes))).await {
            // Azure counts ranges only from the start.
            Err(object_store::Error::NotSupported { .. }) => {
                let start = self.objects().head(path).await?.size.checked_sub(bytes);
                get(start.map(GetRange::Offset)).await?
            }
            found => found?,
        };
        let stored = found.meta.clone();
        Ok((found.bytes().await?, stored))
    }

    pub async fn put(&self, path: &Path, payload: impl Into<PutPayload>) -> Result<()> {
        self.objects().put(path, payload.into()).await?;
        Ok(())
    }

    /// Stores `payload` unless the name is taken. After an error the outcome is unknown.
    ///
    /// A put can land though its reply is lost, so an object with these very bytes counts as ours:
    /// they must differ from what any other writer would put. S3 also reports a conflict with a
    /// rival put that then fails, so a conflict over a name that holds nothing is tried again.
    pub async fn create(&self, path: &Path, payload: impl Into<PutPayload>) -> Result<Created> {
        let payload = payload.into();
        let mut pauses = CREATE_PAUSES_MS.into_iter();
        loop {
            let error = match self.objects().put_opts(path, payload.clone(), PutMode::Create.into()).await {
                Ok(_) => return Ok(Created::Ours),
                Err(conflict @ object_store::Error::AlreadyExists { .. }) => match self.get(path).await {
                    Ok(Some(stored)) => {
                        self.sync_name(path).await?;
                        return Ok(if stored == Bytes::from(payload) {
                            Created::Ours
                        } else {
                            Created::Theirs(stored)
                        });
                    }
                    Ok(None) => conflict.into(),
                    Err(error) => error,
                },
                Err(error) => Error::from(error),
            };
            let Some(pause) = pauses.next() else { return Err(error) };
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
    }

    /// Makes an object that has been seen durable. In a folder, its writer may have died or failed before it did.
    pub async fn sync_name(&self, path: &Path) -> Result<()> {
        let Some(folders) = &self.0.folders else { return Ok(()) };
        folders.sync(&path.parent().unwrap_or_default()).await
    }

    /// Every object under `prefix`, at any depth, in no particular order.
    pub async fn list(&self, prefix: &Path) -> Result<Vec<ObjectMeta>> {
        Ok(self.objects().list(Some(prefix)).try_collect().await?)
    }

    /// The folders directly under `prefix`.
    pub async fn folders(&self, prefix: &Path) -> Result<Vec<Path>> {
        Ok(self.objects().list_with_delimiter(Some(prefix)).await?.common_prefixes)
    }

    /// Deletes an object, if it is there.
    pub async fn remove(&self, path: &Path) -> Result<()> {
        if_found(self.objects().delete(path).await).map(drop)
    }

    /// Deletes objects in no particular order, and returns their size. One that is gone already is no error.
    pub async fn delete(&self, objects: Vec<ObjectMeta>) -> Result<u64> {
        let bytes = objects.iter().map(|object| object.size).sum();
        let mut deleted = self.objects().delete_stream(stream::iter(objects).map(|object| Ok(object.location)).boxed());
        while let Some(result) = deleted.next().await {
            if_found(result)?;
        }
        Ok(bytes)
    }

    /// Deletes everything under a prefix that nobody writes to any more, and returns its size.
    pub async fn delete_folder(&self, prefix: &Path) -> Result<u64> {
        let bytes = self.delete(self.list(prefix).await?).await?;
        // On a local disk that leaves empty folders, and the staged files of puts that a crash cut short.
        if let Some(folder) = self.local_path(prefix)
            && let Err(error) = tokio::fs::remove_dir_all(&folder).await
            && error.kind() != std::io::ErrorKind::NotFound
        {
            return Err(Error::Unavailable(format!("cannot remove {}: {error}", folder.display())));
        }
        Ok(bytes)
    }
}

fn if_found<T>(outcome: object_store::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}
