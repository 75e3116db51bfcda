//! The Rust client against the real binary, through a proxy that loses replies.

use std::ops::Range;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::Int64Type;
use futures::future::try_join_all;
use pennon_client::proto::{ChangesRequest, CountRequest, CreateTableRequest, ScanRequest, StreamSettings};
use pennon_client::{Client, Code, Options, Write, encode_schema};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Whole,
    /// Requests reach the node, and its replies do not come back.
    Deaf,
    Cut,
}

struct Setup {
    direct: Client,
    proxied: Client,
    link: watch::Sender<Link>,
    // Declared before its folder, so that it is killed first.
    _node: Child,
    _folder: TempDir,
}

async fn start(folder: &TempDir) -> (Child, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pennon"));
    command.args(["serve", "--listen", "127.0.0.1:0", "--store"]).arg(folder.path()).env_clear();
    let mut node = command.stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let ready = BufReader::new(node.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    (node, ready.split(' ').nth(2).unwrap().to_owned())
}

impl Setup {
    async fn new(key: &[&str], retry_for: Duration) -> Self {
        let folder = TempDir::new().unwrap();
        let (node, address) = start(&folder).await;
        let options = Options { retry_for, ..Options::default() };
        let direct = Client::connect_with(&address, options.clone()).await.unwrap();
        let (proxy, link) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), watch::Sender::new(Link::Whole));
        let proxy_address = proxy.local_addr().unwrap().to_string();
        tokio::spawn(relay(proxy, address, link.subscribe()));
        let proxied = Client::connect_with(&proxy_address, options).await.unwrap();

        let table = CreateTableRequest {
            table: "t".into(),
            schema: encode_schema(rows(0..0).schema_ref()).unwrap(),
            key: key.iter().map(|&column| column.into()).collect(),
            settings: Some(StreamSettings { feed_seconds: (!key.is_empty()).then_some(60.0), ..Default::default() }),
            ..Default::default()
        };
        proxied.stub().create_table(table).await.unwrap();
        Self { direct, proxied, link, _node: node, _folder: folder }
    }

    async fn ids(&self) -> Vec<i64> {
        let rows = self.direct.scan(ScanRequest { table: "t".into(), ..Default::default() }).await.unwrap();
        let mut ids = ids(&rows.into_batch().await.unwrap());
        ids.sort();
        ids
    }

    /// Returns once every connection through the proxy has ended.
    async fn cut(&self) {
        self.link.send_replace(Link::Cut);
        while self.link.receiver_count() > 1 {
            tokio::task::yield_now().await;
        }
    }
}

async fn relay(proxy: TcpListener, node: String, link: watch::Receiver<Link>) {
    loop {
        let (mut near, mut far) = (proxy.accept().await.unwrap().0, TcpStream::connect(&node).await.unwrap());
        let mut link = link.clone();
        tokio::spawn(async move {
            let ((mut requests, mut to_client), (mut replies, mut to_node)) = (near.split(), far.split());
            let backwards = async {
                tokio::select! {
                    biased;
                    _ = link.wait_for(|link| *link != Link::Whole) => {}
                    _ = copy(&mut replies, &mut to_client) => return,
                }
                _ = link.wait_for(|link| *link == Link::Cut).await;
            };
            tokio::select! {
                biased;
                () = backwards => {}
                _ = copy(&mut requests, &mut to_node) => {}
            }
        });
    }
}

fn rows(ids: Range<i64>) -> RecordBatch {
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef)]).unwrap()
}

fn ids(rows: &RecordBatch) -> Vec<i64> {
    rows["id"].as_primitive::<Int64Type>().values().to_vec()
}

const PATIENT: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_write_whose_acknowledgement_is_lost_is_applied_once() {
    // With no key, a second application would show as a second row.
    let setup = Setup::new(&[], PATIENT).await;
    let mut writer = setup.proxied.writer("t");
    writer.send(Write::upsert(rows(0..2))).await.unwrap();
    writer.wait().await.unwrap();

    setup.link.send_replace(Link::Deaf);
    writer.send(Write::upsert(rows(2..4))).await.unwrap();
    writer.send(Write::upsert(rows(4..6))).await.unwrap();
    while setup.ids().await.len() < 6 {}
    setup.cut().await;
    writer.send(Write::upsert(rows(6..9))).await.unwrap();
    setup.link.send_replace(Link::Whole);

    let outcome = writer.wait().await.unwrap();
    assert_eq!((outcome.duplicates, outcome.applied), (4, 3));
    assert_eq!(setup.ids().await, ids(&rows(0..9)));
}

#[tokio::test]
async fn writes_that_overlap_on_one_client_are_all_applied() {
    let setup = Setup::new(&[], PATIENT).await;
    for round in 0..3 {
        let write = |id| setup.direct.write("t", Write::upsert(rows(id..id + 1)));
        try_join_all((round * 20..(round + 1) * 20).map(write)).await.unwrap();
    }
    assert_eq!(setup.ids().await, ids(&rows(0..60)));
}

#[tokio::test]
async fn a_writer_gives_up_on_a_node_that_stays_away_and_then_takes_nothing() {
    let setup = Setup::new(&["id"], Duration::from_millis(50)).await;
    setup.cut().await;
    let mut writer = setup.proxied.writer("t");
    writer.send(Write::upsert(rows(0..1))).await.unwrap();
    assert_eq!(writer.wait().await.unwrap_err().code(), Code::Unavailable);
    setup.link.send_replace(Link::Whole);
    assert!(writer.send(Write::upsert(rows(1..2))).await.is_err());
    assert!(writer.wait().await.is_err());
}

#[tokio::test]
async fn the_feed_goes_on_after_a_break_with_no_gap_and_no_repeat() {
    let setup = Setup::new(&["id"], PATIENT).await;
    let mut changes = setup.proxied.changes(ChangesRequest { table: "t".into(), ..Default::default() }).await.unwrap();
    let mut seen = Vec::new();
    for id in 0..4 {
        setup.cut().await;
        let written = setup.direct.write("t", Write::upsert(rows(0..id + 1)).if_absent().return_keys()).await.unwrap();
        assert_eq!(written.keys.iter().flat_map(ids).collect::<Vec<_>>(), [id]);
        setup.link.send_replace(Link::Whole);
        while seen.last() != Some(&id) {
            seen.extend(ids(&changes.next().await.unwrap().unwrap().rows));
        }
    }
    assert_eq!(seen, [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_named_producer_that_starts_again_repeats_nothing() {
    let setup = Setup::new(&[], PATIENT).await;
    assert_eq!(setup.direct.last_applied("t", "importer").await.unwrap(), None);
    for (batches, duplicates) in [(2, 0), (5, 2)] {
        let mut producer = setup.direct.producer("t", "importer");
        for id in 0..batches {
            producer.send(10 * id as u64, Write::upsert(rows(id..id + 1))).await.unwrap();
        }
        assert_eq!(producer.wait().await.unwrap().duplicates, duplicates);
    }
    assert_eq!(setup.direct.last_applied("t", "importer").await.unwrap(), Some(40));
    assert_eq!(setup.ids().await, ids(&rows(0..5)));
}

/// The line of a node's metrics that counts the streams that it has taken.
async fn streams_at(address: &str) -> Option<String> {
    let (mut socket, mut reply) = (TcpStream::connect(address).await.unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\nhost: localhost\r\n\r\n").await.unwrap();
    socket.read_to_string(&mut reply).await.unwrap();
    reply.lines().find(|line| line.contains("call_seconds_count") && line.contains("WriteStream")).map(str::to_owned)
}

#[tokio::test]
async fn batches_are_split_among_their_owners_unless_one_might_refuse_its_share() {
    let folder = TempDir::new().unwrap();
    let ((mut first, address), (_second, other)) = (start(&folder).await, start(&folder).await);
    let client = Client::connect_with(&address, Options::default()).await.unwrap();
    let named = |prefix: &str, last: Option<String>| {
        let names = StringArray::from_iter((0..30).map(|row| Some(format!("{prefix}{row}"))).chain([last]));
        RecordBatch::try_from_iter([("id", Arc::new(names) as ArrayRef)]).unwrap()
    };
    let good = named("good", Some("last".into()));
    let (schema, key) = (encode_schema(good.schema_ref()).unwrap(), vec!["id".into()]);
    let table = CreateTableRequest { table: "t".into(), schema, key, shards: Some(4), ..Default::default() };
    client.stub().create_table(table).await.unwrap();

    let write_reaches_both = async || {
        let before = (streams_at(&address).await, streams_at(&other).await);
        assert_eq!(client.write("t", Write::upsert(good.clone())).await.unwrap().rows, 31);
        before.0 != streams_at(&address).await && before.1 != streams_at(&other).await
    };
    tokio::time::timeout(PATIENT, async { while !write_reaches_both().await {} }).await.unwrap();

    for last in [None, Some("x".repeat(5000))] {
        let refusal = client.write("t", Write::upsert(named("bad", last))).await.unwrap_err();
        assert!(refusal.to_string().contains("row 30"), "{refusal}");
    }
    let mut producer = client.producer("t", "job");
    producer.send(7, Write::delete(good.slice(0, 1))).await.unwrap();
    assert_eq!(producer.wait().await.unwrap().applied, 1);

    // It has learned of the other node.
    first.kill().await.unwrap();
    assert_eq!(client.count(CountRequest { table: "t".into(), ..Default::default() }).await.unwrap().rows, 30);
    assert_eq!(client.last_applied("t", "job").await.unwrap(), Some(7));
}
