//! Lance's bucket transform, which picks a key's shard. Clients route by it too, so their crate has the hash.

use arrow::array::Array;

use crate::error::{Error, Result};

/// The bucket of each value of a key column.
pub fn buckets(column: &dyn Array, count: u32) -> Result<Vec<u32>> {
    pennon_client::buckets(column, count)
        .ok_or_else(|| Error::Invalid(format!("rows cannot be routed by a column of type {}", column.data_type())))
}
