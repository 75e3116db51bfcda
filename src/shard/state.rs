//! What a shard's tasks share, and how they wait for each other and fail together.

use std::future::Future;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::ArcSwap;
use futures::FutureExt;
use futures::future::try_join_all;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::claim::Claim;
use super::flush::Flushes;
use super::garbage::Kept;
use super::health::FENCINGS;
use super::layers::{Generation, Layers};
use super::lease::Lease;
use super::manifests::Manifests;
use super::sequencer::ReadAhead;
use super::settings::Settings;
use super::write::Columns;
use super::{ShardSet, notes};
use crate::error::{Error, Result};
use crate::format::bucket::buckets;
use crate::format::dataset::{Dataset, Streams};
use crate::format::file::FileVersion;
use crate::format::shard_manifest::ListedGeneration;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::WalCodec;
use crate::runtime::Runtimes;
use crate::schema::{FieldId, TableSchema};
use crate::segment::StoredSegment;
use crate::store::Store;

pub(super) struct State {
    pub store: Store,
    pub paths: ShardPaths,
    pub schema: Arc<TableSchema>,
    pub codec: WalCodec,
    pub file_version: FileVersion,
    pub bucket: Option<Bucket>,
    pub settings: Settings,
    /// Those of the base version that is served.
    pub streams: ArcSwap<Streams>,
    pub set: Mutex<Weak<ShardSet>>,
    pub runtimes: Runtimes,
    /// What segment names start with.
    pub label: String,
    /// The number of the first memtable since the shard was opened.
    pub first_number: u64,

    pub manifests: Manifests,
    pub lease: Lease,
    pub layers: ArcSwap<Layers>,
    pub queued_bytes: AtomicUsize,
    pub replaying: AtomicBool,
    /// A put has failed, and the writes that were decided on top of it with it. See `commit`.
    pub unsettled: AtomicBool,
    /// Each reader of the change feed holds a copy.
    pub followers: Arc<()>,
    pub flushes: Mutex<Flushes>,
    pub garbage: Kept,
    pub read_ahead: ReadAhead,
    pub rate: Mutex<super::rate::Rate>,

    /// Rows were published or linked, or the shard was reshaped.
    pub progressed: Notify,
    /// A layer was added, flushed or removed, or got its first row. Tasks that need no more than
    /// this are not woken by every write.
    pub reshaped: Notify,
    failure: OnceLock<Error>,
    /// Learning of a successor outranks an earlier failure.
    fenced: OnceLock<Error>,
}

/// The keys that are this shard's, in a table with several.
#[derive(Clone, Copy)]
pub(super) struct Bucket {
    pub column: FieldId,
    pub number: u32,
    pub count: u32,
}

impl State {
    /// Claims the shard and opens its generations. Also returns the position of our fence in the WAL.
    pub async fn claim(
        base: &Dataset,
        schema: Arc<TableSchema>,
        id: Uuid,
        settings: Settings,
        runtimes: Runtimes,
    ) -> Result<(Arc<Self>, u64)> {
        let (store, paths) = (base.store().clone(), ShardPaths::new(&base.mem_wal_root(), id));
        let claim = Claim::take(&store, &paths, bucket_number(base, id), settings.witness).await?;
        let manifest = claim.manifests.current();
        let lease = Lease::new(settings.lease, claim.confirmed, claim.was_released);
        let state = Self::new(base, schema, paths, claim.manifests, lease, settings, runtimes);
        let generations = try_join_all(manifest.generations().map(|listed| state.open_generation(listed))).await?;
        let note_files = manifest.note_files().iter().map(|listed| notes::open(&state, listed.clone())).collect();
        state.layers.store(Arc::new(Layers { generations, memtables: Vec::new(), note_files }));
        Ok((Arc::new(state), claim.fence))
    }

    /// It has no layers yet.
    pub fn new(
        base: &Dataset,
        schema: Arc<TableSchema>,
        paths: ShardPaths,
        manifests: Manifests,
        lease: Lease,
        settings: Settings,
        runtimes: Runtimes,
    ) -> Self {
        let (id, count) = (paths.id, base.shard_ids().len() as u32);
        let number = bucket_number(base, id);
        let bucket = number.zip(base.shard_column()).filter(|_| count > 1).map(|(number, column)| Bucket {
            column,
            number,
            count,
        });
        Self {
            codec: WalCodec::new(schema.clone()),
            file_version: base.file_version(),
            label: format!("shard {}", number.map_or(id.to_string(), |number| number.to_string())),
            first_number: manifests.current().next_generation().max(base.merged_generation(id) + 1),
            layers: ArcSwap::default(),
            queued_bytes: AtomicUsize::new(0),
            replaying: AtomicBool::new(true),
            unsettled: AtomicBool::new(false),
            followers: Arc::default(),
            streams: ArcSwap::from_pointee(base.streams()),
            set: Mutex::default(),
            flushes: Mutex::default(),
            garbage: Kept::default(),
            read_ahead: ReadAhead::default(),
            rate: Mutex::default(),
            progressed: Notify::new(),
            reshaped: Notify::new(),
            failure: OnceLock::new(),
            fenced: OnceLock::new(),
            store: base.store().clone(),
            manifests,
            lease,
            paths,
            schema,
            bucket,
            settings,
            runtimes,
        }
    }

    async fn open_generation(&self, listed: ListedGeneration) -> Result<Generation> {
        let root = self.paths.root.clone().join(listed.name.as_str());
        let open = async {
            let dataset = Dataset::latest(&self.store, &root).await?.ok_or_else(|| missing_generation(&root))?;
            self.generation(listed.number, dataset, Instant::now()).await
        };
        let opened = open.await;
        if opened.is_err() {
            // A successor may have merged and removed it.
            self.manifests.refresh().await?;
        }
        opened
    }

    pub async fn generation(&self, number: u64, dataset: Dataset, since: Instant) -> Result<Generation> {
        let written = dataset.manifest().fragments.iter().filter_map(|fragment| fragment.physical_rows).sum::<usize>();
        let name = format!("{} generation {number}", self.label);
        let segment = Arc::new(StoredSegment::open(name, Arc::new(dataset), self.schema.clone()).await?);
        self.garbage.keep_while_read(&segment);
        Ok(Generation { number, segment, written: written as u32, since })
    }

    pub fn set(&self) -> Result<Arc<ShardSet>> {
        self.set.lock().upgrade().ok_or_else(|| self.stopped())
    }

    /// Those of some rows, which have their keys, that are routed to this shard.
    pub fn own_rows(&self, rows: Columns) -> Result<Columns> {
        let Some((bucket, column)) = self.bucket.and_then(|bucket| Some((bucket, rows.get(bucket.column)?))) else {
            return Ok(rows);
        };
        let own = (0..).zip(buckets(column, bucket.count)?).filter(|(_, found)| *found == bucket.number);
        rows.take(&Vec::from_iter(own.map(|(row, _)| row)))
    }

    /// Publishes changed layers. `change` may be called more than once.
    pub fn publish(&self, mut change: impl FnMut(&mut Layers)) {
        self.layers.rcu(|current| {
            let mut next = Layers::clone(current);
            change(&mut next);
            next
        });
    }

    pub fn reshape(&self, change: impl FnMut(&mut Layers)) {
        self.publish(change);
        self.wake_all();
    }

    pub fn wake_all(&self) {
        self.reshaped.notify_waiters();
        self.progressed.notify_waiters();
    }

    /// Waits until `ready` gives a value, looking again at each `signal`, or until the shard fails.
    pub async fn wait<T>(&self, signal: &Notify, mut ready: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            let signalled = signal.notified();
            self.check()?;
            if let Some(value) = ready() {
                return Ok(value);
            }
            signalled.await;
        }
    }

    /// Ends the shard's service for good. The first reason stands.
    pub fn fail(&self, error: Error) {
        if self.failure.set(error.clone()).is_ok() && !matches!(error, Error::Unavailable(_)) {
            tracing::error!(shard = %self.paths.root, %error, "a shard has stopped");
            FENCINGS.inc_by(matches!(error, Error::Fenced { .. }).into());
        }
        self.wake_all();
    }

    /// Passes a result on, and fails the shard if the result shows that it has a successor.
    pub fn notice<T>(&self, result: Result<T>) -> Result<T> {
        if let Err(fenced @ Error::Fenced { .. }) = &result {
            self.fenced.get_or_init(|| fenced.clone());
            self.fail(fenced.clone());
        }
        result
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(self.fenced.get().unwrap_or(error).clone()))
    }

    /// The answer to a caller whose request a task dropped.
    pub fn stopped(&self) -> Error {
        self.check().err().unwrap_or_else(|| Error::Unavailable("the shard has stopped".into()))
    }

    /// Starts a task whose error or panic fails the shard, and so reaches everyone who waits on it.
    pub fn supervise(
        self: &Arc<Self>,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(self.clone().fail_with(task)))
    }

    pub fn supervise_in_background(
        self: &Arc<Self>,
        task: impl Future<Output = Result<()>> + Send + 'static,
    ) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(self.runtimes.background.spawn(self.clone().fail_with(task)))
    }

    async fn fail_with(self: Arc<Self>, task: impl Future<Output = Result<()>>) {
        let mut task = Box::pin(AssertUnwindSafe(task).catch_unwind());
        match (&mut task).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.fail(error),
            Err(_) => self.fail(Error::internal("a task of the shard panicked")),
        }
    }
}

fn bucket_number(base: &Dataset, id: Uuid) -> Option<u32> {
    base.shard_ids().iter().position(|&known| known == id).map(|number| number as u32)
}

pub(super) fn missing_generation(root: &Path) -> Error {
    Error::damaged(root, "the shard's manifest lists it, and it is missing")
}
