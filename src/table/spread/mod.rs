//! A table whose shards are held by several nodes.
//!
//! Each of them has a `Table` with its own shards, which calls the others for the rest: `read`, `write`, `feed` and `jobs`
//! have both ends of those calls. `align` keeps a `Table`'s shards to those that the cluster gives its node. Work that
//! needs the whole table in one place, such as a change of schema, first has the cluster gather it there.

mod align;
mod exchange;
mod feed;
mod jobs;
mod read;
mod write;

use std::any::Any;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::stream::BoxStream;
use pennon_client::proto::PeerMessage;
use serde::{Deserialize, Serialize};

pub use self::exchange::{Exchange, Messages};
pub(super) use self::feed::News;
pub(super) use self::jobs::Work;
pub use self::write::Lane;
use super::{Catalog, Table};
use crate::error::{Error, Result};
use crate::format::dataset::Column;
use crate::query::filter::FilterText;
use crate::shard::ShardSet;

/// What tables need of the cluster that their node is in.
#[async_trait]
pub trait Cluster: Send + Sync {
    /// As far as this node knows.
    fn owners(&self, table: &str) -> Owners;

    /// Brings `owners` up to date, and waits for the other nodes to let go of what is this one's.
    /// A table that has no owners yet is spread as `shards` parts.
    async fn take(&self, table: &str, shards: usize) -> Result<()>;

    /// Brings all of a table's shards here, and keeps them while the result lives.
    async fn gather(self: Arc<Self>, table: &str) -> Result<Gathered>;
}

pub type Gathered = Option<Arc<dyn Any + Send + Sync>>;

/// Another node.
pub trait Node: Send + Sync {
    fn address(&self) -> &str;

    /// A call to its `Catalog::answer`, which begins when the reply is first polled.
    fn call(&self, messages: BoxStream<'static, PeerMessage>) -> Messages;
}

#[derive(Clone)]
pub enum Owners {
    Here,
    Spread(Arc<Spread>),
    /// This node has none of the shards. It gives the table's leader, unless this node is out of the cluster.
    At(Option<Arc<dyn Node>>),
}

/// Some of the buckets are this node's.
pub struct Spread {
    pub count: usize,
    pub own: Vec<usize>,
    /// The leader comes first, if it is one of them.
    pub others: Vec<(Arc<dyn Node>, Vec<usize>)>,
}

/// The cluster that a node is in. With none, it takes every table that it is asked for.
#[derive(Clone, Default)]
pub(super) struct Company {
    cluster: Option<Weak<dyn Cluster>>,
    claims: Arc<parking_lot::Mutex<Vec<Weak<Claim>>>>,
}

/// Shards that this node is opening. Another node that asks for them waits while this lives.
pub(super) struct Claim {
    table: String,
    count: usize,
    pub buckets: Vec<usize>,
}

impl Company {
    pub fn is_some(&self) -> bool {
        self.cluster.is_some()
    }

    fn cluster(&self) -> Result<Option<Arc<dyn Cluster>>> {
        self.cluster.as_ref().map(|cluster| cluster.upgrade().ok_or_else(Error::stopping)).transpose()
    }

    fn owners(&self, table: &str) -> Owners {
        self.cluster().map_or(Owners::At(None), |cluster| cluster.map_or(Owners::Here, |it| it.owners(table)))
    }

    pub fn check_has_some(&self, table: &str) -> Result<()> {
        if matches!(self.owners(table), Owners::At(_)) { Err(moved(table)) } else { Ok(()) }
    }

    /// This node's buckets of a table that has `count`.
    fn buckets(&self, table: &str, count: usize) -> Vec<usize> {
        match self.owners(table) {
            Owners::Here => (0..count).collect(),
            Owners::Spread(spread) if spread.count == count => spread.own.clone(),
            _ => Vec::new(),
        }
    }

    /// The buckets that this node is now to claim, of which there are some.
    pub async fn take(&self, table: &str, count: usize, may_spread: bool) -> Result<Arc<Claim>> {
        if let Some(cluster) = self.cluster()? {
            cluster.take(table, if may_spread { count } else { 1 }).await?;
        }
        let mut claims = self.claims.lock();
        let claim = Arc::new(Claim { table: table.into(), count, buckets: self.buckets(table, count) });
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        if claim.buckets.is_empty() { Err(moved(table)) } else { Ok(claim) }
    }

    /// Whether this node is opening a shard of the table that is no longer its own.
    fn is_overreaching(&self, table: &str) -> bool {
        self.claims.lock().iter().filter_map(Weak::upgrade).filter(|claim| claim.table == table).any(|claim| {
            let own = self.buckets(table, claim.count);
            claim.buckets.iter().any(|bucket| !own.contains(bucket))
        })
    }

    pub async fn gather(&self, table: &str) -> Result<Gathered> {
        let Some(cluster) = self.cluster()? else { return Ok(None) };
        cluster.gather(table).await
    }
}

pub fn moved(table: &str) -> Error {
    Error::Moved(format!("the shards of table '{table}' are moving between nodes"))
}

/// The rest of a table, as one of its nodes reaches it.
pub(super) struct Others {
    company: Company,
    table: String,
    stamp: u32,
    own: Vec<usize>,
}

/// Some buckets of a table at another node.
#[derive(Clone)]
struct Remote {
    node: Arc<dyn Node>,
    table: String,
    share: Option<(u32, Vec<usize>)>,
}

/// The first message of a call.
#[derive(Serialize, Deserialize)]
struct Opening {
    table: String,
    /// The caller's stamp, and the buckets that it takes the node to hold. With none, any share will do.
    share: Option<(u32, Vec<usize>)>,
    call: Call,
}

#[derive(Serialize, Deserialize)]
enum Call {
    Read {
        filter: Option<FilterText>,
        explain: bool,
    },
    Write,
    Work(Work),
    /// About the change feed with this id.
    Feed(u64, feed::Ask),
}

/// The same for two nodes only if they take a table's rows and keys to mean the same.
fn stamp(shards: &ShardSet) -> u32 {
    let (base, schema) = (shards.base(), shards.schema());
    let meaning =
        (base.dataset().incarnation(), base.dataset().shard_ids(), Column::all(schema.lance()), schema.indexes());
    crc32fast::hash(&serde_json::to_vec(&meaning).expect("it is plain data"))
}

impl Others {
    /// There are none if `shards` are all.
    pub fn beside(shards: &ShardSet, table: &str, company: &Company) -> Option<Arc<Self>> {
        let (company, table) = (company.clone(), table.to_owned());
        (!shards.is_whole())
            .then(|| Arc::new(Self { company, table, stamp: stamp(shards), own: shards.buckets().into() }))
    }

    fn spread(&self) -> Result<Arc<Spread>> {
        match self.company.owners(&self.table) {
            Owners::Spread(spread) if spread.own == self.own => Ok(spread),
            _ => Err(moved(&self.table)),
        }
    }

    fn remote(&self, (node, buckets): &(Arc<dyn Node>, Vec<usize>)) -> Remote {
        Remote { node: node.clone(), table: self.table.clone(), share: Some((self.stamp, buckets.clone())) }
    }

    fn remotes(&self) -> Result<Vec<Remote>> {
        Ok(self.spread()?.others.iter().map(|other| self.remote(other)).collect())
    }
}

impl Remote {
    fn open(&self, call: Call) -> Result<Exchange> {
        let opening = Opening { table: self.table.clone(), share: self.share.clone(), call };
        Exchange::open(&opening, |messages| self.node.call(messages))
    }
}

impl Catalog {
    /// From now on the node holds only the shards that the cluster gives it.
    pub fn join(&self, cluster: Weak<dyn Cluster>) {
        self.company.write().cluster = Some(cluster);
    }

    /// As `Cluster::gather`.
    pub async fn gather(&self, name: &str) -> Result<Gathered> {
        super::names::check_table(name)?;
        self.company().gather(name).await
    }

    /// Serves one call of another node's.
    pub async fn answer(self: Arc<Self>, mut exchange: Exchange) -> Result<()> {
        let Opening { table: name, share, call } = exchange.receive().await?;
        let table = self.table(&name).await?;
        if let Some((stamp, buckets)) = share
            && table.others.as_ref().is_none_or(|others| (others.stamp, &others.own) != (stamp, &buckets))
        {
            // This node may have stalled while the table was changed.
            table.shards.check_for_successors().await?;
            return Err(moved(&name));
        }
        match call {
            Call::Read { filter, explain } => {
                let reading = self.runtimes().query.spawn(read::answer(table, filter, explain, exchange));
                tokio_util::task::AbortOnDropHandle::new(reading).await?
            }
            Call::Feed(id, ask) => {
                let reading = self.runtimes().query.spawn(feed::answer(table, id, ask, exchange));
                tokio_util::task::AbortOnDropHandle::new(reading).await?
            }
            Call::Write => write::answer(table, exchange).await,
            Call::Work(work) => jobs::answer(table, work, exchange).await,
        }
    }
}

impl Table {
    /// Into how many parts the cluster may cut the table. Cleanup must know of every blob that is on its way into
    /// a row, so a table with blobs stays in one place.
    pub fn parts(&self) -> usize {
        if self.schema().blob_columns().is_empty() { self.shards.count() } else { 1 }
    }

    fn remotes(&self) -> Result<Vec<Remote>> {
        self.others.as_ref().map_or(Ok(Vec::new()), |others| others.remotes())
    }
}
