//! Gives a name to a table: a new one, one that another program is to write, or one that exists.

use std::sync::Arc;

use super::{Files, Mode};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Settings};
use crate::maintenance::{self, Adoption};
use crate::schema::TableSchema;
use crate::shard::discard_shards;
use crate::table::directory::{Arrival, Placement, Site, Vetted};
use crate::table::{Catalog, Definition, Found, Table};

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
                (Some(old), Mode::ExistOk) => return Ok((catalog.keep(&name, old, schema.key_names()).await?, false)),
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
        let key = table.schema().key_names();
        if !asked.is_empty() && asked != key {
            return Err(Error::AlreadyExists(format!("table '{name}' already exists, with the key {key:?}")));
        }
        Ok(table)
    }
}

fn exists(name: &str) -> Error {
    Error::AlreadyExists(format!("table '{name}' already exists"))
}
