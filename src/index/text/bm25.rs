//! BM25 with Lance's constants and its form of the inverse document frequency.

use serde::{Deserialize, Serialize};

use super::lengths::Totals;
use super::postings::Posting;

const K1: f32 = 1.2;
const B: f32 = 0.75;

/// What a score depends on besides its row. The statistics of disjoint sets of rows add up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Statistics {
    pub totals: Totals,
    /// How many rows use each of a query's terms.
    pub rows_with: Vec<u64>,
}

impl std::ops::AddAssign for Statistics {
    fn add_assign(&mut self, other: Self) {
        self.totals += other.totals;
        self.rows_with.iter_mut().zip(other.rows_with).for_each(|(rows, more)| *rows += more);
    }
}

/// The scores in one corpus.
#[derive(Debug, Clone, Copy)]
pub struct Bm25 {
    rows: f32,
    per_length: f32,
}

impl Bm25 {
    const FLAT: f32 = K1 * (1.0 - B);

    pub fn new(totals: Totals) -> Self {
        let rows = totals.rows as f32;
        Self { rows, per_length: K1 * B * rows / totals.terms as f32 }
    }

    /// The score that a term tends to as a row uses it more and more.
    pub fn weight(self, rows_with_term: u64) -> f32 {
        let with = rows_with_term as f32;
        (K1 + 1.0) * ((self.rows - with + 0.5) / (with + 0.5) + 1.0).ln()
    }

    /// The share of a term's weight that a row gets.
    #[inline]
    pub fn share(self, uses: f32, length: f32) -> f32 {
        uses / (uses + Self::FLAT + self.per_length * length)
    }

    /// In double precision, where a sum of these does not depend on their order. So equal rows tie exactly.
    #[inline]
    pub(super) fn score(self, weight: f32, posting: Posting) -> f64 {
        (weight * self.share(posting.uses(), posting.length())).into()
    }

    /// No posting under any of `bounds` scores more, but for rounding.
    #[inline]
    pub(super) fn at_most(self, weight: f32, bounds: impl IntoIterator<Item = Bound>) -> f64 {
        let loss = |Bound(lines): Bound| least(lines.map(|(flat, slope)| flat + slope * self.per_length));
        (weight / (1.0 + least(bounds.into_iter().map(loss)))).into()
    }
}

/// The best that a block of postings can score, whatever the statistics.
///
/// A posting's share is `1 / (1 + loss)`, where the loss is a line in `per_length`. The least of a block's lines is
/// concave. So it lies above two lines that meet it at the block's own average length, which is near the corpus's:
/// the chord from zero, and the line that goes on with the least slope.
#[derive(Clone, Copy)]
pub(super) struct Bound([(f32, f32); 2]);

impl Bound {
    pub(super) fn of(block: &[Posting]) -> Self {
        let terms: u64 = block.iter().map(|posting| u64::from(posting.length() as u32)).sum();
        let meeting = Bm25::new(Totals { rows: block.len() as u64, terms }).per_length;
        // Positive floats sort as their bits do, and a minimum of integers vectorises.
        let mut lowest = [u32::MAX; 3];
        for posting in block {
            let per_use = 1.0 / posting.uses();
            let (flat, slope) = (Bm25::FLAT * per_use, posting.length() * per_use);
            lowest = std::array::from_fn(|at| lowest[at].min([flat, slope, flat + slope * meeting][at].to_bits()));
        }
        let [flat, slope, loss] = lowest.map(f32::from_bits);
        Self([(flat, (loss - flat) / meeting), (loss - slope * meeting, slope)])
    }
}

#[inline]
fn least(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(f32::INFINITY, |least, value| if value < least { value } else { least })
}
