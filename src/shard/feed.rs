//! A shard's changes, read back from its WAL.
//!
//! A change's order is its entry's position and its row in that. The manifest says after which position
//! the feed is whole, and that moves before any entry is removed, so a reader that checks it after each
//! read misses nothing. A shard that this node does not hold is read from the store alone.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;

use super::apply::read_entry;
use super::seal::Sealed;
use super::state::State;
use super::{Shard, manifests};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Feed, Retired, Sharding};
use crate::format::shard_manifest::{FeedStart, ShardManifest};
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::{Before, Entry, MAX_ENTRY_ROWS, Unfinished, WalCodec, payload_bytes};
use crate::runtime::compute_if_large;
use crate::schema::TableSchema;

/// The changes of one entry have orders within this many of each other.
pub const ENTRY_ORDERS: u64 = MAX_ENTRY_ROWS as u64;
const READ_AHEAD: usize = 4;
const STRETCH_BYTES: usize = 2 << 20;

/// The changes within some orders.
pub struct Stretch {
    pub orders: Range<u64>,
    /// One for each order: the table's columns, then `_tombstone`. `None` if there are no changes.
    pub rows: Option<(RecordBatch, Before)>,
}

/// While this lives, new entries are kept in the cache.
pub struct Following {
    _token: Arc<()>,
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

/// The order of the first change after an entry.
pub fn order_after(position: u64) -> u64 {
    (position + 1) * ENTRY_ORDERS
}

impl Shard {
    /// The orders of the changes that the feed `id` has.
    pub async fn feed_orders(&self, id: u64) -> Result<Range<u64>> {
        self.state.store.check_writable()?;
        if self.state.manifests.current().feed().is_none_or(|start| start.id != id) {
            // Writes that were decided before the feed was turned on must come before its start.
            self.catch_up().await?;
            start(&self.state).await?;
        }
        Ok(order_after(whole_after(&self.state, id)?)..self.feed_end(id)?)
    }

    /// Fails once the feed `id` is broken.
    pub fn feed_end(&self, id: u64) -> Result<u64> {
        whole_after(&self.state, id).map(|_| order_after(self.state.layers.load().active().wal_position))
    }

    pub fn follow(&self) -> Following {
        Following { _token: self.state.followers.clone() }
    }

    pub fn log(&self, feed: u64) -> Log {
        Log { feed, source: Source::Held(self.state.clone()) }
    }
}

/// As `Shard::feed_orders`, for each shard of a retired sharding.
pub async fn sealed_orders(base: &Dataset, retired: &Retired) -> Result<Vec<Range<u64>>> {
    let orders = |(_, manifest): &(_, ShardManifest)| {
        // A feed that had not started in the shard has nothing there.
        let (start, end) =
            (manifest.feed().filter(|start| Some(start.id) == retired.feed), manifest.flushed_position());
        order_after(start.map_or(end, |start| start.after))..order_after(end)
    };
    Ok(Sealed::of(base, retired).await?.0.iter().map(orders).collect())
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

    fn paths(&self) -> &ShardPaths {
        match &self.source {
            Source::Held(state) => &state.paths,
            Source::Stored(_, paths, _) => paths,
        }
    }

    async fn read(self, position: u64) -> Result<(u64, Entry)> {
        let path = self.paths().wal.path(position);
        match self.source {
            Source::Held(state) => {
                let recent = state.store.cache().get::<Recent>(&path, 0);
                let entry = read_entry(state.clone(), position, recent.map(|recent| recent.0.clone())).await;
                if position <= whole_after(&state, self.feed)? { Err(expired()) } else { entry }
            }
            Source::Stored(base, paths, codec) => {
                let Some(bytes) = base.store().get(&path).await? else {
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

/// Records that the table's present feed starts here, unless it has started.
pub(super) async fn start(state: &State) -> Result<()> {
    let Some(Feed { id, carried, .. }) = state.streams.load().feed.clone() else { return Ok(()) };
    let is_other = |start: Option<FeedStart>| start.is_none_or(|start| start.id != id);
    if !is_other(state.manifests.current().feed()) {
        return Ok(());
    }
    let after = match carried == Some(id) {
        true => state.manifests.current().flushed_position(),
        false => state.layers.load().active().wal_position,
    };
    let committed = state.manifests.commit(|next| {
        if is_other(next.feed()) {
            next.set_feed(FeedStart { id, after });
        }
    });
    state.notice(committed.await)
}

/// Moves the feed's start past the entries that have outlived its retention. Returns the last position
/// that the feed has no need of.
pub(super) async fn expire(state: &State) -> Result<u64> {
    let (streams, manifest) = (state.streams.load_full(), state.manifests.current());
    let flushed = manifest.flushed_position();
    let (Some(feed), Some(FeedStart { id, after })) = (&streams.feed, manifest.feed()) else { return Ok(flushed) };
    if feed.id != id || after >= flushed {
        return Ok(flushed);
    }
    let age =
        |object: &object_store::ObjectMeta| (crate::runtime::now() - object.last_modified).to_std().unwrap_or_default();
    // The listing is as long as the retention, so it waits until a tenth of that can go.
    match state.store.objects().head(&state.paths.wal.path(after + 1)).await {
        Ok(oldest) if age(&oldest) < feed.retention.saturating_add(feed.retention / 10) => return Ok(after),
        Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
        Err(error) => return Err(error.into()),
    }
    let young =
        state.store.list(&state.paths.wal.folder).await?.into_iter().filter(|entry| age(entry) < feed.retention);
    let young = young.filter_map(|entry| state.paths.wal.number(&entry.location)).filter(|&position| position > after);
    let after = young.fold(flushed, |through, position| through.min(position - 1));
    let committed = state.manifests.commit(|next| {
        if next.feed().is_some_and(|start| start.id == id && start.after < after) {
            next.set_feed(FeedStart { id, after });
        }
    });
    state.notice(committed.await).map(|()| after)
}

/// Saves waiting readers a request to the store.
pub(super) fn keep_for_followers(state: &State, position: u64, entry: Bytes) {
    if Arc::strong_count(&state.followers) > 1 {
        state.store.cache().insert(&state.paths.wal.path(position), 0, Arc::new(Recent(entry)));
    }
}

/// The error for a cursor of a feed that has since been broken.
pub fn broken_feed() -> Error {
    gap("the table has been restored, made anew or changed by another program, or its feed was off for a time")
}

pub fn gap(reason: impl std::fmt::Display) -> Error {
    Error::Expired(format!("the change feed cannot go on from this cursor: {reason}; start again from a snapshot"))
}

fn whole_after(state: &State, id: u64) -> Result<u64> {
    let is_current = state.streams.load().feed.as_ref().is_some_and(|feed| feed.id == id);
    let start = state.manifests.current().feed().filter(|start| is_current && start.id == id);
    start.map(|start| start.after).ok_or_else(broken_feed)
}

pub fn expired() -> Error {
    gap("the changes after it are older than the feed's retention")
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
