//! A memtable's ordered index: immutable sorted runs, and a short tail in arrival order.
//!
//! Each row is sorted once, with a few thousand others, and never moved again. That is several
//! times cheaper than inserting it into a tree that snapshots share, and no append pays for a large
//! merge. A search makes two binary searches in each run and one vectorised pass over the tail.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::compute::take;
use arrow::datatypes::DataType;

use super::{Marks, ValueSet, joined, order, ordered_type, ordered_values};
use crate::error::{Error, Result};
use crate::index::{RowId, RowSet};

/// The tail becomes a run once it is this long.
const RUN_ROWS: usize = 4096;
/// The tail is copied into one array once it is in this many.
const TAIL_PIECES: usize = 16;

struct Run {
    values: ArrayRef,
    rows: Vec<u32>,
}

#[derive(Clone, Default)]
pub struct BTreeSnapshot {
    runs: Arc<Vec<Arc<Run>>>,
    tail: Arc<Vec<ArrayRef>>,
    /// The rows in `runs`, which is also the first row of the tail.
    sorted_rows: u32,
}

pub struct LiveBTree {
    state: BTreeSnapshot,
    tail_rows: usize,
    run_bytes: usize,
    /// The size of the array into which the tail was last copied.
    tail_bytes: usize,
}

impl LiveBTree {
    pub fn new(column: &DataType) -> Result<Self> {
        if ordered_type(column).is_none() {
            return Err(Error::Invalid(format!("a BTree index needs values that have an order, not {column}")));
        }
        Ok(Self { state: BTreeSnapshot::default(), tail_rows: 0, run_bytes: 0, tail_bytes: 0 })
    }

    pub fn append(&mut self, values: &ArrayRef) {
        self.try_append(values).expect("the values have the column's type, which has an order");
    }

    fn try_append(&mut self, values: &ArrayRef) -> Result<()> {
        let tail = Arc::make_mut(&mut self.state.tail);
        tail.push(ordered_values(values)?);
        self.tail_rows += values.len();
        if self.tail_rows >= RUN_ROWS {
            let unsorted = joined(&std::mem::take(tail))?;
            let order = order(&unsorted)?;
            let rows = order.values().iter().map(|at| self.state.sorted_rows + at).collect();
            let run = Run { values: take(&unsorted, &order, None)?, rows };
            self.run_bytes += run.values.get_array_memory_size() + size_of_val(&run.rows[..]);
            self.state.sorted_rows += run.rows.len() as u32;
            Arc::make_mut(&mut self.state.runs).push(Arc::new(run));
            (self.tail_rows, self.tail_bytes) = (0, 0);
        } else if tail.len() == TAIL_PIECES {
            *tail = vec![joined(&*tail)?];
            self.tail_bytes = tail[0].get_array_memory_size();
        }
        Ok(())
    }

    pub fn snapshot(&self) -> BTreeSnapshot {
        self.state.clone()
    }

    pub fn bytes(&self) -> usize {
        self.run_bytes + self.tail_bytes
    }
}

impl BTreeSnapshot {
    /// The rows of `within` whose value is in `wanted`.
    pub fn search(&self, wanted: &ValueSet, within: &RowSet) -> Result<RowSet> {
        let mut marks = Marks::new(within);
        for run in self.runs.iter() {
            let spans = if wanted.is_long_for(run.rows.len()) {
                wanted.matches(&run.values)?.set_slices().map(|(start, end)| start..end).collect()
            } else {
                wanted.spans(&run.values)?
            };
            for span in spans {
                marks.extend(run.rows[span].iter().map(|&row| RowId::new(0, row)));
            }
        }
        for (values, first) in self.tail() {
            marks.extend(wanted.matches(values)?.set_indices_u32().map(|at| RowId::new(0, first + at)));
        }
        Ok(marks.finish())
    }

    /// Every value with its row, in pieces that are in no particular order.
    pub fn entries(&self) -> impl Iterator<Item = (ArrayRef, Vec<u32>)> + '_ {
        let tail = self.tail().map(|(values, first)| (values.clone(), (first..).take(values.len()).collect()));
        self.runs.iter().map(|run| (run.values.clone(), run.rows.clone())).chain(tail)
    }

    /// Each piece of the tail, and its first row.
    fn tail(&self) -> impl Iterator<Item = (&ArrayRef, u32)> {
        self.tail
            .iter()
            .scan(self.sorted_rows, |next, values| Some((values, std::mem::replace(next, *next + values.len() as u32))))
    }
}
