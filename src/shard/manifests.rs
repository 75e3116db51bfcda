//! An owner's hold on the chain of shard manifests.
//!
//! A successor's claim is the next version after the last one that its predecessor wrote, and
//! cleanup keeps both. So an old owner's next commit always collides with the claim, and one GET of
//! the next version tells an owner whether it has a successor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use tokio::sync::Mutex;

use crate::error::{Error, Result};
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::Writer;
use crate::store::{Created, Store};

pub(super) struct Manifests {
    store: Store,
    paths: ShardPaths,
    writer: Writer,
    current: ArcSwap<ShardManifest>,
    committing: Mutex<()>,
    is_given_up: AtomicBool,
}

impl Manifests {
    pub fn new(store: Store, paths: ShardPaths, writer: Writer, claim: ShardManifest) -> Self {
        let (committing, is_given_up) = Default::default();
        Self { store, paths, writer, current: ArcSwap::from_pointee(claim), committing, is_given_up }
    }

    /// From now on a successor may be this very node, so calls that meet one are told to try again.
    pub fn give_up(&self) {
        self.is_given_up.store(true, Ordering::SeqCst);
    }

    pub fn writer(&self) -> Writer {
        self.writer
    }

    /// The newest version known. It is durable.
    pub fn current(&self) -> Arc<ShardManifest> {
        self.current.load_full()
    }

    /// Fails with `Fenced` if the shard had a successor when this was called.
    pub async fn refresh(&self) -> Result<()> {
        while let Some(next) = read(&self.store, &self.paths, self.current().version() + 1).await? {
            // It may be from a commit of ours that failed in its sync.
            self.store.sync_name(&self.paths.manifests.path(next.version())).await?;
            self.advance(next)?;
        }
        Ok(())
    }

    /// Writes the next version. After an error it may have landed, so `change` must be safe to repeat.
    pub async fn commit(&self, change: impl Fn(&mut ShardManifest)) -> Result<()> {
        let _turn = self.committing.lock().await;
        loop {
            let mut next = self.current().next(self.writer.id);
            change(&mut next);
            // Other nodes keep what they have read of a sealed shard.
            if next.sealed_for().is_some() && next.sealed_for() == self.current().sealed_for() {
                return Err(Error::Unavailable(format!("{} is sealed", self.paths.root)));
            }
            match write(&self.store, &self.paths, &next).await? {
                None => return self.advance(next),
                Some(other) => self.advance(other)?,
            }
        }
    }

    fn advance(&self, next: ShardManifest) -> Result<()> {
        if next.epoch() > self.writer.epoch {
            if self.is_given_up.load(Ordering::SeqCst) {
                return Err(Error::Unavailable("the table is closed".into()));
            }
            let (shard, ours, theirs) = (self.paths.id, self.writer.epoch, next.epoch());
            return Err(Error::Fenced { shard, ours, theirs, by_pennon: next.is_by_pennon() });
        }
        let next = Arc::new(next);
        self.current.rcu(|current| if next.version() > current.version() { &next } else { current }.clone());
        Ok(())
    }
}

pub(super) async fn read(store: &Store, paths: &ShardPaths, version: u64) -> Result<Option<ShardManifest>> {
    let path = paths.manifests.path(version);
    store.get(&path).await?.map(|bytes| ShardManifest::decode(&bytes, &path, version)).transpose()
}

/// The newest version, by a listing. Cleanup leaves gaps, so probing upwards could stop short.
pub(super) async fn newest(store: &Store, paths: &ShardPaths) -> Result<Option<ShardManifest>> {
    loop {
        let listed = store.list(&paths.manifests.folder).await?;
        let Some(version) = listed.iter().filter_map(|object| paths.manifests.number(&object.location)).max() else {
            return Ok(None);
        };
        if let Some(manifest) = read(store, paths, version).await? {
            return Ok(Some(manifest));
        }
    }
}

/// Creates a version, or returns the one that is there in its place.
pub(super) async fn write(
    store: &Store,
    paths: &ShardPaths,
    manifest: &ShardManifest,
) -> Result<Option<ShardManifest>> {
    let path = paths.manifests.path(manifest.version());
    match store.create(&path, manifest.encode()).await? {
        Created::Ours => Ok(None),
        Created::Theirs(bytes) => ShardManifest::decode(&bytes, &path, manifest.version()).map(Some),
    }
}
