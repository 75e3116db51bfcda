use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ListArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use futures::stream::{self, BoxStream, StreamExt};
use lance_table::format::IndexMetadata;
use object_store::memory::InMemory;
use object_store::path::Path;
use uuid::Uuid;

use super::*;
use crate::budget::Budget;
use crate::format::index::{ColumnChunk, ColumnSource};
use crate::index::RowSet;
use crate::index::vector::testing::*;
use crate::index::vector::{Effort, LiveVectors, Method, Query, Shortlist, Sketch};
use crate::schema::{IndexKind, IndexSpec};
use crate::store::{DiskOptions, Store};

/// The `n`-th vector is row `n % 1000` of fragment `n / 1000`.
struct Source(ArrayRef);

fn address(at: u32) -> RowId {
    RowId::new(at / 1000, at % 1000)
}

impl ColumnSource for Source {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn scan(&self, step: usize) -> BoxStream<'_, Result<ColumnChunk>> {
        let chunk = |at: usize| Ok(ColumnChunk { rows: vec![address(at as u32)], values: self.0.slice(at, 1) });
        stream::iter((0..self.rows()).step_by(step).map(chunk)).boxed()
    }
}

fn target(metric: Metric, column: &ArrayRef, memory: usize) -> IndexTarget {
    IndexTarget {
        store: Store::new(Arc::new(InMemory::new()), Budget::new(memory)),
        folder: Path::from("index"),
        spec: IndexSpec { name: "vector_idx".into(), column: 0, kind: IndexKind::Vector(metric) },
        column_type: column.data_type().clone(),
    }
}

/// What was written, behind an empty cache of this size.
fn reopened(target: &IndexTarget, written: WrittenIndex, memory: usize) -> Arc<StoredIndex> {
    let metadata = IndexMetadata {
        uuid: Uuid::nil(),
        fields: vec![0],
        covering_fields: Vec::new(),
        name: target.spec.name.clone(),
        dataset_version: 1,
        fragment_bitmap: None,
        index_details: Some(Arc::new(written.details)),
        index_version: written.version,
        created_at: None,
        base_id: None,
        files: Some(written.files),
    };
    let store = Store::new(target.store.objects().clone(), Budget::new(memory));
    Arc::new(StoredIndex { store, folder: target.folder.clone(), metadata })
}

async fn flushed(metric: Metric, vectors: &[Vec<f32>]) -> (IndexTarget, WrittenIndex) {
    let column = column(vectors);
    let mut live = LiveVectors::new(metric, column.data_type()).unwrap();
    live.append(&column);
    let target = target(metric, &column, 1 << 30);
    let written = write(&target, &live.snapshot(), &Bits::full(vectors.len() as u32)).await.unwrap();
    (target, written)
}

async fn search(index: &Arc<StoredIndex>, allowed: &RowSet, query: &[f32]) -> Result<(Vec<RowId>, Method)> {
    let query = Query::new(metric_of(index).await?.unwrap(), query)?;
    let mut shortlist = Shortlist::new(&query, Effort::new(10, Some(24)));
    let method = StoredVectors::open(index, &query).await?.unwrap().search(allowed, &mut shortlist).await?;
    Ok((listed(shortlist), method))
}

/// Asserts a recall@10 of 0.95, and returns how the last search went.
async fn assert_recall(index: &Arc<StoredIndex>, vectors: &[Vec<f32>], address: impl Fn(u32) -> RowId) -> Method {
    let metric = metric_of(index).await.unwrap().unwrap();
    let allowed: RowSet = (0..vectors.len() as u32).map(&address).collect();
    let (mut hits, mut method) = (0, Method::Scan);
    for query in random_vectors(99, 20, vectors[0].len()) {
        let found;
        (found, method) = search(index, &allowed, &query).await.unwrap();
        let truth = exhaustive(metric, vectors, &query, 10, |_| true);
        hits += truth.into_iter().filter(|&at| found.contains(&address(at))).count();
    }
    assert!(hits >= 190, "{metric}: {hits} of 200");
    method
}

#[tokio::test]
async fn a_graph_is_walked_after_a_flush_and_after_a_promotion() {
    for metric in METRICS {
        let mut vectors = random_vectors(1, 1500, 6);
        vectors.iter_mut().skip(1).step_by(9).for_each(Vec::clear);
        let (target, written) = flushed(metric, &vectors).await;
        let generation = reopened(&target, written, 1 << 30);
        assert_eq!(metric_of(&generation).await.unwrap(), Some(metric));
        assert_eq!(assert_recall(&generation, &vectors, |at| RowId::new(0, at)).await, Method::Graph);

        let target = IndexTarget { store: generation.store.clone(), folder: Path::from("base"), ..target };
        let written = promote(&target, &generation, 7).await.unwrap();
        let cold = reopened(&target, written, 1 << 30);
        let warm =
            Arc::new(StoredIndex { store: target.store, folder: target.folder, metadata: cold.metadata.clone() });
        for index in [cold, warm] {
            assert_eq!(assert_recall(&index, &vectors, |at| RowId::new(7, at)).await, Method::Graph);
        }
    }
}

#[tokio::test]
async fn outliers_and_drift_cost_the_other_rows_no_precision() {
    let mut vectors = random_vectors(2, 1500, 6);
    assert_eq!(flushed(Metric::L2, &vectors).await.1.files.len(), 2);
    vectors[3][0] = 1e9;
    vectors[1000..].iter_mut().flatten().for_each(|value| *value += 5000.0);
    let (target, written) = flushed(Metric::L2, &vectors).await;
    let generation = reopened(&target, written, 1 << 30);
    let target = IndexTarget { folder: Path::from("base"), ..target };
    let promoted = reopened(&target, promote(&target, &generation, 1).await.unwrap(), 1 << 30);
    assert_recall(&promoted, &vectors, |at| RowId::new(1, at)).await;
}

#[tokio::test]
async fn a_build_larger_than_memory_is_partitioned_and_holds_every_row() {
    let mut vectors = random_vectors(3, 6000, 6);
    // More copies than fit in one partition.
    vectors[4000..].fill(vec![9.0; 6]);
    let source = Source(column(&vectors));
    let target = target(Metric::L2, &source.0, 1 << 20);
    let index = reopened(&target, build(&target, &source).await.unwrap(), 1 << 30);
    assert_eq!(target.store.budget().reserved(), 0);

    let layout = Layout::open(&index).await.unwrap().unwrap();
    assert!(layout.partitions.iter().all(|partition| partition.rows() <= 1024));
    let file = FileReader::open(&index.store, &index.folder.clone().join(VECTOR_FILE)).await.unwrap();
    let batch = file.read(0..file.rows(), &[ROW_ID]).await.unwrap();
    let mut rows = load::values::<UInt64Type>(batch.column(0)).unwrap().to_vec();
    rows.sort_unstable();
    assert!(rows.into_iter().eq((0..6000).map(|at| address(at).0)));
    assert_recall(&index, &vectors, address).await;
}

#[tokio::test]
async fn a_sweep_loads_only_the_sketches_of_the_nearer_partitions() {
    let mut vectors = clustered_vectors(3, 12_010, 64);
    let (queries, source) = (vectors.split_off(12_000), Source(column(&vectors)));
    let target = target(Metric::L2, &source.0, 1 << 20);
    let written = build(&target, &source).await.unwrap();
    let (index, allowed) = (reopened(&target, written, 200_000), (0..12_000).map(address).collect());
    for (at, values) in queries.iter().enumerate() {
        let query = Query::new(Metric::L2, values).unwrap();
        let stored = StoredVectors::open(&index, &query).await.unwrap().unwrap();
        let (found, _) = sweep(&[(&stored, 0, &allowed)], &query, Effort::new(10, Some(24))).await.unwrap();
        let is_found = |row: &u32| found.iter().any(|candidate| candidate.row == address(*row));
        assert!(exhaustive(Metric::L2, &vectors, values, 10, |_| true).into_iter().filter(is_found).count() >= 9);
        let partitions = stored.layout.partitions.len() as u64;
        let loaded = (0..partitions).filter_map(|part| index.store.cache().get::<Sketch>(&index.folder, part)).count();
        assert!(at > 0 || (1..partitions / 2).contains(&(loaded as u64)), "{loaded} of {partitions}");
    }
}

#[tokio::test]
async fn an_index_may_hold_one_row_or_none() {
    for (vector, expected) in [(vec![1.0, 2.0], vec![address(0)]), (vec![f32::NAN, 0.0], vec![])] {
        let vectors = [vector];
        let source = Source(column(&vectors));
        let target = target(Metric::Cosine, &source.0, 1 << 30);
        let built = build(&target, &source).await.unwrap();
        for (target, written) in [(target, built), flushed(Metric::Cosine, &vectors).await] {
            let (index, allowed) = (reopened(&target, written, 1 << 30), [address(0)].into_iter().collect());
            assert_eq!(search(&index, &allowed, &[1.0, 1.0]).await.unwrap().0, expected);
        }
    }
}

#[tokio::test]
async fn a_partition_too_large_for_the_cache_is_scanned_in_pieces() {
    let vectors = random_vectors(4, 1500, 6);
    let (target, written) = flushed(Metric::L2, &vectors).await;
    let index = reopened(&target, written, 400 << 10);
    assert_eq!(assert_recall(&index, &vectors, |at| RowId::new(0, at)).await, Method::Scan);
}

#[tokio::test]
async fn an_edge_out_of_range_is_refused_on_load() {
    let (target, written) = flushed(Metric::L2, &random_vectors(5, 50, 4)).await;
    let path = target.folder.clone().join(GRAPH_FILE);
    let file = FileReader::open(&target.store, &path).await.unwrap();
    let batch = file.read(0..file.rows(), &load::GRAPH_COLUMNS).await.unwrap();
    let partitions = layout::ivf_buffer(&file).await.unwrap();
    let mut columns = batch.columns().to_vec();
    columns[1] =
        Arc::new(ListArray::from_iter_primitive::<UInt32Type, _, _>((0..file.rows()).map(|_| Some([Some(50)]))));
    let mut writer = FileWriter::create(&target.store, &path, (**file.schema()).clone(), file.version()).await.unwrap();
    writer.write(&RecordBatch::try_new(batch.schema(), columns).unwrap()).await.unwrap();
    writer.add_global_buffer(partitions).await.unwrap();
    writer.finish().await.unwrap();

    let allowed = [RowId(0)].into_iter().collect();
    let error = search(&reopened(&target, written, 1 << 30), &allowed, &[0.0; 4]).await.unwrap_err();
    assert_eq!(error.to_string(), "index/index.idx is damaged: a graph of 50 nodes refers to node 50");
}

#[tokio::test]
async fn a_graph_too_large_for_the_cache_is_walked_on_disk_to_the_same_rows() {
    let (folder, vectors) = (tempfile::tempdir().unwrap(), random_vectors(5, 3000, 70));
    let store = |memory| Store::open(folder.path().to_str().unwrap(), Budget::new(memory)).unwrap();
    let column = column(&vectors);
    let target = IndexTarget { store: store(1 << 30), ..target(Metric::Cosine, &column, 0) };
    let written = build(&target, &Source(column)).await.unwrap();
    let cached = reopened(&target, written, 1 << 30);
    let (folder, metadata) = (cached.folder.clone(), cached.metadata.clone());
    // The codes alone take 384 kB.
    let on_disk = Arc::new(StoredIndex { store: store(360_000), folder, metadata });

    for (step, method) in [(1, Method::Graph), (50, Method::Scan)] {
        let allowed: RowSet = (0..3000).step_by(step).map(address).collect();
        let mut methods = Vec::new();
        for query in random_vectors(6, 10, 70) {
            let found = search(&on_disk, &allowed, &query).await.unwrap();
            assert_eq!(found, search(&cached, &allowed, &query).await.unwrap());
            methods.push(found.1);
        }
        assert!(methods.contains(&method), "{methods:?}");
    }
}

#[tokio::test]
async fn a_walk_that_meets_a_damaged_copy_leaves_no_trace_in_the_answer() {
    let (folder, column) = (tempfile::tempdir().unwrap(), column(&random_vectors(5, 3000, 70)));
    let target = target(Metric::Cosine, &column, 1 << 30);
    let uncopied = reopened(&target, build(&target, &Source(column)).await.unwrap(), 360_000);
    let options = DiskOptions { folder: Some(folder.path().into()), bytes: None };
    let store = Store::new(target.store.objects().clone(), Budget::new(360_000));
    let store = store.with_disk_cache(options).await.unwrap();
    // What is put is copied.
    let path = target.folder.clone().join(layout::VECTOR_FILE);
    store.put(&path, store.get(&path).await.unwrap().unwrap()).await.unwrap();
    // It is the only file there until a search has others fetched.
    let mut copy = folder.path().to_owned();
    while copy.is_dir() {
        copy = copy.read_dir().unwrap().next().unwrap().unwrap().path();
    }
    let copied = Arc::new(StoredIndex { store, folder: target.folder.clone(), metadata: uncopied.metadata.clone() });
    let (allowed, query): (RowSet, _) = ((0..3000).map(address).collect(), &random_vectors(6, 1, 70)[0]);
    assert_eq!(search(&copied, &allowed, query).await.unwrap().1, Method::Graph);

    let mut bytes = std::fs::read(&copy).unwrap();
    bytes[100_000..150_000].fill(0);
    std::fs::write(&copy, bytes).unwrap();
    let found = search(&copied, &allowed, query).await.unwrap();
    assert_eq!(found, search(&uncopied, &allowed, query).await.unwrap());
}
