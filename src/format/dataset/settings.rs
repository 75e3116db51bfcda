//! What Pennon records about a table. It is one JSON value in the table's config, which stock Lance
//! carries from version to version.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, ensure};
use lance_core::datatypes::{Field, Schema};
use serde::{Deserialize, Serialize};

use super::{MAX_SHARDS, Retired, Streams};
use crate::runtime;
use crate::schema::{FieldId, IndexSpec, TableSchema};

pub(super) const CONFIG_KEY: &str = "pennon.table";
/// Only the config of a table in a later format has it.
pub(super) const FORMAT_KEY: &str = "pennon.format";

pub const DEFAULT_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Being adopted. Shards that stock Lance wrote may still hold rows.
    Draining,
    /// The first version of a table that overwrites another, whose files and logged rows are still to be deleted.
    Overwriting,
    Served,
    /// Dropped, with its files kept.
    Released,
    /// Dropped, with files still to delete.
    Purging,
}

impl State {
    /// Whether a call for the table opens it.
    pub fn takes_calls(self) -> bool {
        matches!(self, Self::Overwriting | Self::Served)
    }
}

/// A column or a nested field.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub id: FieldId,
    pub path: String,
    /// Lance's name for its type.
    pub kind: String,
    pub required: bool,
}

impl Column {
    pub fn all(schema: &Schema) -> Vec<Self> {
        fn add(fields: &[Field], prefix: &str, columns: &mut Vec<Column>) {
            for field in fields {
                // A dot in a name must not pass for nesting.
                let path = format!("{prefix}{}", field.name.replace('\\', r"\\").replace('.', r"\."));
                add(&field.children, &format!("{path}."), columns);
                columns.push(Column {
                    id: field.id,
                    path,
                    kind: field.logical_type.to_string(),
                    required: !field.nullable,
                });
            }
        }
        let mut columns = Vec::new();
        add(&schema.fields, "", &mut columns);
        columns
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Differs between tables that have had the same name.
    pub incarnation: String,
    pub state: State,
    pub adopted: bool,
    /// The names of the key's columns, since another program can overwrite the schema that declares them.
    pub key: Vec<String>,
    /// The columns that the shards were last opened with, and so those of their rows.
    pub columns: Vec<Column>,
    pub shards: u32,
    /// The key column whose bucket picks a row's shard.
    pub shard_by: Option<FieldId>,
    /// These two complete the table's `Sharding`.
    #[serde(default)]
    pub sharded_since: u64,
    #[serde(default)]
    pub first_order: u64,
    /// Oldest first.
    #[serde(default)]
    pub retired: Vec<Retired>,
    pub dir_id: String,
    /// An empty table has no index segments to tell these from.
    pub indexes: Vec<IndexSpec>,
    /// The indexes that had segments at Pennon's last commit. One that has none now was dropped by another program.
    pub built: BTreeSet<String>,
    /// The indexes that Pennon has declared, or whose values it has changed, and that do not cover every row yet.
    #[serde(default)]
    pub building: BTreeSet<String>,
    /// How long old versions are kept. `None` is for ever.
    pub retention: Option<Duration>,
    /// Fragments with lower ids repeat no key.
    pub unique_below: u32,
    /// The version at which cleanup last removed uncommitted files. A job that began before it must start again.
    pub swept_at: u64,
    pub streams: Streams,
}

impl Settings {
    pub fn new(schema: &TableSchema, shards: u32) -> Self {
        Self {
            incarnation: runtime::new_id().to_string(),
            state: State::Served,
            adopted: false,
            key: schema.key_names(),
            columns: Column::all(schema.lance()),
            shards,
            shard_by: schema.key().first().copied(),
            sharded_since: 0,
            first_order: 0,
            retired: Vec::new(),
            dir_id: String::new(),
            indexes: schema.indexes().to_vec(),
            built: BTreeSet::new(),
            building: BTreeSet::new(),
            retention: Some(DEFAULT_RETENTION),
            unique_below: 0,
            swept_at: 0,
            streams: Streams::default(),
        }
    }

    pub(super) fn find(config: &HashMap<String, String>) -> anyhow::Result<Option<Self>> {
        let Some(json) = config.get(CONFIG_KEY) else { return Ok(None) };
        let settings: Self = serde_json::from_str(json).with_context(|| format!("its {CONFIG_KEY} is not valid"))?;
        for shards in settings.retired.iter().map(|retired| retired.sharding.shards).chain([settings.shards]) {
            ensure!((1..=MAX_SHARDS).contains(&shards), "its {CONFIG_KEY} names {shards} shards");
        }
        Ok(Some(settings))
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(self).expect("the settings are plain data")
    }
}
