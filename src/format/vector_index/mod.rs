//! STUB
#![allow(unused)]
use super::index::{ColumnSource, IndexTarget, StoredIndex, WrittenIndex};
use crate::{error::Result, index::Bits};
pub async fn write(target: &IndexTarget, snapshot: &crate::index::vector::VectorSnapshot, live: &Bits) -> Result<WrittenIndex> { todo!() }
pub async fn promote(target: &IndexTarget, source: &StoredIndex, fragment: u32) -> Result<WrittenIndex> { todo!() }
pub async fn build(target: &IndexTarget, source: &dyn ColumnSource) -> Result<WrittenIndex> { todo!() }
pub async fn metric_of(index: &StoredIndex) -> Result<Option<crate::schema::Metric>> { todo!() }
