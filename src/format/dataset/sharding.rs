//! How a table's keys are shared out among shards, now and before it was resharded.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Dataset, Settings};
use crate::schema::FieldId;

/// The namespace in which LanceDB derives shard ids.
const SHARD_NAMESPACE: Uuid = Uuid::from_u128(0x4c534d57_5249_5445_5f53_484152443031);

/// One set of shards. Shard n takes bucket n of `column`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharding {
    /// The version that began it, or 0 for a table's first.
    pub since: u64,
    pub shards: u32,
    pub column: Option<FieldId>,
    /// Added to the orders of its changes, which puts them after those of every earlier sharding.
    pub first_order: u64,
}

/// A sharding whose shards are sealed, and may still hold notes or changes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Retired {
    pub sharding: Sharding,
    /// Random, to name what is cached of it.
    pub id: u64,
    /// These two are in seconds since 1970.
    pub sealed_at: u64,
    pub notes_expire: u64,
    /// The change feed that its logs are kept for. This is cleared before any entry is removed.
    pub feed: Option<u64>,
}

impl Sharding {
    /// A table's first shards have the ids that LanceDB gives them. Later ones have ids that no shard has had.
    pub fn ids(self, incarnation: &str) -> Vec<Uuid> {
        let name = |bucket| match self.since {
            0 if self.shards == 1 => "unsharded".into(),
            0 => format!("bucket-{bucket}"),
            since => format!("{incarnation}/{since}/bucket-{bucket}"),
        };
        (0..self.shards).map(|bucket| Uuid::new_v5(&SHARD_NAMESPACE, name(bucket).as_bytes())).collect()
    }
}

impl Retired {
    pub fn age(&self, now: DateTime<Utc>) -> Duration {
        // `sealed_at` is rounded down.
        let sealed = DateTime::from_timestamp(self.sealed_at.saturating_add(1) as i64, 0).unwrap_or(now);
        (now - sealed).to_std().unwrap_or_default()
    }
}

impl Settings {
    pub fn sharding(&self) -> Sharding {
        Sharding {
            since: self.sharded_since,
            shards: self.shards,
            column: self.shard_by,
            first_order: self.first_order,
        }
    }

    pub fn set_sharding(&mut self, sharding: Sharding) {
        let Sharding { since, shards, column, first_order } = sharding;
        (self.sharded_since, self.shards, self.shard_by, self.first_order) = (since, shards, column, first_order);
    }
}

impl Dataset {
    pub fn sharding(&self) -> Sharding {
        self.settings().map_or(Sharding { since: 0, shards: 1, column: None, first_order: 0 }, Settings::sharding)
    }

    /// Oldest first.
    pub fn retired(&self) -> &[Retired] {
        self.settings().map_or(&[], |settings| &settings.retired)
    }

    /// The shardings that a change feed runs through, oldest first. The last is the present one.
    pub fn feed_shardings(&self, feed: u64) -> Vec<Sharding> {
        let kept = self.retired().iter().filter(|retired| retired.feed == Some(feed));
        kept.map(|retired| retired.sharding).chain([self.sharding()]).collect()
    }

    /// Shard n takes bucket n of `shard_column`.
    pub fn shard_ids(&self) -> Vec<Uuid> {
        self.ids_of(self.sharding())
    }

    pub fn ids_of(&self, sharding: Sharding) -> Vec<Uuid> {
        sharding.ids(self.incarnation().unwrap_or_default())
    }

    /// Each with its bucket.
    pub fn retired_shards(&self) -> Vec<(u32, Uuid)> {
        self.retired().iter().flat_map(|retired| (0..).zip(self.ids_of(retired.sharding))).collect()
    }
}
