//! Stock Lance writes to the same table.

use arrow::array::{RecordBatch, RecordBatchIterator};
use lance::dataset::mem_wal::{DatasetMemWalExt, ShardWriterConfig};
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance::index::DatasetIndexExt;
use pennon::format::dataset::{Dataset, Edit, Settings};
use pennon::maintenance::Adoption;
use pennon::schema::TableSchema;
use pennon::table::{Job, Mode, Placement};
use uuid::Uuid;

use super::{DATA, Shared, VERSIONS, base, merge_without_retiring, merged};
use crate::kit::*;

impl Shared {
    async fn stock_append(&self, rows: &[Row]) {
        let batch = Row::batch(rows);
        self.stock().await.append(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), None).await.unwrap();
    }

    async fn stock_compact(&self) {
        let done = compact_files(&mut self.stock().await, CompactionOptions::default(), None).await.unwrap();
        assert!(done.fragments_removed > 0);
    }
}

#[tokio::test]
async fn a_merge_finds_a_row_that_a_compaction_moved() {
    let shared = Shared::new();
    let docs = shared.world.node().create(pennon::table::Definition { indexes: vec![], ..definition() }).await.unwrap();
    merged(&docs, &rows([1, 2], "a")).await;
    merged(&docs, &[row(3, "a")]).await;
    docs.upsert(&[row(1, "b")]).await;
    let stall = docs.node.faults.once(Op::Put, VERSIONS, Fault::Stall);
    let merge = docs.table.start(Job::Compact);
    stall.met().await;
    shared.stock_compact().await;
    stall.lift();
    merge.finish().await.unwrap();

    let expected = [row(1, "b"), row(2, "a"), row(3, "a")];
    assert_eq!(shared.stock_rows().await, expected);
    assert_eq!(docs.scan(None).await, expected);
}

#[tokio::test]
async fn another_writers_commits_count_as_newer_than_merged_rows() {
    let shared = Shared::new();
    let docs = shared.world.create().await;
    docs.upsert(&rows(1..=3, "a")).await;
    merge_without_retiring(&docs).await;
    shared.stock().await.delete("id = 1").await.unwrap();
    shared.stock_append(&[row(2, "b"), row(4, "b")]).await;

    let expected = [row(2, "b"), row(3, "a"), row(4, "b")];
    let docs = shared.world.crash(docs).await;
    assert_eq!(docs.scan(None).await, expected);
    assert_eq!(docs.get(&[1, 2, 3, 4]).await, expected);
    docs.run(Job::Compact).await;
    assert_eq!(docs.scan(None).await, expected);
    assert_eq!(shared.stock_rows().await, expected);
}

async fn unfinished_overwrite(shared: &Shared) -> Docs {
    let plain = || pennon::table::Definition { indexes: vec![], ..definition() };
    let old = shared.world.node().create(plain()).await.unwrap();
    merged(&old, &rows(1..=3, "old")).await;
    old.node.faults.always(Op::Delete, DATA, Fault::Fail);
    assert!(old.node.catalog.create_at("docs", plain(), Placement::default(), Mode::Overwrite).await.is_err());
    old
}

#[tokio::test]
async fn an_append_to_an_unfinished_overwrite_keeps_its_rows() {
    let shared = Shared::new();
    let old = unfinished_overwrite(&shared).await;
    shared.stock_append(&[row(4, "new")]).await;

    assert_eq!(shared.world.crash(old).await.scan(None).await, [row(4, "new")]);
    assert_eq!(shared.stock_rows().await, [row(4, "new")]);
}

#[tokio::test]
async fn an_overwrite_spares_an_uncommitted_file_that_the_store_dates_as_its_own_commit() {
    let shared = Shared::new();
    let old = unfinished_overwrite(&shared).await;
    let manifest = shared.stock().await.manifest_location().path.filename().unwrap().to_owned();
    let committed = shared.folder.path().join(VERSIONS).join(manifest).metadata().unwrap().modified().unwrap();
    let appended = shared.folder.path().join(DATA).join("appended.lance");
    std::fs::File::create(&appended).unwrap().set_modified(committed).unwrap();

    assert_eq!(shared.world.crash(old).await.scan(None).await, []);
    assert!(appended.exists());
}

#[tokio::test]
async fn an_old_row_does_not_become_the_newest_by_being_compacted() {
    let shared = Shared::new();
    let docs = shared.world.node().create(pennon::table::Definition { indexes: vec![], ..definition() }).await.unwrap();
    merged(&docs, &rows(0..4, "old")).await;
    docs.delete(&[0]).await;
    docs.run(Job::Compact).await;
    shared.stock_append(&[row(1, "older"), row(1, "new"), row(5, "new")]).await;
    // Only the first fragment has deletions, so it alone is rewritten, and gets the higher id.
    let options = CompactionOptions { target_rows_per_fragment: 3, ..Default::default() };
    assert_eq!(compact_files(&mut shared.stock().await, options, None).await.unwrap().fragments_removed, 1);

    docs.run(Job::Compact).await;
    assert_eq!(shared.stock_rows().await, [row(1, "new"), row(2, "old"), row(3, "old"), row(5, "new")]);
}

#[tokio::test]
async fn shards_of_lance_14_are_drained_through_a_crash() {
    let shared = Shared::new();
    let keyed = TableSchema::define(&definition().columns, &definition().key, &[]).unwrap().arrow().clone();
    let batch = |rows: &[Row]| RecordBatch::try_new(keyed.clone(), Row::batch(rows).columns().to_vec()).unwrap();
    let first = RecordBatchIterator::new([Ok(batch(&rows(0..4, "base")))], keyed.clone());
    let location = shared.folder.path().join("docs.lance");
    let mut stock = lance::Dataset::write(first, location.to_str().unwrap(), None).await.unwrap();
    stock.initialize_mem_wal().execute().await.unwrap();
    let open = async |id| stock.mem_wal_writer(id, ShardWriterConfig::new(id)).await.unwrap();
    let (flushed, logged) = (open(Uuid::new_v4()).await, open(Uuid::new_v4()).await);
    flushed.put(vec![batch(&rows([1, 4], "flushed"))]).await.unwrap();
    flushed.close().await.unwrap();
    logged.put(vec![batch(&rows([2, 5], "logged"))]).await.unwrap();

    let crashing = shared.world.node();
    crashing.faults.always(Op::Delete, GENERATION, Fault::Fail);
    assert!(crashing.catalog.adopt("docs", Adoption::default()).await.is_err());
    assert_eq!(crashing.catalog.list().await.unwrap(), [""; 0]);
    shared.world.node().catalog.adopt("docs", Adoption::default()).await.unwrap();

    let texts = ["base", "flushed", "logged", "base", "flushed", "logged"];
    assert_eq!(shared.stock_rows().await, (0..).zip(texts).map(|(id, text)| row(id, text)).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_dir_id_that_lance_14_drops_is_put_back() {
    let shared = Shared::new();
    let docs = shared.world.create().await;
    let settings = Settings { dir_id: "0123abcd".into(), ..base(&docs).settings().unwrap().clone() };
    base(&docs).commit(&Edit { settings: Some(settings), ..Edit::default() }).await.unwrap().unwrap();
    let docs = shared.world.crash(docs).await;
    merged(&docs, &rows(0..3, "red")).await;
    docs.upsert(&[row(3, "red")]).await;
    shared.stock().await.drop_index("price_idx").await.unwrap();
    let latest = Dataset::latest(base(&docs).store(), base(&docs).root()).await.unwrap().unwrap();
    assert!(!latest.has_intact_mem_wal());

    let docs = shared.world.crash(docs).await;
    assert!(base(&docs).has_intact_mem_wal());
    assert_eq!(docs.scan(None).await, rows(0..4, "red"));
}
