//! Replaces a `Table` with one that holds the shards that the cluster now gives this node.
//!
//! The shards that both have stay open throughout. A node gives shards up before it asks for others,
//! so that two nodes never wait for each other.

use std::sync::Arc;

use super::Owners;
use crate::error::Result;
use crate::table::{Catalog, Table, heal};

impl Table {
    /// Whether it has just the shards that the cluster gives this node.
    pub fn is_aligned(&self) -> bool {
        let company = &self.seat.company;
        let has_own = || match company.owners(&self.name) {
            Owners::Here => self.shards.is_whole(),
            Owners::Spread(spread) => spread.count == self.shards.count() && spread.own == self.shards.buckets(),
            Owners::At(_) => false,
        };
        !company.is_some() || has_own() && !self.shards.has_lost_a_shard()
    }

    /// Those of its buckets that it is to go on with. After losing one, it looks in the store for what it should have.
    fn kept_buckets(&self) -> Vec<usize> {
        let mut kept = self.seat.company.buckets(&self.name, self.shards.count());
        kept.retain(|&bucket| self.shards.shard(bucket).is_some() && !self.shards.has_lost_a_shard());
        kept
    }
}

impl Catalog {
    /// Whether the table has no shard open here that is another node's.
    pub fn has_let_go(&self, name: &str) -> bool {
        !self.company().is_overreaching(name)
            && self.open.read().get(name).is_none_or(|table| table.kept_buckets() == table.shards.buckets())
    }

    /// Returns once the table has this node's shards, or is not open.
    pub async fn align(self: &Arc<Self>, name: &str) -> Result<()> {
        let unaligned =
            |catalog: &Self, name: &str| catalog.open.read().get(name).filter(|it| !it.is_aligned()).cloned();
        let Some(seat) = unaligned(self, name).map(|table| table.seat.clone()) else { return Ok(()) };
        let (catalog, name) = (self.clone(), name.to_owned());
        let aligning = seat.home.clone().spawn(async move {
            let _aligning = seat.aligning.lock().await;
            while let Some(table) = unaligned(&catalog, &name) {
                let (mut buckets, mut claim) = (table.kept_buckets(), None);
                if buckets == table.shards.buckets() {
                    let taken = seat.company.take(&name, table.shards.count(), table.parts() > 1).await?;
                    buckets.clone_from(&claim.insert(taken).buckets);
                }
                catalog.in_turn(&name, |catalog, _| async move { catalog.hold(table, buckets).await }).await?;
            }
            Ok(())
        });
        aligning.await?
    }

    /// The old table stays in the catalog until its shards are released, which is what `has_let_go` goes by.
    async fn hold(self: &Arc<Self>, old: Arc<Table>, buckets: Vec<usize>) -> Result<()> {
        if !self.is_serving(&old) {
            return Ok(());
        }
        let _moving = old.seat.moving.write().await;
        old.maintainer.retire();
        old.maintainer.stop().await;
        tracing::info!(table = %old.name, from = ?old.shards.buckets(), to = ?buckets, "this node's shards change");
        let open = async {
            let prepared = old.shards.base().dataset().version();
            let shards = old.shards.with_buckets(buckets.clone(), &old.runtimes).await?;
            shards.inherit_reads(&old.shards);
            Table::over(&old.name, shards, old.seat.clone(), prepared, &old.runtimes).await.map(Arc::new)
        };
        let next = if buckets.is_empty() { Ok(None) } else { Box::pin(open).await.map(Some) };
        let kept = if next.is_ok() { &buckets[..] } else { &[] };
        old.close_shards(|bucket| !kept.contains(&bucket)).await;
        if let Ok(Some(next)) = &next {
            old.seat.pass_to(next);
            self.open.write().insert(old.name.clone(), next.clone());
        } else {
            self.open.write().remove(&old.name);
        }
        next.map(drop).inspect_err(|error| heal::retry_opening(self, &old.name, error))
    }
}
