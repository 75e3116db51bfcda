//! Streams a table's changes to a caller.

use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use pennon_client::proto::{ChangeChunk, ChangesRequest};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::access::{Caller, Right};
use super::convert;
use super::reply::{CHUNK_BYTES, Stream, encode, output_of, send};
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::table::{ChangeBatch, FeedRequest, Table};

pub(super) async fn changes(
    caller: Caller,
    mut request: ChangesRequest,
    stopping: CancellationToken,
) -> Result<Stream<ChangeChunk>> {
    let mut table = caller.table(&request.table, Right::Read).await?;
    let (budget, (sender, queue)) = (caller.budget().clone(), mpsc::channel(1));
    let read_all = async move {
        loop {
            match read(&table, &mut request, &sender, &budget).await {
                // The columns may be others now, so they are looked up again.
                Err(_) if table.is_replaced() && !request.snapshot => table = Arc::clone(&*table.writable().await?),
                outcome => return outcome.map_err(Status::from),
            }
        }
    };
    let stopped = || Err(Error::stopping().into());
    let reader = async move { stopping.run_until_cancelled(read_all).await.unwrap_or_else(stopped) };
    Ok(output_of(caller.runtimes().query.spawn(reader), queue).boxed())
}

/// Keeps `request` at what would resume the reading.
async fn read(
    table: &Arc<Table>,
    request: &mut ChangesRequest,
    sender: &mpsc::Sender<ChangeChunk>,
    budget: &Budget,
) -> Result<()> {
    let wanted = FeedRequest {
        after: convert::given(request.after.clone()),
        until: convert::given(request.until.clone()),
        snapshot: request.snapshot,
        shard: request.shard,
        shards: request.shards,
        columns: table.columns(request.columns.as_ref().map(|columns| &columns.names[..]))?,
        previous: table.columns(Some(&request.previous))?,
    };
    let mut reader = table.changes(wanted).await?;
    let mut next = Some(reader.position());
    while let Some(ChangeBatch { rows, cursor }) = next {
        let mut encoded: Bytes = encode(rows)?;
        let _held = budget.in_transit(encoded.len());
        while !encoded.is_empty() {
            let arrow = encoded.split_to(encoded.len().min(CHUNK_BYTES));
            let more = !encoded.is_empty();
            let chunk = ChangeChunk { arrow, more, cursor: cursor.clone().filter(|_| !more).unwrap_or_default() };
            send(sender, chunk, budget).await?;
        }
        if let Some(cursor) = cursor {
            (request.after, request.snapshot) = (cursor, false);
        }
        next = reader.next().await?;
    }
    Ok(())
}
