//! The table `docs`, written and read as plain Rust values.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{Float32Type, Int64Type};
use pennon::error::Result;
use pennon::format::wal::Origin;
use pennon::maintenance::Report;
use pennon::schema::{IndexKind, Metric, TextOptions};
use pennon::shard::{Sequence, Shard, ShardStatus};
use pennon::table::{Change, Definition, Job, Pending, Table};

use super::{Node, Snapshot, get};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Row {
    pub id: i64,
    pub price: Option<i64>,
    pub text: Option<String>,
    pub vector: Option<[f32; 2]>,
}

/// A row at `[id, 0]`, priced at its id.
pub fn row(id: i64, text: &str) -> Row {
    Row { id, price: Some(id), text: Some(text.into()), vector: Some([id as f32, 0.0]) }
}

pub fn rows(ids: impl IntoIterator<Item = i64>, text: &str) -> Vec<Row> {
    ids.into_iter().map(|id| row(id, text)).collect()
}

pub fn ids(hits: &[(i64, f32)]) -> Vec<i64> {
    hits.iter().map(|(id, _)| *id).collect()
}

impl Row {
    pub fn at(self, x: f32, y: f32) -> Self {
        Self { vector: Some([x, y]), ..self }
    }

    pub fn batch(rows: &[Self]) -> RecordBatch {
        let vectors = rows.iter().map(|row| row.vector.map(|vector| vector.map(Some)));
        let columns: [(_, ArrayRef, _); 4] = [
            ("id", Arc::new(Int64Array::from_iter_values(rows.iter().map(|row| row.id))), false),
            ("price", Arc::new(Int64Array::from_iter(rows.iter().map(|row| row.price))), true),
            ("text", Arc::new(StringArray::from_iter(rows.iter().map(|row| row.text.as_deref()))), true),
            ("vector", Arc::new(FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(vectors, 2)), true),
        ];
        RecordBatch::try_from_iter_with_nullable(columns).unwrap()
    }

    pub fn all_of(batch: &RecordBatch) -> Vec<Self> {
        let [id, price] = ["id", "price"].map(|name| batch[name].as_primitive::<Int64Type>());
        let (text, vector) = (batch["text"].as_string::<i32>(), batch["vector"].as_fixed_size_list());
        let components = vector.values().as_primitive::<Float32Type>();
        let row = |at| Self {
            id: id.value(at),
            price: price.is_valid(at).then(|| price.value(at)),
            text: text.is_valid(at).then(|| text.value(at).into()),
            vector: vector.is_valid(at).then(|| [components.value(2 * at), components.value(2 * at + 1)]),
        };
        (0..batch.num_rows()).map(row).collect()
    }
}

pub fn definition() -> Definition {
    Definition {
        columns: Row::batch(&[]).schema(),
        key: vec!["id".into()],
        indexes: vec![
            ("vector".into(), IndexKind::Vector(Metric::L2)),
            ("text".into(), IndexKind::Text(TextOptions::default())),
            ("price".into(), IndexKind::BTree),
        ],
        shards: 1,
        shard_by: None,
        sequence: None,
        options: Default::default(),
    }
}

pub fn keys(ids: &[i64]) -> RecordBatch {
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from(ids.to_vec())) as ArrayRef)]).unwrap()
}

/// Methods that return no `Result` fail the test on an error.
pub struct Docs {
    pub node: Node,
    pub table: Arc<Table>,
}

impl Docs {
    pub async fn submit(&self, change: Change, sequence: &Sequence, patience: Duration) -> Result<Pending> {
        self.table.submit(self.table.route(change)?, Origin::default(), sequence, patience).await
    }

    /// Queues rows without waiting for their acknowledgement.
    pub async fn send(&self, rows: &[Row], sequence: &Sequence) -> Result<Pending> {
        self.submit(Change::Upsert(Row::batch(rows)), sequence, PATIENCE).await
    }

    pub async fn try_upsert(&self, rows: &[Row]) -> Result<usize> {
        Ok(self.send(rows, &Sequence::default()).await?.wait().await?.applied)
    }

    pub async fn upsert(&self, rows: &[Row]) {
        assert_eq!(self.try_upsert(rows).await.unwrap(), rows.len());
    }

    pub async fn delete(&self, ids: &[i64]) {
        self.submit(Change::Delete(keys(ids)), &Sequence::default(), PATIENCE).await.unwrap().wait().await.unwrap();
    }

    pub async fn try_get(&self, ids: &[i64]) -> Result<Vec<Row>> {
        get(&self.table, ids).await
    }

    pub async fn get(&self, ids: &[i64]) -> Vec<Row> {
        self.try_get(ids).await.unwrap()
    }

    pub async fn snapshot(&self) -> Snapshot {
        Snapshot::of(&self.table).await.unwrap()
    }

    /// In the order of their ids.
    pub async fn scan(&self, filter: Option<&str>) -> Vec<Row> {
        self.snapshot().await.scan(filter).await.unwrap()
    }

    pub async fn ids_where(&self, filter: &str) -> Vec<i64> {
        self.scan(Some(filter)).await.iter().map(|row| row.id).collect()
    }

    pub async fn count(&self, filter: Option<&str>) -> usize {
        self.snapshot().await.count(filter).await.unwrap()
    }

    /// Ids and distances.
    pub async fn nearest(&self, vector: [f32; 2], limit: usize, filter: Option<&str>) -> Vec<(i64, f32)> {
        self.snapshot().await.nearest(vector, limit, filter).await.unwrap()
    }

    /// Ids and scores.
    pub async fn matching(&self, words: &str, limit: usize, filter: Option<&str>) -> Vec<(i64, f32)> {
        self.snapshot().await.matching(words, limit, filter).await.unwrap()
    }

    pub async fn run(&self, job: Job) -> Report {
        self.table.start(job).finish().await.unwrap()
    }

    /// Rewrites the base table, and removes everything that nothing needs.
    pub async fn optimize(&self) -> Report {
        self.run(Job::Optimize { older_than: Some(Duration::ZERO), retention: None }).await
    }

    /// The first shard.
    pub async fn reshard(&mut self, shards: u32) {
        self.table = self.node.catalog.reshard("docs", shards, None).await.unwrap();
    }

    pub fn shard(&self) -> &Arc<Shard> {
        &self.table.shards().shards()[0]
    }

    pub fn status(&self) -> ShardStatus {
        self.shard().status()
    }
}
