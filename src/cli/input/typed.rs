//! Files that carry their own types: Parquet and Arrow.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{Array, AsArray, RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow::compute::cast;
use arrow::compute::kernels::length::length;
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type, Schema};
use arrow::ipc::reader::{FileReader, StreamReader};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::pandas::{RangeIndex, UNNAMED_INDEX};
use super::{PIECE_BYTES, PIECE_ROWS, Piece, Pieces, Reader, Sampled, Target, find_name};

pub struct Batches {
    reader: Box<dyn RecordBatchReader>,
    /// What a row takes in the file on average, if that is not what it takes in memory.
    row_bytes: Option<f64>,
}

pub fn parquet(file: File) -> Result<Batches> {
    let file_bytes = file.metadata()?.len();
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).context("it is not a whole Parquet file")?;
    let row_bytes = Some(file_bytes as f64 / builder.metadata().file_metadata().num_rows().max(1) as f64);
    let groups = builder.metadata().row_groups().iter();
    let unpacked = groups.map(|group| group.total_byte_size() / group.num_rows().max(1)).max().unwrap_or(0);
    let rows = builder.metadata().file_metadata().num_rows() as usize;
    let index = RangeIndex::of(builder.schema()).filter(|index| index.has_rows(rows));
    let reader = builder.with_batch_size(piece_rows(unpacked as usize)).build()?;
    Ok(Batches { reader: with_index(reader, index), row_bytes })
}

pub fn arrow_file(file: File) -> Result<Batches> {
    let reader = FileReader::try_new(file.try_clone()?, None).context("it is not a whole Arrow file")?;
    // Such a file does not state its number of rows.
    let rows = || FileReader::try_new(&file, None)?.map(|batch| Ok(batch?.num_rows())).sum::<Result<usize>>();
    let index = RangeIndex::of(&reader.schema()).filter(|index| rows().is_ok_and(|rows| index.has_rows(rows)));
    Ok(Batches { reader: with_index(reader, index), row_bytes: None })
}

pub fn arrow_stream(reader: Reader) -> Result<Batches> {
    let reader = StreamReader::try_new(reader, None).context("it is not an Arrow stream")?;
    Ok(Batches { reader: Box::new(reader), row_bytes: None })
}

fn with_index(reader: impl RecordBatchReader + 'static, index: Option<RangeIndex>) -> Box<dyn RecordBatchReader> {
    let Some(index) = index else { return Box::new(reader) };
    let field = Arc::new(Field::new(&index.name, DataType::Int64, true));
    let schema = Arc::new(Schema::new([&[field], &reader.schema().fields()[..]].concat()));
    let (whole, mut rows_before) = (schema.clone(), 0);
    let batches = reader.map(move |batch| {
        let (_, mut columns, rows) = batch?.into_parts();
        columns.insert(0, index.values(rows_before, rows));
        rows_before += rows;
        RecordBatch::try_new(whole.clone(), columns)
    });
    Box::new(RecordBatchIterator::new(batches, schema))
}

fn piece_rows(row_bytes: usize) -> usize {
    (PIECE_BYTES / row_bytes.max(1)).clamp(1, PIECE_ROWS)
}

struct Slice {
    rows: RecordBatch,
    rows_before: usize,
    row_bytes: f64,
}

impl Piece for Slice {
    fn records(&self) -> usize {
        self.rows.num_rows()
    }

    fn parse(&self, records: Range<usize>) -> Result<Vec<RecordBatch>> {
        Ok(vec![self.rows.slice(records.start, records.len())])
    }

    fn place(&self, record: usize) -> String {
        format!("row {}", self.rows_before + record + 1)
    }

    fn file_bytes(&self) -> usize {
        (self.row_bytes * self.records() as f64) as usize
    }
}

pub fn pieces(Batches { reader, row_bytes }: Batches, target: &Target) -> Pieces {
    let names: Vec<_> = target.table.arrow().fields().iter().map(|field| field.name()).collect();
    let (mut kept, mut fields) = (Vec::new(), Vec::new());
    for (position, field) in reader.schema().fields().iter().enumerate() {
        let name = find_name(&names, field.name()).map_or(field.name(), |own| names[own]);
        if name != UNNAMED_INDEX || names.contains(&name) {
            kept.push(position);
            fields.push(field.as_ref().clone().with_name(name));
        }
    }
    let schema = Arc::new(Schema::new(fields));
    target.note_missing(|name| schema.index_of(name).is_ok());

    let mut rows_before = 0;
    Box::new(reader.flat_map(move |batch| {
        let columns = |batch: RecordBatch| kept.iter().map(|&position| batch.column(position).clone()).collect();
        let batch = match batch.and_then(|batch| RecordBatch::try_new(schema.clone(), columns(batch))) {
            Ok(batch) => batch,
            Err(error) => return vec![Err(error).context(format!("it cannot be read past row {rows_before}"))],
        };
        let bytes: usize = batch.columns().iter().flat_map(|column| column.to_data().get_slice_memory_size()).sum();
        let row_bytes = row_bytes.unwrap_or(bytes as f64 / batch.num_rows() as f64);
        let step = piece_rows(bytes / batch.num_rows().max(1));
        // A batch of about the right size stays whole.
        let step = batch.num_rows().div_ceil((batch.num_rows() / step).max(1)).max(1);
        let slices = (0..batch.num_rows()).step_by(step).map(|start| {
            let rows = batch.slice(start, step.min(batch.num_rows() - start));
            Ok(Box::new(Slice { rows, rows_before: rows_before + start, row_bytes }) as Box<dyn Piece>)
        });
        let slices = slices.collect();
        rows_before += batch.num_rows();
        slices
    }))
}

pub fn sample(Batches { reader: mut batches, .. }: Batches) -> Result<Vec<Sampled>> {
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
    Ok(schema.fields().iter().enumerate().filter(|(_, field)| field.name() != UNNAMED_INDEX).map(sample).collect())
}

fn common_length(lists: &dyn Array) -> Option<usize> {
    let lengths = cast(&length(lists).ok()?, &DataType::Int64).ok()?;
    let mut lengths = lengths.as_primitive::<Int64Type>().iter().flatten();
    lengths.next().filter(|&first| lengths.all(|length| length == first)).map(|length| length as usize)
}
