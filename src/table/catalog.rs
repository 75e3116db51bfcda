//! The tables of one node: finding, opening and listing them.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use object_store::path::Path;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::directory::{Arrival, Directory, Elsewhere, Site};
use super::handover::Seat;
use super::spread::Company;
use super::{Table, heal, names};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, State};
use crate::maintenance::{self, Adoption};
use crate::runtime::Runtimes;
use crate::shard::Settings;
use crate::store::Store;

const TABLES_AT_ONCE: usize = 8;

pub struct Catalog {
    store: Store,
    settings: Settings,
    runtimes: Runtimes,
    pub(super) directory: Directory,
    pub(super) company: RwLock<Company>,
    pub(super) open: RwLock<HashMap<String, Arc<Table>>>,
    /// Held for reading while a table is given its name, and for writing while a namespace is made or removed.
    pub(super) naming: tokio::sync::RwLock<()>,
    /// One is held while a table whose name hashes to it is created, opened or dropped.
    turns: [Mutex<()>; 64],
}

/// A name's site, and what lies there.
pub struct Found {
    pub site: Site,
    pub(super) store: Store,
    pub(super) root: Path,
    pub(super) base: Option<Dataset>,
}

impl Found {
    /// A table that is only declared has none.
    pub fn dataset(&self) -> Option<&Dataset> {
        self.base.as_ref().filter(|_| self.state() != Some(State::Purging))
    }

    /// Whether a drop keeps the files.
    pub fn is_external(&self) -> bool {
        self.site.is_external().unwrap_or_else(|| self.state().is_none() || self.base.iter().any(Dataset::is_adopted))
    }

    pub(super) fn state(&self) -> Option<State> {
        self.base.as_ref()?.state()
    }

    /// Whether the name is taken, be it by a Lance table that Pennon has not served yet.
    pub(super) fn exists(&self) -> bool {
        self.site.is_listed() || self.dataset().is_some() && self.state() != Some(State::Released)
    }

    pub(super) fn is_served(&self) -> bool {
        self.site.is_held() && self.state().is_some_and(State::takes_calls)
    }
}

impl Catalog {
    pub fn new(store: Store, settings: Settings, runtimes: Runtimes) -> Arc<Self> {
        Self::reaching(store, Elsewhere::default(), settings, runtimes)
    }

    pub fn reaching(store: Store, elsewhere: Elsewhere, settings: Settings, runtimes: Runtimes) -> Arc<Self> {
        let (directory, turns) = (Directory::new(&store, elsewhere), std::array::from_fn(|_| Mutex::new(())));
        Arc::new(Self {
            store,
            settings,
            runtimes,
            directory,
            company: RwLock::default(),
            open: RwLock::default(),
            naming: Default::default(),
            turns,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn runtimes(&self) -> &Runtimes {
        &self.runtimes
    }

    pub(super) fn company(&self) -> Company {
        self.company.read().clone()
    }

    /// The tables that Pennon has created or adopted, in order. One that cannot be read is listed too.
    pub async fn list(&self) -> Result<Vec<String>> {
        let is_listed = |name: String| async move {
            let is_open = self.open.read().contains_key(&name);
            is_open || self.directory.is_served(&name).await.unwrap_or(true)
        };
        Ok(those(self.directory.candidates().await?, is_listed).await)
    }

    /// The names for `open_named`: those of `list`, and those that only a manifest could rule out.
    pub async fn candidates(&self) -> Result<Vec<String>> {
        let is_candidate = |name: String| async move { !self.directory.awaits_use(&name).await.unwrap_or(false) };
        Ok(those(self.directory.candidates().await?, is_candidate).await)
    }

    /// Where a table lies, and its newest version. Takes nothing over.
    pub async fn describe(&self, name: &str) -> Result<Found> {
        names::check_table(name)?;
        self.find(name).await?.filter(Found::exists).ok_or_else(|| missing(name))
    }

    /// Whether calls for its name get this very table.
    pub(super) fn is_serving(&self, table: &Arc<Table>) -> bool {
        self.open.read().get(&table.name).is_some_and(|open| Arc::ptr_eq(open, table))
    }

    /// The tables that are being served at this moment, in no particular order.
    pub fn open_tables(&self) -> Vec<Arc<Table>> {
        self.open.read().values().cloned().collect()
    }

    /// Takes over those of the named tables that are Pennon's, so that their logs are merged even if nobody asks for them.
    /// Returns the names that turn out to have no table.
    pub async fn open_named(self: &Arc<Self>, names: Vec<String>) -> Vec<String> {
        let open = async |name: String| match self.table(&name).await {
            Ok(_) | Err(Error::Moved(_)) => None,
            Err(Error::NotFound(_)) => Some(name),
            Err(error) => {
                tracing::error!(table = %name, %error, "cannot open a table");
                heal::retry_opening(self, &name, &error);
                None
            }
        };
        let missing: Vec<_> = stream::iter(names).map(open).buffer_unordered(TABLES_AT_ONCE).collect().await;
        missing.into_iter().flatten().collect()
    }

    /// One of Pennon's tables, with the shards that are this node's. Waits for their replay if that is under way.
    pub async fn table(self: &Arc<Self>, name: &str) -> Result<Arc<Table>> {
        let mut open = self.open.read().get(name).cloned();
        if open.as_ref().is_some_and(|table| !table.is_aligned()) {
            Box::pin(self.align(name)).await?;
            open = self.open.read().get(name).cloned();
        }
        if let Some(table) = open {
            return Ok(self.up_to_date(table).await);
        }
        self.company().check_has_some(name)?;
        self.in_turn(name, |catalog, name| async move {
            if let Some(table) = catalog.open.read().get(&name) {
                return Ok(table.clone());
            }
            let found = catalog.find(&name).await?.filter(|found| found.is_served() || found.site.awaits_use());
            let found = found.ok_or_else(|| missing(&name))?;
            if catalog.store.is_read_only() {
                return catalog.open_replica(&name, found, catalog.settings).await;
            }
            catalog.open(&name, &found, Adoption::default()).await
        })
        .await
    }

    /// As `table`, but a Lance table that Pennon has not served yet is adopted.
    pub async fn adopt(self: &Arc<Self>, name: &str, adoption: Adoption) -> Result<Arc<Table>> {
        let (asked, asked_shards, sequence) = (adoption.key.clone(), adoption.shards, adoption.sequence.clone());
        let table = self.in_turn(name, |catalog, name| async move {
            if let Some(table) = catalog.open.read().get(&name) {
                return Ok(table.clone());
            }
            catalog.open(&name, &catalog.find(&name).await?.ok_or_else(|| missing(&name))?, adoption).await
        });
        let table = self.up_to_date(table.await?).await;
        let key = table.schema().key_names();
        if !asked.is_empty() && asked != key {
            return Err(Error::Invalid(format!("the key of table '{name}' is {key:?}, not {asked:?}")));
        }
        let has = table.sequence_column().map(|column| table.schema().field(column).name());
        if let Some(asked) = sequence.filter(|asked| Some(asked) != has) {
            return Err(Error::Invalid(format!(
                "'{asked}' is not the sequence of table '{name}', which cannot change"
            )));
        }
        let shards = table.shards.count() as u32;
        if let Some(asked) = asked_shards.filter(|&asked| asked != shards) {
            return Err(Error::Invalid(format!("table '{name}' has {shards} shards, not {asked}")));
        }
        Ok(table)
    }

    /// As `table`, but a Lance table that Pennon has never served is adopted as it is, with a key or without.
    pub async fn admit(self: &Arc<Self>, name: &str) -> Result<Arc<Table>> {
        self.in_turn(name, |catalog, name| async move {
            let found = catalog.find(&name).await?.filter(Found::exists).ok_or_else(|| missing(&name))?;
            catalog.open(&name, &found, Adoption::as_it_is()).await
        })
        .await
    }

    /// Finishes the queued writes and gives up every table.
    pub async fn close(&self) {
        join_all(self.open_tables().iter().map(|table| table.close())).await;
    }

    /// Runs a change to one table's existence alone, and to its end even if the caller goes away.
    pub(super) async fn in_turn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        change: impl FnOnce(Arc<Self>, String) -> F,
    ) -> Result<T> {
        names::check_table(name)?;
        let change = Box::pin(change(self.clone(), name.to_owned()));
        let (catalog, turn) = (self.clone(), FixedState::default().hash_one(name) as usize % self.turns.len());
        tokio::spawn(async move {
            let _turn = catalog.turns[turn].lock().await;
            change.await
        })
        .await?
    }

    /// As `in_turn`, once no other node holds a shard of the table.
    pub(super) async fn alone_in_turn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        change: impl FnOnce(Arc<Self>, String) -> F,
    ) -> Result<T> {
        let gathered = self.gather(name).await?;
        self.in_turn(name, |catalog, name| change(catalog, name).inspect(|_| drop(gathered))).await
    }

    pub(super) async fn find(&self, name: &str) -> Result<Option<Found>> {
        let Some(site) = Box::pin(self.directory.find(name)).await? else { return Ok(None) };
        self.look_at(name, site).await.map(Some)
    }

    pub(super) async fn look_at(&self, name: &str, site: Site) -> Result<Found> {
        let (store, root) = Box::pin(self.directory.connect(name, &site)).await?;
        Ok(Found { base: Dataset::latest(&store, &root).await?, site, store, root })
    }

    pub(super) async fn open(&self, name: &str, found: &Found, mut adoption: Adoption) -> Result<Arc<Table>> {
        if let Some(table) = self.open.read().get(name) {
            return Ok(table.clone());
        }
        self.company().check_has_some(name)?;
        if found.site.awaits_use() {
            adoption.shards = adoption.shards.or(Adoption::as_it_is().shards);
        }
        if found.dataset().is_some() {
            Box::pin(self.directory.vet_given(name, &found.site, Arrival::Registered)).await?;
        }
        let Found { store, root, base, .. } = found;
        let base = Box::pin(maintenance::prepare(store, root, base.clone(), adoption, self.settings, &self.runtimes));
        let Some(base) = base.await? else {
            let unwritten = format!("table '{name}' is declared, and nothing has been written to it yet");
            return Err(if found.site.is_listed() { Error::NotFound(unwritten) } else { missing(name) });
        };
        self.directory.mark_served(name, &found.site).await?;
        self.serve(name, base).await
    }

    pub(super) async fn serve(&self, name: &str, base: Dataset) -> Result<Arc<Table>> {
        let table = Arc::new(Table::open(name, base, Seat::new(self.company()), self.settings, &self.runtimes).await?);
        table.seat.pass_to(&table);
        self.open.write().insert(name.to_owned(), table.clone());
        Ok(table)
    }
}

/// The names that pass a check, in order.
pub(super) async fn those<F: Future<Output = bool>>(names: Vec<String>, check: impl Fn(String) -> F) -> Vec<String> {
    let passes: Vec<_> = stream::iter(names.clone()).map(check).buffered(TABLES_AT_ONCE).collect().await;
    names.into_iter().zip(passes).filter_map(|(name, passes)| passes.then_some(name)).collect()
}

pub(super) fn missing(name: &str) -> Error {
    Error::NotFound(format!("there is no table '{name}'"))
}
