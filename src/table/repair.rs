//! Closes a damaged table, has it repaired, and opens it again.

use std::sync::Arc;

use tokio::runtime::Handle;

use super::catalog::missing;
use super::{Catalog, Job, Running};
use crate::error::{Error, Result};
use crate::maintenance::{self, Progress};

impl Catalog {
    /// Works on a table that cannot be opened too. Calls for the table wait meanwhile.
    pub fn repair(self: &Arc<Self>, name: &str) -> Running {
        // Shards commit on the runtime that opens them.
        let (catalog, name, home) = (self.clone(), name.to_owned(), Handle::current());
        Running::start(self.runtimes(), |progress| async move { home.spawn(catalog.mend(name, progress)).await? })
    }

    async fn mend(self: Arc<Self>, name: String, progress: Progress) -> Result<()> {
        let _gathered = self.gather(&name).await?;
        let (open, mut changing) = (self.open.read().get(&name).cloned(), None);
        if let Some(table) = open {
            // The memtables have the rows of any damaged WAL entry. Only a failure that will last may cost those.
            progress.stage("flushing");
            let table = &changing.insert(table.begin_change().await?).table;
            if let Err(error @ (Error::Unavailable(_) | Error::Fenced { .. })) = table.start(Job::Flush).finish().await
            {
                return Err(error);
            }
        }
        let reporter = progress.clone();
        self.in_turn(&name, |catalog, name| async move {
            let site = Box::pin(catalog.directory.find(&name)).await?.ok_or_else(|| missing(&name))?;
            let (store, root) = Box::pin(catalog.directory.connect(&name, &site)).await?;
            let open = catalog.open.write().remove(&name);
            if let Some(table) = &open {
                table.close().await;
            }
            let served = open.map(|table| table.shards.base());
            let repair = async move { maintenance::repair(&store, &root, served.as_deref(), &reporter).await };
            catalog.runtimes().background.spawn(Box::pin(repair)).await?
        })
        .await?;
        drop(changing);
        progress.stage("building the indexes that are missing");
        let table = self.table(&name).await?;
        table.start(Job::Compact).finish().await?;
        // Nothing else holds a blob's bytes, and the rest of its row is sound, so it is only reported.
        if !table.schema().blob_columns().is_empty() {
            progress.stage("checking the blobs");
            for problem in table.start(Job::Verify).finish().await?.problems {
                progress.add(|report| {
                    report.losses.push(format!("blobs, whose rows must be written again or deleted: {problem}"));
                    report.problems.push(problem);
                });
            }
        }
        Ok(())
    }
}
