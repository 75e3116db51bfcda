//! A table's settings for streams: the order of a key's writes, the pace of the WAL, and the change feed.

use std::time::Duration;

use arrow::datatypes::DataType;
use lance_table::format::pb::transaction::Operation;
use serde::{Deserialize, Serialize};

use super::{Dataset, Edit};
use crate::error::{Error, Result};
use crate::runtime::new_id;
use crate::schema::{FieldId, TableSchema};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Streams {
    /// For each key, the row with the greatest value in this column wins.
    pub sequence: Option<FieldId>,
    /// How long a key's sequence is remembered where no row shows it.
    pub deleted_keys: Duration,
    /// How often the table has been restored. A remembered sequence lasts only while this stays the same.
    pub restores: u64,
    /// The least time between a shard's WAL puts.
    pub wal_gap: Duration,
    pub feed: Option<Feed>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    /// Names one unbroken run of changes. A cursor holds it.
    pub id: u64,
    pub retention: Duration,
    /// The columns whose previous values are logged. Some may have been dropped.
    pub previous: Vec<FieldId>,
    /// The last version that Pennon committed.
    pub seen: u64,
    /// The id that it had when the table was last resharded. That feed is whole from the new shards' first entries on.
    #[serde(default)]
    pub carried: Option<u64>,
}

impl Default for Streams {
    fn default() -> Self {
        let deleted_keys = Duration::from_secs(7 * 24 * 3600);
        Self { sequence: None, deleted_keys, restores: 0, wal_gap: Duration::ZERO, feed: None }
    }
}

impl Feed {
    pub fn new(retention: Duration) -> Self {
        Self { id: feed_id(), retention, previous: Vec::new(), seen: 1, carried: None }
    }
}

impl Streams {
    /// The settings of a new table, which is to have the sequence column of this name, if any.
    pub fn new(schema: &TableSchema, sequence: Option<&str>) -> Result<Self> {
        let Some(name) = sequence else { return Ok(Self::default()) };
        let column = schema.column(name)?;
        let reason = match schema.field(column).data_type() {
            _ if schema.key().is_empty() => "it orders the rows of a key, and the table has no key".into(),
            _ if schema.key().contains(&column) => "it is in the key".into(),
            kind if kind.is_integer() || matches!(kind, DataType::Timestamp(..)) => {
                return Ok(Self { sequence: Some(column), ..Self::default() });
            }
            other => format!("it must be an integer or a timestamp, not {other}"),
        };
        Err(Error::Invalid(format!("column '{name}' cannot be the sequence: {reason}")))
    }

    /// Brings the settings in line with a commit on `parent`.
    pub(super) fn follow(&mut self, parent: &Dataset, edit: &Edit) -> Result<()> {
        if let Some(field) = self.sequence.and_then(|column| parent.manifest().schema.field_by_id(column))
            && edit.schema.as_ref().is_some_and(|schema| schema.field_by_id(field.id).is_none())
        {
            return Err(Error::Invalid(format!("column '{}' is the table's sequence, and must stay", field.name)));
        }
        self.restores += u64::from(edit.restored.is_some());
        let has_other_rows = edit.added.len() + edit.updated.len() + edit.removed.len() > 0;
        let is_upkeep = !edit.merged.is_empty() || edit.is_rewrite || edit.schema.is_some();
        if edit.restored.is_some() || !edit.filled.is_empty() || has_other_rows && !is_upkeep {
            self.break_feed();
        }
        if let Some(feed) = &mut self.feed {
            feed.seen = parent.version() + 1;
        }
        Ok(())
    }

    /// For a commit after which the rows are not what the WAL made them. Older cursors then get an error.
    pub fn break_feed(&mut self) {
        if let Some(feed) = &mut self.feed {
            feed.id = feed_id();
        }
    }
}

fn feed_id() -> u64 {
    new_id().as_u64_pair().1
}

impl Dataset {
    pub fn streams(&self) -> Streams {
        let mut streams = self.settings().map(|settings| settings.streams.clone()).unwrap_or_default();
        // Another program may have dropped it.
        streams.sequence.take_if(|column| self.manifest().schema.field_by_id(*column).is_none());
        streams
    }

    /// Whether the table has a change feed, and another program may have changed rows since Pennon's last commit.
    pub async fn has_changes_past_feed(&self) -> Result<bool> {
        let Some(feed) = self.streams().feed else { return Ok(false) };
        for version in (feed.seen + 1..=self.version()).rev() {
            let keeps_rows = matches!(
                self.at(version).await?.and_then(|dataset| dataset.file.operation()),
                Some(
                    Operation::Rewrite(_)
                        | Operation::CreateIndex(_)
                        | Operation::ReserveFragments(_)
                        | Operation::UpdateConfig(_)
                        | Operation::Project(_)
                )
            );
            if !keeps_rows {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
