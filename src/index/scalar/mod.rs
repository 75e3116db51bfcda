//! Rows ordered by the value of one column, and the sets of values that filters ask for.
//!
//! Values stay in their Arrow types and have Arrow's order, as in Lance's own BTree: nulls come
//! first, and floats are totally ordered.

mod live;
mod marks;
mod value_set;

#[cfg(test)]
mod tests;

use arrow::array::{Array, ArrayRef, AsArray, DynComparator, Float64Array, UInt32Array, make_comparator};
use arrow::compute::{SortOptions, cast, concat, sort_to_indices};
use arrow::datatypes::{DataType, Float64Type};

pub use live::{BTreeSnapshot, LiveBTree};
pub use marks::Marks;
pub use value_set::ValueSet;

use crate::error::Result;

/// The type in which a column's values are compared, if they have an order.
pub fn ordered_type(column: &DataType) -> Option<&DataType> {
    use DataType::*;
    match column {
        Dictionary(_, values) => ordered_type(values),
        Interval(_) => None,
        Boolean | Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Some(column),
        _ => column.is_primitive().then_some(column),
    }
}

/// A column's values in their `ordered_type`.
pub fn ordered_values(column: &ArrayRef) -> Result<ArrayRef> {
    match column.data_type() {
        DataType::Dictionary(_, values) => Ok(cast(column, values)?),
        _ => Ok(column.clone()),
    }
}

/// Floats in which every NaN is the one that sorts above all numbers.
pub fn with_one_nan(floats: &ArrayRef) -> Result<ArrayRef> {
    let alike = as_f64(floats)?.unary::<_, Float64Type>(|float| if float.is_nan() { f64::NAN } else { float });
    Ok(cast(&alike, floats.data_type())?)
}

fn as_f64(floats: &ArrayRef) -> Result<Float64Array> {
    Ok(cast(floats, &DataType::Float64)?.as_primitive().clone())
}

/// The positions of `values`, in the order of the values.
pub fn order(values: &dyn Array) -> Result<UInt32Array> {
    Ok(sort_to_indices(values, Some(SortOptions::default()), None)?)
}

pub fn comparator(left: &dyn Array, right: &dyn Array) -> Result<DynComparator> {
    Ok(make_comparator(left, right, SortOptions::default())?)
}

/// Joins one array or more.
pub fn joined<'a>(arrays: impl IntoIterator<Item = &'a ArrayRef>) -> Result<ArrayRef> {
    Ok(concat(&arrays.into_iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
}

/// The first position below `len` for which `before` is false, where it is true only for a prefix.
#[inline]
pub fn partition_point(len: usize, before: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, len);
    while low < high {
        let middle = low.midpoint(high);
        (low, high) = if before(middle) { (middle + 1, high) } else { (low, middle) };
    }
    low
}
