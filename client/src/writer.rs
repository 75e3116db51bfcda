//! Pipelined writes.

use arrow::array::RecordBatch;
use bytes::Bytes;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use crate::proto::write_request::Change;
use crate::proto::{WriteAck, WriteRequest};
use crate::{Client, Result};

/// Enough to keep a shard's next group commit full while one is in flight.
const MAX_UNACKNOWLEDGED: usize = 16;

/// Sends batches to one table in order, without waiting between them.
///
/// After an error, the first `acknowledged()` rows are stored and the later ones may or may not be.
pub struct Writer {
    client: Client,
    table: String,
    requests: mpsc::UnboundedSender<WriteRequest>,
    acks: Streaming<WriteAck>,
    unacknowledged: usize,
    acknowledged_rows: u64,
}

impl Writer {
    pub(crate) async fn open(client: Client, table: &str) -> Result<Self> {
        let (requests, receiver) = mpsc::unbounded_channel();
        let acks = client.stub().write_stream(UnboundedReceiverStream::new(receiver)).await?.into_inner();
        Ok(Self { client, table: table.to_owned(), requests, acks, unacknowledged: 0, acknowledged_rows: 0 })
    }

    /// Returns once the rows are on their way. An error may belong to an earlier batch.
    pub async fn upsert(&mut self, rows: &RecordBatch) -> Result<()> {
        self.send(rows, Change::Upsert).await
    }

    pub async fn delete(&mut self, keys: &RecordBatch) -> Result<()> {
        self.send(keys, Change::Delete).await
    }

    /// Returns once every batch so far is durable and searchable.
    pub async fn wait(&mut self) -> Result<()> {
        self.wait_until(0).await
    }

    /// The rows that the node is known to have acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged_rows
    }

    async fn send(&mut self, rows: &RecordBatch, change: fn(Bytes) -> Change) -> Result<()> {
        for request in self.client.requests(&self.table, rows, change)? {
            self.wait_until(MAX_UNACKNOWLEDGED - 1).await?;
            self.unacknowledged += 1;
            if self.requests.send(request).is_err() {
                // The call has ended, and its replies say why.
                self.wait().await?;
            }
        }
        Ok(())
    }

    async fn wait_until(&mut self, unacknowledged: usize) -> Result<()> {
        while self.unacknowledged > unacknowledged {
            let ack = self.acks.message().await?;
            self.acknowledged_rows += ack.ok_or_else(|| Status::unavailable("the node ended the stream early"))?.rows;
            self.unacknowledged -= 1;
        }
        Ok(())
    }
}
