//! Group commit: one WAL put is in flight, and whatever arrives meanwhile forms the next.
//!
//! This task alone picks WAL positions. It hands each entry to `apply` once it is durable, in order,
//! and whoever wrote it, so that memory always holds exactly what a replay would give.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::state::State;
use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::format::wal::{Entry, MAX_ENTRY_ROWS, Origin};
use crate::runtime::compute_if_large;
use crate::store::Created;

/// A group stops growing at this size, where a put's time is all transfer.
const GROUP_BYTES: usize = 8 << 20;
/// More batches than this in one group are joined, which keeps an entry under stock Lance's cap on them.
const SEPARATE_BATCHES: usize = 8;

pub(super) enum Command {
    Write(Write),
    /// Freezes the active memtable, if it has rows and is not newer than `only`. The reply is the
    /// number of the newest layer that is not active.
    Freeze {
        only: Option<u64>,
        reply: oneshot::Sender<u64>,
    },
    /// Replies once every earlier write is answered, and takes no more.
    Drain(oneshot::Sender<()>),
}

/// What `apply` is to do next.
pub(super) enum Durable {
    Entry { position: u64, entry: Entry, waiters: Vec<Waiter> },
    Freeze { only: Option<u64>, reply: oneshot::Sender<u64> },
    Drain(oneshot::Sender<()>),
}

/// Writes that must be applied in order. Once one has failed, the later ones are refused.
#[derive(Clone, Default)]
pub struct Sequence(Arc<OnceLock<Error>>);

pub(super) struct Write {
    changes: RecordBatch,
    origin: Origin,
    waiter: Waiter,
}

/// A write's caller, and its place in the queue.
pub(super) struct Waiter {
    reply: oneshot::Sender<Result<()>>,
    sequence: Sequence,
    queued: Reservation,
}

/// The outcome of a write that is on its way. Dropping this does not cancel the write.
pub struct Ack {
    reply: oneshot::Receiver<Result<()>>,
    state: Arc<State>,
}

impl Write {
    pub fn new(
        state: &Arc<State>,
        changes: RecordBatch,
        bytes: usize,
        origin: Origin,
        sequence: Sequence,
    ) -> (Self, Ack) {
        let (reply, receiver) = oneshot::channel();
        state.queued_bytes.fetch_add(bytes, Ordering::Relaxed);
        let waiter = Waiter { reply, sequence, queued: state.store.budget().reserve(bytes) };
        (Self { changes, origin, waiter }, Ack { reply: receiver, state: state.clone() })
    }
}

impl Waiter {
    pub fn answer(self, state: &State, result: Result<()>) {
        if let Err(error) = &result {
            self.sequence.0.get_or_init(|| error.clone());
        }
        state.queued_bytes.fetch_sub(self.queued.bytes(), Ordering::Relaxed);
        if result.is_err() {
            // Nothing is published, and the queue has room all the same.
            state.progressed.notify_waiters();
        }
        // The caller may have gone, and the write stands all the same.
        let _ = self.reply.send(result);
    }
}

impl Ack {
    /// Returns once the write is durable and every read that starts later sees it.
    pub async fn wait(self) -> Result<()> {
        self.reply.await.unwrap_or_else(|_| Err(self.state.stopped()))
    }
}

struct Committer {
    state: Arc<State>,
    /// The next position to write.
    position: u64,
    /// A put at `position` failed, and may have landed or may yet land.
    unsettled: bool,
    apply: mpsc::Sender<Durable>,
}

pub(super) async fn run(
    state: Arc<State>,
    position: u64,
    mut queue: mpsc::UnboundedReceiver<Command>,
    apply: mpsc::Sender<Durable>,
) -> Result<()> {
    let mut committer = Committer { state, position, unsettled: false, apply };
    let mut held = None;
    loop {
        let command = match held.take() {
            Some(command) => command,
            None => queue.recv().await.ok_or_else(|| committer.state.stopped())?,
        };
        match command {
            Command::Write(first) => {
                committer.state.lease.outlast_predecessors().await;
                let group;
                (group, held) = gather(first, &mut queue);
                committer.commit(group).await;
            }
            Command::Freeze { only, reply } => committer.hand_on(Durable::Freeze { only, reply }).await?,
            Command::Drain(reply) => return committer.hand_on(Durable::Drain(reply)).await,
        }
    }
}

/// The writes that fit one entry with `first`, and the command that was taken and does not.
fn gather(first: Write, queue: &mut mpsc::UnboundedReceiver<Command>) -> (Vec<Write>, Option<Command>) {
    let (mut rows, mut bytes) = (first.changes.num_rows(), first.waiter.queued.bytes());
    let mut group = vec![first];
    while let Ok(command) = queue.try_recv() {
        let Command::Write(write) = command else { return (group, Some(command)) };
        rows += write.changes.num_rows();
        bytes += write.waiter.queued.bytes();
        if rows > MAX_ENTRY_ROWS || bytes > GROUP_BYTES {
            return (group, Some(Command::Write(write)));
        }
        group.push(write);
    }
    (group, None)
}

impl Committer {
    async fn commit(&mut self, group: Vec<Write>) {
        let (mut batches, mut origins, mut waiters) = (Vec::new(), Vec::new(), Vec::new());
        for Write { changes, origin, waiter } in group {
            if let Some(earlier) = waiter.sequence.0.get().cloned() {
                waiter.answer(&self.state, Err(earlier));
                continue;
            }
            batches.push(changes);
            origins.push(origin);
            waiters.push(waiter);
        }
        let bytes = waiters.iter().map(|waiter| waiter.queued.bytes()).sum();
        if let Err(error) = self.log(batches, origins, bytes, &mut waiters).await {
            waiters.into_iter().for_each(|waiter| waiter.answer(&self.state, Err(error.clone())));
        }
    }

    /// Makes the batches durable, and hands `waiters` on with their last entry.
    async fn log(
        &mut self,
        mut batches: Vec<RecordBatch>,
        origins: Vec<Origin>,
        bytes: usize,
        waiters: &mut Vec<Waiter>,
    ) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        self.state.check()?;
        if self.unsettled {
            self.settle().await?;
        }
        // Only a write that is alone in its group is this long.
        while batches[0].num_rows() > MAX_ENTRY_ROWS {
            let whole = &batches[0];
            let head = whole.slice(0, MAX_ENTRY_ROWS);
            batches[0] = whole.slice(MAX_ENTRY_ROWS, whole.num_rows() - MAX_ENTRY_ROWS);
            self.append(vec![head], None, bytes, &mut Vec::new()).await?;
        }
        self.append(batches, Some(origins), bytes, waiters).await
    }

    /// Writes one entry. Without `origins`, the write continues in the next.
    async fn append(
        &mut self,
        mut batches: Vec<RecordBatch>,
        origins: Option<Vec<Origin>>,
        bytes: usize,
        waiters: &mut Vec<Waiter>,
    ) -> Result<()> {
        let (state, path) = (self.state.clone(), self.state.paths.wal.path(self.position));
        // Until the entry is durable, a failure may leave the first part of a long write in the log.
        self.unsettled = true;
        let (encoded, entry) = compute_if_large(bytes, move || {
            if batches.len() > SEPARATE_BATCHES {
                batches = vec![concat_batches(batches[0].schema_ref(), &batches)?];
            }
            let ends = origins.as_deref();
            let encoded =
                state.codec.encode(state.manifests.writer(), &batches, ends.unwrap_or_default(), ends.is_none())?;
            // Reading it back first means that nothing is logged that cannot be replayed.
            Ok((encoded.clone(), state.codec.decode(encoded, &path).map_err(Error::internal)?))
        })
        .await?;
        if !self.put(encoded).await? {
            return Err(Error::Unavailable(format!("another writer got in the way in {}", self.state.paths.root)));
        }
        self.unsettled = false;
        self.advance(entry, std::mem::take(waiters)).await
    }

    /// Puts a fence after whatever landed. Then no stray put can land later, and an unfinished write is void.
    async fn settle(&mut self) -> Result<()> {
        let fence = self.state.manifests.writer().fence()?;
        while !self.put(fence.clone()).await? {}
        self.unsettled = false;
        let entry = self.state.codec.decode(fence, &self.state.paths.wal.path(self.position))?;
        self.advance(entry, Vec::new()).await
    }

    /// Returns whether the position is now ours. If another entry has it, that one is applied.
    async fn put(&mut self, encoded: Bytes) -> Result<bool> {
        let (state, path) = (&self.state, self.state.paths.wal.path(self.position));
        let Created::Theirs(stored) = state.store.create(&path, encoded).await? else { return Ok(true) };
        state.notice(state.manifests.refresh().await)?;
        // With no successor, it is an earlier put of ours or the fence of a claim that lost to ours.
        let entry = state.codec.decode(stored, &path)?;
        self.advance(entry, Vec::new()).await?;
        Ok(false)
    }

    async fn advance(&mut self, entry: Entry, waiters: Vec<Waiter>) -> Result<()> {
        self.position += 1;
        self.hand_on(Durable::Entry { position: self.position - 1, entry, waiters }).await
    }

    async fn hand_on(&self, durable: Durable) -> Result<()> {
        self.apply.send(durable).await.map_err(|_| self.state.stopped())
    }
}
