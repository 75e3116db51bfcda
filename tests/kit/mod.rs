//! Nodes in this process on one shared store, and a table of small rows to drive them with.

mod docs;
mod faults;
pub mod feed;
pub mod model;
pub mod oracle;
mod reads;

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use pennon::budget::Budget;
use pennon::error::Result;
use pennon::runtime::Runtimes;
use pennon::shard::Settings;
use pennon::store::Store;
use pennon::table::{Catalog, Definition};

pub use self::docs::{Docs, Row, definition, ids, keys, row, rows};
pub use self::faults::{Fault, Faults, Op, Rule};
pub use self::reads::{Snapshot, get, read_with_stock_lance};

/// Parts of paths, for fault rules and listings.
pub const WAL: &str = "/wal/";
pub const SHARD_MANIFEST: &str = "/manifest/";
pub const NOTES: &str = "/notes/";
pub const GENERATION: &str = "_gen_";

/// A store, and the settings of the nodes that start on it. Nothing runs in the background unless they say so.
pub struct World {
    pub store: Arc<dyn ObjectStore>,
    pub settings: Settings,
    pub memory: usize,
    pub runtimes: Runtimes,
}

pub struct Node {
    pub catalog: Arc<Catalog>,
    pub faults: Faults,
}

impl World {
    pub fn new() -> Self {
        Self::on(Arc::new(InMemory::new()))
    }

    /// For tests in which stock Lance takes part.
    pub fn in_folder(folder: &std::path::Path) -> Self {
        Self::on(Arc::new(LocalFileSystem::new_with_prefix(folder).unwrap()))
    }

    fn on(store: Arc<dyn ObjectStore>) -> Self {
        let memory = 1 << 30;
        let settings = Settings::new(&Budget::new(memory)).without_maintenance();
        let settings = Settings { lease: Duration::from_millis(5), ..settings };
        Self { store, settings, memory, runtimes: Runtimes::current() }
    }

    pub fn node(&self) -> Node {
        let faults = Faults::new(self.store.clone());
        let store =
            Store::new(Arc::new(faults.clone()), Budget::new(self.memory)).with_folders(Arc::new(faults.clone()));
        Node { catalog: Catalog::new(store, self.settings, self.runtimes.clone()), faults }
    }

    /// A new node, with a new table `docs` that has one shard and all three indexes.
    pub async fn create(&self) -> Docs {
        self.node().create(definition()).await.unwrap()
    }

    /// A new node, which takes `docs` over.
    pub async fn open(&self) -> Docs {
        self.node().open().await.unwrap()
    }

    /// Stops a node with no cleanup, and starts another.
    pub async fn crash(&self, docs: Docs) -> Docs {
        docs.node.faults.cut_off().await;
        drop(docs);
        self.open().await
    }

    /// The stored objects whose path contains `part`.
    pub async fn objects(&self, part: &str) -> Vec<Path> {
        let all: Vec<_> = self.store.list(None).map_ok(|object| object.location).try_collect().await.unwrap();
        all.into_iter().filter(|path| path.as_ref().contains(part)).collect()
    }
}

impl Node {
    pub async fn create(self, definition: Definition) -> Result<Docs> {
        Ok(Docs { table: self.catalog.create("docs", definition).await?, node: self })
    }

    pub async fn open(self) -> Result<Docs> {
        Ok(Docs { table: self.catalog.table("docs").await?, node: self })
    }
}

/// Waits for something that background work brings about and nothing announces.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), wait).await.unwrap_or_else(|_| panic!("never happened: {what}"));
}
