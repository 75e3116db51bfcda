//! Reads of another node's share. One call holds one snapshot there, and takes the read's steps in turn.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use async_trait::async_trait;
use futures::future::{try_join, try_join_all};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::exchange::{Exchange, ended, pack};
use super::{Call, Remote};
use crate::budget::send_unless_in_the_way;
use crate::error::{Error, Result};
use crate::format::bucket::buckets;
use crate::format::ipc;
use crate::index::RowId;
use crate::index::text::Statistics;
use crate::query::filter::{Filter, FilterText};
use crate::query::text::{Gathered, TextQuery};
use crate::query::vector::{self, VectorQuery};
use crate::query::{self, Fetch, Hit, Holder, Rows, Share, Step, Trace, Whole};
use crate::schema::{FieldId, Keys};
use crate::segment::Segment;
use crate::table::Table;

#[derive(Serialize, Deserialize)]
enum Ask {
    Count,
    /// The replies are batches, and then one with none.
    Scan {
        columns: Vec<FieldId>,
        limit: Option<usize>,
    },
    /// It comes with the key columns.
    Locate,
    Nearest(VectorQuery, usize),
    Statistics(TextQuery),
    Best(Vec<Statistics>, usize),
    Take(Vec<RowId>, Vec<FieldId>),
}

struct Session {
    exchange: Mutex<Exchange>,
    address: String,
    trace: Arc<Trace>,
}

impl Holder for Remote {
    fn read(&self, filter: Option<&Filter>, trace: &Arc<Trace>) -> Result<Arc<dyn Share>> {
        Ok(self.session(filter, trace)?)
    }
}

impl Remote {
    fn session(&self, filter: Option<&Filter>, trace: &Arc<Trace>) -> Result<Arc<Session>> {
        let exchange =
            self.open(Call::Read { filter: filter.map(Filter::text).transpose()?, explain: trace.is_on() })?;
        Ok(Arc::new(Session { exchange: exchange.into(), address: self.node.address().into(), trace: trace.clone() }))
    }
}

impl Session {
    /// With no `ask`, it takes a further reply to the last.
    async fn ask<T: DeserializeOwned>(&self, ask: Option<Ask>, with: &[RecordBatch]) -> Result<(T, Vec<RecordBatch>)> {
        let mut exchange = self.exchange.lock().await;
        if let Some(ask) = ask {
            exchange.send_with(&ask, with).await?;
        }
        let reply = exchange.receive_with::<(T, Vec<Step>)>().await.and_then(|reply| reply.ok_or_else(ended));
        let ((value, steps), batches) = reply.map_err(|error| as_moved(&self.address, error))?;
        self.trace.extend(&self.address, steps);
        Ok((value, batches))
    }
}

/// A read does nothing, so it can be made again once the share has an owner that answers.
pub(super) fn as_moved(address: &str, error: Error) -> Error {
    match error {
        Error::Unavailable(_) | Error::Fenced { by_pennon: true, .. } => {
            Error::Moved(format!("the shards at {address} cannot be read: {error}"))
        }
        error => error,
    }
}

#[async_trait]
impl Share for Session {
    async fn count(&self) -> Result<usize> {
        Ok(self.ask(Some(Ask::Count), &[]).await?.0)
    }

    async fn scan(
        self: Arc<Self>,
        columns: Vec<FieldId>,
        limit: Option<usize>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let ((), first) = self.ask(Some(Ask::Scan { columns, limit }), &[]).await?;
        if first.is_empty() {
            return Ok(stream::empty().boxed());
        }
        let rest =
            stream::try_unfold(self, async |this| Ok(this.ask::<()>(None, &[]).await?.1.pop().map(|it| (it, this))));
        Ok(stream::iter(first).map(Ok).chain(rest).boxed())
    }

    async fn nearest(&self, query: &VectorQuery, k: usize) -> Result<Vec<(RowId, f32)>> {
        Ok(self.ask(Some(Ask::Nearest(query.clone(), k)), &[]).await?.0)
    }

    async fn statistics(&self, query: &TextQuery) -> Result<Vec<Statistics>> {
        Ok(self.ask(Some(Ask::Statistics(query.clone())), &[]).await?.0)
    }

    async fn best(&self, statistics: &[Statistics], k: usize) -> Result<Vec<(RowId, f32)>> {
        Ok(self.ask(Some(Ask::Best(statistics.to_vec(), k)), &[]).await?.0)
    }

    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        let ((), mut taken) = self.ask(Some(Ask::Take(rows.to_vec(), columns.to_vec())), &[]).await?;
        Ok(taken.pop().ok_or_else(ended)?.into_parts().1)
    }
}

impl Table {
    /// The whole table with every write that was acknowledged before this call.
    pub async fn whole(&self) -> Result<Whole> {
        let others = self.remotes()?.into_iter().map(|remote| Arc::new(remote) as Arc<dyn Holder>).collect();
        Ok(Whole { view: self.view().await?, others })
    }

    /// A get in a table that other nodes hold shards of.
    pub(in crate::table) async fn get_everywhere(&self, key: Vec<ArrayRef>, columns: Vec<FieldId>) -> Result<Rows> {
        let (keys, schema) = (Keys::encode(&key)?, self.schema());
        let routed_by = schema.key().iter().position(|&column| Some(column) == self.shard_column).unwrap_or(0);
        let (buckets, wanted) = (buckets(&key[routed_by], self.shards.count() as u32)?, keys.distinct());
        let wanted_in = |held: &[usize]| {
            Vec::from_iter(wanted.iter().copied().filter(|&at| held.binary_search(&(buckets[at] as usize)).is_ok()))
        };
        let mut asked = Vec::new();
        for remote in self.remotes()? {
            let theirs = wanted_in(remote.share.as_ref().map_or(&[][..], |(_, held)| held));
            if !theirs.is_empty() {
                let positions = UInt32Array::from_iter_values(theirs.iter().map(|&at| at as u32));
                let batch = RecordBatch::try_new(schema.project(schema.key()), take_arrays(&key, &positions, None)?)?;
                asked.push((remote.session(None, &Arc::default())?, theirs, [batch]));
            }
        }
        let locating =
            asked.iter().map(|(session, _, batch)| session.ask::<Vec<Option<RowId>>>(Some(Ask::Locate), batch));
        let own = async {
            let segments = self.newest_first().await?;
            query::locate(&segments, &keys, wanted_in(self.shards.buckets())).await.map(|rows| (segments, rows))
        };
        let (located, (segments, mut rows)) = try_join(try_join_all(Vec::from_iter(locating)), own).await?;
        for ((segment, (_, theirs, _)), (found, _)) in (segments.len()..).zip(&asked).zip(located) {
            theirs.iter().zip(found).for_each(|(&at, row)| rows[at] = row.map(|row| (segment, row)));
        }
        let others = asked.into_iter().map(|(session, ..)| session as Arc<dyn Share>).collect();
        let (schema, rows) = (schema.project(&columns), rows.into_iter().flatten().collect());
        Ok(Fetch { schema, segments, others, rows, columns, values: None, trace: None }.start())
    }
}

/// The answering end of a `Session`.
struct Answering {
    table: Arc<Table>,
    exchange: Exchange,
    trace: Arc<Trace>,
    segments: Vec<Arc<dyn Segment>>,
    /// The rows that the caller has been told of. It knows each by its position.
    told: Vec<(usize, RowId)>,
    positions: foldhash::HashMap<(usize, RowId), RowId>,
}

pub(super) async fn answer(
    table: Arc<Table>,
    filter: Option<FilterText>,
    explain: bool,
    exchange: Exchange,
) -> Result<()> {
    let filter = filter.map(|filter| filter.parse(table.schema())).transpose()?;
    let (segments, told, positions) = Default::default();
    let mut this = Answering { table, exchange, trace: Arc::new(Trace::new(explain)), segments, told, positions };
    match this.exchange.receive_with().await? {
        None => Ok(()),
        Some((Ask::Count, _)) => {
            let count = query::count(this.table.view().await?, filter, this.trace.clone()).await?;
            this.reply(count, None).await
        }
        Some((Ask::Scan { columns, limit }, _)) => {
            let mut rows = query::scan(this.table.view().await?, filter, columns, limit, this.trace.clone()).await?;
            while let Some(batch) = rows.batches.try_next().await? {
                this.reply((), Some(batch)).await?;
            }
            this.reply((), None).await
        }
        Some((Ask::Locate, mut key)) => {
            let keys = Keys::encode(key.pop().ok_or_else(ended)?.columns())?;
            this.segments = this.table.newest_first().await?;
            let rows = query::locate(&this.segments, &keys, (0..keys.len()).collect()).await?;
            let rows = Vec::from_iter(rows.into_iter().map(|row| row.map(|row| this.tell(row))));
            this.reply(rows, None).await?;
            while let Some((Ask::Take(rows, columns), _)) = this.exchange.receive_with().await? {
                this.take(rows, columns).await?;
            }
            Ok(())
        }
        Some((first, _)) => this.search(first, filter).await,
    }
}

impl Answering {
    async fn search(mut self, first: Ask, filter: Option<Filter>) -> Result<()> {
        let (view, trace) = (self.table.view().await?, self.trace.clone());
        let allowed = query::allowed(&view, filter.as_ref(), &trace).await?;
        self.segments = view.segments.iter().map(|masked| masked.segment.clone()).collect();
        let (mut next, mut text) = (Some(first), None);
        while let Some(ask) = next {
            match (ask, &mut text) {
                (Ask::Nearest(query, k), _) => {
                    self.rank(vector::nearest(&view, &allowed, &query, k, &trace).await?).await?
                }
                (Ask::Statistics(query), text) => {
                    let gathered = text.insert(Gathered::of(&view, &query, &trace).await?);
                    self.reply(gathered.statistics.clone(), None).await?;
                }
                (Ask::Best(statistics, k), Some(text)) => {
                    text.statistics = statistics;
                    self.rank(text.best(&allowed, k).await?).await?;
                }
                (Ask::Take(rows, columns), _) => self.take(rows, columns).await?,
                _ => return Err(Error::invalid("the steps of a search came out of order")),
            }
            next = self.exchange.receive_with().await?.map(|(ask, _)| ask);
        }
        Ok(())
    }

    fn tell(&mut self, row: (usize, RowId)) -> RowId {
        *self.positions.entry(row).or_insert_with(|| {
            self.told.push(row);
            RowId(self.told.len() as u64 - 1)
        })
    }

    async fn rank(&mut self, hits: Vec<Hit>) -> Result<()> {
        let ranking = Vec::from_iter(hits.into_iter().map(|hit| (self.tell((hit.segment, hit.row)), hit.value)));
        self.reply(ranking, None).await
    }

    async fn take(&mut self, rows: Vec<RowId>, columns: Vec<FieldId>) -> Result<()> {
        let rows: Option<Vec<_>> = rows.iter().map(|row| self.told.get(row.0 as usize).copied()).collect();
        let rows = rows.ok_or_else(|| Error::invalid("a row was asked for that the search did not find"))?;
        let (schema, segments, trace) =
            (self.table.schema().project(&columns), self.segments.clone(), self.trace.clone());
        let fetch = Fetch { schema, segments, others: Vec::new(), rows, columns, values: None, trace: Some(trace) };
        let batch = RecordBatch::try_new(fetch.schema.clone(), fetch.read(&fetch.rows).await?)?;
        self.reply((), Some(batch)).await
    }

    async fn reply(&mut self, value: impl Serialize + Send, batch: Option<RecordBatch>) -> Result<()> {
        let message = pack(&(value, self.trace.take()), batch.iter().map(ipc::write).collect::<Result<_>>()?)?;
        send_unless_in_the_way(&self.exchange.outgoing, message, &self.table.budget).await
    }
}
