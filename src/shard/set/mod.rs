//! The shards of a table that this node holds, and their part of its base table, read together as of one moment.

mod open;
mod views;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, ArcSwapOption};
use futures::future::{select_all, try_join_all};
use lance_table::format::Fragment;
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

use self::views::Resolved;
use super::layers::Layers;
use super::share::Held;
use super::{Settings, Shard, lease};
use crate::error::{Error, Result};
use crate::schema::TableSchema;
use crate::segment::{Segment, StoredSegment};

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

impl ShardSet {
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
}

/// Listens from this call on, not from the first poll.
fn any_signal<'a>(signals: impl Iterator<Item = &'a Notify>) -> impl Future<Output = ()> {
    let signals = Vec::from_iter(signals.map(|signal| Box::pin(signal.notified())));
    async { if signals.is_empty() { std::future::pending().await } else { drop(select_all(signals).await) } }
}
