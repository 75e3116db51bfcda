//! Ranges of one stored file, by the shortest way that the store allows.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use object_store::path::Path;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::error::{Error, Result};
use crate::store::Store;

/// Files that may stay open: a quarter of the usual limit of a process. Others are opened for each read.
static DESCRIPTORS: Semaphore = Semaphore::const_new(256);

/// A local read of more than this is worth a hop to another thread.
const INLINE_BYTES: u64 = 1 << 20;
/// Ranges nearer than this are read as one, from a folder and from a bucket.
const LOCAL_GAP_BYTES: u64 = 4 << 10;
const REMOTE_GAP_BYTES: u64 = 128 << 10;
/// Gaps stop being bridged at this size, so that the bytes between scattered ranges are not all held at once.
const JOINED_BYTES: u64 = 2 << 20;
const PARALLEL_READS: usize = 16;

#[derive(Debug)]
pub(super) struct Source {
    pub store: Store,
    pub path: Path,
    local: Option<PathBuf>,
    open: OnceLock<(File, SemaphorePermit<'static>)>,
}

impl Source {
    pub fn new(store: &Store, path: &Path) -> Arc<Self> {
        Arc::new(Self {
            store: store.clone(),
            path: path.clone(),
            local: store.local_path(path),
            open: OnceLock::new(),
        })
    }

    pub fn is_local(&self) -> bool {
        self.local.is_some()
    }

    /// Fills `bytes` from a local file, on this thread.
    pub fn read_at(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        let mut read = || {
            if let Some((file, _)) = self.open.get() {
                return file.read_exact_at(bytes, position);
            }
            let file = File::open(self.local.as_ref().expect("the caller checked that the file is local"))?;
            file.read_exact_at(bytes, position)?;
            if let Ok(permit) = DESCRIPTORS.try_acquire() {
                self.open.get_or_init(|| (file, permit));
            }
            Ok(())
        };
        read().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::damaged(&self.path, "it is cut short"),
            _ => Error::Unavailable(format!("the store failed to read {}: {error}", self.path)),
        })
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        if len == 0 {
            Ok(Bytes::new())
        } else if self.is_local() && len <= INLINE_BYTES {
            let mut bytes = vec![0; len as usize];
            self.read_at(range.start, &mut bytes)?;
            Ok(bytes.into())
        } else {
            let bytes = self.store.objects().get_range(&self.path, range).await?;
            if bytes.len() as u64 == len { Ok(bytes) } else { Err(Error::damaged(&self.path, "it is cut short")) }
        }
    }

    /// One buffer for each range. Neighbours share a request.
    pub async fn read_many(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let gap = if self.is_local() { LOCAL_GAP_BYTES } else { REMOTE_GAP_BYTES };
        let mut requests: Vec<(Range<u64>, Vec<Range<u64>>)> = Vec::new();
        for range in ranges {
            match requests.last_mut() {
                Some((joined, parts))
                    if (joined.start..=joined.end + gap).contains(&range.start)
                        && joined.end - joined.start < JOINED_BYTES =>
                {
                    joined.end = joined.end.max(range.end);
                    parts.push(range.clone());
                }
                _ => requests.push((range.clone(), vec![range.clone()])),
            }
        }
        let replies = stream::iter(requests).map(|(joined, parts)| self.read_joined(joined, parts));
        replies.buffered(PARALLEL_READS).try_concat().await
    }

    async fn read_joined(&self, joined: Range<u64>, parts: Vec<Range<u64>>) -> Result<Vec<Bytes>> {
        let bytes = self.read(joined.clone()).await?;
        let mostly_gaps = parts.iter().map(|part| part.end - part.start).sum::<u64>() < bytes.len() as u64 / 2;
        let cut = |part: Range<u64>| {
            let part = bytes.slice((part.start - joined.start) as usize..(part.end - joined.start) as usize);
            if mostly_gaps { Bytes::copy_from_slice(&part) } else { part }
        };
        Ok(parts.into_iter().map(cut).collect())
    }
}
