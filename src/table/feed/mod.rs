//! Reads a table's changes from a cursor on, in batches.

mod cursor;
mod shape;
mod snapshot;
mod walk;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use futures::stream::BoxStream;

pub(super) use self::cursor::Cursor;
use self::cursor::{Share, unknown};
use self::shape::Shape;
use self::walk::Walk;
use super::Table;
use super::spread::moved;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Feed, Sharding};
use crate::format::wal::payload_bytes;
use crate::schema::FieldId;
use crate::shard::feed::{broken_feed, expired, sealed_orders};

/// Small entries are joined into batches of about this size.
const BATCH_BYTES: usize = 1 << 20;
/// How often a waiting reader makes sure that no other node has taken its shards, and has the changes.
pub(super) const CONFIRM_EVERY: Duration = Duration::from_secs(5);

/// The `.proto` file explains the fields.
#[derive(Debug, Clone, Default)]
pub struct FeedRequest {
    pub after: Option<String>,
    pub until: Option<String>,
    pub snapshot: bool,
    pub shard: Option<u32>,
    pub shards: Option<u32>,
    pub columns: Vec<FieldId>,
    pub previous: Vec<FieldId>,
}

pub struct ChangeBatch {
    pub rows: RecordBatch,
    /// Where to resume after it, unless a snapshot is unfinished.
    pub cursor: Option<String>,
}

pub struct ChangeReader {
    shape: Arc<Shape>,
    snapshot: Option<BoxStream<'static, Result<RecordBatch>>>,
    walk: Walk,
}

/// The part of a feed that one sharding has.
#[derive(Clone)]
struct Leg {
    sharding: Sharding,
    /// For each shard, the orders that are kept.
    orders: Vec<Range<u64>>,
}

impl Leg {
    fn cursor(&self, feed: u64, order: impl Fn(&Range<u64>) -> u64) -> Cursor {
        Cursor { feed, since: self.sharding.since, orders: self.orders.iter().map(order).collect(), share: None }
    }
}

impl Table {
    /// The cursors before the oldest change that is kept, and after every write acknowledged before this call.
    pub async fn cursors(&self) -> Result<(String, String)> {
        let (feed, present) = self.feed().await?;
        let oldest = self.leg(feed.id, self.shards.base().dataset().feed_shardings(feed.id)[0].since, &present).await?;
        let (earliest, latest) = (oldest.cursor(feed.id, |kept| kept.start), present.cursor(feed.id, |kept| kept.end));
        Ok((earliest.to_string(), latest.to_string()))
    }

    pub async fn changes(self: &Arc<Self>, request: FeedRequest) -> Result<ChangeReader> {
        let (feed, present) = self.feed().await?;
        let latest = present.cursor(feed.id, |kept| kept.end);
        let after = self.locate(request.after.as_deref(), feed.id, &present).await?;
        let until = self.locate(request.until.as_deref(), feed.id, &present).await?.map(|(until, _)| until);
        let is_given = after.is_some();
        let (mut at, leg) = after.unwrap_or((latest, present.clone()));
        at.share = self.share(&request, at.share, leg.sharding, present.sharding)?;
        if Share::shards(at.share, leg.sharding).into_iter().any(|shard| at.orders[shard] < leg.orders[shard].start) {
            return Err(expired());
        }
        let shape = Arc::new(Shape::new(self.schema().clone(), &feed, request.columns, request.previous, at.share)?);
        let mut snapshot = None;
        if request.snapshot {
            let (from, rows) = Box::pin(self.snapshot(at, is_given, shape.clone())).await?;
            (at, snapshot) = (from, Some(rows));
        }
        Ok(ChangeReader { shape, snapshot, walk: Walk::new(self.clone(), at, until).await? })
    }

    /// Fails unless this `Table` may go on giving the changes of a feed.
    pub(super) async fn check_feed(&self, feed: u64) -> Result<()> {
        if self.is_replaced() {
            return Err(moved(&self.name));
        }
        self.shards.confirm_ownership().await?;
        self.streams().feed.filter(|now| now.id == feed).map(drop).ok_or_else(broken_feed)
    }

    /// The feed, and what the table's present shards have of it.
    async fn feed(&self) -> Result<(Feed, Leg)> {
        match self.feed_as_known().await {
            // Another node may have committed a change to it.
            Err(Error::Invalid(_) | Error::Expired(_)) if !self.shards.is_whole() => {
                Box::pin(self.maintainer.refresh()).await?;
                self.feed_as_known().await
            }
            outcome => outcome,
        }
    }

    async fn feed_as_known(&self) -> Result<(Feed, Leg)> {
        self.shards.confirm_ownership().await?;
        let off =
            || Error::Invalid(format!("table '{}' has no change feed: give it a retention to turn it on", self.name));
        let (feed, sharding) = (self.streams().feed.ok_or_else(off)?, self.shards.base().dataset().sharding());
        let orders = self.feed_orders(feed.id).await?;
        Ok((feed, Leg { sharding, orders }))
    }

    async fn leg(&self, feed: u64, since: u64, present: &Leg) -> Result<Leg> {
        if since == present.sharding.since {
            return Ok(present.clone());
        }
        let (sharding, orders) = Box::pin(sealed_orders(self.shards.base().dataset(), feed, since)).await?;
        Ok(Leg { sharding, orders })
    }

    /// Reads a cursor, and finds the leg that it is in.
    async fn locate(&self, text: Option<&str>, feed: u64, present: &Leg) -> Result<Option<(Cursor, Leg)>> {
        let Some(cursor) = text.map(Cursor::parse).transpose()? else { return Ok(None) };
        if cursor.feed == feed && cursor.since <= present.sharding.since {
            let leg = self.leg(feed, cursor.since, present).await?;
            if cursor.orders.len() == leg.orders.len()
                && cursor.orders.iter().zip(&leg.orders).all(|(at, kept)| *at <= kept.end)
            {
                return Ok(Some((cursor, leg)));
            }
        }
        // A successor's cursors lie past the end of what this node knows.
        self.shards.check_for_successors().await?;
        Err(if cursor.feed == feed { unknown() } else { broken_feed() })
    }

    /// The keys that a reader takes, whose cursor is in the sharding `then`, and was given for `earlier` keys.
    fn share(
        &self,
        request: &FeedRequest,
        earlier: Option<Share>,
        then: Sharding,
        now: Sharding,
    ) -> Result<Option<Share>> {
        if let Some(Share { bucket, count, column }) = earlier {
            if request.shard != Some(bucket) || request.shards.is_some_and(|asked| asked != count) {
                return Err(Error::Invalid(format!("the cursor was given to the reader of shard {bucket} of {count}")));
            }
            return if self.schema().key().contains(&column) { Ok(earlier) } else { Err(unknown()) };
        }
        let Some(bucket) = request.shard else {
            return request.shards.map_or(Ok(None), |_| Err(Error::invalid("'shards' goes with 'shard'")));
        };
        // To guess how many readers there are could leave some keys to none of them.
        if request.shards.is_none() && then.shards != now.shards {
            return Err(Error::Invalid(format!(
                "table '{}' had {} shards at this cursor and has {} now, so give the number of readers as 'shards'",
                self.name, then.shards, now.shards
            )));
        }
        let count = request.shards.unwrap_or(now.shards);
        Dataset::check_shards(self.schema(), count)?;
        if bucket >= count {
            return Err(Error::Invalid(format!("table '{}' has shards 0 to {}, and no other", self.name, count - 1)));
        }
        Ok(then.column.map(|column| Share { bucket, count, column }))
    }
}

impl ChangeReader {
    pub fn schema(&self) -> &SchemaRef {
        &self.shape.schema
    }

    /// A batch with no rows, which says where the reader is.
    pub fn position(&self) -> ChangeBatch {
        self.batch(RecordBatch::new_empty(self.schema().clone()))
    }

    /// Waits for changes, unless the reader has come to its end. A batch may be empty and only move the cursor.
    pub async fn next(&mut self) -> Result<Option<ChangeBatch>> {
        if let Some(snapshot) = &mut self.snapshot {
            let Some(rows) = snapshot.try_next().await? else {
                self.snapshot = None;
                return Ok(Some(self.position()));
            };
            return Ok(Some(self.batch(rows)));
        }
        let (mut batches, mut bytes, before) = (Vec::new(), 0, self.walk.at.clone());
        while bytes < BATCH_BYTES {
            if let Some((stretch, first)) = self.walk.next_in_turn().await? {
                let Some((rows, before)) = stretch.rows else { continue };
                let changes = self.shape.changes(&rows, &before, first)?;
                bytes += payload_bytes(&changes);
                batches.push(changes);
            } else if self.walk.at != before {
                break;
            } else if !self.walk.next_turn().await? {
                return Ok(None);
            }
        }
        Ok(Some(self.batch(concat_batches(self.schema(), &batches)?)))
    }

    fn batch(&self, rows: RecordBatch) -> ChangeBatch {
        ChangeBatch { rows, cursor: self.snapshot.is_none().then(|| self.walk.at.to_string()) }
    }
}
