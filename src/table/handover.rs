//! Replaces a live `Table` with one that has another schema, key or contents.
//!
//! Shards keep one schema for life. So a change pauses writes, merges every row into the base table,
//! commits, closes the shards and opens them anew. The commit is the only step that alters anything,
//! and a crash on either side of it leaves a table that opens as any other does.
//!
//! Writers wait from the pause on. Readers wait only while the shards are reopened, and one that has
//! the old table by then finishes on it: nothing is acknowledged before the new one is in the catalog.

use std::ops::Deref;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedRwLockReadGuard, OwnedRwLockWriteGuard, RwLock, oneshot};
use tokio::time::{Instant, timeout};

use super::spread::{Company, Gathered, moved};
use super::{Catalog, Change, Lane, Outcome, PATIENCE, Table, heal};
use crate::error::{Error, Result};
use crate::maintenance::{self, Adoption, Altering, Holds, Progress};
use crate::runtime::Hurry;

/// Rows are merged before the pause, until a round of that is this short or there have been so many.
const SHORT_ROUND: Duration = Duration::from_millis(200);
const MAX_ROUNDS: usize = 3;
/// How long the request that finds a table outdated waits for the new one.
const FOLLOW_WAIT: Duration = Duration::from_secs(5);

/// What the tables that follow each other under one name have in common.
pub(super) struct Seat {
    /// Writers share it, and a pause takes it.
    writes: Arc<RwLock<()>>,
    /// Shared by the writes that may hold `writes` for minutes. All others would wait behind a pause that waits for one.
    pub long_writes: RwLock<()>,
    /// Held by a change from its plan to its end.
    changes: Arc<Mutex<()>>,
    newest: parking_lot::Mutex<Weak<Table>>,
    pub holds: Arc<Holds>,
    /// Shards commit on the runtime that opens them.
    pub home: Handle,
    pub company: Company,
    /// Held while the table is brought in line with the cluster.
    pub aligning: Mutex<()>,
    /// Held for writing from when a table with the wrong shards is retired until the next is in place.
    pub moving: RwLock<()>,
}

impl Seat {
    pub fn new(company: Company) -> Arc<Self> {
        let (writes, long_writes, changes, newest, holds, aligning, moving) = Default::default();
        Arc::new(Self {
            writes,
            long_writes,
            changes,
            newest,
            holds,
            home: Handle::current(),
            company,
            aligning,
            moving,
        })
    }

    pub fn pass_to(&self, table: &Arc<Table>) {
        *self.newest.lock() = Arc::downgrade(table);
    }

    pub fn newest(&self) -> Option<Arc<Table>> {
        self.newest.lock().upgrade()
    }

    pub fn is_changing(&self) -> bool {
        self.changes.try_lock().is_err()
    }
}

/// A table that is not replaced while this is held. Hold it until the write is queued.
pub struct Writable {
    table: Arc<Table>,
    _writes: OwnedRwLockReadGuard<()>,
}

impl Writable {
    /// Returns once a change that has no producer is durable and searchable.
    pub async fn write(self, change: Change) -> Result<Outcome> {
        let batch = self.table.route_aside(change).await?;
        Lane::default().submit(self, batch, Default::default(), PATIENCE).await?.wait().await
    }
}

impl Deref for Writable {
    type Target = Arc<Table>;

    fn deref(&self) -> &Arc<Table> {
        &self.table
    }
}

/// A table that nobody else changes, and that has all its shards here.
pub(super) struct Changing {
    pub table: Arc<Table>,
    pub gathered: Gathered,
    _changes: OwnedMutexGuard<()>,
}

/// A table whose rows are all in its base table, and whose writers wait until this is dropped.
pub struct Paused {
    changing: Changing,
    catalog: Arc<Catalog>,
    _writes: OwnedRwLockWriteGuard<()>,
    _hurry: Hurry,
}

impl Catalog {
    pub async fn writable(self: &Arc<Self>, name: &str) -> Result<Writable> {
        self.table(name).await?.writable().await
    }

    pub async fn pause(self: &Arc<Self>, name: &str) -> Result<Paused> {
        self.table(name).await?.begin_change().await?.pause(self, None, &Progress::default()).await
    }

    /// Has the shards take up the columns and indexes that another program has committed.
    pub(super) async fn up_to_date(self: &Arc<Self>, table: Arc<Table>) -> Arc<Table> {
        if table.maintainer.take_outdated() && table.shards.leads() { self.follow(table).boxed().await } else { table }
    }

    async fn follow(self: &Arc<Self>, table: Arc<Table>) -> Arc<Table> {
        let Ok(changes) = table.seat.changes.clone().try_lock_owned() else { return table };
        let (catalog, outdated) = (self.clone(), table.clone());
        let handover = self.runtimes().background.spawn(async move {
            let name = outdated.name.clone();
            let reopen = async {
                let changing = outdated.gather(changes).await?;
                changing.pause(&catalog, None, &Progress::default()).await?.reopen(async { Ok(()) }).await
            };
            let outcome = reopen.await;
            outcome.inspect_err(|error| tracing::warn!(table = %name, %error, "cannot follow a new schema yet"))
        });
        match timeout(FOLLOW_WAIT, handover).await {
            Ok(Ok(Ok(next))) => next,
            _ => table,
        }
    }

    /// Takes `old` out of the catalog, and has calls for it wait for `next`.
    async fn swap(
        self: &Arc<Self>,
        old: Arc<Table>,
        next: BoxFuture<'static, Result<Arc<Table>>>,
    ) -> Result<Arc<Table>> {
        self.in_turn(&old.name.clone(), |catalog, name| async move {
            if !catalog.is_serving(&old) {
                return Err(Error::Unavailable(format!("table '{name}' was closed during a change")));
            }
            catalog.open.write().remove(&name);
            let next = next.await.inspect_err(|error| heal::retry_opening(&catalog, &name, error))?;
            catalog.open.write().insert(name, next.clone());
            Ok(next)
        })
        .await
    }
}

impl Table {
    /// This table, or the one that has replaced it, once it is not paused.
    pub async fn writable(self: Arc<Self>) -> Result<Writable> {
        let writes = self.seat.writes.clone().read_owned().await;
        Ok(Writable { table: self.newest().await?, _writes: writes })
    }

    /// Whether another `Table` serves this one's name, or is about to.
    pub fn is_replaced(&self) -> bool {
        self.maintainer.is_retired()
    }

    /// Runs work that is safe to repeat, and repeats it on the next table if this one is replaced under it.
    pub(super) async fn across_handovers<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        work: impl Fn(Arc<Self>) -> F,
    ) -> Result<T> {
        let mut table = self.clone();
        loop {
            match work(table.clone()).await {
                Err(_) if table.is_replaced() => table = table.writable().await?.table,
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn begin_change(self: Arc<Self>) -> Result<Changing> {
        let changes = self.seat.changes.clone().lock_owned().await;
        self.gather(changes).await
    }

    async fn gather(self: Arc<Self>, changes: OwnedMutexGuard<()>) -> Result<Changing> {
        let gathered = self.seat.company.gather(&self.name).await?;
        let table = self.newest().await?;
        if !table.shards.is_whole() {
            return Err(moved(&table.name));
        }
        Ok(Changing { table, gathered, _changes: changes })
    }

    /// The caller holds off a handover.
    async fn newest(self: Arc<Self>) -> Result<Arc<Self>> {
        if !self.is_replaced() {
            return Ok(self);
        }
        let _settled = self.seat.moving.read().await;
        let newest = self.seat.newest().unwrap_or_else(|| self.clone());
        if !newest.is_replaced() {
            return Ok(newest);
        }
        self.seat.company.check_has_some(&self.name)?;
        // A table that lost its shards during the change is reopened only at a cluster's word, so no retry would help.
        Err(newest.fencing().filter(|_| newest.is_aligned()).unwrap_or_else(|| {
            Error::Unavailable(format!("table '{}' could not be reopened after a change", self.name))
        }))
    }

    async fn successor(&self) -> Result<Arc<Self>> {
        let (base, settings) = (self.shards.base(), *self.shards.settings());
        let (store, root) = (base.dataset().store(), base.dataset().root());
        let base =
            Box::pin(maintenance::prepare(store, root, None, Adoption::default(), settings, &self.runtimes)).await?;
        let base = base.ok_or_else(|| Error::NotFound(format!("table '{}' has been dropped", self.name)))?;
        let next = Arc::new(Self::open(&self.name, base, self.seat.clone(), settings, &self.runtimes).await?);
        self.seat.pass_to(&next);
        Ok(next)
    }
}

impl Changing {
    /// Does as much as it can of the merging, and of `altering`, while writes go on.
    pub async fn pause(
        self,
        catalog: &Arc<Catalog>,
        mut altering: Option<&mut Altering<'_>>,
        progress: &Progress,
    ) -> Result<Paused> {
        let background = self.table.runtimes.background.clone();
        for _ in 0..MAX_ROUNDS {
            // What is written during the last round is merged in the pause.
            let (start, hurry) = (Instant::now(), background.hurry());
            self.table.merge_all(progress).await?;
            drop(hurry);
            if let Some(altering) = &mut altering {
                altering.prepare(progress).await?;
            }
            if start.elapsed() < SHORT_ROUND {
                break;
            }
        }
        // A change is no write, and must not be missed by a former owner's reads either.
        self.table.shards.outlast_predecessors().await;
        drop(self.table.seat.long_writes.write().await);
        let hurry = background.hurry();
        let writes = self.table.seat.writes.clone().write_owned().await;
        self.table.merge_all(progress).await?;
        Ok(Paused { changing: self, catalog: catalog.clone(), _writes: writes, _hurry: hurry })
    }
}

impl Paused {
    pub fn table(&self) -> &Arc<Table> {
        &self.changing.table
    }

    /// Reopens the table if `outcome` is that of a change that got as far as its commit.
    pub(super) async fn conclude(self, outcome: Result<()>) -> Result<Arc<Table>> {
        if self.table().is_replaced() {
            return self.reopen(std::future::ready(outcome)).await;
        }
        outcome.map(|()| self.table().clone())
    }

    /// Closes the shards, runs `between`, and opens them again whatever came of that, even if the caller goes away.
    pub async fn reopen(self, between: impl Future<Output = Result<()>> + Send + 'static) -> Result<Arc<Table>> {
        let (home, between) = (self.table().seat.home.clone(), between.boxed());
        let handover = async move {
            let (old, (report, outcome)) = (self.table().clone(), oneshot::channel());
            // A node that has lost its shards does not claim them back.
            if let Err(fenced @ Error::Fenced { .. }) = old.shards.confirm_ownership().await {
                return Err(fenced);
            }
            old.maintainer.retire();
            let next = async move {
                // Every read that has the old table began before now.
                old.answers_for_good.store(old.shards.confirm_ownership().await.is_ok(), Ordering::SeqCst);
                old.close().await;
                let _ = report.send(between.await);
                old.successor().await
            };
            let next = self.catalog.swap(self.table().clone(), next.boxed()).await;
            drop(self);
            outcome.await.unwrap_or(Ok(())).and(next.map_err(Error::after_effect))
        };
        home.spawn(handover).await?
    }
}
