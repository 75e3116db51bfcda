//! Checks and changes a table's settings for streams.

use std::time::Duration;

use futures::future::try_join_all;

use super::Table;
use crate::error::{Error, Result};
use crate::format::dataset::{Feed, Streams};
use crate::schema::{FieldId, TableSchema};

/// Callers give up on a write long before a larger gap would save much more.
const MAX_WAL_GAP: Duration = Duration::from_secs(10);

/// What a user sets. `None` keeps a setting as it is.
#[derive(Debug, Clone, Default)]
pub struct StreamOptions {
    pub wal_gap: Option<Duration>,
    pub deleted_keys: Option<Duration>,
    /// How long the change feed keeps a change. Zero turns it off.
    pub feed: Option<Duration>,
    pub feed_previous: Option<Vec<String>>,
}

impl StreamOptions {
    pub(super) fn applied_to(&self, mut streams: Streams, schema: &TableSchema) -> Result<Streams> {
        streams.wal_gap = self.wal_gap.unwrap_or(streams.wal_gap);
        if streams.wal_gap > MAX_WAL_GAP {
            return Err(Error::TooLarge(format!("the gap between WAL puts is limited to {MAX_WAL_GAP:?}")));
        }
        streams.deleted_keys = self.deleted_keys.unwrap_or(streams.deleted_keys);
        if let Some(retention) = self.feed {
            let feed = streams.feed.map_or_else(|| Feed::new(retention), |feed| Feed { retention, ..feed });
            streams.feed = Some(feed).filter(|_| !retention.is_zero());
        }
        match (&mut streams.feed, &self.feed_previous) {
            (Some(feed), Some(names)) => {
                feed.previous = names.iter().map(|name| schema.column(name)).collect::<Result<_>>()?;
                feed.previous.sort_unstable();
                feed.previous.dedup();
            }
            (None, Some(names)) if !names.is_empty() => {
                return Err(Error::invalid("previous values are kept by the change feed, which has no retention set"));
            }
            _ => {}
        }
        Ok(streams)
    }
}

impl Table {
    pub fn streams(&self) -> Streams {
        self.shards.base().dataset().streams()
    }

    pub fn sequence_column(&self) -> Option<FieldId> {
        self.streams().sequence
    }

    /// The settings hold for every write that comes after this returns.
    pub async fn configure(&self, options: &StreamOptions) -> Result<()> {
        self.maintainer.change_streams(|streams| options.applied_to(streams, self.schema())).await?;
        if let Some(feed) = self.streams().feed {
            try_join_all(Vec::from_iter(self.shards.shards().iter().map(|shard| shard.feed_orders(feed.id)))).await?;
        }
        Ok(())
    }
}
