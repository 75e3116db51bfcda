//! Keys of any type as byte strings that sort as the keys do.

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, LargeBinaryBuilder, downcast_integer_array};
use arrow::datatypes::{ArrowNativeType, DataType};

use crate::error::{Error, Result};

/// One key for each row, in the encoding that Lance's MemWAL uses to index a composite key.
///
/// Each column gives `0x01` and then eight big-endian bytes for an integer (the top bit flipped if
/// it is signed), one byte for a Boolean, or a string's bytes with `00` written as `00 FF` and
/// `00 00` at the end.
#[derive(Debug, Clone)]
pub struct Keys(LargeBinaryArray);

type Encoder<'a> = Box<dyn Fn(usize, &mut Vec<u8>) + 'a>;

impl Keys {
    pub fn supports(data_type: &DataType) -> bool {
        use DataType::{Binary, Boolean, LargeBinary, LargeUtf8, Utf8};
        data_type.is_integer() || matches!(data_type, Boolean | Utf8 | LargeUtf8 | Binary | LargeBinary)
    }

    /// `columns` are the key's, in key order.
    pub fn encode(columns: &[ArrayRef]) -> Result<Self> {
        if columns.iter().any(|column| column.null_count() > 0) {
            return Err(Error::invalid("a key is null"));
        }
        let encoders = columns.iter().map(|column| encoder(column.as_ref())).collect::<Result<Vec<_>>>()?;
        let rows = columns.first().map_or(0, |column| column.len());
        let mut keys = LargeBinaryBuilder::with_capacity(rows, rows * 9 * columns.len());
        let mut key = Vec::new();
        for row in 0..rows {
            key.clear();
            for encode in &encoders {
                key.push(1);
                encode(row, &mut key);
            }
            keys.append_value(&key);
        }
        Ok(Self(keys.finish()))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, row: usize) -> &[u8] {
        self.0.value(row)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        (0..self.len()).map(|row| self.get(row))
    }

    /// The position of each key's first occurrence, in ascending order.
    pub fn distinct(&self) -> Vec<usize> {
        let (mut positions, mut seen) = (Vec::from_iter(0..self.len()), foldhash::HashSet::default());
        if positions.len() > 1 {
            positions.retain(|&at| seen.insert(self.get(at)));
        }
        positions
    }

    pub fn bytes(&self) -> usize {
        self.0.get_buffer_memory_size()
    }

    pub fn as_array(&self) -> &LargeBinaryArray {
        &self.0
    }
}

/// From keys that are encoded already.
impl<'a> FromIterator<&'a [u8]> for Keys {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(keys: I) -> Self {
        Self(LargeBinaryArray::from_iter_values(keys.into_iter().collect::<Vec<_>>()))
    }
}

fn encoder(column: &dyn Array) -> Result<Encoder<'_>> {
    fn escaped<'a>(value: impl Fn(usize) -> &'a [u8] + 'a) -> Encoder<'a> {
        Box::new(move |row, key| {
            for run in value(row).split_inclusive(|&byte| byte == 0) {
                key.extend_from_slice(run);
                key.extend(run.ends_with(&[0]).then_some(0xFF));
            }
            key.extend([0, 0]);
        })
    }
    fn integer<T: ArrowNativeType + Into<i128>>(values: &[T], signed: bool) -> Encoder<'_> {
        let flip = u64::from(signed) << 63;
        Box::new(move |row, key| key.extend((values[row].into() as u64 ^ flip).to_be_bytes()))
    }
    Ok(downcast_integer_array!(
        column => integer(column.values(), column.data_type().is_signed_integer()),
        DataType::Boolean => Box::new(|row, key| key.push(column.as_boolean().value(row).into())),
        DataType::Utf8 => { let column = column.as_string::<i32>(); escaped(|row| column.value(row).as_bytes()) }
        DataType::LargeUtf8 => { let column = column.as_string::<i64>(); escaped(|row| column.value(row).as_bytes()) }
        DataType::Binary => { let column = column.as_binary::<i32>(); escaped(|row| column.value(row)) }
        DataType::LargeBinary => { let column = column.as_binary::<i64>(); escaped(|row| column.value(row)) }
        other => return Err(Error::Invalid(format!("a key cannot be of type {other}"))),
    ))
}
