//! The disk cache: copies of a bucket's Lance files, which are then read as a local folder's are.
//!
//! A copy is of a whole file, and is named after the store, the path, the size and the ETag. A reader learns
//! the last two from the store when it opens the file. So a name that is used again never leads to old bytes,
//! and nothing has to be invalidated in time. Every read of a copy is checked against checksums, so nothing is
//! synced either: a copy that is torn, damaged or gone is dropped, and the read goes to the store.
//!
//! This file keeps the list of copies within its bound, for all of a node's stores.

mod copies;
mod draft;
mod folder;
mod mirror;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytesize::ByteSize;
use foldhash::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub use self::copies::{Copies, Object, SUMMED_BYTES};
use self::folder::Folder;
use super::LocalFile;
use crate::runtime;

/// Unless a size is given, the cache takes one in so many of the bytes that its disk has free, up to a limit.
const DEFAULT_SHARE: u64 = 4;
const MOST_DEFAULT_BYTES: u64 = 100 << 30;
/// A small file counts as its share of the capacity, which bounds the list in memory.
const MOST_FILES: u64 = 1 << 15;
/// What a file costs besides its bytes: its last block, and the folders that lead to it.
const FILE_BYTES: u64 = 16 << 10;
const PARALLEL_FETCHES: usize = 2;
/// Copies are closed this often, so that deleted ones free their space and idle ones their descriptors.
const CLOSING_INTERVAL: Duration = Duration::from_secs(10);
/// How often to look for what others have left behind.
const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Default)]
pub struct DiskOptions {
    /// Default: `pennon` in the user's folder of caches.
    pub folder: Option<PathBuf>,
    /// 0 turns the cache off.
    pub bytes: Option<u64>,
}

#[derive(Debug)]
pub(super) struct DiskCache {
    /// Whether a user chose its folder.
    pub is_named: bool,
    pub capacity: u64,
    folder: Folder,
    /// By the store's id and the object's path.
    kept: RwLock<HashMap<String, Arc<Kept>>>,
    /// The names that are being fetched, and have not been deleted meanwhile.
    fetching: Mutex<HashSet<String>>,
    fetches: Semaphore,
    /// Held while room is made, so that two callers do not count on the same.
    making_room: Mutex<()>,
    taken: Gauge,
    counts: Counts,
}

#[derive(Debug, Default)]
struct Counts {
    hits: Counter,
    misses: Counter,
    fetched_bytes: Counter,
    evictions: Counter,
    failures: Counter,
}

/// A complete copy.
#[derive(Debug)]
pub struct Kept {
    name: String,
    version: String,
    bytes: u64,
    /// Above 0. No other copy has had it, not even an earlier one of the same object.
    pub number: u64,
    file: LocalFile,
    /// When it was last read, in milliseconds.
    used: AtomicI64,
    room: Room,
}

impl Kept {
    /// Notes a use, and returns its time.
    fn touch(&self) -> i64 {
        let now = now();
        self.used.store(now, Ordering::Relaxed);
        now
    }
}

/// A part of the capacity, which is free again when this is dropped.
#[derive(Debug)]
struct Room {
    taken: Gauge,
    bytes: u64,
}

impl Room {
    fn add(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.taken.inc_by(bytes as i64);
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        self.taken.dec_by(self.bytes as i64);
    }
}

impl DiskCache {
    /// Takes a folder, with the copies that an earlier node left in it. Blocks.
    pub fn open(options: &DiskOptions) -> io::Result<Arc<Self>> {
        let folder = Folder::take(&options.folder.clone().map_or_else(folder::default_parent, Ok)?)?;
        let found = folder.files()?;
        let free = folder.spare_bytes()?.saturating_add_unsigned(found.iter().map(|(_, about)| about.len()).sum());
        let disk = Arc::new(Self {
            is_named: options.folder.is_some(),
            capacity: options.bytes.unwrap_or((free.max(0) as u64 / DEFAULT_SHARE).min(MOST_DEFAULT_BYTES)),
            folder,
            kept: RwLock::default(),
            fetching: Mutex::default(),
            fetches: Semaphore::new(PARALLEL_FETCHES),
            making_room: Mutex::default(),
            taken: Gauge::default(),
            counts: Counts::default(),
        });
        for (file, about) in found {
            match file.to_str().filter(|file| file.contains('/')).and_then(|file| file.rsplit_once('.')) {
                Some((name, version)) => {
                    let mut room = disk.no_room();
                    room.add(disk.cost(about.len()));
                    let written = chrono::DateTime::<chrono::Utc>::from(about.modified()?).timestamp_millis();
                    disk.list(name, version, about.len(), room, written);
                }
                // A draft, which a crash cut short.
                None => fs::remove_file(disk.folder.path().join(file))?,
            }
        }
        // The size may be less than it was.
        if disk.grow(&mut disk.no_room(), 0, i64::MAX).is_none() {
            disk.all().iter().for_each(|kept| disk.remove(kept));
        }
        tracing::info!(folder = %disk.folder.path().display(), size = %ByteSize(disk.capacity), "the disk cache is on");
        tokio::spawn(Self::tend(Arc::downgrade(&disk)));
        Ok(disk)
    }

    async fn tend(disk: Weak<Self>) {
        let mut swept = Instant::now();
        loop {
            tokio::time::sleep(CLOSING_INTERVAL).await;
            let Some(disk) = disk.upgrade() else { return };
            let sweeps = swept.elapsed() > SWEEP_INTERVAL;
            swept = if sweeps { Instant::now() } else { swept };
            let tend = move |disk: &Arc<Self>| {
                disk.all().iter().for_each(|kept| kept.file.close());
                if sweeps { disk.attempt(disk.folder.remove_abandoned()) } else { None }
            };
            disk.blocking(tend).await;
        }
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        let (registry, counts) = (registry.sub_registry_with_prefix("disk_cache"), &self.counts);
        registry.register("limit_bytes", "The size of the disk cache", ConstGauge::new(self.capacity as i64));
        registry.register("bytes", "What the disk cache holds", self.taken.clone());
        registry.register("hits", "Reads of Lance files from the disk cache", counts.hits.clone());
        registry.register("misses", "Reads of Lance files from a bucket", counts.misses.clone());
        registry.register("fetched_bytes", "Bytes downloaded to fill the disk cache", counts.fetched_bytes.clone());
        registry.register("evictions", "Files dropped to make room", counts.evictions.clone());
        registry.register("failures", "Files that could not be written or read back", counts.failures.clone());
    }

    /// A failure of the cache fails no call. It is counted, and logged ever more seldom.
    fn attempt<T>(&self, outcome: Result<T, impl std::fmt::Display>) -> Option<T> {
        let note = |error| {
            let failures = self.counts.failures.inc() + 1;
            if failures.is_power_of_two() {
                let folder = self.folder.path().display();
                tracing::warn!(%folder, failures, "the disk cache does without a file: {error}");
            }
        };
        outcome.map_err(note).ok()
    }

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let disk = self.clone();
        runtime::compute(move || Ok(work(&disk))).await.ok()?
    }

    fn get(&self, name: &str) -> Option<Arc<Kept>> {
        self.kept.read().get(name).cloned()
    }

    fn all(&self) -> Vec<Arc<Kept>> {
        self.kept.read().values().cloned().collect()
    }

    fn cost(&self, bytes: u64) -> u64 {
        (bytes + FILE_BYTES).max(self.capacity / MOST_FILES)
    }

    fn no_room(&self) -> Room {
        Room { taken: self.taken.clone(), bytes: 0 }
    }

    /// Makes `room` that of a file of `bytes`, by dropping the copies that were read longest ago, but none that has
    /// been read since `spared`. Drops none if that would not be enough. Blocks.
    fn grow(&self, room: &mut Room, bytes: u64, spared: i64) -> Option<()> {
        let more = self.cost(bytes).saturating_sub(room.bytes);
        let _alone = self.making_room.lock();
        if self.attempt(self.folder.renew())? {
            self.kept.write().clear();
        }
        let spare = self.attempt(self.folder.spare_bytes())?;
        let mut lacking = more as i64 - spare.min(self.capacity.min(i64::MAX as u64) as i64 - self.taken.get());
        let mut victims = Vec::new();
        if lacking > 0 {
            let mut all = self.all();
            all.retain(|kept| kept.used.load(Ordering::Relaxed) < spared);
            all.sort_by_cached_key(|kept| std::cmp::Reverse(kept.used.load(Ordering::Relaxed)));
            while lacking > 0 {
                let victim = all.pop()?;
                lacking -= victim.room.bytes as i64;
                victims.push(victim);
            }
        }
        self.counts.evictions.inc_by(victims.len() as u64);
        victims.into_iter().for_each(|victim| self.remove(&victim));
        room.add(more);
        Some(())
    }

    /// Lists the file of `bytes` that `put` makes at the path that it is given. Blocks.
    fn place(&self, name: &str, version: &str, bytes: u64, room: Room, put: impl FnOnce(&Path) -> io::Result<()>) {
        let file = self.file(name, version);
        let made = folder::create_private(file.parent().expect("it is in the folder")).and_then(|()| put(&file));
        if self.attempt(made).is_some() {
            self.list(name, version, bytes, room, now());
        }
    }

    fn file(&self, name: &str, version: &str) -> PathBuf {
        self.folder.path().join(format!("{name}.{version}"))
    }

    fn list(&self, name: &str, version: &str, bytes: u64, room: Room, used: i64) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let kept = Kept {
            name: name.to_owned(),
            version: version.to_owned(),
            bytes,
            number: NEXT.fetch_add(1, Ordering::Relaxed),
            file: LocalFile::new(self.file(name, version)),
            used: used.into(),
            room,
        };
        let replaced = self.kept.write().insert(name.to_owned(), Arc::new(kept));
        if let Some(replaced) = replaced.filter(|replaced| replaced.version != version) {
            self.folder.remove(replaced.file.path());
        }
    }

    /// Blocks.
    fn remove(&self, kept: &Kept) {
        let mut listed = self.kept.write();
        if listed.get(&kept.name).is_some_and(|listed| listed.number == kept.number) {
            listed.remove(&kept.name);
            drop(listed);
            self.folder.remove(kept.file.path());
        }
    }
}

fn now() -> i64 {
    runtime::now().timestamp_millis()
}
