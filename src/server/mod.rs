//! The gRPC server: an adapter from `proto/` to `table`, with no engine logic.

mod access;
mod convert;
mod reply;
mod service;
mod status;
mod write;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use pennon_client::proto::{self, pennon_server::PennonServer};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tonic::transport::server::{Server, TcpIncoming};

use self::access::{Caller, Rights};
use self::service::Service;
use crate::budget::{self, Budget};
use crate::runtime::Runtimes;
use crate::shard::Settings;
use crate::store::{StorageOptions, Store};
use crate::table::Catalog;

/// Below this, memtables would hold a few rows each.
const LEAST_MEMORY: usize = 16 << 20;
/// What a stream may send before the node reads it. Enough for a fast link a few milliseconds away.
const STREAM_WINDOW: u32 = 8 << 20;
/// How long releasing the shards may take after the grace period, if the store is slow.
const CLOSING_TIME: Duration = Duration::from_secs(2);

#[derive(Debug, Clone)]
pub struct Options {
    pub store: String,
    pub storage: StorageOptions,
    pub listen: SocketAddr,
    /// Default: half of what the machine, or the process's cgroup, allows.
    pub memory: Option<usize>,
    /// How long calls in progress may take after a signal.
    pub grace: Duration,
}

/// Serves until SIGINT or SIGTERM. `ready` is given the address once it accepts connections.
pub async fn serve(options: Options, ready: impl FnOnce(SocketAddr)) -> anyhow::Result<()> {
    let memory = options.memory.unwrap_or_else(|| budget::available_memory() / 2);
    anyhow::ensure!(memory >= LEAST_MEMORY, "the node needs at least {} of memory", ByteSize(LEAST_MEMORY as u64));
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Bound before any table is taken over, so that a second node started by mistake fences nobody.
    let incoming = TcpIncoming::bind(options.listen).with_context(|| format!("cannot listen on {}", options.listen))?;

    let budget = Budget::new(memory);
    budget.hold_resident_size();
    let mut settings = Settings::new(&budget);
    if std::env::var_os("PENNON_MAINTENANCE").is_some_and(|value| value == "off") {
        settings = settings.without_maintenance();
    }
    let store = Store::connect(&options.store, &options.storage, budget).await?;
    let catalog = Catalog::new(store, settings, Runtimes::start()?);
    let names = catalog.list().await.with_context(|| format!("cannot read the store {}", options.store))?;
    tokio::spawn(catalog.clone().open_all(names));

    let stopping = CancellationToken::new();
    let service = Service { stopping: stopping.clone() };
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<PennonServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let caller = Caller::new(catalog.clone(), Rights::all().into());
    let identify = move |mut request: tonic::Request<()>| {
        request.extensions_mut().insert(caller.clone());
        Ok(request)
    };
    ready(incoming.local_addr()?);
    let serving = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(16 * STREAM_WINDOW)
        .max_frame_size(1 << 20)
        .http2_keepalive_interval(Some(Duration::from_secs(60)))
        .layer(tonic::service::InterceptorLayer::new(identify))
        .add_service(PennonServer::new(service).max_decoding_message_size(convert::LIMITS.bytes))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(incoming.with_nodelay(Some(true)), stopping.cancelled());
    let grace_is_over = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopping");
        stopping.cancel();
        tokio::time::sleep(options.grace).await;
    };
    tokio::select! {
        served = serving => served?,
        () = grace_is_over => {}
    }
    if tokio::time::timeout(CLOSING_TIME, catalog.close()).await.is_err() {
        tracing::warn!("stopped without releasing every shard; the next owner will wait out the lease");
    }
    Ok(())
}
