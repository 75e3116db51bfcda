//! The one port: accepts connections, and speaks TLS, HTTP/1.1 and HTTP/2 on them.

mod connections;
mod tls;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::FutureExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::Status;

use self::connections::Connections;
pub(super) use self::connections::{Connection, Use};
pub use self::tls::Tls;
use super::gate::{Gate, http1, refuse};
use super::limits;

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// Connections past the limit that are told so at a time. Any more are just closed.
const TURNED_AWAY: usize = 64;
const PING_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    pub max_connections: usize,
}

/// What the tasks of all connections share.
struct Protocols {
    tls: Option<TlsAcceptor>,
    http: Builder<TokioExecutor>,
    gate: Arc<Gate>,
    stopping: CancellationToken,
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<&Tls>, connections: usize) -> Result<Self> {
        let tls = tls.map(Tls::acceptor).transpose()?;
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(connections.max(TURNED_AWAY) as u32)
        };
        let socket = listen().with_context(|| format!("cannot listen on {address}"))?;
        // The other half is for the store.
        let max_connections = connections.min(raise_open_file_limit() / 2);
        if max_connections < connections {
            tracing::warn!("the limit on open files leaves room for only {max_connections} connections");
        }
        Ok(Self { socket, tls, max_connections })
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.socket.local_addr()?)
    }

    /// Returns after `stopping`, once the calls in progress have ended.
    pub async fn serve(self, gate: Gate, memory: usize, stopping: CancellationToken) {
        let Self { socket, tls, max_connections } = self;
        let protocols = Arc::new(Protocols { tls, http: http(memory), gate: gate.into(), stopping: stopping.clone() });
        let (mut connections, tasks) = (Connections::new(max_connections), TaskTracker::new());
        let turned_away = Arc::new(Semaphore::new(TURNED_AWAY));
        let mut looks = interval(LOOK_EVERY);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept() => accepted,
                _ = looks.tick() => {
                    connections.shed_unread(limits::reply_share(memory));
                    continue;
                }
                () = stopping.cancelled() => break,
            };
            let stream = match accepted {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(LOOK_EVERY).await;
                    continue;
                }
            };
            if let Some(connection) = connections.admit() {
                tasks.spawn(protocols.clone().serve(stream, connection, None));
            } else if let Ok(place) = turned_away.clone().try_acquire_owned() {
                let message = format!("the node is at its limit of {max_connections} connections (--max-connections)");
                let serving = protocols.clone().serve(stream, Connection::new(), Some(Status::unavailable(message)));
                tasks.spawn(timeout(limits::CONTENDED_TIME, serving).map(|_| drop(place)));
            }
        }
        drop(socket);
        tasks.close();
        // An idle client may never answer the goodbye.
        while timeout(LOOK_EVERY, tasks.wait()).await.is_err() {
            connections.close_idle(LOOK_EVERY);
        }
    }
}

impl Protocols {
    /// With a `refusal`, that is the answer to every request.
    async fn serve(self: Arc<Self>, stream: TcpStream, connection: Arc<Connection>, refusal: Option<Status>) {
        let closed = connection.closed.clone();
        let _closes = closed.clone().drop_guard();
        if let Some(Err(error)) = closed.run_until_cancelled(self.speak(stream, connection, refusal)).await {
            tracing::debug!("a connection ended: {error:#}");
        }
    }

    async fn speak(&self, stream: TcpStream, connection: Arc<Connection>, refusal: Option<Status>) -> Result<()> {
        stream.set_nodelay(true)?;
        let stream = match &self.tls {
            None => Either::Left(stream),
            Some(tls) => Either::Right(Box::new(timeout(limits::HANDSHAKE_TIME, tls.accept(stream)).await??)),
        };
        let gate = self.gate.clone();
        let answer = service_fn(move |request| {
            let (gate, connection, refusal) = (gate.clone(), connection.clone(), refusal.clone());
            let is_http1_call = http1::is_call(&request);
            // Boxed once, since it is large and would be copied at each move.
            let answer = Box::pin(async move {
                match refusal {
                    None => gate.answer(request, connection).await,
                    Some(refusal) => refuse(request, refusal),
                }
            });
            async move { Ok::<_, Infallible>(if is_http1_call { http1::reply(answer).await } else { answer.await }) }
        });
        let mut serving = pin!(self.http.serve_connection(TokioIo::new(stream), answer));
        let served = tokio::select! {
            served = serving.as_mut() => served,
            () = self.stopping.cancelled() => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        };
        served.map_err(anyhow::Error::from_boxed)
    }
}

fn http(memory: usize) -> Builder<TokioExecutor> {
    let window = limits::stream_window(memory) as u32;
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(limits::HEADER_TIME)
        .max_buf_size(limits::HEADER_BYTES);
    builder
        .http2()
        .timer(TokioTimer::new())
        .max_concurrent_streams(limits::STREAMS_IN_A_CONNECTION)
        .max_header_list_size(limits::HEADER_BYTES as u32)
        .initial_stream_window_size(window)
        // Streams that wait for memory must not use up the window of the one that they wait for.
        .initial_connection_window_size((window * limits::STREAMS_IN_A_CONNECTION).min(i32::MAX as u32))
        .max_frame_size(1 << 20)
        .keep_alive_interval(PING_EVERY)
        .auto_date_header(false);
    builder
}

/// Shells and service managers start programs with 1,024, for the sake of `select`. Returns the new limit.
fn raise_open_file_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is to a live `rlimit`. If raising fails, the last call reads the old limit.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
        // macOS refuses an unlimited value.
        limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 16));
        libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit);
    }
    limit.rlim_cur as usize
}
