//! What members say to each other, and the envelope around their tables' calls.

use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, future::join_all};
use pennon_client::proto::PeerMessage;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use uuid::Uuid;

use super::map::Member;
use super::{Membership, Network};
use crate::error::{Error, Result};
use crate::maintenance::Progress;
use crate::table::{Exchange, Messages, Node};

pub(super) const PING_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Envelope {
    to: Uuid,
    /// The version of the caller's map, which the other node catches up with first.
    map: u64,
    topic: Topic,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Topic {
    /// The rest of the call is for the catalog.
    Table,
    /// The reply is the version of the node's map.
    Ping,
    /// From a node that wants to join. The reply is whether it is on the same store.
    Introduce(Member),
    /// These tables' shards are about to move, and the next owner replays what is not flushed.
    Flush(Vec<String>),
    /// The reply comes once the node has released the table's shards that are no longer its own.
    LetGo(String),
}

/// A member, as one version of the map has it.
pub(super) struct Peer {
    pub member: Member,
    pub map: u64,
    pub network: Arc<dyn Network>,
}

impl Peer {
    fn envelope(&self, topic: Topic) -> Envelope {
        Envelope { to: self.member.id, map: self.map, topic }
    }

    pub async fn ask<T: DeserializeOwned>(&self, topic: Topic, patience: Duration) -> Result<T> {
        let mut exchange = Exchange::open(&self.envelope(topic), |messages| self.network.call(&self.member, messages))?;
        let reply = timeout(patience, exchange.receive()).await;
        reply.unwrap_or_else(|_| Err(Error::Unavailable(format!("no answer within {patience:?}"))))
    }
}

impl Node for Peer {
    fn address(&self) -> &str {
        &self.member.address
    }

    fn call(&self, messages: BoxStream<'static, PeerMessage>) -> Messages {
        match Exchange::behind(&self.envelope(Topic::Table), messages) {
            Ok(messages) => self.network.call(&self.member, messages),
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }
}

impl Membership {
    /// Serves one call of another node's.
    pub fn answer(self: Arc<Self>, messages: Messages) -> BoxStream<'static, PeerMessage> {
        Exchange::serve(messages, |mut exchange| async move {
            let Envelope { to, map, topic } = exchange.receive().await?;
            if to != self.me.id {
                return Err(Error::Moved("another node answers at that address".into()));
            } else if map > self.known.load().map.version {
                self.refresh().await?;
            }
            match topic {
                Topic::Table => self.catalog.clone().answer(exchange).await,
                Topic::Ping => exchange.send(&self.map().version).await,
                Topic::Introduce(newcomer) => exchange.send(&self.welcome(newcomer).await?).await,
                Topic::Flush(tables) => {
                    self.flush(tables).await;
                    exchange.send(&()).await
                }
                Topic::LetGo(table) => {
                    while !self.catalog.has_let_go(&table) {
                        self.start_aligning(&table);
                        tokio::time::sleep(Duration::from_millis(10)).await;
                    }
                    exchange.send(&()).await
                }
            }
        })
    }

    /// A newcomer that this node cannot reach must take no shards.
    async fn welcome(&self, newcomer: Member) -> Result<bool> {
        // A copy of a store has the original's map.
        if !self.refresh().await?.has(newcomer.id) {
            return Ok(false);
        }
        let (address, newcomer) =
            (newcomer.address.clone(), Peer { member: newcomer, map: 0, network: self.network.clone() });
        newcomer.ask::<u64>(Topic::Ping, PING_TIME).await.map_err(|error| {
            Error::Unavailable(format!("it cannot reach this node at {address} ({error}); see --advertise"))
        })?;
        self.commit(|map| {
            self.describe(map, true);
            Ok(())
        })
        .await?;
        Ok(true)
    }

    pub(super) async fn flush(&self, names: Vec<String>) {
        let tables =
            self.catalog.open_tables().into_iter().filter(|table| names.iter().any(|name| name == table.name()));
        let flush = async |table: Arc<crate::table::Table>| table.flush_here(&Progress::default()).await;
        join_all(Vec::from_iter(tables.map(flush))).await;
    }
}
