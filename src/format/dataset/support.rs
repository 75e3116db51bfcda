//! Which Lance tables Pennon can read and commit to without getting them wrong.

use arrow::datatypes::DataType;
use lance_core::datatypes::Field;
use lance_table::feature_flags::*;
use lance_table::format::Manifest;

use super::Dataset;
use crate::error::{Error, Result};
use crate::format::file::FileVersion;
use crate::schema::unreadable_nesting;

const SUPPORTED: u64 = FLAG_DELETION_FILES
    | FLAG_USE_V2_FORMAT_DEPRECATED
    | FLAG_TABLE_CONFIG
    | FLAG_DISABLE_TRANSACTION_FILE
    | FLAG_COVERED_INDEX_METADATA
    | FLAG_MIXED_DATA_FILE_VERSIONS
    | FLAG_MANAGED_BLOBS
    | FLAG_NON_REUSABLE_FIELD_IDS;

const FEATURE_NAMES: [(u64, &str); 4] = [
    (FLAG_STABLE_ROW_IDS, "stable row ids"),
    (FLAG_BASE_PATHS, "files outside its own folder, as a shallow clone does"),
    (FLAG_UNSTABLE_DATA_OVERLAY_FILES, "data overlay files"),
    (FLAG_FRAGMENT_REUSE_INDEX, "a tagged fragment reuse index"),
];

impl Dataset {
    /// Fails with the reason if this version uses a feature of Lance that Pennon lacks.
    pub fn check_supported(&self) -> Result<()> {
        let manifest = self.manifest();
        let flags = (manifest.reader_feature_flags | manifest.writer_feature_flags) & !SUPPORTED;
        let is_nested = |field: &&Field| field.parent_id != -1;
        let is_other_blob = |field: &&Field| field.is_blob() && (!field.is_blob_v2() || is_nested(field));
        let feature = if let Some((_, name)) = FEATURE_NAMES.iter().find(|(flag, _)| flags & flag != 0) {
            name.to_string()
        } else if flags != 0 {
            format!("the Lance feature flags {flags:#x}")
        } else if self.file_version() == FileVersion::V1 {
            "Lance's legacy file format".into()
        } else if let Some(blob) = manifest.schema.fields_pre_order().find(is_other_blob) {
            format!("the blob column '{}', which is nested or not in the Blob v2 layout", blob.name)
        } else if let Some(key) = manifest.schema.unenforced_primary_key().into_iter().find(is_nested) {
            format!("the nested field '{}' as a key, where a key is made of top-level columns", key.name)
        } else if let Some(column) = manifest.schema.fields.iter().find(|field| has_narrow_dictionary(field)) {
            format!(
                "a dictionary with keys of under 32 bits in column '{}', which new values would overflow; \
                 write the table again with that column cast to its values' type, or to a dictionary with int32 keys",
                column.name
            )
        } else if let Some((column, reason)) =
            manifest.schema.fields.iter().find_map(|field| Some((&field.name, unreadable_nesting(&field.data_type())?)))
        {
            format!("the column '{column}', which has {reason}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("Pennon cannot serve {}, because it uses {feature}", self.root)))
    }
}

/// Pennon writes blobs of the kind that Lance calls managed, which a table has to declare.
pub(super) fn allow_managed_blobs(manifest: &mut Manifest) {
    if manifest.schema.fields.iter().any(Field::is_blob) {
        manifest.reader_feature_flags |= FLAG_MANAGED_BLOBS;
        manifest.writer_feature_flags |= FLAG_MANAGED_BLOBS;
    }
}

/// Batches are joined when they are flushed, merged and read, and so are their dictionaries.
fn has_narrow_dictionary(field: &Field) -> bool {
    matches!(field.data_type(), DataType::Dictionary(key, _) if key.primitive_width() < Some(4))
        || field.children.iter().any(has_narrow_dictionary)
}
