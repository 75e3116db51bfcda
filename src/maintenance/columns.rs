//! Keeps the table's columns able to take the rows that its shards hold.
//!
//! Those rows name their columns by id, and another program can give a column a new id or give its
//! id to another column. So the settings record the columns that the shards were last opened with.

use std::collections::HashMap;

use lance_core::datatypes::Schema;

use super::indexes;
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Dataset, Edit, Settings, layout};

/// The recorded columns whose values would be lost, or land in another column. One that was just dropped is not.
fn replaced<'a>(dataset: &Dataset, recorded: &'a [Column]) -> Vec<&'a Column> {
    let now = Column::all(&dataset.manifest().schema);
    let by_id: HashMap<_, _> = now.iter().map(|new| (new.id, new)).collect();
    let by_path: HashMap<_, _> = now.iter().map(|new| (&new.path, new)).collect();
    // Lance gives a dropped column's id to a new one unless some data file lists that id or a higher one. So a new name is
    // known to be a rename only if one of our files does.
    let is_taken = |id| {
        let mut files = dataset.fragments().iter().flat_map(|fragment| &fragment.files);
        files.any(|file| layout::is_ours(layout::DATA, &file.path) && file.fields.iter().any(|&listed| listed >= id))
    };
    let is_other = |old: &Column, new: &Column| old.kind != new.kind || old.path != new.path && !is_taken(old.id);
    let is_replaced = |old: &&Column| {
        by_path.get(&old.path).is_some_and(|new| new.id != old.id)
            || by_id.get(&old.id).is_some_and(|new| is_other(old, new))
    };
    recorded.iter().filter(is_replaced).collect()
}

/// Fails if rows that were written under `settings` cannot be merged into this version.
pub(super) fn check(dataset: &Dataset, settings: &Settings) -> Result<()> {
    let Some(column) = replaced(dataset, &settings.columns).first().copied() else { return Ok(()) };
    Err(Error::Invalid(format!(
        "another program has replaced column '{}' of {}, so the table takes no writes and its unmerged rows stay in \
         the log; undo that commit with Lance's restore, run compact, and change the column while the node is stopped",
        column.path,
        dataset.root()
    )))
}

/// The table's schema made to take nulls wherever the shards' rows may hold them, unless it does already.
pub(super) fn loosened(dataset: &Dataset, settings: &Settings) -> Option<Schema> {
    let (old, mut schema) = (&dataset.manifest().schema, dataset.manifest().schema.clone());
    for field in schema.fields.iter_mut().filter(|field| !field.nullable && !settings.key.contains(&field.name)) {
        field.nullable = !settings.columns.iter().any(|column| column.id == field.id && column.required);
    }
    schema.fields.iter().zip(&old.fields).any(|(new, old)| new.nullable != old.nullable).then_some(schema)
}

/// The commit that lets shards open with this version's columns.
pub(super) fn follow(dataset: &Dataset, settings: &Settings, has_unmerged_rows: bool) -> Result<Edit> {
    if has_unmerged_rows {
        check(dataset, settings)?;
    }
    let schema = loosened(dataset, settings).filter(|_| has_unmerged_rows);
    let settings = recorded(dataset, settings, schema.as_ref().unwrap_or(&dataset.manifest().schema));
    Ok(Edit { settings: Some(settings), schema, ..Edit::default() })
}

/// `settings` for the columns of `schema`, which has this version's ids.
pub(super) fn recorded(dataset: &Dataset, settings: &Settings, schema: &Schema) -> Settings {
    let (replaced, mut next) = (replaced(dataset, &settings.columns), settings.clone());
    next.columns = Column::all(schema);
    next.indexes.retain(|spec| {
        !indexes::is_dropped(dataset, &spec.name) && !replaced.iter().any(|column| column.id == spec.column)
    });
    let routing = next.retired.iter_mut().map(|retired| &mut retired.sharding.column).chain([&mut next.shard_by]);
    for shard_by in routing {
        if let Some(old) = replaced.iter().find(|column| Some(column.id) == *shard_by)
            && let Some(new) = next.columns.iter().find(|new| new.path == old.path)
        {
            *shard_by = Some(new.id);
        }
    }
    next
}
