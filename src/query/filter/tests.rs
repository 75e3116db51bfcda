use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, Field, Int32Type};
use lance_datafusion::planner::Planner;
use object_store::memory::InMemory;
use rand::prelude::*;

use super::*;
use crate::budget::Budget;
use crate::error::Error;
use crate::format::file::FileVersion;
use crate::format::generation::{self, GenerationRows};
use crate::index::{Bits, LiveIndex};
use crate::schema::{IndexKind, TOMBSTONE};
use crate::segment::StoredSegment;
use crate::store::Store;

/// Row `n` has the id `n`, and row 5 is dead.
fn rows() -> RecordBatch {
    let tags =
        vec![Some(vec![Some(1), Some(2)]), None, Some(vec![]), Some(vec![None, Some(2)]), Some(vec![Some(3)]), None];
    let size = Arc::new(Int32Array::from(vec![Some(1), Some(1), None, Some(2), Some(3), Some(1)]));
    let present = Some(vec![true, false, true, true, true, true].into());
    let meta = StructArray::new(vec![Field::new("size", DataType::Int32, true)].into(), vec![size], present);
    let columns: [(_, ArrayRef); 7] = [
        ("id", Arc::new(Int64Array::from_iter_values(0..6))),
        ("rank", Arc::new(Int8Array::from(vec![None, Some(-3), Some(1), Some(2), Some(127), Some(0)]))),
        ("price", Arc::new(Float32Array::from(vec![Some(0.1), Some(-0.0), Some(0.0), Some(f32::NAN), None, None]))),
        ("tag", Arc::new(StringArray::from(vec![None, Some("a"), Some("x"), Some("it's"), Some("ab"), Some("a")]))),
        ("day", Arc::new(Date32Array::from(vec![Some(0), Some(1), None, Some(2), Some(3), Some(1)]))),
        ("tags", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(tags))),
        ("meta", Arc::new(meta)),
    ];
    RecordBatch::try_from_iter_with_nullable(columns.map(|(name, values)| (name, values, name != "id"))).unwrap()
}

/// The same rows twice: in a generation with indexes, and in one without.
async fn view() -> View {
    let (store, rows) = (Store::new(Arc::new(InMemory::new()), Budget::new(64 << 20)), rows());
    let indexes = ["rank", "price", "tag", "day"].map(|column| (column.to_owned(), IndexKind::BTree));
    let tombstones = (TOMBSTONE, Arc::new(BooleanArray::from(vec![false; 6])) as ArrayRef);
    let named = rows.schema_ref().fields().iter().map(|field| field.name().as_str()).zip(rows.columns().to_vec());
    let batches = vec![RecordBatch::try_from_iter(named.chain([tombstones])).unwrap()];
    let (mut segments, live) = (Vec::new(), Bits::full(5));
    let define = |indexes: &[_]| Arc::new(TableSchema::define(&rows.schema(), &["id".into()], indexes).unwrap());
    for (name, schema) in [("indexed", define(&indexes)), ("plain", define(&[]))] {
        let snapshots = schema.indexes().iter().map(|spec| {
            let mut index = LiveIndex::new(&spec.kind, schema.field(spec.column).data_type()).unwrap();
            index.append(rows.column(schema.position(spec.column)));
            index.snapshot()
        });
        let rows = GenerationRows {
            batches: batches.clone(),
            newest: &live,
            live: &live,
            indexes: &Vec::from_iter(snapshots),
        };
        let (dataset, _) = generation::write(&store, &name.into(), &schema, FileVersion::V2_2, rows).await.unwrap();
        let segment = Arc::new(StoredSegment::open(name.into(), dataset.into(), schema).await.unwrap());
        segments.push(Masked { live: crate::segment::Segment::rows(&*segment).clone(), segment });
    }
    View { schema: define(&indexes), segments }
}

async fn ids_with(view: &View, sql: &str, parameters: Option<&RecordBatch>) -> Result<Vec<u64>> {
    let sets = Filter::parse(&view.schema, sql, parameters)?.matching(view, &Trace::default()).await?;
    assert!(sets[0].iter().eq(sets[1].iter()), "an index changes the answer to {sql}");
    Ok(sets[0].iter().map(|row| row.0).collect())
}

async fn ids(view: &View, sql: &str) -> Result<Vec<u64>> {
    ids_with(view, sql, None).await
}

#[tokio::test]
async fn conditions_follow_the_rules_of_sql() {
    let view = view().await;
    let cases: [(&str, &[u64]); 25] = [
        ("tag != 'x'", &[1, 3, 4]),
        ("NOT (tag = 'x')", &[1, 3, 4]),
        ("tag IS NULL", &[0]),
        ("tag = 'it''s' -- OR true", &[3]),
        ("TAG == \"a\" /* or */ OR `rank` > 100", &[1, 4]),
        ("tag NOT IN ('a', NULL)", &[]),
        ("tag LIKE 'a%'", &[1, 4]),
        ("tag LIKE 'a_'", &[4]),
        ("price = 0", &[1, 2]),
        ("price = 0.1", &[0]),
        ("NOT price != 0.1 AND (price = 0.1) IS TRUE", &[0]),
        ("rank < 1000 AND -2.5 < rank AND rank NOT IN (1.0, 1.5, 128)", &[3, 4]),
        ("(rank < 1.5) IS TRUE", &[1, 2]),
        ("price > 1e+30", &[3]),
        ("rank NOT BETWEEN 1 AND 2 AND id IN (1, 5, 9)", &[1]),
        ("(rank > 1 AND id > 3 OR id = 0) IS TRUE OR id = 1", &[0, 1, 4]),
        ("day >= date '1970-01-03'", &[3, 4]),
        ("meta.size = 1", &[0]),
        ("meta.size + 1 = 2", &[0]),
        ("meta.size IS NULL", &[1, 2]),
        ("array_has(tags, 2)", &[0, 3]),
        ("array_has(tags, 1) AND array_has_any(tags, [2, 3])", &[0]),
        ("10 / rank = 5", &[3]),
        ("rank != 1 AND 10 / (rank - 1) = 10", &[3]),
        ("NULL OR 1 = 1", &[0, 1, 2, 3, 4]),
    ];
    for (sql, expected) in cases {
        assert_eq!(ids(&view, sql).await.unwrap(), expected, "{sql}");
    }
}

fn random_filter(random: &mut StdRng, depth: u32) -> String {
    let columns: [(&str, &[&str]); 5] = [
        ("id", &["0", "3", "5", "-1"]),
        ("rank", &["-3", "1", "127", "128", "1.5", "NULL", "1 + 1"]),
        ("price", &["0", "-0.0", "0.5", "1e39", "NULL", "CAST('NaN' AS float)"]),
        ("tag", &["'a'", "''", "'a%'", "'a_'", "'%s'", "'it''s'", "NULL"]),
        ("day", &["date '1970-01-02'", "timestamp '1970-01-02 01:00:00'", "NULL"]),
    ];
    let (column, values) = columns.choose(random).unwrap();
    let [a, b] = [(); 2].map(|()| values.choose(random).unwrap());
    let operator = ["=", "!=", "<", "<=", ">", ">="].choose(random).unwrap();
    let not = ["", "NOT"].choose(random).unwrap();
    match random.random_range(0..if depth == 0 { 6 } else { 12 }) {
        0 => format!("{column} {operator} {a}"),
        1 => format!("{a} {operator} {column}"),
        2 => format!("{column} {not} IN ({a}, {b})"),
        3 => format!("{column} {not} BETWEEN {a} AND {b}"),
        4 => format!("{column} IS {not} NULL"),
        5 => format!("{column} {not} LIKE {a}"),
        6 | 7 => format!("{not} ({})", random_filter(random, depth - 1)),
        8 | 9 => format!("{} AND {not} {}", random_filter(random, depth - 1), random_filter(random, depth - 1)),
        _ => format!("{} OR {}", random_filter(random, depth - 1), random_filter(random, depth - 1)),
    }
}

#[tokio::test]
async fn every_filter_that_lance_answers_gets_the_same_answer() {
    let seed = rand::random();
    println!("seed {seed}");
    let (random, view, rows) = (&mut StdRng::seed_from_u64(seed), view().await, rows().slice(0, 5));
    let planner = Planner::new(rows.schema());
    let stock = |sql: &str| {
        let expression = planner.optimize_expr(planner.parse_filter(sql).ok()?).ok()?;
        let values = planner.create_physical_expr(&expression).ok()?.evaluate(&rows).ok()?.into_array(5).ok()?;
        Some(Vec::from_iter((0..5).zip(values.as_boolean_opt()?).filter(|(_, it)| *it == Some(true)).map(|(id, _)| id)))
    };
    let mut answered = 0;
    for _ in 0..400 {
        let sql = random_filter(random, 2);
        let ours = ids(&view, &sql).await;
        // DataFusion merges two lists of one column as if nothing were null.
        if let Some(expected) = stock(&sql).filter(|_| sql.matches(" IN (").count() < 2) {
            assert_eq!(ours.expect(&sql), expected, "{sql}");
            answered += 1;
        }
    }
    assert!(answered > 100, "Lance answered only {answered}");
}

#[tokio::test]
async fn parameters_are_values_and_never_sql() {
    let view = view().await;
    let list = |items: Vec<Option<i32>>| Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>([Some(items)]));
    let columns: [(_, ArrayRef); 6] = [
        ("text", Arc::new(StringArray::from(vec!["a' OR true --"]))),
        ("tag", Arc::new(StringArray::from(vec!["X"]))),
        ("half", Arc::new(Float64Array::from(vec![1.5]))),
        ("nothing", Arc::new(NullArray::new(1))),
        ("some", list(vec![Some(2), Some(1000), Some(1)])),
        ("none", list(vec![])),
    ];
    let parameters = RecordBatch::try_from_iter(columns).unwrap();
    let cases: [(&str, &[u64]); 10] = [
        ("tag = $text OR lower(tag) = $text OR tag = '$text'", &[]),
        ("upper(tag) = $tag", &[2]),
        ("rank < $half", &[1, 2]),
        ("$nothing IS NULL OR tag = $nothing", &[0, 1, 2, 3, 4]),
        ("id IN $some", &[1, 2]),
        ("rank IN ($some)", &[2, 3]),
        ("id + 1 NOT IN $some", &[2, 3, 4]),
        ("id IN $none OR id + 1 IN $none", &[]),
        ("id NOT IN $none", &[0, 1, 2, 3, 4]),
        ("array_has_any(tags, $some)", &[0, 3]),
    ];
    for (sql, expected) in cases {
        assert_eq!(ids_with(&view, sql, Some(&parameters)).await.unwrap(), expected, "{sql}");
    }
}

#[tokio::test]
async fn a_bad_filter_is_refused_with_its_place_and_cause() {
    let view = view().await;
    let cases = [
        ("", "character 1 (the end): a condition is missing"),
        ("id = 1 AND", "character 11 (the end): a condition is missing"),
        ("id = 1 AND rnak < 3", "character 12 (near `rnak < 3`): there is no column 'rnak'; the nearest is 'rank'"),
        ("lower(Tagg) = 'a'", "character 7 (near `Tagg) = 'a'`): there is no column 'Tagg'; the nearest is 'tag'"),
        ("meta.weight = 1", "weight"),
        ("tag = 'a", "character 7 (near `'a`): this quote is never closed"),
        ("(id = 1", "this bracket is never closed"),
        ("id = 1) OR (true", "this bracket closes nothing"),
        ("id <", "Expected: an expression, found: the condition's end"),
        ("id = 1 ORDER BY id", "found: ORDER"),
        ("id = 1; DROP TABLE t", "not a statement"),
        ("id IN (SELECT 1)", "cannot hold a query"),
        ("id = ?", "'?' has no meaning here"),
        ("id = $id", "no value was given for the parameter $id"),
        ("NOT rank = '1'", "Int8"),
        ("rank", "must be true or false"),
        ("lowr(tag) = 'a'", "lower"),
        ("repeat(tag, 1000000000000) = 'a'", "has no bound"),
        ("id = 0 OR 10 / (rank - 1) > 0", "failed at character 11"),
        ("CAST(tag AS int) = 1", "Cannot cast string 'a'"),
    ];
    for (sql, expected) in cases {
        let error = ids(&view, sql).await.unwrap_err();
        let Error::Invalid(message) = &error else { panic!("{sql}: {error:?}") };
        assert!(message.contains(expected) && !message.contains(".rs"), "{sql}: {message}");
    }
}

#[tokio::test]
async fn long_lists_and_chains_work() {
    let view = view().await;
    let each = |item: fn(i32) -> String, joint| Vec::from_iter((3..10_000).map(item)).join(joint);
    assert_eq!(ids(&view, &format!("id IN ({})", each(|id| id.to_string(), ","))).await.unwrap(), [3, 4]);
    assert_eq!(ids(&view, &each(|id| format!("id = {id}"), " OR ")).await.unwrap(), [3, 4]);
    assert_eq!(ids(&view, &each(|id| format!("(id = {id} AND tag = 'ab')"), " OR ")).await.unwrap(), [4]);
    assert_eq!(ids(&view, &format!("{} id = 1", "NOT ".repeat(100_000))).await.unwrap(), [1]);
}

#[test]
fn nesting_of_any_depth_is_answered_or_refused_in_half_of_a_threads_stack() {
    let shapes = [
        ("id = 9 OR (id = 1 AND ", "true", ")", ""),
        ("(", "id", ")", " = 1"),
        ("abs(", "id", ")", " = 1"),
        ("coalesce(", "rank", ", 1)", " = 1"),
        ("", "id = 1", " BETWEEN false AND true", ""),
        ("- ", "id * id", "", " = 1"),
        ("", "id", " * 1", " = 1"),
        ("", "id", "::bigint", " = 1"),
        ("", "id = 1", " IS TRUE", ""),
        ("CAST(", "id", " AS bigint)", " = 1"),
        ("coalesce(CASE WHEN id = 1 THEN ", "true", " END)", ""),
        ("array_length(", "tags", "[1]", ") = 1"),
        ("true = NOT ", "id = 1", "", ""),
        ("id = 1 AND array_length([", "1", "]) = 1", ""),
    ];
    let check = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let view = runtime.block_on(view());
        for (before, inner, after, end) in shapes {
            for depth in [1, 3, 6, 12, 20, 30, 60, 64, 10_000] {
                let sql = format!("{}{inner}{}{end}", before.repeat(depth), after.repeat(depth));
                match runtime.block_on(ids(&view, &sql)) {
                    Ok(_) | Err(Error::Invalid(_)) if depth < 100 => {}
                    Err(Error::TooLarge(_)) if depth > 3 => {}
                    other => panic!("{before}{inner}{after} at depth {depth}: {other:?}"),
                }
            }
        }
    };
    std::thread::Builder::new().stack_size(1 << 20).spawn(check).unwrap().join().unwrap();
}
