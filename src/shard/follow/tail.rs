//! Reads one shard's WAL as it grows, and applies it.
//!
//! Two things in a log cannot be taken at their word, since cleanup may have emptied their slot: a gap, which passes
//! for the end, and a fence, which a claim that lost may have put there since. A fence may also follow a change of the
//! table. So each counts only once a survey that began after it was read has been served.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::time::Instant;

use crate::budget::Reservation;
use crate::error::Result;
use crate::shard::apply::{Applier, READ_AHEAD, missing_entry, read_entry};
use crate::shard::state::State;

/// A shard that is far behind lets the others have a look after this long.
const TURN: Duration = Duration::from_millis(250);
/// A log under this share of the memory is read even when memory is short, so that a busy table holds up no quiet one.
const SMALL_SHARE: usize = 1024;

pub(super) struct Tail {
    pub state: Arc<State>,
    /// Lost if applying fails, which fails the shard.
    applier: Option<Applier>,
    /// Those after the flushed position. The memtable's rows point into them, and its successor is made from them.
    entries: Vec<Bytes>,
    bytes: usize,
    /// For the entries that the memtable does not have yet.
    unapplied: Reservation,
    applied: u64,
    /// The fences up to here count.
    vouched: u64,
    /// The log was once seen to reach here.
    listed: u64,
    /// How many entries to ask for at once, and how large they may be together.
    ahead: (usize, usize),
    seen: Seen,
    /// `seen`, as it was when the last survey began.
    marked: Seen,
    pub is_short_of_memory: bool,
}

#[derive(Clone, Copy, Default)]
struct Seen {
    last: u64,
    /// Nothing followed this position at this time.
    gap: Option<(u64, Instant)>,
}

impl Tail {
    pub fn new(state: Arc<State>, listed: u64, ahead_bytes: usize) -> Result<Self> {
        let flushed = state.manifests.current().flushed_position();
        Ok(Self {
            applier: Some(Applier::new(state.clone())?),
            entries: Vec::new(),
            bytes: 0,
            unapplied: state.store.budget().reserve(0),
            applied: flushed,
            vouched: flushed,
            ahead: (1, ahead_bytes),
            seen: Seen { last: flushed, gap: None },
            marked: Seen::default(),
            is_short_of_memory: false,
            listed,
            state,
        })
    }

    pub fn flushed(&self) -> u64 {
        self.state.manifests.current().flushed_position()
    }

    /// Whether its memtable is the one that `state` would get from the log.
    pub fn suits(&self, state: &State) -> bool {
        self.applier.is_some()
            && self.flushed() == state.manifests.current().flushed_position()
            && self.state.first_number == state.first_number
            && self.state.schema.is_same(&state.schema)
    }

    /// Publishes to `state` from now on.
    pub fn move_to(&mut self, state: Arc<State>) {
        self.applier.iter_mut().for_each(|applier| applier.move_to(state.clone()));
        self.state = state;
    }

    /// Takes what an earlier tail of the shard has read, and this one has not.
    pub fn learn_from(&mut self, earlier: &Self) {
        for bytes in earlier.entries.iter().skip((self.seen.last - earlier.flushed()) as usize) {
            self.push(bytes.clone());
        }
        self.vouched = self.vouched.max(earlier.vouched);
        (self.seen.gap, self.marked) = (earlier.seen.gap, earlier.marked);
        (self.listed, self.is_short_of_memory) = (earlier.listed, earlier.is_short_of_memory);
    }

    /// Reads towards the end of the log. Returns whether it has grown.
    pub async fn advance(&mut self) -> Result<bool> {
        let (began, before, state) = (Instant::now(), self.seen.last, self.state.clone());
        let (budget, wal) = (state.store.budget(), &state.paths.wal);
        while began.elapsed() < TURN {
            self.is_short_of_memory =
                self.bytes > budget.limit() / SMALL_SHARE && budget.room().now_or_never().is_none();
            if self.is_short_of_memory {
                break;
            }
            let (asked, next) = (Instant::now(), self.seen.last + 1);
            let paths = Vec::from_iter((next..).take(self.ahead.0).map(|position| wal.path(position)));
            let found = try_join_all(Vec::from_iter(paths.iter().map(|path| state.store.get(path)))).await?;
            let found = Vec::from_iter(found.into_iter().map_while(|bytes| bytes));
            let (has_ended, largest) = (found.len() < paths.len(), found.iter().map(Bytes::len).max());
            if largest.is_some() {
                // What a read has shown must survive a power cut, and the writer may not have got to its sync.
                state.store.sync_name(&paths[0]).await?;
            }
            found.into_iter().for_each(|bytes| self.push(bytes));
            let fitting = self.ahead.1 / largest.unwrap_or(1).max(1);
            self.ahead.0 = fitting.min((self.seen.last - before) as usize + 1).clamp(1, READ_AHEAD);
            self.apply().await?;
            if has_ended {
                self.seen.gap = Some((self.seen.last, asked));
                break;
            }
        }
        Ok(self.seen.last > before)
    }

    /// Applies what has been read, up to a fence that does not count yet.
    pub async fn apply(&mut self) -> Result<()> {
        let (flushed, before) = (self.flushed(), self.applied);
        while let Some(bytes) = self.entries.get((self.applied - flushed) as usize).cloned() {
            let read = read_entry(self.state.clone(), self.applied + 1, Some(bytes)).await;
            let (position, entry) = read.inspect_err(|_| self.forget_unapplied())?;
            if entry.is_fence() && position > self.vouched {
                break;
            }
            let applied = self.applier.take().ok_or_else(|| self.state.stopped())?.apply(position, entry).await;
            self.applier = Some(applied.inspect_err(|error| self.state.fail(error.clone()))?);
            self.applied = position;
            // Small entries are applied on this thread, and thousands may be waiting.
            tokio::task::coop::consume_budget().await;
        }
        let shown = self.state.layers.load().active().wal_position;
        self.unapplied.resize(self.entries[(shown - flushed) as usize..].iter().map(Bytes::len).sum());
        if self.applied > before {
            self.state.progressed.notify_waiters();
        }
        Ok(())
    }

    /// Whether it cannot go on without a survey.
    pub fn is_in_doubt(&self) -> bool {
        self.applied < self.seen.last
    }

    /// When it last had the whole log, unless that gap was an emptied slot.
    pub fn ended(&self) -> Option<Instant> {
        self.end_in(self.seen)
    }

    /// Comes before a survey.
    pub fn mark(&mut self) {
        self.marked = self.seen;
    }

    /// Comes once that survey is served. It has every write that was acknowledged before the time returned.
    pub async fn vouch(&mut self) -> Result<Option<Instant>> {
        self.vouched = self.vouched.max(self.marked.last);
        self.apply().await?;
        match self.marked.gap {
            Some((last, _)) if last == self.seen.last && last < self.listed => {
                Err(missing_entry(&self.state, last + 1))
            }
            _ => Ok(self.end_in(self.marked)),
        }
    }

    fn end_in(&self, seen: Seen) -> Option<Instant> {
        let (last, time) = seen.gap?;
        (self.flushed().max(self.listed)..=self.applied).contains(&last).then_some(time)
    }

    fn push(&mut self, entry: Bytes) {
        self.bytes += entry.len();
        self.entries.push(entry);
        self.seen.last += 1;
    }

    /// A damaged entry is read again, since a repair may replace it.
    fn forget_unapplied(&mut self) {
        self.entries.truncate((self.applied - self.flushed()) as usize);
        self.bytes = self.entries.iter().map(Bytes::len).sum();
        self.vouched = self.vouched.min(self.applied);
        (self.seen, self.marked) = (Seen { last: self.applied, gap: None }, Seen::default());
    }
}
