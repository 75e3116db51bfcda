//! Reads single vectors and long strings straight from a local file.
//!
//! Lance stores wide values in its "full zip" layout: one after another, each behind a byte that
//! marks a null if the page has any. A value of fixed size is found by arithmetic, and any other
//! through the page's table of positions. The system's cache holds the bytes, so ours need not.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayData, ArrayRef, FixedSizeListArray, GenericByteArray, NullBufferBuilder, make_array};
use arrow::buffer::{Buffer, MutableBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::{BinaryType, ByteArrayType, DataType, LargeBinaryType, LargeUtf8Type, Utf8Type};
use arrow::error::ArrowError;
use lance_encoding::buffer::LanceBuffer;
use lance_encoding::compression::{DecompressionStrategy, DefaultDecompressionStrategy, VariablePerValueDecompressor};
use lance_encoding::data::{BlockInfo, VariableWidthBlock};
use lance_encoding::decoder::{ColumnInfo, PageEncoding, PageInfo};
use lance_encoding::format::metadata::compressive_encoding::Compression;
use lance_encoding::format::metadata::full_zip_layout::Details;
use lance_encoding::format::metadata::page_layout::Layout;
use lance_encoding::format::metadata::{CompressiveEncoding, PageLayout};

use super::blocks::width;
use super::local::Local;
use super::source::Source;
use crate::error::{Error, Result};

/// Strings are read one by one if they are this few, or if they lie this far apart.
const FEW_STRINGS: usize = 32;
/// A read that takes longer than this has waited for the disk, and so most likely will the next ones.
const DISK_READ: Duration = Duration::from_micros(40);

struct Page {
    rows: Range<u32>,
    bytes: Range<u64>,
    /// The length of the mark before each value: 1 if the page has nulls, or else 0.
    mark_bytes: usize,
    values: Values,
}

enum Values {
    /// A bitmap of a vector's non-null items may come between the mark and the value.
    Fixed { bitmap_bytes: usize },
    /// A length comes between the mark and the value.
    Varying { table: u64, entry_bytes: usize, length_bytes: usize, codec: Box<dyn VariablePerValueDecompressor> },
}

/// The pages of a column that are laid out so.
#[derive(Default)]
pub(super) struct Zipped(Vec<Page>);

impl Zipped {
    pub fn new(column: &ColumnInfo, data_type: &DataType) -> Self {
        let mut rows = 0..0;
        let page = |page: &PageInfo| {
            rows = rows.end..rows.end + page.num_rows as u32;
            Page::new(page, rows.clone(), data_type)
        };
        Self(column.page_infos.iter().filter_map(page).collect())
    }

    /// Gives nothing if Lance's decoder has to do it, or would do it faster. `rows` ascend.
    pub fn read(&self, source: &Source, data_type: &DataType, rows: &[u32]) -> Result<Option<ArrayRef>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let is_sparse =
            rows.len() <= FEW_STRINGS || rows.len() * FEW_STRINGS <= (rows[rows.len() - 1] - rows[0]) as usize;
        let read = |file: &Local<'_>| match data_type {
            DataType::Utf8 if is_sparse => self.read_varying::<Utf8Type>(file, rows),
            DataType::LargeUtf8 if is_sparse => self.read_varying::<LargeUtf8Type>(file, rows),
            DataType::Binary if is_sparse => self.read_varying::<BinaryType>(file, rows),
            DataType::LargeBinary if is_sparse => self.read_varying::<LargeBinaryType>(file, rows),
            _ => width(data_type).map_or(Ok(None), |width| self.read_fixed(file, data_type, width, rows)),
        };
        Ok(source.read_now(read)?.flatten())
    }

    fn page(&self, row: u32) -> Option<&Page> {
        self.0.get(self.0.partition_point(|page| page.rows.end <= row)).filter(|page| page.rows.contains(&row))
    }

    fn read_fixed(
        &self,
        file: &Local<'_>,
        data_type: &DataType,
        width: usize,
        rows: &[u32],
    ) -> Result<Option<ArrayRef>> {
        let mut values = MutableBuffer::from_len_zeroed(rows.len() * width);
        let mut nulls = NullBufferBuilder::new(rows.len());
        let (mut stored, mut last_read) = (Vec::new(), Some(Instant::now()));
        while let Some(&first) = rows.get(nulls.len()) {
            if last_read.take_if(|time| std::mem::replace(time, Instant::now()).elapsed() > DISK_READ).is_some() {
                let runs = rows[nulls.len()..].chunk_by(|a, b| a + 1 == *b);
                file.expect(runs.filter_map(|run| Some(self.page(run[0])?.fixed_bytes(run[0], run.len()))));
            }
            let Some(page @ Page { values: Values::Fixed { bitmap_bytes }, .. }) = self.page(first) else {
                return Ok(None);
            };
            let run =
                rows[nulls.len()..].iter().zip(first..page.rows.end).take_while(|(row, next)| *row == next).count();
            let (before, out) = (page.mark_bytes + bitmap_bytes, &mut values[nulls.len() * width..][..run * width]);
            let position = page.fixed_bytes(first, run).start;
            if before == 0 {
                file.read_at(position, out)?;
                nulls.append_n_non_nulls(run);
                continue;
            }
            stored.resize(run * (before + width), 0);
            file.read_at(position, &mut stored)?;
            for (row, out) in stored.chunks(before + width).zip(out.chunks_mut(width)) {
                let is_null = page.is_null(row);
                if !is_null && has_null_item(&row[page.mark_bytes..before], data_type) {
                    return Ok(None);
                }
                nulls.append(!is_null);
                out.copy_from_slice(&row[before..]);
            }
        }
        Ok(Some(fixed_array(data_type, rows.len(), values.into(), nulls.finish())?))
    }

    fn read_varying<T: ByteArrayType>(&self, file: &Local<'_>, rows: &[u32]) -> Result<Option<ArrayRef>> {
        let damaged = |reason: &dyn std::fmt::Display| Error::damaged(file.path(), reason);
        let (mut values, mut lengths) = (Vec::new(), Vec::with_capacity(rows.len()));
        let mut nulls = NullBufferBuilder::new(rows.len());
        for &row in rows {
            let Some(page @ Page { values: Values::Varying { table, entry_bytes, length_bytes, codec }, .. }) =
                self.page(row)
            else {
                return Ok(None);
            };
            let entries = &mut [0; 16][..2 * entry_bytes];
            file.read_at(table + u64::from(row - page.rows.start) * *entry_bytes as u64, entries)?;
            let entry = |bytes: &[u8]| bytes.iter().rev().fold(0, |entry, &byte| entry << 8 | u64::from(byte));
            let (start, end) = (entry(&entries[..*entry_bytes]), entry(&entries[*entry_bytes..]));
            if start >= end || end > page.bytes.end - page.bytes.start {
                return Err(damaged(&format_args!("row {row} lies outside its page")));
            }
            let mut stored = vec![0; (end - start) as usize];
            file.read_at(page.bytes.start + start, &mut stored)?;
            let before = values.len();
            nulls.append(!page.is_null(&stored));
            if !page.is_null(&stored) {
                stored.drain(..stored.len().min(page.mark_bytes + length_bytes));
                values.extend_from_slice(
                    &decompress(codec.as_ref(), stored, *length_bytes).map_err(|error| damaged(&error))?,
                );
            }
            lengths.push(values.len() - before);
        }
        let array = GenericByteArray::<T>::try_new(OffsetBuffer::from_lengths(lengths), values.into(), nulls.finish());
        Ok(Some(Arc::new(array.map_err(|error| damaged(&error))?)))
    }
}

impl Page {
    fn new(page: &PageInfo, rows: Range<u32>, data_type: &DataType) -> Option<Self> {
        let PageEncoding::Structural(PageLayout { layout: Some(Layout::FullZipLayout(layout)) }) = &page.encoding
        else {
            return None;
        };
        if layout.bits_rep != 0 || layout.bits_def > 1 || layout.layers.len() != 1 {
            return None;
        }
        let (mark_bytes, encoding) = (layout.bits_def as usize, layout.value_compression.as_ref()?);
        let (position, bytes) = *page.buffer_offsets_and_sizes.first()?;
        let values = match *layout.details.as_ref()? {
            Details::BitsPerValue(bits) => {
                let bitmap_bytes = bitmap_bytes(encoding, data_type)?;
                let value_bytes = bitmap_bytes + width(data_type).filter(|&width| width > 0)?;
                let adds_up =
                    bits as usize == value_bytes * 8 && bytes as usize == rows.len() * (mark_bytes + value_bytes);
                adds_up.then_some(Values::Fixed { bitmap_bytes })?
            }
            Details::BitsPerOffset(bits @ (32 | 64)) => {
                let (table, table_bytes) = *page.buffer_offsets_and_sizes.get(1)?;
                let entry_bytes =
                    Some(table_bytes as usize / (rows.len() + 1)).filter(|bytes| (1..=8).contains(bytes))?;
                let codec =
                    DefaultDecompressionStrategy::default().create_variable_per_value_decompressor(encoding).ok()?;
                Values::Varying { table, entry_bytes, length_bytes: bits as usize / 8, codec }
            }
            Details::BitsPerOffset(_) => return None,
        };
        Some(Self { rows, bytes: position..position + bytes, mark_bytes, values })
    }

    /// Where some rows lie, if the values are of one width.
    fn fixed_bytes(&self, first: u32, count: usize) -> Range<u64> {
        let each = (self.bytes.end - self.bytes.start) / self.rows.len() as u64;
        let start = self.bytes.start + u64::from(first - self.rows.start) * each;
        start..start + count as u64 * each
    }

    fn is_null(&self, row: &[u8]) -> bool {
        self.mark_bytes > 0 && row[0] != 0
    }
}

/// The length of each value's bitmap, if the values are stored as Arrow holds them.
fn bitmap_bytes(encoding: &CompressiveEncoding, data_type: &DataType) -> Option<usize> {
    let is_plain = |encoding: &CompressiveEncoding| matches!(&encoding.compression, Some(Compression::Flat(flat)) if flat.data.is_none());
    match (encoding.compression.as_ref()?, data_type) {
        (Compression::FixedSizeList(list), DataType::FixedSizeList(item, items)) => {
            let bitmap_bytes = if list.has_validity { (*items as usize).div_ceil(8) } else { 0 };
            (item.data_type().is_primitive() && is_plain(list.values.as_ref()?)).then_some(bitmap_bytes)
        }
        (_, DataType::FixedSizeBinary(_)) => is_plain(encoding).then_some(0),
        _ => None,
    }
}

fn has_null_item(bitmap: &[u8], data_type: &DataType) -> bool {
    let DataType::FixedSizeList(_, items) = data_type else { return false };
    let items_in = |byte: usize| (*items as usize - 8 * byte).min(8) as u32;
    bitmap.iter().enumerate().any(|(byte, bits)| bits.trailing_ones() < items_in(byte))
}

fn fixed_array(
    data_type: &DataType,
    len: usize,
    values: Buffer,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef, ArrowError> {
    Ok(match data_type {
        DataType::FixedSizeList(item, items) => {
            let values = fixed_array(item.data_type(), len * *items as usize, values, None)?;
            Arc::new(FixedSizeListArray::try_new(item.clone(), *items, values, nulls)?)
        }
        _ => make_array(ArrayData::builder(data_type.clone()).len(len).add_buffer(values).nulls(nulls).build()?),
    })
}

/// One value, as the page's codec left it.
fn decompress(
    codec: &dyn VariablePerValueDecompressor,
    stored: Vec<u8>,
    length_bytes: usize,
) -> lance_core::Result<LanceBuffer> {
    let offsets = match length_bytes {
        4 => LanceBuffer::reinterpret_vec(vec![0, stored.len() as u32]),
        _ => LanceBuffer::reinterpret_vec(vec![0, stored.len() as u64]),
    };
    let bits_per_offset = length_bytes as u8 * 8;
    let block = VariableWidthBlock {
        data: stored.into(),
        offsets,
        bits_per_offset,
        num_values: 1,
        block_info: BlockInfo::new(),
    };
    let value = codec.decompress(block)?.as_variable_width().expect("a codec of such values gives such values");
    let len = match value.bits_per_offset {
        32 => value.offsets.borrow_to_typed_slice::<u32>()[1] as usize,
        _ => value.offsets.borrow_to_typed_slice::<u64>()[1] as usize,
    };
    Ok(value.data.slice_with_length(0, len))
}
