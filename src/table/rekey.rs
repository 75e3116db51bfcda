//! Gives a live table its first key, or other shards.

use std::sync::Arc;

use super::{Catalog, Table};
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::maintenance;

impl Catalog {
    /// Refuses, as adoption does, a key that is null in some row or the same in two. Asking again for the same does nothing.
    pub async fn declare_key(self: &Arc<Self>, name: &str, key: Vec<String>) -> Result<Arc<Table>> {
        self.reroute(name, move |table| match table.schema().key_names() {
            _ if key.is_empty() => Err(Error::invalid("a key needs a column")),
            known if known == key => Ok(None),
            known if known.is_empty() => {
                table.schema().with_key(&key)?;
                Ok(Some(maintenance::declare_key(table.shards.base().dataset().clone(), key.clone())))
            }
            known => Err(Error::Invalid(format!("the key of table '{}' is {known:?}, and cannot change", table.name))),
        })
        .await
    }

    /// As `reshard`, but a table with no key takes the column as its key. No buckets means one shard.
    pub async fn route_by(self: &Arc<Self>, name: &str, buckets: Option<(String, u32)>) -> Result<Arc<Table>> {
        let Some((column, count)) = buckets else { return self.reshard(name, 1, None).await };
        if self.table(name).await?.schema().key().is_empty() {
            self.declare_key(name, vec![column.clone()]).await?;
        }
        self.reshard(name, count, Some(column)).await
    }

    /// Spreads a table over `count` new shards, by the key column that routes it now unless `shard_by` names another.
    /// Asking for the shards that it has does nothing.
    pub async fn reshard(self: &Arc<Self>, name: &str, count: u32, shard_by: Option<String>) -> Result<Arc<Table>> {
        self.reroute(name, move |table| {
            let (schema, now) = (table.schema(), table.shards.base().dataset().sharding());
            Dataset::check_shards(schema, count)?;
            let column = shard_by.as_ref().map(|name| schema.shard_column(name)).transpose()?.or(now.column);
            let is_same = count == now.shards && (count == 1 || column == now.column);
            Ok((!is_same).then(|| maintenance::reshard(table.shards.clone(), column, count)))
        })
        .await
    }

    /// `plan` gives the commit to make once the shards are closed, or nothing if the table is as it should be. It is
    /// asked again once nothing else can change the table.
    async fn reroute<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        plan: impl Fn(&Table) -> Result<Option<F>>,
    ) -> Result<Arc<Table>> {
        let table = self.table(name).await?;
        if plan(&table)?.is_none() {
            return Ok(table);
        }
        let paused = Box::pin(self.pause(name)).await?;
        let Some(commit) = plan(paused.table())?.map(Box::pin) else { return Ok(paused.table().clone()) };
        let background = self.runtimes().background.clone();
        paused.reopen(async move { background.spawn(commit).await? }).await
    }
}
