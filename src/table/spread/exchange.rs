//! One call between two nodes, from either end: messages in both directions, each a value and some batches.

use arrow::array::RecordBatch;
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use pennon_client::proto::PeerMessage;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Error, Result};
use crate::format::ipc;

pub type Messages = BoxStream<'static, Result<PeerMessage>>;

pub struct Exchange {
    pub(super) outgoing: mpsc::Sender<PeerMessage>,
    pub(super) incoming: Messages,
}

/// Fields go by name, so that the nodes of a rolling upgrade understand each other.
pub(super) fn pack(head: &impl Serialize, arrow: Vec<Bytes>) -> Result<PeerMessage> {
    Ok(PeerMessage { head: rmp_serde::to_vec_named(head).map_err(Error::internal)?.into(), arrow, error: Bytes::new() })
}

pub(super) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|error| Error::Invalid(format!("another node's message is not understood: {error}")))
}

/// The next message, or else the error with which the other end gave up.
pub(super) async fn next(incoming: &mut Messages) -> Result<Option<PeerMessage>> {
    match incoming.try_next().await? {
        Some(message) if !message.error.is_empty() => Err(unpack(&message.error)?),
        message => Ok(message),
    }
}

pub(super) fn ended() -> Error {
    Error::Unavailable("a call between two nodes ended early".into())
}

impl Exchange {
    /// The calling end.
    pub fn open(
        first: &impl Serialize,
        call: impl FnOnce(BoxStream<'static, PeerMessage>) -> Messages,
    ) -> Result<Self> {
        let (outgoing, rest) = mpsc::channel(1);
        Ok(Self { outgoing, incoming: call(Self::behind(first, ReceiverStream::new(rest).boxed())?) })
    }

    pub fn behind(
        first: &impl Serialize,
        rest: BoxStream<'static, PeerMessage>,
    ) -> Result<BoxStream<'static, PeerMessage>> {
        Ok(stream::iter([pack(first, Vec::new())?]).chain(rest).boxed())
    }

    /// The answering end. Dropping the replies stops `answer`.
    pub fn serve<F>(incoming: Messages, answer: impl FnOnce(Self) -> F) -> BoxStream<'static, PeerMessage>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (outgoing, replies) = mpsc::channel(1);
        let answering = AbortOnDropHandle::new(tokio::spawn(answer(Self { outgoing, incoming })));
        let failure = stream::once(answering).filter_map(async |outcome| {
            let error = outcome.unwrap_or_else(|error| Err(error.into())).err()?;
            Some(PeerMessage { error: pack(&error, Vec::new()).ok()?.head, ..PeerMessage::default() })
        });
        ReceiverStream::new(replies).chain(failure).boxed()
    }

    pub async fn send(&mut self, head: &(impl Serialize + Sync)) -> Result<()> {
        self.send_with(head, &[]).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        Ok(self.receive_with().await?.ok_or_else(ended)?.0)
    }

    /// If the other end has gone, the next `receive` says why.
    pub(super) async fn send_with(&mut self, head: &(impl Serialize + Sync), batches: &[RecordBatch]) -> Result<()> {
        let _ = self.outgoing.send(pack(head, batches.iter().map(ipc::write).collect::<Result<_>>()?)?).await;
        Ok(())
    }

    pub(super) async fn receive_with<T: DeserializeOwned>(&mut self) -> Result<Option<(T, Vec<RecordBatch>)>> {
        let Some(PeerMessage { head, arrow, .. }) = next(&mut self.incoming).await? else { return Ok(None) };
        Ok(Some((unpack(&head)?, arrow.into_iter().map(ipc::read_own).collect::<Result<_>>()?)))
    }
}
