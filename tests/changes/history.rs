//! Versions, tags and restores.

use pennon::error::Error;
use pennon::maintenance::{Adoption, Keep};
use pennon::table::Job;

use super::*;

fn tag(name: &str) -> At {
    At::Tag(name.into())
}

#[tokio::test]
async fn a_tag_holds_every_acknowledged_write_through_cleanup() {
    let world = World::new();
    let docs = world.create().await;
    docs.upsert(&rows(1..4, "red")).await;
    let version = docs.table.tag("first", None, false).await.unwrap();
    docs.upsert(&rows(3..6, "blue")).await;
    docs.delete(&[1]).await;
    docs.optimize().await;
    let docs = world.crash(docs).await;

    let past = docs.table.clone().reader(Some(tag("first"))).await.unwrap();
    let found = past.get(&keys(&[1, 3, 5]), past.columns(None).unwrap()).await.unwrap();
    let found: Vec<_> = found.batches.try_collect().await.unwrap();
    assert_eq!(Row::all_of(&found[0]), rows([1, 3], "red"));
    assert_eq!(docs.table.versions().await.unwrap()[0].version, version);

    // The read alone keeps the version now.
    docs.table.delete_tag("first").await.unwrap();
    docs.optimize().await;
    assert_eq!(values_at(&docs.node.catalog, Some(At::Version(version)), "price").await.unwrap().len(), 3);
    drop(past);
    docs.optimize().await;
    let gone = values_at(&docs.node.catalog, Some(At::Version(version)), "price").await;
    assert!(matches!(gone, Err(Error::NotFound(_))));
    assert!(matches!(docs.table.tag("late", Some(version), false).await, Err(Error::NotFound(_))));
}

#[tokio::test]
async fn a_restore_brings_back_rows_columns_and_indexes_and_can_be_undone() {
    let world = World::new();
    let mut docs = world.create().await;
    docs.upsert(&rows(1..4, "red")).await;
    docs.table.tag("first", None, false).await.unwrap();
    docs.alter([remove("text"), add("a")]).await;
    docs.delete(&[1]).await;
    write(&docs.node.catalog, Change::Upsert(with(keys(&[9]), "a", [Some(9)]))).await.unwrap();

    docs.restore(tag("first")).await;
    let before = docs.table.shards().base().dataset().version() - 1;
    let mut docs = world.crash(docs).await;
    assert_eq!(docs.scan(None).await, rows(1..4, "red"));
    assert_eq!(docs.matching("red", 10, None).await.len(), 3);
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());

    docs.restore(At::Version(before)).await;
    assert_eq!(docs.values("a").await, [(2, None), (3, None), (9, Some(9))].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn restoring_another_programs_version_repeats_no_key() {
    let folder = tempfile::tempdir().unwrap();
    let world = World::in_folder(folder.path());
    let mut docs = world.create().await;
    docs.upsert(&rows(1..3, "red")).await;
    docs.run(Job::Compact).await;
    let mut stock = lance::Dataset::open(folder.path().join("docs.lance").to_str().unwrap()).await.unwrap();
    let batch = Row::batch(&rows([2], "blue"));
    stock.append(arrow::array::RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), None).await.unwrap();
    docs.delete(&[1, 2]).await;
    docs.restore(At::Version(stock.version().version)).await;
    assert_eq!(docs.scan(None).await, [row(1, "red"), row(2, "blue")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_version_from_before_adoption_is_restored_with_the_key_unless_it_breaks_it() {
    let folder = tempfile::tempdir().unwrap();
    let location = folder.path().join("docs.lance").display().to_string();
    let reader = |rows: &[Row]| {
        let batch = Row::batch(rows);
        arrow::array::RecordBatchIterator::new([Ok(batch.clone())], batch.schema())
    };
    let mut stock = lance::Dataset::write(reader(&rows(1..3, "red")), location.as_str(), None).await.unwrap();
    stock.append(reader(&rows([2], "blue")), None).await.unwrap();
    let node = World::in_folder(folder.path()).node();
    let adoption = Adoption { key: vec!["id".into()], repeated_keys: Some(Keep::Last), ..Default::default() };
    let mut docs = Docs { table: node.catalog.adopt("docs", adoption).await.unwrap(), node };

    let error = docs.node.catalog.restore("docs", At::Version(2)).await.unwrap_err();
    assert!(error.to_string().contains("repeat a key"), "{error}");
    docs.restore(At::Version(1)).await;
    docs.upsert(&rows([1], "green")).await;
    docs.run(Job::Compact).await;
    assert_eq!(docs.scan(None).await, [row(1, "green"), row(2, "red")]);
}
