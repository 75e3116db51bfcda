//! What the engine takes for granted of a manifest. Another program's has no checksum, and may hold anything.

use arrow::datatypes::DataType;
use lance_core::datatypes::Field;
use lance_table::format::Manifest;
use object_store::path::Path;

use super::settings::FORMAT_KEY;
use crate::error::{Error, Result};

pub(super) fn check(path: &Path, manifest: &Manifest) -> Result<()> {
    if let Some(format) = manifest.config.get(FORMAT_KEY) {
        return Err(Error::newer_format(path, format));
    }
    // It may be one that a later Lance has added.
    if let Some(field) = manifest.schema.fields_pre_order().find(|field| !has_known_type(field)) {
        let (name, kind) = (&field.name, field.logical_type.to_string());
        return Err(Error::Invalid(format!("cannot read {path}: column {name:?} has the unknown type {kind:?}")));
    }
    let fits = |number: u64| number < u64::from(u32::MAX);
    let rows = manifest.fragments.iter().filter_map(|fragment| fragment.physical_rows).map(|rows| rows as u64);
    if !manifest.max_fragment_id().into_iter().chain(manifest.fragments.iter().map(|it| it.id)).chain(rows).all(fits) {
        return Err(Error::damaged(path, "a fragment's id or its number of rows does not fit a row's address"));
    }
    Ok(())
}

/// Lance's `Field::data_type` panics on any other.
fn has_known_type(field: &Field) -> bool {
    let (kind, has_item) = (field.logical_type.to_string(), field.children.len() == 1);
    match (kind.as_str(), kind.strip_prefix("fixed_size_list:struct:")) {
        ("struct", _) => true,
        ("list" | "list.struct" | "large_list" | "large_list.struct" | "map", _) => has_item,
        (_, Some(size)) => has_item && size.parse::<i32>().is_ok_and(|size| size >= 0),
        _ => DataType::try_from(&field.logical_type)
            .is_ok_and(|known| !matches!(known, DataType::FixedSizeList(_, ..0) | DataType::FixedSizeBinary(..0))),
    }
}
