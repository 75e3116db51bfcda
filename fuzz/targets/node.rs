//! A node in memory, called as a client would call it, and the small table that every target starts from.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use axum::body::Body;
use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use object_store::memory::InMemory;
use pennon::budget::Budget;
use pennon::runtime::Runtimes;
use pennon::server::Direct;
use pennon::shard::Settings;
use pennon::store::Store;
use pennon::table::Catalog;
use pennon_client::encode_rows;
use pennon_client::proto::{self, index::Kind, write_request::Change};
use prost::Message;
use serde_json::json;
use tokio::runtime::{Builder, Runtime};
use tonic::{Code, Status};

pub const TABLE: &str = "docs";
const MEMORY: usize = 256 << 20;

static HANDLERS: LazyLock<Direct> = LazyLock::new(|| futures::executor::block_on(Direct::new()).unwrap());

/// Has rows in the base table, a generation and the WAL, which replace and delete each other.
pub static SAMPLE: LazyLock<Arc<InMemory>> = LazyLock::new(|| {
    let objects = Arc::new(InMemory::new());
    let node = Node::on(objects.clone());
    node.grpc("CreateTable", &definition(TABLE).encode_to_vec()).unwrap();
    for (first, job) in [(0, Some("Compact")), (30, Some("Flush")), (60, None)] {
        for change in [Change::Upsert(rows(first..first + 36)), Change::Delete(keys(&[first + 1]))] {
            let producer = format!("{first} {}", matches!(change, Change::Delete(_)));
            node.grpc("Write", &proto::WriteRequest { producer, ..write(change) }.encode_to_vec()).unwrap();
        }
        if let Some(job) = job {
            node.run(job).unwrap();
        }
    }
    node.runtime.block_on(node.catalog.close());
    objects
});

pub struct Node {
    pub catalog: Arc<Catalog>,
    pub runtime: Runtime,
}

impl Node {
    /// On a copy of `SAMPLE`.
    pub fn new() -> Self {
        Self::on(Arc::new(SAMPLE.fork()))
    }

    fn on(objects: Arc<InMemory>) -> Self {
        let (runtime, budget) = (Builder::new_current_thread().enable_time().build().unwrap(), Budget::new(MEMORY));
        let settings = Settings { lease: Duration::from_millis(1), ..Settings::new(&budget).without_maintenance() };
        let catalog =
            runtime.block_on(async { Catalog::new(Store::new(objects, budget), settings, Runtimes::current()) });
        Self { catalog, runtime }
    }

    pub fn store(&self) -> &Store {
        self.catalog.store()
    }

    /// The messages of the reply, or the refusal.
    pub fn grpc(&self, method: &str, message: &[u8]) -> Result<Vec<Bytes>, Status> {
        let body = [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat();
        let (head, mut body, trailers) = self.post(&format!("/pennon.v1.Pennon/{method}"), "application/grpc", body);
        let status = Status::from_header_map(trailers.as_ref().unwrap_or(&head.headers)).expect("a reply has a status");
        let is_ours = !status.message().starts_with("failed to decode Protobuf");
        assert!(!(is_ours && matches!(status.code(), Code::Internal | Code::Unknown)), "{method}: {status}");
        let mut messages = Vec::new();
        while body.try_get_u8().is_ok() {
            let len = body.get_u32();
            messages.push(body.split_to(len as usize));
        }
        if status.code() == Code::Ok { Ok(messages) } else { Err(status) }
    }

    pub fn post(
        &self,
        path: &str,
        kind: &str,
        body: Vec<u8>,
    ) -> (http::response::Parts, Bytes, Option<http::HeaderMap>) {
        let (handlers, request) = (&*HANDLERS, http::Request::post(path).header("content-type", kind));
        self.runtime.block_on(async {
            let (head, body) =
                handlers.answer(&self.catalog, request.body(Body::from(body)).unwrap()).await.into_parts();
            let body = body.collect().await.unwrap();
            let trailers = body.trailers().cloned();
            (head, body.to_bytes(), trailers)
        })
    }

    pub fn run(&self, job: &str) -> Result<Vec<Bytes>, Status> {
        self.grpc(job, &proto::JobRequest { table: TABLE.into() }.encode_to_vec())
    }

    /// Reads the table in every way, and says whether all of them worked.
    pub fn reads_all(&self) -> bool {
        reads().iter().filter(|(method, message)| self.grpc(method, message).is_err()).count() == 0
    }
}

/// A request for each way of reading, and for each index.
pub fn reads() -> Vec<(&'static str, Vec<u8>)> {
    let table = || TABLE.to_owned();
    let vector = proto::VectorQuery { values: vec![1.0; 8], ..Default::default() };
    let text = proto::TextQuery { query: r#"w7 "quick fox""#.into(), ..Default::default() };
    let search = |vector, text| proto::SearchRequest { table: table(), vector, text, ..Default::default() };
    vec![
        (
            "Get",
            proto::GetRequest { table: table(), keys: keys(&[0, 1, 33, 70]), ..Default::default() }.encode_to_vec(),
        ),
        (
            "Scan",
            proto::ScanRequest { table: table(), filter: filter("price < 50"), ..Default::default() }.encode_to_vec(),
        ),
        ("Search", search(Some(vector), None).encode_to_vec()),
        ("Search", search(None, Some(text)).encode_to_vec()),
    ]
}

pub fn filter(sql: &str) -> Option<proto::Filter> {
    Some(proto::Filter { sql: sql.into(), ..Default::default() })
}

pub fn write(change: Change) -> proto::WriteRequest {
    proto::WriteRequest { table: TABLE.into(), change: Some(change), ..Default::default() }
}

fn schema() -> Schema {
    let item = |data_type| Arc::new(Field::new_list_field(data_type, true));
    Schema::new(vec![
        Field::new("id", DataType::Int64, false),
        Field::new("price", DataType::Int32, true),
        Field::new("text", DataType::Utf8, true),
        Field::new("vector", DataType::FixedSizeList(item(DataType::Float32), 8), true),
        Field::new("tags", DataType::List(item(DataType::Utf8)), true),
        Field::new("added", DataType::Timestamp(TimeUnit::Microsecond, None), true),
        Field::new_struct("place", vec![Field::new("x", DataType::Float64, true)], true),
    ])
}

pub fn definition(table: &str) -> proto::CreateTableRequest {
    let indexes = [
        ("price", Kind::Btree(Default::default())),
        ("text", Kind::Text(Default::default())),
        ("vector", Kind::Vector(Default::default())),
    ];
    let index = |(column, kind): (&str, _)| proto::Index { column: column.into(), kind: Some(kind) };
    proto::CreateTableRequest {
        table: table.into(),
        schema: pennon_client::encode_schema(&schema()).unwrap(),
        key: vec!["id".into()],
        indexes: indexes.map(index).into(),
        settings: Some(proto::StreamSettings { feed_seconds: Some(1e6), ..Default::default() }),
        ..Default::default()
    }
}

fn batch(schema: Schema, rows: Vec<serde_json::Value>) -> RecordBatch {
    let mut decoder = arrow::json::ReaderBuilder::new(Arc::new(schema)).build_decoder().unwrap();
    decoder.serialize(&rows).unwrap();
    decoder.flush().unwrap().unwrap()
}

pub fn row_batch(ids: std::ops::Range<i64>) -> RecordBatch {
    let row = |id: i64| {
        json!({
            "id": id,
            "price": (id % 5 != 0).then_some(id),
            "text": format!("the quick fox w{}", id % 9),
            "vector": (id % 7 != 0).then(|| (1..=8).map(|at| id * at % 11).collect::<Vec<_>>()),
            "tags": vec!["a"; id as usize % 3],
            "added": id * 1_000_000,
            "place": {"x": id},
        })
    };
    batch(schema(), ids.map(row).collect())
}

pub fn rows(ids: std::ops::Range<i64>) -> Bytes {
    encode_rows(&row_batch(ids)).unwrap()
}

pub fn keys(ids: &[i64]) -> Bytes {
    encode_rows(&batch(schema().project(&[0]).unwrap(), ids.iter().map(|id| json!({ "id": id })).collect())).unwrap()
}
