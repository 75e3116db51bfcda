//! Brings tables back with no restart, and whether or not anyone asks for them.
//!
//! The store is the only state, so the cure for any breakdown is to claim and replay afresh. A table
//! that another node has taken is taken back only at the cluster's word.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::sleep;

use super::{Catalog, Table};
use crate::error::{Error, Result};

/// The pause between tries grows from the first of these to the second, since each claim leaves a fence in the WAL.
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// Replaces each table that has a broken shard, for as long as the catalog lives.
pub(super) async fn watch(catalog: Weak<Catalog>) {
    let mut pause = PAUSE.0;
    loop {
        sleep(pause).await;
        let Some(catalog) = catalog.upgrade() else { return };
        let is_broken = |table: &&Arc<Table>| !table.maintainer.is_stopped() && table.shards.has_broken_down();
        let mut broken: Vec<_> = catalog.open.read().values().filter(is_broken).cloned().collect();
        broken.sort_by(|a, b| a.name.cmp(&b.name));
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

impl Catalog {
    /// Closes a table and forgets it, so that the next call for it opens it.
    async fn give_up(self: &Arc<Self>, table: Arc<Table>) -> Result<()> {
        table.shards.check_for_successors().await?;
        tracing::warn!(table = %table.name, "a table has broken down, and is opened afresh");
        self.in_turn(&table.name.clone(), |catalog, name| async move {
            if catalog.open.read().get(&name).is_some_and(|open| Arc::ptr_eq(open, &table)) {
                catalog.open.write().remove(&name);
                table.close().await;
            }
            Ok(())
        })
        .await
    }
}
