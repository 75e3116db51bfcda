//! Blob columns. A row holds only a descriptor, which says where in the table's folder the value's bytes lie.
//!
//! The manifest declares Lance's logical type for the column. Everything else in the engine, and a user who
//! reads it, sees Lance's descriptor struct.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray, StructArray, UInt8Array, UInt32Array, UInt64Array};
use arrow::datatypes::{Field, UInt8Type, UInt32Type, UInt64Type};
use lance_arrow::{ARROW_EXT_NAME_KEY, BLOB_META_KEY, BLOB_V2_EXT_NAME};
use lance_core::datatypes::{BLOB_V2_DESC_FIELDS, BLOB_V2_LOGICAL_TYPE, BlobKind};
use lance_core::utils::blob::validate_managed_reference;

use super::{FieldId, TableSchema};
use crate::error::{Error, Result};

/// A range of one of the table's objects.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Blob {
    /// Relative to the table's folder.
    pub uri: String,
    pub position: u64,
    pub size: u64,
}

impl Blob {
    /// Refuses whatever could lead out of the table's blobs.
    pub fn check(&self) -> Result<()> {
        let is_blob =
            self.uri.ends_with(".blob") && ["_blobs/", "data/"].iter().any(|folder| self.uri.starts_with(folder));
        if !is_blob || validate_managed_reference(&self.uri, self.position, self.size).is_err() {
            let uri: String = self.uri.chars().take(200).collect();
            return Err(Error::Invalid(format!(
                "{uri:?} is not a blob in the table's own folder, and a node reads no other"
            )));
        }
        Ok(())
    }
}

/// One stored value of a blob column.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Descriptor {
    /// A `BlobKind`.
    pub kind: u8,
    pub id: u32,
    pub blob: Blob,
}

impl Descriptor {
    /// The kind that does not depend on the data file that it is in, so that copying a row copies no bytes.
    pub fn managed(blob: Blob) -> Self {
        Self { kind: BlobKind::Managed as u8, id: 0, blob }
    }

    pub fn is_managed(&self) -> bool {
        self.kind == BlobKind::Managed as u8
    }

    /// `column` has the descriptors' type.
    pub fn all(column: &dyn Array) -> impl Iterator<Item = Option<Self>> {
        let column = column.as_struct();
        let [kinds, positions, sizes, ids, uris] = column.columns() else { panic!("a descriptor has five fields") };
        (0..column.len()).map(move |row| {
            let [position, size] = [positions, sizes].map(|values| values.as_primitive::<UInt64Type>().value(row));
            column.is_valid(row).then(|| Self {
                kind: kinds.as_primitive::<UInt8Type>().value(row),
                id: ids.as_primitive::<UInt32Type>().value(row),
                blob: Blob { uri: uris.as_string::<i32>().value(row).into(), position, size },
            })
        })
    }

    pub fn column(values: &[Option<Self>]) -> ArrayRef {
        let blank = Self::default();
        let each = || values.iter().map(|value| value.as_ref().unwrap_or(&blank));
        let columns: Vec<ArrayRef> = vec![
            Arc::new(UInt8Array::from_iter_values(each().map(|value| value.kind))),
            Arc::new(UInt64Array::from_iter_values(each().map(|value| value.blob.position))),
            Arc::new(UInt64Array::from_iter_values(each().map(|value| value.blob.size))),
            Arc::new(UInt32Array::from_iter_values(each().map(|value| value.id))),
            Arc::new(StringArray::from_iter_values(each().map(|value| &value.blob.uri))),
        ];
        let valid = values.iter().map(Option::is_some).collect();
        Arc::new(StructArray::new(BLOB_V2_DESC_FIELDS.clone(), columns, Some(valid)))
    }
}

/// Whether a field is marked as a blob column, in either of Lance's ways.
pub fn is_blob(field: &Field) -> bool {
    field.metadata().contains_key(BLOB_META_KEY) || field.extension_type_name() == Some(BLOB_V2_EXT_NAME)
}

/// The field as a manifest declares a blob column.
pub(super) fn declared(mut field: Field) -> Field {
    field.metadata_mut().insert(ARROW_EXT_NAME_KEY.into(), BLOB_V2_EXT_NAME.into());
    field.with_data_type(BLOB_V2_LOGICAL_TYPE.clone())
}

impl TableSchema {
    pub fn blob_columns(&self) -> &[FieldId] {
        &self.blobs
    }
}
