//! Passes a gRPC reply on.

use std::collections::VecDeque;
use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use bytes::{Bytes, BytesMut};
use futures::{StreamExt, stream};
use http::HeaderMap;
use http::header::CONTENT_TYPE;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::routable::message_length;

/// The frames of a gRPC reply. One that is only headers has its status in those.
pub fn frames(response: Response) -> impl futures::Stream<Item = Result<Frame<Bytes>, axum::Error>> {
    let (mut head, body) = response.into_parts();
    head.headers.remove(CONTENT_TYPE);
    let status = head.headers.contains_key("grpc-status").then(|| Ok(Frame::trailers(head.headers)));
    http_body_util::BodyStream::new(body).chain(stream::iter(status))
}

/// Passes a gRPC reply on in whole messages, so that it can end with a status wherever it breaks off.
pub(super) fn whole_messages(body: tonic::body::Body, stopping: CancellationToken) -> Body {
    let frames = stream::unfold(Some((body, BytesMut::new(), VecDeque::new())), move |state| {
        let stopping = stopping.clone();
        async move {
            let (mut body, mut partial, mut whole) = state?;
            let failure = loop {
                if let Some(message) = whole.pop_front() {
                    return Some((Frame::data(message), Some((body, partial, whole))));
                }
                match stopping.run_until_cancelled(body.frame()).await {
                    Some(Some(Ok(frame))) if frame.is_trailers() => return Some((frame, None)),
                    Some(Some(Ok(frame))) => partial.extend_from_slice(frame.data_ref()?),
                    Some(Some(Err(error))) => {
                        break format!("the table's node has stopped answering: {}", error.message());
                    }
                    Some(None) => return None,
                    None => break "the node is stopping".into(),
                }
                while let Some(length) = message_length(&partial).filter(|&length| length <= partial.len()) {
                    whole.push_back(partial.split_to(length).freeze());
                }
            };
            let mut trailers = HeaderMap::new();
            Status::unavailable(failure).add_header(&mut trailers).ok()?;
            Some((Frame::trailers(trailers), None))
        }
    });
    Body::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}
