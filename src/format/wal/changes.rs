//! Rows on their way into the WAL, and how they are shared out among entries.

use arrow::array::{Array, ArrayRef, BooleanArray};

use super::{MAX_ENTRY_ROWS, column_bytes};
use crate::schema::FieldId;

/// Deletes share an entry with upserts only while that pads them with fewer bytes of nulls than a put is worth.
const MAX_PADDING_BYTES: usize = 2 << 20;

/// Rows that are all upserts, or all deletes.
#[derive(Debug, Clone)]
pub struct Changes {
    /// One for each of the table's columns. `None` is null in every row, and takes no room if it is so in a whole entry.
    pub(super) columns: Vec<Option<ArrayRef>>,
    pub(super) deletes: bool,
    pub(super) before: Option<Before>,
    pub(super) rows: usize,
    pub(super) bytes: usize,
}

/// What the change feed needs to know of the rows that some changes replace.
#[derive(Debug, Clone)]
pub struct Before {
    pub existed: BooleanArray,
    /// They mean nothing where no row existed.
    pub values: Vec<(FieldId, ArrayRef)>,
}

impl Before {
    pub fn slice(&self, start: usize, rows: usize) -> Self {
        let values = self.values.iter().map(|(column, values)| (*column, values.slice(start, rows)));
        Self { existed: self.existed.slice(start, rows), values: values.collect() }
    }
}

impl Changes {
    pub fn new(columns: Vec<Option<ArrayRef>>, deletes: bool, before: Option<Before>) -> Self {
        let previous = before.iter().flat_map(|before| &before.values).map(|(_, values)| values);
        let bytes = column_bytes(columns.iter().flatten().chain(previous));
        Self { before, ..Self::sized(columns, deletes, bytes) }
    }

    /// For columns that have been through `column_bytes`.
    pub fn sized(columns: Vec<Option<ArrayRef>>, deletes: bool, bytes: usize) -> Self {
        let rows = columns.iter().flatten().next().map_or(0, |column| column.len());
        Self { columns, deletes, before: None, rows, bytes }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn slice(&self, start: usize, rows: usize) -> Self {
        Self {
            columns: self.columns.iter().map(|column| Some(column.as_ref()?.slice(start, rows))).collect(),
            before: self.before.as_ref().map(|before| before.slice(start, rows)),
            bytes: self.bytes / self.rows * rows,
            deletes: self.deletes,
            rows,
        }
    }

    fn previous_columns(&self) -> Option<Vec<FieldId>> {
        Some(self.before.as_ref()?.values.iter().map(|(column, _)| *column).collect())
    }
}

/// The changes of each entry, in order. There is at least one. A null row takes `null_row_bytes`.
pub(super) fn pack<'a>(all: impl Iterator<Item = &'a Changes>, null_row_bytes: usize) -> Vec<Vec<Changes>> {
    let (mut entries, mut entry) = (Vec::new(), Vec::<Changes>::new());
    // The rows of the entry's upserts, and of its deletes.
    let mut rows = [0, 0];
    for changes in all {
        for start in (0..changes.rows).step_by(MAX_ENTRY_ROWS) {
            let piece = changes.slice(start, MAX_ENTRY_ROWS.min(changes.rows - start));
            let kind = usize::from(piece.deletes);
            rows[kind] += piece.rows;
            if rows[0] + rows[1] > MAX_ENTRY_ROWS
                || rows[0] > 0 && rows[1] * null_row_bytes > MAX_PADDING_BYTES
                || entry.last().is_some_and(|last| last.previous_columns() != piece.previous_columns())
            {
                entries.push(std::mem::take(&mut entry));
                rows = [0, 0];
                rows[kind] = piece.rows;
            }
            entry.push(piece);
        }
    }
    entries.push(entry);
    entries
}
