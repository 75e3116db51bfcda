//! Rows and schemas as the Arrow IPC streams that messages carry.

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;

use crate::Result;

/// A node refuses a write with more.
const MAX_WRITE_ROWS: usize = 4_000_000;

pub fn encode_schema(schema: &Schema) -> Result<Bytes> {
    Ok(StreamWriter::try_new(Vec::new(), schema)?.into_inner()?.into())
}

pub fn decode_schema(stream: &[u8]) -> Result<SchemaRef> {
    Ok(StreamReader::try_new(stream, None)?.schema())
}

pub fn encode_rows(rows: &RecordBatch) -> Result<Bytes> {
    let mut writer = StreamWriter::try_new(Vec::new(), rows.schema_ref())?;
    writer.write(rows)?;
    Ok(writer.into_inner()?.into())
}

pub(crate) fn decode_rows(stream: &[u8]) -> Result<RecordBatch> {
    let reader = StreamReader::try_new(stream, None)?;
    Ok(concat_batches(&reader.schema(), &reader.collect::<Result<Vec<_>, _>>()?)?)
}

/// Streams of at most `limit` bytes that hold `rows` in order. A row past the limit gets its own.
pub(crate) fn encode_parts(rows: &RecordBatch, limit: usize) -> Result<Vec<Bytes>> {
    let whole = encode_rows(rows)?;
    if whole.len() <= limit && rows.num_rows() <= MAX_WRITE_ROWS || rows.num_rows() <= 1 {
        return Ok(vec![whole]);
    }
    let step = (rows.num_rows() / (whole.len() / limit + 1)).clamp(1, MAX_WRITE_ROWS);
    drop(whole);
    let mut parts = Vec::new();
    for start in (0..rows.num_rows()).step_by(step) {
        parts.extend(encode_parts(&rows.slice(start, step.min(rows.num_rows() - start)), limit)?);
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringArray;

    use super::*;

    #[test]
    fn parts_stay_under_the_limit_and_keep_the_order() {
        let texts = StringArray::from_iter_values((0..200).map(|row| "x".repeat(row * row / 20)));
        let rows = RecordBatch::try_from_iter([("text", Arc::new(texts) as _)]).unwrap();
        let parts = encode_parts(&rows, 8192).unwrap();
        assert!(parts.iter().all(|part| part.len() <= 8192));
        let batches: Vec<_> =
            parts.iter().flat_map(|part| StreamReader::try_new(&part[..], None).unwrap().flatten()).collect();
        assert_eq!(concat_batches(rows.schema_ref(), &batches).unwrap(), rows);
    }
}
