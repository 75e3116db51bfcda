//! Reads a table's changes from a cursor on, giving its shards turns, and waits for more.

mod cursor;
mod shape;
mod snapshot;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use futures::future::try_join_all;
use futures::stream::BoxStream;

use self::cursor::Cursor;
use self::shape::Shape;
use super::Table;
use crate::error::{Error, Result};
use crate::format::dataset::Feed;
use crate::format::wal::payload_bytes;
use crate::schema::FieldId;
use crate::shard::feed::{ENTRY_ORDERS, Following, Stretch, expired};

/// A shard with a backlog gives way to the next after this many WAL entries.
const ENTRIES_PER_TURN: u64 = 64;
/// Small entries are joined into batches of about this size.
const BATCH_BYTES: usize = 1 << 20;
/// How often a waiting reader makes sure that no other node has taken the table, and has the changes.
const CONFIRM_EVERY: Duration = Duration::from_secs(5);

/// The `.proto` file explains the fields.
#[derive(Debug, Clone, Default)]
pub struct FeedRequest {
    pub after: Option<String>,
    pub until: Option<String>,
    pub snapshot: bool,
    pub shard: Option<usize>,
    pub columns: Vec<FieldId>,
    pub previous: Vec<FieldId>,
}

pub struct ChangeBatch {
    pub rows: RecordBatch,
    /// Where to resume after it, unless a snapshot is unfinished.
    pub cursor: Option<String>,
}

pub struct ChangeReader {
    table: Arc<Table>,
    shape: Arc<Shape>,
    shards: Range<usize>,
    at: Cursor,
    until: Option<Cursor>,
    snapshot: Option<BoxStream<'static, Result<RecordBatch>>>,
    /// The shard whose turn it is or last was, and what is left of that turn.
    shard: usize,
    turn: Option<BoxStream<'static, Result<Stretch>>>,
    _following: Vec<Following>,
}

impl Table {
    /// The cursors before the oldest change that is kept, and after every write acknowledged before this call.
    pub async fn cursors(&self) -> Result<(String, String)> {
        let (_, earliest, latest) = self.feed().await?;
        Ok((earliest.to_string(), latest.to_string()))
    }

    pub async fn changes(self: &Arc<Self>, request: FeedRequest) -> Result<ChangeReader> {
        let (feed, earliest, latest) = self.feed().await?;
        let count = latest.orders.len();
        let shards = request.shard.map_or(0..count, |shard| shard..shard + 1);
        if shards.end > count {
            return Err(Error::Invalid(format!("table '{}' has shards 0 to {}, and no other", self.name, count - 1)));
        }
        let parse = |text: &Option<String>| text.as_ref().map(|text| Cursor::parse(text, &latest)).transpose();
        let (after, until) = (parse(&request.after), parse(&request.until));
        if after.is_err() || until.is_err() {
            // A successor's cursors lie past the end of what this node knows.
            self.shards.check_for_successors().await?;
        }
        let (after, until) = (after?, until?);
        if after.as_ref().is_some_and(|after| shards.clone().any(|at| after.orders[at] < earliest.orders[at])) {
            return Err(expired());
        }
        let shape = Arc::new(Shape::new(self.schema().clone(), &feed, request.columns, request.previous)?);
        let (at, snapshot) = if request.snapshot {
            let (at, rows) = Box::pin(self.snapshot(feed.id, after, request.shard, shape.clone())).await?;
            (at, Some(rows))
        } else {
            (after.unwrap_or(latest), None)
        };
        let following = self.shards.shards()[shards.clone()].iter().map(|shard| shard.follow()).collect();
        let (table, shard) = (self.clone(), shards.start);
        Ok(ChangeReader { table, shape, shards, at, until, snapshot, shard, turn: None, _following: following })
    }

    /// The feed, and its two ends.
    async fn feed(&self) -> Result<(Feed, Cursor, Cursor)> {
        self.shards.confirm_ownership().await?;
        let off =
            || Error::Invalid(format!("table '{}' has no change feed: give it a retention to turn it on", self.name));
        let feed = self.streams().feed.ok_or_else(off)?;
        let orders = Vec::from_iter(self.shards.shards().iter().map(|shard| shard.feed_orders(feed.id)));
        let (starts, ends) = try_join_all(orders).await?.into_iter().map(|orders| (orders.start, orders.end)).unzip();
        let (earliest, latest) = (Cursor { feed: feed.id, orders: starts }, Cursor { feed: feed.id, orders: ends });
        Ok((feed, earliest, latest))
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
        let (mut batches, mut bytes, before) = (Vec::new(), 0, self.at.clone());
        while bytes < BATCH_BYTES {
            let Some(turn) = &mut self.turn else {
                if self.at != before {
                    break;
                } else if !self.next_turn().await? {
                    return Ok(None);
                }
                continue;
            };
            let Some(Stretch { orders, rows }) = turn.try_next().await? else {
                self.turn = None;
                continue;
            };
            if let Some((rows, before)) = rows {
                let changes = self.shape.changes(&rows, &before, orders.start)?;
                bytes += payload_bytes(&changes);
                batches.push(changes);
            }
            self.at.orders[self.shard] = orders.end;
        }
        Ok(Some(self.batch(concat_batches(self.schema(), &batches)?)))
    }

    fn batch(&self, rows: RecordBatch) -> ChangeBatch {
        ChangeBatch { rows, cursor: self.snapshot.is_none().then(|| self.at.to_string()) }
    }

    /// Waits for the next shard with something to read. Returns false if none will have any.
    async fn next_turn(&mut self) -> Result<bool> {
        let set = self.table.shards.clone();
        loop {
            let progressed = set.progressed(self.shards.clone());
            set.confirm_ownership().await?;
            for shard in (self.shard + 1..self.shards.end).chain(self.shards.start..=self.shard) {
                let (from, present) = (self.at.orders[shard], set.shards()[shard].feed_end(self.at.feed)?);
                let end = self.until.as_ref().map_or(present, |until| until.orders[shard]);
                if from < end {
                    let end = end.min((from / ENTRY_ORDERS + ENTRIES_PER_TURN) * ENTRY_ORDERS);
                    (self.shard, self.turn) = (shard, Some(set.shards()[shard].changes(self.at.feed, from..end)));
                    return Ok(true);
                }
            }
            if self.until.is_some() {
                return Ok(false);
            }
            let _ = tokio::time::timeout(CONFIRM_EVERY, progressed).await;
        }
    }
}
