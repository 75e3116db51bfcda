//! Vectors as one byte for each component, and the scores between them.
//!
//! Each code has a range of its own, so no training is needed, and neither drift nor an outlier
//! costs any other vector its precision.

use super::kernel::{self, LINE_BYTES, Line};
use crate::index::RowId;
use crate::schema::Metric;

/// Byte `b` of a code stands for the component `offset + step * b`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub struct Header {
    pub offset: f32,
    pub step: f32,
    /// Of the bytes.
    pub(super) sum: i32,
    /// The sum of the bytes' squares.
    pub(super) squares: i32,
    pub row: u64,
}

impl Header {
    fn new(row: RowId, offset: f32, step: f32, lines: &[Line]) -> Self {
        let (sum, squares) = kernel::vectorized(
            #[inline(always)]
            || {
                let bytes = bytemuck::cast_slice::<Line, u8>(lines).iter().map(|&byte| i32::from(byte));
                bytes.fold((0, 0), |(sum, squares), byte| (sum + byte, squares + byte * byte))
            },
        );
        Self { row: row.0, offset, step, sum, squares }
    }

    /// The least and the greatest component that the code can stand for.
    pub fn range(&self) -> (f64, f64) {
        (self.offset.into(), f64::from(self.offset) + 255.0 * f64::from(self.step))
    }

    #[inline(always)]
    pub(super) fn squared_length(&self, dimensions: f64) -> f64 {
        let (offset, step) = (f64::from(self.offset), f64::from(self.step));
        offset * (dimensions * offset + 2.0 * step * f64::from(self.sum)) + step * step * f64::from(self.squares)
    }

    /// The variance of a component's error, from rounding it to a byte and the offset to an `f32`.
    pub(super) fn noise(&self) -> f64 {
        (f64::from(self.step) + f64::from(self.offset.abs()) * 1e-6 + f64::from(f32::MIN_POSITIVE)).powi(2) / 12.0
    }
}

#[derive(Clone, Copy)]
pub struct Code<'a> {
    pub header: &'a Header,
    pub(super) lines: &'a [Line],
}

impl<'a> Code<'a> {
    /// One for each component, then padding.
    pub fn bytes(&self) -> &'a [u8] {
        bytemuck::cast_slice(self.lines)
    }

    pub(super) fn same_vector(&self, other: &Code) -> bool {
        (self.header.offset, self.header.step) == (other.header.offset, other.header.step) && self.lines == other.lines
    }

    #[inline(always)]
    pub(super) fn prefetch(&self) {
        kernel::prefetch(&self.header.offset);
        kernel::prefetch(&self.header.row);
        self.lines.iter().for_each(kernel::prefetch);
    }
}

/// What `values` is multiplied by before it is compared, or `None` if it has no distance to anything.
pub(super) fn scale_of(metric: Metric, values: &[f32]) -> Option<f64> {
    let squared_length = kernel::dot(values, values);
    let scale = if metric == Metric::Cosine { squared_length.sqrt().recip() } else { 1.0 };
    (squared_length.is_finite() && scale.is_finite()).then_some(scale)
}

/// Fills `lines` with the code of `values`, unless they have no distance to anything.
pub(super) fn encode(metric: Metric, row: RowId, values: &[f32], lines: &mut [Line]) -> Option<Header> {
    /// Adding this to a small number leaves it, rounded, in the lowest bits.
    const ROUNDER: f64 = (1u64 << 52) as f64;
    let scale = scale_of(metric, values)?;
    let (least, range) = kernel::vectorized(
        #[inline(always)]
        || {
            // Integers that sort as the floats do, since the compiler vectorises only their minimum.
            let flip = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
            let ordered = values.iter().map(|value| flip(value.to_bits() as i32));
            let ends = ordered.fold((i32::MAX, i32::MIN), |(least, most), bits| (least.min(bits), most.max(bits)));
            let [least, most] = [ends.0, ends.1].map(|bits| f64::from(f32::from_bits(flip(bits) as u32)));
            let steps = if most > least { 255.0 / (most - least) } else { 0.0 };
            for (byte, &value) in bytemuck::cast_slice_mut::<Line, u8>(lines).iter_mut().zip(values) {
                *byte = ((f64::from(value) - least) * steps + ROUNDER).to_bits() as u8;
            }
            (least, most - least)
        },
    );
    Some(Header::new(row, (least * scale) as f32, (range * scale / 255.0) as f32, lines))
}

/// Codes of one width, side by side.
#[derive(Clone)]
pub struct Codes {
    dimensions: usize,
    headers: Vec<Header>,
    lines: Vec<Line>,
}

impl Codes {
    pub fn new(dimensions: usize, capacity: usize) -> Self {
        let lines = Vec::with_capacity(capacity * dimensions.div_ceil(LINE_BYTES));
        Self { dimensions, headers: Vec::with_capacity(capacity), lines }
    }

    /// The memory that one code takes.
    pub fn bytes_each(dimensions: usize) -> usize {
        dimensions.next_multiple_of(LINE_BYTES) + size_of::<Header>()
    }

    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    pub fn count(&self) -> usize {
        self.headers.len()
    }

    pub fn bytes(&self) -> usize {
        self.headers.capacity() * size_of::<Header>() + self.lines.capacity() * LINE_BYTES
    }

    #[inline(always)]
    pub fn get(&self, node: u32) -> Code<'_> {
        let width = self.dimensions.div_ceil(LINE_BYTES);
        Code { header: &self.headers[node as usize], lines: &self.lines[node as usize * width..][..width] }
    }

    pub fn iter(&self) -> impl Iterator<Item = Code<'_>> {
        (0..self.count() as u32).map(|node| self.get(node))
    }

    pub fn headers(&self) -> &[Header] {
        &self.headers
    }

    pub fn move_to_fragment(&mut self, fragment: u32) {
        self.headers.iter_mut().for_each(|header| header.row = RowId::new(fragment, RowId(header.row).offset()).0);
    }

    /// Appends the code of `values`, and returns false instead if they have no distance to anything.
    pub fn push_vector(&mut self, metric: Metric, row: RowId, values: &[f32]) -> bool {
        let before = self.lines.len();
        let header = encode(metric, row, values, self.grow());
        match header {
            Some(header) => self.headers.push(header),
            None => self.lines.truncate(before),
        }
        header.is_some()
    }

    pub fn push_bytes(&mut self, row: RowId, offset: f32, step: f32, bytes: &[u8]) {
        let lines = self.grow();
        bytemuck::cast_slice_mut(lines)[..bytes.len()].copy_from_slice(bytes);
        let header = Header::new(row, offset, step, lines);
        self.headers.push(header);
    }

    pub fn push(&mut self, code: Code) {
        self.headers.push(*code.header);
        self.lines.extend_from_slice(code.lines);
    }

    fn grow(&mut self) -> &mut [Line] {
        let before = self.lines.len();
        self.lines.resize(before + self.dimensions.div_ceil(LINE_BYTES), Line::default());
        &mut self.lines[before..]
    }
}

/// A score's first 32 bits, which sort as the score does and keep the range of an `f64`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(pub u32);

impl Rank {
    pub const FIRST: Self = Self(0);
    pub const LAST: Self = Self(u32::MAX);

    #[inline(always)]
    pub fn of(score: f64) -> Self {
        let bits = (score.to_bits() >> 32) as i32;
        Self((bits ^ (bits >> 31 | i32::MIN)) as u32)
    }

    /// The least score that has this rank.
    pub fn score(self) -> f64 {
        let bits = (u64::from(self.0) << 32) as i64;
        f64::from_bits((bits ^ (!bits >> 63 | i64::MIN)) as u64)
    }
}

/// What a [`Probe`] makes of two vectors.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Measure {
    Euclidean,
    Dot,
    /// The negated cosine.
    Angle,
}

impl Measure {
    pub fn of(metric: Metric) -> Self {
        if metric == Metric::Dot { Self::Dot } else { Self::Euclidean }
    }
}

/// One code, ready to be scored against many.
#[derive(Clone, Copy)]
pub(super) struct Probe<'a> {
    pub code: Code<'a>,
    pub measure: Measure,
    pub dimensions: f64,
    pub squared_length: f64,
    /// The sum of the components.
    pub total: f64,
}

impl<'a> Probe<'a> {
    #[inline]
    pub fn new(code: Code<'a>, measure: Measure, dimensions: usize) -> Self {
        let (header, dimensions) = (code.header, dimensions as f64);
        let total = dimensions * f64::from(header.offset) + f64::from(header.step) * f64::from(header.sum);
        Self { code, measure, dimensions, squared_length: header.squared_length(dimensions), total }
    }

    /// Replaces `ranks` with those of `others`.
    #[inline(always)]
    pub fn rank_all(&self, others: &[Code], ranks: &mut Vec<Rank>) {
        ranks.resize(others.len(), Rank::LAST);
        kernel::rank(self, others, ranks);
    }

    pub fn rank(&self, other: Code) -> Rank {
        let mut rank = [Rank::LAST];
        kernel::rank(self, &[other], &mut rank);
        rank[0]
    }

    /// The least that the exact score can be, given the score from the codes.
    pub fn floor(&self, other: &Header, score: f64) -> f64 {
        /// How many standard deviations a score from codes is taken to be off by, at most.
        const DEVIATIONS: f64 = 5.0;
        let (ours, theirs) = (self.code.header.noise(), other.noise());
        if self.measure == Measure::Dot {
            let variance = self.squared_length * theirs + other.squared_length(self.dimensions).abs() * ours;
            return score - DEVIATIONS * variance.sqrt();
        }
        // Rounding lengthens a difference by its noise in every dimension, and moves it by that of one.
        let noise = ours + theirs;
        let length = (score - 2.0 * self.dimensions * noise).max(0.0).sqrt() - DEVIATIONS * noise.sqrt();
        length.max(0.0).powi(2)
    }

    /// Turns the dot products of bytes into ranks. It works in `f64`, because the terms cancel when vectors
    /// lie close together and far from the origin.
    #[inline(always)]
    pub fn ranks(&self, others: [&Header; 4], byte_dots: [i32; 4]) -> [Rank; 4] {
        let (offset, step) = (f64::from(self.code.header.offset), f64::from(self.code.header.step));
        let (mut scores, mut squared_lengths) = ([0.0; 4], [0.0; 4]);
        for n in 0..4 {
            let stepped = offset * f64::from(others[n].sum) + step * f64::from(byte_dots[n]);
            scores[n] = -(f64::from(others[n].offset) * self.total + f64::from(others[n].step) * stepped);
            squared_lengths[n] = others[n].squared_length(self.dimensions);
        }
        if self.measure == Measure::Euclidean {
            for n in 0..4 {
                scores[n] = (self.squared_length + squared_lengths[n] + 2.0 * scores[n]).abs();
            }
        }
        if self.measure == Measure::Angle {
            for n in 0..4 {
                scores[n] /= (self.squared_length * squared_lengths[n]).abs().sqrt() + f64::MIN_POSITIVE;
            }
        }
        [Rank::of(scores[0]), Rank::of(scores[1]), Rank::of(scores[2]), Rank::of(scores[3])]
    }
}
