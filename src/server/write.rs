//! Takes batches from a call or a stream, and acknowledges them in order.

use std::sync::Arc;
use std::time::Duration;

use arrow::compute::concat_batches;
use arrow::datatypes::SchemaRef;
use futures::{StreamExt, TryStreamExt};
use pennon_client::proto::write_request::Change::{Delete, DeleteWhere, Patch, Upsert};
use pennon_client::proto::{self, WriteAck, WriteRequest};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tonic::metadata::MetadataMap;
use tonic::{Request, Status, Streaming};

use super::access::{Caller, Right};
use super::reply::{Stream, encode, output_of};
use super::{Service, convert, metrics};
use crate::error::{Error, Result};
use crate::format::wal::Origin;
use crate::runtime::compute_if_large;
use crate::table::{Change, Lane, Matched, Merge, PATIENCE, Pending, Table};

/// The node stops reading a stream whose client leaves this many acknowledgements unread.
const UNREAD_ACKS: usize = 4096;

/// The writes of one call.
pub(super) struct Writes {
    caller: Caller,
    lane: Lane,
    deadline: Option<Instant>,
}

pub(super) struct Submitted {
    number: u64,
    pending: Pending,
    arrived: Instant,
    /// If keys are to be returned.
    key_schema: Option<SchemaRef>,
}

impl Writes {
    pub fn of<T>(request: Request<T>) -> Result<(Self, T)> {
        // A little early, so that the caller hears why there was no room and not only that time ran out.
        let deadline = timeout(request.metadata()).map(|timeout| Instant::now() + timeout.mul_f32(0.9));
        let (caller, request) = Caller::of(request)?;
        Ok((Self { caller, lane: Lane::default(), deadline }, request))
    }

    pub async fn submit(&mut self, mut request: WriteRequest) -> Result<Submitted> {
        let (arrived, catalog) = (Instant::now(), self.caller.catalog(&request.table, Right::Write)?);
        let mut bytes = prost::Message::encoded_len(&request);
        if let Some(Upsert(arrow) | Patch(arrow) | Delete(arrow)) = &request.change {
            let size = self.caller.make_room(arrow).await?;
            bytes = bytes.max(size.bytes);
            if let Some(Upsert(_)) = &request.change {
                self.caller.grow(bytes, catalog.table(&request.table).await?.least_bytes(size.rows)).await?;
            }
        }
        // After the room, since writers that wait for a handover hold some.
        let table = catalog.writable(&request.table).await?;
        let origin = Origin {
            producer: std::mem::take(&mut request.producer),
            number: request.number,
            part: request.part,
            more: request.more,
            anonymous: request.anonymous,
            round: request.round.take().map(|round| (round.name, round.number)),
        };
        let key_schema = request.return_keys.then(|| table.schema().project(table.schema().key()));
        let (router, shards) = (table.clone(), std::mem::take(&mut request.shards));
        if !shards.is_empty() {
            table.check_split(request.shard_count, &request.shard_by, request.hashed_64_bits)?;
        }
        let mut batch = compute_if_large(bytes, move || router.route(change(&router, request)?)).await?;
        if !shards.is_empty() {
            batch.restrict(&shards)?;
        }
        batch.returns_keys = key_schema.is_some();
        let patience = self.deadline.map_or(PATIENCE, |deadline| deadline.saturating_duration_since(Instant::now()));
        let number = origin.number;
        let pending = self.lane.submit(table, batch, origin, patience).await?;
        Ok(Submitted { number, pending, arrived, key_schema })
    }

    /// One task reads and submits batches, while the reply waits for each in turn.
    pub fn stream(mut self, service: &Service, mut requests: Streaming<WriteRequest>) -> Stream<WriteAck> {
        let (submitted, queue) = mpsc::channel(UNREAD_ACKS);
        let stopping = service.stopping.clone();
        let reader = tokio::spawn(async move {
            let read_all = async {
                // In this order, a client that reads no acknowledgements holds no memory.
                while let Ok(place) = submitted.reserve().await
                    && let Some(request) = requests.message().await?
                {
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
        let outcome = self.pending.wait().await?;
        metrics::acknowledged(self.arrived);
        let keys = self.key_schema.map(|schema| encode(concat_batches(&schema, &outcome.keys)?));
        Ok(WriteAck {
            number: self.number,
            rows: outcome.rows as u64,
            applied: outcome.applied as u64,
            skipped: outcome.skipped as u64,
            duplicates: outcome.duplicates as u64,
            deleted: outcome.deleted as u64,
            keys: keys.transpose()?.unwrap_or_default(),
        })
    }
}

fn change(table: &Table, request: WriteRequest) -> Result<Change> {
    let filter = |filter: proto::Filter| convert::predicate(table.schema(), filter).map(Arc::new);
    let matched = match (request.if_absent, convert::given(request.skip_unchanged)) {
        (false, None) => None,
        (true, None) => Some(Matched::Skip),
        (false, Some(column)) => Some(Matched::UpdateIfChanged(table.schema().column(&column)?)),
        (true, Some(_)) => return Err(Error::invalid("a write takes if_absent or skip_unchanged, and not both")),
    };
    Ok(match (request.change, matched, request.replace) {
        (None, ..) => return Err(Error::invalid("the write has no rows, keys or filter")),
        (Some(Upsert(rows)), None, None) => Change::Upsert(convert::batch(rows)?),
        (Some(Upsert(rows)), matched, replace) => Change::Merge(Merge {
            matched: matched.unwrap_or(Matched::Update),
            delete_others: replace.map(filter).transpose()?,
            ..Merge::new(convert::batch(rows)?)
        }),
        (Some(Patch(rows)), matched @ (None | Some(Matched::UpdateIfChanged(_))), None) => {
            Change::Merge(Merge { matched: matched.unwrap_or(Matched::Update), ..Merge::patch(convert::batch(rows)?) })
        }
        (Some(Delete(keys)), None, None) => Change::Delete(convert::batch(keys)?),
        (Some(DeleteWhere(doomed)), None, None) => Change::DeleteWhere(filter(doomed)?),
        _ => {
            return Err(Error::invalid(
                "if_absent and replace go with an upsert, and skip_unchanged also with a patch",
            ));
        }
    })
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
