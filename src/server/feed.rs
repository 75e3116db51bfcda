//! Streams a table's changes to a caller.

use bytes::Bytes;
use futures::StreamExt;
use pennon_client::proto::{ChangeChunk, ChangesRequest};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::access::{Caller, Right};
use super::convert;
use super::reply::{CHUNK_BYTES, Stream, encode, output_of, send};
use crate::error::Result;
use crate::table::{ChangeBatch, FeedRequest};

pub(super) async fn changes(
    caller: Caller,
    request: ChangesRequest,
    stopping: CancellationToken,
) -> Result<Stream<ChangeChunk>> {
    let table = caller.table(&request.table, Right::Read).await?;
    let request = FeedRequest {
        after: convert::given(request.after),
        until: convert::given(request.until),
        snapshot: request.snapshot,
        shard: request.shard.map(|shard| shard as usize),
        columns: table.columns(request.columns.as_ref().map(|columns| &columns.names[..]))?,
        previous: table.columns(Some(&request.previous))?,
    };
    let (budget, (sender, queue)) = (caller.budget().clone(), mpsc::channel(1));
    let read_all = async move {
        let mut reader = table.changes(request).await?;
        let mut next = Some(reader.position());
        while let Some(ChangeBatch { rows, mut cursor }) = next {
            let mut encoded: Bytes = encode(rows)?;
            let _held = budget.in_transit(encoded.len());
            while !encoded.is_empty() {
                let arrow = encoded.split_to(encoded.len().min(CHUNK_BYTES));
                let more = !encoded.is_empty();
                let chunk = ChangeChunk { arrow, more, cursor: cursor.take_if(|_| !more).unwrap_or_default() };
                send(&sender, chunk, &budget).await?;
            }
            next = reader.next().await?;
        }
        Ok(())
    };
    let stopped = || Err(Status::unavailable("the node is stopping"));
    let reader = async move { stopping.run_until_cancelled(read_all).await.unwrap_or_else(stopped) };
    Ok(output_of(caller.runtimes().query.spawn(reader), queue).boxed())
}
