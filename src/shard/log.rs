//! A shard's changes, read back from its WAL. A shard that this node does not hold is read from the store alone.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::apply::read_entry;
use super::feed::{ENTRY_ORDERS, broken_feed, expired, gap, order_after, whole_after};
use super::state::State;
use super::{Shard, manifests};
use crate::budget::{Cache, Cached};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Sharding};
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::{Before, Entry, Unfinished, WalCodec, payload_bytes};
use crate::runtime::compute_if_large;
use crate::schema::TableSchema;

const READ_AHEAD: usize = 4;
const STRETCH_BYTES: usize = 2 << 20;

/// The changes within some orders.
pub struct Stretch {
    pub orders: Range<u64>,
    /// One for each order: the table's columns, then `_tombstone`. `None` if there are no changes.
    pub rows: Option<(RecordBatch, Before)>,
}

/// One shard's part of a feed.
#[derive(Clone)]
pub struct Log {
    feed: u64,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Held(Arc<State>),
    Stored(Arc<Dataset>, Arc<ShardPaths>, Arc<WalCodec>),
}

struct Recent(Bytes);

impl Cached for Recent {
    fn bytes(&self) -> usize {
        self.0.len()
    }
}

impl Shard {
    pub fn log(&self, feed: u64) -> Log {
        Log { feed, source: Source::Held(self.state.clone()) }
    }
}

impl Log {
    /// Of some of a sharding's shards, whoever holds them.
    pub fn stored(
        base: &Arc<Dataset>,
        schema: &Arc<TableSchema>,
        sharding: Sharding,
        feed: u64,
        shards: &[usize],
    ) -> Vec<Self> {
        let (ids, codec) = (base.ids_of(sharding), Arc::new(WalCodec::new(schema.clone())));
        let paths = shards.iter().map(|&shard| Arc::new(ShardPaths::new(&base.mem_wal_root(), ids[shard])));
        paths.map(|paths| Self { feed, source: Source::Stored(base.clone(), paths, codec.clone()) }).collect()
    }

    /// The last stretch ends where `orders` do, which is not past the feed's end.
    pub fn changes(&self, orders: Range<u64>) -> BoxStream<'static, Result<Stretch>> {
        let (log, last) = (self.clone(), (orders.end - 1) / ENTRY_ORDERS);
        let (early, late) = (log.clone(), log.clone());
        let wanted = stream::iter(orders.start / ENTRY_ORDERS..=last).map(move |at| early.clone().read(at));
        // The last of these may be part of a write that counts only if later entries complete it.
        let further = stream::iter(last + 1..).then(move |at| late.clone().read(at));
        let entries = wanted.buffered(READ_AHEAD).chain(further).boxed();
        let writes = stream::try_unfold((entries, false), move |(mut entries, is_done)| {
            let (log, orders) = (log.clone(), orders.clone());
            async move {
                let mut unfinished = Unfinished::default();
                while !is_done && let Some((position, entry)) = entries.try_next().await? {
                    if let Some(write) = unfinished.push(position, entry) {
                        let orders = orders.start..orders.end.min(order_after(position));
                        let stretches = stretches(log.paths(), write, orders)?;
                        return Ok(Some((stream::iter(stretches).map(Ok), (entries, position >= last))));
                    }
                }
                Ok::<_, Error>(None)
            }
        });
        writes.try_flatten().boxed()
    }

    /// An entry that was kept for its readers.
    pub fn recent(&self, position: u64) -> Option<Bytes> {
        self.cache().get::<Recent>(&self.paths().wal.path(position), 0).map(|recent| recent.0.clone())
    }

    pub fn keep(&self, position: u64, entry: Bytes) {
        self.cache().insert(&self.paths().wal.path(position), 0, Arc::new(Recent(entry)));
    }

    fn cache(&self) -> &Cache {
        match &self.source {
            Source::Held(state) => state.store.cache(),
            Source::Stored(base, ..) => base.store().cache(),
        }
    }

    fn paths(&self) -> &ShardPaths {
        match &self.source {
            Source::Held(state) => &state.paths,
            Source::Stored(_, paths, _) => paths,
        }
    }

    async fn read(self, position: u64) -> Result<(u64, Entry)> {
        let (path, recent) = (self.paths().wal.path(position), self.recent(position));
        match self.source {
            Source::Held(state) => {
                let entry = read_entry(state.clone(), position, recent).await;
                if position <= whole_after(&state, self.feed)? { Err(expired()) } else { entry }
            }
            Source::Stored(base, paths, codec) => {
                let Some(bytes) = (if recent.is_some() { recent } else { base.store().get(&path).await? }) else {
                    Box::pin(check_kept(&base, &paths, self.feed, position)).await?;
                    return Err(Error::damaged(path, format!("WAL entry {position} is missing")));
                };
                let entry = compute_if_large(bytes.len(), move || codec.decode(bytes, &path)).await?;
                // Only a stalled claim puts anything else in a slot that cleanup has emptied.
                if entry.is_fence() {
                    Box::pin(check_kept(&base, &paths, self.feed, position)).await?;
                }
                Ok((position, entry))
            }
        }
    }
}

/// Asks the store whether the feed still has an entry.
async fn check_kept(base: &Dataset, paths: &ShardPaths, feed: u64, position: u64) -> Result<()> {
    let latest = Dataset::latest(base.store(), base.root()).await?;
    let latest = latest.filter(|latest| latest.streams().feed.is_some_and(|now| now.id == feed));
    let latest = latest.ok_or_else(broken_feed)?;
    let is_listed = latest.feed_shardings(feed).into_iter().any(|kept| latest.ids_of(kept).contains(&paths.id));
    let start = manifests::newest(base.store(), paths).await?.and_then(|manifest| manifest.feed());
    if is_listed && start.is_some_and(|start| start.id == feed && start.after < position) {
        return Ok(());
    }
    Err(expired())
}

/// Saves waiting readers a request to the store.
pub(super) fn keep_for_followers(state: &State, position: u64, entry: Bytes) {
    if Arc::strong_count(&state.followers) > 1 {
        state.store.cache().insert(&state.paths.wal.path(position), 0, Arc::new(Recent(entry)));
    }
}

/// The changes of one write that lie within `orders`, and then an empty stretch at their end.
fn stretches(paths: &ShardPaths, write: Vec<(u64, Entry)>, orders: Range<u64>) -> Result<Vec<Stretch>> {
    let mut stretches = Vec::new();
    for (position, entry) in write.into_iter().filter(|(position, _)| position * ENTRY_ORDERS < orders.end) {
        let mut first = position * ENTRY_ORDERS;
        for batch in &entry.batches {
            let foreign = || gap(format!("another program wrote entry {position} of {}", paths.root));
            let before = entry.before.as_ref().ok_or_else(foreign)?;
            let end = first + batch.num_rows() as u64;
            let step = batch.num_rows().div_ceil(payload_bytes(batch).div_ceil(STRETCH_BYTES).max(1));
            for start in (first.max(orders.start)..end.min(orders.end)).step_by(step) {
                let orders = start..(start + step as u64).min(end).min(orders.end);
                let count = (orders.end - start) as usize;
                let rows = batch.slice((start - first) as usize, count);
                stretches
                    .push(Stretch { orders, rows: Some((rows, before.slice((start % ENTRY_ORDERS) as usize, count))) });
            }
            first = end;
        }
    }
    stretches.push(Stretch { orders: orders.end..orders.end, rows: None });
    Ok(stretches)
}
