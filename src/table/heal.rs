//! Brings tables back with no restart, and whether or not anyone asks for them.
//!
//! The store is the only state, so the cure for any breakdown is to claim and replay afresh. A table
//! that another node has taken is taken back only at the cluster's word.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::{Catalog, Table};
use crate::error::{Error, Result};
use crate::format::dataset::list_versions;

/// The pause between tries grows from the first of these to the second, since each claim leaves a fence in the WAL.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
/// How often a table without maintenance looks whether its files may be gone.
const LOOK_EVERY: Duration = Duration::from_secs(10);

async fn replace_broken(catalog: &Weak<Catalog>) {
    let mut pause = PAUSE.0;
    loop {
        sleep(pause).await;
        let Some(catalog) = catalog.upgrade() else { return };
        let broken = catalog.running_tables(|table| table.shards.has_broken_down() || table.is_abandoned());
        pause = PAUSE.0.max(pause / 2);
        for table in broken {
            let name = table.name.clone();
            if catalog.give_up(table).await.is_ok() {
                tokio::spawn(keep_opening(Arc::downgrade(&catalog), name));
                pause = PAUSE.1.min(4 * pause);
            }
        }
    }
}

/// A successor, a former owner or another program may clean up the files that a table serves, and calls that need one
/// then fail before they get to a put or a lease that would show why. Maintenance, where it runs, finds out by itself.
async fn look_after_unmaintained(catalog: &Weak<Catalog>) {
    loop {
        sleep(LOOK_EVERY).await;
        let Some(catalog) = catalog.upgrade() else { return };
        for table in catalog.running_tables(|table| !table.shards.settings().maintain && table.replica.is_none()) {
            if let Err(error) = table.leave_removed_version().await {
                tracing::debug!(table = %table.name, %error, "cannot look after a table");
            }
        }
    }
}

/// Goes on trying in the background, if it was the store that kept a table from opening.
pub(super) fn retry_opening(catalog: &Arc<Catalog>, name: &str, error: &Error) {
    if matches!(error, Error::Unavailable(_)) {
        tokio::spawn(keep_opening(Arc::downgrade(catalog), name.to_owned()));
    }
}

async fn keep_opening(catalog: Weak<Catalog>, name: String) {
    let mut pause = PAUSE.0;
    while let Some(catalog) = catalog.upgrade() {
        match catalog.table(&name).await {
            Ok(_) => return tracing::info!(table = %name, "a table is open again"),
            Err(Error::Moved(_)) => return,
            Err(error @ Error::Unavailable(_)) => tracing::warn!(table = %name, %error, "cannot open a table yet"),
            Err(error) => return tracing::error!(table = %name, %error, "cannot open a table"),
        }
        drop(catalog);
        sleep(pause).await;
        pause = PAUSE.1.min(2 * pause);
    }
}

impl Table {
    /// Whether a change has retired it, and ended without reopening it or losing the shards.
    fn is_abandoned(&self) -> bool {
        self.is_replaced() && !self.seat.is_changing() && self.fencing().is_none()
    }

    /// The error that tells of a shard's successor, if this node knows of one.
    pub(super) fn fencing(&self) -> Option<Error> {
        self.shards.shards().iter().find_map(|shard| shard.error().filter(|it| matches!(it, Error::Fenced { .. })))
    }

    /// Every cleanup removes a version's manifest before its files.
    async fn leave_removed_version(&self) -> Result<()> {
        self.shards.confirm_ownership().await?;
        let served = self.shards.base().dataset().clone();
        let stored = list_versions(served.store(), served.root()).await?;
        if stored.iter().all(|version| version.number != served.version()) {
            self.maintainer.refresh().await?;
        }
        Ok(())
    }
}

impl Catalog {
    /// Looks after the open tables for as long as the catalog lives.
    pub fn start_healing(self: &Arc<Self>) {
        let catalog = Arc::downgrade(self);
        tokio::spawn(async move { tokio::join!(biased; replace_broken(&catalog), look_after_unmaintained(&catalog)) });
    }

    /// In the order of their names, so that a simulation replays.
    fn running_tables(&self, is_chosen: impl Fn(&Table) -> bool) -> Vec<Arc<Table>> {
        let mut tables = self.open_tables();
        tables.retain(|table| !table.maintainer.is_stopped() && is_chosen(table));
        tables.sort_by(|a, b| a.name.cmp(&b.name));
        tables
    }

    /// Closes a table and forgets it, so that the next call for it opens it.
    async fn give_up(self: &Arc<Self>, table: Arc<Table>) -> Result<()> {
        table.shards.check_for_successors().await?;
        tracing::warn!(table = %table.name, "a table has broken down, and is opened afresh");
        self.in_turn(&table.name.clone(), |catalog, name| async move {
            if catalog.is_serving(&table) {
                catalog.open.write().remove(&name);
                table.close().await;
            }
            Ok(())
        })
        .await
    }
}
