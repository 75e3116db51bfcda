//! What pandas does with a frame's index when it writes Parquet or Arrow.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array};
use arrow::datatypes::Schema;
use serde::Deserialize;
use serde_json::Value;

/// The column for an index that has no name. It holds row numbers, and no data.
pub const UNNAMED_INDEX: &str = "__index_level_0__";

/// A named index of evenly spaced integers gets no column, and is only described in the schema's metadata.
#[derive(Deserialize)]
pub struct RangeIndex {
    pub name: String,
    start: i64,
    stop: i64,
    step: i64,
}

impl RangeIndex {
    pub fn of(schema: &Schema) -> Option<Self> {
        let frame: Value = serde_json::from_str(schema.metadata().get("pandas")?).ok()?;
        let index = Self::deserialize(&frame["index_columns"][0]).ok()?;
        (index.step != 0 && schema.index_of(&index.name).is_err()).then_some(index)
    }

    /// A file with only some of a frame's rows may still have its metadata, which then does not say which they are.
    pub fn has_rows(&self, rows: usize) -> bool {
        let span = (i128::from(self.stop) - i128::from(self.start)) * i128::from(self.step.signum());
        (span.max(0) as u128).div_ceil(self.step.unsigned_abs().into()) == rows as u128
    }

    pub fn values(&self, first: usize, rows: usize) -> ArrayRef {
        let value = |row: usize| self.start.wrapping_add(self.step.wrapping_mul(row as i64));
        Arc::new(Int64Array::from_iter_values((first..first + rows).map(value)))
    }
}
