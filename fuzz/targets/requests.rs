//! What clients send. No request here can name a store or a file, so the node stays in memory.

use std::sync::LazyLock;

use arrow::ipc::CompressionType;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use parking_lot::Mutex;
use pennon_client::proto::{self, write_request::Change};
use prost::Message;

use super::node::{self, Node, TABLE};

const METHODS: [&str; 6] = ["Get", "Scan", "Count", "Search", "Write", "CreateTable"];
/// In place of a method's number: the rest of the input is a filter, or rows, with no message to keep well formed.
const FILTER: u8 = 6;
const ROWS: u8 = 7;
/// From this number on, the rest is JSON for one of the REST operations.
const REST: u8 = 8;
const OPERATIONS: [(&str, &str); 5] = [
    ("query", r#"{"vector": {"single_vector": [1, 2, 3, 4, 5, 6, 7, 8]}, "k": 3, "offset": 1, "filter": "id > 2"}"#),
    ("query", r#"{"vector": [], "k": 3, "columns": ["id"], "full_text_query": {"columns": ["text"], "query": "fox"}}"#),
    ("count_rows", r#"{"predicate": "price < 9", "version": 1}"#),
    ("update", r#"{"predicate": "id = 2", "updates": [["price", "price + 1"]]}"#),
    ("delete", r#"{"predicate": "id = 2"}"#),
];

const FILTERS: [&str; 8] = [
    "price BETWEEN 3 AND 40 AND NOT (id IN (1, 2, 3) OR price IS NULL)",
    r"text LIKE 'the%w\_' OR text ILIKE '%FOX%' OR regexp_match(text, 'w[0-4]+$')",
    "array_has_any(tags, ['a', 'c']) AND place.x >= 1.5e0",
    "added < timestamp '1970-01-01 00:00:30' OR added >= date '1970-01-02'",
    "price % 2 + length(lower(text)) - id / 3 > abs(2 * 3 - 1)",
    "CAST(price AS string) || 'x' = `text` AND coalesce(price, 0) <> decimal(5, 2) '1.25'",
    "date_part('year', added) = 1970 AND left(text, 3) != 'he ' AND tags[1] = 'a'",
    "(price > 1) IS NOT TRUE AND vector IS NOT NULL AND id NOT BETWEEN -1 AND 1e1",
];

/// Kept from one input to the next, until one changes the table.
static NODE: LazyLock<Mutex<Node>> = LazyLock::new(|| Node::new().into());

fn call(method: &str, message: &[u8]) -> bool {
    let mut node = NODE.lock();
    let is_accepted = node.grpc(method, message).is_ok();
    if is_accepted && method == "Write" {
        // Rows that were acknowledged must be readable, and fit to be flushed.
        assert!(node.reads_all() && node.run("Flush").is_ok());
    }
    if is_accepted && ["Write", "CreateTable"].contains(&method) {
        *node = Node::new();
    }
    is_accepted
}

fn post(operation: &str, json: &[u8]) -> bool {
    let mut node = NODE.lock();
    let (head, body, _) = node.post(&format!("/v1/table/{TABLE}/{operation}"), "application/json", json.to_vec());
    assert_ne!(head.status, http::StatusCode::INTERNAL_SERVER_ERROR, "{body:?}");
    if head.status.is_success() && ["update", "delete"].contains(&operation) {
        *node = Node::new();
    }
    head.status.is_success()
}

/// The first byte of an input says which call the rest is for.
pub fn request_seeds() -> Vec<Vec<u8>> {
    let compressed = |codec| {
        let (rows, options) = (node::row_batch(1..3), IpcWriteOptions::default().try_with_compression(codec).unwrap());
        let mut stream = StreamWriter::try_new_with_options(vec![ROWS], &rows.schema(), options).unwrap();
        stream.write(&rows).unwrap();
        stream.into_inner().unwrap()
    };
    let filter = Some(proto::Filter { sql: "id = $id".into(), parameters: node::keys(&[2]) });
    let mut calls = node::reads();
    calls.extend([
        ("Count", proto::CountRequest { table: TABLE.into(), filter, explain: true, at: None }.encode_to_vec()),
        ("Write", node::write(Change::Upsert(node::rows(1..3))).encode_to_vec()),
        ("Write", node::write(Change::Delete(node::keys(&[2]))).encode_to_vec()),
        (
            "Write",
            proto::WriteRequest { producer: "p".into(), number: 2, ..node::write(Change::Patch(node::keys(&[2]))) }
                .encode_to_vec(),
        ),
        ("Write", node::write(Change::DeleteWhere(node::filter("price < 9").unwrap())).encode_to_vec()),
        ("CreateTable", node::definition("other").encode_to_vec()),
    ]);
    let number = |method: &str| METHODS.iter().position(|&known| known == method).unwrap() as u8;
    (calls.into_iter().map(|(method, message)| [vec![number(method)], message].concat()))
        .chain(FILTERS.map(|sql| [&[FILTER], sql.as_bytes()].concat()))
        .chain([None, Some(CompressionType::ZSTD), Some(CompressionType::LZ4_FRAME)].map(compressed))
        .chain((REST..).zip(OPERATIONS).map(|(which, (_, json))| [&[which], json.as_bytes()].concat()))
        .collect()
}

pub fn request(input: &[u8]) -> bool {
    let Some((&which, body)) = input.split_first() else { return false };
    match (which, METHODS.get(usize::from(which))) {
        (FILTER, _) => {
            let filter = node::filter(&String::from_utf8_lossy(body));
            call("Count", &proto::CountRequest { table: TABLE.into(), filter, ..Default::default() }.encode_to_vec())
        }
        (ROWS, _) => call("Write", &node::write(Change::Upsert(body.to_vec().into())).encode_to_vec()),
        (REST.., _) => OPERATIONS.get(usize::from(which - REST)).is_some_and(|(operation, _)| post(operation, body)),
        (_, Some(&"CreateTable")) => proto::CreateTableRequest::decode(body).is_ok_and(|asked| {
            let proto::CreateTableRequest { schema, key, indexes, shard_by, sequence, .. } = asked;
            let known =
                proto::CreateTableRequest { schema, key, indexes, shard_by, sequence, ..node::definition("other") };
            call("CreateTable", &known.encode_to_vec())
        }),
        (_, method) => method.is_some_and(|method| call(method, body)),
    }
}

pub fn text_seeds() -> Vec<Vec<u8>> {
    ["quick fox", r#"w3 "the quick fox" w4"#, "«quick w1» “fox", "Ünïcödé 狐 🦊 running o'clock"]
        .map(Vec::<u8>::from)
        .into()
}

/// Every string is a query.
pub fn text(input: &[u8]) -> bool {
    let Ok(query) = str::from_utf8(input) else { return false };
    let text = proto::TextQuery { query: query.into(), all_words: query.len() % 2 == 0, ..Default::default() };
    let search = proto::SearchRequest { table: TABLE.into(), text: Some(text), ..Default::default() };
    assert!(call("Search", &search.encode_to_vec()));
    true
}

/// An input is two lines: where to start, and where to end.
pub fn cursor_seeds() -> Vec<Vec<u8>> {
    let reply = NODE.lock().grpc("Cursors", &proto::CursorsRequest { table: TABLE.into() }.encode_to_vec()).unwrap();
    let proto::CursorsResponse { earliest, latest } = Message::decode(&reply[0][..]).unwrap();
    [format!("{earliest}\n{latest}"), format!("{latest}\n{latest}")].map(String::into_bytes).into()
}

pub fn cursor(input: &[u8]) -> bool {
    // With no end, the call would rightly wait for more changes.
    let cursors = str::from_utf8(input).ok().and_then(|text| text.split_once('\n'));
    let Some((after, until)) = cursors.filter(|(_, until)| !until.is_empty()) else { return false };
    let (after, until, snapshot) = (after.into(), until.into(), after == until);
    call(
        "Changes",
        &proto::ChangesRequest { table: TABLE.into(), after, until, snapshot, ..Default::default() }.encode_to_vec(),
    )
}
