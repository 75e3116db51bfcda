//! Which Lance tables Pennon can read and commit to without getting them wrong.

use arrow::datatypes::DataType;
use lance_core::datatypes::Field;
use lance_table::feature_flags::*;

use super::Dataset;
use crate::error::{Error, Result};
use crate::format::file::FileVersion;

const SUPPORTED: u64 = FLAG_DELETION_FILES
    | FLAG_USE_V2_FORMAT_DEPRECATED
    | FLAG_TABLE_CONFIG
    | FLAG_DISABLE_TRANSACTION_FILE
    | FLAG_COVERED_INDEX_METADATA
    | FLAG_MIXED_DATA_FILE_VERSIONS
    | FLAG_NON_REUSABLE_FIELD_IDS;

const FEATURE_NAMES: [(u64, &str); 5] = [
    (FLAG_STABLE_ROW_IDS, "stable row ids"),
    (FLAG_BASE_PATHS, "files outside its own folder, as a shallow clone does"),
    (FLAG_UNSTABLE_DATA_OVERLAY_FILES, "data overlay files"),
    (FLAG_FRAGMENT_REUSE_INDEX, "a tagged fragment reuse index"),
    (FLAG_MANAGED_BLOBS, "managed blobs"),
];

impl Dataset {
    /// Fails with the reason if this version uses a feature of Lance that Pennon lacks.
    pub fn check_supported(&self) -> Result<()> {
        let manifest = self.manifest();
        let flags = (manifest.reader_feature_flags | manifest.writer_feature_flags) & !SUPPORTED;
        let feature = if let Some((_, name)) = FEATURE_NAMES.iter().find(|(flag, _)| flags & flag != 0) {
            name.to_string()
        } else if flags != 0 {
            format!("the Lance feature flags {flags:#x}")
        } else if self.file_version() == FileVersion::V1 {
            "Lance's legacy file format".into()
        } else if let Some(blob) = manifest.schema.fields_pre_order().find(|field| field.is_blob()) {
            format!("the blob column '{}'", blob.name)
        } else if let Some(column) = manifest.schema.fields.iter().find(|field| has_narrow_dictionary(field)) {
            format!(
                "a dictionary with keys of under 32 bits in column '{}', which new values would overflow; \
                 write the table again with that column cast to its values' type, or to a dictionary with int32 keys",
                column.name
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!("Pennon cannot serve {}, because it uses {feature}", self.root)))
    }
}

/// Batches are joined when they are flushed, merged and read, and so are their dictionaries.
fn has_narrow_dictionary(field: &Field) -> bool {
    matches!(field.data_type(), DataType::Dictionary(key, _) if key.primitive_width() < Some(4))
        || field.children.iter().any(has_narrow_dictionary)
}
