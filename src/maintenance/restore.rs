//! Makes an old version's rows, columns and indexes those of a new version.
//!
//! The merge marks and the fragment ids that have been used stay as they are, which Lance's own
//! restore would take back. So no generation is merged a second time.

use std::sync::Arc;

use lance_table::format::IndexMetadata;
use lance_table::system_index::is_system_index;

use super::head::Head;
use super::{Maintainer, adopt};
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Dataset, Edit, Settings, is_untrained};
use crate::schema::{FieldId, TableSchema};
use crate::segment::StoredSegment;

impl Maintainer {
    /// The schema that a restore of `past` would give the table, if it can be restored.
    pub async fn check_restore(&self, past: &Arc<StoredSegment>) -> Result<Arc<TableSchema>> {
        let (head, dataset) = (self.job(self.base.latest()).await?, past.dataset());
        let refusal = |reason: &str| Error::Invalid(format!("cannot restore version {}: {reason}", dataset.version()));
        if dataset.file_version() != head.dataset().file_version() {
            return Err(refusal("its files are in another version of Lance's format than the table's are now"));
        }
        let (then, key) = (past.schema(), head.schema.key());
        let is_there = |&id: &FieldId| {
            then.columns().contains(&id) && then.field(id).data_type() == head.schema.field(id).data_type()
        };
        if !key.iter().all(is_there) || !then.key().is_empty() && then.key() != key {
            return Err(refusal("the table had another key then"));
        }
        if then.key() == key {
            return Ok(then.clone());
        }
        let names = Vec::from_iter(key.iter().map(|&id| then.field(id).name().clone()));
        let keyed = then.with_key(&names)?;
        if let Some(reason) = adopt::check_keys(dataset, &keyed).await? {
            return Err(refusal(&format!("it is from before the table had its key, and {reason}")));
        }
        Ok(Arc::new(TableSchema::new(keyed.lance().as_ref().clone(), then.indexes().to_vec())))
    }

    /// The table is paused, and `past` is held.
    pub async fn restore(&self, past: &Dataset, schema: &TableSchema) -> Result<()> {
        self.job(async { self.base.turn().await?.commit_last(|head| Ok(restoration(head, past, schema))).await }).await
    }
}

fn restoration(head: &Head, past: &Dataset, schema: &TableSchema) -> Edit {
    let now = head.dataset();
    let settings = Settings {
        key: schema.key_names(),
        columns: Column::all(schema.lance()),
        indexes: schema.indexes().to_vec(),
        // If another program committed that version, the next head looks for the keys that it repeats.
        unique_below: past.settings().map_or(0, |settings| settings.unique_below),
        building: past.settings().map(|settings| settings.building.clone()).unwrap_or_default(),
        ..head.settings().clone()
    };
    let is_usable = |index: &&IndexMetadata| {
        !is_system_index(index) && is_untrained(index)
            || past.indexes().iter().any(|searchable| searchable.metadata.uuid == index.uuid)
    };
    Edit {
        restored: Some(past.version()),
        removed: now.fragments().iter().map(|fragment| fragment.id as u32).collect(),
        added: past.fragments().to_vec(),
        removed_indexes: now.listed_indexes().iter().map(|index| index.uuid).collect(),
        added_indexes: past.listed_indexes().iter().filter(is_usable).cloned().collect(),
        schema: Some(schema.lance().as_ref().clone()),
        settings: Some(settings),
        ..Edit::default()
    }
}
