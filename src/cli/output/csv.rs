//! Rows as CSV that is safe to open in a spreadsheet.

use std::io::Write;

use anyhow::Result;
use arrow::array::{Array, ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Schema};
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::json;

pub struct CsvWriter<W: Write> {
    writer: csv::Writer<W>,
    verbatim: bool,
    /// How many cells were given an apostrophe.
    pub guarded: u64,
}

impl<W: Write> CsvWriter<W> {
    pub fn new(sink: W, schema: &Schema, delimiter: u8, verbatim: bool) -> Result<Self> {
        let writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(sink);
        let mut this = Self { writer, verbatim, guarded: 0 };
        schema.fields().iter().try_for_each(|field| this.cell(field.name(), true))?;
        this.writer.write_record(None::<&[u8]>)?;
        Ok(this)
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let fields = rows.schema_ref().fields();
        let columns = fields.iter().zip(rows.columns()).map(|(field, array)| cells(field, array));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        for row in 0..rows.num_rows() {
            for (field, cells) in fields.iter().zip(&columns) {
                self.cell(&cells[row], is_text(field.data_type()))?;
            }
            self.writer.write_record(None::<&[u8]>)?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }

    fn cell(&mut self, text: &str, is_text: bool) -> Result<()> {
        let Some(guarded) = (is_text && !self.verbatim).then(|| as_text(text)).flatten() else {
            return Ok(self.writer.write_field(text)?);
        };
        self.guarded += 1;
        Ok(self.writer.write_field(guarded)?)
    }
}

fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(..)) || data_type.is_string()
}

/// With a leading apostrophe, if a spreadsheet would run it as a formula. Quotes do not keep one from that.
fn as_text(text: &str) -> Option<String> {
    text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']).then(|| format!("'{text}"))
}

/// A null is empty, and a nested value is JSON.
fn cells(field: &FieldRef, array: &ArrayRef) -> Result<Vec<String>> {
    if array.data_type().is_nested() {
        return Ok(json::values(field, array)?);
    }
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new())?;
    (0..array.len()).map(|row| Ok(formatter.value(row).try_to_string()?)).collect()
}
