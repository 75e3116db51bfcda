//! gRPC calls over HTTP/1.1, which a client can make on a plain socket for a fraction of what a gRPC library costs it.
//!
//! The request is as in HTTP/2. The reply is always chunked, with the status in its trailers. HTTP/1.1 has no pings,
//! so a reply that keeps its client waiting has pulses between its messages, which tell a busy node from a frozen one.

use std::time::Duration;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::{StreamExt, stream};
use http::header::{CONTENT_TYPE, TE, TRAILER};
use http::{HeaderValue, Request, Version};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::timeout;

use super::is_grpc;
use super::relay::frames;

/// The prefix of an empty message, with a flag that no message has.
const PULSE: &[u8] = &[0x80, 0, 0, 0, 0];
const PULSE_EVERY: Duration = Duration::from_secs(1);

/// A client that takes no trailers, such as a browser, must still find a refusal in the headers.
pub(in crate::server) fn is_call<B>(request: &Request<B>) -> bool {
    request.version() == Version::HTTP_11 && is_grpc(request) && request.headers().contains_key(TE)
}

/// `answer` must never wait in the middle of a message.
pub(in crate::server) async fn reply(answer: impl Future<Output = Response> + Send + 'static) -> Response {
    let pulsed = stream::unfold(stream::once(answer).flat_map(frames).boxed(), |mut frames| async move {
        let frame = timeout(PULSE_EVERY, frames.next())
            .await
            .unwrap_or_else(|_| Some(Ok(Frame::data(Bytes::from_static(PULSE)))))?;
        Some((frame, frames))
    });
    // Headers that went ahead by themselves would wake the client twice.
    let (first, rest) = pulsed.boxed().into_future().await;
    let headers = [
        (CONTENT_TYPE, HeaderValue::from_static("application/grpc")),
        (TRAILER, HeaderValue::from_static("grpc-status,grpc-message")),
    ];
    (headers, Body::new(StreamBody::new(stream::iter(first).chain(rest)))).into_response()
}
