//! Goes through a table's logs from a cursor on, giving its shards turns, and waits for more.
//!
//! A key changes shards when the table is resharded. So the walk reads the old shards to their ends before it reads any
//! of the new ones.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use futures::future::try_join_all;
use futures::stream::BoxStream;

use super::cursor::{Cursor, Share};
use crate::error::Result;
use crate::format::dataset::Sharding;
use crate::shard::ShardSet;
use crate::shard::feed::{ENTRY_ORDERS, Following, Log, Stretch, broken_feed, expired, order_after, sealed_orders};

/// A shard with a backlog gives way to the next after this many WAL entries.
const ENTRIES_PER_TURN: u64 = 64;
/// How often a waiting reader makes sure that no other node has taken the table, and has the changes.
const CONFIRM_EVERY: Duration = Duration::from_secs(5);

/// The part of a feed that one sharding has.
#[derive(Clone)]
pub(super) struct Leg {
    pub sharding: Sharding,
    /// For each shard, the orders that are kept.
    pub orders: Vec<Range<u64>>,
}

impl Leg {
    /// Its ends are after every write that was acknowledged before this call.
    pub async fn of(set: &ShardSet, feed: u64, since: u64) -> Result<Self> {
        let base = set.base().dataset().clone();
        if since == base.sharding().since {
            let orders = try_join_all(Vec::from_iter(set.shards().iter().map(|shard| shard.feed_orders(feed)))).await?;
            return Ok(Self { sharding: base.sharding(), orders });
        }
        let retired = base.retired().iter().find(|retired| retired.sharding.since == since);
        let retired = retired.filter(|retired| retired.feed == Some(feed)).ok_or_else(expired)?;
        Ok(Self { sharding: retired.sharding, orders: Box::pin(sealed_orders(&base, retired)).await? })
    }

    pub fn cursor(&self, feed: u64, order: impl Fn(&Range<u64>) -> u64) -> Cursor {
        Cursor { feed, since: self.sharding.since, orders: self.orders.iter().map(order).collect(), share: None }
    }
}

pub(super) struct Walk {
    set: Arc<ShardSet>,
    pub at: Cursor,
    until: Option<Cursor>,
    leg: Leg,
    /// The shards of the leg that are read. The one whose turn it is, or last was, comes last.
    logs: Vec<(usize, Log)>,
    turn: Option<BoxStream<'static, Result<Stretch>>>,
    _following: Vec<Following>,
}

impl Walk {
    /// `at` is in `leg`.
    pub fn new(set: Arc<ShardSet>, leg: Leg, at: Cursor, until: Option<Cursor>) -> Self {
        let (base, shards) = (set.base().dataset().clone(), Share::shards(at.share, leg.sharding));
        let (logs, following) = if leg.sharding.since == base.sharding().since {
            let held = shards.into_iter().map(|shard| (shard, &set.shards()[shard]));
            held.map(|(number, shard)| ((number, shard.log(at.feed)), shard.follow())).unzip()
        } else {
            let logs = Log::stored(&base, set.schema(), leg.sharding, at.feed, &shards);
            (shards.into_iter().zip(logs).collect(), Vec::new())
        };
        Self { set, at, until, leg, logs, turn: None, _following: following }
    }

    /// The next stretch of this turn, with the table-wide order of its first change. `None` ends the turn.
    pub async fn next_in_turn(&mut self) -> Result<Option<(Stretch, u64)>> {
        let (Some(turn), Some((shard, _))) = (&mut self.turn, self.logs.last()) else { return Ok(None) };
        let Some(stretch) = turn.try_next().await? else {
            self.turn = None;
            return Ok(None);
        };
        self.at.orders[*shard] = stretch.orders.end;
        let first = self.leg.sharding.first_order + stretch.orders.start;
        Ok(Some((stretch, first)))
    }

    /// Waits for the next shard with something to read, or moves on to the next sharding. Returns false at the end.
    pub async fn next_turn(&mut self) -> Result<bool> {
        let (set, feed) = (self.set.clone(), self.at.feed);
        let is_present = self.at.since == set.base().dataset().sharding().since;
        let shards = Share::shards(self.at.share, self.leg.sharding);
        loop {
            let progressed = is_present.then(|| set.progressed(shards[0]..shards[shards.len() - 1] + 1));
            set.confirm_ownership().await?;
            if set.base().dataset().streams().feed.is_none_or(|now| now.id != feed) {
                return Err(broken_feed());
            }
            let until = self.until.as_ref().filter(|until| until.since <= self.at.since);
            if until.is_some_and(|until| until.since < self.at.since) {
                return Ok(false);
            }
            for place in 0..self.logs.len() {
                let (shard, log) = &self.logs[place];
                let end = match until {
                    Some(until) => until.orders[*shard],
                    None if is_present => set.shards()[*shard].feed_end(feed)?,
                    None => self.leg.orders[*shard].end,
                };
                let from = self.at.orders[*shard];
                if from < end {
                    let end = end.min((from / ENTRY_ORDERS + ENTRIES_PER_TURN) * ENTRY_ORDERS);
                    self.turn = Some(log.changes(from..end));
                    self.logs.rotate_left(place + 1);
                    return Ok(true);
                }
            }
            if until.is_some() {
                return Ok(false);
            }
            let Some(progressed) = progressed else { return Box::pin(self.cross()).await.map(|()| true) };
            let _ = tokio::time::timeout(CONFIRM_EVERY, progressed).await;
        }
    }

    /// A resharding's new shards have the feed from their first entries on.
    async fn cross(&mut self) -> Result<()> {
        let Cursor { feed, since, share, .. } = self.at;
        let shardings = self.set.base().dataset().feed_shardings(feed);
        let next = shardings.windows(2).find(|pair| pair[0].since == since).ok_or_else(expired)?[1];
        let leg = Leg::of(&self.set, feed, next.since).await?;
        let at = Cursor { share, ..leg.cursor(feed, |_| order_after(0)) };
        *self = Self::new(self.set.clone(), leg, at, self.until.take());
        Ok(())
    }
}
