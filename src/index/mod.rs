//! Indexes over a growing set of rows. Nothing here does I/O.
//!
//! Each has one writer, which appends rows, and hands out snapshots that any thread can search
//! while it goes on. An index knows nothing of rewrites: a search is given the rows that it may return.

mod row_set;
pub mod scalar;
pub mod text;
pub mod vector;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field};

pub use row_set::{Bits, RowId, RowSet};

use crate::error::{Error, Result};
use crate::schema::IndexKind;

/// A memtable's index of one column. The n-th row appended is row n of fragment 0.
pub enum LiveIndex {
    Vector(vector::LiveVectors),
    Text(text::LiveText),
    BTree(scalar::LiveBTree),
}

/// A live index as it stood after some append.
#[derive(Clone)]
pub enum IndexSnapshot {
    Vector(vector::VectorSnapshot),
    Text(text::TextSnapshot),
    BTree(scalar::BTreeSnapshot),
}

impl LiveIndex {
    /// Fails with the reason if a column of this type cannot have such an index.
    pub fn new(kind: &IndexKind, column: &DataType) -> Result<Self> {
        Ok(match kind {
            IndexKind::Vector(metric) => Self::Vector(vector::LiveVectors::new(*metric, column)?),
            IndexKind::Text(options) => Self::Text(text::LiveText::new(options, column)?),
            IndexKind::BTree => Self::BTree(scalar::LiveBTree::new(column)?),
        })
    }

    /// As `new`, for an index that a user asks for.
    pub fn check(kind: &IndexKind, column: &Field) -> Result<()> {
        let refusal = |error: Error| Error::Invalid(format!("cannot index column '{}': {error}", column.name()));
        Self::new(kind, column.data_type()).map(drop).map_err(refusal)
    }

    /// Cannot fail, because the rows are durable by now. A tombstone comes as a null.
    pub fn append(&mut self, values: &ArrayRef) {
        match self {
            Self::Vector(index) => index.append(values),
            Self::Text(index) => index.append(values),
            Self::BTree(index) => index.append(values),
        }
    }

    /// Called after every commit, so it costs next to nothing.
    pub fn snapshot(&self) -> IndexSnapshot {
        match self {
            Self::Vector(index) => IndexSnapshot::Vector(index.snapshot()),
            Self::Text(index) => IndexSnapshot::Text(index.snapshot()),
            Self::BTree(index) => IndexSnapshot::BTree(index.snapshot()),
        }
    }

    /// The memory held, reserved space included and the appended arrays left out.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Vector(index) => index.bytes(),
            Self::Text(index) => index.bytes(),
            Self::BTree(index) => index.bytes(),
        }
    }
}
