//! Commits a table's first key, or other shards, and removes the old shards in time.

use std::sync::Arc;

use futures::future::try_join_all;

use super::Progress;
use super::adopt::check_keys;
use super::base::Base;
use super::head::{Head, MAX_LOSSES, contended, latest};
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Dataset, Edit, Retired, Settings, Sharding};
use crate::runtime;
use crate::schema::FieldId;
use crate::shard::ShardSet;
use crate::shard::feed::order_after;

/// Old notes stay for so many seconds after they expire, for the nodes whose clocks are behind.
const NOTES_GRACE: u64 = 600;

/// The table's shards are closed, and all their rows merged.
pub async fn declare_key(known: Arc<Dataset>, key: Vec<String>) -> Result<()> {
    for _ in 0..MAX_LOSSES {
        let dataset = latest(&known).await?;
        let mut settings = dataset.settings().ok_or_else(|| contended(&dataset))?.clone();
        let schema = dataset.table_schema()?.with_key(&key)?;
        if let Some(reason) = check_keys(&dataset, &schema).await? {
            return Err(Error::Invalid(format!("cannot make ({}) the table's key: {reason}", key.join(", "))));
        }
        settings.key.clone_from(&key);
        settings.columns = Column::all(schema.lance());
        settings.shard_by = schema.key().first().copied();
        settings.unique_below = dataset.next_fragment_id();
        settings.streams.break_feed();
        let edit = Edit { settings: Some(settings), schema: Some(schema.lance().as_ref().clone()), ..Edit::default() };
        if dataset.commit(&edit).await?.is_some() {
            return Ok(());
        }
    }
    Err(contended(&known))
}

/// `old` has all of the table's shards. They are closed, and all their rows merged. `shard::seal` has the reasoning.
pub async fn reshard(old: Arc<ShardSet>, column: Option<FieldId>, shards: u32) -> Result<()> {
    let known = old.base().dataset().clone();
    for _ in 0..MAX_LOSSES {
        let head = Box::pin(Head::settle(latest(&known).await?, Some(&known))).await?;
        let (dataset, mut settings) = (head.dataset(), head.settings().clone());
        let sealed = try_join_all(Vec::from_iter(old.shards().iter().map(|shard| shard.seal(dataset)))).await?;
        let expiries = sealed.iter().flat_map(|manifest| manifest.note_files()).map(|listed| listed.expires);
        let last_position = sealed.iter().map(|manifest| manifest.flushed_position()).max().unwrap_or(0);
        let feed = settings.streams.feed.as_mut().map(|feed| *feed.carried.insert(feed.id));
        let sharding = settings.sharding();
        settings.retired.push(Retired {
            sharding,
            id: runtime::new_id().as_u64_pair().1,
            sealed_at: runtime::unix_seconds(),
            notes_expire: expiries.max().unwrap_or(0),
            feed,
        });
        let first_order = sharding.first_order + order_after(last_position);
        settings.set_sharding(Sharding { since: dataset.version() + 1, shards, column, first_order });
        if dataset.commit(&Edit { settings: Some(settings), ..Edit::default() }).await?.is_some() {
            return Ok(());
        }
    }
    Err(contended(&known))
}

/// Removes the logs of retired shards once the change feed is past them, and their notes once those have expired.
/// The table forgets them when only their fences are left.
pub(super) async fn collect_retired(base: &Base, progress: &Progress) -> Result<()> {
    if base.shards.base().dataset().retired().is_empty() {
        return Ok(());
    }
    let dataset = base.change_settings(|_, settings| Ok(past_old_changes(settings))).await?.dataset().clone();
    let mut emptied = Vec::new();
    for retired in dataset.retired() {
        let keeps_notes = retired.notes_expire.saturating_add(NOTES_GRACE) > runtime::unix_seconds();
        let (bytes, is_read) = base.shards.collect_retired(&dataset, retired, keeps_notes).await?;
        progress.add(|report| report.bytes_removed += bytes);
        emptied.extend((retired.feed.is_none() && !keeps_notes && !is_read).then_some(retired.id));
    }
    let forget = |_: &Head, mut settings: Settings| {
        settings.retired.retain(|retired| !emptied.contains(&retired.id));
        Ok(settings)
    };
    base.change_settings(forget).await.map(drop)
}

/// The feed has no gap, so it gives up the oldest shardings first.
fn past_old_changes(mut settings: Settings) -> Settings {
    let (feed, now) = (settings.streams.feed.as_ref(), runtime::now());
    let is_kept = |retired: &&Retired| {
        feed.is_some_and(|feed| retired.feed == Some(feed.id) && retired.age(now) < feed.retention)
    };
    let past = settings.retired.len() - settings.retired.iter().rev().take_while(is_kept).count();
    settings.retired[..past].iter_mut().for_each(|retired| retired.feed = None);
    settings
}
