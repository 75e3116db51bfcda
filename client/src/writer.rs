//! Pipelined writes, each applied exactly once.
//!
//! A request keeps its producer and number however often it is sent, and the node applies a number once. So after a
//! failure it is enough to send again, in order, whatever has not been acknowledged.

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use uuid::Uuid;

use crate::delivery::{Delivery, Parcel};
use crate::proto::{WriteAck, WriteRequest};
use crate::{Client, Error, Outcome, Result, Write};

/// Enough to keep a shard's next group commit full while one is in flight.
const MAX_UNACKNOWLEDGED: usize = 16;

/// A producer that the client made up, and the last number that it used.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Identity(Uuid, u64);

impl Identity {
    pub(crate) fn new() -> Self {
        Self(Uuid::new_v4(), 0)
    }
}

/// Sends writes to one table in order, without waiting between them. From [`Client::writer`].
///
/// After an error, what [`acknowledged`](Self::acknowledged) counts is stored, the rest may or may not be, and the
/// writer takes nothing more. Dropping it gives up on what has not been acknowledged.
#[derive(Debug)]
pub struct Writer {
    pipe: Pipe,
    pub(crate) identity: Identity,
}

impl Writer {
    pub(crate) fn new(client: &Client, table: &str, identity: Identity) -> Self {
        Self { pipe: Pipe::new(client, table, identity.0.to_string(), true), identity }
    }

    /// Returns once the write is on its way. An error may belong to an earlier one.
    pub async fn send(&mut self, write: Write) -> Result<()> {
        self.identity.1 += 1;
        self.pipe.send(self.identity.1, write).await
    }

    /// Returns once every write so far is durable and searchable, with what they did since the last call.
    pub async fn wait(&mut self) -> Result<Outcome> {
        self.pipe.wait().await
    }

    /// What is known to be done, since the last [`wait`](Self::wait) that succeeded.
    pub fn acknowledged(&self) -> &Outcome {
        &self.pipe.outcome
    }
}

/// A [`Writer`] whose caller names it and numbers its batches, so that a batch is applied once even if the whole
/// program starts again. From [`Client::producer`].
#[derive(Debug)]
pub struct Producer(Pipe);

impl Producer {
    pub(crate) fn new(client: &Client, table: &str, name: &str) -> Self {
        Self(Pipe::new(client, table, name.to_owned(), false))
    }

    /// Numbers must rise, and may have gaps. A batch at or below the last applied number is a duplicate.
    pub async fn send(&mut self, number: u64, write: Write) -> Result<()> {
        self.0.send(number, write).await
    }

    /// As [`Writer::wait`].
    pub async fn wait(&mut self) -> Result<Outcome> {
        self.0.wait().await
    }
}

/// The caller's end of a [`Delivery`].
#[derive(Debug)]
struct Pipe {
    table: String,
    producer: String,
    anonymous: bool,
    requests: UnboundedSender<Parcel>,
    acks: UnboundedReceiver<Result<Vec<WriteAck>>>,
    unacknowledged: usize,
    outcome: Outcome,
}

impl Pipe {
    fn new(client: &Client, table: &str, producer: String, anonymous: bool) -> Self {
        let (requests, acks) = Delivery::start(client);
        let outcome = Outcome::default();
        Self { table: table.to_owned(), producer, anonymous, requests, acks, unacknowledged: 0, outcome }
    }

    /// Awaits nothing once it has queued a part, so that a cancelled call sends all of the write or none.
    async fn send(&mut self, number: u64, write: Write) -> Result<()> {
        let requests = write.into_requests()?;
        self.wait_until(MAX_UNACKNOWLEDGED - 1).await?;
        for (request, rows) in requests {
            let (table, producer) = (self.table.clone(), self.producer.clone());
            self.unacknowledged += 1;
            let request = WriteRequest { table, producer, number, anonymous: self.anonymous, ..request };
            // If the delivery has ended, its last reply says why.
            _ = self.requests.send((request, rows));
        }
        Ok(())
    }

    async fn wait(&mut self) -> Result<Outcome> {
        self.wait_until(0).await?;
        Ok(std::mem::take(&mut self.outcome))
    }

    /// Also takes the replies that are there already.
    async fn wait_until(&mut self, unacknowledged: usize) -> Result<()> {
        while self.unacknowledged > unacknowledged || !self.acks.is_empty() || self.acks.is_closed() {
            let ended = || Error::Invalid("the writer has ended at an earlier error".into());
            for ack in self.acks.recv().await.ok_or_else(ended)?? {
                self.outcome.add(ack)?;
            }
            self.unacknowledged -= 1;
        }
        Ok(())
    }
}
