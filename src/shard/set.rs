//! The shards of a table that this node holds, and their part of its base table, read together as of one moment.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use futures::future::{select_all, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use lance_table::format::Fragment;
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

use super::layers::{Cursor, Layers};
use super::masks::{ShardMasks, hide};
use super::share::Held;
use super::state::State;
use super::{Settings, Shard, lease};
use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, layout};
use crate::runtime::Runtimes;
use crate::schema::TableSchema;
use crate::segment::{Masked, Segment, StoredSegment, View};

/// With no reads, masks follow the writes this far behind, so that the next read has little to catch up.
const MASK_DELAY: Duration = Duration::from_millis(50);
const SHARDS_OPENED_AT_ONCE: usize = 16;

pub struct ShardSet {
    schema: Arc<TableSchema>,
    settings: Settings,
    held: Held,
    shards: Vec<Arc<Shard>>,
    /// Another set has some of its shards, and retires their generations into a base table that this one lacks.
    is_superseded: AtomicBool,
    base: ArcSwap<StoredSegment>,
    /// Every base version that was served, with a handle that lives while some read uses it.
    served: parking_lot::Mutex<Vec<(u64, Weak<StoredSegment>)>>,
    resolved: ArcSwapOption<Resolved>,
    /// Held while the next `Resolved` is made, and so while the base version changes.
    resolving: Mutex<()>,
    _follower: tokio_util::task::AbortOnDropHandle<()>,
}

/// A view, and what the next one is derived from.
struct Resolved {
    view: Arc<View>,
    dataset: Arc<Dataset>,
    base: Masked,
    shards: Vec<ShardMasks>,
    _reservation: Reservation,
}

impl ShardSet {
    /// Takes over and replays the shards that the table routes to.
    pub async fn open(base: Dataset, settings: Settings, runtimes: &Runtimes) -> Result<Arc<Self>> {
        let buckets = Vec::from_iter(0..base.shard_ids().len());
        Self::open_buckets(base, buckets, settings, runtimes).await
    }

    /// `buckets` ascend, and there is one at least.
    pub async fn open_buckets(
        base: Dataset,
        buckets: Vec<usize>,
        settings: Settings,
        runtimes: &Runtimes,
    ) -> Result<Arc<Self>> {
        let (schema, held) = (Arc::new(base.table_schema()?), Held { buckets, ids: base.shard_ids() });
        Self::assemble(base, schema, held, &[], settings, runtimes).await
    }

    /// A set of other buckets, which goes on with the shards that both have. Nothing may merge for this one any more.
    pub async fn with_buckets(&self, buckets: Vec<usize>, runtimes: &Runtimes) -> Result<Arc<Self>> {
        let (base, held) = (Dataset::clone(self.base().dataset()), Held { buckets, ids: self.held.ids.clone() });
        let next = Self::assemble(base, self.schema.clone(), held, &self.shards, self.settings, runtimes).await?;
        self.is_superseded.store(true, Ordering::SeqCst);
        Ok(next)
    }

    async fn assemble(
        base: Dataset,
        schema: Arc<TableSchema>,
        held: Held,
        open: &[Arc<Shard>],
        settings: Settings,
        runtimes: &Runtimes,
    ) -> Result<Arc<Self>> {
        let opening = held.buckets.iter().map(|&bucket| {
            let (base, schema, id) = (&base, schema.clone(), held.ids[bucket]);
            async move {
                match open.iter().find(|shard| shard.id() == id) {
                    Some(shard) => Ok(shard.clone()),
                    None => Shard::open(base, schema, id, settings, runtimes.clone()).await.map(Arc::new),
                }
            }
        });
        let shards: Vec<_> =
            stream::iter(Vec::from_iter(opening)).buffered(SHARDS_OPENED_AT_ONCE).try_collect().await?;
        // The last owner may have merged and retired generations until it was fenced.
        let base = Dataset::latest(base.store(), base.root()).await?.unwrap_or(base);
        Self::over(Arc::new(base), schema, held, shards, settings, runtimes).await
    }

    /// `base` holds every generation that the shards have retired.
    pub(super) async fn over(
        base: Arc<Dataset>,
        schema: Arc<TableSchema>,
        held: Held,
        shards: Vec<Arc<Shard>>,
        settings: Settings,
        runtimes: &Runtimes,
    ) -> Result<Arc<Self>> {
        let base = held.open_base(base, schema.clone()).await?;
        let states = shards.iter().map(|shard| shard.state.clone()).collect();
        let (opened, set) = tokio::sync::oneshot::channel();
        let follower = runtimes.query.spawn(async move {
            if let Ok(set) = set.await {
                follow(set, states).await;
            }
        });
        let set = Arc::new(Self {
            served: vec![(base.dataset().version(), Arc::downgrade(&base))].into(),
            base: ArcSwap::new(base),
            resolved: ArcSwapOption::empty(),
            resolving: Mutex::new(()),
            _follower: tokio_util::task::AbortOnDropHandle::new(follower),
            schema,
            settings,
            held,
            shards,
            is_superseded: false.into(),
        });
        for shard in &set.shards {
            *shard.state.set.lock() = Arc::downgrade(&set);
        }
        set.share_settings();
        let _ = opened.send(Arc::downgrade(&set));
        Ok(set)
    }

    pub fn schema(&self) -> &Arc<TableSchema> {
        &self.schema
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Those that this node holds, in the order of `buckets`.
    pub fn shards(&self) -> &[Arc<Shard>] {
        &self.shards
    }

    pub fn buckets(&self) -> &[usize] {
        &self.held.buckets
    }

    pub fn shard(&self, bucket: usize) -> Option<&Arc<Shard>> {
        self.held.buckets.binary_search(&bucket).ok().map(|at| &self.shards[at])
    }

    /// How many shards the whole table has.
    pub fn count(&self) -> usize {
        self.held.ids.len()
    }

    pub fn is_whole(&self) -> bool {
        self.held.is_all()
    }

    /// The node with the first shard leads the table: it merges and cleans up for all.
    pub fn leads(&self) -> bool {
        self.held.has(0)
    }

    /// Whether a fragment of the base table is this node's to compact.
    pub fn compacts(&self, fragment: &Fragment) -> bool {
        self.is_whole() || self.held.has(self.held.bucket_of(fragment).unwrap_or(0))
    }

    pub fn base(&self) -> Arc<StoredSegment> {
        self.base.load_full()
    }

    /// A guess at the size of a row, for the writes that copy them: its average in the layer where that is largest.
    pub fn row_bytes(&self) -> usize {
        let stored = |segment: &StoredSegment| {
            let fragments = segment.dataset().fragments();
            let files = fragments.iter().flat_map(|fragment| &fragment.files);
            let bytes: u64 = files.filter_map(|file| file.file_size_bytes.get()).map(u64::from).sum();
            (bytes as usize, fragments.iter().filter_map(|fragment| fragment.physical_rows).sum::<usize>())
        };
        let mut sizes = vec![stored(&self.base())];
        for layers in self.snapshots() {
            sizes.extend(layers.generations.iter().map(|generation| stored(&generation.segment)));
            sizes.extend(layers.memtables.iter().map(|layer| (layer.rows.bytes(), layer.rows.written() as usize)));
        }
        let fixed = self.schema.fixed_row_bytes();
        // Every layer has an overhead, which a few rows must not seem to be made of.
        sizes.into_iter().map(|(bytes, rows)| bytes / (rows + 16)).fold(fixed, usize::max)
    }

    /// Spares the files that reads of `old` still use. This set takes its place.
    pub fn inherit_reads(&self, old: &Self) {
        self.served.lock().extend(old.served.lock().iter().cloned());
        for old in &old.shards {
            let new = self.shards.iter().find(|new| new.id() == old.id()).unwrap_or(&self.shards[0]);
            if !Arc::ptr_eq(old, new) {
                new.state.garbage.inherit_reads(&old.state.garbage);
            }
        }
    }

    /// The base versions that reads may be using.
    pub fn pinned_versions(&self) -> Vec<u64> {
        let mut served = self.served.lock();
        served.retain(|(_, segment)| segment.strong_count() > 0);
        served.iter().map(|(version, _)| *version).collect()
    }

    /// Completes once a layer of some shard is added, flushed or retired after this call, or a shard fails.
    pub fn reshaped(&self) -> impl Future<Output = ()> + '_ {
        any_signal(self.shards.iter().map(|shard| &shard.state.reshaped))
    }

    /// As `reshaped`, and also once a write is applied, for those of `buckets` that this node holds.
    pub fn progressed<'a>(&'a self, buckets: &'a [usize]) -> impl Future<Output = ()> + 'a {
        any_signal(Vec::from_iter(buckets.iter().filter_map(|&it| Some(&self.shard(it)?.state.progressed))).into_iter())
    }

    /// Fails unless this node may answer a read that starts now. See `lease`.
    pub async fn confirm_ownership(&self) -> Result<()> {
        let start = Instant::now();
        let doubtful = self.shards.iter().filter(|shard| !lease::holds(&shard.state, start));
        try_join_all(doubtful.map(|shard| lease::confirm(&shard.state, start)).collect::<Vec<_>>()).await?;
        Ok(())
    }

    /// Fails if what has just been read of the shards may not fit this set's base table.
    pub fn check_not_superseded(&self) -> Result<()> {
        match self.is_superseded.load(Ordering::SeqCst) {
            true => Err(Error::Moved("the table's shards are moving between nodes".into())),
            false => Ok(()),
        }
    }

    /// Every segment without masks, ordered so that the first to know a key has its latest row.
    pub fn newest_first(&self) -> Vec<Arc<dyn Segment>> {
        // A generation is retired only after a base version that holds it is in place, so the base is read last.
        let snapshots = self.snapshots();
        let base = self.base();
        let upper = self.shards.iter().zip(&snapshots).flat_map(|(shard, layers)| {
            layers.above(base.dataset().merged_generation(shard.id())).rev().map(|layer| layer.segment)
        });
        upper.chain([base.clone() as Arc<dyn Segment>]).collect()
    }

    /// The table with every write that was acknowledged before this call.
    pub async fn view(&self) -> Result<Arc<View>> {
        Ok(self.resolve().await?.view.clone())
    }

    /// As `view`, with the WAL position of each shard that it stands at. Given a held `bucket`, it has that one's
    /// rows and as few others as it can. The base table comes last, so that a scan soon lets go of the memtables.
    pub async fn view_of(&self, bucket: Option<usize>) -> Result<(View, Vec<u64>)> {
        let resolved = self.resolve().await?;
        let (mut base, mut upper) = (resolved.base.clone(), &resolved.shards[..]);
        if let Some(shard) = bucket.and_then(|bucket| self.held.buckets.binary_search(&bucket).ok()) {
            // A fragment of a shard that the table has left behind may hold any key.
            let is_held = |id: &_| self.held.ids.contains(id);
            let owner = |id| resolved.dataset.fragment(id).and_then(layout::shard_of).filter(is_held);
            base.live = base.live.in_fragments(|id| owner(id).is_none_or(|owner| owner == self.shards[shard].id()));
            upper = &upper[shard..=shard];
        }
        let upper = upper.iter().flat_map(|shard| shard.masked.iter().rev().map(|(_, masked)| masked.clone()));
        let view = View { schema: self.schema.clone(), segments: upper.chain([base]).collect() };
        Ok((view, resolved.shards.iter().map(|shard| shard.layers.active().wal_position).collect()))
    }

    async fn resolve(&self) -> Result<Arc<Resolved>> {
        let resolved = self.resolve_now().await;
        self.check_not_superseded().and(resolved)
    }

    async fn resolve_now(&self) -> Result<Arc<Resolved>> {
        let seen = self.resolved.load_full();
        if let Some(resolved) = seen.as_ref().filter(|resolved| self.is_current(resolved)) {
            return Ok(resolved.clone());
        }
        let wanted: Vec<Cursor> = self.snapshots().iter().map(|layers| layers.end()).collect();
        let _turn = self.resolving.lock().await;
        let earlier = self.resolved.load_full();
        // Whoever had the turn before may have got far enough.
        if let Some(resolved) = &earlier
            && !seen.is_some_and(|seen| Arc::ptr_eq(&seen, resolved))
            && resolved.shards.iter().zip(wanted).all(|(masks, wanted)| masks.layers.end() >= wanted)
        {
            return Ok(resolved.clone());
        }
        let base = self.base();
        let mut masked = earlier.as_ref().map_or_else(|| unmasked(&base), |earlier| earlier.base.clone());
        let shards = self.follow_shards(earlier.as_deref(), self.snapshots(), &base, Some(&mut masked)).await?;
        Ok(self.publish(&base, masked, shards))
    }

    /// Moves reads to a newer base version. Its mask is made first, so they do not wait for that.
    pub async fn install_base(&self, dataset: Arc<Dataset>) -> Result<Arc<StoredSegment>> {
        let base = self.held.open_base(dataset, self.schema.clone()).await?;
        let mut masked = unmasked(&base);
        let mut cursors = vec![Cursor::default(); self.shards.len()];
        // The second pass takes the writes that came during the first.
        for _ in 0..2 {
            self.hide_in_base(&base, &mut masked, &self.snapshots(), &mut cursors).await?;
        }
        let _turn = self.resolving.lock().await;
        if base.dataset().version() < self.base.load().dataset().version() {
            return Ok(self.base());
        }
        let snapshots = self.snapshots();
        self.hide_in_base(&base, &mut masked, &snapshots, &mut cursors).await?;
        let shards = self.follow_shards(self.resolved.load_full().as_deref(), snapshots, &base, None).await?;
        self.served.lock().push((base.dataset().version(), Arc::downgrade(&base)));
        self.base.store(base.clone());
        self.publish(&base, masked, shards);
        self.share_settings();
        Ok(base)
    }

    fn share_settings(&self) {
        let streams = Arc::new(self.base.load().dataset().streams());
        for shard in &self.shards {
            shard.state.streams.store(streams.clone());
            shard.state.progressed.notify_waiters();
        }
    }

    fn snapshots(&self) -> Vec<Arc<Layers>> {
        self.shards.iter().map(|shard| shard.state.layers.load_full()).collect()
    }

    fn is_current(&self, resolved: &Resolved) -> bool {
        self.shards
            .iter()
            .zip(&resolved.shards)
            .all(|(shard, masks)| Arc::ptr_eq(&shard.state.layers.load(), &masks.layers))
    }

    async fn hide_in_base(
        &self,
        base: &StoredSegment,
        masked: &mut Masked,
        snapshots: &[Arc<Layers>],
        cursors: &mut [Cursor],
    ) -> Result<()> {
        for ((shard, layers), cursor) in self.shards.iter().zip(snapshots).zip(cursors) {
            let merged = base.dataset().merged_generation(shard.id());
            hide(&self.schema, layers, merged, *cursor, vec![(0, masked)]).await?;
            *cursor = layers.end();
        }
        Ok(())
    }

    async fn follow_shards(
        &self,
        earlier: Option<&Resolved>,
        snapshots: Vec<Arc<Layers>>,
        base: &StoredSegment,
        mut base_mask: Option<&mut Masked>,
    ) -> Result<Vec<ShardMasks>> {
        let mut shards = Vec::with_capacity(snapshots.len());
        for (at, layers) in snapshots.into_iter().enumerate() {
            let earlier = earlier.map(|earlier| &earlier.shards[at]);
            let merged = base.dataset().merged_generation(self.shards[at].id());
            shards.push(ShardMasks::follow(earlier, &self.schema, layers, merged, base_mask.as_deref_mut()).await?);
        }
        Ok(shards)
    }

    fn publish(&self, segment: &StoredSegment, base: Masked, shards: Vec<ShardMasks>) -> Arc<Resolved> {
        let upper = shards.iter().flat_map(|shard| shard.masked.iter().map(|(_, masked)| masked));
        let segments: Vec<_> =
            [&base].into_iter().chain(upper).filter(|masked| !masked.live.is_empty()).cloned().collect();
        let bytes = segments.iter().map(|masked| masked.live.bytes()).sum();
        let view = Arc::new(View { schema: self.schema.clone(), segments });
        let reservation = segment.dataset().store().budget().reserve(bytes);
        let dataset = segment.dataset().clone();
        let resolved = Arc::new(Resolved { view, dataset, base, shards, _reservation: reservation });
        self.resolved.store(Some(resolved.clone()));
        resolved
    }
}

fn unmasked(base: &Arc<StoredSegment>) -> Masked {
    Masked { segment: base.clone(), live: base.rows().clone() }
}

/// Listens from this call on, not from the first poll.
fn any_signal<'a>(signals: impl Iterator<Item = &'a Notify>) -> impl Future<Output = ()> {
    let signals = Vec::from_iter(signals.map(|signal| Box::pin(signal.notified())));
    async { if signals.is_empty() { std::future::pending().await } else { drop(select_all(signals).await) } }
}

/// Keeps the view current. That also lets go of flushed memtables, which an old view would hold in memory.
async fn follow(set: Weak<ShardSet>, states: Vec<Arc<State>>) {
    loop {
        let progressed = any_signal(states.iter().map(|state| &state.progressed));
        let Some(set) = set.upgrade() else { return };
        let caught_up = set.view().await.is_ok();
        drop(set);
        if caught_up {
            progressed.await;
        }
        tokio::time::sleep(if caught_up { MASK_DELAY } else { 20 * MASK_DELAY }).await;
    }
}
