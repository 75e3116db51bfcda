//! STUB
#![allow(unused)]
use arrow::{array::ArrayRef, datatypes::DataType};
use crate::error::Result;
pub struct LiveVectors;
#[derive(Clone)]
pub struct VectorSnapshot;
impl LiveVectors {
    pub fn new(metric: crate::schema::Metric, column: &DataType) -> Result<Self> { Ok(Self) }
    pub fn append(&mut self, values: &ArrayRef) {}
    pub fn snapshot(&self) -> VectorSnapshot { VectorSnapshot }
    pub fn bytes(&self) -> usize { 0 }
}
impl VectorSnapshot {
    /// Rows of this snapshot that no thread has finished linking or skipping. Searches scan them.
    pub fn unlinked(&self) -> usize { 0 }
    /// Claims up to `at_most` unclaimed rows of this snapshot and links them, and returns how many it claimed.
    /// Many threads call this at once, while the writer appends and readers search. `live` is the memtable's own
    /// live set at this snapshot. A row may be dead in `live` and still live for a reader with an older snapshot.
    pub fn link(&self, live: &crate::index::Bits, at_most: usize) -> usize { 0 }
}
