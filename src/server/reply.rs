//! Streams rows and job progress to a caller.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_arrow::json::convert_lance_json_to_arrow;
use pennon_client::proto::{JobUpdate, RowChunk};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Response, Status};

use super::access::Caller;
use super::convert;
pub(super) use crate::budget::send_unless_in_the_way as send;
use crate::error::{Error, Result};
use crate::format::ipc;
use crate::query::{Rows, Trace};
use crate::table::Running;

/// Well under the 4 MiB that a gRPC client accepts by default.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

pub(super) type Stream<T> = BoxStream<'static, Result<T, Status>>;

/// A reply as one Arrow IPC stream or file, cut into chunks wherever they fill up.
pub(super) struct Chunks {
    rows: Rows,
    trace: Arc<Trace>,
    /// Gone once the rows have ended.
    writer: Option<Writer>,
    encoded: Bytes,
}

enum Writer {
    Stream(StreamWriter<Vec<u8>>),
    File(FileWriter<Vec<u8>>),
}

impl Writer {
    /// Writes a batch, or else the end, and gives what has been written and not taken.
    fn write(&mut self, batch: Option<&RecordBatch>) -> Result<&mut Vec<u8>> {
        Ok(match self {
            Self::Stream(writer) => {
                match batch {
                    Some(batch) => writer.write(batch)?,
                    None => writer.finish()?,
                }
                writer.get_mut()
            }
            Self::File(writer) => {
                match batch {
                    Some(batch) => writer.write(batch)?,
                    None => writer.finish()?,
                }
                writer.get_mut()
            }
        })
    }
}

impl Chunks {
    /// Reads as far as the first chunk, so that a short reply is complete and most errors are known.
    pub async fn start(rows: Rows, trace: Arc<Trace>) -> Result<Self> {
        let options = IpcWriteOptions::try_new(8, false, arrow::ipc::MetadataVersion::V5)?;
        let writer =
            StreamWriter::try_new_with_options(Vec::with_capacity(4096), &convert::shown(&rows.schema), options)?;
        Self { rows, trace, writer: Some(Writer::Stream(writer)), encoded: Bytes::new() }.fill().await
    }

    /// As `start`, in Arrow's file format.
    pub async fn start_file(rows: Rows) -> Result<Self> {
        let writer = FileWriter::try_new(Vec::with_capacity(4096), &convert::shown(&rows.schema))?;
        Self { rows, trace: Arc::default(), writer: Some(Writer::File(writer)), encoded: Bytes::new() }.fill().await
    }

    /// The reply, if it is short enough to be complete already.
    pub fn whole(&self) -> Option<Bytes> {
        self.writer.is_none().then(|| self.encoded.clone())
    }

    async fn fill(mut self) -> Result<Self> {
        while let Some(writer) = self.writer.as_mut().filter(|_| self.encoded.is_empty()) {
            let batch = self.rows.batches.try_next().await?.as_ref().map(convert_lance_json_to_arrow).transpose()?;
            let written = writer.write(batch.as_ref())?;
            if batch.is_none() || written.len() >= CHUNK_BYTES {
                self.encoded = std::mem::take(written).into();
            }
            if batch.is_none() {
                self.writer = None;
            }
        }
        Ok(self)
    }

    fn is_done(&self) -> bool {
        self.encoded.is_empty() && self.writer.is_none()
    }

    fn next(&mut self) -> RowChunk {
        let arrow = self.encoded.split_to(self.encoded.len().min(CHUNK_BYTES));
        RowChunk { arrow, steps: if self.is_done() { convert::steps(&self.trace) } else { Vec::new() } }
    }

    /// Reads on only as fast as the caller takes the chunks, and stops if it goes away.
    pub fn respond(mut self, caller: &Caller) -> Response<Stream<RowChunk>> {
        let first = stream::iter([Ok(self.next())]);
        if self.is_done() {
            return Response::new(first.boxed());
        }
        let (budget, (sender, queue)) = (caller.budget().clone(), mpsc::channel(1));
        let reader = caller.runtimes().query.spawn(async move {
            while !self.is_done() {
                self = self.fill().await?;
                send(&sender, self.next(), &budget).await?;
            }
            Ok(())
        });
        Response::new(first.chain(output_of(reader, queue)).boxed())
    }
}

/// One batch as a whole Arrow IPC stream.
pub(super) fn encode(rows: RecordBatch) -> Result<Bytes> {
    ipc::write(&convert_lance_json_to_arrow(&rows)?)
}

/// What a task sends to `queue`, and then its error if it has one. Dropping this stops the task.
pub(super) fn output_of<T: Send + 'static>(
    task: JoinHandle<Result<(), Status>>,
    queue: mpsc::Receiver<T>,
) -> Stream<T> {
    let items =
        stream::try_unfold((queue, AbortOnDropHandle::new(task)), async |(mut queue, task)| match queue.recv().await {
            Some(item) => Ok(Some((item, (queue, task)))),
            None => task.await.map_err(Error::from)?.map(|()| None),
        });
    items.boxed()
}

pub(super) fn job(job: Running) -> Response<Stream<JobUpdate>> {
    let updates = tokio_stream::wrappers::WatchStream::from_changes(job.progress.clone())
        .map(|(stage, report)| Ok(JobUpdate { stage, report: Some(convert::report(report)), done: false }));
    let last = async {
        Ok(JobUpdate { stage: "done".into(), report: Some(convert::report(job.finish().await?)), done: true })
    };
    Response::new(updates.chain(stream::once(last)).boxed())
}
