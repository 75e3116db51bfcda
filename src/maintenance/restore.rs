//! Makes an old version's rows, columns and indexes those of a new version.
//!
//! The merge marks and the fragment ids that have been used stay as they are, which Lance's own
//! restore would take back. So no generation is merged a second time.

use lance_table::format::IndexMetadata;
use lance_table::system_index::is_system_index;

use super::Maintainer;
use super::head::Head;
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Dataset, Edit, Settings, is_untrained, key_names};

impl Maintainer {
    /// The table is paused, and `past` is held.
    pub async fn restore(&self, past: &Dataset) -> Result<()> {
        self.job(async { self.base.turn().await?.commit_last(|head| restoration(head, past)).await }).await
    }
}

fn restoration(head: &Head, past: &Dataset) -> Result<Edit> {
    let (now, schema) = (head.dataset(), past.table_schema()?);
    let refusal = |reason: &str| Err(Error::Invalid(format!("cannot restore version {}: {reason}", past.version())));
    if schema.key() != head.schema.key() {
        return refusal("it does not have the table's key, so it may repeat one; scan it and upsert its rows instead");
    }
    if past.file_version() != now.file_version() {
        return refusal("its files are in another version of Lance's format than the table's are now");
    }
    let settings = Settings {
        key: key_names(&schema),
        columns: Column::all(schema.lance()),
        indexes: schema.indexes().to_vec(),
        // If another program committed that version, the next head looks for the keys that it repeats.
        unique_below: past.settings().map_or(0, |settings| settings.unique_below),
        ..head.settings().clone()
    };
    let is_usable = |index: &&IndexMetadata| {
        !is_system_index(index) && is_untrained(index)
            || past.indexes().iter().any(|searchable| searchable.metadata.uuid == index.uuid)
    };
    Ok(Edit {
        restored: Some(past.version()),
        removed: now.fragments().iter().map(|fragment| fragment.id as u32).collect(),
        added: past.fragments().to_vec(),
        removed_indexes: now.listed_indexes().iter().map(|index| index.uuid).collect(),
        added_indexes: past.listed_indexes().iter().filter(is_usable).cloned().collect(),
        schema: Some(past.manifest().schema.clone()),
        settings: Some(settings),
        ..Edit::default()
    })
}
