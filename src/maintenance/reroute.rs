//! Commits a table's first key, or its first buckets. Its shards are closed, and all their rows merged.

use std::sync::Arc;

use super::adopt::check_keys;
use super::head::{MAX_LOSSES, contended, latest};
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Dataset, Edit};
use crate::schema::FieldId;

pub enum Routing {
    Key(Vec<String>),
    Buckets(FieldId, u32),
}

pub async fn reroute(known: Arc<Dataset>, routing: Routing) -> Result<()> {
    for _ in 0..MAX_LOSSES {
        let dataset = latest(&known).await?;
        let mut settings = dataset.settings().ok_or_else(|| contended(&dataset))?.clone();
        let mut edit = Edit::default();
        match &routing {
            Routing::Key(key) => {
                let schema = dataset.table_schema()?.with_key(key)?;
                if let Some(reason) = check_keys(&dataset, &schema).await? {
                    return Err(Error::Invalid(format!("cannot make ({}) the table's key: {reason}", key.join(", "))));
                }
                settings.key.clone_from(key);
                settings.columns = Column::all(schema.lance());
                settings.shard_by = schema.key().first().copied();
                settings.unique_below = dataset.next_fragment_id();
                settings.streams.break_feed();
                edit.schema = Some(schema.lance().as_ref().clone());
            }
            &Routing::Buckets(column, count) => (settings.shard_by, settings.shards) = (Some(column), count),
        }
        if dataset.commit(&Edit { settings: Some(settings), ..edit }).await?.is_some() {
            return Ok(());
        }
    }
    Err(contended(&known))
}
