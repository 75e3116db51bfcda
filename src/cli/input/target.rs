//! Fits a file's pieces to a table, and finds the record at fault.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow};
use arrow::array::{Array, RecordBatch};

use super::column::with_value;
use super::{Piece, Spelling, find_field, find_name, quoted};
use crate::cli::output::note_once;
use crate::schema::TableSchema;

/// What one file's rows are to become.
pub struct Target {
    pub table: Arc<TableSchema>,
    /// Whether the columns that a file lacks become null. In a patch or a delete they stay out.
    pub whole_rows: bool,
    pub spelling: Spelling,
    /// Those of the file's `Source`.
    pub partitions: Vec<(String, String)>,
}

impl Target {
    /// The rows of a piece up to its first bad record, and what is wrong with that one.
    pub fn load(&self, piece: &dyn Piece) -> (Vec<RecordBatch>, Option<Error>) {
        let attempt = |records: Range<usize>| -> Result<Vec<_>> {
            piece.parse(records)?.into_iter().filter(|rows| rows.num_rows() > 0).map(|rows| self.fit(rows)).collect()
        };
        let mut error = match attempt(0..piece.records()) {
            Ok(rows) => return (rows, None),
            Err(error) => error,
        };
        // The records before `good` fit, and `error` is about one of `good..bad`.
        let (mut good, mut bad) = (0, piece.records());
        while bad - good > 1 {
            let middle = good.midpoint(bad);
            if attempt(good..middle).is_ok() { good = middle } else { bad = middle }
        }
        // With several bad records, the whole piece's error may have been about a later one.
        error = attempt(good..bad).err().unwrap_or(error);
        match attempt(0..good) {
            Ok(rows) => (rows, Some(error.context(piece.place(good)))),
            Err(error) => (Vec::new(), Some(error.context(piece.place(0)))),
        }
    }

    fn fit(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let rows =
            self.partitions.iter().try_fold(rows, |rows, (name, value)| self.with_partition(rows, name, value))?;
        let fitted = if self.whole_rows { self.table.fit_rows(&rows) } else { self.part_for(&rows)?.fit_rows(&rows) };
        let fitted = fitted.map_err(|misfit| anyhow!("{}", misfit.without_row()))?;
        // The node takes JSON as text, and fitting has encoded it.
        let has_json = fitted.schema_ref().fields().iter().any(|field| lance_arrow::json::has_json_fields(field));
        Ok(if has_json { rows } else { fitted })
    }

    /// The table's key, and those of its other columns that `rows` has.
    fn part_for(&self, rows: &RecordBatch) -> Result<TableSchema> {
        let given = rows.schema_ref().fields().iter().map(|field| self.table.column(field.name()));
        let mut columns = given.collect::<Result<Vec<_>, _>>()?;
        columns.extend(self.table.key());
        columns.sort();
        columns.dedup();
        Ok(TableSchema::described(&self.table.project(&columns), &self.table.key_names())?)
    }

    /// A file's own values in the column count for more than its folder's name.
    fn with_partition(&self, rows: RecordBatch, name: &str, value: &str) -> Result<RecordBatch> {
        let fields = self.table.arrow().fields();
        let in_folder = || format!("the folder {name}={value}");
        let field = &fields[find_field(fields, name).with_context(in_folder)?];
        if rows.column_by_name(field.name()).is_some_and(|own| own.null_count() < own.len()) {
            return Ok(rows);
        }
        with_value(&rows, field, value).with_context(in_folder)
    }

    pub fn is_partition(&self, column: &str) -> bool {
        self.partitions.iter().any(|(name, _)| find_name(&[column], name).is_some())
    }

    /// An upsert replaces whole rows, which surprises someone who meant to update a few columns.
    pub fn note_missing(&self, is_given: impl Fn(&str) -> bool) {
        let nullable = self.table.arrow().fields().iter().filter(|field| self.whole_rows && field.is_nullable());
        let missing = nullable.map(|field| field.name()).filter(|name| !is_given(name) && !self.is_partition(name));
        if let Some(names) = missing.map(|name| quoted(name)).reduce(|before, name| format!("{before}, {name}")) {
            note_once(format!("the file has no column {names}: its rows get null there (`pennon patch` keeps them)"));
        }
    }
}
