//! `upsert` and `delete`.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use arrow::array::RecordBatch;
use pennon_client::Writer;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use super::Session;
use super::input::{self, Input, Spelling};
use super::output::{counted, grouped, note, progress};
use crate::schema::TableSchema;

/// Each thread holds a piece of the file, and more threads than this outrun any node.
const MAX_PARSING_THREADS: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon upsert docs part-*.parquet
  zcat rows.jsonl.gz | pennon upsert docs -

Rows are written in order. At a bad row the command stops, with every row before it stored.")]
pub struct Upsert {
    table: String,
    /// Parquet, Arrow, JSON Lines or CSV. `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    spelling: Spelling,
}

/// A piece of a file, parsed.
struct Parsed {
    start: String,
    rows: Option<RecordBatch>,
    error: Option<Error>,
}

/// Why an upload ended early.
enum Stop {
    Input(Error),
    Node(pennon_client::Error),
}

impl Upsert {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        // A mistyped name is found before anything is written.
        for path in self.files.iter().filter(|path| !input::is_stdin(path)) {
            ensure!(
                !path.metadata().with_context(|| input::name(path))?.is_dir(),
                "{} is a folder; name its files",
                path.display()
            );
        }
        let started = Instant::now();
        let schema = session.schema(&self.table).await?;
        let mut upload = Upload { writer: session.client.writer(&self.table).await?, sent: 0, starts: VecDeque::new() };
        let mut outcome = Ok(());
        for path in self.files {
            outcome = upload.file(path, &schema, self.spelling).await;
            if outcome.is_err() {
                break;
            }
        }
        if !matches!(outcome, Err(Stop::Node(_))) {
            outcome = upload.writer.wait().await.map_err(Stop::Node).and(outcome);
        }

        let (rows, seconds) = (upload.writer.acknowledged(), started.elapsed().as_secs_f64());
        match outcome {
            Ok(()) => {
                let text = format!("upserted {} in {seconds:.2} s", counted(rows, "row"));
                session.out.result(text, json!({ "rows": rows, "seconds": seconds }))
            }
            Err(Stop::Input(error)) => {
                note(format!("stopped after writing {}", counted(rows, "row")));
                Err(error)
            }
            Err(Stop::Node(error)) => {
                note(format!("stopped after writing {}; some later ones may be stored too", counted(rows, "row")));
                let start = upload.starts.iter().rfind(|(rows_before, _)| *rows_before <= rows);
                Err(Error::new(error)
                    .context(format!("in the batch from {}", start.map_or("the start", |(_, start)| start))))
            }
        }
    }
}

struct Upload {
    writer: Writer,
    sent: u64,
    /// For each batch that may yet fail, the rows sent before it and where it starts.
    starts: VecDeque<(u64, String)>,
}

impl Upload {
    async fn file(&mut self, path: PathBuf, schema: &Arc<TableSchema>, spelling: Spelling) -> Result<(), Stop> {
        let name = input::name(&path);
        let in_file = |error: Error| Stop::Input(error.context(name.clone()));
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_PARSING_THREADS);
        let (parsing, mut pieces) = mpsc::channel(threads);
        let schema = schema.clone();
        let reader = spawn_blocking(move || read(&path, &schema, spelling, &parsing));

        while let Some(piece) = pieces.recv().await {
            let Parsed { start, rows, error } = piece.await.map_err(|error| in_file(error.into()))?;
            if let Some(rows) = rows.filter(|rows| rows.num_rows() > 0) {
                self.send(&rows, format!("{name}, {start}")).await.map_err(Stop::Node)?;
            }
            error.map_or(Ok(()), |error| Err(in_file(error)))?;
        }
        reader.await.unwrap_or_else(|error| Err(error.into())).map_err(in_file)
    }

    async fn send(&mut self, rows: &RecordBatch, start: String) -> pennon_client::Result<()> {
        while self.starts.get(1).is_some_and(|(rows_before, _)| *rows_before <= self.writer.acknowledged()) {
            self.starts.pop_front();
        }
        self.starts.push_back((self.sent, start));
        self.sent += rows.num_rows() as u64;
        self.writer.upsert(rows).await?;
        progress(format!("{} rows sent", grouped(self.sent)));
        Ok(())
    }
}

/// Cuts a file into pieces, and starts parsing each. The channel keeps their order and bounds their number.
fn read(
    path: &Path,
    schema: &Arc<TableSchema>,
    spelling: Spelling,
    parsing: &mpsc::Sender<JoinHandle<Parsed>>,
) -> Result<()> {
    for piece in Input::open(path)?.pieces(schema, spelling)? {
        let (piece, schema) = (piece?, schema.clone());
        let parse = move || {
            let (rows, error) = input::load(piece.as_ref(), &schema);
            Parsed { start: piece.place(0), rows, error }
        };
        if parsing.blocking_send(spawn_blocking(parse)).is_err() {
            break;
        }
    }
    Ok(())
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon delete docs a17 a18\n  pennon delete chunks a.pdf,0")]
pub struct Delete {
    table: String,
    /// A key of several columns is written as a row of CSV. A missing key is no error
    #[arg(required = true, value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
}

impl Delete {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let keys = session.keys(&self.table, &self.keys).await?;
        session.client.delete(&self.table, &keys).await?;
        let count = keys.num_rows() as u64;
        session.out.result(format!("deleted {}", counted(count, "key")), json!({ "keys": count }))
    }
}
