//! Keeps the map's tables and this node's open ones in step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::Membership;
use super::calls::Topic;
use super::map::{Layout, Map};
use super::presence::TICK;
use crate::error::Result;
use crate::table::{Cluster, Gathered, Owners, moved};

/// A move waits this long for the flushes that make it short.
const FLUSH_TIME: Duration = Duration::from_secs(8);
/// After this long a shard is claimed from an owner that has not released it, which costs the wait for its lease.
const LET_GO_TIME: Duration = Duration::from_secs(2);

struct Pin {
    membership: Arc<Membership>,
    table: String,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.membership.pins.lock();
        pins.entry(self.table.clone()).and_modify(|count| *count -= 1);
        pins.retain(|_, count| *count > 0);
        self.membership.wake.notify_one();
    }
}

#[async_trait]
impl Cluster for Membership {
    fn owners(&self, table: &str) -> Owners {
        let known = self.known.load();
        match known.owners.get(table) {
            Some(owners) => owners.clone(),
            None if known.map.member(self.me.id).is_some() => Owners::Here,
            None => Owners::At(None),
        }
    }

    async fn take(&self, table: &str, parts: usize) -> Result<()> {
        self.refresh().await?;
        self.commit(|map| {
            // A table that was made anew behind the cluster's back may have another number of shards.
            let is_wrong = |it: &Layout| it.owners[0] == self.me.id && ![1, parts].contains(&it.owners.len());
            if map.tables.get(table).map_or(map.members.len() > 1, is_wrong) {
                if !map.is_active(self.me.id) {
                    return Err(moved(table));
                }
                map.tables.insert(table.into(), Layout::at(self.me.id, parts, self.pins.lock().contains_key(table)));
                map.spread(table);
            }
            Ok(())
        })
        .await?;
        self.let_go(table).await;
        Ok(())
    }

    async fn gather(self: Arc<Self>, table: &str) -> Result<Gathered> {
        *self.pins.lock().entry(table.into()).or_default() += 1;
        let (pin, here) = (Pin { membership: self.clone(), table: table.into() }, Layout::at(self.me.id, 1, true));
        // A version that is on its way may have been decided without the pin.
        drop(self.committing.lock().await);
        if !self.map().tables.get(table).map_or(self.is_alone(), |layout| *layout == here) {
            self.change(|map| {
                if !map.is_active(self.me.id) || map.tables.get(table).is_some_and(|it| it.is_pinned && *it != here) {
                    return Err(moved(table));
                }
                map.tables.insert(table.into(), here.clone());
                Ok(())
            })
            .await?;
            self.let_go(table).await;
        }
        // One that cannot be opened whole is closed, and can still be dropped or repaired.
        if let Err(error) = self.catalog.align(table).await {
            tracing::warn!(%table, %error, "a table cannot be opened at this node");
        }
        Ok(Some(Arc::new(pin)))
    }
}

impl Membership {
    async fn let_go(&self, table: &str) {
        let peers = self.peers();
        join_all(Vec::from_iter(peers.iter().map(|peer| peer.ask::<()>(Topic::LetGo(table.into()), LET_GO_TIME))))
            .await;
    }

    /// As `commit`, once the shards that the change would move are flushed.
    pub(super) async fn change(&self, change: impl Fn(&mut Map) -> Result<()>) -> Result<()> {
        let (map, mut losing) = (self.map(), BTreeMap::<Uuid, Vec<String>>::new());
        let mut next = Map::clone(&map);
        change(&mut next)?;
        for (table, layout) in &map.tables {
            for loser in next.tables.get(table).into_iter().flat_map(|next| layout.losers(next)) {
                let tables = losing.entry(loser).or_default();
                tables.extend((tables.last() != Some(table)).then(|| table.clone()));
            }
        }
        let (own, peers) = (losing.remove(&self.me.id).unwrap_or_default(), self.peers());
        let flush = peers
            .iter()
            .filter_map(|peer| Some(peer.ask::<()>(Topic::Flush(losing.remove(&peer.member.id)?), FLUSH_TIME)));
        let theirs = join_all(Vec::from_iter(flush));
        let _ = tokio::join!(theirs, timeout(FLUSH_TIME, self.flush(own)));
        self.commit(change).await
    }

    /// Puts in the map what only this node knows of the tables that it leads. Alone, it adds none unless `is_met`.
    pub(super) fn describe(&self, map: &mut Map, is_met: bool) {
        let (me, pins) = (self.me.id, self.pins.lock());
        let open = BTreeMap::from_iter(
            self.catalog.open_tables().iter().map(|table| (table.name().to_owned(), table.parts())),
        );
        if map.member(me).is_none() {
            return;
        }
        for table in open.keys().chain(pins.keys()).filter(|_| is_met || map.members.len() > 1) {
            map.tables.entry(table.clone()).or_insert_with(|| Layout::at(me, 1, false));
        }
        map.tables.retain(|table, layout| {
            let (was_pinned, is_pinned) = (layout.is_pinned, pins.contains_key(table));
            match open.get(table) {
                _ if layout.owners[0] != me => {}
                // `gather` pins a table that others have shards of, once they have flushed.
                _ if is_pinned => layout.is_pinned |= layout.owners.iter().all(|&owner| owner == me),
                Some(&parts) if was_pinned || layout.owners.len() != parts => *layout = Layout::at(me, parts, false),
                Some(_) => {}
                None => return !was_pinned,
            }
            if layout.is_pinned {
                layout.owners.truncate(1);
            }
            true
        });
    }

    pub(super) async fn rebalance(&self) -> Result<()> {
        self.change(|map| {
            if map.is_active(self.me.id) {
                self.describe(map, false);
                map.rehome();
                map.even_out();
            }
            Ok(())
        })
        .await
    }

    pub(super) fn start_aligning(self: &Arc<Self>, table: &str) {
        let (this, table) = (self.clone(), table.to_owned());
        tokio::spawn(async move {
            if let Err(error) = this.catalog.align(&table).await {
                tracing::warn!(%table, %error, "a table could not take its shards");
            }
        });
    }

    pub(super) async fn align_all(&self) {
        let tables = self.catalog.open_tables();
        join_all(Vec::from_iter(tables.iter().map(|table| self.catalog.align(table.name())))).await;
    }

    /// Follows the map. A table that has lost a shard without the map's saying so is found by looking each tick.
    pub(super) async fn keep_aligned(self: &Arc<Self>) {
        let mut versions = self.versions.subscribe();
        loop {
            if timeout(TICK, versions.changed()).await.is_ok() {
                let this = self.clone();
                tokio::spawn(async move { this.stopping.run_until_cancelled(this.open_listed(Vec::new())).await });
            }
            for table in self.catalog.open_tables().iter().filter(|table| !table.is_aligned()) {
                // This aligns it, and opens it afresh if it had to be closed.
                let (catalog, name) = (self.catalog.clone(), table.name().to_owned());
                tokio::spawn(async move { catalog.open_named(vec![name]).await });
            }
        }
    }

    /// After joining: opens the tables that nobody has, so that their logs are merged even if nobody asks for them.
    pub(super) async fn open_share(&self) {
        let mut unowned = loop {
            match self.rebalance().await.and(self.catalog.candidates().await) {
                Ok(names) => break names,
                Err(error) => tracing::warn!(%error, "cannot look for tables yet"),
            }
            sleep(4 * TICK).await;
        };
        let map = self.map();
        unowned.retain(|table| !map.tables.contains_key(table));
        self.open_listed(unowned).await;
        self.has_opened.store(true, Ordering::SeqCst);
    }

    /// Opens `tables` and those that the map gives this node. A pinned one is left to whoever pinned it.
    async fn open_listed(&self, mut tables: Vec<String>) {
        let map = self.map();
        let own = map.tables.iter().filter(|(_, layout)| !layout.is_pinned && layout.owners.contains(&self.me.id));
        tables.extend(own.map(|(table, _)| table.clone()));
        let missing = self.catalog.open_named(tables).await;
        let forget = |next: &mut Map| {
            let is_as_it_was = |table: &String, layout: &Layout| map.tables.get(table) == Some(layout);
            next.tables.retain(|table, it| {
                !(missing.contains(table) && it.owners[0] == self.me.id && is_as_it_was(table, it))
            });
            Ok(())
        };
        // The next version of the map brings another try.
        let _ = self.commit(forget).await;
    }
}
