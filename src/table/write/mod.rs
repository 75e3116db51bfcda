//! Hands the parts of a batch to their shards, once those have room.

mod matching;
mod resent;
mod route;
mod stated;

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use tokio::sync::oneshot;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use self::route::{Change, Merge, Routed};
pub(super) use self::stated::Stated;
use super::spread::Work;
use super::{Table, moved};
use crate::error::{Error, Result};
use crate::format::wal::Origin;
use crate::maintenance::Lease;
use crate::runtime::compute_if_large;
use crate::shard::{Ack, Action, Outcome, Part, Plan, Sequence};

/// How long a batch waits for room if its caller has no deadline.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// Also of a round's name.
const MAX_PRODUCER_BYTES: usize = 256;
/// Deletes and patches go in parts of at most this share of the limit on a write. Their size is only a guess.
const PARTS_PER_LIMIT: usize = 4;

/// A batch on its way into the shards.
#[derive(Default)]
pub struct Pending {
    pub(super) done: Outcome,
    acks: Vec<Ack>,
    /// On the batch's blobs.
    leases: Vec<Lease>,
    /// The parts that other nodes have been sent.
    pub(super) forwarded: Vec<oneshot::Receiver<Result<Outcome>>>,
    lane: Option<(Sequence, TaskTrackerToken)>,
}

/// A batch that is being queued.
struct Submission<'a> {
    table: &'a Table,
    plan: Arc<Plan>,
    sequence: &'a Sequence,
    patience: Duration,
    may_cut: bool,
    has_begun: bool,
}

impl Table {
    /// As `Writable::write`.
    pub async fn write(self: &Arc<Self>, change: Change) -> Result<Outcome> {
        self.clone().writable().await?.write(change).await
    }

    /// As `route`, on another thread if that is worth it.
    pub(super) async fn route_aside(self: &Arc<Self>, change: Change) -> Result<Routed> {
        let bytes = match &change {
            Change::Upsert(rows) | Change::Delete(rows) | Change::Merge(Merge { rows, .. }) => {
                rows.get_array_memory_size()
            }
            Change::DeleteWhere(_) | Change::Update { .. } => 0,
        };
        let table = self.clone();
        compute_if_large(bytes, move || table.route(change)).await
    }

    /// Queues a batch for this node's shards behind those submitted before it. Each of its parts waits up to
    /// `patience` for room. `Lane` takes a batch for any shards.
    pub async fn submit(
        &self,
        mut batch: Routed,
        origin: Origin,
        sequence: &Sequence,
        patience: Duration,
    ) -> Result<Pending> {
        let (done, is_left) = self.admit(&mut batch, &origin).await?;
        if !is_left {
            return Ok(Pending::of(done));
        }
        let for_all = batch.is_for_all(&origin);
        let Routed { action, parts, may_cut, blobs, returns_keys, .. } = batch;
        if !self.shards.is_whole() && parts.iter().any(|part| self.shards.shard(part.bucket()).is_none()) {
            return Err(moved(&self.name));
        }
        let blob_hashes = if origin.round.is_some() { Box::pin(blobs.hashes()).await? } else { Default::default() };
        let plan = Arc::new(Plan { action, origin, returns_keys, blob_hashes });
        let mut submission =
            Submission { table: self, plan: plan.clone(), sequence, patience, may_cut, has_begun: false };
        let Plan { action, origin, .. } = &*plan;
        if let Action::Matching { filter, rewrite } = action {
            if self.schema().key().is_empty() {
                let done = Box::pin(self.amend_matching(filter.clone(), rewrite.clone(), origin)).await?;
                return Ok(Pending::of(done));
            }
            let buckets = parts.iter().map(Part::bucket).collect();
            return Box::pin(submission.queue_matching(filter.clone(), rewrite.is_some(), buckets)).await;
        }
        let leases = if blobs.is_empty() { Vec::new() } else { Box::pin(self.store_blobs(blobs)).await? };
        Ok(Pending { done, leases, ..submission.queue(parts, for_all).await? })
    }

    /// Checks a batch, and then does as `drop_resent`, which takes effect only once.
    pub(super) async fn admit(&self, batch: &mut Routed, origin: &Origin) -> Result<(Outcome, bool)> {
        self.check_origin(origin, &batch.action)?;
        if batch.returns_keys {
            self.check_keyed()?;
        }
        self.drop_resent(batch, origin).await
    }

    /// The producer's highest number whose batch every shard has applied.
    pub async fn last_applied(&self, producer: &str) -> Result<Option<u64>> {
        let others = self.ask_others::<Option<u64>>(Work::LastApplied(producer.to_owned())).await?;
        Ok(others.into_iter().fold(self.last_applied_here(producer).await?, Option::min))
    }

    pub(super) async fn last_applied_here(&self, producer: &str) -> Result<Option<u64>> {
        self.shards.confirm_ownership().await?;
        let numbers = Vec::from_iter(self.shards.shards().iter().map(|shard| shard.last_applied(producer)));
        Ok(try_join_all(numbers).await?.into_iter().min().flatten().max(self.last_applied_before(producer).await?))
    }

    fn check_origin(&self, origin: &Origin, action: &Action) -> Result<()> {
        let round = origin.round.as_ref().map(|(name, _)| name);
        if origin.producer.len().max(round.map_or(0, String::len)) > MAX_PRODUCER_BYTES {
            return Err(Error::TooLarge(format!(
                "a producer id or a round's name is limited to {MAX_PRODUCER_BYTES} bytes"
            )));
        }
        let refusal = match action {
            _ if round.is_none() => return Ok(()),
            Action::Matching { .. } | Action::Merge { others: Some(_), .. } => "cannot hold a write with a filter",
            _ if origin.producer.is_empty() => "needs a producer",
            _ if self.schema().key().is_empty() => "needs a table with a key, since equal rows count as one",
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!("a round {refusal}")))
    }
}

impl Submission<'_> {
    /// A shard with no rows is left out, unless the parts are `for_all`.
    async fn queue(&mut self, mut parts: Vec<Part>, for_all: bool) -> Result<Pending> {
        let (table, mut pending) = (self.table, Pending::default());
        parts.retain(|part| for_all || part.rows() > 0);
        let limit = table.budget.write_bytes() / PARTS_PER_LIMIT / parts.len().max(1);
        if self.may_cut {
            for part in &mut parts {
                Box::pin(table.shards.weigh(part, &self.plan.action, limit)).await?;
            }
        }
        loop {
            let rest = parts.iter_mut().filter(|_| self.may_cut).filter_map(|part| part.split_off(limit)).collect();
            self.room_for(&parts).await?;
            // Nothing waits from here on, so a caller that goes away leaves all of these parts queued or none.
            let takes_writes = table.takes_writes.read();
            if !*takes_writes {
                return Err(Error::Unavailable(format!("table '{}' is being dropped", table.name)));
            }
            for part in std::mem::replace(&mut parts, rest) {
                let shard = table.shards.shard(part.bucket()).ok_or_else(|| moved(&table.name))?;
                pending.acks.push(shard.submit(part, self.plan.clone(), self.sequence.clone())?);
            }
            self.has_begun = true;
            if parts.is_empty() {
                return Ok(pending);
            }
        }
    }

    async fn room_for(&self, parts: &[Part]) -> Result<()> {
        let table = self.table;
        table.maintainer.check_writable()?;
        let room = async {
            for part in parts {
                table.shards.shard(part.bucket()).ok_or_else(|| moved(&table.name))?.room().await?;
            }
            table.budget.room().await;
            Ok(())
        };
        let _waiting = table.budget.in_transit(parts.iter().map(Part::bytes).sum());
        tokio::time::timeout(self.patience, room).await.unwrap_or_else(|_| {
            let cause = table.failure().map(|error| format!(" ({error})")).unwrap_or_default();
            let stored = if self.has_begun { "its first parts may be" } else { "none of it was" };
            Err(Error::Unavailable(format!(
                "table '{}' had no room for the batch in time, because flushing or merging is behind{cause}; {stored} stored",
                table.name
            )))
        })
    }
}

impl Pending {
    pub(super) fn of(done: Outcome) -> Self {
        Self { done, ..Self::default() }
    }

    pub(super) fn in_lane(self, sequence: Sequence, unanswered: TaskTrackerToken) -> Self {
        Self { lane: Some((sequence, unanswered)), ..self }
    }

    /// Returns once every shard has its part.
    pub async fn wait(mut self) -> Result<Outcome> {
        let lane = self.lane.take();
        let outcome = self.wait_for_parts().await.map_err(Error::after_effect);
        outcome.inspect_err(|error| _ = lane.inspect(|(sequence, _)| sequence.fail(error)))
    }

    async fn wait_for_parts(mut self) -> Result<Outcome> {
        for ack in self.acks {
            self.done.add(ack.wait().await?);
        }
        for answer in self.forwarded {
            self.done.add(answer.await.map_err(|_| Error::Unavailable("the node is stopping".into()))??);
        }
        self.leases.into_iter().for_each(Lease::settle);
        Ok(self.done)
    }
}
