//! Goes through a table's logs from a cursor on, giving its shards turns, and waits for more.
//!
//! A key changes shards when the table is resharded. So the walk reads the old shards to their ends before it reads any
//! of the new ones.

use std::sync::Arc;

use futures::stream::{BoxStream, SelectAll};
use futures::{FutureExt, StreamExt, TryStreamExt};

use super::CONFIRM_EVERY;
use super::cursor::{Cursor, Share};
use crate::error::Result;
use crate::format::dataset::Sharding;
use crate::shard::feed::{ENTRY_ORDERS, Following, expired, order_after, sealed_orders};
use crate::shard::{Log, Stretch};
use crate::table::Table;
use crate::table::spread::News;

/// A shard with a backlog gives way to the next after this many WAL entries.
const ENTRIES_PER_TURN: u64 = 64;

pub(super) struct Walk {
    table: Arc<Table>,
    pub at: Cursor,
    until: Option<Cursor>,
    /// The one that `at` is in.
    sharding: Sharding,
    /// Where each of its shards is known to end.
    ends: Vec<u64>,
    /// Those that are read. The one whose turn it is, or last was, comes last.
    logs: Vec<(usize, Log)>,
    turn: Option<BoxStream<'static, Result<Stretch>>>,
    /// The shards that are still written to, and that the walk waits for.
    live: Vec<usize>,
    /// Of those of them that other nodes hold.
    news: SelectAll<BoxStream<'static, Result<News>>>,
    _following: Vec<Following>,
}

impl Walk {
    pub async fn new(table: Arc<Table>, at: Cursor, until: Option<Cursor>) -> Result<Self> {
        let (set, base) = (&table.shards, table.shards.base().dataset().clone());
        let is_present = at.since == base.sharding().since;
        let (sharding, mut ends) = if is_present {
            (base.sharding(), at.orders.clone())
        } else {
            let (sharding, orders) = Box::pin(sealed_orders(&base, at.feed, at.since)).await?;
            (sharding, orders.into_iter().map(|orders| orders.end).collect())
        };
        if let Some(until) = until.as_ref().filter(|until| until.since == at.since) {
            ends.clone_from(&until.orders);
        }
        let shards = Share::shards(at.share, sharding);
        let mut logs = Log::stored(&base, set.schema(), sharding, at.feed, &shards);
        for (&shard, log) in shards.iter().zip(&mut logs).filter(|_| is_present) {
            set.shard(shard).inspect(|held| *log = held.log(at.feed));
        }
        let live = if is_present && until.is_none() { shards.clone() } else { Vec::new() };
        let _following = live.iter().filter_map(|&shard| Some(set.shard(shard)?.follow())).collect();
        let news = if live.is_empty() { Vec::new() } else { table.watch_others(at.feed, &live)? };
        let (logs, news) = (shards.into_iter().zip(logs).collect(), news.into_iter().collect());
        Ok(Self { table, at, until, sharding, ends, logs, turn: None, live, news, _following })
    }

    /// The next stretch of this turn, with the table-wide order of its first change. `None` ends the turn.
    pub async fn next_in_turn(&mut self) -> Result<Option<(Stretch, u64)>> {
        let (Some(turn), Some((shard, _))) = (&mut self.turn, self.logs.last()) else { return Ok(None) };
        let Some(stretch) = turn.try_next().await? else {
            self.turn = None;
            return Ok(None);
        };
        self.at.orders[*shard] = stretch.orders.end;
        let first = self.sharding.first_order + stretch.orders.start;
        Ok(Some((stretch, first)))
    }

    /// Waits for the next shard with something to read, or moves on to the next sharding. Returns false at the end.
    pub async fn next_turn(&mut self) -> Result<bool> {
        let (table, live, feed) = (self.table.clone(), self.live.clone(), self.at.feed);
        let (since, last) = (self.at.since, self.until.as_ref().map_or(u64::MAX, |until| until.since));
        loop {
            let progressed = table.shards.progressed(&live);
            table.check_feed(feed).await?;
            if last < since {
                return Ok(false);
            }
            for (shard, held) in live.iter().filter_map(|&shard| Some((shard, table.shards.shard(shard)?))) {
                self.ends[shard] = held.feed_end(feed)?;
            }
            while let Some(Some(news)) = self.news.next().now_or_never() {
                self.hear(news?);
            }
            if let Some(place) = self.logs.iter().position(|&(shard, _)| self.at.orders[shard] < self.ends[shard]) {
                let (shard, log) = &self.logs[place];
                let from = self.at.orders[*shard];
                let end = self.ends[*shard].min((from / ENTRY_ORDERS + ENTRIES_PER_TURN) * ENTRY_ORDERS);
                self.turn = Some(log.changes(from..end));
                self.logs.rotate_left(place + 1);
                return Ok(true);
            } else if last == since {
                return Ok(false);
            } else if live.is_empty() {
                return Box::pin(self.cross()).await.map(|()| true);
            }
            tokio::select! {
                biased;
                () = progressed => {}
                Some(news) = self.news.next() => self.hear(news?),
                () = tokio::time::sleep(CONFIRM_EVERY) => {}
            }
        }
    }

    fn hear(&mut self, news: News) {
        news.ends.into_iter().for_each(|(shard, end)| self.ends[shard] = end);
        for ((shard, position), entry) in news.places.into_iter().zip(news.entries) {
            self.logs.iter().find(|(read, _)| *read == shard).inspect(|(_, log)| log.keep(position, entry));
        }
    }

    /// A resharding's new shards have the feed from their first entries on.
    async fn cross(&mut self) -> Result<()> {
        let shardings = self.table.shards.base().dataset().feed_shardings(self.at.feed);
        let next = shardings.windows(2).find(|pair| pair[0] == self.sharding).ok_or_else(expired)?[1];
        let at = Cursor { since: next.since, orders: vec![order_after(0); next.shards as usize], ..self.at };
        *self = Self::new(self.table.clone(), at, self.until.clone()).await?;
        Ok(())
    }
}
