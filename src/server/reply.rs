//! Streams rows and job progress to a caller.

use std::sync::Arc;

use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_arrow::json::convert_lance_json_to_arrow;
use pennon_client::proto::{JobUpdate, RowChunk};
use tonic::{Response, Status};

use super::convert;
use crate::error::Result;
use crate::query::{Rows, Trace};
use crate::runtime::Runtimes;
use crate::table::Running;

/// Well under the 4 MiB that a gRPC client accepts by default.
const CHUNK_BYTES: usize = 1 << 20;

pub(super) type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// A reply as one Arrow IPC stream, cut into chunks wherever they fill up.
pub(super) struct Chunks {
    rows: Rows,
    trace: Arc<Trace>,
    /// Gone once the rows have ended.
    writer: Option<StreamWriter<Vec<u8>>>,
    encoded: Bytes,
}

impl Chunks {
    /// Reads as far as the first chunk, so that a short reply is complete and most errors are known.
    pub async fn start(rows: Rows, trace: Arc<Trace>) -> Result<Self> {
        let options = IpcWriteOptions::try_new(8, false, arrow::ipc::MetadataVersion::V5)?;
        let writer =
            Some(StreamWriter::try_new_with_options(Vec::with_capacity(4096), &convert::shown(&rows.schema), options)?);
        Self { rows, trace, writer, encoded: Bytes::new() }.fill().await
    }

    async fn fill(mut self) -> Result<Self> {
        while let Some(writer) = self.writer.as_mut().filter(|_| self.encoded.is_empty()) {
            let batch = self.rows.batches.try_next().await?;
            match &batch {
                Some(batch) => writer.write(&convert_lance_json_to_arrow(batch)?)?,
                None => writer.finish()?,
            }
            if batch.is_none() || writer.get_ref().len() >= CHUNK_BYTES {
                self.encoded = std::mem::take(writer.get_mut()).into();
            }
            if batch.is_none() {
                self.writer = None;
            }
        }
        Ok(self)
    }

    /// Reads on only as fast as the caller takes the chunks, and stops if it goes away.
    pub fn respond(self, runtimes: &Runtimes) -> Response<Stream<RowChunk>> {
        let chunks = stream::try_unfold((self, runtimes.clone()), async |(mut chunks, runtimes)| {
            if chunks.encoded.is_empty() {
                if chunks.writer.is_none() {
                    return Ok(None);
                }
                chunks = runtimes.read(chunks.fill()).await?;
            }
            let arrow = chunks.encoded.split_to(chunks.encoded.len().min(CHUNK_BYTES));
            let is_last = chunks.encoded.is_empty() && chunks.writer.is_none();
            let steps = if is_last { convert::steps(&chunks.trace) } else { Vec::new() };
            Ok(Some((RowChunk { arrow, steps }, (chunks, runtimes))))
        });
        Response::new(chunks.boxed())
    }
}

pub(super) fn job(job: Running) -> Response<Stream<JobUpdate>> {
    let updates = tokio_stream::wrappers::WatchStream::from_changes(job.progress.clone())
        .map(|(stage, report)| Ok(JobUpdate { stage, report: Some(convert::report(report)), done: false }));
    let last = async {
        Ok(JobUpdate { stage: "done".into(), report: Some(convert::report(job.finish().await?)), done: true })
    };
    Response::new(updates.chain(stream::once(last)).boxed())
}
