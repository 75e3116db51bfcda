//! `pennon demo`: a tour of the node that checks each thing it shows.

mod node;
mod notes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Int32Type, Int64Type};
use futures::TryStreamExt;
use pennon_client::proto::index::Kind;
use pennon_client::proto::{
    BTreeIndex, Columns, CreateTableRequest, Filter, Index, ScanRequest, SearchRequest, TextIndex, TextQuery,
    VectorIndex, VectorQuery,
};
use pennon_client::{Client, Write, Writer, encode_schema};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::output::{Output, grouped, progress};
use node::Node;
use notes::{DIMENSIONS, note};

const TABLE: &str = "notes";
const BATCH_ROWS: i64 = 500;
/// The stream ends at either bound, so that it is short on a slow machine and small on a fast one.
const STREAM_TIME: Duration = Duration::from_secs(3);
const MAX_ROWS: i64 = 200_000;
/// The node is killed while these are arriving.
const LATE_IDS: Range<i64> = MAX_ROWS..MAX_ROWS + 24 * BATCH_ROWS;
const TIMED_QUERIES: i64 = 50;

pub async fn run(out: Output) -> Result<()> {
    // Listening starts before there is anything to clean up.
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    let mut node = Node::new()?;
    let outcome = tokio::select! {
        biased;
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("interrupted")),
        _ = hangup.recv() => Err(anyhow!("interrupted")),
        outcome = tour(&mut node, out) => outcome,
    };
    node.kill().await?;
    outcome
}

async fn tour(node: &mut Node, out: Output) -> Result<()> {
    let mut demo = Demo { client: node.start().await?, out, acknowledged: BTreeMap::new() };
    let store = node.store().display().to_string();
    demo.say("start", format!("Started a node on {store}, which is removed at the end."), json!({ "store": store }))?;
    demo.stream().await?;
    demo.rewrite().await?;
    demo.search().await?;
    demo.crash(node).await?;
    demo.check().await
}

struct Demo {
    client: Client,
    out: Output,
    /// The revision of each row that must be in the table.
    acknowledged: BTreeMap<i64, i32>,
}

impl Demo {
    fn say(&mut self, step: &str, text: impl AsRef<str>, mut figures: Value) -> Result<()> {
        figures["step"] = step.into();
        self.out.result(text.as_ref(), figures)
    }

    async fn stream(&mut self) -> Result<()> {
        let index = |column: &str, kind| Index { column: column.into(), kind: Some(kind) };
        let indexes = vec![
            index("vector", Kind::Vector(VectorIndex { metric: "cosine".into() })),
            index("text", Kind::Text(TextIndex::default())),
            index("stars", Kind::Btree(BTreeIndex {})),
        ];
        let schema = encode_schema(notes::rows(&[]).schema_ref())?;
        let request =
            CreateTableRequest { table: TABLE.into(), schema, key: vec!["id".into()], indexes, ..Default::default() };
        self.client.stub().create_table(request).await?;

        let started = Instant::now();
        let mut writer = self.client.writer(TABLE);
        let mut rows = 0;
        while rows == 0 || rows < MAX_ROWS && started.elapsed() < STREAM_TIME {
            send(&mut writer, rows..rows + BATCH_ROWS, 1).await?;
            rows += BATCH_ROWS;
        }
        writer.wait().await?;
        let seconds = started.elapsed().as_secs_f64();
        self.acknowledged.extend((0..rows).map(|id| (id, 1)));
        let text = format!(
            "\n1. Streamed {} notes with {DIMENSIONS}-dimensional vectors into a vector, a text and a BTree index.\n   \
             All were on disk and searchable after {seconds:.2} s: {} rows a second.",
            grouped(rows as u64),
            grouped((rows as f64 / seconds) as u64),
        );
        self.say("stream", text, json!({ "rows": rows, "seconds": seconds }))
    }

    async fn rewrite(&mut self) -> Result<()> {
        let rows = self.acknowledged.len() as i64;
        let (rewritten, deleted) = ((0..rows).step_by(10), (5..rows).step_by(20));
        let started = Instant::now();
        let mut writer = self.client.writer(TABLE);
        send(&mut writer, rewritten.clone(), 2).await?;
        writer.send(Write::delete(notes::keys(deleted.clone()))).await?;
        writer.wait().await?;
        let seconds = started.elapsed().as_secs_f64();
        self.acknowledged.extend(rewritten.clone().map(|id| (id, 2)));
        deleted.clone().for_each(|id| _ = self.acknowledged.remove(&id));

        // Each of these vectors would be its own nearest neighbour, if its row were still found.
        for id in rewritten.clone().take(20).chain(deleted.clone().take(20)) {
            self.find(by_vector(id)).await?;
        }
        let [rewritten, deleted] = [rewritten, deleted].map(|ids| ids.count() as u64);
        let text = format!(
            "\n2. Rewrote {} of them and deleted {} in {seconds:.2} s. Searches for 40 of the old rows find none.",
            grouped(rewritten),
            grouped(deleted),
        );
        self.say("rewrite", text, json!({ "rewritten": rewritten, "deleted": deleted, "seconds": seconds }))
    }

    async fn search(&mut self) -> Result<()> {
        // Rows from beyond the table make queries that are near many rows and equal to none.
        let query = |number: i64| by_vector(LATE_IDS.end + number);
        let words = |number: i64| by_words(&note(LATE_IDS.end + number, 1).text);
        let well_rated = Some(Filter::from("stars > 95"));
        let hybrid = |number| SearchRequest { text: words(number).text, filter: well_rated.clone(), ..query(number) };

        let example = note(LATE_IDS.end, 1).text;
        self.say(
            "search",
            "\n3. Searched at once, without asking for a flush or an index build.",
            json!({ "example": example }),
        )?;
        self.show("vector", &format!("Near the vector of \"{example}\""), &query).await?;
        self.show("text", "With that sentence's words", &words).await?;
        self.show("hybrid", "With both, where stars > 95", &hybrid).await?;

        let mut found = 0;
        for number in 0..TIMED_QUERIES {
            let mut exact = query(number);
            exact.vector.get_or_insert_default().exact = true;
            let (truth, answer) = (self.find(exact).await?, self.find(query(number)).await?);
            found += ids(&answer).iter().filter(|id| ids(&truth).contains(id)).count();
        }
        let recall = found as f64 / (10 * TIMED_QUERIES) as f64;
        let text = format!(
            "\n   The vector index found {:.1}% of the ten nearest rows that an exact search finds.",
            100.0 * recall
        );
        self.say("recall", text, json!({ "recall": recall }))
    }

    /// Times some searches of one kind, and prints the best rows of the first.
    async fn show(&mut self, step: &str, title: &str, request: &dyn Fn(i64) -> SearchRequest) -> Result<()> {
        let mut times = Vec::new();
        for number in 0..TIMED_QUERIES {
            let (request, started) = (request(number), Instant::now());
            self.find(request).await?;
            times.push(started.elapsed());
        }
        times.sort();
        let median = times[times.len() / 2].as_secs_f64();
        let text = format!("\n   {title} (median of {TIMED_QUERIES} such searches: {:.2} ms)", median * 1e3);
        self.say(step, text, json!({ "median_seconds": median }))?;
        let best = self.find(request(0)).await?.slice(0, 3);
        if self.out.json { Ok(()) } else { self.out.rows(&best) }
    }

    /// Searches, and checks that there are ten rows and that each is the latest of its key.
    async fn find(&self, request: SearchRequest) -> Result<RecordBatch> {
        let rows = self.client.search(request).await?.into_batch().await?;
        ensure!(rows.num_rows() == 10, "a search for ten rows returned {}", rows.num_rows());
        for (id, revision) in revisions(&rows) {
            ensure!(
                self.acknowledged.get(&id) == Some(&revision),
                "a search returned revision {revision} of row {id}, which is stale"
            );
        }
        Ok(rows)
    }

    async fn crash(&mut self, node: &mut Node) -> Result<()> {
        let mut writer = self.client.writer(TABLE);
        send(&mut writer, LATE_IDS, 1).await?;
        node.kill().await?;
        // Whether this fails depends on how far the node got. It collects the acknowledgements that were sent.
        let acknowledged = writer.wait().await.map_or(writer.acknowledged().rows, |outcome| outcome.rows);
        let sent = LATE_IDS.count() as u64;
        self.acknowledged.extend(LATE_IDS.take(acknowledged as usize).map(|id| (id, 1)));

        let started = Instant::now();
        self.client = node.start().await?;
        let last = LATE_IDS.start + acknowledged as i64 - 1;
        let nearest = self.client.search(by_vector(last)).await?.into_batch().await?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(nearest.num_rows() == 10, "the first search after the restart returned {} rows", nearest.num_rows());
        let text = format!(
            "\n4. Sent {} more, and killed the node with SIGKILL when it had acknowledged {}.\n   \
             A new node answered its first search {seconds:.2} s after it was started.",
            grouped(sent),
            grouped(acknowledged),
        );
        self.say("crash", text, json!({ "sent": sent, "acknowledged": acknowledged, "restart_seconds": seconds }))
    }

    async fn check(&mut self) -> Result<()> {
        let mut rows = self.client.scan(ScanRequest { table: TABLE.into(), ..Default::default() }).await?;
        let mut stored = BTreeMap::new();
        while let Some(batch) = rows.try_next().await? {
            let which: Vec<_> = revisions(&batch).collect();
            ensure!(
                batch.columns() == notes::rows(&which).columns(),
                "DATA CHANGED: some rows differ from what was written"
            );
            for (id, revision) in which {
                ensure!(stored.insert(id, revision).is_none(), "DATA CHANGED: row {id} is there twice");
                // A write that was not acknowledged may have been stored.
                ensure!(
                    self.acknowledged.contains_key(&id) || LATE_IDS.contains(&id),
                    "DATA CHANGED: deleted row {id} is back"
                );
            }
        }
        let lost = self.acknowledged.iter().filter(|(id, revision)| stored.get(id) != Some(revision)).count();
        ensure!(lost == 0, "DATA LOST: {lost} acknowledged rows are missing or stale");
        let rows = self.acknowledged.len() as u64;
        let text = format!(
            "\n5. Read the table back. All {} acknowledged rows are as last written, and no deleted row is back.\n\n\
             Nothing was lost. To keep tables of your own, run `pennon serve`, and see `pennon --help`.",
            grouped(rows),
        );
        self.say("check", text, json!({ "rows": rows, "lost": lost }))
    }
}

async fn send(writer: &mut Writer, ids: impl Iterator<Item = i64>, revision: i32) -> Result<()> {
    for batch in ids.map(|id| (id, revision)).collect::<Vec<_>>().chunks(BATCH_ROWS as usize) {
        writer.send(Write::upsert(notes::rows(batch))).await?;
        progress(format!("{} rows acknowledged", grouped(writer.acknowledged().rows)));
    }
    Ok(())
}

fn request() -> SearchRequest {
    let names = ["id", "revision", "text", "stars"].map(String::from).into();
    SearchRequest { table: TABLE.into(), columns: Some(Columns { names }), ..Default::default() }
}

fn by_vector(id: i64) -> SearchRequest {
    SearchRequest { vector: Some(VectorQuery { values: note(id, 1).vector.into(), ..Default::default() }), ..request() }
}

fn by_words(words: &str) -> SearchRequest {
    SearchRequest { text: Some(TextQuery { query: words.into(), ..Default::default() }), ..request() }
}

fn ids(rows: &RecordBatch) -> &[i64] {
    rows["id"].as_primitive::<Int64Type>().values()
}

fn revisions(rows: &RecordBatch) -> impl Iterator<Item = (i64, i32)> {
    ids(rows).iter().copied().zip(rows["revision"].as_primitive::<Int32Type>().values().iter().copied())
}
