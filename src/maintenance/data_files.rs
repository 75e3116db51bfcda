//! Writes the base table's data files. Each holds all of a fragment's columns, or some beside the files with the others.

use std::sync::Arc;

use arrow::datatypes::DataType;
use lance_table::format::overlay::TOMBSTONE_FIELD_ID;
use lance_table::format::{DataFile, Fragment};

use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, physical_rows};
use crate::format::file::{FileVersion, FragmentWriter};
use crate::index::{Bits, RowSet};
use crate::schema::{FieldId, TableSchema};

/// A chunk of rows, the writer's pages, and the parts that it is uploading.
const WRITER_BYTES: usize = 64 << 20;

/// Refuses new columns that the file format of an adopted table cannot hold.
pub(super) fn check_storable(dataset: &Dataset, columns: &TableSchema) -> Result<()> {
    let needs_2_2 = |field: &&lance_core::datatypes::Field| match field.data_type() {
        DataType::FixedSizeList(item, _) => matches!(item.data_type(), DataType::Struct(_)),
        DataType::Map(..) => true,
        // Format 2.0 reads a null struct back as a struct of nulls.
        DataType::Struct(_) => field.is_blob() || dataset.file_version() == FileVersion::V2_0,
        _ => false,
    };
    let is_old = matches!(dataset.file_version(), FileVersion::V2_0 | FileVersion::V2_1);
    match columns.lance().fields_pre_order().find(needs_2_2) {
        Some(field) if is_old => Err(Error::Invalid(format!(
            "column '{}': the table's files are in Lance's format {}, which cannot store its type",
            field.name,
            dataset.file_version()
        ))),
        _ => Ok(()),
    }
}

pub(super) fn reserve(dataset: &Dataset) -> Reservation {
    let budget = dataset.store().budget();
    budget.reserve(WRITER_BYTES.min(budget.job_bytes()))
}

pub(super) async fn create(dataset: &Dataset, columns: &TableSchema, name: String) -> Result<FragmentWriter> {
    FragmentWriter::named(dataset.store(), dataset.root(), name, columns.lance(), dataset.file_version()).await
}

/// Each of a fragment's files has a value for each of these, dead ones too.
pub(super) fn all_rows(fragment: &Fragment) -> RowSet {
    RowSet::from_fragments([(fragment.id as u32, Arc::new(Bits::full(physical_rows(fragment))))])
}

pub(super) fn bytes(file: &DataFile) -> u64 {
    file.file_size_bytes.get().map_or(0, u64::from)
}

/// Makes `file` the one that holds its columns. `table` are the ids of all the table's fields.
pub(super) fn replace(fragment: &mut Fragment, file: DataFile, table: &[FieldId]) {
    for old in &mut fragment.files {
        old.fields =
            old.fields.iter().map(|id| if file.fields.contains(id) { TOMBSTONE_FIELD_ID } else { *id }).collect();
    }
    fragment.files.push(file);
    drop_unused(fragment, table);
}

/// Lance wants each file to hold some field of the table, and each fragment to have a file.
pub(super) fn drop_unused(fragment: &mut Fragment, table: &[FieldId]) {
    let is_used = |file: &DataFile| file.fields.iter().any(|id| table.contains(id));
    if fragment.files.iter().any(is_used) {
        fragment.files.retain(is_used);
    }
}
