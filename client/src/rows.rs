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
use tonic::Streaming;

use crate::Result;
use crate::proto::{RowChunk, Step};

/// A stream of batches, decoded as they arrive. Dropping it cancels the read.
pub struct Rows {
    chunks: Streaming<RowChunk>,
    decoder: StreamDecoder,
    undecoded: Buffer,
    steps: Vec<Step>,
}

impl Rows {
    pub(crate) fn new(chunks: Streaming<RowChunk>) -> Self {
        Self { chunks, decoder: StreamDecoder::new(), undecoded: Buffer::default(), steps: Vec::new() }
    }

    /// Known once the stream has given a batch or ended.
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
