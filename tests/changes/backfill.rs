//! Filling a column by key.

use std::collections::BTreeSet;

use arrow::array::StringArray;
use pennon::maintenance::Filled;
use pennon::schema::IndexKind;
use pennon::table::{Definition, Job};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::*;

fn tens(ids: &[i64]) -> RecordBatch {
    with(keys(ids), "a", ids.iter().map(|id| Some(10 * id)))
}

/// Keys 0 to 5, two in each of three fragments, and an indexed column `a` of nulls.
async fn three_fragments(world: &World) -> Docs {
    let mut docs = world.create().await;
    for first in [0, 2, 4] {
        docs.upsert(&rows(first..first + 2, "red")).await;
        docs.run(Job::Compact).await;
    }
    let index = Alteration::CreateIndex { column: "a".into(), kind: IndexKind::BTree, name: None, replace: false };
    docs.alter([add("a"), index]).await;
    docs
}

#[tokio::test]
async fn a_concurrent_write_wins_and_compaction_and_other_changes_lose_nothing() {
    let world = World::new();
    let mut docs = three_fragments(&world).await;
    let mut backfill = docs.table.clone().backfill("a").await.unwrap();
    backfill.add(&tens(&[0, 2, 4, 99])).await.unwrap();
    docs.upsert_with(&[0], "a", Some(-1)).await;
    docs.delete(&[4]).await;
    docs.alter([add("b")]).await;
    docs.optimize().await;
    docs.upsert_with(&[1], "a", None).await;
    backfill.add(&tens(&[1, 3, 5])).await.unwrap();
    let report = backfill.finish().await.unwrap();

    assert_eq!((report.received, report.filled + report.skipped), (7, 7));
    let expected = [(0, Some(-1)), (1, None), (2, Some(20)), (3, Some(30)), (5, Some(50))];
    assert_eq!(docs.values("a").await, expected.into());
    assert_eq!(docs.ids_where("a >= 30").await, [3, 5]);
    assert_eq!(docs.ids_where("a IS NULL").await, [1]);
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
    docs.optimize().await;
    assert_eq!(docs.table.shards().base().dataset().fragments().len(), 1);
    assert_eq!(docs.values("a").await, expected.into());
}

#[tokio::test]
async fn a_backfill_resumes_after_a_crash_and_writes_no_fragment_twice() {
    let world = World::new();
    let docs = three_fragments(&world).await;
    let mut backfill = docs.table.clone().backfill("a").await.unwrap();
    assert_eq!(backfill.add(&tens(&[0, 1, 2])).await.unwrap().filled, 2);
    drop(backfill);
    let docs = world.crash(docs).await;
    assert_eq!(docs.ids_where("a IS NULL").await, [2, 3, 4, 5]);

    let mut backfill = docs.table.clone().backfill("a").await.unwrap();
    backfill.add(&tens(&[5, 4, 3, 2, 1, 0])).await.unwrap();
    let report = backfill.finish().await.unwrap();
    assert_eq!((report.filled, report.skipped), (4, 2));
    assert_eq!(docs.values("a").await, (0..6).map(|id| (id, Some(10 * id))).collect());
    assert_eq!(world.objects("/data/").await.len(), 6);
}

/// Sends over twice what a backfill may hold to two fragments, and checks that each key then has its value.
async fn fill_past_memory(ids: Vec<i64>) -> (Filled, usize) {
    let mut world = World::new();
    world.memory = 16 << 20;
    let mut docs = world.node().create(Definition { indexes: Vec::new(), ..definition() }).await.unwrap();
    for first in [0, 2000] {
        docs.upsert(&rows(first..first + 2000, "red")).await;
        docs.run(Job::Compact).await;
    }
    docs.alter([Alteration::Add(Field::new("long", DataType::Utf8, true))]).await;
    let text = |id: &i64| format!("{id:05}").repeat(800);

    let mut backfill = docs.table.clone().backfill("long").await.unwrap();
    for ids in ids.chunks(100) {
        let long = Arc::new(StringArray::from_iter_values(ids.iter().map(text))) as ArrayRef;
        let batch = RecordBatch::try_from_iter([("id", keys(ids).column(0).clone()), ("long", long)]).unwrap();
        backfill.add(&batch).await.unwrap();
    }
    let report = backfill.finish().await.unwrap();
    assert_eq!(report.filled, ids.len() as u64);
    let columns = docs.table.columns(Some(&["id".into(), "long".into()])).unwrap();
    let found = query::scan(docs.table.view().await.unwrap(), None, columns, None, Arc::default()).await.unwrap();
    let sent = BTreeSet::from_iter(ids);
    for batch in found.batches.try_collect::<Vec<_>>().await.unwrap() {
        let expected = batch["id"].as_primitive::<Int64Type>().values().iter().map(|id| sent.get(id).map(text));
        assert!(batch["long"].as_string::<i32>() == &StringArray::from_iter(expected));
    }
    (report, world.objects("/data/").await.len() - 2)
}

#[tokio::test]
async fn shuffled_values_that_outgrow_memory_reach_the_store_once() {
    let mut ids = Vec::from_iter(0..4000);
    ids.shuffle(&mut StdRng::seed_from_u64(1));
    let (report, files) = fill_past_memory(ids).await;
    assert!((8 << 20..11 << 20).contains(&report.bytes_spilled) && files == 2, "{report:?} in {files} files");
}

#[tokio::test]
async fn values_in_the_order_of_a_scan_need_no_temporary_file_even_with_gaps() {
    let (report, files) = fill_past_memory((0..4000).filter(|id| id % 100 != 7).collect()).await;
    assert_eq!((report.bytes_spilled, files), (0, 2));
}

#[tokio::test]
async fn a_value_for_a_row_that_has_been_passed_is_not_lost() {
    let (_, files) = fill_past_memory((1..1900).chain([0]).chain(1900..4000).collect()).await;
    assert_eq!(files, 3);
}
