//! The change feed, read through restarts and failovers.

use std::sync::Arc;

use arrow::array::RecordBatch;
use tonic::{Status, Streaming};

use crate::Result;
use crate::ipc::decode_rows;
use crate::link::Link;
use crate::nodes::Nodes;
use crate::proto::{ChangeChunk, ChangesRequest};
use crate::retry::Retry;

/// From [`Client::changes`](crate::Client::changes).
///
/// After a broken connection it goes on from its last cursor, with no gap and no repeat. A snapshot has no cursor
/// until it is whole, so one that is interrupted starts again, and its rows come twice.
#[derive(Debug)]
pub struct Changes {
    nodes: Arc<Nodes>,
    /// The node that is read from.
    link: Arc<Link>,
    retry: Retry,
    /// What is left to read.
    request: ChangesRequest,
    chunks: Option<Streaming<ChangeChunk>>,
    /// The start of the next batch.
    partial: Vec<u8>,
}

/// Some changes, in order for each key.
#[derive(Debug, Clone)]
pub struct ChangeBatch {
    /// The columns that were asked for, then `_change`, `_order` and, if asked for, `_previous`. It may be empty.
    pub rows: RecordBatch,
    /// Where to go on after these rows. `None` while a snapshot is unfinished.
    pub cursor: Option<String>,
}

impl Changes {
    pub(crate) fn new(nodes: Arc<Nodes>, retry: Retry, request: ChangesRequest) -> Self {
        Self { link: nodes.pick(&request.table), nodes, retry, request, chunks: None, partial: Vec::new() }
    }

    /// Waits for the next batch. `None` once the request's `until` is reached. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Option<ChangeBatch>> {
        loop {
            match self.receive().await {
                Ok(batch) => return Ok(batch),
                Err(error) => {
                    self.chunks = None;
                    self.partial.clear();
                    self.nodes.failed(&self.link, &error);
                    self.link = self.nodes.pick(&self.request.table);
                    self.retry.failed(error).await?;
                }
            }
        }
    }

    async fn receive(&mut self) -> Result<Option<ChangeBatch>> {
        let chunks = match &mut self.chunks {
            Some(chunks) => chunks,
            unopened => unopened.insert(self.link.stub.clone().changes(self.request.clone()).await?.into_inner()),
        };
        while let Some(chunk) = chunks.message().await? {
            self.partial.extend_from_slice(&chunk.arrow);
            if chunk.more {
                continue;
            }
            let rows = decode_rows(&std::mem::take(&mut self.partial))?;
            let cursor = Some(chunk.cursor).filter(|cursor| !cursor.is_empty());
            if let Some(cursor) = &cursor {
                (self.request.after, self.request.snapshot) = (cursor.clone(), false);
            }
            self.retry.succeeded();
            return Ok(Some(ChangeBatch { rows, cursor }));
        }
        if self.request.until.is_empty() {
            Err(Status::unavailable("the node ended the feed").into())
        } else {
            Ok(None)
        }
    }
}
