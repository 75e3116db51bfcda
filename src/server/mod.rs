//! The node's one port, for gRPC and HTTP: adapters from `proto/` and REST to `table`, with no engine logic.
//!
//! ```text
//! listener (connections, TLS) -> gate (keys, limits, memory) -> routes -> a handler, with its `Caller`
//! ```

mod access;
mod blobs;
mod catalog;
mod columns;
mod convert;
mod descriptors;
mod feed;
mod gate;
mod history;
pub mod limits;
mod listener;
mod metrics;
mod page;
mod peers;
mod reply;
mod rest;
mod routes;
mod service;
pub mod status;
mod write;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub use self::access::Keys;
pub use self::gate::Direct;
use self::gate::{Gate, Relay};
use self::listener::Listener;
pub use self::listener::Tls;
use self::routes::Routes;
use self::service::Service;
use crate::budget::{self, Budget};
use crate::cluster::{Grpc, Member, Membership, network_stack};
use crate::runtime::{Runtimes, new_id};
use crate::shard::{Settings, Witness};
use crate::store::{DiskOptions, StorageOptions, Store};
use crate::table::{Catalog, Elsewhere, RemoteCatalog};

/// Below this, memtables would hold a few rows each.
const LEAST_MEMORY: usize = 16 << 20;
/// How long handing the shards to other nodes may take, before the grace period.
const DRAIN_TIME: Duration = Duration::from_secs(12);
/// How long releasing the shards may take after the grace period, if the store is slow.
const CLOSING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Options {
    pub store: String,
    pub storage: StorageOptions,
    pub disk_cache: DiskOptions,
    /// The Lance REST service that tables take their locations from.
    pub catalog: Option<RemoteCatalog>,
    /// Serve reads alone, and write nothing to the store.
    pub is_replica: bool,
    pub listen: SocketAddr,
    /// Where the other nodes reach this one. Default: where it listens.
    pub advertise: Option<String>,
    pub access: Access,
    pub tls: Option<Tls>,
    pub max_connections: usize,
    /// Default: half of what the machine, or the process's cgroup, allows.
    pub memory: Option<usize>,
    /// How long calls in progress may take after a signal.
    pub grace: Duration,
}

#[derive(Debug, Clone)]
pub enum Access {
    Keys(Keys),
    /// Whoever reaches the port has every right. HTTP requests may name these hosts, besides addresses and `localhost`.
    Open {
        hosts: Vec<String>,
    },
}

/// Serves until SIGINT or SIGTERM. `ready` is given the address once it accepts connections.
pub async fn serve(options: Options, ready: impl FnOnce(SocketAddr)) -> anyhow::Result<()> {
    let memory = options.memory.unwrap_or_else(|| budget::available_memory() / 2);
    anyhow::ensure!(memory >= LEAST_MEMORY, "the node needs at least {} of memory", ByteSize(LEAST_MEMORY as u64));
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let listener = Listener::bind(options.listen, options.tls.as_ref(), options.max_connections)?;

    let budget = Budget::new(memory);
    budget.hold_resident_size();
    // Without one, the successor of a crash waits out the lease.
    let witness = Witness::new().ok();
    let mut settings = Settings { witness: witness.as_ref().map(Witness::id), ..Settings::new(&budget) };
    if std::env::var_os("PENNON_MAINTENANCE").is_some_and(|value| value == "off") {
        settings = settings.without_maintenance();
    }
    let store = Store::connect(&options.store, &options.storage, budget, options.is_replica).await?;
    store.folders(&Default::default()).await.with_context(|| format!("cannot read the store {}", options.store))?;
    let store = store.with_disk_cache(options.disk_cache.clone()).await?;
    let elsewhere = Elsewhere { storage: options.storage.clone(), catalog: options.catalog.clone() };
    let catalog = Catalog::reaching(store, elsewhere, settings, Runtimes::start()?);

    let (address, stopping) = (listener.address()?, CancellationToken::new());
    let me = Member {
        id: new_id(),
        address: options.advertise.clone().unwrap_or_else(|| address.to_string()),
        socket: network_stack().map(|stack| (stack, address)),
        is_leaving: false,
    };
    let (mut access, mut admin) = (options.access, None);
    match &mut access {
        Access::Open { hosts } => hosts.extend(me.address.rsplit_once(':').map(|(host, _)| host.to_owned())),
        Access::Keys(keys) => {
            keys.add_passes(me.id);
            admin.clone_from(&keys.admin);
        }
    }
    let network = Arc::new(Grpc::new(peer_options(options.tls.is_some()), admin));
    network.channel(&me.address).context("cannot use --advertise")?;
    let id = me.id;
    let cluster = (!options.is_replica).then(|| Membership::start(me, catalog.clone(), network.clone()));
    let routes = match cluster.clone() {
        Some(cluster) => Routes::new(id, move || cluster.check_ready(), stopping.clone()).await?,
        None => Routes::new(id, catalog.clone().follow_all().await?, stopping.clone()).await?,
    };
    let relay = cluster.clone().map(|cluster| Relay { cluster, network, stopping: stopping.clone() });
    let gate = Gate::new(routes, relay, catalog, access, listener.max_connections);
    ready(address);
    tracing::info!("the status page is at {}://{address}/", if options.tls.is_some() { "https" } else { "http" });
    let grace_is_over = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopping");
        if let Some(cluster) = &cluster
            && !matches!(tokio::time::timeout(DRAIN_TIME, cluster.drain()).await, Ok(Ok(())))
        {
            tracing::warn!("the shards could not be handed over; the other nodes will take them");
        }
        stopping.cancel();
        tokio::time::sleep(options.grace).await;
    };
    tokio::select! {
        () = listener.serve(gate, memory, stopping.clone()) => {}
        () = grace_is_over => {}
    }
    if let Some(cluster) = &cluster
        && !matches!(tokio::time::timeout(CLOSING_TIME, cluster.leave()).await, Ok(Ok(())))
    {
        tracing::warn!("stopped without releasing every shard; the next owner will wait out the lease");
    }
    Ok(())
}

/// A node expects the others to be set up as it is.
fn peer_options(has_tls: bool) -> pennon_client::Options {
    let given = pennon_client::Options::from_env();
    pennon_client::Options {
        api_key: None,
        tls: has_tls.then(|| given.tls.clone().unwrap_or(pennon_client::Tls::SystemRoots)),
        ..given
    }
}
