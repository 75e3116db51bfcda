//! Sums a query under the signs of 32 rows at once, four signs to a table lookup (André, Kermarrec and
//! Le Scouarnec, "Cache locality is not enough", VLDB 2015).
//!
//! A block holds 32 bytes for each eight components, a byte for each row. Rows 0 to 15 have the even bytes
//! and the others the odd ones, which is the order that widening to 16 bits leaves them in.

use std::sync::LazyLock;

use bytemuck::cast_slice;

use crate::index::vector::kernel::{Line, nearest_byte, vectorized};

pub const LANES: usize = 32;
/// Four entries add up within a byte, and those of 4,096 components within 16 bits.
const LARGEST_ENTRY: f32 = 63.0;

fn byte_of(lane: usize) -> usize {
    lane % 16 * 2 + lane / 16
}

pub fn put_signs(values: &[f32], lane: usize, block: &mut [u8]) {
    for (eight, bytes) in values.as_chunks::<8>().0.iter().zip(block.as_chunks_mut::<LANES>().0) {
        bytes[byte_of(lane)] = (0..8).fold(0, |byte, bit| byte | u8::from(eight[bit].is_sign_positive()) << bit);
    }
}

/// A query's sum under a row's signs is `least + step * total`, where `total` is what [`Tables::totals`] gives.
pub struct Tables {
    /// One for each line of a block: for each four of its sixteen components, their sum under every four signs.
    lines: Vec<Line>,
    pub least: f32,
    pub step: f32,
}

impl Tables {
    pub fn new(query: &[f32]) -> Self {
        const SIGNS: [[f32; 16]; 4] = {
            let (mut signs, mut at) = ([[-1.0; 16]; 4], 0);
            while at < 64 {
                if (at % 16) >> (at / 16) & 1 == 1 {
                    signs[at / 16][at % 16] = 1.0;
                }
                at += 1;
            }
            signs
        };
        let fours = query.as_chunks::<4>().0;
        let reach = |four: &[f32; 4]| four.iter().map(|value| value.abs()).sum::<f32>();
        let step = (2.0 * fours.iter().map(reach).fold(0.0, f32::max) / LARGEST_ENTRY).max(1e-20);
        let mut lines = vec![Line::default(); query.len() / 16];
        vectorized(
            #[inline(always)]
            || {
                for (four, table) in fours.iter().zip(bytemuck::cast_slice_mut::<Line, [u8; 16]>(&mut lines)) {
                    let four = four.map(|value| value / step);
                    let lift = reach(&four);
                    for (signs, entry) in table.iter_mut().enumerate() {
                        let sum = (0..4).fold(lift, |sum, at| sum + four[at] * SIGNS[at][signs]);
                        *entry = nearest_byte(sum.max(0.0));
                    }
                }
            },
        );
        Self { lines, least: -fours.iter().map(reach).sum::<f32>(), step }
    }

    /// The variance that rounding the entries adds to a sum.
    pub fn noise(&self) -> f32 {
        self.step * self.step / 12.0 * (4 * self.lines.len()) as f32
    }

    #[inline(always)]
    pub fn totals(&self, signs: &[Line]) -> [u16; LANES] {
        static FASTEST: LazyLock<Kernel> = LazyLock::new(|| kernels()[0]);
        // SAFETY: `kernels` lists only those whose instructions the processor has.
        unsafe { FASTEST(&self.lines, signs) }
    }
}

type Kernel = unsafe fn(&[Line], &[Line]) -> [u16; LANES];

/// The kernels that this processor can run, fastest first.
fn kernels() -> Vec<Kernel> {
    let mut kernels: Vec<Kernel> = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        if is_x86_feature_detected!("avx512bw") {
            kernels.push(avx512);
        }
        if is_x86_feature_detected!("avx2") {
            kernels.push(avx2);
        }
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("neon") {
        kernels.push(neon);
    }
    kernels.push(scalar);
    kernels
}

fn scalar(tables: &[Line], signs: &[Line]) -> [u16; LANES] {
    let pairs = cast_slice::<Line, [[u8; 16]; 2]>(tables).iter().zip(cast_slice::<Line, [u8; LANES]>(signs));
    std::array::from_fn(|lane| {
        let entries = pairs.clone().map(|([low, high], bytes)| {
            let byte = usize::from(bytes[byte_of(lane)]);
            u16::from(low[byte & 15]) + u16::from(high[byte >> 4])
        });
        entries.sum()
    })
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw")]
fn avx512(tables: &[Line], signs: &[Line]) -> [u16; LANES] {
    use std::arch::x86_64::*;
    // SAFETY: both types are 64 plain bytes.
    let load = |line: &Line| unsafe { std::mem::transmute::<Line, __m512i>(*line) };
    let look_up = |table, at| _mm512_shuffle_epi8(table, _mm512_and_si512(at, _mm512_set1_epi8(15)));
    let (mut all, mut odd) = (_mm512_setzero_si512(), _mm512_setzero_si512());
    for (tables, bytes) in tables.iter().map(load).zip(signs.iter().map(load)) {
        let low = look_up(_mm512_shuffle_i32x4::<0b10_10_00_00>(tables, tables), bytes);
        let high = look_up(_mm512_shuffle_i32x4::<0b11_11_01_01>(tables, tables), _mm512_srli_epi16::<4>(bytes));
        let sums = _mm512_add_epi8(low, high);
        (all, odd) = (_mm512_add_epi16(all, sums), _mm512_add_epi16(odd, _mm512_srli_epi16::<8>(sums)));
    }
    let halve = |sums| _mm256_add_epi16(_mm512_castsi512_si256(sums), _mm512_extracti64x4_epi64::<1>(sums));
    bytemuck::cast([halve(_mm512_sub_epi16(all, _mm512_slli_epi16::<8>(odd))), halve(odd)])
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2(tables: &[Line], signs: &[Line]) -> [u16; LANES] {
    use std::arch::x86_64::*;
    let nibble = _mm256_set1_epi8(15);
    let look_up = |table, at| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), _mm256_and_si256(at, nibble));
    let both = |low, high, bytes| _mm256_add_epi8(look_up(low, bytes), look_up(high, _mm256_srli_epi16::<4>(bytes)));
    let (mut all, mut odd) = (_mm256_setzero_si256(), _mm256_setzero_si256());
    let (tables, signs): (&[[__m128i; 4]], &[[__m256i; 2]]) = (cast_slice(tables), cast_slice(signs));
    for (&[a, b, c, d], &[first, second]) in tables.iter().zip(signs) {
        let sums = _mm256_add_epi8(both(a, b, first), both(c, d, second));
        (all, odd) = (_mm256_add_epi16(all, sums), _mm256_add_epi16(odd, _mm256_srli_epi16::<8>(sums)));
    }
    bytemuck::cast([_mm256_sub_epi16(all, _mm256_slli_epi16::<8>(odd)), odd])
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "neon")]
fn neon(tables: &[Line], signs: &[Line]) -> [u16; LANES] {
    use std::arch::aarch64::*;
    use std::mem::transmute;
    // SAFETY: both types are 64 plain bytes.
    let load = |line: &Line| unsafe { transmute::<Line, [uint8x16_t; 4]>(*line) };
    let both = |low, high, bytes| {
        vaddq_u8(vqtbl1q_u8(low, vandq_u8(bytes, vdupq_n_u8(15))), vqtbl1q_u8(high, vshrq_n_u8::<4>(bytes)))
    };
    let mut totals = [vdupq_n_u16(0); 4];
    for ([a, b, c, d], bytes) in tables.iter().map(load).zip(signs.iter().map(load)) {
        for half in 0..2 {
            let sums = vreinterpretq_u16_u8(vaddq_u8(both(a, b, bytes[half]), both(c, d, bytes[2 + half])));
            totals[half] = vaddq_u16(totals[half], vandq_u16(sums, vdupq_n_u16(255)));
            totals[2 + half] = vsraq_n_u16::<8>(totals[2 + half], sums);
        }
    }
    // SAFETY: both types are 64 plain bytes.
    unsafe { transmute::<[uint16x8_t; 4], [u16; LANES]>(totals) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::index::vector::testing::random_vectors;

    #[test]
    fn every_kernel_sums_the_query_under_each_rows_signs() {
        for width in [64, 384, 4096] {
            let mut rows = random_vectors(1, LANES, width);
            rows[3].fill(1.0);
            let mut signs = vec![Line::default(); width / 16];
            rows.iter().enumerate().for_each(|(lane, row)| put_signs(row, lane, bytemuck::cast_slice_mut(&mut signs)));
            // With the row of ones, the first of these makes every entry the largest.
            for query in [vec![1.0; width], random_vectors(2, 1, width).remove(0)] {
                let tables = Tables::new(&query);
                let totals = scalar(&tables.lines, &signs);
                // SAFETY: `kernels` lists only those that the processor can run.
                assert!(kernels().iter().all(|kernel| unsafe { kernel(&tables.lines, &signs) } == totals));
                for (row, total) in rows.iter().zip(totals) {
                    let sum: f32 = row.iter().zip(&query).map(|(row, query)| row.signum() * query).sum();
                    let error = tables.least + tables.step * f32::from(total) - sum;
                    assert!(error.abs() <= tables.step * width as f32 / 8.0, "{error} at width {width}");
                }
            }
        }
    }
}
