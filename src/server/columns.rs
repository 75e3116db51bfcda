//! The calls that change a table's columns and indexes, and fill a column.

use pennon_client::proto::{self, alteration::Kind};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::access::{Caller, Right};
use super::reply::{self, Stream};
use super::service::Reply;
use super::{convert, limits};
use crate::error::{Error, Result};
use crate::format::ipc;
use crate::maintenance::Filled;
use crate::schema::Alteration;
use crate::table::Backfill;

pub(super) fn alter(request: Request<proto::AlterRequest>) -> Reply<Stream<proto::JobUpdate>> {
    let (caller, request) = Caller::of(request)?;
    let (catalog, mut alterations) = (caller.catalog(&request.table, Right::Admin)?, Vec::new());
    for alteration in request.alterations {
        match alteration.kind.ok_or_else(|| Error::invalid("an alteration has no kind"))? {
            Kind::Add(schema) => {
                let schema = ipc::read(schema, limits::REQUEST)?.schema;
                alterations.extend(schema.fields().iter().map(|field| Alteration::Add(field.as_ref().clone())));
            }
            Kind::Compute(proto::ComputedColumn { name, sql }) => alterations.push(Alteration::Compute { name, sql }),
            Kind::Rename(proto::Rename { column, name }) => {
                alterations.push(Alteration::Rename { from: column, to: name })
            }
            Kind::Drop(column) => alterations.push(Alteration::Drop(column)),
            Kind::AllowNulls(column) => alterations.push(Alteration::AllowNulls(column)),
            Kind::CreateIndex(proto::CreateIndex { index, name, replace }) => {
                let (column, kind) = convert::index(index.unwrap_or_default())?;
                alterations.push(Alteration::CreateIndex { column, kind, name, replace });
            }
            Kind::DropIndex(name) => alterations.push(Alteration::DropIndex(name)),
        }
    }
    Ok(reply::job(catalog.alter(&request.table, alterations)))
}

/// It goes on if the caller goes away, to keep the values that have arrived.
pub(super) async fn backfill(
    request: Request<Streaming<proto::BackfillRequest>>,
) -> Reply<Stream<proto::BackfillUpdate>> {
    let (caller, mut requests) = Caller::of(request)?;
    let first = requests.message().await?.ok_or_else(|| Error::invalid("the backfill names no table"))?;
    let table = caller.table(&first.table, Right::Write).await?;
    if !first.rows.is_empty() {
        return Err(Error::invalid("a backfill's first message names the table and the column, and has no rows").into());
    }
    let (updates, queue) = mpsc::channel(64);
    caller.runtimes().background.clone().spawn(async move {
        let fill = async {
            let mut backfill = table.backfill(&first.column).await?;
            let received = receive(&caller, &mut backfill, &mut requests, &updates).await;
            let finished = backfill.finish().await;
            received?;
            Ok(update(finished?, true))
        };
        let last: Result<_, Status> = fill.await;
        let _ = updates.send(last).await;
    });
    Ok(Response::new(Box::pin(ReceiverStream::new(queue))))
}

async fn receive(
    caller: &Caller,
    backfill: &mut Backfill,
    requests: &mut Streaming<proto::BackfillRequest>,
    updates: &mpsc::Sender<Result<proto::BackfillUpdate, Status>>,
) -> Result<(), Status> {
    let mut filled = Filled::default();
    loop {
        let _ = updates.send(Ok(update(filled, false))).await;
        let Some(request) = requests.message().await? else { return Ok(()) };
        caller.make_room(&request.rows).await?;
        filled = backfill.add(&convert::batch(request.rows)?).await?;
        caller.release_request();
    }
}

fn update(filled: Filled, done: bool) -> proto::BackfillUpdate {
    let Filled { received, filled, skipped, bytes_written, bytes_spilled } = filled;
    proto::BackfillUpdate { received, filled, skipped, bytes_written, bytes_spilled, done }
}
