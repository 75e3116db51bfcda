//! Hands a request's body to its handler: within the size limit, as memory allows, and while the client keeps pace.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use bytesize::ByteSize;
use futures::{TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use tokio::time::{Instant, timeout};
use tonic::Status;

use super::fields::Fields;
use super::room::Room;
use crate::server::descriptors::Rpc;
use crate::server::limits::{CONTENDED_TIME, PACE_BYTES, PACE_TIME, SMALL_BYTES};
use crate::server::metrics;

/// Room is taken ahead of what has arrived, so that most batches get theirs at once: by this much at most, ...
const STEP_BYTES: usize = 4 << 20;
/// ... and by this many times what has arrived, so that a mere claim gets little.
const STEP_FACTOR: usize = 4;
/// A gRPC message starts with a flag and its length.
pub(super) const PREFIX_BYTES: usize = 5;
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub(in crate::server) enum Shape {
    Http,
    /// A body of any length, whose handler says when it is done with a part.
    HttpStream,
    Grpc(&'static Rpc),
}

impl Shape {
    pub fn takes_stream(self) -> bool {
        match self {
            Self::Http => false,
            Self::HttpStream => true,
            Self::Grpc(rpc) => rpc.takes_stream,
        }
    }
}

pub(super) struct Reader {
    body: Incoming,
    shape: Shape,
    limit: usize,
    room: Arc<Room>,
    /// Received, and not yet handed on.
    received: Bytes,
    message: Message,
}

/// An HTTP body, a part of one, or one message of a gRPC call with its prefix.
#[derive(Default)]
struct Message {
    prefix: [u8; PREFIX_BYTES],
    length: Option<usize>,
    read: usize,
    room_taken: usize,
    fields: Option<Fields>,
    /// The time spent waiting for the client since it last completed `PACE_BYTES`.
    waited: Duration,
}

impl Reader {
    pub fn new(body: Incoming, shape: Shape, limit: usize, room: Arc<Room>) -> Self {
        let length = body.size_hint().exact().filter(|_| matches!(shape, Shape::Http)).map(|length| length as usize);
        Self { body, shape, limit, room, received: Bytes::new(), message: Message { length, ..Message::default() } }
    }

    /// The cause of any error of the body is a `Status`.
    pub fn into_body(self) -> Body {
        if self.body.is_end_stream() {
            return Body::empty();
        }
        let pieces = stream::try_unfold(self, |mut reader| async move {
            reader.next().await.map(|piece| piece.map(|piece| (piece, reader)))
        });
        Body::from_stream(pieces.inspect_err(|status| metrics::refused(status.code())))
    }

    /// A piece never spans two messages, so a handler that asks for more after the end of one is done with it.
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let is_done = match self.shape {
            Shape::Grpc(rpc) => rpc.takes_stream && self.message.length == Some(self.message.read),
            Shape::HttpStream => self.message.room_taken > 0 && self.room.is_clear(),
            Shape::Http => false,
        };
        if is_done {
            self.message = Message::default();
            self.room.clear();
        }
        while self.received.is_empty() {
            let Some(received) = self.receive().await? else { return Ok(None) };
            self.received = received;
        }
        let message = &mut self.message;
        let mut prefix_bytes = 0;
        if let Shape::Grpc(rpc) = self.shape {
            prefix_bytes = PREFIX_BYTES;
            message.read_prefix(&self.received, rpc);
        }
        let least = message.length.unwrap_or(message.read + self.received.len());
        check_size(least.saturating_sub(prefix_bytes), self.limit)?;
        let left = message.length.map_or(usize::MAX, |length| length - message.read);
        if left == 0 {
            return Err(Status::invalid_argument("this call takes one message, and more were sent"));
        }
        if message.read == SMALL_BYTES + message.room_taken {
            let step = left.min(STEP_BYTES).min(STEP_FACTOR * (message.read + self.received.len()));
            self.room.take(step).await?;
            message.room_taken += step;
        }
        let size = self.received.len().min(left).min(SMALL_BYTES + message.room_taken - message.read);
        if (message.read + size) / PACE_BYTES > message.read / PACE_BYTES {
            message.waited = Duration::ZERO;
        }
        if let Some(fields) = &mut message.fields {
            fields.read(&self.received[PREFIX_BYTES.saturating_sub(message.read)..size])?;
        }
        message.read += size;
        Ok(Some(self.received.split_to(size)))
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Status> {
        // A stream may pause for any time between its parts.
        let may_pause = match self.shape {
            Shape::Grpc(rpc) => rpc.takes_stream && self.message.read == 0,
            Shape::HttpStream => self.room.is_clear(),
            Shape::Http => false,
        };
        let frame = loop {
            if may_pause {
                break self.body.frame().await;
            }
            let started = Instant::now();
            let frame = timeout(LOOK_EVERY, self.body.frame()).await;
            // Anything longer was a pause of the node's own.
            self.message.waited += started.elapsed().min(LOOK_EVERY);
            self.check_pace()?;
            if let Ok(frame) = frame {
                break frame;
            }
        };
        let frame = frame.transpose().map_err(|error| Status::from_error(error.into()))?;
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    fn check_pace(&self) -> Result<(), Status> {
        let (time, when) = match self.message.waited {
            waited if waited >= PACE_TIME => (PACE_TIME, ""),
            waited if waited >= CONTENDED_TIME && self.room.is_in_the_way() => {
                (CONTENDED_TIME, " while other requests wait for memory")
            }
            _ => return Ok(()),
        };
        let pace = ByteSize(PACE_BYTES as u64);
        Err(Status::deadline_exceeded(format!(
            "the request arrived too slowly: the limit is {time:?} for each {pace}{when}"
        )))
    }
}

impl Message {
    fn read_prefix(&mut self, received: &[u8], rpc: &Rpc) {
        if self.length.is_some() {
            return;
        }
        let missing = &mut self.prefix[self.read..];
        let size = missing.len().min(received.len());
        missing[..size].copy_from_slice(&received[..size]);
        if size == missing.len() {
            let [_, length @ ..] = self.prefix;
            let length = u32::from_be_bytes(length) as usize;
            (self.length, self.fields) = (Some(PREFIX_BYTES + length), Fields::of(rpc.request(), length));
        }
    }
}

pub(super) fn check_size(bytes: usize, limit: usize) -> Result<(), Status> {
    if bytes > limit {
        let limit = ByteSize(limit as u64);
        return Err(Status::out_of_range(format!(
            "the request is over the limit of {limit:.0}: it has {bytes} bytes or more"
        )));
    }
    Ok(())
}
