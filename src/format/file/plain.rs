//! Reads single rows of a column of fixed-width bytes straight from a local file of format 2.0.

use std::sync::Arc;

use super::source::Source;
use crate::error::Result;

type ReadRow<'a> = dyn Fn(u64, &mut [u8]) -> Result<()> + 'a;

pub struct PlainRows {
    pub(super) source: Arc<Source>,
    /// Each page's first row, and where its bytes begin. The first is row 0.
    pub(super) pages: Vec<(u64, u64)>,
}

impl PlainRows {
    /// Gives `reads` a function that fills a buffer as long as a row. `None` if the file is no longer local.
    pub fn read<T>(&self, reads: impl FnOnce(&ReadRow<'_>) -> Result<T>) -> Result<Option<T>> {
        self.source.read_now(|local| {
            reads(&|row, bytes| {
                let (first, position) = self.pages[self.pages.partition_point(|&(first, _)| first <= row) - 1];
                local.read_at(position + (row - first) * bytes.len() as u64, bytes)
            })
        })
    }
}
