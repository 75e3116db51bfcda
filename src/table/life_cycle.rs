//! How tables come and go: created, declared or registered, and dropped, purged or deregistered.
//!
//! A name's entry is written before its dataset and removed after it. So a crash leaves at worst a
//! table that is only declared, which can be created or dropped again.

use std::sync::Arc;

use super::catalog::{Found, missing};
use super::directory::{Arrival, Placement, Site, Vetted};
use super::{Catalog, Definition, Table};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Settings, key_names};
use crate::maintenance::{self, Adoption, Report};
use crate::schema::TableSchema;
use crate::shard::discard_shards;

/// What to do if the name is taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Create,
    ExistOk,
    Overwrite,
}

/// What becomes of the files when a name goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Files {
    /// They stay if the table is external: adopted, registered, or created at a location.
    KeepIfExternal,
    Keep,
    Purge,
}

impl Catalog {
    pub async fn create(self: &Arc<Self>, name: &str, definition: Definition) -> Result<Arc<Table>> {
        Ok(self.create_at(name, definition, Placement::default(), Mode::Create).await?.0)
    }

    /// Also says whether the table is new. An overwrite drops the old table, and purges it if the new one takes its place.
    pub async fn create_at(
        self: &Arc<Self>,
        name: &str,
        definition: Definition,
        placement: Placement,
        mode: Mode,
    ) -> Result<(Arc<Table>, bool)> {
        self.give_name(name, mode, move |catalog, name| async move {
            let (schema, shard_by) = definition.check()?;
            let streams = definition.streams(&schema)?;
            let settings = Settings { shard_by, streams, ..Settings::new(&schema, definition.shards) };
            let old = catalog.find(&name).await?.filter(Found::exists);
            match (old.as_ref().filter(|old| old.dataset().is_some()), mode) {
                (Some(_), Mode::Create) => return Err(exists(&name)),
                (Some(old), Mode::ExistOk) => return Ok((catalog.keep(&name, old, key_names(&schema)).await?, false)),
                _ => {}
            }
            let site = match old {
                Some(declared) if declared.dataset().is_none() && placement == Placement::default() => {
                    catalog.directory.vet_given(&name, &declared.site, Arrival::Created).await?;
                    declared.site
                }
                old => {
                    // A declared location may have come to hold other files, so it is checked again.
                    let replaced = old.as_ref().filter(|old| old.base.is_some()).map(|old| &old.site);
                    let vetted = catalog.directory.vet(&name, placement, Arrival::Created, replaced).await?;
                    if let Some(old) = old {
                        if let Some(dataset) =
                            old.dataset().filter(|_| vetted.is_in_place && !catalog.directory.is_remote())
                        {
                            let overwritten =
                                catalog.overwrite_in_place(&name, &old.site, dataset, vetted, &schema, settings);
                            return Ok((Box::pin(overwritten).await?, true));
                        }
                        let files = if vetted.is_in_place { Files::Purge } else { Files::KeepIfExternal };
                        catalog.release(&name, old, files).await?;
                    }
                    catalog.directory.enter(&name, vetted, Arrival::Created).await?
                }
            };
            let Found { site, store, root, .. } = catalog.look_at(&name, site).await?;
            Dataset::make_way(&store, &root).await?;
            // A drop that a crash cut short may have left rows in them.
            discard_shards(&store, &root).await?;
            let base = Dataset::create(&store, &root, &schema, settings).await?;
            catalog.directory.mark_served(&name, &site).await?;
            Ok((catalog.serve(&name, base).await.map_err(Error::after_effect)?, true))
        })
        .await
    }

    /// Gives a name a location, for another program to write a dataset to. The table's first use adopts that.
    pub async fn declare(self: &Arc<Self>, name: &str, placement: Placement) -> Result<Site> {
        self.give_name(name, Mode::Create, |catalog, name| async move {
            if catalog.find(&name).await?.is_some_and(|old| old.exists()) {
                return Err(exists(&name));
            }
            let vetted = catalog.directory.vet(&name, placement, Arrival::Declared, None).await?;
            let found =
                catalog.look_at(&name, catalog.directory.enter(&name, vetted, Arrival::Declared).await?).await?;
            discard_shards(&found.store, &found.root).await?;
            Ok(found.site)
        })
        .await
    }

    /// Gives a name to a dataset where it lies. With no `adoption`, nothing is written to it until its first use.
    /// An overwrite deregisters the old table.
    pub async fn register(
        self: &Arc<Self>,
        name: &str,
        placement: Placement,
        mode: Mode,
        mut adoption: Option<Adoption>,
    ) -> Result<Site> {
        self.give_name(name, mode, move |catalog, name| async move {
            // The old site may be out of reach, which is a reason to register the table anew.
            let old = match catalog.directory.find(&name).await? {
                Some(site) if site.is_listed() => Some(site),
                Some(site) => Some(catalog.look_at(&name, site).await?).filter(Found::exists).map(|old| old.site),
                None => None,
            };
            match (&old, mode) {
                (Some(_), Mode::Create) => return Err(exists(&name)),
                (Some(old), Mode::ExistOk) => return Ok(old.clone()),
                _ => {}
            }
            let vetted = catalog.directory.vet(&name, placement, Arrival::Registered, old.as_ref()).await?;
            if let Some(old) = old {
                let is_open = catalog.open.read().contains_key(&name);
                if is_open || !vetted.is_in_place {
                    catalog.release_site(&name, old, Files::Keep).await?;
                } else {
                    // Its log may hold rows that are still to be merged.
                    adoption = adoption.or(old.is_held().then(Adoption::default));
                    catalog.directory.forget(&name, &old).await?;
                }
            }
            let site = catalog.directory.enter(&name, vetted, Arrival::Registered).await?;
            if let Some(adoption) = adoption {
                let opened =
                    async { catalog.open(&name, &catalog.look_at(&name, site.clone()).await?, adoption).await };
                let opened = opened.await;
                if matches!(opened, Err(Error::Invalid(_))) {
                    catalog.directory.forget(&name, &site).await?;
                }
                opened.map_err(Error::after_effect)?;
            }
            Ok(site)
        })
        .await
    }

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

    /// Runs `give` in the name's turn, while its namespace stays. An overwrite needs all of the old table's shards here.
    async fn give_name<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        mode: Mode,
        give: impl FnOnce(Arc<Self>, String) -> F,
    ) -> Result<T> {
        let change = |catalog: Arc<Self>, name: String| {
            let giving = Box::pin(give(catalog.clone(), name));
            async move {
                let _naming = catalog.naming.read().await;
                giving.await
            }
        };
        if mode == Mode::Overwrite { self.alone_in_turn(name, change).await } else { self.in_turn(name, change).await }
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

    /// One commit ends the old table and begins the new one, so a crash leaves the name to one of the two.
    async fn overwrite_in_place(
        &self,
        name: &str,
        old_site: &Site,
        old: &Dataset,
        vetted: Vetted,
        schema: &TableSchema,
        settings: Settings,
    ) -> Result<Arc<Table>> {
        self.directory.check_purge(name, old_site, old.store(), old.root()).await?;
        self.close_for_good(name, false).await?;
        maintenance::overwrite_table(old, schema, settings).await?;
        let site = self.directory.enter(name, vetted, Arrival::Created).await?;
        if old_site.is_listed() && !site.is_listed() {
            self.directory.forget(name, old_site).await?;
        }
        self.open(name, &self.look_at(name, site).await?, Adoption::default()).await.map_err(Error::after_effect)
    }

    async fn keep(&self, name: &str, old: &Found, asked: Vec<String>) -> Result<Arc<Table>> {
        let table = self.open(name, old, Adoption { key: asked.clone(), ..Adoption::as_it_is() }).await?;
        let key = key_names(table.schema());
        if !asked.is_empty() && asked != key {
            return Err(Error::AlreadyExists(format!("table '{name}' already exists, with the key {key:?}")));
        }
        Ok(table)
    }

    async fn release_site(&self, name: &str, site: Site, files: Files) -> Result<Report> {
        let keeps_files = files == Files::Keep || files == Files::KeepIfExternal && site.is_external() == Some(true);
        // Such a table is only a name, so its store need not be within reach.
        if keeps_files && !site.is_held() && !site.is_home() {
            return self.directory.forget(name, &site).await.map(|()| Report::default());
        }
        Box::pin(self.release(name, self.look_at(name, site).await?, files)).await
    }

    async fn release(&self, name: &str, found: Found, files: Files) -> Result<Report> {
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

    async fn close_for_good(&self, name: &str, keeps_rows: bool) -> Result<()> {
        let Some(table) = self.open.write().remove(name) else { return Ok(()) };
        *table.takes_writes.write() = false;
        let merged = if keeps_rows { table.compact_for_good().await } else { Ok(()) };
        table.close().await;
        merged
    }
}

fn exists(name: &str) -> Error {
    Error::AlreadyExists(format!("table '{name}' already exists"))
}
