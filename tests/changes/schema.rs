//! Columns and indexes come and go while the table is in use.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use lance::dataset::{ColumnAlteration, NewColumnTransform};
use pennon::error::Error;
use pennon::schema::{IndexKind, Metric};
use pennon::table::{Definition, Job};

use super::*;

fn index(column: &str, kind: IndexKind, replace: bool) -> Alteration {
    Alteration::CreateIndex { column: column.into(), kind, name: None, replace }
}

fn nulls_named_d() -> NewColumnTransform {
    NewColumnTransform::SqlExpressions(vec![("d".into(), "CAST(NULL AS BIGINT)".into())])
}

/// Key 1 is in a generation and key 2 in the log, both with a = 7 and b = 8.
async fn with_old_rows(world: &World) -> Docs {
    let mut docs = world.create().await;
    docs.alter([add("a"), add("b")]).await;
    for id in [1, 2] {
        docs.run(Job::Flush).await;
        let batch = with(with(Row::batch(&[row(id, "red")]), "a", [Some(7)]), "b", [Some(8)]);
        write(&docs.node.catalog, Change::Upsert(batch)).await.unwrap();
    }
    assert_eq!((docs.status().generations, docs.status().memtable_rows), (1, 1));
    docs
}

async fn assert_c_is_7_and_d_is_null(world: &World, mut docs: Docs) {
    for _ in 0..2 {
        for _ in 0..2 {
            assert_eq!(docs.names()[4..], ["c", "d"]);
            assert_eq!(docs.values("c").await, [(1, Some(7)), (2, Some(7))].into());
            assert_eq!(docs.values("d").await, [(1, None), (2, None)].into());
            docs = world.crash(docs).await;
        }
        docs.optimize().await;
    }
}

#[tokio::test]
async fn schema_changes_under_old_rows() {
    let world = World::new();
    let mut docs = with_old_rows(&world).await;
    for alteration in [rename("a", "c"), remove("b"), add("d")] {
        docs.alter([alteration]).await;
    }
    assert_c_is_7_and_d_is_null(&world, docs).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn stock_lances_changes_are_taken_up_with_no_restart() {
    let folder = tempfile::tempdir().unwrap();
    let world = World::in_folder(folder.path());
    let mut docs = with_old_rows(&world).await;
    docs.run(Job::Compact).await;
    docs.upsert_with(&[2], "a", Some(7)).await;

    let open = async || lance::Dataset::open(folder.path().join("docs.lance").to_str().unwrap()).await.unwrap();
    let mut stock = open().await;
    stock.alter_columns(&[ColumnAlteration::new("a".into()).rename("c".into())]).await.unwrap();
    stock.drop_columns(&["b"]).await.unwrap();
    stock.add_columns(nulls_named_d(), None, None).await.unwrap();
    docs.run(Job::Compact).await;
    docs.refetch().await;
    assert_c_is_7_and_d_is_null(&world, docs).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_columns_id_is_never_used_again() {
    let folder = tempfile::tempdir().unwrap();
    let world = World::in_folder(folder.path());
    let mut docs = with_old_rows(&world).await;
    let dropped = docs.table.schema().column("b").unwrap();
    docs.alter([remove("b")]).await;
    // No file lists the id after this.
    docs.optimize().await;

    let mut stock = lance::Dataset::open(folder.path().join("docs.lance").to_str().unwrap()).await.unwrap();
    stock.add_columns(nulls_named_d(), None, None).await.unwrap();
    docs.alter([add("e")]).await;
    assert_eq!(docs.table.schema().columns()[5..], [dropped + 1, dropped + 2]);
}

#[tokio::test]
async fn a_refused_change_alters_nothing() {
    let world = World::new();
    let mut docs = with_old_rows(&world).await;
    docs.run(Job::Compact).await;
    let (table, objects) = (docs.table.clone(), world.objects("").await);
    let cases = [
        (remove("id"), "part of the key"),
        (remove("c"), "no column 'c'"),
        (add("a"), "column 'a' already"),
        (add("_rowid"), "reserved"),
        (rename("a", "b"), "column 'b' already"),
        (rename("a", "x.y"), "cannot hold '.'"),
        (Alteration::AllowNulls("id".into()), "part of the key"),
        (Alteration::Add(Field::new("c", DataType::Int64, false)), "must allow nulls"),
        (compute("c", "prize + 1"), "no column 'prize'"),
        (compute("c", "1) FROM t --"), "bad expression"),
        (compute("c", "10 / (id - 2)"), "ivide by zero"),
        (index("a", IndexKind::Vector(Metric::L2), false), "cannot index column 'a'"),
        (index("price", IndexKind::BTree, false), "'price_idx' exists already"),
        (Alteration::DropIndex("a_idx".into()), "no index 'a_idx'"),
    ];
    for (bad, expected) in cases {
        let error = docs.try_alter([add("fine"), bad]).await.unwrap_err();
        assert!(error.to_string().contains(expected) && !matches!(error, Error::Internal(_)), "{error}");
        assert!(Arc::ptr_eq(&table, &docs.table));
    }
    assert_eq!(world.objects("").await, objects);
    docs.upsert_with(&[3], "b", Some(9)).await;
}

#[tokio::test]
async fn a_computed_column_covers_every_layer_and_ignores_dead_rows() {
    let world = World::new();
    let mut docs = world.create().await;
    docs.upsert(&rows(0..5, "red")).await;
    docs.run(Job::Compact).await;
    docs.delete(&[0]).await;
    docs.upsert(&rows([6], "red")).await;
    docs.run(Job::Flush).await;
    docs.upsert(&rows([12], "red")).await;
    docs.alter([compute("share", "12 / price"), remove("price")]).await;
    assert_eq!(docs.values("share").await, [1, 2, 3, 4, 6, 12].map(|id| (id, Some(12 / id))).into());
    assert_eq!(docs.table.index_names(), ["vector_idx", "text_idx"]);
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());
}

#[tokio::test]
async fn an_index_that_is_replaced_leaves_nothing_of_the_old_one() {
    let world = World::new();
    let mut docs = world.create().await;
    docs.upsert(&[row(1, "red").at(10.0, 0.0), row(2, "red").at(1.0, 1.0)]).await;
    docs.run(Job::Flush).await;
    assert_eq!(ids(&docs.nearest([1.0, 0.0], 1, None).await), [2]);
    docs.alter([index("vector", IndexKind::Vector(Metric::Cosine), true)]).await;
    assert_eq!(docs.nearest([1.0, 0.0], 1, None).await, [(1, 0.0)]);
    assert_eq!(docs.run(Job::Verify).await.problems, Vec::<String>::new());

    docs.alter([Alteration::DropIndex("vector_idx".into())]).await;
    docs.upsert(&rows([3], "red")).await;
    docs.optimize().await;
    let docs = world.crash(docs).await;
    assert_eq!(docs.table.index_names(), ["text_idx", "price_idx"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_readers_and_jobs_never_fail_for_a_change() {
    let mut world = World::new();
    world.settings.maintain = true;
    let docs = world.node().create(Definition { shards: 2, ..definition() }).await.unwrap();
    let (catalog, acknowledged) = (docs.node.catalog.clone(), Arc::new(AtomicI64::new(0)));
    let is_over = Arc::new(AtomicBool::new(false));
    drop(docs.table);

    let user = |role: usize| {
        let (catalog, acknowledged, is_over) = (catalog.clone(), acknowledged.clone(), is_over.clone());
        tokio::spawn(async move {
            while !is_over.load(Ordering::SeqCst) {
                let before = acknowledged.load(Ordering::SeqCst);
                if role == 0 {
                    write(&catalog, Change::Upsert(Row::batch(&[row(before, "red")]))).await.unwrap();
                    acknowledged.store(before + 1, Ordering::SeqCst);
                } else if role == 1 {
                    assert!(values_at(&catalog, None, "price").await.unwrap().len() as i64 >= before);
                } else {
                    let optimize = Job::Optimize { older_than: Some(Duration::ZERO), retention: None };
                    catalog.table("docs").await.unwrap().start(optimize).finish().await.unwrap();
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        })
    };
    let users = [0, 1, 2].map(user);
    for _ in 0..2 {
        let before = acknowledged.load(Ordering::SeqCst);
        for alteration in [compute("a", "id * 2"), index("a", IndexKind::BTree, false), rename("a", "b")] {
            catalog.alter("docs", vec![alteration]).finish().await.unwrap();
        }
        let values = values_at(&catalog, None, "b").await.unwrap();
        assert!((0..before).all(|id| values[&id] == Some(2 * id)));
        catalog.alter("docs", vec![remove("b")]).finish().await.unwrap();
    }
    is_over.store(true, Ordering::SeqCst);
    futures::future::try_join_all(users).await.unwrap();
    let expected = (0..acknowledged.load(Ordering::SeqCst)).map(|id| (id, Some(id))).collect();
    assert_eq!(values_at(&catalog, None, "price").await.unwrap(), expected);
    catalog.close().await;
}

#[tokio::test]
async fn a_read_from_before_a_change_keeps_its_files() {
    let world = World::new();
    let mut docs = with_old_rows(&world).await;
    let snapshot = docs.snapshot().await;
    docs.alter([remove("a")]).await;
    docs.delete(&[1, 2]).await;
    docs.optimize().await;
    assert_eq!(snapshot.scan(None).await.unwrap(), rows([1, 2], "red"));
}

#[tokio::test]
async fn a_change_whose_commit_failed_leaves_a_table_that_works() {
    let world = World::new();
    let mut docs = with_old_rows(&world).await;
    docs.run(Job::Compact).await;
    let rule = docs.node.faults.always(Op::Put, "/_versions/", Fault::Fail);
    tokio::time::pause();
    assert!(matches!(docs.try_alter([remove("b")]).await, Err(Error::Unavailable(_))));
    tokio::time::resume();
    rule.lift();
    docs.upsert_with(&[3], "b", Some(9)).await;
    assert_eq!(docs.values("b").await, [(1, Some(8)), (2, Some(8)), (3, Some(9))].into());
}

#[tokio::test]
async fn a_node_that_stalls_before_its_claim_drops_no_column_that_was_added_meanwhile() {
    let world = World::new();
    let (mut docs, late) = (world.create().await, world.node());
    let stall = late.faults.once(Op::Get, "_versions", Fault::StallReply);
    let catalog = late.catalog.clone();
    let opening = tokio::spawn(async move { catalog.table("docs").await?.start(Job::Flush).finish().await });
    stall.met().await;
    docs.alter([add("stock")]).await;
    docs.upsert_with(&[1], "stock", Some(7)).await;
    stall.lift();
    let opened = opening.await.unwrap();
    assert!(matches!(opened, Err(Error::Unavailable(_))), "{opened:?}");
    assert_eq!(late.open().await.unwrap().values("stock").await, Values::from([(1, Some(7))]));
}
