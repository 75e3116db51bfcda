//! One bucket's part of the disk cache, as readers see it: which files are copied, and when a copy goes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::HashMap;
use futures::{StreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};
use uuid::Uuid;

use super::draft::Draft;
use super::{DiskCache, Kept, SWEEP_INTERVAL, now};
use crate::budget::Budget;
use crate::error::Error;

/// The copy of a file that has no checksums is followed by a little-endian CRC32 for each so many bytes.
pub const SUMMED_BYTES: u64 = 1024;
/// A request takes about as long as downloading this much more.
const REQUEST_BYTES: u64 = 1 << 20;
/// A file is fetched once its reads have cost this many times as much as that will. So fetching adds at most half to
/// what they cost, and reading a file through once, as compaction does, fetches nothing.
const RENT_FACTOR: u64 = 2;
/// A fetch drops only copies that have been idle for so long. The files of a table that does not fit would otherwise
/// keep displacing each other.
const IDLE_MS: i64 = 60_000;
const SAMPLE_INTERVAL: Duration = Duration::from_secs(30);
const PARALLEL_REQUESTS: usize = 4;
/// A fetch's request is for one in so many of the budget's bytes, within limits.
const PIECE_SHARE: usize = 128;
const PIECE_BYTES: (usize, usize) = (128 << 10, 4 << 20);

#[derive(Debug, Clone)]
pub struct Copies {
    pub(super) disk: Arc<DiskCache>,
    pub(super) bucket: Arc<dyn ObjectStore>,
    /// What the names of this store's copies start with.
    prefix: Arc<str>,
    budget: Budget,
}

/// A file as it was in the store when a reader opened it.
#[derive(Debug)]
pub struct Object {
    path: Path,
    name: String,
    version: String,
    size: u64,
    has_checksums: bool,
    /// Its last bytes, which tell it from another file that has sound checksums of its own.
    end: Vec<u8>,
    /// What reading it from the store has cost, in bytes.
    rent: AtomicU64,
}

impl Object {
    fn copy_bytes(&self) -> u64 {
        self.size + if self.has_checksums { 0 } else { sums_bytes(self.size) }
    }
}

impl Copies {
    pub(in crate::store) fn new(
        disk: Arc<DiskCache>,
        bucket: Arc<dyn ObjectStore>,
        location: &str,
        budget: Budget,
    ) -> Self {
        Self { disk, bucket, prefix: format!("{}/", digest(location.trim_end_matches('/'))).into(), budget }
    }

    pub(super) fn name(&self, path: &Path) -> String {
        format!("{}{path}", self.prefix)
    }

    /// `None` if the store gives no ETag, and so nothing would show that the object has been replaced.
    pub(super) fn version(&self, path: &Path, size: u64, e_tag: Option<&str>) -> Option<String> {
        Some(digest(&format!("{}\n{size}\n{}", self.name(path), e_tag?.trim_matches('"'))))
    }

    pub(super) fn version_of(&self, path: &Path, stored: &ObjectMeta) -> Option<String> {
        self.version(path, stored.size, stored.e_tag.as_deref())
    }

    /// From the store's reply to a request for the file's `end`.
    pub fn object(&self, path: &Path, stored: &ObjectMeta, end: &[u8], has_checksums: bool) -> Option<Arc<Object>> {
        Some(Arc::new(Object {
            path: path.clone(),
            name: self.name(path),
            version: self.version_of(path, stored)?,
            size: stored.size,
            has_checksums,
            end: end[end.len().saturating_sub(256)..].to_vec(),
            rent: AtomicU64::new(0),
        }))
    }

    pub fn find(&self, object: &Object) -> Option<Arc<Kept>> {
        self.disk.get(&object.name).filter(|kept| kept.version == object.version && kept.bytes == object.copy_bytes())
    }

    /// The caller checks what it reads against the checksums, and calls `discard` if that fails.
    pub fn open(&self, object: &Object) -> Option<(Arc<File>, Arc<Kept>)> {
        let kept = self.find(object)?;
        let check = |file: &File| {
            let mut end = vec![0; object.end.len()];
            file.read_exact_at(&mut end, object.size.saturating_sub(object.end.len() as u64))?;
            if end == object.end { Ok(()) } else { Err(io::Error::other("its copy ends in other bytes")) }
        };
        let file = kept.file.open(check).inspect_err(|error| self.discard(&kept, error)).ok()?;
        kept.touch();
        self.disk.counts.hits.inc();
        Some((file, kept))
    }

    pub fn discard(&self, kept: &Kept, reason: impl std::fmt::Display) {
        self.disk.attempt::<()>(Err(format!("{}: {reason}", kept.file.path().display())));
        self.disk.remove(kept);
    }

    /// Notes that `bytes` of a file are read from the store, which may start to fetch all of it.
    pub fn missed(&self, object: &Arc<Object>, bytes: u64) {
        self.disk.counts.misses.inc();
        let cost = REQUEST_BYTES + bytes;
        if object.rent.fetch_add(cost, Ordering::Relaxed) + cost < RENT_FACTOR * object.size {
            return;
        }
        object.rent.store(0, Ordering::Relaxed);
        if object.size < self.disk.capacity && self.disk.fetching.lock().insert(object.name.clone()) {
            let (copies, object) = (self.clone(), object.clone());
            tokio::spawn(async move {
                copies.fetch(&object).await;
                copies.disk.fetching.lock().remove(&object.name);
            });
        }
    }

    async fn fetch(&self, object: &Arc<Object>) -> Option<()> {
        let _turn = self.disk.fetches.acquire().await.ok()?;
        let bytes = object.copy_bytes();
        let draft = Arc::new(self.disk.blocking(move |disk| Draft::new(disk, bytes, now() - IDLE_MS)).await?);
        let piece = 1 << (self.budget.limit() / PIECE_SHARE).clamp(PIECE_BYTES.0, PIECE_BYTES.1).ilog2();
        let _memory = self.budget.reserve((piece * PARALLEL_REQUESTS).min(object.size as usize));
        let starts = stream::iter((0..object.size).step_by(piece));
        let pieces = starts.map(|start| self.fetch_piece(object, draft.clone(), start, piece as u64));
        let is_whole = pieces.buffer_unordered(PARALLEL_REQUESTS).all(|piece| async move { piece.is_some() }).await;
        let object = object.clone();
        let finish = move |disk: &Arc<DiskCache>| {
            let is_wanted = is_whole && disk.fetching.lock().contains(&object.name);
            Arc::into_inner(draft).filter(|_| is_wanted).map(|draft| draft.finish(&object.name, &object.version, bytes))
        };
        self.disk.blocking(finish).await
    }

    async fn fetch_piece(&self, object: &Object, draft: Arc<Draft>, start: u64, most: u64) -> Option<()> {
        let range = start..object.size.min(start + most);
        let options = GetOptions { range: Some(range.clone().into()), ..GetOptions::default() };
        let found = match self.bucket.get_opts(&object.path, options).await {
            Err(object_store::Error::NotFound { .. }) => return None,
            found => self.disk.attempt(found.map_err(Error::from))?,
        };
        self.version_of(&object.path, &found.meta).filter(|version| *version == object.version)?;
        let bytes = self.disk.attempt(found.bytes().await.map_err(Error::from))?;
        let bytes = Some(bytes).filter(|bytes| bytes.len() as u64 == range.end - start)?;
        self.disk.counts.fetched_bytes.inc_by(bytes.len() as u64);
        let sums_at = (!object.has_checksums).then(|| object.size + sums_bytes(start));
        let write = move |_: &Arc<DiskCache>| {
            if let Some(position) = sums_at {
                let sums = bytes.chunks(SUMMED_BYTES as usize).flat_map(|block| crc32fast::hash(block).to_le_bytes());
                draft.write_at(position, &sums.collect::<Vec<_>>())?;
            }
            draft.write_at(start, &bytes)
        };
        self.disk.blocking(write).await
    }

    /// Drops the copy of an object that has been deleted.
    pub(super) async fn forget(&self, name: &str) {
        self.disk.fetching.lock().remove(name);
        if let Some(kept) = self.disk.get(name) {
            self.remove(kept).await;
        }
    }

    async fn remove(&self, kept: Arc<Kept>) {
        let remove = move |disk: &Arc<DiskCache>| {
            disk.remove(&kept);
            Some(())
        };
        self.disk.blocking(remove).await;
    }

    /// Drops the copies of what others have deleted or replaced. Asks about all of them now and at each sweep.
    /// In between, the largest copy from each table stands for the rest, so that a drop is soon noticed.
    pub(in crate::store) async fn keep_sweeping(self) {
        for round in 0.. {
            let is_sweep = round % (SWEEP_INTERVAL.as_secs() / SAMPLE_INTERVAL.as_secs()) == 0;
            for mut copies in self.by_table().into_values() {
                copies.sort_by_key(|(_, kept)| kept.bytes);
                let Some(largest) = copies.pop() else { continue };
                if self.remove_if_stale(largest).await || is_sweep {
                    let checks = stream::iter(copies).map(|copy| self.remove_if_stale(copy));
                    checks.buffer_unordered(PARALLEL_REQUESTS).count().await;
                }
            }
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
    }

    /// A table's folder ends in `.lance`, or else is directly in its store.
    fn by_table(&self) -> HashMap<String, Vec<(Path, Arc<Kept>)>> {
        let mut tables = HashMap::<_, Vec<_>>::default();
        for kept in self.disk.all() {
            if let Some(name) = kept.name.strip_prefix(&*self.prefix)
                && let Some((table, _)) = name.split_once(".lance/").or_else(|| name.split_once('/'))
                && let Ok(path) = Path::parse(name)
            {
                tables.entry(table.to_owned()).or_default().push((path, kept.clone()));
            }
        }
        tables
    }

    async fn remove_if_stale(&self, (path, kept): (Path, Arc<Kept>)) -> bool {
        let is_stale = match self.bucket.head(&path).await {
            Ok(stored) => self.version_of(&path, &stored).as_ref() != Some(&kept.version),
            Err(error) => matches!(error, object_store::Error::NotFound { .. }),
        };
        if is_stale {
            self.remove(kept).await;
        }
        is_stale
    }
}

fn sums_bytes(bytes: u64) -> u64 {
    bytes.div_ceil(SUMMED_BYTES) * size_of::<u32>() as u64
}

fn digest(text: &str) -> String {
    Uuid::new_v5(&Uuid::NAMESPACE_URL, text.as_bytes()).simple().to_string()
}
