//! Carries a writer's requests to the nodes, and again after a failure.
//!
//! A shard takes a batch that has been overtaken for a duplicate, so all that is in flight to it must be in one call.
//! The way changes only when nothing is in flight, or after a failure, when all of that is sent again whole through
//! one node.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::stream::{self, BoxStream, SelectAll};
use futures::{StreamExt, TryFutureExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use crate::link::Link;
use crate::nodes::Nodes;
use crate::proto::{WriteAck, WriteRequest};
use crate::retry::Retry;
use crate::route::{Route, Shares};
use crate::{Client, Error, Result};

/// A request, with the rows that it holds if they may be split.
pub(crate) type Parcel = (WriteRequest, Option<RecordBatch>);

/// A task of its own, so that requests are sent again even while the caller waits for its source.
pub(crate) struct Delivery {
    nodes: Arc<Nodes>,
    retry: Retry,
    queued: UnboundedReceiver<Parcel>,
    /// For each request in turn, the acknowledgements of its shares.
    replies: UnboundedSender<Result<Vec<WriteAck>>>,
    /// Not yet acknowledged, oldest first.
    sent: VecDeque<Sent>,
    /// Waits for those to be, since it goes another way.
    held: Option<Parcel>,
    way: Way,
    /// A change of way waits for all that is in flight. So a writer that has had to go whole again stays so.
    may_split: bool,
    calls: Vec<(Arc<Link>, UnboundedSender<WriteRequest>)>,
    /// Each with its call's place in `calls`.
    acks: SelectAll<BoxStream<'static, (usize, Result<WriteAck, Status>)>>,
}

#[derive(Clone)]
enum Way {
    Whole(Arc<Link>),
    Split(Arc<Route>),
}

impl PartialEq for Way {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Whole(ours), Self::Whole(theirs)) => Arc::ptr_eq(ours, theirs),
            (Self::Split(ours), Self::Split(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}

struct Sent {
    whole: WriteRequest,
    /// The calls that have yet to acknowledge their shares.
    awaited: Vec<usize>,
    acks: Vec<WriteAck>,
}

impl Delivery {
    pub(crate) fn start(client: &Client) -> (UnboundedSender<Parcel>, UnboundedReceiver<Result<Vec<WriteAck>>>) {
        let ((parcels, queued), (replies, heard)) = (unbounded_channel(), unbounded_channel());
        let mut delivery = Self {
            nodes: client.nodes.clone(),
            retry: client.retry(),
            queued,
            replies: replies.clone(),
            sent: VecDeque::new(),
            held: None,
            way: Way::Whole(client.nodes.any()),
            may_split: true,
            calls: Vec::new(),
            acks: SelectAll::new(),
        };
        tokio::spawn(async move {
            tokio::select! {
                () = replies.closed() => {}
                delivered = delivery.run() => if let Err(error) = delivered { _ = replies.send(Err(error)) },
            }
        });
        (parcels, heard)
    }

    async fn run(&mut self) -> Result<()> {
        loop {
            if self.sent.is_empty()
                && let Some(parcel) = self.held.take()
            {
                self.send(parcel);
            }
            tokio::select! {
                parcel = self.queued.recv(), if self.held.is_none() => match parcel {
                    Some(parcel) => self.send(parcel),
                    None => return Ok(()),
                },
                Some((call, ack)) = self.acks.next() => match ack {
                    Ok(ack) => self.hear(call, ack),
                    Err(status) => self.mend(call, status.into()).await?,
                },
            }
        }
    }

    fn send(&mut self, (whole, rows): Parcel) {
        let (way, shares) = self.steer(&whole, rows.as_ref());
        if way != self.way {
            if !self.sent.is_empty() {
                self.held = Some((whole, rows));
                return;
            }
            self.go(way);
        }
        self.dispatch(whole, shares);
    }

    fn steer(&mut self, whole: &WriteRequest, rows: Option<&RecordBatch>) -> (Way, Shares) {
        let is_split = matches!(self.way, Way::Split(_));
        let Some(route) = self.nodes.route(&whole.table) else {
            return (if is_split { Way::Whole(self.nodes.any()) } else { self.way.clone() }, Vec::new());
        };
        if let Some(shares) = rows.filter(|_| self.may_split).and_then(|rows| route.split(whole, rows)) {
            return (Way::Split(route), shares);
        }
        self.may_split &= !is_split || route.owners().count() == 1;
        (Way::Whole(route.entry().clone()), Vec::new())
    }

    /// Ends the calls.
    fn go(&mut self, way: Way) {
        self.way = way;
        self.calls.clear();
        self.acks.clear();
    }

    fn dispatch(&mut self, whole: WriteRequest, shares: Shares) {
        let shares = match &self.way {
            Way::Whole(link) => vec![(link.clone(), whole.clone())],
            Way::Split(_) => shares,
        };
        let mut awaited = Vec::new();
        for (link, request) in shares {
            let call = self.call_to(link);
            // Where a request cannot be sent, the call has ended, and its replies say why.
            _ = self.calls[call].1.send(request);
            awaited.push(call);
        }
        self.sent.push_back(Sent { whole, awaited, acks: Vec::new() });
    }

    fn call_to(&mut self, link: Arc<Link>) -> usize {
        if let Some(call) = self.calls.iter().position(|(called, _)| Arc::ptr_eq(called, &link)) {
            return call;
        }
        let (call, mut stub, (sender, requests)) = (self.calls.len(), link.stub.clone(), unbounded_channel());
        let acks = async move { Ok(stub.write_stream(UnboundedReceiverStream::new(requests)).await?.into_inner()) };
        let early_end = stream::once(async { Err(Status::unavailable("the node ended the stream early")) });
        self.acks.push(acks.try_flatten_stream().chain(early_end).map(move |ack| (call, ack)).boxed());
        self.calls.push((link, sender));
        call
    }

    fn hear(&mut self, call: usize, ack: WriteAck) {
        if let Some(sent) = self.sent.iter_mut().find(|sent| sent.awaited.contains(&call)) {
            sent.awaited.retain(|&awaited| awaited != call);
            sent.acks.push(ack);
        }
        while self.sent.front().is_some_and(|sent| sent.awaited.is_empty()) {
            self.retry.succeeded();
            _ = self.replies.send(Ok(self.sent.pop_front().map(|sent| sent.acks).unwrap_or_default()));
        }
    }

    async fn mend(&mut self, call: usize, error: Error) -> Result<()> {
        self.nodes.failed(&self.calls[call].0, &error);
        if matches!(self.way, Way::Split(_)) && !error.is_transient() {
            // The table may not be as this client knows it, so one node gets to judge the whole batch.
            self.may_split = false;
        } else if !self.sent.is_empty() {
            // A call that the node ends while it is idle is no failure, and the next request opens another.
            self.retry.failed(error).await?;
        }
        self.go(Way::Whole(self.nodes.any()));
        for sent in std::mem::take(&mut self.sent) {
            self.dispatch(sent.whole, Vec::new());
        }
        Ok(())
    }
}
