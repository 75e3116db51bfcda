//! Which node serves a shard, and how a request gets there.
//!
//! Nodes agree on one `map` through create-only puts (`records`), which any of them may change: to join, to leave or
//! to take a dead one off it (`presence`), and to move shards (`balance`, `placing`). They call each other over a
//! `Network` (`calls`), which only carries requests and hurries news along.

mod balance;
mod calls;
mod map;
mod network;
mod placing;
mod presence;
mod records;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use crossbeam::atomic::AtomicCell;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::calls::Peer;
pub use self::map::Member;
use self::map::{Layout, Map};
pub use self::network::{Grpc, Network, network_stack, pass};
use self::records::Survey;
use crate::error::{Error, Result};
use crate::store::Store;
use crate::table::{Catalog, Cluster, Node, Owners, Spread, moved};

/// A change gives up after other nodes have got in first this many times.
const MAX_LOSSES: usize = 64;

/// This node's part in the cluster of its store.
pub struct Membership {
    me: Member,
    catalog: Arc<Catalog>,
    network: Arc<dyn Network>,
    known: ArcSwap<Known>,
    versions: watch::Sender<u64>,
    /// The last listing, and which of those `begun` it was.
    surveyed: tokio::sync::Mutex<(u64, Survey)>,
    begun: AtomicU64,
    committing: tokio::sync::Mutex<()>,
    /// How many jobs need each table whole.
    pins: Mutex<BTreeMap<String, usize>>,
    /// When this node's heartbeat last failed or was late.
    faltered: AtomicCell<Option<Instant>>,
    /// Why it could not join.
    obstacle: Mutex<Option<Error>>,
    has_opened: AtomicBool,
    is_leaving: AtomicBool,
    wake: Notify,
    stopping: CancellationToken,
}

/// A map, and what follows from it for this node.
#[derive(Default)]
struct Known {
    map: Arc<Map>,
    peers: Vec<Arc<Peer>>,
    owners: HashMap<String, Owners>,
}

impl Membership {
    /// Joins in the background. From now on the catalog opens only this node's shards.
    pub fn start(me: Member, catalog: Arc<Catalog>, network: Arc<dyn Network>) -> Arc<Self> {
        let (known, versions, surveyed, begun, committing, pins) = Default::default();
        let (faltered, obstacle, has_opened, is_leaving, wake, stopping) = Default::default();
        #[rustfmt::skip]
        let this = Arc::new(Self {
            me, catalog, network, known, versions, surveyed, begun, committing, pins,
            faltered, obstacle, has_opened, is_leaving, wake, stopping,
        });
        this.catalog.join(Arc::downgrade(&this) as Weak<dyn Cluster>);
        this.catalog.start_healing();
        let running = this.clone();
        tokio::spawn(async move {
            let all =
                async { tokio::join!(biased; running.keep_company(), running.keep_beating(), running.keep_aligned()) };
            running.stopping.run_until_cancelled(all).await;
        });
        this
    }

    pub fn me(&self) -> &Member {
        &self.me
    }

    pub fn members(&self) -> Vec<Member> {
        self.map().members.clone()
    }

    pub fn is_alone(&self) -> bool {
        matches!(&self.known.load().map.members[..], [only] if only.id == self.me.id)
    }

    /// Fails unless this node has joined, has replayed the shards that it then got, and is not leaving.
    pub fn check_ready(&self) -> Result<()> {
        self.check_member()?;
        match (self.is_leaving.load(Ordering::SeqCst), self.has_opened.load(Ordering::SeqCst)) {
            (true, _) => Err(Error::Unavailable("stopping".into())),
            (_, false) => Err(Error::Unavailable("replaying".into())),
            _ => Ok(()),
        }
    }

    /// The node that a request for a table is to be passed to, unless that is this one. Any node with some of its
    /// shards can serve it, unless it `needs_leader`.
    pub fn relay_to(&self, table: &str, needs_leader: bool) -> Result<Option<Member>> {
        self.check_member()?;
        let map = self.map();
        let node = match map.tables.get(table) {
            Some(layout) if !needs_leader && layout.owners.contains(&self.me.id) => return Ok(None),
            Some(layout) => map.member(layout.owners[0]),
            None if self.catalog.open_tables().iter().any(|open| open.name() == table) => return Ok(None),
            None => map.home(table).or(map.members.first()),
        };
        Ok(Some(node.ok_or_else(|| moved(table))?).filter(|node| node.id != self.me.id).cloned())
    }

    /// The address of the owner of each of a table's `count` shards.
    pub fn addresses(&self, table: &str, count: usize) -> Vec<String> {
        let map = self.map();
        let owner =
            |bucket| map.tables.get(table).and_then(|layout| map.member(layout.owner(bucket))).unwrap_or(&self.me);
        (0..count).map(|bucket| owner(bucket).address.clone()).collect()
    }

    /// Completes once the map is another than at this call.
    pub fn changed(&self) -> impl Future<Output = ()> + use<> {
        let mut versions = self.versions.subscribe();
        async move { drop(versions.changed().await) }
    }

    fn store(&self) -> &Store {
        self.catalog.store()
    }

    fn map(&self) -> Arc<Map> {
        self.known.load().map.clone()
    }

    fn peers(&self) -> Vec<Arc<Peer>> {
        self.known.load().peers.clone()
    }

    fn is_member(&self) -> bool {
        self.known.load().map.member(self.me.id).is_some()
    }

    /// Fails with the reason why this node has not joined.
    pub fn check_member(&self) -> Result<()> {
        let obstacle = || self.obstacle.lock().as_ref().map_or_else(|| "joining".into(), Error::to_string);
        if self.is_member() { Ok(()) } else { Err(Error::Moved(obstacle())) }
    }

    /// Takes up the newest map, by a listing that begins after this call.
    async fn refresh(&self) -> Result<Survey> {
        let asked = self.begun.load(Ordering::SeqCst);
        let mut surveyed = self.surveyed.lock().await;
        while surveyed.0 <= asked {
            let number = self.begun.fetch_add(1, Ordering::SeqCst) + 1;
            let survey = Survey::take(self.store()).await?;
            match survey.newest_version() {
                version if version == self.map().version => {}
                0 => self.install(Map::default()),
                version => {
                    let Some(map) = records::read(self.store(), version).await? else { continue };
                    self.install(map);
                }
            }
            *surveyed = (number, survey);
        }
        Ok(surveyed.1.clone())
    }

    fn install(&self, map: Map) {
        let peer = |member: &Member| {
            Arc::new(Peer { member: member.clone(), map: map.version, network: self.network.clone() })
        };
        let peers = Vec::from_iter(map.members.iter().filter(|member| member.id != self.me.id).map(peer));
        let owners =
            map.tables.iter().map(|(table, layout)| (table.clone(), self.owners_under(layout, &peers))).collect();
        self.network.keep_only(&Vec::from_iter(peers.iter().map(|peer| peer.address())));
        let version = map.version;
        self.known.store(Arc::new(Known { map: Arc::new(map), peers, owners }));
        self.versions.send_replace(version);
    }

    fn owners_under(&self, layout: &Layout, peers: &[Arc<Peer>]) -> Owners {
        let count = layout.owners.len();
        let buckets = |id| Vec::from_iter((0..count).filter(|&bucket| layout.owners[bucket] == id));
        let mut others =
            Vec::from_iter(peers.iter().map(|peer| (peer.clone() as Arc<dyn Node>, buckets(peer.member.id))));
        others.retain(|(_, buckets)| !buckets.is_empty());
        others.sort_by_key(|(_, buckets)| buckets[0]);
        match buckets(self.me.id) {
            _ if others.is_empty() => Owners::Here,
            own if own.is_empty() => Owners::At(Some(others.swap_remove(0).0)),
            own => Owners::Spread(Arc::new(Spread { count, own, others })),
        }
    }

    /// Returns once `change` finds nothing to change in the newest map that this node knows.
    async fn commit(&self, change: impl Fn(&mut Map) -> Result<()>) -> Result<()> {
        let mut turn = None;
        for _ in 0..MAX_LOSSES {
            let map = self.map();
            let mut next = Map::clone(&map);
            change(&mut next)?;
            if next == *map {
                return Ok(());
            } else if turn.is_none() {
                turn = Some(self.committing.lock().await);
                continue;
            }
            records::propose(self.store(), &next).await?;
            let (survey, peers) = (self.refresh().await?, self.peers());
            let (store, map, me) = (self.store().clone(), self.map(), self.me.id);
            tokio::spawn(async move {
                presence::ping(&peers).await;
                let _ = survey.tidy(&store, &map, me).await;
            });
        }
        Err(Error::Unavailable("other nodes change the cluster's map too often".into()))
    }
}
