//! Which of a shard's changes its WAL keeps. `log` reads them.
//!
//! A change's order is its entry's position and its row in that. The manifest says after which position
//! the feed is whole, and that moves before any entry is removed, so a reader that checks it after each
//! read misses nothing.

use std::ops::Range;
use std::sync::Arc;

use super::Shard;
use super::seal::Sealed;
use super::state::State;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Feed, Sharding};
use crate::format::shard_manifest::{FeedStart, ShardManifest};
use crate::format::wal::MAX_ENTRY_ROWS;

/// The changes of one entry have orders within this many of each other.
pub const ENTRY_ORDERS: u64 = MAX_ENTRY_ROWS as u64;

/// While this lives, new entries are kept in the cache.
pub struct Following {
    _token: Arc<()>,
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
}

/// As `Shard::feed_orders`, for each shard of the retired sharding that began at the version `since`.
pub async fn sealed_orders(base: &Dataset, feed: u64, since: u64) -> Result<(Sharding, Vec<Range<u64>>)> {
    let retired = base.retired().iter().find(|retired| (retired.sharding.since, retired.feed) == (since, Some(feed)));
    let retired = retired.ok_or_else(expired)?;
    let orders = |(_, manifest): &(_, ShardManifest)| {
        // A feed that had not started in the shard has nothing there.
        let (start, end) = (manifest.feed().filter(|start| start.id == feed), manifest.flushed_position());
        order_after(start.map_or(end, |start| start.after))..order_after(end)
    };
    Ok((retired.sharding, Sealed::of(base, retired).await?.0.iter().map(orders).collect()))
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
    let oldest = state.store.head(&state.paths.wal.path(after + 1)).await?;
    if oldest.is_some_and(|oldest| age(&oldest) < feed.retention.saturating_add(feed.retention / 10)) {
        return Ok(after);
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

/// The error for a cursor of a feed that has since been broken.
pub fn broken_feed() -> Error {
    gap("the table has been restored, made anew or changed by another program, or its feed was off for a time")
}

pub fn gap(reason: impl std::fmt::Display) -> Error {
    Error::Expired(format!("the change feed cannot go on from this cursor: {reason}; start again from a snapshot"))
}

pub(super) fn whole_after(state: &State, id: u64) -> Result<u64> {
    let is_current = state.streams.load().feed.as_ref().is_some_and(|feed| feed.id == id);
    let start = state.manifests.current().feed().filter(|start| is_current && start.id == id);
    start.map(|start| start.after).ok_or_else(broken_feed)
}

pub fn expired() -> Error {
    gap("the changes after it are older than the feed's retention")
}
