//! STUB
#![allow(unused)]
use super::index::{ColumnSource, IndexTarget, StoredIndex, WrittenIndex};
use crate::{error::Result, index::Bits};
pub async fn write(target: &IndexTarget, snapshot: &crate::index::text::TextSnapshot, live: &Bits) -> Result<WrittenIndex> { todo!() }
pub async fn promote(target: &IndexTarget, source: &StoredIndex, fragment: u32) -> Result<WrittenIndex> { todo!() }
pub async fn build(target: &IndexTarget, source: &dyn ColumnSource) -> Result<WrittenIndex> { todo!() }
pub async fn options_of(index: &StoredIndex) -> Result<crate::schema::TextOptions> { todo!() }
