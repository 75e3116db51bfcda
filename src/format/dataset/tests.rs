//! The `lance` crate stands in for other programs here.

use std::sync::Arc;

use arrow::array::{AsArray, Int64Array, RecordBatch, RecordBatchIterator};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::dataset::{CommitBuilder, InsertBuilder, WriteMode, WriteParams};
use lance_table::format::{Fragment, pb};
use lance_table::io::deletion::deletion_file_path;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use prost::Message;

use super::*;
use crate::budget::Budget;
use crate::format::file::FragmentWriter;
use crate::index::Bits;

struct Folder {
    dir: tempfile::TempDir,
    store: Store,
    root: Path,
}

impl Folder {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path().to_str().unwrap(), Budget::new(1 << 26)).unwrap();
        Self { dir, store, root: "t.lance".into() }
    }

    fn uri(&self) -> String {
        format!("{}/t.lance", self.dir.path().display())
    }

    async fn create(&self, shards: u32) -> Dataset {
        let schema = TableSchema::define(&rows(0..0).schema(), &["id".into()], &[]).unwrap();
        Dataset::create(&self.store, &self.root, &schema, Settings::new(&schema, shards)).await.unwrap()
    }

    async fn stock(&self) -> lance::Dataset {
        lance::Dataset::open(&self.uri()).await.unwrap()
    }

    async fn stock_ids(&self) -> Vec<i64> {
        let stock = self.stock().await;
        stock.validate().await.unwrap();
        stock.scan().try_into_batch().await.unwrap()["id"].as_primitive::<Int64Type>().values().to_vec()
    }

    async fn latest(&self) -> Dataset {
        Dataset::latest(&self.store, &self.root).await.unwrap().unwrap()
    }
}

fn rows(ids: std::ops::Range<i64>) -> RecordBatch {
    let schema = Schema::new(vec![Field::new("id", DataType::Int64, false)]);
    RecordBatch::try_new(schema.into(), vec![Arc::new(Int64Array::from_iter_values(ids))]).unwrap()
}

async fn appending(dataset: &Dataset, ids: std::ops::Range<i64>) -> Edit {
    let (store, schema) = (dataset.store(), &dataset.manifest().schema);
    let mut writer = FragmentWriter::create(store, dataset.root(), schema, dataset.file_version()).await.unwrap();
    writer.write(&rows(ids)).await.unwrap();
    let fragment = Fragment { id: dataset.next_fragment_id().into(), ..writer.finish().await.unwrap() };
    Edit { added: vec![fragment], ..Edit::default() }
}

async fn append(dataset: &Dataset, ids: std::ops::Range<i64>) -> Dataset {
    dataset.commit(&appending(dataset, ids).await).await.unwrap().unwrap()
}

async fn keep_only(dataset: &Dataset, offsets: impl IntoIterator<Item = u32>) -> Dataset {
    let (mut fragment, left) = (dataset.fragments()[0].clone(), Arc::new(Bits::from_iter(offsets)));
    write_deletions(dataset.store(), dataset.root(), dataset.version(), &mut fragment, left).await.unwrap();
    dataset.commit(&Edit { updated: vec![fragment], ..Edit::default() }).await.unwrap().unwrap()
}

#[tokio::test]
async fn stock_lance_reads_rows_deletions_routing_and_marks() {
    let folder = Folder::new();
    let created = folder.create(4).await;
    let shard = created.shard_ids()[2];
    let edit = Edit { merged: vec![(shard, 3)], ..appending(&created, 0..100).await };
    keep_only(&created.commit(&edit).await.unwrap().unwrap(), [1, 64, 99]).await;

    assert_eq!(folder.stock_ids().await, [1, 64, 99]);
    let details = folder.stock().await.mem_wal_index_details().await.unwrap().unwrap();
    assert_eq!((details.compacted_sstables[0].shard_id, details.compacted_sstables[0].generation), (shard, 3));
    assert_eq!(details.sharding_specs[0].fields[0].parameters["num_buckets"], "4");
    assert_eq!(folder.latest().await.merged_generation(shard), 3);
}

#[tokio::test]
async fn deletions_read_back_on_both_sides_of_each_change_of_encoding() {
    // A block of 65,536 rows is stored as a list up to 4,096 deletions, and as a bitmap above.
    for deleted in [4095, 4096, 4097, 65_535, 65_536, 65_536 + 4096] {
        let folder = Folder::new();
        let dataset = keep_only(&append(&folder.create(1).await, 0..70_000).await, deleted..70_000).await;
        dataset.verify_deletions(&dataset.fragments()[0]).await.unwrap();
        assert!(folder.stock_ids().await.into_iter().eq(i64::from(deleted)..70_000), "{deleted} deleted");
    }
}

#[tokio::test]
async fn a_commit_is_never_rebased() {
    let folder = Folder::new();
    let created = folder.create(1).await;
    append(&created, 0..1).await;
    assert!(created.commit(&appending(&created, 1..2).await).await.unwrap().is_none());
    assert_eq!(folder.stock_ids().await, [0]);
}

#[tokio::test]
async fn a_commit_does_not_fill_a_slot_that_cleanup_emptied() {
    let folder = Folder::new();
    let created = folder.create(1).await;
    let second = append(&created, 0..1).await;
    append(&second, 1..2).await;
    folder.store.objects().delete(&second.manifest_path()).await.unwrap();
    assert!(created.commit(&appending(&created, 5..6).await).await.unwrap().is_none());
}

#[tokio::test]
async fn a_commit_does_not_reach_a_table_made_anew() {
    let folder = Folder::new();
    let old = folder.create(1).await;
    old.purge().await.unwrap();
    folder.create(1).await;
    assert!(old.commit(&appending(&old, 0..1).await).await.unwrap().is_none());
}

#[tokio::test]
async fn stock_writers_that_lose_a_race_rebase_correctly() {
    let folder = Folder::new();
    let base = append(&folder.create(1).await, 0..4).await;
    let (mut deleter, appender) = (folder.stock().await, Arc::new(folder.stock().await));
    let params = WriteParams { mode: WriteMode::Append, ..Default::default() };
    let staged = InsertBuilder::new(appender.clone()).with_params(&params).execute_uncommitted(vec![rows(8..9)]).await;
    append(&keep_only(&base, [0, 2, 3]).await, 4..5).await;

    deleter.delete("id = 3").await.unwrap();
    CommitBuilder::new(appender).execute(staged.unwrap()).await.unwrap();
    assert_eq!(folder.stock_ids().await, [0, 2, 4, 8]);
    let latest = folder.latest().await;
    assert_eq!(latest.undeleted(&latest.fragments()[0]).await.unwrap().iter().collect::<Vec<_>>(), [0, 2]);
    assert_eq!(latest.settings(), base.settings());
}

#[tokio::test]
async fn the_older_naming_of_manifests_is_kept() {
    let folder = Folder::new();
    let params = WriteParams { enable_v2_manifest_paths: false, ..Default::default() };
    let batches = RecordBatchIterator::new([Ok(rows(0..2))], rows(0..0).schema());
    lance::Dataset::write(batches, &folder.uri(), Some(params)).await.unwrap();
    let stock = folder.latest().await;
    let edit =
        Edit { settings: Some(Settings::new(&stock.table_schema().unwrap(), 1)), ..appending(&stock, 2..3).await };
    assert_eq!(stock.commit(&edit).await.unwrap().unwrap().manifest_path().filename(), Some("2.manifest"));
    assert_eq!(folder.stock_ids().await, [0, 1, 2]);
}

#[test]
fn details_of_later_lance_versions_survive() {
    let mut entry = MemWal::new().entry(1);
    let later = [&[13 << 3 | 2, 2][..], b"ab", &[14 << 3, 7]].concat();
    Arc::make_mut(entry.index_details.as_mut().unwrap()).value.extend(&later);
    let mut mem_wal = MemWal::find(&[entry]).unwrap().unwrap();
    mem_wal.mark_merged(pb::CompactedSsTable { shard_id: Some((&Uuid::nil()).into()), generation: 1 });
    let value = &mem_wal.entry(2).index_details.unwrap().value.clone();
    assert!(value.ends_with(&later));
    assert_eq!(pb::MemWalIndexDetails::decode(value.as_slice()).unwrap().compacted_sstables.len(), 1);
}

#[tokio::test]
async fn any_damage_to_a_manifest_is_noticed() {
    let dataset = append(&Folder::new().create(2).await, 0..1).await;
    let (path, bytes) = (dataset.manifest_path(), &dataset.file.bytes);
    for at in 0..bytes.len() {
        let (mut flipped, mut zeroed) = (bytes.to_vec(), bytes.to_vec());
        flipped[at] ^= 0x10;
        zeroed[..=at.min(64)].fill(0);
        for damaged in [flipped, zeroed, bytes[..at].to_vec()] {
            assert!(matches!(ManifestFile::decode(&path, damaged.into()), Err(Error::Damaged { .. })), "byte {at}");
        }
    }
}

#[tokio::test]
async fn a_damaged_deletion_file_is_named() {
    let folder = Folder::new();
    let dataset = keep_only(&append(&folder.create(1).await, 0..9).await, 1..9).await;
    let fragment = &dataset.fragments()[0];
    let path = deletion_file_path(&folder.root, 0, fragment.deletion_file.as_ref().unwrap());
    assert!(layout::is_ours(layout::DELETIONS, path.filename().unwrap()));
    let mut bytes = folder.store.get(&path).await.unwrap().unwrap().to_vec();
    // Still a valid bitmap of one row, but another.
    *bytes.iter_mut().nth_back(1).unwrap() = 5;
    folder.store.put(&path, bytes).await.unwrap();
    let error = dataset.verify_deletions(fragment).await.unwrap_err();
    assert_eq!(error.to_string(), format!("{path} is damaged: its checksum does not match"));
}
