//! Rewrites, with merges and the `lance` crate's commits falling between their steps.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, RecordBatchIterator, StringArray};
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use lance::dataset::NewColumnTransform;
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance_table::format::Fragment;
use object_store::path::Path;
use tempfile::TempDir;

use super::*;
use crate::budget::Budget;
use crate::error::Error;
use crate::format::dataset::{self, Dataset, Edit, layout, physical_rows};
use crate::format::file::data_path;
use crate::format::shard_paths::{Numbered, ShardPaths};
use crate::format::wal::{Origin, column_bytes};
use crate::maintenance::merge::{Source, merge};
use crate::maintenance::{keys, verify};
use crate::runtime::Runtimes;
use crate::schema::{IndexKind, TableSchema, TextOptions};
use crate::shard::{Action, Columns, Part, Plan, Sequence, Settings, ShardSet};
use crate::store::Store;

/// A table of one shard, and the rows that it should hold.
struct Table {
    folder: TempDir,
    base: Base,
    rows: BTreeMap<i64, String>,
}

impl Table {
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let store = Store::open(folder.path().to_str().unwrap(), Budget::new(256 << 20)).unwrap();
        let columns =
            Schema::new(vec![Field::new("id", DataType::Int64, false), Field::new("text", DataType::Utf8, true)]);
        let indexes = [("id".into(), IndexKind::BTree), ("text".into(), IndexKind::Text(TextOptions::default()))];
        let schema = TableSchema::define(&columns, &["id".into()], &indexes).unwrap();
        let dataset =
            Dataset::create(&store, &"t.lance".into(), &schema, dataset::Settings::new(&schema, 1)).await.unwrap();
        let settings = Settings::new(store.budget()).without_maintenance();
        let shards = ShardSet::open(dataset, settings, &Runtimes::current()).await.unwrap();
        Self { folder, base: Base::new(shards, Arc::default(), None), rows: BTreeMap::new() }
    }

    /// Three fragments, with keys 0 to 9 = "a", 10 to 19 = "b" and 5 to 11 = "c".
    async fn with_fragments() -> Self {
        let mut table = Self::new().await;
        for (keys, text) in [(0..10, "a"), (10..20, "b"), (5..12, "c")] {
            table.merge(keys, Some(text)).await;
        }
        table
    }

    fn dataset(&self) -> Arc<Dataset> {
        self.base.shards.base().dataset().clone()
    }

    fn batch(&self, keys: Range<i64>, text: &str) -> RecordBatch {
        let texts: ArrayRef = Arc::new(StringArray::from_iter_values(keys.clone().map(|_| text)));
        let columns = vec![Arc::new(Int64Array::from_iter_values(keys)), texts];
        RecordBatch::try_new(self.base.shards.schema().arrow().clone(), columns).unwrap()
    }

    /// Upserts the keys, or deletes them if there is no text.
    async fn write(&mut self, keys: Range<i64>, text: Option<&str>) {
        let (schema, mut arrays) =
            (self.base.shards.schema(), self.batch(keys.clone(), text.unwrap_or("")).into_parts().1);
        let (action, ids) =
            if text.is_some() { (Action::Upsert, schema.columns()) } else { (Action::Delete, schema.key()) };
        arrays.truncate(ids.len());
        let bytes = column_bytes(&arrays);
        let part = Part::split(&Columns { ids: ids.into(), arrays }, bytes, 0, None, 1).unwrap().remove(0);
        let plan = Plan { action, origin: Origin::default(), returns_keys: false, blob_hashes: Default::default() };
        let ack = self.base.shards.shards()[0].submit(part, plan.into(), Sequence::default());
        ack.unwrap().wait().await.unwrap();
        self.rows.retain(|key, _| !keys.contains(key));
        self.rows.extend(keys.filter_map(|key| Some((key, text?.into()))));
    }

    async fn flush(&mut self, keys: Range<i64>, text: Option<&str>) {
        self.write(keys, text).await;
        self.base.shards.shards()[0].flush().await.unwrap();
    }

    async fn merge(&mut self, keys: Range<i64>, text: Option<&str>) {
        self.flush(keys, text).await;
        self.base.merge(crate::maintenance::Urge::Asked, &Progress::default()).await.unwrap();
    }

    async fn stage(&self) -> Rewrite {
        let plans = plan(&self.dataset(), Effort::Full, |_, _| true);
        Rewrite::stage(&self.base, &plans[0], &Progress::default()).await.unwrap().unwrap()
    }

    async fn commit(&self, rewrite: Rewrite) -> bool {
        rewrite.commit(&self.base, &Progress::default()).await.unwrap()
    }

    async fn stock(&self) -> lance::Dataset {
        lance::Dataset::open(&format!("{}/t.lance", self.folder.path().display())).await.unwrap()
    }

    async fn problems(&self) -> Vec<String> {
        let (progress, report) = Progress::new();
        verify::run(&self.base, &progress).await.unwrap();
        report.borrow().1.problems.clone()
    }

    /// Stock Lance finds each key once, by a scan and through the BTree.
    async fn assert_rows(&self) {
        let stock = self.stock().await;
        stock.validate().await.unwrap();
        for filter in ["true", "id >= 0"] {
            let batch = stock.scan().filter(filter).unwrap().try_into_batch().await.unwrap();
            let texts = batch["text"].as_string::<i32>().iter().map(|text| text.unwrap().to_owned());
            let mut rows: Vec<_> =
                batch["id"].as_primitive::<Int64Type>().values().iter().copied().zip(texts).collect();
            rows.sort();
            assert_eq!(rows, Vec::from_iter(self.rows.clone()), "{filter}");
        }
    }

    fn flip_a_bit(&self, path: &Path) {
        let path = self.folder.path().join(path.as_ref());
        let mut bytes = std::fs::read(&path).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        std::fs::write(path, bytes).unwrap();
    }
}

#[tokio::test]
async fn full_effort_leaves_one_clean_fragment_with_one_segment_of_each_index() {
    let table = Table::with_fragments().await;
    let (progress, report) = Progress::new();
    run(&table.base, Effort::Full, &progress).await.unwrap();
    let dataset = table.dataset();
    let [fragment] = dataset.fragments() else { panic!("{:?}", dataset.fragments()) };
    assert_eq!((physical_rows(fragment), &fragment.deletion_file, dataset.indexes().len()), (20, &None, 2));
    assert_eq!(layout::shard_of(fragment), Some(dataset.shard_ids()[0]));
    assert_eq!(report.borrow().1.rows_rewritten, 20);
    table.assert_rows().await;
    assert_eq!(table.problems().await, [""; 0]);

    run(&table.base, Effort::Full, &progress).await.unwrap();
    assert_eq!(table.dataset().version(), dataset.version(), "a table at rest gets no commit");
}

#[tokio::test]
async fn a_trickle_of_generations_leaves_few_fragments() {
    let mut table = Table::new().await;
    for key in 0..20 {
        table.merge(key..key + 1, Some("a")).await;
        run(&table.base, Effort::Due, &Progress::default()).await.unwrap();
        assert!(table.dataset().fragments().len() < 4 && table.dataset().indexes().len() < 8);
    }
    table.assert_rows().await;
}

#[tokio::test]
async fn small_fragments_are_joined_while_a_large_rewrite_runs() {
    let mut table = Table::new().await;
    table.merge(0..100, Some("a")).await;
    table.merge(100..200, Some("b")).await;
    let large = plan(&table.dataset(), Effort::Full, |_, _| true).remove(0);
    for key in 0..4 {
        table.merge(key..key + 1, Some("c")).await;
    }
    assert!(rewrite_and_tidy(&table.base, &large, Duration::ZERO, &Progress::default()).await.unwrap());
    let rows: BTreeSet<_> = table.dataset().fragments().iter().map(physical_rows).collect();
    assert_eq!(rows, [4, 196].into());
    table.assert_rows().await;
}

#[tokio::test]
async fn merge_races_compaction() {
    let mut table = Table::with_fragments().await;
    table.flush(1..2, Some("new")).await;
    // The merge finds the old row in this version, and learns only from its lost commit that the row has moved.
    let mut stalled = table.base.latest().await.unwrap();
    run(&table.base, Effort::Full, &Progress::default()).await.unwrap();
    merge(&mut stalled, &Source::all(&table.base.shards.shards()[0], true), &Progress::default()).await.unwrap();
    table.assert_rows().await;
}

#[tokio::test]
async fn rows_that_die_during_a_rewrite_stay_dead() {
    let mut table = Table::with_fragments().await;
    let rewrite = table.stage().await;
    table.merge(3..12, Some("over all of one fragment and part of another")).await;
    table.merge(14..16, None).await;
    let mut stock = table.stock().await;
    stock.delete("id = 17").await.unwrap();
    let repeat = table.batch(19..21, "from outside");
    stock.append(RecordBatchIterator::new([Ok(repeat.clone())], repeat.schema()), None).await.unwrap();
    table.rows.remove(&17);
    table.rows.extend([19, 20].map(|key| (key, "from outside".into())));

    assert!(table.commit(rewrite).await);
    table.assert_rows().await;
    table.merge(0..1, Some("found through the new key index")).await;
    table.assert_rows().await;
}

#[tokio::test]
async fn a_rewrite_undoes_nothing_that_another_program_did_meanwhile() {
    for change in ["move", "restore", "widen"] {
        let mut table = Table::with_fragments().await;
        let (before, rows) = (table.dataset().version(), table.rows.clone());
        table.merge(0..2, None).await;
        let rewrite = table.stage().await;
        let mut stock = table.stock().await;
        match change {
            // Lance moves only the two fragments with deletions, so the copies of the third are still of use.
            "move" => {
                let moved = compact_files(&mut stock, CompactionOptions::default(), None).await.unwrap();
                assert_eq!(moved.fragments_removed, 2);
            }
            "restore" => {
                stock.checkout_version(before).await.unwrap().restore().await.unwrap();
                table.rows = rows;
            }
            _ => {
                let added = Schema::new(vec![Field::new("added", DataType::Int64, true)]);
                stock.add_columns(NewColumnTransform::AllNulls(added.into()), None, None).await.unwrap();
            }
        }
        assert_eq!(table.commit(rewrite).await, change == "move", "{change}");
        table.assert_rows().await;
        run(&table.base, Effort::Full, &Progress::default()).await.unwrap();
        table.assert_rows().await;
        assert_eq!(table.dataset().fragments().len(), 1);
    }
}

#[tokio::test]
async fn damaged_rows_are_not_rewritten() {
    let table = Table::with_fragments().await;
    let dataset = table.dataset();
    let path = data_path(dataset.root(), &dataset.fragments()[1].files[0]);
    table.flip_a_bit(&path);
    let error = run(&table.base, Effort::Full, &Progress::default()).await.unwrap_err();
    assert!(matches!(error, Error::Damaged { object, .. } if object == path.as_ref()));
    assert_eq!(table.dataset().version(), dataset.version());
}

#[tokio::test]
async fn verify_names_any_damaged_or_missing_file_and_changes_nothing() {
    let mut table = Table::new().await;
    table.merge(0..10, Some("base")).await;
    table.merge(0..1, None).await;
    table.write(20..22, Some("superseded")).await;
    table.flush(20..30, Some("generation")).await;
    table.write(30..40, Some("log")).await;
    let (dataset, shard) = (table.dataset(), &table.base.shards.shards()[0]);
    shard.collect_garbage().await.unwrap();
    let listing = async || {
        let objects = dataset.store().list(dataset.root()).await.unwrap();
        objects.into_iter().map(|object| (object.location, object.size)).collect::<BTreeMap<_, _>>()
    };
    let before = listing().await;
    assert_eq!(table.problems().await, [""; 0]);
    assert_eq!(listing().await, before);

    let paths = ShardPaths::new(&dataset.mem_wal_root(), shard.id());
    let newest = |folder: &Numbered| {
        folder.path(
            before
                .keys()
                .filter(|path| path.prefix_matches(&folder.folder))
                .filter_map(|path| folder.number(path))
                .max()
                .unwrap(),
        )
    };
    let is_in = |path: &&Path, folders: &[&str]| path.parts().any(|part| folders.contains(&part.as_ref()));
    let files: Vec<_> =
        before.keys().filter(|path| is_in(path, &["data", "_deletions", "_indices", "_keys", "_pk_index"])).collect();
    assert!(files.len() >= 20, "{files:?}");
    for path in files.iter().copied().chain(&[dataset.manifest_path(), newest(&paths.wal), newest(&paths.manifests)]) {
        let is_named = |problems: Vec<String>| matches!(&problems[..], [problem] if problem.contains(path.as_ref()));
        table.flip_a_bit(path);
        assert!(is_named(table.problems().await), "{path}: {:?}", table.problems().await);
        table.flip_a_bit(path);
        if files.contains(&path) {
            let (file, aside) = (table.folder.path().join(path.as_ref()), table.folder.path().join("aside"));
            std::fs::rename(&file, &aside).unwrap();
            assert!(is_named(table.problems().await), "{path}");
            std::fs::rename(&aside, &file).unwrap();
        }
    }
}

#[tokio::test]
async fn verify_reports_repeated_keys_unindexed_rows_and_a_wrong_key_index() {
    let table = Table::with_fragments().await;
    let dataset = table.dataset();
    let [first, second, _] = dataset.fragments() else { panic!() };
    let undeleted = Fragment { deletion_file: None, ..first.clone() };
    let index =
        dataset.indexes().iter().find(|index| index.metadata.name == "text_idx" && index.covers(second.id as u32));
    let edit =
        Edit { updated: vec![undeleted], removed_indexes: vec![index.unwrap().metadata.uuid], ..Edit::default() };
    table.base.shards.install_base(Arc::new(dataset.commit(&edit).await.unwrap().unwrap())).await.unwrap();
    keys::copy_key_index(dataset.store(), &dataset.key_index(first), &dataset.key_index(second)).await.unwrap();

    let problems = table.problems().await;
    let expected = [
        "text_idx lacks 8 rows",
        "it lacks the key of row 2 of fragment 1",
        "5 rows of t.lance have the key of a later row",
    ];
    assert!(
        problems.len() == 3 && problems.iter().zip(expected).all(|(problem, part)| problem.contains(part)),
        "{problems:?}"
    );
}
