//! Rows as JSON Lines that `upsert` reads back unchanged.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Float64Type};
use arrow::error::ArrowError;
use arrow::json::WriterBuilder;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};

pub fn lines(rows: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let builder = WriterBuilder::new().with_explicit_nulls(true).with_encoder_factory(Arc::new(Lossless));
    let mut writer = builder.build::<_, LineDelimited>(Vec::new());
    writer.write(rows)?;
    Ok(writer.into_inner())
}

/// Each value by itself. A null is empty.
pub fn values(field: &FieldRef, array: &dyn Array) -> Result<Vec<String>, ArrowError> {
    let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(Lossless));
    let mut encoder = make_encoder(field, array, &options)?;
    let value = |row| {
        let mut text = Vec::new();
        if array.is_valid(row) {
            encoder.encode(row, &mut text);
        }
        String::from_utf8(text).expect("JSON is UTF-8")
    };
    Ok((0..array.len()).map(value).collect())
}

/// Arrow writes null for a float that is not finite, and refuses a map whose keys are not strings.
#[derive(Debug)]
struct Lossless;

impl EncoderFactory for Lossless {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            float if float.is_floating() && !all_finite(array)? => {
                Box::new(Floats(ArrayFormatter::try_new(array, &FormatOptions::new())?))
            }
            DataType::Map(entries, _) if !array.as_map().key_type().is_string() => {
                let map = array.as_map();
                Box::new(Pairs { offsets: map.value_offsets(), pairs: make_encoder(entries, map.entries(), options)? })
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

fn all_finite(floats: &dyn Array) -> Result<bool, ArrowError> {
    Ok(cast(floats, &DataType::Float64)?.as_primitive::<Float64Type>().values().iter().all(|value| value.is_finite()))
}

/// "NaN", "inf" and "-inf" as strings, since JSON has no such numbers.
struct Floats<'a>(ArrayFormatter<'a>);

impl Encoder for Floats<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        let text = self.0.value(row).to_string();
        let quote = if text.ends_with(char::is_alphabetic) { "\"" } else { "" };
        write!(out, "{quote}{text}{quote}").expect("a vector takes any bytes");
    }
}

/// A map as a list of objects, each with a key and a value.
struct Pairs<'a> {
    offsets: &'a [i32],
    pairs: NullableEncoder<'a>,
}

impl Encoder for Pairs<'_> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.push(b'[');
        for pair in self.offsets[row]..self.offsets[row + 1] {
            out.extend((pair > self.offsets[row]).then_some(b','));
            self.pairs.encode(pair as usize, out);
        }
        out.push(b']');
    }
}
