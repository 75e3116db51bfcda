//! Applies durable WAL entries to the active memtable, in replay and afterwards alike.
//!
//! A write is acknowledged only after a snapshot with it is published. Memtables are frozen here
//! too, between entries, so each one ends at a known WAL position.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::commit::{Decided, Durable, InTurn};
use super::layers::MemtableLayer;
use super::notes::SharedNotes;
use super::state::State;
use crate::error::{Error, Result};
use crate::format::wal::{Entry, Unfinished};
use crate::runtime::compute_if_large;
use crate::segment::memtable::Memtable;

/// How many entries replay reads ahead.
pub(super) const READ_AHEAD: usize = 16;

pub(super) struct Applier {
    state: Arc<State>,
    memtable: Memtable,
    notes: SharedNotes,
    number: u64,
    wal_position: u64,
    since: Option<Instant>,
    unfinished: Unfinished,
}

impl Applier {
    pub fn new(state: Arc<State>) -> Result<Self> {
        let applier = Self {
            memtable: new_memtable(&state, state.first_number)?,
            number: state.first_number,
            wal_position: state.manifests.current().flushed_position(),
            since: None,
            notes: SharedNotes::default(),
            unfinished: Unfinished::default(),
            state,
        };
        applier.state.publish(|layers| layers.memtables.push(applier.layer()));
        Ok(applier)
    }

    /// Applies the entries up to our fence, and returns how many rows they hold.
    pub async fn replay(mut self, fence: u64) -> Result<(Self, u64)> {
        let state = self.state.clone();
        let mut entries = stream::iter(self.wal_position + 1..=fence)
            .map(|position| AbortOnDropHandle::new(tokio::spawn(read_entry(state.clone(), position, None))))
            .buffered(READ_AHEAD);
        let mut rows = 0;
        while let Some(read) = entries.next().await {
            let (position, entry) = read??;
            state.store.uncache(&state.paths.wal.path(position), entry.bytes);
            rows += entry.rows() as u64;
            self = self.apply(position, entry).await?;
            self.freeze_if_full()?;
            // The log may have been written with more memory than there is now.
            let has_room = || state.layers.load().has_room().then_some(Ok(()));
            state
                .wait(&state.reshaped, || has_room().or_else(|| state.flushes.lock().last_error.clone().map(Err)))
                .await??;
        }
        state.replaying.store(false, Ordering::Relaxed);
        state.wake_all();
        Ok((self, rows))
    }

    pub async fn run(mut self, mut durable: mpsc::Receiver<Durable>) -> Result<()> {
        while let Some(next) = durable.recv().await {
            match next {
                Durable::Entry { position, entry, writes } => {
                    self.state.rate.lock().add(entry.rows() as u64);
                    self = self.apply(position, *entry).await?;
                    self.freeze_if_full()?;
                    answer(&self.state, writes).await;
                }
                Durable::Answer(writes) => answer(&self.state, writes).await,
                Durable::InTurn(InTurn::Freeze { only, reply }) => {
                    if self.since.is_some() && only.is_none_or(|only| only == self.number) {
                        self.freeze()?;
                    }
                    let _ = reply.send(self.number - 1);
                }
                Durable::InTurn(InTurn::Reply(reply)) => drop(reply.send(Ok(()))),
            }
        }
        Ok(())
    }

    /// Publishes to another state of the same shard from now on.
    pub fn move_to(&mut self, state: Arc<State>) {
        self.state = state;
        self.publish();
    }

    pub async fn apply(mut self, position: u64, entry: Entry) -> Result<Self> {
        let Some(entries) = self.unfinished.push(position, entry) else { return Ok(self) };
        let bytes = entries.iter().map(|(_, entry)| entry.bytes).sum();
        self = compute_if_large(bytes, move || {
            for (_, entry) in entries.into_iter().filter(|(_, entry)| !entry.is_fence()) {
                self.memtable.append(entry.batches, entry.bytes + self.notes.add(&entry.notes))?;
            }
            Ok(self)
        })
        .await?;

        self.wal_position = position;
        let has_first_rows = self.since.is_none() && (self.memtable.rows() > 0 || !self.notes.read().is_empty());
        if has_first_rows {
            self.since = Some(Instant::now());
        }
        self.publish();
        if has_first_rows {
            self.state.wake_all();
        }
        Ok(self)
    }

    fn publish(&self) {
        let layer = self.layer();
        self.state.publish(|layers| {
            layers.memtables.pop();
            layers.memtables.push(layer.clone());
        });
    }

    fn freeze_if_full(&mut self) -> Result<()> {
        let State { settings, schema, .. } = &*self.state;
        let is_full = self.memtable.rows() >= settings.memtable_rows
            || self.memtable.bytes() >= settings.memtable_bytes_of(schema);
        if is_full && self.since.is_some() {
            self.freeze()?;
        }
        Ok(())
    }

    /// The last snapshot published is the frozen memtable. Its writer is dropped.
    fn freeze(&mut self) -> Result<()> {
        self.number += 1;
        self.memtable = new_memtable(&self.state, self.number)?;
        self.notes = SharedNotes::default();
        self.since = None;
        self.state.reshape(|layers| layers.memtables.push(self.layer()));
        Ok(())
    }

    fn layer(&self) -> MemtableLayer {
        let Self { number, wal_position, since, .. } = *self;
        MemtableLayer {
            number,
            rows: Arc::new(self.memtable.snapshot()),
            notes: self.notes.clone(),
            wal_position,
            since,
        }
    }
}

async fn answer(state: &State, writes: Vec<Decided>) {
    writes.into_iter().for_each(|write| write.answer(state, Ok(())));
    // The replies go out first. The threads that link and mask would compete with them for the cores.
    tokio::task::yield_now().await;
    state.progressed.notify_waiters();
}

fn new_memtable(state: &State, number: u64) -> Result<Memtable> {
    Memtable::new(format!("{} memtable {number}", state.label), state.schema.clone(), state.store.budget())
}

/// From the store, unless its bytes are `known`.
pub(super) async fn read_entry(state: Arc<State>, position: u64, known: Option<Bytes>) -> Result<(u64, Entry)> {
    let path = state.paths.wal.path(position);
    let Some(bytes) = (if known.is_some() { known } else { state.store.get(&path).await? }) else {
        // A successor may have flushed and removed it.
        state.manifests.refresh().await?;
        return Err(missing_entry(&state, position));
    };
    Ok((position, compute_if_large(bytes.len(), move || state.codec.decode(bytes, &path)).await?))
}

pub(super) fn missing_entry(state: &State, position: u64) -> Error {
    Error::damaged(state.paths.wal.path(position), format!("WAL entry {position} is missing, and later ones are there"))
}
