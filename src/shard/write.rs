//! What a shard is asked to write, and what it answers.

use std::collections::HashMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::ShardSet;
use super::state::State;
use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::format::bucket::buckets;
use crate::format::wal::{Origin, column_bytes};
use crate::query::filter::Filter;
use crate::schema::{Blob, FieldId, IndexKind, TableSchema, fixed_bytes};

/// Given whole rows, gives the values that they are to have.
pub type Rewrite = Arc<dyn Fn(&RecordBatch) -> Result<RecordBatch> + Send + Sync>;
/// Given stored rows and the rows that would replace them, says where they should.
pub type Test = Arc<dyn Fn(&RecordBatch, &RecordBatch) -> Result<BooleanArray> + Send + Sync>;

/// What becomes of a row whose key exists.
#[derive(Clone, Serialize, Deserialize)]
pub enum Matched {
    Update,
    Skip,
    UpdateIfChanged(FieldId),
    #[serde(skip)]
    UpdateIf(Test),
}

pub enum Action {
    /// The rows are whole.
    Upsert,
    /// The rows are keys, perhaps with sequences.
    Delete,
    /// The rows have their keys and some other columns.
    Merge { matched: Matched, insert_missing: bool, others: Option<Others> },
    /// The rows are keys that passed the filter a moment ago. Those that still do are deleted, or else
    /// rewritten as whole rows.
    Matching { filter: Option<Arc<Filter>>, rewrite: Option<Rewrite> },
}

/// The stored rows that a merge deletes, unless it has their keys.
pub struct Others {
    pub filter: Arc<Filter>,
    /// The rank of the sequence that the deletes carry.
    pub sequence: Option<u64>,
}

/// What all parts of a batch have in common.
pub struct Plan {
    pub action: Action,
    pub origin: Origin,
    pub returns_keys: bool,
    /// In a round, the hashes of the blobs whose bytes came with the rows. Each try stores those somewhere else.
    pub blob_hashes: BlobHashes,
}

pub type BlobHashes = HashMap<Blob, [u8; 32]>;

/// At least one of a table's columns, in its types.
#[derive(Clone)]
pub struct Columns {
    pub ids: Arc<[FieldId]>,
    pub arrays: Vec<ArrayRef>,
}

impl Columns {
    pub fn rows(&self) -> usize {
        self.arrays[0].len()
    }

    pub fn get(&self, column: FieldId) -> Option<&ArrayRef> {
        Some(&self.arrays[self.ids.iter().position(|&id| id == column)?])
    }

    pub fn key(&self, schema: &TableSchema) -> Vec<ArrayRef> {
        schema.key().iter().filter_map(|&column| self.get(column).cloned()).collect()
    }

    /// A copy, so that an unread acknowledgement does not hold on to the whole request.
    pub fn copy_of_key(&self, schema: &TableSchema) -> Result<RecordBatch> {
        let key = self.key(schema).into_iter().map(|column| lance_arrow::deepcopy::deep_copy_array_sliced(&column));
        Ok(RecordBatch::try_new(schema.project(schema.key()), key.collect())?)
    }

    pub fn slice(&self, start: usize, rows: usize) -> Self {
        if rows == self.rows() {
            return self.clone();
        }
        Self { ids: self.ids.clone(), arrays: self.arrays.iter().map(|array| array.slice(start, rows)).collect() }
    }

    /// `rows` ascend strictly.
    pub fn take(&self, rows: &[u32]) -> Result<Self> {
        if rows.len() == self.rows() {
            return Ok(self.clone());
        }
        Ok(Self { ids: self.ids.clone(), arrays: take_arrays(&self.arrays, &UInt32Array::from(rows.to_vec()), None)? })
    }
}

/// Rows of one shard. They come from `split`, here or at another node, so a shard need not hash their keys again.
pub struct Part {
    pub(super) bucket: usize,
    pub(super) columns: Columns,
    /// The size of the columns.
    pub(super) bytes: usize,
    /// The memory that each row will take besides.
    pub(super) growth: usize,
    /// How many of this shard's rows of the batch came in earlier parts.
    pub(super) first: usize,
    /// Whether the shard hears no more of the batch.
    pub ends: bool,
}

impl Part {
    /// One for each of `shards`, by the bucket of `column`. `bytes` is the size of the rows.
    pub fn split(
        rows: &Columns,
        bytes: usize,
        growth: usize,
        column: Option<FieldId>,
        shards: usize,
    ) -> Result<Vec<Self>> {
        let part = |bucket, columns, bytes| Self { bucket, columns, bytes, growth, first: 0, ends: true };
        let Some(column) = column.filter(|_| shards > 1).and_then(|column| rows.get(column)) else {
            return Ok(vec![part(0, rows.clone(), bytes)]);
        };
        let mut shares = vec![Vec::new(); shards];
        for (row, bucket) in (0..).zip(buckets(column, shards as u32)?) {
            shares[bucket as usize].push(row);
        }
        let none = rows.slice(0, 0);
        let share = |(bucket, share): (usize, Vec<u32>)| {
            Ok(match share.len() {
                0 => part(bucket, none.clone(), 0),
                all if all == rows.rows() => part(bucket, rows.clone(), bytes),
                _ => {
                    let columns = rows.take(&share)?;
                    let bytes = column_bytes(&columns.arrays);
                    part(bucket, columns, bytes)
                }
            })
        };
        shares.into_iter().enumerate().map(share).collect()
    }

    /// Rows that another node has split off.
    pub fn received(bucket: usize, columns: Columns, growth: usize) -> Self {
        Self { bucket, bytes: column_bytes(&columns.arrays), columns, growth, first: 0, ends: true }
    }

    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    pub fn growth(&self) -> usize {
        self.growth
    }

    pub fn bucket(&self) -> usize {
        self.bucket
    }

    pub fn rows(&self) -> usize {
        self.columns.rows()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// About the memory that it will take.
    pub(super) fn weight(&self) -> usize {
        self.bytes + self.rows() * self.growth
    }

    /// Keeps the first rows, about `weight` of them, and returns the rest.
    pub fn split_off(&mut self, weight: usize) -> Option<Self> {
        let (rows, all) = (self.rows(), self.weight());
        if rows <= 1 || all <= weight {
            return None;
        }
        let kept = rows.div_ceil(all.div_ceil(weight.max(1)));
        let bytes = self.bytes / rows * kept;
        let columns = self.columns.slice(kept, rows - kept);
        let rest = Self { columns, bytes: self.bytes - bytes, first: self.first + kept, ..*self };
        (self.columns, self.bytes, self.ends) = (self.columns.slice(0, kept), bytes, false);
        Some(rest)
    }
}

impl ShardSet {
    /// The memory that a tombstone takes, besides its key. Vector indexes keep a slot for every row, and the change
    /// feed may want as much as the whole deleted row.
    pub fn tombstone_bytes(&self) -> usize {
        let schema = self.schema();
        let vectors = schema.indexes().iter().filter(|spec| matches!(spec.kind, IndexKind::Vector(_)));
        let slots: usize = vectors.map(|spec| 256 + fixed_bytes(schema.field(spec.column).data_type()) / 4).sum();
        64 + slots + if self.keeps_previous() { self.row_bytes() } else { 0 }
    }

    pub(super) fn keeps_previous(&self) -> bool {
        self.base().dataset().streams().feed.is_some_and(|feed| !feed.previous.is_empty())
    }
}

/// What became of a write.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The rows or keys that it held: `applied + skipped + duplicates`.
    pub rows: usize,
    pub applied: usize,
    pub skipped: usize,
    pub duplicates: usize,
    /// These two are counted for merges and updates. A plain upsert looks nothing up.
    pub inserted: usize,
    pub updated: usize,
    /// By a filter.
    pub deleted: usize,
    /// If asked for: the keys of the rows that were not skipped.
    #[serde(skip)]
    pub keys: Vec<RecordBatch>,
}

impl Outcome {
    pub fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.applied += other.applied;
        self.skipped += other.skipped;
        self.duplicates += other.duplicates;
        self.inserted += other.inserted;
        self.updated += other.updated;
        self.deleted += other.deleted;
        self.keys.extend(other.keys);
    }
}

/// Writes that must be applied in order. Once one has failed, the later ones are refused.
#[derive(Clone, Default)]
pub struct Sequence(Arc<OnceLock<Error>>);

impl Sequence {
    /// Fails if one of its writes has.
    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: &Error) {
        self.0.get_or_init(|| error.clone());
    }
}

/// A write's caller, and its place in the queue.
pub(super) struct Waiter {
    reply: oneshot::Sender<Result<Outcome>>,
    sequence: Sequence,
    queued: Reservation,
}

/// The outcome of a write that is on its way. Dropping this does not cancel the write.
pub struct Ack {
    reply: oneshot::Receiver<Result<Outcome>>,
    state: Arc<State>,
}

impl Waiter {
    pub fn new(state: &Arc<State>, bytes: usize, sequence: Sequence) -> (Self, Ack) {
        let (reply, receiver) = oneshot::channel();
        state.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        let waiter = Self { reply, sequence, queued: state.store.budget().reserve(bytes) };
        (waiter, Ack { reply: receiver, state: state.clone() })
    }

    /// Fails if an earlier write of its sequence has.
    pub fn check_earlier(&self) -> Result<()> {
        self.sequence.check()
    }

    pub fn grow_to(&mut self, state: &State, bytes: usize) {
        if bytes > self.queued.bytes() {
            state.queued_bytes.fetch_add(bytes - self.queued.bytes(), Ordering::Relaxed);
            self.queued.resize(bytes);
        }
    }

    pub fn answer(self, state: &State, result: Result<Outcome>) {
        state.queued_bytes.fetch_sub(self.queued.bytes(), Ordering::Relaxed);
        if let Err(error) = &result {
            self.sequence.fail(error);
            // Nothing is published, and the queue has room all the same.
            state.progressed.notify_waiters();
        }
        // The caller may have gone, and the write stands all the same.
        let _ = self.reply.send(result);
    }
}

impl Ack {
    /// Returns once the write is durable and every read that starts later sees it.
    pub async fn wait(self) -> Result<Outcome> {
        self.reply.await.unwrap_or_else(|_| Err(self.state.stopped()))
    }
}
