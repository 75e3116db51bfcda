//! Gives a live table its first key, or its first buckets.

use std::sync::Arc;

use super::{Catalog, Table};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, key_names};
use crate::maintenance::{self, Routing};

impl Catalog {
    /// Refuses, as adoption does, a key that is null in some row or the same in two. Asking again for the same does nothing.
    pub async fn declare_key(self: &Arc<Self>, name: &str, key: Vec<String>) -> Result<Arc<Table>> {
        self.reroute(name, move |table| match key_names(table.schema()) {
            _ if key.is_empty() => Err(Error::invalid("a key needs a column")),
            known if known == key => Ok(None),
            known if known.is_empty() => table.schema().with_key(&key).map(|_| Some(Routing::Key(key.clone()))),
            known => Err(Error::Invalid(format!("the key of table '{}' is {known:?}, and cannot change", table.name))),
        })
        .await
    }

    /// Spreads a table of one shard over buckets of a key column. A table with no key takes that column as its key.
    pub async fn route_by(self: &Arc<Self>, name: &str, buckets: Option<(String, u32)>) -> Result<Arc<Table>> {
        let count = buckets.as_ref().map_or(1, |(_, count)| *count);
        if let Some((column, _)) = &buckets
            && self.table(name).await?.schema().key().is_empty()
        {
            self.declare_key(name, vec![column.clone()]).await?;
        }
        self.reroute(name, move |table| {
            let (schema, shards) = (table.schema(), table.shards.shards().len() as u32);
            let column = buckets.as_ref().map(|(column, _)| schema.column(column)).transpose()?;
            Dataset::check_shards(schema, count)?;
            let streams = table.shards.base().dataset().streams();
            let refusal = match column {
                _ if count == shards && (count == 1 || column == table.shard_column) => return Ok(None),
                _ if shards > 1 => "it has several shards already",
                // Their state is kept by shard.
                _ if streams.sequence.is_some() || streams.feed.is_some() => {
                    "it has a sequence column or a change feed"
                }
                Some(column) if schema.key().contains(&column) => return Ok(Some(Routing::Buckets(column, count))),
                _ => "rows are routed by a key column",
            };
            Err(Error::Invalid(format!("cannot change how table '{}' is sharded: {refusal}", table.name)))
        })
        .await
    }

    /// `plan` gives nothing if the table is as it should be. It is asked again once nothing else can change the table.
    async fn reroute(
        self: &Arc<Self>,
        name: &str,
        plan: impl Fn(&Table) -> Result<Option<Routing>>,
    ) -> Result<Arc<Table>> {
        let table = self.table(name).await?;
        if plan(&table)?.is_none() {
            return Ok(table);
        }
        let paused = Box::pin(self.pause(name)).await?;
        let Some(routing) = plan(paused.table())? else { return Ok(paused.table().clone()) };
        let (base, background) = (paused.table().shards.base().dataset().clone(), self.runtimes().background.clone());
        paused.reopen(async move { background.spawn(maintenance::reroute(base, routing)).await? }).await
    }
}
