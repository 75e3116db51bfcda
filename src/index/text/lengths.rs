//! How many terms each row has.

use std::ops::{AddAssign, Range};

use hashbrown::HashMap;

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
    /// The greatest value stands for a length in `long`.
    short: Vec<u16>,
    long: HashMap<u32, u32>,
}

impl Lengths {
    pub fn new(first: u32, lengths: &[u32]) -> Self {
        let short = lengths.iter().map(|&length| length.try_into().unwrap_or(u16::MAX)).collect();
        let long = (first..).zip(lengths.iter().copied()).filter(|&(_, length)| length >= u16::MAX.into()).collect();
        Self { first, short, long }
    }

    pub(super) fn rows(&self) -> Range<u32> {
        self.first..self.first + self.short.len() as u32
    }

    /// 0 for any other row.
    #[inline]
    pub fn get(&self, offset: u32) -> u32 {
        match self.short.get(offset.wrapping_sub(self.first) as usize) {
            Some(&u16::MAX) => self.long[&offset],
            short => short.map_or(0, |&length| length.into()),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(&self.short[..]) + self.long.allocation_size()
    }
}
