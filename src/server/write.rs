//! Takes batches from a call or a stream, and acknowledges them in order.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use pennon_client::proto::{WriteAck, WriteRequest, write_request};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tonic::metadata::MetadataMap;
use tonic::{Request, Status, Streaming};

use super::access::{Caller, Right};
use super::reply::{Stream, output_of};
use super::{Service, convert};
use crate::error::{Error, Result};
use crate::format::wal::Origin;
use crate::runtime::compute_if_large;
use crate::shard::Sequence;
use crate::table::{Change, Pending};

/// How long a batch waits for room if its call has no deadline.
const PATIENCE: Duration = Duration::from_secs(120);
/// The node stops reading a stream whose client leaves this many acknowledgements unread.
const UNREAD_ACKS: usize = 4096;

/// The writes of one call.
pub(super) struct Writes {
    caller: Caller,
    sequence: Sequence,
    deadline: Option<Instant>,
}

pub(super) struct Submitted {
    number: u64,
    pending: Pending,
}

impl Writes {
    pub fn of<T>(request: Request<T>) -> Result<(Self, T)> {
        // A little early, so that the caller hears why there was no room and not only that time ran out.
        let deadline = timeout(request.metadata()).map(|timeout| Instant::now() + timeout.mul_f32(0.9));
        let (caller, request) = Caller::of(request)?;
        Ok((Self { caller, sequence: Sequence::default(), deadline }, request))
    }

    pub async fn submit(&self, request: WriteRequest) -> Result<Submitted> {
        let table = self.caller.catalog(&request.table, Right::Write)?.writable(&request.table).await?;
        let (bytes, change): (_, fn(_) -> _) = match request.change {
            Some(write_request::Change::Upsert(rows)) => (rows, Change::Upsert),
            Some(write_request::Change::Delete(keys)) => (keys, Change::Delete),
            _ => return Err(Error::invalid("the write has neither rows to upsert nor keys to delete")),
        };
        let router = table.clone();
        let batch = compute_if_large(bytes.len(), move || router.route(change(convert::batch(bytes)?))).await?;
        let patience = self.deadline.map_or(PATIENCE, |deadline| deadline.saturating_duration_since(Instant::now()));
        let origin = Origin { producer: request.producer, number: request.number };
        Ok(Submitted { number: request.number, pending: table.submit(batch, origin, &self.sequence, patience).await? })
    }

    /// One task reads and submits batches, while the reply waits for each in turn.
    pub fn stream(self, service: &Service, mut requests: Streaming<WriteRequest>) -> Stream<WriteAck> {
        let (submitted, queue) = mpsc::channel(UNREAD_ACKS);
        let stopping = service.stopping.clone();
        let reader = tokio::spawn(async move {
            let read_all = async {
                while let Some(request) = requests.message().await? {
                    let Ok(place) = submitted.reserve().await else { break };
                    place.send(self.submit(request).await?);
                }
                Ok(())
            };
            let stopped = || Err(Status::unavailable("the node is stopping"));
            stopping.run_until_cancelled(read_all).await.unwrap_or_else(stopped)
        });
        output_of(reader, queue).and_then(async |submitted| Ok(Submitted::ack(submitted).await?)).boxed()
    }
}

impl Submitted {
    pub async fn ack(self) -> Result<WriteAck> {
        let rows = self.pending.wait().await? as u64;
        Ok(WriteAck { number: self.number, rows, applied: rows, ..Default::default() })
    }
}

/// The `grpc-timeout` header: up to eight digits and a unit.
fn timeout(metadata: &MetadataMap) -> Option<Duration> {
    let header = metadata.get("grpc-timeout")?.to_str().ok()?;
    let (amount, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(amount.parse().ok()?)
}
