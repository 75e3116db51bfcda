//! The calls that are about the cluster.

use futures::{StreamExt, TryStreamExt};
use pennon_client::proto::{PeerMessage, RoutingInfo};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::access::{Caller, Right};
use super::reply::Stream;
use crate::error::{Error, Result};

/// A replica tells of no node, so that its clients stay with it.
pub(super) async fn routing(caller: &Caller, name: &str) -> Result<RoutingInfo> {
    let table = caller.table(name, Right::Read).await?;
    let Some(cluster) = &caller.cluster else { return Ok(RoutingInfo::default()) };
    let (ids, nodes) = cluster.members().into_iter().map(|member| (member.id.to_string(), member.address)).unzip();
    let shard_by = table.shard_column().map(|column| table.schema().field(column).name().clone()).unwrap_or_default();
    Ok(RoutingInfo { owners: cluster.addresses(name, table.shards().count()), shard_by, nodes, ids })
}

pub(super) fn answer(
    caller: &Caller,
    messages: Streaming<PeerMessage>,
    stopping: CancellationToken,
) -> Result<Stream<PeerMessage>> {
    caller.whole_catalog(Right::Admin)?;
    let cluster = caller.cluster.clone().ok_or_else(|| Error::Unavailable("this node is in no cluster".into()))?;
    let messages = messages.map_err(|status| Error::Unavailable(status.message().into())).boxed();
    Ok(cluster.answer(messages).take_until(stopping.cancelled_owned()).map(Ok).boxed())
}
