//! Reads vectors out of an Arrow column.

use arrow::array::{Array, AsArray, FixedSizeListArray};
use arrow::datatypes::{DataType, Float16Type, Float32Type, Float64Type};
use half::slice::HalfFloatSliceExt;

/// The width of a vector column, or `None` for a column of any other type.
pub fn dimensions_of(column: &DataType) -> Option<usize> {
    match column {
        DataType::FixedSizeList(item, width @ 1..) if item.data_type().is_floating() => Some(*width as usize),
        _ => None,
    }
}

/// The rows of a vector column, as `f32`s.
pub struct Vectors<'a> {
    list: &'a FixedSizeListArray,
    converted: Vec<f32>,
}

impl<'a> Vectors<'a> {
    /// `column` has a type that [`dimensions_of`] accepts.
    pub fn new(column: &'a dyn Array) -> Self {
        Self { list: column.as_fixed_size_list(), converted: Vec::new() }
    }

    /// `None` if the vector or any of its components is null.
    pub fn get(&mut self, row: usize) -> Option<&[f32]> {
        let (items, width) = (self.list.values(), self.list.value_length() as usize);
        let range = row * width..(row + 1) * width;
        let has_gap = || items.nulls().is_some_and(|nulls| nulls.slice(range.start, width).null_count() > 0);
        if self.list.is_null(row) || has_gap() {
            return None;
        }
        if let Some(items) = items.as_primitive_opt::<Float32Type>() {
            return Some(&items.values()[range]);
        }
        if let Some(items) = items.as_primitive_opt::<Float16Type>() {
            self.converted.resize(width, 0.0);
            items.values()[range].convert_to_f32_slice(&mut self.converted);
        } else {
            self.converted.clear();
            self.converted.extend(items.as_primitive::<Float64Type>().values()[range].iter().map(|&item| item as f32));
        }
        Some(&self.converted)
    }
}
