//! The order in which writes become durable and visible.
//!
//! A `Shard` is a handful of tasks around one `State`:
//!
//! ```text
//! submit -> sequencer (decide) -> commit (one WAL put at a time) -> apply (memtable, publish, acknowledge)
//!                                                                     |-> link (vector graphs)
//!                                                                     '-> flush (frozen memtable -> generation)
//! ```
//!
//! `claim` makes this node the owner, `manifests` and `lease` notice when it no longer is, a `witness` shows that
//! the last owner is dead, and `garbage` removes what nothing needs.
//! A `ShardSet` joins a table's shards and its base table
//! into views, with the `masks` that hide superseded rows. `notes` keeps what the sequencer must remember
//! besides rows, and `feed` and `log` give changes back from the WAL. A resharding ends shards with a `seal`, and the
//! new ones find the notes of the old through their `ancestry`. On a replica, `follow` stands in for the owner's tasks.

mod ancestry;
mod apply;
mod backlog;
mod claim;
mod commit;
pub mod feed;
mod flush;
mod follow;
mod garbage;
mod health;
mod layers;
mod lease;
mod link;
mod log;
mod manifests;
mod masks;
mod notes;
mod rate;
mod seal;
mod sequencer;
mod set;
mod settings;
mod share;
mod state;
mod weigh;
mod witness;
mod write;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

pub use self::ancestry::Ancestry;
pub use self::backlog::{has_unmerged_rows, stored_ids};
pub use self::claim::discard_shards;
use self::commit::InTurn;
pub use self::flush::Flushed;
pub use self::follow::{Follower, Tails};
pub use self::health::FENCINGS;
pub use self::layers::Generation;
pub use self::log::{Log, Stretch};
pub use self::seal::is_retired;
use self::sequencer::Request;
pub use self::sequencer::ranks;
pub use self::set::ShardSet;
pub use self::settings::Settings;
use self::state::State;
pub use self::witness::Witness;
use self::write::Waiter;
pub use self::write::{
    Ack, Action, BlobHashes, Columns, Matched, Others, Outcome, Part, Plan, Rewrite, Sequence, Test,
};
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::notes::keys;
use crate::format::shard_manifest::ShardManifest;
use crate::runtime::Runtimes;
use crate::schema::TableSchema;

/// Writers wait while searches would have to scan this many rows that no graph has linked.
const MAX_UNLINKED_ROWS: usize = 16_384;

/// This node's ownership of one shard. Dropping it stops its tasks as a crash would.
pub struct Shard {
    state: Arc<State>,
    requests: mpsc::UnboundedSender<Request>,
    replayed_rows: u64,
    _tasks: Vec<AbortOnDropHandle<()>>,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct ShardStatus {
    pub id: Uuid,
    pub bucket: u32,
    /// The address of its owner, if that is another node.
    pub node: Option<String>,
    pub has_failed: bool,
    pub manifest_version: u64,
    pub next_generation: u64,
    pub flushed_position: u64,
    /// The number, bytes and rows of each generation.
    pub listed: Vec<(u64, u64, u32)>,
    pub epoch: u64,
    pub wal_position: u64,
    pub memtable_rows: u64,
    pub memtable_bytes: u64,
    pub unlinked_rows: u64,
    pub generations: u64,
    pub generation_rows: u64,
    pub replayed_rows: u64,
    /// Rows and tombstones logged since the shard was opened.
    pub written_rows: u64,
    pub rows_per_second: f64,
    /// The age of the oldest write in a memtable or a generation.
    pub merge_lag: std::time::Duration,
}

impl Shard {
    /// Takes the shard over from whoever has it, and returns once its WAL is replayed.
    pub async fn open(
        base: &Dataset,
        schema: Arc<TableSchema>,
        id: Uuid,
        settings: Settings,
        runtimes: Runtimes,
    ) -> Result<Self> {
        let (state, fence) = State::claim(base, schema, id, settings, runtimes).await?;
        // Since `base` was read, the table may have been dropped, and another that has taken its name may send its keys
        // to other shards. Or a node that had the shard may have logged columns that this replay would drop.
        let is_current = match Dataset::latest(base.store(), base.root()).await? {
            Some(latest) if latest.version() == base.version() => true,
            Some(latest) if latest.incarnation() == base.incarnation() && !latest.is_dropped() => {
                latest.table_schema()?.is_same(&state.schema)
            }
            _ => false,
        };
        if !is_current {
            return Err(Error::Unavailable(format!("{} was changed while it was being opened", base.root())));
        }
        let mut applier = apply::Applier::new(state.clone())?;
        let mut tasks = vec![state.supervise_in_background(flush::run(state.clone()))];
        tasks.extend((0..link::workers()).map(|_| state.supervise_in_background(link::run(state.clone()))));
        let replayed_rows;
        (applier, replayed_rows) = applier.replay(fence).await?;
        feed::start(&state).await?;

        let (requests, undecided) = mpsc::unbounded_channel();
        let (commands, queue) = mpsc::unbounded_channel();
        let (to_apply, durable) = mpsc::channel(1);
        tasks.push(state.supervise_in_background(notes::keep_merging(state.clone())));
        tasks.push(state.supervise(sequencer::run(state.clone(), undecided, commands.clone())));
        tasks.push(state.supervise(commit::run(state.clone(), fence + 1, queue, to_apply)));
        tasks.push(state.supervise(applier.run(durable)));
        tasks.push(state.supervise(flush::freeze_when_due(state.clone(), commands)));
        Ok(Self { state, requests, replayed_rows, _tasks: tasks })
    }

    pub fn id(&self) -> Uuid {
        self.state.paths.id
    }

    /// Waits until flushing and linking have caught up enough for more writes. The caller sets the deadline.
    pub async fn room(&self) -> Result<()> {
        let state = &self.state;
        let has_room = || {
            let layers = state.layers.load();
            state.queued_bytes.load(Ordering::Relaxed) < state.settings.queue_bytes()
                && layers.has_room()
                && layers.unlinked() < MAX_UNLINKED_ROWS
        };
        state.wait(&state.progressed, || has_room().then_some(())).await
    }

    /// Queues a part of a batch behind those submitted before.
    pub fn submit(&self, part: Part, plan: Arc<Plan>, sequence: Sequence) -> Result<Ack> {
        if self.state.bucket.is_some_and(|bucket| bucket.number as usize != part.bucket) {
            return Err(Error::Invalid(format!("shard {} was sent keys of another shard", self.id())));
        }
        let ahead = sequencer::read_ahead(&self.state, &part, &plan);
        let (waiter, ack) = Waiter::new(&self.state, part.weight(), sequence);
        self.send(Request::Write(part, plan, waiter, ahead))?;
        Ok(ack)
    }

    /// Returns once everything submitted so far is answered.
    pub async fn catch_up(&self) -> Result<()> {
        self.ask(|reply| Request::InTurn(InTurn::Reply(reply))).await
    }

    /// The number of the producer's last batch that this shard has all of.
    pub async fn last_applied(&self, producer: &str) -> Result<Option<u64>> {
        sequencer::noted_number(&self.state, &keys::applied(producer)).await
    }

    /// As `last_applied`, for a batch that it has any of, and also for a producer that a client made up.
    pub async fn last_begun(&self, producer: &str) -> Result<Option<u64>> {
        sequencer::noted_number(&self.state, &keys::progress(producer)).await
    }

    /// Writes everything submitted so far to generations.
    pub async fn flush(&self) -> Result<Flushed> {
        let before = self.state.flushes.lock().clone();
        let (reply, frozen) = oneshot::channel();
        self.send(Request::InTurn(InTurn::Freeze { only: None, reply }))?;
        let through = frozen.await.map_err(|_| self.state.stopped())?;
        flush::wait(&self.state, through, before).await
    }

    /// The newest that this owner has written.
    pub fn manifest(&self) -> ShardManifest {
        ShardManifest::clone(&self.state.manifests.current())
    }

    /// The flushed generations that are not yet retired, oldest first.
    pub fn generations(&self) -> Vec<Generation> {
        self.state.layers.load().generations.clone()
    }

    /// Takes generations out of the manifest. Reads must be on a base version that holds them.
    pub async fn retire(&self, through: u64) -> Result<()> {
        let manifests = &self.state.manifests;
        if manifests.current().generations().any(|listed| listed.number <= through) {
            manifests.commit(|next| next.remove_generations(through)).await?;
        }
        self.state.reshape(|layers| layers.generations.retain(|generation| generation.number > through));
        Ok(())
    }

    /// Deletes the WAL entries, manifests and generations that nothing needs, and returns their size.
    pub async fn collect_garbage(&self) -> Result<u64> {
        let state = &self.state;
        let unwanted = feed::expire(state).await?;
        garbage::collect(&state.store, &state.paths, &state.manifests.current(), unwanted, &state.garbage).await
    }

    /// Finishes the writes in the queue, stops serving, and lets the next owner start without waiting.
    pub async fn close(&self) -> Result<()> {
        let released = self.release().await;
        self.state.manifests.give_up();
        released
    }

    async fn release(&self) -> Result<()> {
        self.ask(Request::Drain).await?;
        self.state.fail(Error::Unavailable("the table is closed".into()));
        if self.state.lease.predecessors_are_gone() {
            self.state.manifests.commit(|next| next.release()).await?;
        }
        Ok(())
    }

    /// Why the shard serves nothing any more, or else why its last flush failed.
    pub fn error(&self) -> Option<Error> {
        self.state.check().err().or_else(|| self.state.flushes.lock().last_error.clone())
    }

    pub fn status(&self) -> ShardStatus {
        let layers = self.state.layers.load();
        let memtables = || layers.memtables.iter().map(|memtable| &memtable.rows);
        let rate = self.state.rate.lock();
        let manifest = self.state.manifests.current();
        let listed = |it: &Generation| (it.number, it.segment.dataset().data_bytes(), it.written);
        ShardStatus {
            id: self.id(),
            bucket: self.state.bucket.map_or(0, |bucket| bucket.number),
            node: None,
            has_failed: self.error().is_some(),
            manifest_version: manifest.version(),
            next_generation: manifest.next_generation(),
            flushed_position: manifest.flushed_position(),
            listed: layers.generations.iter().map(listed).collect(),
            epoch: manifest.epoch(),
            wal_position: layers.active().wal_position,
            memtable_rows: memtables().map(|rows| u64::from(rows.written())).sum(),
            memtable_bytes: memtables().map(|rows| rows.bytes() as u64).sum(),
            unlinked_rows: layers.unlinked() as u64,
            generations: layers.generations.len() as u64,
            generation_rows: layers.generations.iter().map(|generation| u64::from(generation.written)).sum(),
            replayed_rows: self.replayed_rows,
            written_rows: rate.total,
            rows_per_second: rate.per_second(),
            merge_lag: layers.oldest_write().map(|since| since.elapsed()).unwrap_or_default(),
        }
    }

    async fn ask(&self, request: fn(oneshot::Sender<Result<()>>) -> Request) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.send(request(reply))?;
        answer.await.map_err(|_| self.state.stopped())?
    }

    fn send(&self, request: Request) -> Result<()> {
        self.state.check()?;
        self.requests.send(request).map_err(|_| self.state.stopped())
    }
}
