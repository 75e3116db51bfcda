//! Sends the parts of a batch to the nodes that hold their shards.
//!
//! A shard takes a batch for a resend once it has a later one, so none may overtake an earlier one that could still
//! fail. The batches of one caller therefore reach each node through one call, which ends at its first failure,
//! and none goes a new way until all that went the old way are acknowledged.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use bytes::Bytes;
use pennon_client::proto::PeerMessage;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio_util::task::TaskTracker;

use super::exchange::{self, Exchange, ended, pack, unpack};
use super::{Call, Remote, Spread};
use crate::error::{Error, Result};
use crate::format::ipc;
use crate::format::wal::Origin;
use crate::query::filter::FilterText;
use crate::runtime::compute_if_large;
use crate::schema::FieldId;
use crate::shard::{Action, Columns, Matched, Others, Outcome, Part, Sequence};
use crate::table::write::Stated;
use crate::table::{Pending, Routed, Table, Writable};

/// The writes of one caller, which are applied in order.
#[derive(Default)]
pub struct Lane {
    sequence: Sequence,
    unanswered: TaskTracker,
    /// The way that the last batch went, and a link to each of its other nodes that has been sent any.
    route: Option<(Arc<Spread>, Vec<Option<Link>>)>,
}

struct Link {
    batches: mpsc::Sender<PeerMessage>,
    waiting: mpsc::UnboundedSender<oneshot::Sender<Result<Outcome>>>,
}

/// It comes with the rows of each bucket, or no bytes if that has none.
#[derive(Clone, Serialize, Deserialize)]
struct Batch {
    verb: Verb,
    stated: Stated,
    #[serde(with = "WholeOrigin")]
    origin: Origin,
    may_cut: bool,
    returns_keys: bool,
    patience: Duration,
    growth: usize,
    columns: Vec<FieldId>,
    buckets: Vec<usize>,
}

/// The WAL keeps only some of these.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Origin")]
struct WholeOrigin {
    producer: String,
    number: u64,
    part: u32,
    more: bool,
    anonymous: bool,
    round: Option<(String, u64)>,
}

/// An `Action`, apart from what is `Stated`.
#[derive(Clone, Serialize, Deserialize)]
enum Verb {
    Upsert,
    Delete,
    Merge { matched: Option<Matched>, insert_missing: bool, others: Option<(FilterText, Option<u64>)> },
    Matching(Option<FilterText>),
}

impl Verb {
    fn of(action: &Action) -> Result<Self> {
        Ok(match action {
            Action::Upsert => Self::Upsert,
            Action::Delete => Self::Delete,
            Action::Merge { matched, insert_missing, others } => Self::Merge {
                matched: Some(matched.clone()).filter(|matched| !matches!(matched, Matched::UpdateIf(_))),
                insert_missing: *insert_missing,
                others: others.as_ref().map(|it| it.filter.text().map(|text| (text, it.sequence))).transpose()?,
            },
            Action::Matching { filter, .. } => Self::Matching(filter.as_ref().map(|filter| filter.text()).transpose()?),
        })
    }

    fn action(self, table: &Table, stated: &Stated) -> Result<Action> {
        let parse = |filter: FilterText| filter.parse(table.schema()).map(Arc::new);
        Ok(match self {
            Self::Upsert => Action::Upsert,
            Self::Delete => Action::Delete,
            Self::Merge { matched, insert_missing, others } => Action::Merge {
                matched: stated
                    .test(table.schema())?
                    .or(matched)
                    .ok_or_else(|| Error::internal("a merge lost its condition"))?,
                insert_missing,
                others: others
                    .map(|(filter, sequence)| parse(filter).map(|filter| Others { filter, sequence }))
                    .transpose()?,
            },
            Self::Matching(filter) => {
                Action::Matching { filter: filter.map(parse).transpose()?, rewrite: stated.rewrite(table)? }
            }
        })
    }
}

impl Lane {
    /// Queues the batch behind those submitted before it. Each of its parts waits up to `patience` for room.
    pub async fn submit(
        &mut self,
        mut table: Writable,
        mut batch: Routed,
        origin: Origin,
        patience: Duration,
    ) -> Result<Pending> {
        let (others, held) = (table.others.clone(), table.shards.clone());
        let spread = others.as_ref().map(|others| others.spread()).transpose()?;
        if spread.as_ref().map(Arc::as_ptr) != self.route.as_ref().map(|(route, _)| Arc::as_ptr(route)) {
            if !self.unanswered.is_empty() {
                // A caller that reads no acknowledgements must not hold up a pause, and every writer behind that.
                let routed_for = Arc::clone(&table);
                drop(table);
                self.unanswered.close();
                self.unanswered.wait().await;
                table = routed_for.clone().writable().await?;
                if !Arc::ptr_eq(&table, &routed_for) {
                    return Err(super::moved(&table.name));
                }
            }
            self.route = spread.map(|spread| (spread.clone(), spread.others.iter().map(|_| None).collect()));
        }
        self.sequence.check()?;
        let (Some(others), Some((spread, links))) = (others, &mut self.route) else {
            let pending = table.submit(batch, origin, &self.sequence, patience).await?;
            return Ok(pending.in_lane(self.sequence.clone(), self.unanswered.token()));
        };

        let (resent, is_left) = table.admit(&mut batch, &origin).await?;
        if !is_left {
            return Ok(Pending::of(resent));
        }
        let for_all = batch.is_for_all(&origin);
        let mut away = Vec::from_iter(batch.parts.extract_if(.., |part| held.shard(part.bucket()).is_none()));
        away.retain(|part| for_all || part.rows() > 0);
        let head = Batch {
            verb: Verb::of(&batch.action)?,
            stated: batch.stated.clone(),
            origin: origin.clone(),
            may_cut: batch.may_cut,
            returns_keys: batch.returns_keys,
            patience,
            growth: away.first().map_or(0, Part::growth),
            columns: away.first().map(|part| part.columns().ids.to_vec()).unwrap_or_default(),
            buckets: Vec::new(),
        };
        let mut pending = table.submit(batch, origin, &self.sequence, patience).await?;
        pending.done.add(resent);
        // A pause here must not wait for another node, which may be waiting for a pause of its own.
        drop(table);
        for (other, link) in spread.others.iter().zip(links) {
            let parts = Vec::from_iter(away.extract_if(.., |part| other.1.binary_search(&part.bucket()).is_ok()));
            if parts.is_empty() {
                continue;
            }
            let head = Batch { buckets: parts.iter().map(Part::bucket).collect(), ..head.clone() };
            let encode = move |parts: Vec<Part>| pack(&head, parts.iter().map(encode).collect::<Result<_>>()?);
            let message =
                compute_if_large(parts.iter().map(Part::bytes).sum::<usize>() / 8, move || encode(parts)).await?;
            let link = match link {
                Some(link) => link,
                None => link.insert(Link::open(&others.remote(other))?),
            };
            let (reply, answer) = oneshot::channel();
            // If the link has broken, the answer says so.
            let _ = link.waiting.send(reply);
            let _ = link.batches.send(message).await;
            pending.forwarded.push(answer);
        }
        Ok(pending.in_lane(self.sequence.clone(), self.unanswered.token()))
    }
}

fn encode(part: &Part) -> Result<Bytes> {
    let Columns { ids, arrays } = part.columns();
    if part.rows() == 0 {
        return Ok(Bytes::new());
    }
    ipc::write(&RecordBatch::try_from_iter(ids.iter().map(FieldId::to_string).zip(arrays.iter().cloned()))?)
}

impl Link {
    fn open(remote: &Remote) -> Result<Self> {
        let (Exchange { outgoing: batches, mut incoming }, address) =
            (remote.open(Call::Write)?, remote.node.address().to_owned());
        let (waiting, mut queue) = mpsc::unbounded_channel::<oneshot::Sender<Result<Outcome>>>();
        tokio::spawn(async move {
            let failure = loop {
                let Some(reply) = queue.recv().await else { return };
                let outcome = exchange::next(&mut incoming).await.and_then(|message| {
                    let message = message.ok_or_else(ended)?;
                    let keys = message.arrow.into_iter().map(ipc::read_own).collect::<Result<_>>()?;
                    Ok(Outcome { keys, ..unpack(&message.head)? })
                });
                // Other nodes may have their parts.
                let outcome = outcome.map_err(|error| match error {
                    Error::Moved(_) | Error::Unavailable(_) => {
                        Error::Unavailable(format!("the node at {address}: {error}"))
                    }
                    error => error,
                });
                let failure = outcome.as_ref().err().cloned();
                let _ = reply.send(outcome);
                if let Some(failure) = failure {
                    break failure;
                }
            };
            drop(incoming);
            while let Some(reply) = queue.recv().await {
                let _ = reply.send(Err(failure.clone()));
            }
        });
        Ok(Self { batches, waiting })
    }
}

/// The answering end of a `Link`.
pub(super) async fn answer(table: Arc<Table>, exchange: Exchange) -> Result<()> {
    let (Exchange { outgoing, mut incoming }, (submitted, mut queue)) =
        (exchange, mpsc::unbounded_channel::<Result<Pending>>());
    let (sequence, stamp) = (Sequence::default(), table.others.as_ref().map(|others| others.stamp));
    // The call outlasts a move of the node's other shards, and must not keep the old table's memory.
    let (name, seat) = (table.name.clone(), table.seat.clone());
    let mut known = Arc::downgrade(&table);
    drop(table);
    let submit_all = async move {
        while let Some(message) = exchange::next(&mut incoming).await.transpose() {
            let submit = async {
                let table =
                    known.upgrade().or_else(|| seat.newest()).ok_or_else(|| super::moved(&name))?.writable().await?;
                if table.others.as_ref().map(|others| others.stamp) != stamp {
                    return Err(super::moved(&name));
                }
                known = Arc::downgrade(&table);
                let (batch, origin, patience) = decode(Arc::clone(&table), message?).await?;
                table.submit(batch, origin, &sequence, patience).await
            };
            let pending = submit.await;
            let has_failed = pending.is_err();
            if submitted.send(pending).is_err() || has_failed {
                break;
            }
        }
        Ok(())
    };
    let acknowledge_all = async {
        while let Some(pending) = queue.recv().await {
            let outcome = pending?.wait().await?;
            let _ = outgoing.send(pack(&outcome, outcome.keys.iter().map(ipc::write).collect::<Result<_>>()?)?).await;
        }
        Result::<()>::Ok(())
    };
    tokio::try_join!(submit_all, acknowledge_all).map(drop)
}

async fn decode(table: Arc<Table>, message: PeerMessage) -> Result<(Routed, Origin, Duration)> {
    compute_if_large(message.arrow.iter().map(Bytes::len).sum::<usize>() / 8, move || {
        let Batch { verb, stated, origin, may_cut, returns_keys, patience, growth, columns, buckets } =
            unpack(&message.head)?;
        let (schema, ids) = (table.schema().project(&columns), Arc::<[FieldId]>::from(columns));
        let part = |(bucket, rows): (usize, Bytes)| {
            let rows = if rows.is_empty() { RecordBatch::new_empty(schema.clone()) } else { ipc::read_own(rows)? };
            Ok(Part::received(bucket, Columns { ids: ids.clone(), arrays: rows.into_parts().1 }, growth))
        };
        let parts = buckets.into_iter().zip(message.arrow).map(part).collect::<Result<_>>()?;
        let action = verb.action(&table, &stated)?;
        Ok((
            Routed { action, stated, parts, unsplit: None, may_cut, blobs: Default::default(), returns_keys },
            origin,
            patience,
        ))
    })
    .await
}
