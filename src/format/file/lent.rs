//! A file's bytes and the node's cache, in the shapes that Lance's decoders ask for.

use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use lance_core::cache::{CacheBackend, CacheCodec, CacheEntry, InternalCacheKey};
use lance_core::deepsize::{Context, DeepSizeOf};
use lance_encoding::EncodingsIo;
use lance_io::traits::Reader;
use object_store::path::Path;
use tokio_util::task::AbortOnDropHandle;

use super::source::Source;
use crate::budget::Cached;
use crate::error::{Error, Result};

/// One file, lent to Lance for one call.
#[derive(Clone, Debug)]
pub(super) struct Lent {
    source: Arc<Source>,
    file_bytes: u64,
    /// The end of the file, if that has been read already.
    tail: Bytes,
    /// Lance rewraps errors on their way out, so the store's own is kept here.
    failure: Arc<OnceLock<Error>>,
}

impl Lent {
    pub fn new(source: &Arc<Source>, file_bytes: u64, tail: Bytes) -> Self {
        Self { source: source.clone(), file_bytes, tail, failure: Arc::default() }
    }

    /// Runs the call. If it fails or panics though the store did not, the bytes are at fault.
    pub async fn run<T>(&self, call: BoxFuture<'_, lance_core::Result<T>>) -> Result<T> {
        let reason = match AssertUnwindSafe(call).catch_unwind().await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it cannot be decoded".into(),
        };
        Err(self.failure.get().cloned().unwrap_or_else(|| Error::damaged(&self.source.path, reason)))
    }

    async fn read(self, ranges: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let tail_start = self.file_bytes - self.tail.len() as u64;
        let read = match &ranges[..] {
            _ if ranges.iter().any(|range| range.start > range.end || range.end > self.file_bytes) => {
                Err(Error::damaged(&self.source.path, "it refers to bytes past its end"))
            }
            [range] if range.start >= tail_start => {
                Ok(vec![self.tail.slice((range.start - tail_start) as usize..(range.end - tail_start) as usize)])
            }
            _ => self.source.read_many(&ranges).await,
        };
        read.inspect_err(|error| drop(self.failure.set(error.clone())))
    }
}

impl EncodingsIo for Lent {
    fn submit_request(&self, ranges: Vec<Range<u64>>, _: u64) -> BoxFuture<'static, lance_core::Result<Vec<Bytes>>> {
        let failed = |error: Error| lance_core::Error::io(error.to_string());
        let read = self.clone().read(ranges);
        if self.source.is_local() {
            return read.map(move |read| read.map_err(failed)).boxed();
        }
        // The decoder awaits one page after another, so the requests must be under way before that.
        let (read, failure) = (AbortOnDropHandle::new(tokio::spawn(read)), self.failure.clone());
        async move { read.await.map_err(|error| failed(failure.get_or_init(|| error.into()).clone()))?.map_err(failed) }
            .boxed()
    }
}

impl Reader for Lent {
    fn path(&self) -> &Path {
        &self.source.path
    }

    fn block_size(&self) -> usize {
        self.tail.len()
    }

    fn io_parallelism(&self) -> usize {
        1
    }

    fn size(&self) -> BoxFuture<'_, object_store::Result<usize>> {
        async { Ok(self.file_bytes as usize) }.boxed()
    }

    fn get_range(&self, range: Range<usize>) -> BoxFuture<'static, object_store::Result<Bytes>> {
        let read = self.submit_single(range.start as u64..range.end as u64, 0);
        async { read.await.map_err(|error| object_store::Error::Generic { store: "Pennon", source: error.into() }) }
            .boxed()
    }

    fn get_all(&self) -> BoxFuture<'_, object_store::Result<Bytes>> {
        self.get_range(0..self.file_bytes as usize)
    }
}

impl DeepSizeOf for Lent {
    fn deep_size_of_children(&self, _: &mut Context) -> usize {
        self.tail.len()
    }
}

/// What the decoder keeps of a page: its table of chunks, and its dictionary.
struct PageState {
    key: InternalCacheKey,
    entry: CacheEntry,
    bytes: usize,
}

impl Cached for PageState {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

/// Lance's keys are hashes, so any half of one serves as a number.
fn part(key: &InternalCacheKey) -> u64 {
    u128::from_le_bytes(key.into_bytes()) as u64
}

#[async_trait]
impl CacheBackend for Lent {
    async fn get(&self, key: &InternalCacheKey, _: Option<CacheCodec>) -> Option<CacheEntry> {
        let state = self.source.store.cache().get::<PageState>(&self.source.path, part(key))?;
        (state.key == *key).then(|| state.entry.clone())
    }

    async fn insert(&self, key: &InternalCacheKey, entry: CacheEntry, bytes: usize, _: Option<CacheCodec>) {
        self.source.store.cache().insert(&self.source.path, part(key), Arc::new(PageState { key: *key, entry, bytes }));
    }

    async fn get_or_insert<'a>(
        &self,
        key: &InternalCacheKey,
        load: BoxFuture<'a, lance_core::Result<(CacheEntry, usize)>>,
        _: Option<CacheCodec>,
    ) -> lance_core::Result<(CacheEntry, bool)> {
        if let Some(entry) = self.get(key, None).await {
            return Ok((entry, true));
        }
        let (entry, bytes) = load.await?;
        self.insert(key, entry.clone(), bytes, None).await;
        Ok((entry, false))
    }

    // The node's cache does the evicting and the accounting. The decoder calls none of these.
    async fn clear(&self) {}

    async fn num_entries(&self) -> usize {
        0
    }

    async fn size_bytes(&self) -> usize {
        0
    }
}
