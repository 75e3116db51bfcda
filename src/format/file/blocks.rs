//! How a stored column is cut into blocks for the cache, and into chunks for a scan.
//!
//! Rows may differ widely in size, so both follow the file's pages, which tell how large their rows are.

use std::ops::Range;

use arrow::datatypes::DataType;
use lance_encoding::decoder::{ColumnInfo, PageInfo};

/// A block from a disk takes about as long to decode as Lance's decoder takes to start.
const LOCAL_BLOCK_BYTES: usize = 32 << 10;
/// A bucket sends this much in little more than the time of its first byte.
const REMOTE_BLOCK_BYTES: usize = 256 << 10;
/// Values of a fixed size from here on are vectors or the like. Their neighbours are seldom wanted.
const WIDE_BYTES: usize = 256;
/// How much larger values of varying size usually are once decoded.
const EXPANSION: usize = 2;

/// Rows that lie in one page of each of the column's leaves.
struct Span {
    rows: Range<u32>,
    row_bytes: usize,
}

pub(super) struct Blocks {
    spans: Vec<Span>,
    /// The size of every value, if the type fixes it.
    width: Option<usize>,
}

impl Blocks {
    pub fn new(leaves: &[&ColumnInfo], rows: u32, data_type: &DataType) -> Self {
        let leaves: Vec<_> = leaves.iter().map(|leaf| page_ends(leaf, rows)).collect();
        let mut ends: Vec<u32> = leaves.iter().flatten().map(|(end, _)| *end).chain([0, rows]).collect();
        ends.sort_unstable();
        ends.dedup();
        let width = width(data_type);
        let span = |ends: &[u32]| {
            let stored = |pages: &Vec<(u32, usize)>| pages[pages.partition_point(|(end, _)| *end <= ends[0])].1;
            let row_bytes = width.unwrap_or_else(|| 8 + EXPANSION * leaves.iter().map(stored).sum::<usize>());
            Span { rows: ends[0]..ends[1], row_bytes }
        };
        Self { spans: ends.windows(2).map(span).collect(), width }
    }

    pub fn is_wide(&self) -> bool {
        self.width.is_some_and(|width| width >= WIDE_BYTES)
    }

    /// About the size of some rows that are in one block, once decoded.
    pub fn bytes(&self, rows: &Range<u32>) -> usize {
        self.span(rows.start).row_bytes * rows.len()
    }

    pub fn total_bytes(&self) -> usize {
        self.spans.iter().map(|span| span.row_bytes * span.rows.len()).sum()
    }

    /// The blocks that hold some ascending rows, each with how many of them it holds.
    pub fn holding<'a>(
        &'a self,
        mut rows: &'a [u32],
        is_local: bool,
    ) -> impl Iterator<Item = (Range<u32>, usize)> + 'a {
        let block_bytes = if is_local { LOCAL_BLOCK_BYTES } else { REMOTE_BLOCK_BYTES };
        std::iter::from_fn(move || {
            let row = *rows.first()?;
            let span = self.span(row);
            // A power of two, as Lance's own chunks are, so that no chunk is decoded for two blocks.
            let block_rows: u32 =
                if self.is_wide() { 1 } else { 1 << (block_bytes / span.row_bytes.max(4)).max(1).ilog2() };
            let start = row - (row - span.rows.start) % block_rows;
            let end = span.rows.end.min(start.saturating_add(block_rows));
            let held = rows[..rows.len().min((end - row) as usize)].partition_point(|&row| row < end);
            rows = &rows[held..];
            Some((start..end, held))
        })
    }

    /// How many of some ascending rows make about `bytes` once decoded. At least one does.
    pub fn fitting(&self, rows: &[u32], bytes: usize) -> usize {
        let (mut taken, mut room) = (0, bytes);
        while let Some(&row) = rows.get(taken) {
            let span = self.span(row);
            // A dictionary makes a page look far smaller than it is. But no writer makes pages much
            // larger than a chunk, so a chunk takes no more than one page's worth of such rows.
            let row_bytes = span.row_bytes.max(if self.width.is_none() { bytes / span.rows.len() } else { 0 }).max(1);
            let here = rows[taken..].partition_point(|&row| row < span.rows.end);
            if here > room / row_bytes {
                return (taken + room / row_bytes).max(1);
            }
            (taken, room) = (taken + here, room - here * row_bytes);
        }
        taken
    }

    fn span(&self, row: u32) -> &Span {
        &self.spans[self.spans.partition_point(|span| span.rows.end <= row)]
    }
}

/// Where each page of a leaf ends, and its stored bytes for each row.
pub(super) fn page_ends(leaf: &ColumnInfo, rows: u32) -> Vec<(u32, usize)> {
    let per_row = |bytes: u64, rows: u64| bytes.div_ceil(rows.max(1)) as usize;
    // A fixed-size list of structs counts its items. So does any list in format 2.0, where they seldom divide into rows.
    let items: u64 = leaf.page_infos.iter().map(|page| page.num_rows).sum();
    if items == 0 || !items.is_multiple_of(rows.into()) {
        return vec![(rows, per_row(leaf.page_infos.iter().map(page_bytes).sum(), rows.into()))];
    }
    let (row_items, mut end) = (items / u64::from(rows), 0);
    let page = |page: &PageInfo| {
        end += page.num_rows;
        ((end / row_items) as u32, per_row(page_bytes(page), page.num_rows / row_items))
    };
    leaf.page_infos.iter().map(page).collect()
}

pub(super) fn page_bytes(page: &PageInfo) -> u64 {
    page.buffer_offsets_and_sizes.iter().map(|(_, bytes)| bytes).sum()
}

/// The size of every value of a type, if they all have the same.
pub(super) fn width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Null | DataType::Boolean => Some(1),
        DataType::FixedSizeBinary(bytes) => Some(*bytes as usize),
        DataType::FixedSizeList(item, items) => Some(width(item.data_type())? * *items as usize),
        other => other.primitive_width(),
    }
}
