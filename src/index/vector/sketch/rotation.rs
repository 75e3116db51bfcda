//! A fixed rotation that spreads any vector evenly over its components. Stored sketches depend on it.

use std::sync::LazyLock;

use crate::index::vector::kernel::vectorized;

const SIGNS: usize = 8192;
/// How far along the signs each pass starts from the one before.
const SIGN_SHIFT: usize = 131;

pub fn rotated_width(dimensions: usize) -> usize {
    dimensions.next_multiple_of(64)
}

/// Pads `values`, which are at most 4,096, to their rotated width, and rotates them.
///
/// Each pass flips signs at random and then turns pairs, one from each half, by 45 degrees. A logarithmic
/// number of passes is a randomised Hadamard transform that needs no power of two, and there are two of those.
pub fn rotate(values: &mut Vec<f32>, spare: &mut Vec<f32>) {
    static FACTORS: LazyLock<Vec<f32>> = LazyLock::new(|| {
        // The top bits of Knuth's MMIX generator, which unlike a library's can never change.
        let next = |state: &u64| Some(state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407));
        let factor = |state: u64| std::f32::consts::FRAC_1_SQRT_2 * if state >> 63 == 0 { 1.0 } else { -1.0 };
        std::iter::successors(Some(1), next).take(SIGNS).map(factor).collect()
    });
    let width = rotated_width(values.len());
    values.resize(width, 0.0);
    spare.resize(width, 0.0);
    vectorized(
        #[inline(always)]
        || {
            for pass in 0..2 * width.next_power_of_two().ilog2() as usize {
                let factors = FACTORS[pass * SIGN_SHIFT..][..width].split_at(width / 2);
                let (low, high) = values.split_at(width / 2);
                let pairs = low.iter().zip(factors.0).zip(high.iter().zip(factors.1));
                for (turned, ((a, a_factor), (b, b_factor))) in spare.as_chunks_mut().0.iter_mut().zip(pairs) {
                    let (a, b) = (a * a_factor, b * b_factor);
                    *turned = [a + b, a - b];
                }
                std::mem::swap(values, spare);
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_component_is_spread_out_and_keeps_its_length() {
        for dimensions in [64, 70, 384, 1536, 4096] {
            let mut values = vec![0.0; dimensions];
            values[dimensions / 3] = 1.0;
            rotate(&mut values, &mut Vec::new());
            let squares: f32 = values.iter().map(|value| value * value).sum();
            // For normally distributed components this is 0.8.
            let evenness = values.iter().map(|value| value.abs()).sum::<f32>() / (values.len() as f32).sqrt();
            assert!((squares - 1.0).abs() < 1e-4 && evenness > 0.7, "{squares} and {evenness} at {dimensions}");
        }
    }
}
