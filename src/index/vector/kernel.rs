//! The innermost loops, in the widest instructions that this processor has.

use std::sync::LazyLock;

use super::code::{Code, Probe, Rank};

pub const LINE_BYTES: usize = 64;

/// One cache line of a code. The last line of a code is padded with zeros.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, align(64))]
pub struct Line(pub [u8; LINE_BYTES]);

// SAFETY: a `Line` is 64 bytes with no padding, and any bytes make one.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Line {}

impl Default for Line {
    fn default() -> Self {
        Self([0; LINE_BYTES])
    }
}

/// Fills in the rank of each code. The codes are as long as the probe's.
type Kernel = unsafe fn(&Probe, &[Code], &mut [Rank]);

/// Defines `kernels()`, which lists those of the calling module that this processor can run, fastest first.
macro_rules! product_kernels {
    () => {
        fn kernels() -> Vec<Kernel> {
            let mut kernels: Vec<Kernel> = Vec::new();
            #[cfg(target_arch = "x86_64")]
            {
                if is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw") {
                    kernels.push(x86::vnni);
                }
                if is_x86_feature_detected!("avx2") {
                    kernels.push(x86::avx2);
                }
            }
            #[cfg(target_arch = "aarch64")]
            {
                if std::arch::is_aarch64_feature_detected!("dotprod") {
                    kernels.push(arm::dotprod);
                }
                kernels.push(arm::neon);
            }
            kernels.push(scalar);
            kernels
        }
    };
}
pub(super) use product_kernels;

product_kernels!();

#[inline]
pub(super) fn rank(probe: &Probe, codes: &[Code], ranks: &mut [Rank]) {
    static FASTEST: LazyLock<Kernel> = LazyLock::new(|| kernels()[0]);
    // SAFETY: `kernels` lists only those whose instructions the processor has.
    unsafe { FASTEST(probe, codes, ranks) }
}

/// `dots` gives the dot products of the probe's bytes with those of four codes, which so share the loads of
/// the probe and the final additions.
#[inline(always)]
fn by_fours(probe: &Probe, codes: &[Code], ranks: &mut [Rank], dots: impl Fn([&[Line]; 4], [i32; 4]) -> [i32; 4]) {
    let width = probe.code.lines.len();
    for first in (0..codes.len()).step_by(4) {
        let last = codes.len() - 1;
        let (a, b, c, d) = (first, last.min(first + 1), last.min(first + 2), last.min(first + 3));
        let headers = [codes[a].header, codes[b].header, codes[c].header, codes[d].header];
        let lines = |at: usize| &codes[at].lines[..width];
        let sums = [headers[0].sum, headers[1].sum, headers[2].sum, headers[3].sum];
        [ranks[a], ranks[b], ranks[c], ranks[d]] =
            probe.ranks(headers, dots([lines(a), lines(b), lines(c), lines(d)], sums));
    }
}

fn scalar(probe: &Probe, codes: &[Code], ranks: &mut [Rank]) {
    let bytes = bytemuck::cast_slice::<Line, u8>;
    let dot = |other: &[Line]| {
        bytes(probe.code.lines)
            .iter()
            .zip(bytemuck::cast_slice(other))
            .map(|(&a, &b): (_, &u8)| i32::from(a) * i32::from(b))
            .sum()
    };
    by_fours(probe, codes, ranks, |others, _| others.map(dot));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Code, Line, Probe, Rank, by_fours};

    /// VNNI multiplies unsigned bytes by signed ones. So the probe's are lowered by 128, and 128 times the
    /// sum of the other's is added back.
    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    pub fn vnni(probe: &Probe, codes: &[Code], ranks: &mut [Rank]) {
        // SAFETY: both types are 64 plain bytes.
        let load = |line: &Line| unsafe { transmute::<Line, __m512i>(*line) };
        let halve = |sum| _mm256_add_epi32(_mm512_castsi512_si256(sum), _mm512_extracti64x4_epi64::<1>(sum));
        by_fours(probe, codes, ranks, |others, byte_sums| {
            let mut sums = [_mm512_setzero_si512(); 4];
            for (at, line) in probe.code.lines.iter().enumerate() {
                let signed = _mm512_xor_si512(load(line), _mm512_set1_epi8(i8::MIN));
                for n in 0..4 {
                    sums[n] = _mm512_dpbusd_epi32(sums[n], load(&others[n][at]), signed);
                }
            }
            let dots = totals([halve(sums[0]), halve(sums[1]), halve(sums[2]), halve(sums[3])]);
            bytemuck::cast(_mm_add_epi32(dots, _mm_slli_epi32::<7>(bytemuck::cast(byte_sums))))
        });
    }

    /// AVX2's own byte product saturates, so even and odd bytes are multiplied as 16-bit numbers.
    #[target_feature(enable = "avx2")]
    pub fn avx2(probe: &Probe, codes: &[Code], ranks: &mut [Rank]) {
        // SAFETY: both types are 64 plain bytes.
        let load = |line: &Line| unsafe { transmute::<Line, [__m256i; 2]>(*line) };
        let split = |bytes| (_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(bytes));
        by_fours(probe, codes, ranks, |others, _| {
            let mut sums = [_mm256_setzero_si256(); 4];
            for (at, line) in probe.code.lines.iter().enumerate() {
                for half in 0..2 {
                    let (even, odd) = split(load(line)[half]);
                    for n in 0..4 {
                        let other = split(load(&others[n][at])[half]);
                        let both = _mm256_add_epi32(_mm256_madd_epi16(even, other.0), _mm256_madd_epi16(odd, other.1));
                        sums[n] = _mm256_add_epi32(sums[n], both);
                    }
                }
            }
            bytemuck::cast(totals(sums))
        });
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn totals([a, b, c, d]: [__m256i; 4]) -> __m128i {
        let halves = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
        _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves))
    }
}

#[cfg(target_arch = "aarch64")]
pub(super) mod arm {
    use std::arch::aarch64::*;

    use super::{Code, Line, Probe, Rank, by_fours};

    #[inline(always)]
    pub fn load(line: &Line) -> [uint8x16_t; 4] {
        // SAFETY: both types are 64 plain bytes.
        unsafe { std::mem::transmute(*line) }
    }

    #[inline(always)]
    pub fn zeros() -> [uint32x4_t; 4] {
        // SAFETY: any bytes make a vector of numbers.
        unsafe { std::mem::zeroed() }
    }

    #[inline(always)]
    pub fn lanes(sums: [uint32x4_t; 4]) -> [i32; 16] {
        // SAFETY: both types are 64 plain bytes.
        unsafe { std::mem::transmute(sums) }
    }

    /// Adds the products of each four bytes to their sum. Stable Rust has no intrinsic for this.
    #[inline]
    #[target_feature(enable = "neon,dotprod")]
    pub fn udot(mut sums: uint32x4_t, a: uint8x16_t, b: uint8x16_t) -> uint32x4_t {
        // SAFETY: the instruction touches only these registers, and `dotprod` brings it.
        unsafe {
            std::arch::asm!(
                "udot {:v}.4s, {:v}.16b, {:v}.16b",
                inout(vreg) sums, in(vreg) a, in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }

    #[target_feature(enable = "neon,dotprod")]
    pub(super) fn dotprod(probe: &Probe, codes: &[Code], ranks: &mut [Rank]) {
        with_sums(probe, codes, ranks, |sums, a, b| udot(sums, a, b));
    }

    #[target_feature(enable = "neon")]
    pub(super) fn neon(probe: &Probe, codes: &[Code], ranks: &mut [Rank]) {
        with_sums(probe, codes, ranks, |sums, a, b| {
            vpadalq_u16(vpadalq_u16(sums, vmull_u8(vget_low_u8(a), vget_low_u8(b))), vmull_high_u8(a, b))
        });
    }

    /// `add` adds the products of two rows of bytes to any of the sums.
    #[inline(always)]
    fn with_sums(
        probe: &Probe,
        codes: &[Code],
        ranks: &mut [Rank],
        add: impl Fn(uint32x4_t, uint8x16_t, uint8x16_t) -> uint32x4_t,
    ) {
        by_fours(
            probe,
            codes,
            ranks,
            #[inline(always)]
            |others, _| {
                let mut sums = [zeros(); 4];
                for (at, line) in probe.code.lines.iter().enumerate() {
                    for n in 0..4 {
                        let (ours, theirs) = (load(line), load(&others[n][at]));
                        for part in 0..4 {
                            sums[n][part] = add(sums[n][part], ours[part], theirs[part]);
                        }
                    }
                }
                sums.map(|sums| lanes(sums).iter().sum())
            },
        );
    }
}

/// Starts loading the cache line that `value` begins in.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    let address = std::ptr::from_ref(value).cast::<i8>();
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see, and every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Rounds a number from 0 to 255. Unlike a cast, this vectorises.
#[inline(always)]
pub fn nearest_byte(value: f32) -> u8 {
    /// Adding this to a small number leaves it, rounded, in the lowest bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    (value + ROUNDER).to_bits() as u8
}

/// Lets the compiler use AVX2, where the processor has it, for the loops that it inlines into `work`.
#[inline(always)]
pub fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// The sum of `term` over pairs of components. No product of finite `f32`s overflows an `f64`, and the
/// order of the additions is fixed, so every processor gives the same result.
#[inline(always)]
pub fn sum_over(a: &[f32], b: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    const LANES: usize = 16;
    vectorized(
        #[inline(always)]
        || {
            let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
            let mut sums = [0.0; LANES];
            for (a, b) in a.iter().zip(b) {
                for lane in 0..LANES {
                    sums[lane] += term(a[lane].into(), b[lane].into());
                }
            }
            let rest: f64 = a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a.into(), b.into())).sum();
            sums.iter().sum::<f64>() + rest
        },
    )
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    sum_over(a, b, |a, b| a * b)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::index::RowId;
    use crate::index::vector::code::{Codes, Measure};

    #[test]
    fn every_kernel_agrees_with_the_scalar_one() {
        let mut random = StdRng::seed_from_u64(1);
        for dimensions in [1, 63, 64, 65, 384, 4096] {
            let mut codes = Codes::new(dimensions, 5);
            // The largest bytes come first, since they are the ones that would saturate.
            for least in [255, 255, 128, 0, 0] {
                let bytes: Vec<u8> = (0..dimensions).map(|_| random.random_range(least..=255)).collect();
                codes.push_bytes(RowId(0), 0.0, 1.0, &bytes);
            }
            let all: Vec<Code> = codes.iter().collect();
            for one in &all {
                let dot = |other: &Code| {
                    one.bytes().iter().zip(other.bytes()).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
                };
                let expected: Vec<Rank> = all.iter().map(|other| Rank::of(-dot(other))).collect();
                let ranks = |kernel: Kernel, measure| {
                    let mut ranks = vec![Rank::LAST; all.len()];
                    // SAFETY: `kernels` lists only those that the processor can run.
                    unsafe { kernel(&Probe::new(*one, measure, dimensions), &all, &mut ranks) };
                    ranks
                };
                for kernel in kernels() {
                    assert_eq!(ranks(kernel, Measure::Dot), expected);
                    // A code's distance to itself is zero only if every last bit of the product is right.
                    assert!(ranks(kernel, Measure::Euclidean).contains(&Rank::of(0.0)));
                    assert_eq!(ranks(kernel, Measure::Euclidean), ranks(scalar, Measure::Euclidean));
                }
            }
        }
    }
}
