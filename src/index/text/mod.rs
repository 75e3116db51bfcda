//! STUB
#![allow(unused)]
use arrow::{array::ArrayRef, datatypes::DataType};
use crate::error::Result;
pub struct LiveText;
#[derive(Clone)]
pub struct TextSnapshot;
impl LiveText {
    pub fn new(options: &crate::schema::TextOptions, column: &DataType) -> Result<Self> { Ok(Self) }
    pub fn append(&mut self, values: &ArrayRef) {}
    pub fn snapshot(&self) -> TextSnapshot { TextSnapshot }
    pub fn bytes(&self) -> usize { 0 }
}
