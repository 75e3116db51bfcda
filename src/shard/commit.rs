//! Group commit: one WAL put is in flight, and whatever arrives meanwhile forms the next.
//!
//! This task alone picks WAL positions. It hands each entry to `apply` once it is durable, in order,
//! and whoever wrote it, so that memory always holds exactly what a replay would give.
//!
//! Later writes were decided on top of earlier ones. So once a put has failed, every write fails until
//! the sequencer asks for the log to be settled, and starts afresh from what it then holds.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::state::State;
use super::write::{Outcome, Plan, Waiter};
use super::{lease, log};
use crate::error::{Error, Result};
use crate::format::notes::Notes;
use crate::format::wal::{Changes, Ending, Entry, MAX_ENTRY_ROWS};
use crate::runtime::compute_if_large;
use crate::store::Created;

/// A group stops growing at this size, where a put's time is all transfer.
const GROUP_BYTES: usize = 8 << 20;

pub(super) enum Command {
    Write(Box<Decided>),
    /// Makes the log certain after a failed put, and replies once memory holds the same.
    Settle(oneshot::Sender<Result<()>>),
    InTurn(InTurn),
}

/// What `apply` does once every earlier write is answered.
pub(super) enum InTurn {
    /// Freezes the active memtable, if it holds anything and is not newer than `only`. The reply is
    /// the number of the newest layer that is not active.
    Freeze {
        only: Option<u64>,
        reply: oneshot::Sender<u64>,
    },
    Reply(oneshot::Sender<Result<()>>),
}

/// What `apply` is to do next.
pub(super) enum Durable {
    Entry {
        position: u64,
        entry: Box<Entry>,
        writes: Vec<Decided>,
    },
    /// Writes that log nothing, and rest only on what came before.
    Answer(Vec<Decided>),
    InTurn(InTurn),
}

/// A write whose effect is known.
pub(super) struct Decided {
    /// The sequencer takes these to be waiting until they are dropped.
    pub changes: Arc<Vec<Changes>>,
    pub notes: Notes,
    pub plan: Arc<Plan>,
    pub outcome: Outcome,
    pub waiter: Waiter,
}

impl Decided {
    pub fn bytes(&self) -> usize {
        self.changes.iter().map(Changes::bytes).sum::<usize>() + self.notes.bytes()
    }

    fn rows(&self) -> usize {
        self.changes.iter().map(Changes::rows).sum()
    }

    fn has_effect(&self) -> bool {
        self.rows() > 0 || !self.notes.is_empty()
    }

    pub fn answer(self, state: &State, result: Result<()>) {
        self.waiter.answer(state, result.map(|()| self.outcome));
    }
}

struct Committer {
    state: Arc<State>,
    /// The next position to write.
    position: u64,
    /// A put at `position` failed, and may have landed or may yet land.
    failure: Option<Error>,
    last_put: Option<Instant>,
    apply: mpsc::Sender<Durable>,
}

pub(super) async fn run(
    state: Arc<State>,
    position: u64,
    mut queue: mpsc::UnboundedReceiver<Command>,
    apply: mpsc::Sender<Durable>,
) -> Result<()> {
    let mut committer = Committer { state, position, failure: None, last_put: None, apply };
    let mut held = None;
    loop {
        let command = match held.take() {
            Some(command) => command,
            None => queue.recv().await.ok_or_else(|| committer.state.stopped())?,
        };
        match command {
            Command::Write(first) => {
                committer.state.lease.outlast_predecessors().await;
                let gap = committer.state.streams.load().wal_gap;
                if let Some(last_put) = committer.last_put.filter(|last_put| last_put.elapsed() < gap) {
                    tokio::time::sleep_until(last_put + gap).await;
                }
                let group;
                // After a gap, all that has come goes at once. The queue bounds it.
                (group, held) = gather(*first, &mut queue, !gap.is_zero());
                committer.commit(group).await;
            }
            Command::Settle(reply) => match committer.settle().await {
                Ok(()) => committer.hand_on(Durable::InTurn(InTurn::Reply(reply))).await?,
                Err(error) => drop(reply.send(Err(error))),
            },
            Command::InTurn(task) => committer.hand_on(Durable::InTurn(task)).await?,
        }
    }
}

/// The writes that go with `first`, and the command that was taken and does not.
fn gather(
    first: Decided,
    queue: &mut mpsc::UnboundedReceiver<Command>,
    takes_all: bool,
) -> (Vec<Decided>, Option<Command>) {
    let (mut rows, mut bytes) = (first.rows(), first.bytes());
    let mut group = vec![first];
    while let Ok(command) = queue.try_recv() {
        let Command::Write(write) = command else { return (group, Some(command)) };
        rows += write.rows();
        bytes += write.bytes();
        if !takes_all && (rows > MAX_ENTRY_ROWS || bytes > GROUP_BYTES) {
            return (group, Some(Command::Write(write)));
        }
        group.push(*write);
    }
    (group, None)
}

impl Committer {
    async fn commit(&mut self, mut group: Vec<Decided>) {
        if let Err(error) = self.log(&mut group).await {
            self.failure.get_or_insert_with(|| error.clone());
            // Before the writes are dropped, which the sequencer would take for their being applied.
            self.state.unsettled.store(true, Ordering::SeqCst);
            group.into_iter().for_each(|write| write.answer(&self.state, Err(error.clone())));
        }
    }

    /// Makes the writes durable, and hands them on with their last entry.
    async fn log(&mut self, group: &mut Vec<Decided>) -> Result<()> {
        self.state.check()?;
        self.failure.clone().map_or(Ok(()), Err)?;
        if !group.iter().any(Decided::has_effect) {
            // No put shows that the shard is still ours, so this is a read.
            lease::confirm(&self.state, Instant::now()).await?;
            return self.hand_on(Durable::Answer(std::mem::take(group))).await;
        }
        let mut ending = Ending::default();
        for write in group.iter().filter(|write| write.has_effect()) {
            ending.origins.push(write.plan.origin.clone());
            ending.notes.extend(&write.notes);
        }
        let mut entries = self.state.codec.pack(group.iter().flat_map(|write| write.changes.iter()));
        let last = entries.pop().unwrap_or_default();
        self.last_put = Some(Instant::now());
        for changes in entries {
            let entry = self.append(changes, None).await?;
            self.advance(entry, Vec::new()).await?;
        }
        let entry = self.append(last, Some(ending)).await?;
        self.advance(entry, std::mem::take(group)).await
    }

    async fn append(&mut self, changes: Vec<Changes>, ending: Option<Ending>) -> Result<Entry> {
        let (state, path) = (self.state.clone(), self.state.paths.wal.path(self.position));
        let bytes = changes.iter().map(Changes::bytes).chain(ending.as_ref().map(|ending| ending.notes.bytes()));
        let (encoded, entry) = compute_if_large(bytes.sum(), move || {
            let encoded = state.codec.encode(state.manifests.writer(), &changes, ending.as_ref())?;
            // Reading it back first means that nothing is logged that cannot be replayed.
            Ok((encoded.clone(), state.codec.decode(encoded, &path).map_err(Error::internal)?))
        })
        .await?;
        if !self.put(encoded.clone()).await? {
            return Err(Error::Unavailable(format!("another writer got in the way in {}", self.state.paths.root)));
        }
        self.state.store.uncache(&self.state.paths.wal.path(self.position), encoded.len());
        log::keep_for_followers(&self.state, self.position, encoded);
        Ok(entry)
    }

    /// Puts a fence after whatever landed. Then no stray put can land later, and an unfinished write is void.
    async fn settle(&mut self) -> Result<()> {
        self.state.check()?;
        let fence = self.state.manifests.writer().fence()?;
        while !self.put(fence.clone()).await? {}
        self.failure = None;
        self.state.unsettled.store(false, Ordering::SeqCst);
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

    async fn advance(&mut self, entry: Entry, writes: Vec<Decided>) -> Result<()> {
        self.position += 1;
        self.hand_on(Durable::Entry { position: self.position - 1, entry: Box::new(entry), writes }).await
    }

    async fn hand_on(&self, durable: Durable) -> Result<()> {
        self.apply.send(durable).await.map_err(|_| self.state.stopped())
    }
}
