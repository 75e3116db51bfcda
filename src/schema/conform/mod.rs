//! Brings a user's rows into exactly a table's schema, or says which value does not fit.
//!
//! A column that has the table's type already is checked and not copied.

mod nested;
mod scalar;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fmt::{self, Display};

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, new_null_array};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Int64Type, Schema};
use arrow::error::ArrowError;

use super::storable::fixed_bytes;
use super::{Descriptor, TableSchema, is_blob, unknown_column};
use crate::error::{Error, Result};

/// For each string or binary column of a key.
const MAX_KEY_BYTES: i64 = 4096;

/// Missing columns, dictionaries, runs and views let a small message stand for a huge batch.
const MAX_BATCH_BYTES: usize = 1 << 30;

/// Why rows do not fit a table.
#[derive(Debug, Default)]
pub struct Misfit {
    /// A dotted path. Empty if the reason names the column itself, or is about the whole batch.
    column: String,
    /// Counted from 0.
    row: Option<usize>,
    reason: String,
    past_limit: bool,
}

type Fit<T = ArrayRef> = std::result::Result<T, Misfit>;

impl Misfit {
    /// For a caller that names the row in its own way.
    pub fn without_row(self) -> Self {
        Self { row: None, ..self }
    }

    fn new(reason: impl Display) -> Self {
        Self { reason: reason.to_string(), ..Self::default() }
    }

    fn at(row: usize, reason: impl Display) -> Self {
        Self { row: Some(row), ..Self::new(reason) }
    }

    fn wrong_type(given: &DataType, wanted: &DataType) -> Self {
        Self::new(format!("expected {wanted}, found {given}"))
    }

    fn within(mut self, name: &str) -> Self {
        self.column = if self.column.is_empty() { name.to_owned() } else { format!("{name}.{}", self.column) };
        self
    }

    /// From an item's position to that of the list which holds it.
    fn in_list(mut self, list_of: impl FnOnce(usize) -> usize) -> Self {
        self.row = self.row.map(list_of);
        self
    }
}

impl Display for Misfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.row {
            Some(row) => write!(f, "column '{}', row {row}: {}", self.column, self.reason),
            None if self.column.is_empty() => f.write_str(&self.reason),
            None => write!(f, "column '{}': {}", self.column, self.reason),
        }
    }
}

impl From<ArrowError> for Misfit {
    fn from(error: ArrowError) -> Self {
        Self::new(error)
    }
}

impl From<Misfit> for Error {
    fn from(misfit: Misfit) -> Self {
        if misfit.past_limit { Self::TooLarge(misfit.to_string()) } else { Self::invalid(misfit) }
    }
}

impl TableSchema {
    /// A user's rows in exactly this schema, or an error that names the column.
    pub fn conform_rows(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        Ok(self.fit_rows(rows)?)
    }

    /// As `conform_rows`, for a caller that knows where each row came from.
    pub fn fit_rows(&self, rows: &RecordBatch) -> Fit<RecordBatch> {
        let given = rows.schema_ref().fields();
        let columns = Fitter::default().by_name(given, rows.columns(), self.arrow.fields(), rows.num_rows(), None)?;
        for &column in &self.key {
            let position = self.position(column);
            check_key(&columns[position], self.arrow.field(position))?;
        }
        Ok(RecordBatch::try_new(self.arrow.clone(), columns)?)
    }

    /// The key's columns, in key order and in the table's types, from a user's keys.
    ///
    /// They are taken by name. For a key of one column, a lone column of any name will do, unless
    /// it is named after another of the table's: its values are then surely not keys.
    pub fn conform_keys(&self, keys: &RecordBatch) -> Result<Vec<ArrayRef>> {
        if self.key.is_empty() {
            return Err(Error::invalid("the table has no key, so its rows cannot be named by one"));
        }
        let given = keys.schema_ref().fields();
        let lone = self.key.len() == 1 && given.len() == 1 && self.arrow.index_of(given[0].name()).is_err();
        let mut fitter = Fitter::default();
        let mut conform = |field: &Field| {
            let mut named = (0..given.len()).filter(|&position| lone || given[position].name() == field.name());
            let column = match (named.next(), named.next()) {
                (Some(position), None) => fitter.field(keys.column(position), field, None),
                (None, _) => Err(Misfit::new("it is part of the key, and is missing")),
                _ => Err(Misfit::new("it is given twice")),
            };
            let column = column.map_err(|misfit| misfit.within(field.name()))?;
            check_key(&column, field)?;
            Ok(column)
        };
        self.key.iter().map(|&column| conform(self.field(column))).collect()
    }
}

/// Looks for nulls again, since an adopted table's key column may be nullable.
fn check_key(column: &ArrayRef, field: &Field) -> Fit<()> {
    if let Some(row) = first_null(column, None) {
        return Err(Misfit::at(row, "a key cannot be null").within(field.name()));
    }
    let Some(lengths) = lengths(column) else { return Ok(()) };
    let lengths = lengths.as_primitive::<Int64Type>().values();
    let Some(row) = lengths.iter().position(|&length| length > MAX_KEY_BYTES) else { return Ok(()) };
    let reason = format!("the key has {} bytes, and the limit is {MAX_KEY_BYTES}", lengths[row]);
    Err(Misfit { past_limit: true, ..Misfit::at(row, reason) }.within(field.name()))
}

/// The bytes or items in each value, as `Int64`, for the types where that varies.
fn lengths(array: &dyn Array) -> Option<ArrayRef> {
    if array.data_type().is_primitive() {
        return None;
    }
    cast(&length(array).ok()?, &DataType::Int64).ok()
}

fn is_shown(shown: Option<&NullBuffer>, row: usize) -> bool {
    shown.is_none_or(|shown| shown.is_valid(row))
}

fn first_null(array: &dyn Array, shown: Option<&NullBuffer>) -> Option<usize> {
    let nulls = array.logical_nulls().filter(|nulls| nulls.null_count() > 0)?;
    let null = !nulls.inner();
    shown.map_or_else(|| null.clone(), |shown| &null & shown.inner()).set_indices().next()
}

/// Converts the arrays of one batch.
///
/// Its methods take `shown`, which marks the slots whose parents are not null. The other slots may
/// hold anything, and are not judged.
#[derive(Default)]
struct Fitter {
    bytes: usize,
}

impl Fitter {
    /// Called before allocating.
    fn spend(&mut self, count: usize, bytes_each: usize) -> Fit<()> {
        self.bytes = self.bytes.saturating_add(count.saturating_mul(bytes_each));
        if self.bytes > MAX_BATCH_BYTES {
            let reason = "the batch takes more than the limit of 1 GiB in the table's types; send fewer rows at a time";
            return Err(Misfit { past_limit: true, ..Misfit::new(reason) });
        }
        Ok(())
    }

    /// The columns of a batch, or the fields of a struct.
    fn by_name(
        &mut self,
        given: &Fields,
        arrays: &[ArrayRef],
        wanted: &Fields,
        rows: usize,
        shown: Option<&NullBuffer>,
    ) -> Fit<Vec<ArrayRef>> {
        let mut sources = vec![None; wanted.len()];
        let positions: HashMap<_, _> = wanted.iter().map(|field| field.name()).zip(0..).collect();
        for (field, array) in given.iter().zip(arrays) {
            let Some(&position): Option<&usize> = positions.get(field.name()) else {
                return Err(Misfit::new(unknown_column(field.name(), &Schema::new(wanted.clone()))));
            };
            if sources[position].replace(array).is_some() {
                return Err(Misfit::new("it is given twice").within(field.name()));
            }
        }
        let any_shown = shown.map_or(rows > 0, |shown| shown.null_count() < rows);
        let fit = |(field, source): (&FieldRef, Option<&ArrayRef>)| {
            match source {
                Some(array) => self.field(array, field, shown),
                None if any_shown && !field.is_nullable() => Err(Misfit::new("it is missing, and cannot be null")),
                None => self.nulls(field.data_type(), rows),
            }
            .map_err(|misfit| misfit.within(field.name()))
        };
        wanted.iter().zip(sources).map(fit).collect()
    }

    fn nulls(&mut self, data_type: &DataType, rows: usize) -> Fit {
        self.spend(rows, fixed_bytes(data_type))?;
        Ok(new_null_array(data_type, rows))
    }

    fn field(&mut self, array: &ArrayRef, field: &Field, shown: Option<&NullBuffer>) -> Fit {
        let fitted = if lance_arrow::json::is_json_field(field) {
            scalar::json(&self.unpack(array)?, shown)?
        } else {
            self.array(array, field.data_type(), shown)?
        };
        // Lance's writer would refuse some others, and a row that is logged must be flushable.
        let is_stray = |value: Descriptor| !value.is_managed() || value.blob.check().is_err();
        if is_blob(field)
            && let Some(row) = Descriptor::all(&fitted).position(|value| value.is_some_and(is_stray))
        {
            return Err(Misfit::at(row, "this is not the descriptor of a blob in the table's own folder"));
        }
        if !field.is_nullable()
            && let Some(row) = first_null(&fitted, shown)
        {
            let is_key = field.metadata().contains_key(lance_core::datatypes::LANCE_UNENFORCED_PRIMARY_KEY);
            return Err(Misfit::at(row, if is_key { "a key cannot be null" } else { "the value cannot be null" }));
        }
        Ok(fitted)
    }

    fn array(&mut self, array: &ArrayRef, wanted: &DataType, shown: Option<&NullBuffer>) -> Fit {
        if array.data_type() == wanted && !wanted.is_nested() {
            return Ok(array.clone());
        }
        let array = &self.unpack(array)?;
        // Whatever type a producer guessed for a column of nulls, no value is at stake.
        if array.logical_null_count() == array.len() {
            return self.nulls(wanted, array.len());
        }
        match wanted {
            DataType::Struct(fields) => self.structs(array, fields, shown),
            DataType::FixedSizeList(item, width) => self.fixed_lists(array, item, *width, shown),
            DataType::List(_) | DataType::LargeList(_) | DataType::Map(..) => self.lists(array, wanted, shown),
            // Only an adopted table has one.
            DataType::Dictionary(_, values) => Ok(cast(&self.array(array, values, shown)?, wanted)?),
            _ => {
                self.spend(array.len(), fixed_bytes(wanted))?;
                scalar::convert(array, wanted, shown)
            }
        }
    }

    /// The same values, in a type that holds each of them once for each row.
    fn unpack(&mut self, array: &ArrayRef) -> Fit {
        let plain = match array.data_type() {
            DataType::Dictionary(_, values) => values.as_ref().clone(),
            DataType::RunEndEncoded(_, values) => values.data_type().clone(),
            DataType::ListView(item) | DataType::LargeListView(item) => DataType::LargeList(item.clone()),
            DataType::Utf8View => DataType::Utf8,
            DataType::BinaryView => DataType::Binary,
            _ => return Ok(array.clone()),
        };
        self.spend(array.len(), fixed_bytes(&plain))?;
        if let Some(lengths) = lengths(array) {
            let total = arrow::compute::sum(lengths.as_primitive::<Int64Type>()).unwrap_or(0);
            let bytes_each = match &plain {
                DataType::List(item) | DataType::LargeList(item) => fixed_bytes(item.data_type()),
                _ => 1,
            };
            self.spend(total as usize, bytes_each)?;
        }
        self.unpack(&cast(array, &plain)?)
    }
}
