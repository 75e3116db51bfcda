//! What a reader of the change feed asks of the nodes that hold other shards.
//!
//! It reads their logs from the store by itself. Only a shard's owner knows how far its log is acknowledged, and which
//! rows it has.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use futures::future::{try_join, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::exchange::{self, Exchange, ended, pack, unpack};
use super::read::as_moved;
use super::{Call, Remote};
use crate::budget::send_unless_in_the_way;
use crate::error::{Error, Result};
use crate::format::ipc;
use crate::schema::FieldId;
use crate::shard::feed::{ENTRY_ORDERS, broken_feed};
use crate::table::Table;
use crate::table::feed::{CONFIRM_EVERY, Cursor};

/// The new entries come with the news of them up to this size, which saves the reader a request to the store.
const SENT_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Ask {
    Orders,
    /// The reply is `News` of these shards, once there is any. Each further message asks for the next.
    Watch(Vec<usize>),
    /// The first reply says that the snapshot is taken. Each of the others has a batch, apart from the last.
    Snapshot {
        after: Cursor,
        columns: Vec<FieldId>,
    },
}

#[derive(Default, Serialize, Deserialize)]
pub(in crate::table) struct News {
    /// Shards, and the orders at which their feeds now end.
    pub ends: Vec<(usize, u64)>,
    /// The shard and the WAL position of each of `entries`.
    pub places: Vec<(usize, u64)>,
    #[serde(skip)]
    pub entries: Vec<Bytes>,
}

impl Remote {
    fn holding(&self, shards: &[usize]) -> Vec<usize> {
        let held = self.share.iter().flat_map(|(_, held)| held);
        held.copied().filter(|shard| shards.binary_search(shard).is_ok()).collect()
    }

    async fn orders(self, feed: u64) -> Result<Vec<(usize, Range<u64>)>> {
        let orders = self.open(Call::Feed(feed, Ask::Orders))?.receive().await;
        orders.map_err(|error| as_moved(self.node.address(), error))
    }

    fn watch(&self, feed: u64, shards: Vec<usize>) -> Result<BoxStream<'static, Result<News>>> {
        let exchange = self.open(Call::Feed(feed, Ask::Watch(shards)))?;
        let next = |(mut exchange, is_asked): (Exchange, bool)| async move {
            if !is_asked {
                exchange.send(&()).await?;
            }
            let message = exchange::next(&mut exchange.incoming).await?.ok_or_else(ended)?;
            Ok::<_, Error>(Some((News { entries: message.arrow, ..unpack(&message.head)? }, (exchange, false))))
        };
        Ok(stream::try_unfold((exchange, true), next).boxed())
    }

    async fn snapshot(self, after: Cursor, columns: Vec<FieldId>) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let mut exchange = self.open(Call::Feed(after.feed, Ask::Snapshot { after, columns }))?;
        exchange.receive::<()>().await?;
        let next = |mut exchange: Exchange| async move {
            let ((), mut batches) = exchange.receive_with().await?.ok_or_else(ended)?;
            Ok::<_, Error>(batches.pop().map(|batch| (batch, exchange)))
        };
        Ok(stream::try_unfold(exchange, next).boxed())
    }
}

impl Table {
    /// For each of the table's shards, the orders that the feed has, with every write acknowledged before this call.
    pub(in crate::table) async fn feed_orders(&self, feed: u64) -> Result<Vec<Range<u64>>> {
        let theirs = try_join_all(Vec::from_iter(self.remotes()?.into_iter().map(|remote| remote.orders(feed))));
        let (mut orders, theirs) = try_join(self.feed_orders_here(feed), theirs).await?;
        orders.extend(theirs.into_iter().flatten());
        orders.sort_by_key(|(shard, _)| *shard);
        Ok(orders.into_iter().map(|(_, orders)| orders).collect())
    }

    /// One stream for each other node that has any of `shards`. It ends with an error, such as when one of them moves.
    pub(in crate::table) fn watch_others(
        &self,
        feed: u64,
        shards: &[usize],
    ) -> Result<Vec<BoxStream<'static, Result<News>>>> {
        let remotes = self.remotes()?;
        let watched = remotes.iter().map(|remote| (remote, remote.holding(shards)));
        watched.filter(|(_, held)| !held.is_empty()).map(|(remote, held)| remote.watch(feed, held)).collect()
    }

    /// As `snapshot_here`, at each other node that has any of `shards`.
    pub(in crate::table) async fn snapshots_of_others(
        &self,
        after: &Cursor,
        shards: &[usize],
        columns: &[FieldId],
    ) -> Result<Vec<BoxStream<'static, Result<RecordBatch>>>> {
        let asked = self.remotes()?.into_iter().filter(|remote| !remote.holding(shards).is_empty());
        try_join_all(Vec::from_iter(asked.map(|remote| remote.snapshot(after.clone(), columns.to_vec())))).await
    }

    async fn feed_orders_here(&self, feed: u64) -> Result<Vec<(usize, Range<u64>)>> {
        self.shards.confirm_ownership().await?;
        let orders = try_join_all(Vec::from_iter(self.shards.shards().iter().map(|shard| shard.feed_orders(feed))));
        Ok(self.shards.buckets().iter().copied().zip(orders.await?).collect())
    }
}

pub(super) async fn answer(table: Arc<Table>, feed: u64, ask: Ask, mut exchange: Exchange) -> Result<()> {
    let has_feed = || table.streams().feed.is_some_and(|known| known.id == feed);
    // The caller may be the first to have seen the commit that began this feed.
    if !has_feed() {
        table.maintainer.refresh().await?;
    }
    match ask {
        _ if !has_feed() => Err(broken_feed()),
        Ask::Orders => exchange.send(&table.feed_orders_here(feed).await?).await,
        Ask::Watch(shards) => tell_news(&table, feed, &shards, exchange).await,
        Ask::Snapshot { after, columns } => {
            let (_, mut rows) = table.snapshot_here(after, true, columns).await?;
            exchange.send(&()).await?;
            while let Some(batch) = rows.try_next().await? {
                send_unless_in_the_way(&exchange.outgoing, pack(&(), vec![ipc::write(&batch)?])?, &table.budget)
                    .await?;
            }
            exchange.send(&()).await
        }
    }
}

async fn tell_news(table: &Table, feed: u64, buckets: &[usize], mut exchange: Exchange) -> Result<()> {
    let shards = Vec::from_iter(buckets.iter().filter_map(|&bucket| Some((bucket, table.shards.shard(bucket)?))));
    let _following = Vec::from_iter(shards.iter().map(|(_, shard)| shard.follow()));
    let (mut told, mut is_asked) = (vec![None; shards.len()], true);
    loop {
        let progressed = table.shards.progressed(buckets);
        table.check_feed(feed).await?;
        let (mut news, mut room) = (News::default(), SENT_BYTES);
        for ((bucket, shard), told) in shards.iter().zip(&mut told).filter(|_| is_asked) {
            let end = shard.feed_end(feed)?;
            let start = told.replace(end);
            news.ends.extend((start != Some(end)).then_some((*bucket, end)));
            for position in start.unwrap_or(end) / ENTRY_ORDERS..end / ENTRY_ORDERS {
                let Some(entry) = shard.log(feed).recent(position).filter(|entry| entry.len() <= room) else { break };
                room -= entry.len();
                news.places.push((*bucket, position));
                news.entries.push(entry);
            }
        }
        if !news.ends.is_empty() {
            let entries = std::mem::take(&mut news.entries);
            let _ = exchange.outgoing.send(pack(&news, entries)?).await;
            is_asked = false;
        }
        tokio::select! {
            biased;
            asked = exchange.receive_with::<()>(), if !is_asked => match asked? {
                Some(_) => is_asked = true,
                None => return Ok(()),
            },
            () = progressed, if is_asked => {}
            () = tokio::time::sleep(CONFIRM_EVERY) => {}
        }
    }
}
