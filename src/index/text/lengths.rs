//! How many terms each row has, and their total over the rows that are live.

use std::ops::AddAssign;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::index::Bits;

/// As in Lance, a row with no terms is not part of the corpus.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Totals {
    pub rows: u64,
    pub terms: u64,
}

impl Totals {
    pub(super) fn of_row(length: u32) -> Self {
        Self { rows: u64::from(length > 0), terms: length.into() }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.terms += other.terms;
    }
}

/// The lengths of consecutive rows of a fragment.
pub struct Lengths {
    first: u32,
    lengths: Vec<u32>,
    /// The last mask asked about, and its answer. The next one differs from it in few rows.
    last: Mutex<(Arc<Bits>, Totals)>,
}

impl Lengths {
    pub fn new(first: u32, mut lengths: Vec<u32>) -> Self {
        lengths.shrink_to_fit();
        Self { first, lengths, last: Mutex::default() }
    }

    pub(super) fn values(&self) -> &[u32] {
        &self.lengths
    }

    pub fn totals(&self, live: &Arc<Bits>) -> Totals {
        let (before, mut totals) = self.last.lock().clone();
        if Arc::ptr_eq(&before, live) {
            return totals;
        }
        let word = |bits: &Bits, at: usize| bits.words().get(at).copied().unwrap_or(0);
        let first = self.first as usize;
        let sum = |at: usize, mut bits: u64, totals: &mut Totals| {
            while bits != 0 {
                let row = (at * 64 + bits.trailing_zeros() as usize).wrapping_sub(first);
                *totals += Totals::of_row(self.lengths.get(row).copied().unwrap_or(0));
                bits &= bits - 1;
            }
        };
        let mut gone = Totals::default();
        for at in first / 64..(first + self.lengths.len()).div_ceil(64) {
            let (old, new) = (word(&before, at), word(live, at));
            if old != new {
                sum(at, new & !old, &mut totals);
                sum(at, old & !new, &mut gone);
            }
        }
        let totals = Totals { rows: totals.rows - gone.rows, terms: totals.terms - gone.terms };
        *self.last.lock() = (live.clone(), totals);
        totals
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.lengths[..])
    }
}
