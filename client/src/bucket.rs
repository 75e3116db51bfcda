//! Lance's bucket transform, which picks a key's shard.
//!
//! It is Murmur3 (x86, 32 bits, seed 0) as Spark computes it: each of the last `len % 4` bytes is
//! sign-extended and mixed as a whole block. Standard Murmur3 libraries differ there.

use arrow::array::{Array, AsArray, downcast_integer_array};
use arrow::datatypes::{ArrowNativeType, DataType};

/// The bucket of each value of a key column, or `None` if no key has its type.
pub fn buckets(column: &dyn Array, count: u32) -> Option<Vec<u32>> {
    fn integers<T: ArrowNativeType + Into<i128>>(values: &[T]) -> Vec<u32> {
        let width = size_of::<T>().max(4);
        values.iter().map(|&value| hash(&value.into().to_le_bytes()[..width])).collect()
    }
    fn strings<'a, T: AsRef<[u8]> + ?Sized + 'a>(values: impl Iterator<Item = Option<&'a T>>) -> Vec<u32> {
        values.map(|value| value.map_or(0, |value| hash(value.as_ref()))).collect()
    }
    let hashes = downcast_integer_array!(
        column => integers(column.values()),
        DataType::Boolean => integers(&column.as_boolean().values().iter().map(u8::from).collect::<Vec<_>>()),
        DataType::Utf8 => strings(column.as_string::<i32>().iter()),
        DataType::LargeUtf8 => strings(column.as_string::<i64>().iter()),
        DataType::Binary => strings(column.as_binary::<i32>().iter()),
        DataType::LargeBinary => strings(column.as_binary::<i64>().iter()),
        _ => return None,
    );
    Some(hashes.into_iter().map(|hash| (hash & 0x7fff_ffff) % count).collect())
}

fn hash(bytes: &[u8]) -> u32 {
    let (whole, rest) = bytes.as_chunks::<4>();
    let blocks = whole.iter().map(|block| u32::from_le_bytes(*block)).chain(rest.iter().map(|&byte| byte as i8 as u32));
    let mixed = blocks.fold(0_u32, |state, block| {
        let block = block.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        (state ^ block).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    });
    let mut state = mixed ^ bytes.len() as u32;
    state = (state ^ state >> 16).wrapping_mul(0x85eb_ca6b);
    state = (state ^ state >> 13).wrapping_mul(0xc2b2_ae35);
    state ^ state >> 16
}

#[cfg(test)]
mod tests {
    use arrow::array::{BooleanArray, Int8Array, Int32Array, Int64Array, StringArray, UInt32Array};

    use super::*;

    fn masked(column: &dyn Array) -> Vec<u32> {
        buckets(column, 1 << 31).unwrap()
    }

    #[test]
    fn hashes_are_those_of_stock_lance() {
        assert_eq!(masked(&Int32Array::from(vec![1])), [2079408170]);
        assert_eq!(masked(&Int64Array::from(vec![1])), [1392991556]);
        assert_eq!(masked(&StringArray::from(vec!["a", "hello"])), [721651713, 840920576]);
    }

    #[test]
    fn narrow_values_hash_as_32_bit_integers() {
        let expected = masked(&Int32Array::from(vec![1, -1]));
        assert_eq!(masked(&Int8Array::from(vec![1, -1])), expected);
        assert_eq!(masked(&UInt32Array::from(vec![1, u32::MAX])), expected);
        assert_eq!(masked(&BooleanArray::from(vec![true])), expected[..1]);
    }
}
