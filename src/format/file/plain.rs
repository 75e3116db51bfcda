//! Reads single rows of a column of fixed-width bytes straight from a local file of format 2.0.

use std::sync::Arc;

use super::source::Source;
use crate::error::Result;

pub struct PlainRows {
    pub(super) source: Arc<Source>,
    /// Each page's first row, and where its bytes begin. The first is row 0.
    pub(super) pages: Vec<(u64, u64)>,
}

impl PlainRows {
    /// `bytes` is as long as a row.
    pub fn read(&self, row: u64, bytes: &mut [u8]) -> Result<()> {
        let (first, position) = self.pages[self.pages.partition_point(|&(first, _)| first <= row) - 1];
        self.source.read_at(position + (row - first) * bytes.len() as u64, bytes)
    }
}
