//! The tables of one store: creating, opening, listing and dropping them.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use object_store::path::Path;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::definition::{name_of, root_of};
use super::{Definition, Job, Table, heal};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, key_names};
use crate::maintenance::{self, Adoption, Report};
use crate::runtime::Runtimes;
use crate::shard::{Settings, discard_shards};
use crate::store::Store;

const TABLES_AT_ONCE: usize = 8;

pub struct Catalog {
    store: Store,
    settings: Settings,
    runtimes: Runtimes,
    pub(super) open: RwLock<HashMap<String, Arc<Table>>>,
    /// One is held while a table whose name hashes to it is created, opened or dropped.
    turns: [Mutex<()>; 64],
}

impl Catalog {
    pub fn new(store: Store, settings: Settings, runtimes: Runtimes) -> Arc<Self> {
        let turns = std::array::from_fn(|_| Mutex::new(()));
        Arc::new(Self { store, settings, runtimes, open: RwLock::default(), turns })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn runtimes(&self) -> &Runtimes {
        &self.runtimes
    }

    /// The tables that Pennon has created or adopted, in order. One that cannot be read is listed too.
    pub async fn list(&self) -> Result<Vec<String>> {
        let served = async |root: Path| {
            let name = name_of(&root)?.to_owned();
            let is_open = self.open.read().contains_key(&name);
            (is_open || self.is_served(&root).await.unwrap_or(true)).then_some(name)
        };
        let roots = stream::iter(self.store.folders(&Path::default()).await?);
        let found: Vec<_> = roots.map(served).buffer_unordered(TABLES_AT_ONCE).collect().await;
        let mut names: Vec<_> = found.into_iter().flatten().collect();
        names.sort();
        Ok(names)
    }

    /// Takes over the named tables, so that their logs are merged even if nobody asks for them.
    /// From then on, tables that break down are healed.
    pub async fn open_all(self: Arc<Self>, names: Vec<String>) {
        tokio::spawn(heal::watch(Arc::downgrade(&self)));
        let open = async |name: String| {
            if let Err(error) = self.table(&name).await {
                tracing::error!("cannot open table '{name}': {error}");
                if matches!(error, Error::Unavailable(_)) {
                    tokio::spawn(heal::keep_opening(Arc::downgrade(&self), name));
                }
            }
        };
        stream::iter(names).for_each_concurrent(TABLES_AT_ONCE, open).await;
    }

    /// One of Pennon's tables. Waits for its replay if that is under way.
    pub async fn table(self: &Arc<Self>, name: &str) -> Result<Arc<Table>> {
        let open = self.open.read().get(name).cloned();
        if let Some(table) = open {
            return Ok(if table.maintainer.take_outdated() { self.follow(table).boxed().await } else { table });
        }
        self.in_turn(name, |catalog, name, root| async move { catalog.open_served(&name, &root).await }).await
    }

    /// As `table`, but a Lance table that Pennon has not served yet is adopted.
    pub async fn adopt(self: &Arc<Self>, name: &str, adoption: Adoption) -> Result<Arc<Table>> {
        let (asked, asked_shards) = (adoption.key.clone(), adoption.shards);
        let table = self.in_turn(name, |catalog, name, root| async move { catalog.open(&name, &root, adoption).await });
        let table = table.await?;
        let key = key_names(table.schema());
        if !asked.is_empty() && asked != key {
            return Err(Error::Invalid(format!("the key of table '{name}' is {key:?}, not {asked:?}")));
        }
        let shards = table.shards.shards().len() as u32;
        if let Some(asked) = asked_shards.filter(|&asked| asked != shards) {
            return Err(Error::Invalid(format!("table '{name}' has {shards} shards, not {asked}")));
        }
        Ok(table)
    }

    pub async fn create(self: &Arc<Self>, name: &str, definition: Definition) -> Result<Arc<Table>> {
        self.in_turn(name, |catalog, name, root| async move {
            let (schema, shard_by) = definition.check()?;
            let store = &catalog.store;
            Dataset::make_way(store, &root).await?;
            // A drop that a crash cut short may have left rows in them.
            discard_shards(store, &root, &catalog.runtimes).await?;
            let base = Dataset::create(store, &root, &schema, definition.shards, shard_by).await?;
            catalog.serve(&name, base).await
        })
        .await
    }

    /// An adopted table keeps its files, with every row merged into them, unless `purge` is set.
    pub async fn drop_table(self: &Arc<Self>, name: &str, purge: bool) -> Result<Report> {
        self.in_turn(name, move |catalog, name, root| async move {
            let store = &catalog.store;
            let latest = || async {
                Dataset::latest(store, &root).await?.filter(maintenance::is_served).ok_or_else(|| missing(&name))
            };
            let keeps_files = latest().await?.is_adopted() && !purge;
            if keeps_files {
                catalog.open_served(&name, &root).await?;
            }
            let table = catalog.open.write().remove(&name);
            if let Some(table) = table {
                *table.takes_writes.write() = false;
                let merged = if keeps_files { table.start(Job::Compact).finish().await.map(drop) } else { Ok(()) };
                table.close().await;
                merged?;
            }
            let mut report = maintenance::drop_table(store, latest().await?, purge).await?;
            if !keeps_files {
                report.bytes_removed += discard_shards(store, &root, &catalog.runtimes).await?;
            }
            store.cache().forget(|path| path.prefix_matches(&root));
            Ok(report)
        })
        .await
    }

    /// Finishes the queued writes and gives up every table.
    pub async fn close(&self) {
        let tables: Vec<_> = self.open.read().values().cloned().collect();
        join_all(tables.iter().map(|table| table.close())).await;
    }

    /// Runs a change to one table's existence alone, and to its end even if the caller goes away.
    pub(super) async fn in_turn<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        change: impl FnOnce(Arc<Self>, String, Path) -> F,
    ) -> Result<T> {
        let change = Box::pin(change(self.clone(), name.to_owned(), root_of(name)?));
        let (catalog, turn) = (self.clone(), FixedState::default().hash_one(name) as usize % self.turns.len());
        tokio::spawn(async move {
            let _turn = catalog.turns[turn].lock().await;
            change.await
        })
        .await?
    }

    async fn is_served(&self, root: &Path) -> Result<bool> {
        Ok(Dataset::latest(&self.store, root).await?.is_some_and(|base| maintenance::is_served(&base)))
    }

    async fn open_served(&self, name: &str, root: &Path) -> Result<Arc<Table>> {
        let is_open = self.open.read().contains_key(name);
        if !is_open && !self.is_served(root).await? {
            return Err(missing(name));
        }
        self.open(name, root, Adoption::default()).await
    }

    async fn open(&self, name: &str, root: &Path, adoption: Adoption) -> Result<Arc<Table>> {
        if let Some(table) = self.open.read().get(name) {
            return Ok(table.clone());
        }
        let base = maintenance::prepare(&self.store, root, adoption, self.settings, &self.runtimes).await?;
        self.serve(name, base.ok_or_else(|| missing(name))?).await
    }

    async fn serve(&self, name: &str, base: Dataset) -> Result<Arc<Table>> {
        let table = Arc::new(Table::open(name, base, self.settings, &self.runtimes).await?);
        self.open.write().insert(name.to_owned(), table.clone());
        Ok(table)
    }
}

fn missing(name: &str) -> Error {
    Error::NotFound(format!("there is no table '{name}'"))
}
