//! Chooses the one range that Lance's codes share, and converts codes to it.

use std::ops::Range;

use crate::index::vector::{Code, Codes, nearest_byte};

/// About how many codes the choice rests on, besides the extremes.
const SAMPLE: usize = 1 << 15;
/// A code that is left with a twelfth of the range still has some twenty values for each component.
const TOLERATED_STRETCH: f64 = 12.0;

/// The ranges of the codes that an index will hold.
pub struct Ranges {
    whole: Range<f64>,
    sample: Vec<(f64, f64)>,
    sample_every: usize,
    seen: usize,
}

impl Ranges {
    pub fn new(expected_codes: usize) -> Self {
        let whole = f64::INFINITY..f64::NEG_INFINITY;
        Self { whole, sample: Vec::new(), sample_every: (expected_codes / SAMPLE) | 1, seen: 0 }
    }

    pub fn note(&mut self, codes: &Codes) {
        for (least, most) in codes.headers().iter().map(|header| header.range()) {
            self.whole = self.whole.start.min(least)..self.whole.end.max(most);
            if self.seen.is_multiple_of(self.sample_every) {
                self.sample.push((least, most));
            }
            self.seen += 1;
        }
    }

    pub fn count(&self) -> usize {
        self.seen
    }

    /// The range for Lance's codes, and whether it is too coarse for Pennon to search by.
    pub fn choose(self) -> (Range<f64>, bool) {
        let quantile = |mut values: Vec<f64>, share: f64| {
            let at = (values.len().checked_sub(1)? as f64 * share).round() as usize;
            Some(*values.select_nth_unstable_by(at, f64::total_cmp).1)
        };
        let (leasts, mosts) = self.sample.iter().copied().unzip();
        let (Some(least), Some(most)) = (quantile(leasts, 0.01), quantile(mosts, 0.99)) else {
            return (0.0..0.0, false);
        };
        let widths = self.sample.iter().map(|(least, most)| most - least).filter(|&width| width > 0.0).collect();
        let whole = self.whole.end - self.whole.start;
        let is_coarse = whole > TOLERATED_STRETCH * quantile(widths, 0.05).unwrap_or(whole);
        // Stock Lance has only this range, and finds more with a few outliers clipped than with all else blurred.
        let has_outliers = is_coarse && most > least && whole > 8.0 * (most - least);
        (if has_outliers { least..most } else { self.whole }, is_coarse)
    }
}

/// Writes the code as Lance would in `range`: rounded down, and clipped.
pub fn convert(code: Code, range: &Range<f64>, bytes: &mut [u8]) {
    let steps = if range.is_empty() { 0.0 } else { 255.0 / (range.end - range.start) };
    let first = ((f64::from(code.header.offset) - range.start) * steps - 0.499) as f32;
    let step = (f64::from(code.header.step) * steps) as f32;
    for (theirs, &ours) in bytes.iter_mut().zip(code.bytes()) {
        *theirs = nearest_byte((first + step * f32::from(ours)).clamp(0.0, 255.0));
    }
}
