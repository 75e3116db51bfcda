//! Changes a live table's columns and indexes.

use std::sync::Arc;

use super::{Catalog, Job, Running, Table};
use crate::error::{Error, Result};
use crate::maintenance::Progress;
use crate::schema::Alteration;

impl Catalog {
    /// Makes all the alterations, in order, or none. The job ends once new indexes cover every row.
    pub fn alter(self: &Arc<Self>, name: &str, alterations: Vec<Alteration>) -> Running {
        let (catalog, name) = (self.clone(), name.to_owned());
        // Opening a table is for the caller's runtime.
        let table = tokio::spawn(async move { catalog.table(&name).await });
        let catalog = self.clone();
        Running::start(self.runtimes(), |progress| async move {
            if alterations.is_empty() {
                return Err(Error::invalid("no change is asked for"));
            }
            let adds_index = alterations.iter().any(|change| matches!(change, Alteration::CreateIndex { .. }));
            let table = Box::pin(catalog.hand_over(table.await??, alterations, &progress)).await?;
            if adds_index { table.run(Job::Compact, &progress).await.map_err(Error::after_effect) } else { Ok(()) }
        })
    }

    async fn hand_over(
        self: &Arc<Self>,
        table: Arc<Table>,
        alterations: Vec<Alteration>,
        progress: &Progress,
    ) -> Result<Arc<Table>> {
        let changing = table.begin_change().await?;
        let maintainer = changing.table.maintainer.clone();
        let mut altering = maintainer.plan(alterations).await?;
        let paused = match changing.pause(self, Some(&mut altering), progress).await {
            Ok(paused) => paused,
            Err(error) => return altering.finish(Err(error)).await,
        };
        let committed = altering.commit(progress).await;
        paused.conclude(altering.finish(committed).await).await
    }
}
