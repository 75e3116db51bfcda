//! Takes a table's name away, and its files too unless they are to stay.

use std::sync::Arc;

use super::Files;
use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::maintenance::{self, Adoption, Report};
use crate::shard::discard_shards;
use crate::table::catalog::{Found, missing};
use crate::table::{Catalog, Site, Table};

impl Catalog {
    /// An external table keeps its files, with every row merged into them, unless `purge` is set. A Lance table that
    /// merely lies in the store is not Pennon's to drop.
    pub async fn drop_table(self: &Arc<Self>, name: &str, purge: bool) -> Result<Report> {
        let files = if purge { Files::Purge } else { Files::KeepIfExternal };
        Ok(self.remove_if(name, files, Found::is_served).await?.1)
    }

    /// Purges a table that could not be given its first rows, unless its name has passed to another table since.
    pub async fn undo_create(self: &Arc<Self>, table: &Table) -> Result<()> {
        let created = table.shards.base().dataset().clone();
        self.alone_in_turn(&table.name, |catalog, name| async move {
            let is_same = |found: &Found| found.dataset().and_then(Dataset::incarnation) == created.incarnation();
            match catalog.find(&name).await?.filter(|found| found.is_served() && is_same(found)) {
                Some(found) => Box::pin(catalog.release(&name, found, Files::Purge)).await.map(drop),
                None => Ok(()),
            }
        })
        .await
    }

    /// Frees any name that `tables_in` lists, and tells where it led.
    pub async fn remove(self: &Arc<Self>, name: &str, files: Files) -> Result<(Site, Report)> {
        self.remove_if(name, files, Found::exists).await
    }

    async fn remove_if(
        self: &Arc<Self>,
        name: &str,
        files: Files,
        is_table: fn(&Found) -> bool,
    ) -> Result<(Site, Report)> {
        self.alone_in_turn(name, move |catalog, name| async move {
            let site = catalog.directory.find_or_recall(&name).await?.ok_or_else(|| missing(&name))?;
            if !site.is_listed() && !is_table(&catalog.look_at(&name, site.clone()).await?) {
                return Err(missing(&name));
            }
            Ok((site.clone(), catalog.release_site(&name, site, files).await?))
        })
        .await
    }

    pub(super) async fn release_site(&self, name: &str, site: Site, files: Files) -> Result<Report> {
        let keeps_files = files == Files::Keep || files == Files::KeepIfExternal && site.is_external() == Some(true);
        // Such a table is only a name, so its store need not be within reach.
        if keeps_files && !site.is_held() && !site.is_home() {
            return self.directory.forget(name, &site).await.map(|()| Report::default());
        }
        Box::pin(self.release(name, self.look_at(name, site).await?, files)).await
    }

    pub(super) async fn release(&self, name: &str, found: Found, files: Files) -> Result<Report> {
        let keeps_files = files == Files::Keep || files == Files::KeepIfExternal && found.is_external();
        if !keeps_files {
            self.directory.check_purge(name, &found.site, &found.store, &found.root).await?;
        }
        // A table at home would still show under its name, unless it is marked as dropped.
        let is_ours = found.is_served() || found.site.is_home() && found.base.is_some() && found.state().is_none();
        if keeps_files && is_ours {
            let table = self.open(name, &found, Adoption::as_it_is()).await?;
            // Once closed, a table that another node has taken would be claimed back by the next call.
            table.shards.check_for_successors().await?;
        }
        self.close_for_good(name, keeps_files).await?;
        let Found { site, store, root, .. } = &found;
        let mut report = Report::default();
        match Dataset::latest(store, root).await?.filter(|_| is_ours || !keeps_files) {
            Some(base) if base.settings().is_some() => report = maintenance::drop_table(base, keeps_files).await?,
            Some(base) if !keeps_files => report.bytes_removed = base.purge().await?,
            _ => {}
        }
        if !keeps_files {
            // After a stall, these may be the shards of another node's new table.
            Dataset::make_way(store, root).await?;
            report.bytes_removed += discard_shards(store, root).await?;
        }
        store.cache().forget(|path| path.prefix_matches(root));
        self.directory.forget(name, site).await?;
        Ok(report)
    }

    pub(super) async fn close_for_good(&self, name: &str, keeps_rows: bool) -> Result<()> {
        let Some(table) = self.open.write().remove(name) else { return Ok(()) };
        *table.takes_writes.write() = false;
        let merged = if keeps_rows { table.compact_for_good().await } else { Ok(()) };
        table.close().await;
        merged
    }
}
