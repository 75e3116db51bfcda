//! The best rows seen so far.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::index::RowId;

/// Covers the rounding in bounds and scores, so that no row is skipped that would have tied.
const SLACK: f64 = 1.0 - 1e-5;

/// Where a row is. Among rows of one score, the lesser place wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub source: usize,
    pub row: RowId,
}

pub struct Top {
    k: usize,
    /// The worst is on top. Scores are never negative, so they sort as their bits do.
    kept: BinaryHeap<(Reverse<u32>, Place)>,
    floor: f64,
}

impl Top {
    pub fn new(k: usize) -> Self {
        Self { k, kept: BinaryHeap::new(), floor: f64::NEG_INFINITY }
    }

    /// A row that scores less than this cannot get in.
    #[inline]
    pub(super) fn floor(&self) -> f64 {
        self.floor
    }

    pub fn offer(&mut self, place: Place, score: f32) {
        let entry = (Reverse(score.to_bits()), place);
        if self.kept.len() < self.k {
            self.kept.push(entry);
        } else if let Some(mut worst) = self.kept.peek_mut()
            && entry < *worst
        {
            *worst = entry;
        }
        if let Some((Reverse(worst), _)) = self.kept.peek().filter(|_| self.kept.len() == self.k) {
            self.floor = f64::from(f32::from_bits(*worst)) * SLACK;
        }
    }

    /// Best first.
    pub fn into_rows(self) -> impl Iterator<Item = (Place, f32)> {
        self.kept.into_sorted_vec().into_iter().map(|(Reverse(score), place)| (place, f32::from_bits(score)))
    }
}
