//! Serves a table from a store that this node only reads.
//!
//! One task reads the logs, and another looks at the manifests. Each new set of shards becomes a new `Table`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::catalog::{Found, missing};
use super::{Catalog, Seat, Table};
use crate::error::{Error, Result};
use crate::maintenance::newest_settled;
use crate::shard::{Follower, Settings, ShardSet, Tails};

/// The logs are read again after a quarter of the time for which they have not grown, within these bounds.
const READ_EVERY: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));
/// How often to probe for a new manifest, and to list them for those that a probe can miss.
const PROBE_EVERY: Duration = Duration::from_secs(1);
const LIST_EVERY: Duration = Duration::from_secs(30);
/// The least time from the start of a check that has not caught up to the next.
const CHECK_AGAIN: Duration = Duration::from_millis(100);
/// A gap in a log passes for its end only this soon after the last, since by then the owner may have emptied the slot.
const BELIEVED_FOR: Duration = Duration::from_secs(3);
/// A replica that lags by more is not ready, and a fresh read waits no longer. An owner flushes twice as often.
const LONGEST_LAG: Duration = Duration::from_secs(60);

/// What the tables that follow each other under one name on a replica have in common.
pub(super) struct Replica {
    name: String,
    catalog: Weak<Catalog>,
    seat: Arc<Seat>,
    opened: Instant,
    progress: watch::Sender<Progress>,
    /// Asks for a check.
    wanted: Notify,
}

#[derive(Clone, Default)]
struct Progress {
    /// Reads have every write that was acknowledged before this.
    confirmed: Option<Instant>,
    /// The same, as far as the logs alone can tell.
    current: Option<Instant>,
    /// The last check's error, and when it began.
    failure: Option<(Instant, Error)>,
    is_over: bool,
}

impl Catalog {
    /// Returns once the table has caught up, or has filled the memory. The caller has the name's turn.
    pub(super) async fn open_replica(
        self: &Arc<Self>,
        name: &str,
        found: Found,
        settings: Settings,
    ) -> Result<Arc<Table>> {
        let is_served = found.is_served();
        let base = found.base.filter(|_| is_served).ok_or_else(|| missing(name))?;
        let mut follower = Follower::new(base, settings, self.runtimes().clone());
        let catch_up = async move {
            loop {
                let confirmed = follower.check(newest_settled).await?;
                if (confirmed.is_some() || follower.tails().are_short_of_memory().await)
                    && let Some(shards) = follower.shards().cloned()
                {
                    return Ok::<_, Error>((follower, shards, confirmed));
                }
            }
        };
        let (opened, threads) = (Instant::now(), &self.runtimes().query);
        let (follower, shards, confirmed) = threads.spawn(catch_up).await??;
        let replica = Arc::new(Replica {
            name: name.to_owned(),
            catalog: Arc::downgrade(self),
            seat: Seat::new(self.company()),
            progress: watch::Sender::new(Progress { confirmed, current: confirmed, ..Progress::default() }),
            wanted: Notify::new(),
            opened,
        });
        let table = replica.table(self, shards);
        self.open.write().insert(name.to_owned(), table.clone());
        threads.spawn(replica.clone().keep_reading(follower.tails().clone()));
        threads.spawn(replica.keep_checking(follower));
        Ok(table)
    }

    /// Opens every table in the background, and gives the check of whether the replica is ready.
    pub async fn follow_all(self: Arc<Self>) -> Result<impl Fn() -> Result<()> + Clone> {
        let (catalog, names) = (self.clone(), self.candidates().await?);
        self.start_healing();
        let opening = tokio::spawn(async move { catalog.open_named(names).await }).abort_handle();
        Ok(move || match opening.is_finished() && !self.is_behind() {
            true => Ok(()),
            false => Err(Error::Unavailable("catching up".into())),
        })
    }

    /// Whether this is a replica, and some table has yet to catch up or has fallen far behind.
    pub fn is_behind(&self) -> bool {
        let is_behind =
            |replica: &Arc<Replica>| replica.progress.borrow().current.is_none() || replica.lag() > LONGEST_LAG;
        self.open.read().values().any(|table| table.replica.as_ref().is_some_and(is_behind))
    }
}

impl Table {
    /// This table or a later one, with every write that was acknowledged before this call.
    pub async fn caught_up(self: Arc<Self>) -> Result<Arc<Self>> {
        let (asked, mut table) = (Instant::now(), self);
        while let Some(replica) = table.replica.clone() {
            let is_confirmed = replica.confirm(asked).await?;
            let catalog = replica.catalog.upgrade().ok_or_else(Error::stopping)?;
            table = catalog.table(&replica.name).await?;
            if is_confirmed && replica.serves(&table) {
                break;
            }
        }
        Ok(table)
    }
}

impl Replica {
    /// Reads lack no write that is older than this.
    pub fn lag(&self) -> Duration {
        self.progress.borrow().current.unwrap_or(self.opened).elapsed()
    }

    pub fn error(&self) -> Option<Error> {
        self.progress.borrow().failure.clone().map(|(_, error)| error)
    }

    /// Returns false if the table is no longer followed.
    async fn confirm(&self, asked: Instant) -> Result<bool> {
        let failure = |progress: &Progress| progress.failure.clone().filter(|(began, _)| *began >= asked);
        let is_confirmed = |progress: &Progress| progress.confirmed >= Some(asked);
        let mut progress = self.progress.subscribe();
        self.wanted.notify_one();
        let answered = progress.wait_for(|now| is_confirmed(now) || now.is_over || failure(now).is_some());
        let Ok(Ok(now)) = timeout(LONGEST_LAG, answered).await else {
            let lag = self.lag().as_secs();
            return Err(Error::Unavailable(format!("this replica is {lag} s behind in table '{}'", self.name)));
        };
        failure(&now).map_or(Ok(is_confirmed(&now)), |(_, error)| Err(error))
    }

    fn table(self: &Arc<Self>, catalog: &Catalog, shards: Arc<ShardSet>) -> Arc<Table> {
        let table = Table::new(&self.name, shards, self.seat.clone(), catalog.runtimes());
        Arc::new(Table { replica: Some(self.clone()), ..table })
    }

    fn serves(self: &Arc<Self>, table: &Table) -> bool {
        table.replica.as_ref().is_some_and(|replica| Arc::ptr_eq(replica, self))
    }

    /// Puts `shards` in the catalog, or takes the table out. Returns whether it is still to be followed.
    fn publish(self: &Arc<Self>, shards: Option<&Arc<ShardSet>>) -> bool {
        let Some(catalog) = self.catalog.upgrade() else { return false };
        let mut open = catalog.open.write();
        let Some(table) = open.get(&self.name).filter(|table| self.serves(table)).cloned() else { return false };
        match shards {
            Some(shards) if Arc::ptr_eq(shards, &table.shards) => {}
            Some(shards) => drop(open.insert(self.name.clone(), self.table(&catalog, shards.clone()))),
            None => drop(open.remove(&self.name)),
        }
        // Freeing the old table's memtables takes a while.
        drop(open);
        if shards.is_none() {
            let base = table.shards.base();
            base.dataset().store().cache().forget(|path| path.prefix_matches(base.dataset().root()));
        }
        shards.is_some()
    }

    async fn keep_reading(self: Arc<Self>, tails: Tails) {
        let mut grown = Instant::now();
        while !self.progress.borrow().is_over {
            let began = Instant::now();
            // A check meets the same error, and reports it.
            let advance = tails.advance().await.ok();
            let mut needs_check = advance.as_ref().is_none_or(|advance| advance.is_in_doubt);
            if let Some(advance) = advance {
                grown = if advance.has_grown { Instant::now() } else { grown };
                // Nobody waits for this, so nobody is woken.
                self.progress.send_if_modified(|now| {
                    match advance.ended.filter(|&ended| Some(ended) > now.current && now.failure.is_none()) {
                        Some(ended) if now.current.is_some_and(|last| ended - last < BELIEVED_FOR) => {
                            now.current = Some(ended)
                        }
                        ended => needs_check |= ended.is_some(),
                    }
                    false
                });
            }
            if needs_check {
                self.wanted.notify_one();
            }
            sleep_until(began + (grown.elapsed() / 4).clamp(READ_EVERY.0, READ_EVERY.1)).await;
        }
    }

    async fn keep_checking(self: Arc<Self>, mut follower: Follower) {
        // Whatever ends this task, a panic too, the next call opens the table anew.
        let _ending = Ending(self.clone());
        let mut checked = self.opened;
        while self.publish(follower.shards()) {
            let Progress { confirmed, failure, .. } = self.progress.borrow().clone();
            let is_behind = confirmed < Some(checked) || failure.is_some();
            if is_behind {
                sleep_until(checked + CHECK_AGAIN).await;
            }
            if failure.is_some() {
                sleep(PROBE_EVERY).await;
            } else if !is_behind || follower.tails().are_short_of_memory().await {
                let is_wanted = timeout(PROBE_EVERY, self.wanted.notified()).await.is_ok();
                let is_due = is_wanted || is_behind || checked.elapsed() >= LIST_EVERY;
                if !is_due && follower.seems_current().await.unwrap_or(false) {
                    continue;
                }
            }
            checked = Instant::now();
            let outcome = follower.check(newest_settled).await;
            if matches!(outcome, Err(Error::NotFound(_))) || !self.publish(follower.shards()) {
                return;
            }
            if let (Err(error), None) = (&outcome, failure) {
                tracing::warn!(table = %self.name, %error, "cannot follow a table, and will try again");
            }
            self.progress.send_modify(|now| {
                now.confirmed = now.confirmed.max(outcome.clone().unwrap_or_default());
                now.current = now.current.max(now.confirmed);
                now.failure = outcome.err().map(|error| (checked, error));
            });
        }
    }
}

struct Ending(Arc<Replica>);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.publish(None);
        self.0.progress.send_modify(|now| now.is_over = true);
    }
}
