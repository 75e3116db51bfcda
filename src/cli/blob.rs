//! `put-blob` and `get-blob`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use bytes::Bytes;
use futures::TryStreamExt;
use pennon_client::Write;
use pennon_client::proto::{self, ReadBlobRequest, UploadBlobRequest};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::history::At;
use super::input::parse_keys;
use super::output::{progress_of, size};
use super::{Session, tables};
use crate::schema::{Blob, Descriptor, is_blob};

const CHUNK_BYTES: u64 = 2 << 20;

#[derive(clap::Args)]
struct Cell {
    table: String,
    /// A key of several columns is written as a row of CSV
    #[arg(allow_negative_numbers = true)]
    key: String,
    /// A blob column
    column: String,
}

impl Cell {
    /// The row's key, and its value.
    async fn find(&self, at: Option<proto::At>, session: &Session) -> Result<(RecordBatch, Option<Descriptor>)> {
        let schema = tables::schema(&session.info(&self.table).await?)?;
        let key = parse_keys(&schema.project(schema.key()), std::slice::from_ref(&self.key))?;
        let columns = Some(proto::Columns { names: vec![self.column.clone()] });
        let found: Vec<_> = session.client.get_at(&self.table, &key, columns, at).await?.try_collect().await?;
        let row = found.iter().find(|batch| batch.num_rows() > 0).context("there is no row with that key")?;
        ensure!(is_blob(row.schema_ref().field(0)), "column '{}' does not hold blobs", self.column);
        Ok((key, Descriptor::all(row.column(0)).next().flatten()))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  pennon put-blob talks t1 video talk.mp4

The row must exist, and its other columns keep their values.")]
pub struct PutBlob {
    #[command(flatten)]
    cell: Cell,
    /// `-` is standard input
    file: PathBuf,
}

impl PutBlob {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (cell, name) = (self.cell, self.file.display().to_string());
        let (key, _) = cell.find(None, session).await?;
        let blob = if name == "-" {
            upload(&cell.table, tokio::io::stdin(), None, session).await?
        } else {
            let file = tokio::fs::File::open(&self.file).await.context(name.clone())?;
            let total = file.metadata().await?.len();
            upload(&cell.table, file, Some(total), session).await.context(name)?
        };
        let bytes = blob.size;
        let named = key.schema_ref().fields().iter().map(|field| field.name()).zip(key.columns().iter().cloned());
        let value = (&cell.column, Descriptor::column(&[Some(Descriptor::managed(blob))]));
        let outcome =
            session.client.write(&cell.table, Write::patch(RecordBatch::try_from_iter(named.chain([value]))?)).await?;
        ensure!(outcome.skipped == 0, "the row was deleted meanwhile");
        session.out.result(format!("stored {}", size(bytes)), json!({ "bytes": bytes }))
    }
}

async fn upload(
    table: &str,
    mut source: impl AsyncRead + Unpin,
    total: Option<u64>,
    session: &Session,
) -> Result<Blob> {
    let (requests, queue) = mpsc::channel(2);
    requests
        .send(UploadBlobRequest { table: table.to_owned(), size: total.unwrap_or(0), ..Default::default() })
        .await?;
    let mut updates = session.client.stub().upload_blob(ReceiverStream::new(queue)).await?.into_inner();
    let send = async move {
        loop {
            let mut bytes = Vec::with_capacity(CHUNK_BYTES as usize);
            let last = (&mut source).take(CHUNK_BYTES).read_to_end(&mut bytes).await? == 0;
            // If the node has ended the call, its reply says why.
            if requests.send(UploadBlobRequest { bytes: Bytes::from(bytes), last, ..Default::default() }).await.is_err()
                || last
            {
                return anyhow::Ok(());
            }
        }
    };
    let hear = async {
        while let Some(update) = updates.message().await? {
            progress_of(update.received, total, size(update.received));
            if let Some(proto::Blob { uri, position, size }) = update.blob {
                return Ok(Blob { uri, position, size });
            }
        }
        Err(Status::unavailable("the node stopped before the upload was done").into())
    };
    Ok(tokio::try_join!(send, hear)?.1)
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon get-blob talks t1 video > talk.mp4
  pennon get-blob talks t1 video --offset 1048576 --length 4096 | xxd")]
pub struct GetBlob {
    #[command(flatten)]
    cell: Cell,
    /// The first byte to give
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u64,
    /// How many bytes to give [default: the rest]
    #[arg(long, value_name = "N")]
    length: Option<u64>,
    #[command(flatten)]
    at: At,
}

impl GetBlob {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (_, value) = self.cell.find(self.at.message(), session).await?;
        let Blob { uri, position, size } = value.context("the value is null")?.blob;
        let blob = Some(proto::Blob { uri, position, size });
        let request = ReadBlobRequest { table: self.cell.table, blob, offset: self.offset, length: self.length };
        let (mut chunks, mut out) = (session.client.stub().read_blob(request).await?.into_inner(), tokio::io::stdout());
        while let Some(chunk) = chunks.message().await? {
            match async { out.write_all(&chunk.bytes).await.and(out.flush().await) }.await {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
                written => written?,
            }
        }
        Ok(())
    }
}
