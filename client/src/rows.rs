//! The reply to a read.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use futures::{Stream, StreamExt, TryStreamExt};
use tonic::{Response, Streaming};

use crate::Result;
use crate::proto::{RowChunk, Step};

/// A stream of batches, decoded as they arrive. Dropping it cancels the read.
pub struct Rows {
    chunks: Streaming<RowChunk>,
    decoder: StreamDecoder,
    undecoded: Buffer,
    first: Option<RecordBatch>,
    steps: Vec<Step>,
}

impl Rows {
    /// Waits for the first batch, since until then the read can be made again.
    pub(crate) async fn begin(reply: Response<Streaming<RowChunk>>) -> Result<Self> {
        let (chunks, decoder) = (reply.into_inner(), StreamDecoder::new());
        let mut rows = Self { chunks, decoder, undecoded: Buffer::default(), first: None, steps: Vec::new() };
        rows.first = rows.try_next().await?;
        Ok(rows)
    }

    pub fn schema(&self) -> Result<SchemaRef> {
        Ok(self.decoder.schema().ok_or_else(|| ArrowError::IpcError("the reply has no schema".into()))?)
    }

    /// What the read did, once the stream has ended, if `explain` was set.
    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    /// All the rows in one batch.
    pub async fn into_batch(mut self) -> Result<RecordBatch> {
        let batches: Vec<_> = (&mut self).try_collect().await?;
        Ok(concat_batches(&self.schema()?, &batches)?)
    }
}

impl Stream for Rows {
    type Item = Result<RecordBatch>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        if let Some(batch) = this.first.take() {
            return Poll::Ready(Some(Ok(batch)));
        }
        loop {
            if let Some(batch) = this.decoder.decode(&mut this.undecoded)? {
                return Poll::Ready(Some(Ok(batch)));
            }
            let Some(chunk) = ready!(this.chunks.poll_next_unpin(context)?) else {
                this.decoder.finish()?;
                return Poll::Ready(None);
            };
            this.undecoded = chunk.arrow.into();
            this.steps.extend(chunk.steps);
        }
    }
}
