//! The cache of everything decoded from the store's immutable files.

use std::any::{Any, TypeId};
use std::future::Future;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use object_store::path::Path;
use quick_cache::sync::DefaultLifecycle;
use quick_cache::{Equivalent, OptionsBuilder, Weighter};

use crate::error::{Error, Result};

/// What an entry costs besides its value and its path.
const ENTRY_BYTES: usize = 160;

/// A value that knows how much memory it holds. It must not hold a handle on the cache.
pub trait Cached: Any + Send + Sync {
    fn bytes(&self) -> usize;
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key(Path, TypeId, u64, Scope);

/// Tells one store's objects from another's of the same path.
type Scope = u64;

/// Hashes as `Key` does, so that a hit allocates nothing.
#[derive(Hash)]
struct BorrowedKey<'a>(&'a Path, TypeId, u64, Scope);

impl Equivalent<Key> for BorrowedKey<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        (self.2, self.1, self.3, self.0) == (key.2, key.1, key.3, &key.0)
    }
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Key, Arc<dyn Cached>> for ByBytes {
    fn weight(&self, key: &Key, value: &Arc<dyn Cached>) -> u64 {
        (ENTRY_BYTES + key.0.as_ref().len() + value.bytes()) as u64
    }
}

/// An entry is named by the object that it came from, its Rust type, and a number of the caller's choice.
#[derive(Debug)]
pub struct Cache(Arc<quick_cache::sync::Cache<Key, Arc<dyn Cached>, ByBytes, foldhash::fast::RandomState>>, Scope);

impl Cache {
    pub(super) fn new(bytes: usize) -> Self {
        // An entry must fit its shard, and a graph can be a large part of the whole cache.
        let options = OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(1 << 14)
            .weight_capacity(bytes as u64)
            .build()
            .expect("both capacities are set");
        let entries =
            quick_cache::sync::Cache::with_options(options, ByBytes, Default::default(), DefaultLifecycle::default());
        Self(Arc::new(entries), 0)
    }

    /// The same memory, for the objects of one more store.
    pub fn for_new_store(&self) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(self.0.clone(), NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn resize(&self, bytes: usize) {
        self.0.set_capacity(bytes as u64);
    }

    pub fn bytes(&self) -> usize {
        self.0.weight() as usize
    }

    /// Whether this much more would evict nothing.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.0.weight() + bytes as u64 <= self.0.capacity()
    }

    pub fn get<T: Cached>(&self, object: &Path, part: u64) -> Option<Arc<T>> {
        self.0.get(&BorrowedKey(object, TypeId::of::<T>(), part, self.1)).map(downcast)
    }

    pub fn insert<T: Cached>(&self, object: &Path, part: u64, value: Arc<T>) {
        self.0.insert(Key(object.clone(), TypeId::of::<T>(), part, self.1), value);
    }

    /// Callers that miss together share one load. A failure is not cached.
    pub async fn get_or_load<T: Cached, F: Future<Output = Result<T>>>(
        &self,
        object: &Path,
        part: u64,
        load: impl FnOnce() -> F,
    ) -> Result<Arc<T>> {
        if let Some(value) = self.get(object, part) {
            return Ok(value);
        }
        let key = Key(object.clone(), TypeId::of::<T>(), part, self.1);
        // Boxed, so that a hit does not pay for moving the loader's large future.
        let load = Box::pin(async { Ok::<Arc<dyn Cached>, Error>(Arc::new(load().await?)) });
        self.0.get_or_insert_async(&key, load).await.map(downcast)
    }

    /// Drops what came from the objects that are no longer read.
    pub fn forget(&self, gone: impl Fn(&Path) -> bool) {
        self.0.retain(|key, _| key.3 != self.1 || !gone(&key.0));
    }
}

fn downcast<T: Cached>(value: Arc<dyn Cached>) -> Arc<T> {
    (value as Arc<dyn Any + Send + Sync>).downcast().expect("the key holds the type")
}
