//! Tells a shard that has broken down from one that another node has taken.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;

use super::ShardSet;
use crate::error::{Error, Result};

/// The shards that this process has lost to a successor, without having handed them over.
pub static FENCINGS: LazyLock<Counter> = LazyLock::new(Counter::default);

impl ShardSet {
    /// Whether a shard has stopped, and none is known to have a successor.
    pub fn has_broken_down(&self) -> bool {
        let failures = || self.shards().iter().filter_map(|shard| shard.state.check().err());
        failures().next().is_some() && !failures().any(|error| matches!(error, Error::Fenced { .. }))
    }

    /// Whether another of Pennon's nodes has claimed a shard.
    pub fn has_lost_a_shard(&self) -> bool {
        self.shards().iter().any(|shard| matches!(shard.state.check(), Err(Error::Fenced { by_pennon: true, .. })))
    }

    /// Returns once no former owner of a shard can answer a read any more.
    pub async fn outlast_predecessors(&self) {
        for shard in self.shards() {
            shard.state.lease.outlast_predecessors().await;
        }
    }

    /// Asks the store whether any shard has a successor, which one that has stopped would not notice.
    pub async fn check_for_successors(&self) -> Result<()> {
        for shard in self.shards() {
            shard.state.notice(shard.state.manifests.refresh().await)?;
        }
        Ok(())
    }
}
