//! Merging and cleanup keep one copy of each key and every file in use, through races and crashes.

mod cleanup;
mod merges;
mod stock;

use std::sync::Arc;

use pennon::format::dataset::Dataset;
use pennon::table::Job;

use crate::kit::*;

const VERSIONS: &str = "docs.lance/_versions/";
const DATA: &str = "docs.lance/data/";

/// A store in a folder, where stock Lance can reach it.
struct Shared {
    folder: tempfile::TempDir,
    world: World,
}

impl Shared {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { world: World::in_folder(folder.path()), folder }
    }

    async fn stock(&self) -> lance::Dataset {
        lance::Dataset::open(self.folder.path().join("docs.lance").to_str().unwrap()).await.unwrap()
    }

    /// The base table on its own, in the order of the ids.
    async fn stock_rows(&self) -> Vec<Row> {
        read_with_stock_lance(&self.stock().await).await
    }
}

fn base(docs: &Docs) -> Arc<Dataset> {
    docs.table.shards().base().dataset().clone()
}

async fn merged(docs: &Docs, rows: &[Row]) {
    docs.upsert(rows).await;
    docs.run(Job::Compact).await;
}

/// Merges everything, and fails before the generations are retired.
async fn merge_without_retiring(docs: &Docs) {
    docs.run(Job::Flush).await;
    let failing = docs.node.faults.always(Op::Put, SHARD_MANIFEST, Fault::Fail);
    docs.table.start(Job::Compact).finish().await.unwrap_err();
    failing.lift();
    assert_eq!(base(docs).merged_generation(docs.shard().id()), docs.shard().generations().last().unwrap().number);
}
