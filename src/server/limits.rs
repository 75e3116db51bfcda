//! The limits on connections, calls and requests. `docs/limits.md` states them, with those of the engine.

use std::time::Duration;

use crate::format::ipc;

/// Of one request or one message of a stream, before and after decompression.
pub(super) const REQUEST: ipc::Limits = ipc::Limits { bytes: pennon_client::MAX_REQUEST_BYTES, rows: 4_000_000 };
/// Of an HTTP body that holds no rows. Parsed, it may take sixteen times as much.
pub(super) const JSON_BYTES: usize = 8 << 20;
/// Of a request that needs no key.
pub(super) const PUBLIC_REQUEST_BYTES: usize = 4 << 10;
/// Of one gRPC message, at any depth.
pub(super) const MESSAGE_FIELDS: usize = 100_000;
pub(super) const HEADER_BYTES: usize = 64 << 10;

pub const DEFAULT_CONNECTIONS: u32 = 2048;
/// The node takes this many calls at a time for each connection that it may have.
pub(super) const CALLS_PER_CONNECTION: usize = 4;
/// HTTP/2 tells this to the client, which holds further calls back.
pub(super) const STREAMS_IN_A_CONNECTION: u32 = 256;
/// Large requests that wait for memory. Each has up to a `stream_window` of its bytes buffered.
pub(super) const WAITING_REQUESTS: usize = 256;

pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Also how long an HTTP/1.1 connection may idle, so it is longer than clients and proxies keep theirs.
pub(super) const HEADER_TIME: Duration = Duration::from_secs(120);
/// Once a request has begun, its client must send this much, or all the rest, ...
pub(super) const PACE_BYTES: usize = 1 << 20;
/// ... in this time.
pub(super) const PACE_TIME: Duration = Duration::from_secs(60);
/// How long a client may dawdle, sending or reading, over memory that others need.
pub(super) const CONTENDED_TIME: Duration = Duration::from_secs(2);

/// What a stream may send before the node reads it. 8 MiB fills a fast link a few milliseconds away.
pub(super) fn stream_window(memory: usize) -> usize {
    (memory / 4 / WAITING_REQUESTS).clamp(256 << 10, 8 << 20)
}

/// This much of a message takes nothing of the shares below, so small ones never wait behind large ones.
pub(super) const SMALL_BYTES: usize = 64 << 10;

/// For requests that are arriving or being served.
pub(super) fn request_share(memory: usize) -> usize {
    (memory / 8).max(16 << 20)
}

/// For replies that their clients have yet to read.
pub(super) fn reply_share(memory: usize) -> usize {
    (memory / 4).max(64 << 20)
}
