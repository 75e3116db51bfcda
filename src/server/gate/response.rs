//! Counts a reply against its connection and the budget until the socket has taken it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Body;
use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;

use crate::budget::{Budget, InTransit};
use crate::server::limits::SMALL_BYTES;
use crate::server::listener::{Connection, Use};

/// A large reply goes out in pieces, which shows whether its client is reading.
const PIECE_BYTES: usize = 2 << 20;

pub(super) struct Counted {
    pub body: Body,
    pub connection: Arc<Connection>,
    pub budget: Budget,
    /// What is left of the body's last frame.
    pub rest: Bytes,
    /// A call lasts as long as its reply.
    pub _call: (Use, OwnedSemaphorePermit),
}

struct Unread {
    bytes: Bytes,
    _counted: (Use, InTransit),
}

impl AsRef<[u8]> for Unread {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl http_body::Body for Counted {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let this = self.get_mut();
        if this.rest.is_empty() {
            let frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
            let data = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref());
            let Some(bytes) = data.filter(|data| data.len() > SMALL_BYTES).cloned() else { return Poll::Ready(frame) };
            let _counted = (this.connection.reply(bytes.len()), this.budget.in_transit(bytes.len()));
            this.rest = Bytes::from_owner(Unread { bytes, _counted });
        }
        this.connection.is_reading();
        let piece = if this.rest.len() > PIECE_BYTES {
            this.rest.split_to(PIECE_BYTES)
        } else {
            std::mem::take(&mut this.rest)
        };
        Poll::Ready(Some(Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact.map(|size| SizeHint::with_exact(size + self.rest.len() as u64)).unwrap_or_default()
    }
}
