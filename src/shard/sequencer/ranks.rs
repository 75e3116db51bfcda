//! The values of a sequence column, of any integer or timestamp type, as numbers in the same order.

use arrow::array::{Array, ArrayRef, AsArray, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type, UInt64Type};

use crate::error::Result;

const SIGN: u64 = 1 << 63;

pub fn ranks(column: &dyn Array) -> Result<UInt64Array> {
    if column.data_type().is_unsigned_integer() {
        return Ok(cast(column, &DataType::UInt64)?.as_primitive::<UInt64Type>().clone());
    }
    Ok(cast(column, &DataType::Int64)?.as_primitive::<Int64Type>().unary(|value| value as u64 ^ SIGN))
}

pub(super) fn values(ranks: UInt64Array, data_type: &DataType) -> Result<ArrayRef> {
    if data_type.is_unsigned_integer() {
        return Ok(cast(&ranks, data_type)?);
    }
    Ok(cast(&ranks.unary::<_, Int64Type>(|rank| (rank ^ SIGN) as i64), data_type)?)
}
