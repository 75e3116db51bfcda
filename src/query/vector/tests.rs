use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use object_store::memory::InMemory;
use object_store::path::Path;

use super::*;
use crate::budget::Budget;
use crate::format::file::FileVersion;
use crate::format::generation;
use crate::index::RowId;
use crate::index::vector::testing::*;
use crate::schema::{IndexKind, Metric, TOMBSTONE, TableSchema};
use crate::segment::memtable::Memtable;
use crate::segment::{Masked, Segment, StoredSegment};
use crate::store::Store;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Layer {
    Unlinked,
    Linked,
    Flushed,
    /// Flushed, and read with too little memory for its graph.
    Sketched,
    Unindexed,
}

const LAYERS: [Layer; 4] = [Layer::Unlinked, Layer::Linked, Layer::Flushed, Layer::Unindexed];

/// Vectors dealt out in equal runs to segments.
struct Table {
    view: View,
    metric: Metric,
    run: usize,
}

impl Table {
    async fn new(metric: Metric, vectors: ArrayRef, layers: &[Layer]) -> Self {
        let columns = Schema::new(vec![Field::new("vector", vectors.data_type().clone(), true)]);
        let define = |indexes: &[_]| Arc::new(TableSchema::define(&columns, &[], indexes).unwrap());
        let (indexed, run) =
            (define(&[("vector".into(), IndexKind::Vector(metric))]), vectors.len().div_ceil(layers.len()));
        let mut segments = Vec::new();
        for (first, &layer) in (0..).step_by(run).zip(layers) {
            let schema = if layer == Layer::Unindexed { define(&[]) } else { indexed.clone() };
            let segment = segment(schema, vectors.slice(first, run.min(vectors.len() - first)), layer).await;
            segments.push(Masked { live: segment.rows().clone(), segment });
        }
        Self { view: View { schema: indexed, segments }, metric, run }
    }

    /// Each hit's position among the vectors, and its distance.
    async fn search(&self, query: &VectorQuery, k: usize, allows: impl Fn(u32) -> bool) -> Vec<(u32, f32)> {
        let position = |segment: usize, row: RowId| (segment * self.run) as u32 + row.offset();
        let allowed =
            |(at, masked): (usize, &Masked)| masked.live.iter().filter(|&row| allows(position(at, row))).collect();
        let allowed: Vec<RowSet> = self.view.segments.iter().enumerate().map(allowed).collect();
        let hits = nearest(&self.view, &allowed, query, k, &Trace::default()).await.unwrap();
        hits.into_iter().map(|hit| (position(hit.segment, hit.row), hit.value)).collect()
    }

    async fn rows(&self, query: &VectorQuery, k: usize, allows: impl Fn(u32) -> bool) -> Vec<u32> {
        self.search(query, k, allows).await.into_iter().map(|(row, _)| row).collect()
    }

    async fn assert_exact(&self, vectors: &[Vec<f32>], query: &[f32], k: usize, allows: impl Fn(u32) -> bool) {
        let expected = exhaustive(self.metric, vectors, query, k, &allows);
        assert_eq!(self.rows(&near(query), k, allows).await, expected, "{} from {query:?}", self.metric);
    }
}

async fn segment(schema: Arc<TableSchema>, vectors: ArrayRef, layer: Layer) -> Arc<dyn Segment> {
    let objects = Arc::new(InMemory::new());
    let fresh_store = || Store::new(objects.clone(), Budget::new(1 << 30));
    let tombstones: ArrayRef = Arc::new(BooleanArray::from(vec![false; vectors.len()]));
    let batch = RecordBatch::try_from_iter_with_nullable([("vector", vectors, true), (TOMBSTONE, tombstones, false)]);
    let mut memtable = Memtable::new(format!("{layer:?}"), schema.clone(), fresh_store().budget()).unwrap();
    memtable.append(vec![batch.unwrap()], 0).unwrap();
    let snapshot = memtable.snapshot();
    while !matches!(layer, Layer::Unlinked | Layer::Sketched) && snapshot.link(1000) {}
    if !matches!(layer, Layer::Flushed | Layer::Sketched) {
        return Arc::new(snapshot);
    }
    let root = Path::from("generation");
    generation::write(&fresh_store(), &root, &schema, FileVersion::V2_2, snapshot.as_generation()).await.unwrap();
    let store =
        if layer == Layer::Sketched { Store::new(objects.clone(), Budget::new(700_000)) } else { fresh_store() };
    let dataset = crate::format::dataset::Dataset::latest(&store, &root).await.unwrap().unwrap();
    Arc::new(StoredSegment::open("Flushed".into(), Arc::new(dataset), schema).await.unwrap())
}

fn near(values: &[f32]) -> VectorQuery {
    VectorQuery { values: values.to_vec(), ..VectorQuery::default() }
}

#[tokio::test]
async fn a_small_table_gives_the_exact_rows_and_distances() {
    let mut vectors = random_vectors(1, 800, 20);
    for (at, vector) in vectors.iter_mut().enumerate() {
        match at % 50 {
            1 => vector.clear(),
            2 => vector[3] = f32::NAN,
            3 => vector[0] = f32::INFINITY,
            4 => vector.fill(0.0),
            _ => {}
        }
    }
    for metric in METRICS {
        let table = Table::new(metric, column(&vectors), &LAYERS).await;
        for (query, k) in random_vectors(2, 5, 20).iter().zip([1, 10, 100, 300, 5000]) {
            table.assert_exact(&vectors, query, k, |_| true).await;
            table.assert_exact(&vectors, query, k, |row| row % 7 == 1).await;
            let hits = table.search(&near(query), k, |_| true).await;
            assert_eq!(hits, table.search(&VectorQuery { exact: true, ..near(query) }, k, |_| true).await);
            let is_right = |&(row, found): &(u32, f32)| {
                (f64::from(found) - distance(metric, query, &vectors[row as usize])).abs() < 1e-5
            };
            assert!(hits.iter().all(is_right));
        }
    }
}

#[tokio::test]
async fn rows_that_the_codes_cannot_tell_apart_are_compared_exactly() {
    // Two tight clusters, each with components that differ far more than its members do.
    let (centres, mut vectors) = (random_vectors(3, 2, 16), random_vectors(4, 1200, 16));
    for (at, vector) in vectors.iter_mut().enumerate() {
        vector.iter_mut().zip(&centres[at % 2]).for_each(|(value, centre)| *value = *value * 1e-3 + centre * 100.0);
    }
    for metric in [Metric::L2, Metric::Dot] {
        let table = Table::new(metric, column(&vectors), &LAYERS[1..3]).await;
        table.assert_exact(&vectors, &vectors[7], 10, |_| true).await;
    }
}

#[tokio::test]
async fn values_of_any_size_keep_their_order() {
    for scale in [1e-30, 1e30] {
        let mut vectors = random_vectors(5, 600, 8);
        vectors.iter_mut().flatten().for_each(|value| *value *= scale);
        vectors[400][0] = f32::MAX;
        for metric in [Metric::L2, Metric::Cosine] {
            let table = Table::new(metric, column(&vectors), &LAYERS[1..3]).await;
            table.assert_exact(&vectors, &vectors[450], 10, |_| true).await;
        }
    }
}

#[tokio::test]
async fn dead_rows_on_a_line_leave_the_next_ones_in_order() {
    let vectors: Vec<_> = (0..1050).map(|at| vec![if at < 1000 { at } else { 4000 + at } as f32, 0.0]).collect();
    for layer in LAYERS {
        let table = Table::new(Metric::L2, column(&vectors), &[layer]).await;
        assert!(table.rows(&near(&[0.0, 0.0]), 10, |row| row >= 50).await.into_iter().eq(50..60), "{layer:?}");
    }
}

#[tokio::test]
async fn ties_among_thousands_of_copies_go_by_position() {
    let table = Table::new(Metric::Cosine, column(&vec![vec![1.0, 2.0, 3.0]; 3000]), &LAYERS[1..3]).await;
    for k in [10, 2000] {
        let query = VectorQuery { ef: Some(16), ..near(&[1.0, 2.0, 4.0]) };
        assert!(table.rows(&query, k, |_| true).await.into_iter().eq(0..k as u32));
    }
}

#[tokio::test]
async fn a_distance_range_includes_its_start_and_not_its_end() {
    let vectors: Vec<_> = (0..2000).map(|at| vec![at as f32, 0.0]).collect();
    let table = Table::new(Metric::L2, column(&vectors), &LAYERS).await;
    for (from, to, k, expected) in
        [(3, 6, 10, 3..6), (900, 1500, 5, 900..905), (1998, 3000, 9, 1998..2000), (5, 5, 1, 0..0)]
    {
        let [min_distance, max_distance] = [from, to].map(|at: i32| Some((at * at) as f32));
        let query = VectorQuery { min_distance, max_distance, ..near(&[0.0, 0.0]) };
        assert_eq!(table.rows(&query, k, |_| true).await, expected.collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn walked_graphs_keep_their_recall_under_filters() {
    let vectors = random_vectors(6, 14_000, 8);
    let table = Table::new(Metric::L2, column(&vectors), &LAYERS[1..3]).await;
    let (all, trace) = (table.view.segments.iter().map(|masked| masked.live.clone()), Trace::new(true));
    nearest(&table.view, &all.collect::<Vec<_>>(), &near(&[0.0; 8]), 10, &trace).await.unwrap();
    let steps: Vec<_> = trace.take().into_iter().map(|step| step.operation).collect();
    assert_eq!(steps[..3], ["vector graph", "vector graph", "vector rerank"]);

    let filters: [&dyn Fn(u32) -> bool; 4] =
        [&|_| true, &|row| row % 20 > 0, &|row| row % 1000 == 0, &|row| vectors[row as usize][0] > -0.8];
    for allows in filters {
        let mut hits = 0;
        for query in random_vectors(7, 10, 8) {
            let found = table.rows(&near(&query), 10, allows).await;
            hits +=
                exhaustive(Metric::L2, &vectors, &query, 10, allows).iter().filter(|row| found.contains(row)).count();
        }
        assert!(hits >= 97, "{hits} of 100");
    }
}

#[tokio::test]
async fn a_walked_graph_keeps_its_recall_beyond_a_least_distance() {
    let table = Table::new(Metric::L2, column(&random_vectors(9, 8000, 3)), &[Layer::Linked]).await;
    let mut hits = 0;
    for query in random_vectors(10, 20, 3) {
        let exact = table.search(&VectorQuery { exact: true, ..near(&query) }, 95, |_| true).await;
        let beyond = table.search(&VectorQuery { min_distance: Some(exact[85].1), ..near(&query) }, 10, |_| true).await;
        hits += beyond.iter().filter(|hit| exact[85..].contains(hit)).count();
    }
    assert!(hits >= 194, "{hits} of 200");
}

#[tokio::test]
async fn swept_sketches_keep_their_recall_under_filters_and_ranges() {
    for (metric, scale) in [(Metric::L2, 1e-18), (Metric::L2, 1e18), (Metric::Cosine, 1.0), (Metric::Dot, 1e3)] {
        let mut vectors = clustered_vectors(6, 4405, 70);
        vectors.iter_mut().flatten().for_each(|value| *value *= scale);
        let queries = vectors.split_off(4400);
        let table = Table::new(metric, column(&vectors), &[Layer::Sketched; 2]).await;
        let (all, trace) = (table.view.segments.iter().map(|masked| masked.live.clone()), Trace::new(true));
        nearest(&table.view, &all.collect::<Vec<_>>(), &near(&queries[0]), 10, &trace).await.unwrap();
        let steps = trace.take();
        assert!(steps[0].operation == "vector sketch sweep" && steps[0].rows_out < 1000, "{steps:?}");

        let filters: [&dyn Fn(u32) -> bool; 3] =
            [&|_| true, &|row| row % 100 == 0, &|row| vectors[row as usize][0] > 0.0];
        let mut hits = 0;
        for (query, allows) in queries.iter().flat_map(|query| filters.map(|allows| (query, allows))) {
            let found = table.rows(&near(query), 10, allows).await;
            hits += exhaustive(metric, &vectors, query, 10, allows).iter().filter(|row| found.contains(row)).count();
        }
        assert!(hits >= 145, "{metric} at {scale}: {hits} of 150");

        let exact = table.search(&VectorQuery { exact: true, ..near(&queries[0]) }, 70, |_| true).await;
        let beyond =
            table.search(&VectorQuery { min_distance: Some(exact[60].1), ..near(&queries[0]) }, 10, |_| true).await;
        assert!(beyond.len() == 10 && beyond.iter().filter(|hit| exact[60..].contains(hit)).count() >= 9);
    }
}

#[tokio::test]
async fn half_floats_and_another_metric_are_searched_by_their_own_values() {
    let mut vectors = random_vectors(8, 400, 70);
    vectors.iter_mut().flatten().for_each(|value| *value = half::f16::from_f32(*value).to_f32());
    let halves = cast(&column(&vectors), &DataType::new_fixed_size_list(DataType::Float16, 70, true)).unwrap();
    let table = Table::new(Metric::Cosine, halves, &LAYERS).await;
    table.assert_exact(&vectors, &vectors[0], 10, |_| true).await;
    let query = VectorQuery { metric: Some(Metric::Dot), ..near(&vectors[0]) };
    assert_eq!(table.rows(&query, 10, |_| true).await, exhaustive(Metric::Dot, &vectors, &vectors[0], 10, |_| true));
}

#[test]
fn a_bad_query_is_told_what_is_wrong() {
    let vector = |name| Field::new(name, DataType::new_fixed_size_list(DataType::Float32, 2, true), true);
    let columns = Schema::new(vec![vector("a"), vector("b"), Field::new("text", DataType::Utf8, true)]);
    let schema = TableSchema::define(&columns, &[], &[("a".into(), IndexKind::Vector(Metric::Cosine))]).unwrap();
    let on = |column: &str, values: &[f32]| VectorQuery { column: Some(column.into()), ..near(values) };
    for (query, expected) in [
        (near(&[1.0, 2.0]), "name one of 'a', 'b'"),
        (on("text", &[1.0, 2.0]), "column 'text' holds Utf8"),
        (on("a", &[1.0]), "column 'a' has 2 dimensions, and the query vector 1"),
        (on("a", &[1.0, f32::NAN]), "NaN at position 1"),
        (on("a", &[0.0, 0.0]), "no cosine distance"),
        (VectorQuery { ef: Some(0), ..on("a", &[1.0, 2.0]) }, "ef must be"),
        (VectorQuery { max_distance: Some(f32::NAN), ..on("a", &[1.0, 2.0]) }, "is not a range"),
    ] {
        let error = query.resolve(&schema).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(on("b", &[0.0, 0.0]).resolve(&schema).unwrap().1.metric(), Metric::L2);
}
