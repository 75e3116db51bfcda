//! Files on their way to a table: read on one thread, parsed on several, and sent in order.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Error, Result};
use arrow::array::RecordBatch;
use pennon_client::{Outcome, Write, Writer};
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_blocking};

use super::input::{Encoded, Input, Source, Spelling, Target};
use super::output::{counted, note, progress_of};
use crate::schema::TableSchema;

/// Each thread holds a piece of a file, and more threads than this outrun any node.
const MAX_PARSING_THREADS: usize = 8;

/// How text files are read.
#[derive(clap::Args, Clone, Copy)]
pub struct Reading {
    #[command(flatten)]
    encoded: Encoded,
    #[command(flatten)]
    spelling: Spelling,
}

/// A piece of a file, parsed up to its first bad record.
struct Parsed {
    start: String,
    rows: Vec<RecordBatch>,
    error: Option<Error>,
    /// How much of all the files ends with this piece.
    bytes_read: u64,
}

/// The rows of some files, in order.
pub struct Batches {
    /// The channel keeps the pieces' order, and bounds their number.
    pieces: mpsc::Receiver<JoinHandle<Parsed>>,
    reader: JoinHandle<Result<()>>,
    total_bytes: Option<u64>,
    rows: u64,
    /// What is left of the piece in hand.
    start: String,
    ready: VecDeque<RecordBatch>,
    error: Option<Error>,
}

impl Batches {
    pub fn read(paths: &[PathBuf], table: Arc<TableSchema>, whole_rows: bool, reading: Reading) -> Result<Self> {
        let sources = Source::find(paths)?;
        let total_bytes = sources.iter().map(|source| source.bytes).sum();
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_PARSING_THREADS);
        let (parsing, pieces) = mpsc::channel(threads);
        let reader = spawn_blocking(move || {
            let mut bytes_before = 0;
            for source in sources {
                let partitions = source.partitions.clone();
                let target = Target { table: table.clone(), whole_rows, spelling: reading.spelling, partitions };
                start_parsing(&source, reading.encoded, target, bytes_before, &parsing).context(source.to_string())?;
                bytes_before += source.bytes.unwrap_or(0);
            }
            Ok(())
        });
        Ok(Self { pieces, reader, total_bytes, rows: 0, start: String::new(), ready: VecDeque::new(), error: None })
    }

    /// An error comes after every row before it. Not to be called again after an error or the end.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        while self.ready.is_empty() {
            self.error.take().map_or(Ok(()), Err)?;
            let Some(piece) = self.pieces.recv().await else { return (&mut self.reader).await?.map(|()| None) };
            let Parsed { start, rows, error, bytes_read } = piece.await?;
            self.rows += rows.iter().map(|rows| rows.num_rows() as u64).sum::<u64>();
            (self.start, self.ready, self.error) = (start, rows.into(), error);
            progress_of(bytes_read, self.total_bytes, counted(self.rows, "row"));
        }
        Ok(self.ready.pop_front())
    }

    /// Stops at the first bad row, with every row before it stored.
    pub async fn send(mut self, mut writer: Writer, write: impl Fn(RecordBatch) -> Write) -> Result<Outcome> {
        // For each batch that may yet fail, the rows sent before it and where its piece starts.
        let (mut starts, mut sent) = (VecDeque::<(u64, String)>::new(), 0);
        let ended = async {
            let read = loop {
                let rows = match self.next().await {
                    Ok(Some(rows)) => rows,
                    end => break end,
                };
                while starts.get(1).is_some_and(|(rows_before, _)| *rows_before <= writer.acknowledged().rows) {
                    starts.pop_front();
                }
                starts.push_back((sent, self.start.clone()));
                sent += rows.num_rows() as u64;
                writer.send(write(rows)).await?;
            };
            Ok::<_, pennon_client::Error>((writer.wait().await?, read))
        };
        match ended.await {
            Ok((outcome, Ok(_))) => Ok(outcome),
            Ok((outcome, Err(error))) => {
                note(format!("stopped after writing {}", counted(outcome.rows, "row")));
                Err(error)
            }
            Err(error) => {
                let rows = writer.acknowledged().rows;
                note(format!("stopped after writing {}; some later ones may be stored too", counted(rows, "row")));
                let start = starts.iter().rfind(|(rows_before, _)| *rows_before <= rows);
                Err(error).context(format!("in the batch from {}", start.map_or("the start", |(_, start)| start)))
            }
        }
    }
}

fn start_parsing(
    source: &Source,
    encoded: Encoded,
    target: Target,
    bytes_before: u64,
    parsing: &mpsc::Sender<JoinHandle<Parsed>>,
) -> Result<()> {
    let (target, mut bytes) = (Arc::new(target), 0);
    for piece in Input::open(source, encoded)?.pieces(&target)? {
        let (piece, target, name) = (piece?, target.clone(), source.to_string());
        bytes += piece.file_bytes() as u64;
        let bytes_read = bytes_before + bytes.min(source.bytes.unwrap_or(0));
        let parse = move || {
            let (rows, error) = target.load(piece.as_ref());
            let start = format!("{name}, {}", piece.place(0));
            Parsed { start, rows, error: error.map(|error| error.context(name)), bytes_read }
        };
        parsing.blocking_send(spawn_blocking(parse)).ok().context("nobody waits for the rows")?;
    }
    Ok(())
}
