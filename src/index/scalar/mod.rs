//! STUB
#![allow(unused)]
use arrow::{array::ArrayRef, datatypes::DataType};
use crate::error::Result;
pub struct LiveBTree;
#[derive(Clone)]
pub struct BTreeSnapshot;
impl LiveBTree {
    pub fn new(column: &DataType) -> Result<Self> { Ok(Self) }
    pub fn append(&mut self, values: &ArrayRef) {}
    pub fn snapshot(&self) -> BTreeSnapshot { BTreeSnapshot }
    pub fn bytes(&self) -> usize { 0 }
}
