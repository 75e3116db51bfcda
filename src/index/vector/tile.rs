//! The products of four codes with a whole block, in the widest instructions that this processor has.

use std::sync::LazyLock;

use bytemuck::{cast_ref, cast_slice};

use super::block::{Block, Seeker};
use super::code::Code;
use super::kernel::{Line, product_kernels};

/// The codes in a block.
pub const LANES: usize = 32;
/// The codes that are multiplied with it at once. Their sums fill the registers, and share each load of the block.
pub const ROWS: usize = 4;

type Dots = [[i32; LANES]; ROWS];
/// [`Block::show`], with one way to multiply.
type Kernel = unsafe fn(&Block, &mut [Seeker], &[u32], &[Code]);

product_kernels!();

pub fn show(block: &Block, seekers: &mut [Seeker], picked: &[u32], upcoming: &[Code]) {
    static FASTEST: LazyLock<Kernel> = LazyLock::new(|| kernels()[0]);
    // SAFETY: `kernels` lists only those whose instructions the processor has.
    unsafe { FASTEST(block, seekers, picked, upcoming) }
}

/// The first `count` groups of four bytes of each code.
#[inline(always)]
fn quads_of<'a>(codes: [Code<'a>; ROWS], count: usize) -> [&'a [i32]; ROWS] {
    let quads = |n: usize| &cast_slice(codes[n].lines)[..count];
    [quads(0), quads(1), quads(2), quads(3)]
}

fn scalar(block: &Block, seekers: &mut [Seeker], picked: &[u32], upcoming: &[Code]) {
    block.show(seekers, picked, upcoming, |quads, codes| {
        let mut dots: Dots = [[0; LANES]; ROWS];
        for (dots, row) in dots.iter_mut().zip(quads_of(codes, quads.len())) {
            for (quad, ours) in quads.iter().zip(row) {
                for (dot, theirs) in dots.iter_mut().zip(cast_ref::<[Line; 2], [[u8; 4]; LANES]>(quad)) {
                    *dot +=
                        ours.to_ne_bytes().iter().zip(theirs).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum::<i32>();
                }
            }
        }
        dots
    });
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Block, Code, Dots, Line, ROWS, Seeker, quads_of};

    /// VNNI multiplies unsigned bytes by signed ones. So the block's are lowered by 128, and the sums start
    /// at 128 times that of the row's.
    #[target_feature(enable = "avx512f,avx512vnni")]
    pub fn vnni(block: &Block, seekers: &mut [Seeker], picked: &[u32], upcoming: &[Code]) {
        block.show(seekers, picked, upcoming, |quads, codes| {
            let (rows, mut sums) = (quads_of(codes, quads.len()), [[_mm512_setzero_si512(); 2]; ROWS]);
            for n in 0..ROWS {
                sums[n] = [_mm512_set1_epi32(codes[n].header.sum << 7); 2];
            }
            for at in 0..quads.len() {
                for half in 0..2 {
                    // SAFETY: both types are 64 plain bytes.
                    let bytes = unsafe { transmute::<Line, __m512i>(quads[at][half]) };
                    let signed = _mm512_xor_si512(bytes, _mm512_set1_epi8(i8::MIN));
                    for n in 0..ROWS {
                        sums[n][half] = _mm512_dpbusd_epi32(sums[n][half], _mm512_set1_epi32(rows[n][at]), signed);
                    }
                }
            }
            // SAFETY: both types are plain numbers, lane after lane.
            unsafe { transmute::<[[__m512i; 2]; ROWS], Dots>(sums) }
        });
    }

    /// Even and odd bytes are multiplied as 16-bit numbers. There are registers for half the lanes at a time.
    #[target_feature(enable = "avx2")]
    pub fn avx2(block: &Block, seekers: &mut [Seeker], picked: &[u32], upcoming: &[Code]) {
        let split = |bytes| (_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(bytes));
        block.show(seekers, picked, upcoming, |quads, codes| {
            let (rows, mut dots) = (quads_of(codes, quads.len()), [[[_mm256_setzero_si256(); 2]; 2]; ROWS]);
            for half in 0..2 {
                let mut sums = [[_mm256_setzero_si256(); 2]; ROWS];
                for at in 0..quads.len() {
                    let [low, high]: [__m256i; 2] = bytemuck::cast(quads[at][half]);
                    let theirs = [split(low), split(high)];
                    for n in 0..ROWS {
                        let (even, odd) = split(_mm256_set1_epi32(rows[n][at]));
                        for (sum, theirs) in sums[n].iter_mut().zip(theirs) {
                            let both =
                                _mm256_add_epi32(_mm256_madd_epi16(even, theirs.0), _mm256_madd_epi16(odd, theirs.1));
                            *sum = _mm256_add_epi32(*sum, both);
                        }
                    }
                }
                (0..ROWS).for_each(|n| dots[n][half] = sums[n]);
            }
            bytemuck::cast(dots)
        });
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::{Block, Code, Dots, Line, ROWS, Seeker, quads_of};
    use crate::index::vector::kernel::arm::{lanes, load, udot, zeros};

    #[target_feature(enable = "neon,dotprod")]
    pub fn dotprod(block: &Block, seekers: &mut [Seeker], picked: &[u32], upcoming: &[Code]) {
        let add = |sums, ours, theirs| udot(sums, vreinterpretq_u8_s32(vdupq_n_s32(ours)), theirs);
        block.show(seekers, picked, upcoming, |quads, codes| dots(quads, codes, add));
    }

    #[target_feature(enable = "neon")]
    pub fn neon(block: &Block, seekers: &mut [Seeker], picked: &[u32], upcoming: &[Code]) {
        let add = |sums, ours, theirs| {
            let ours = vreinterpretq_u8_s32(vdupq_n_s32(ours));
            let (low, high) = (vmull_u8(vget_low_u8(ours), vget_low_u8(theirs)), vmull_high_u8(ours, theirs));
            vaddq_u32(sums, vpaddq_u32(vpaddlq_u16(low), vpaddlq_u16(high)))
        };
        block.show(seekers, picked, upcoming, |quads, codes| dots(quads, codes, add));
    }

    /// `add` adds the products of four bytes with those of four lanes. There are registers for half the lanes at a time.
    #[inline(always)]
    fn dots(quads: &[[Line; 2]], codes: [Code; ROWS], add: impl Fn(uint32x4_t, i32, uint8x16_t) -> uint32x4_t) -> Dots {
        let (rows, mut dots) = (quads_of(codes, quads.len()), [[[0; 16]; 2]; ROWS]);
        for half in 0..2 {
            let mut sums = [zeros(); ROWS];
            for at in 0..quads.len() {
                for n in 0..ROWS {
                    for (sum, theirs) in sums[n].iter_mut().zip(load(&quads[at][half])) {
                        *sum = add(*sum, rows[n][at], theirs);
                    }
                }
            }
            (0..ROWS).for_each(|n| dots[n][half] = lanes(sums[n]));
        }
        bytemuck::cast(dots)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::index::RowId;
    use crate::index::vector::code::{Codes, Measure, Probe};
    use crate::index::vector::walk::Near;

    #[test]
    fn every_kernel_scores_a_block_as_its_codes_are_scored_one_by_one() {
        let mut random = StdRng::seed_from_u64(1);
        for (dimensions, count) in [(1, 32), (63, 1), (64, 31), (65, 32), (384, 32), (4096, 7)] {
            let mut codes = Codes::new(dimensions, count);
            // The largest bytes come first, since they are the ones that would saturate.
            for (node, least) in (0..count).zip([255, 255, 128, 0, 0].into_iter().cycle()) {
                let bytes: Vec<u8> = (0..dimensions).map(|_| random.random_range(least..=255)).collect();
                codes.push_bytes(RowId(0), (node / 2) as f32 * -9.0, [1.0, 1.0, 0.5][node % 3], &bytes);
            }
            let (nodes, all): (Vec<u32>, Vec<Code>) = (0..).zip(codes.iter()).unzip();
            for (measure, kernel) in
                kernels().into_iter().flat_map(|kernel| [(Measure::Euclidean, kernel), (Measure::Dot, kernel)])
            {
                let probes: Vec<Probe> = all.iter().map(|&code| Probe::new(code, measure, dimensions)).collect();
                let mut seekers: Vec<Seeker> = probes.iter().map(|&probe| Seeker::new(probe, 3..5)).collect();
                let mut block = Block::new(dimensions);
                block.fill(&probes[0], &nodes, &all);
                // SAFETY: `kernels` lists only those that the processor can run.
                unsafe { kernel(&block, &mut seekers, &nodes, &all) };
                for (seeker, probe) in seekers.iter().zip(&probes) {
                    let shown = nodes.iter().filter(|node| !(3..5).contains(*node));
                    let expected = shown.map(|&node| Near::new(probe.rank(codes.get(node)), node));
                    assert!(seeker.found().eq(expected), "{measure:?} at {dimensions} dimensions");
                }
            }
        }
    }
}
