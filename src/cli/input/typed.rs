//! Files that carry their own types: Parquet and Arrow.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use arrow::array::{Array, AsArray, RecordBatch, RecordBatchReader};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::{DataType, FieldRef, Int64Type, Schema};
use arrow::ipc::reader::{FileReader, StreamReader};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::{PIECE_BYTES, PIECE_ROWS, Piece, Pieces, Reader, Sampled};

/// What pandas calls a frame's index if it has no name. It holds row numbers, and no data.
const PANDAS_INDEX: &str = "__index_level_0__";

type Batches = Box<dyn RecordBatchReader>;

pub fn parquet(file: File) -> Result<Batches> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).context("it is not a whole Parquet file")?;
    let groups = builder.metadata().row_groups().iter();
    let row_bytes = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(0);
    Ok(Box::new(builder.with_batch_size(piece_rows(row_bytes as usize)).build()?))
}

pub fn arrow_file(file: File) -> Result<Batches> {
    Ok(Box::new(FileReader::try_new(file, None).context("it is not a whole Arrow file")?))
}

pub fn arrow_stream(reader: Reader) -> Result<Batches> {
    Ok(Box::new(StreamReader::try_new(reader, None).context("it is not an Arrow stream")?))
}

fn piece_rows(row_bytes: usize) -> usize {
    (PIECE_BYTES / row_bytes.max(1)).clamp(1, PIECE_ROWS)
}

struct Slice {
    rows: RecordBatch,
    rows_before: usize,
}

impl Piece for Slice {
    fn records(&self) -> usize {
        self.rows.num_rows()
    }

    fn parse(&self, records: Range<usize>) -> Result<RecordBatch> {
        Ok(self.rows.slice(records.start, records.len()))
    }

    fn place(&self, record: usize) -> String {
        format!("row {}", self.rows_before + record + 1)
    }
}

pub fn pieces(batches: Batches, table: &Schema) -> Pieces {
    let row_numbers = batches.schema().index_of(PANDAS_INDEX).ok().filter(|_| table.index_of(PANDAS_INDEX).is_err());
    let mut rows_before = 0;
    Box::new(batches.flat_map(move |batch| {
        let mut batch = match batch {
            Ok(batch) => batch,
            Err(error) => return vec![Err(error).context(format!("it cannot be read past row {rows_before}"))],
        };
        if let Some(position) = row_numbers {
            batch.remove_column(position);
        }
        let bytes: usize = batch.columns().iter().flat_map(|column| column.to_data().get_slice_memory_size()).sum();
        let step = piece_rows(bytes / batch.num_rows().max(1));
        // A batch of about the right size stays whole.
        let step = batch.num_rows().div_ceil((batch.num_rows() / step).max(1)).max(1);
        let slices = (0..batch.num_rows()).step_by(step).map(|start| {
            let rows = batch.slice(start, step.min(batch.num_rows() - start));
            Ok(Box::new(Slice { rows, rows_before: rows_before + start }) as Box<dyn Piece>)
        });
        let slices = slices.collect();
        rows_before += batch.num_rows();
        slices
    }))
}

pub fn sample(mut batches: Batches) -> Result<Vec<Sampled>> {
    let schema = batches.schema();
    let first = batches.find(|batch| !batch.as_ref().is_ok_and(|batch| batch.num_rows() == 0)).transpose()?;
    let sample = |(position, field): (usize, &FieldRef)| {
        let width = match field.data_type() {
            &DataType::FixedSizeList(_, width) => Some(width as usize),
            DataType::List(_) | DataType::LargeList(_) => {
                first.as_ref().and_then(|rows| common_length(rows.column(position)))
            }
            _ => None,
        };
        Sampled { field: field.as_ref().clone(), width }
    };
    Ok(schema.fields().iter().enumerate().filter(|(_, field)| field.name() != PANDAS_INDEX).map(sample).collect())
}

fn common_length(lists: &dyn Array) -> Option<usize> {
    let lengths = cast(&length(lists).ok()?, &DataType::Int64).ok()?;
    let mut lengths = lengths.as_primitive::<Int64Type>().iter().flatten();
    lengths.next().filter(|&first| lengths.all(|length| length == first)).map(|length| length as usize)
}
