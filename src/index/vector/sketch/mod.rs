//! One bit for each component: what a search of a large table scans in place of walking its graphs.
//!
//! A partition's rows are grouped into small k-means cells. A row is the signs of its difference from the
//! cell's centroid, after a fixed random rotation, and two numbers that turn a sum over those signs into an
//! unbiased estimate of its score (Gao and Long, "RaBitQ", SIGMOD 2024). That takes a seventh of the memory of
//! a code and its edges, and a [`Sweep`] reads only the nearest cells of it, front to back.

mod lookup;
mod rotation;
mod sweep;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

pub use self::sweep::{Sketched, Sweep};
use super::code::{Code, Codes};
use super::kernel::{LINE_BYTES, Line, vectorized};
use super::kmeans::Centroids;
use crate::index::RowId;
use crate::schema::Metric;
use lookup::LANES;
use rotation::{rotate, rotated_width};

/// Smaller cells leave fewer rows to scan, and more centroids to rank.
const CELL_ROWS: usize = 256;
const SAMPLE_PER_CELL: usize = 48;
const TRAINING_ROUNDS: usize = 4;
/// A block of rows begins with their biases and their scales.
const TERM_LINES: usize = 2 * LANES * size_of::<f32>() / LINE_BYTES;

/// A sketch as it is stored, which does not depend on its rows' addresses.
pub struct Cells {
    pub centroids: Codes,
    /// How many rows each cell has.
    pub sizes: Vec<u32>,
    /// The partition's nodes, cell by cell.
    pub nodes: Vec<u32>,
    /// What biases and scales are counted in, which keeps them within an `f32`.
    pub unit: f64,
    /// Each cell's rows, in as many blocks as they need.
    pub blocks: Vec<Line>,
}

impl Cells {
    /// There is at least one code.
    pub fn build(metric: Metric, codes: &Codes) -> Self {
        let (count, dimensions) = (codes.count(), codes.dimensions());
        let mut sample = Codes::new(dimensions, 0);
        codes.iter().step_by(CELL_ROWS / SAMPLE_PER_CELL).for_each(|code| sample.push(code));
        let centroids = Centroids::train(&sample, count.div_ceil(CELL_ROWS), TRAINING_ROUNDS);
        let mut members = vec![Vec::new(); centroids.count()];
        (0..).zip(centroids.assign(codes)).for_each(|(node, cell)| members[cell].push(node));

        let ranges = codes.headers().iter().map(|header| header.range());
        let (least, most) = ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).expect("there is a code");
        let (centroids, unit) = (centroids.into_codes(), (most - least).max(f32::MIN_POSITIVE.into()));
        let encoder = Encoder { metric, codes, centroids: &centroids, unit };
        let blocks = members.par_iter().enumerate().map(|(cell, nodes)| encoder.cell(cell, nodes));
        let blocks = blocks.collect::<Vec<_>>().concat();
        let sizes = members.iter().map(|nodes| nodes.len() as u32).collect();
        Self { centroids, sizes, nodes: members.concat(), unit, blocks }
    }
}

struct Encoder<'a> {
    metric: Metric,
    codes: &'a Codes,
    centroids: &'a Codes,
    unit: f64,
}

impl Encoder<'_> {
    fn cell(&self, cell: usize, nodes: &[u32]) -> Vec<Line> {
        let (dimensions, centroid) = (self.codes.dimensions(), self.centroids.get(cell as u32));
        let (mut from_origin, mut residual, mut spare) = (Vec::new(), Vec::new(), Vec::new());
        difference(centroid, self.centroids.get(0), dimensions, self.unit, &mut from_origin);
        rotate(&mut from_origin, &mut spare);

        let mut blocks = vec![Line::default(); nodes.len().div_ceil(LANES) * block_lines(dimensions)];
        for (nodes, block) in nodes.chunks(LANES).zip(blocks.chunks_mut(block_lines(dimensions))) {
            let (terms, signs) = block.split_at_mut(TERM_LINES);
            let (biases, scales) = cast_slice_mut::<Line, f32>(terms).split_at_mut(LANES);
            for (lane, &node) in nodes.iter().enumerate() {
                difference(self.codes.get(node), centroid, dimensions, self.unit, &mut residual);
                rotate(&mut residual, &mut spare);
                lookup::put_signs(&residual, lane, cast_slice_mut(signs));
                let [squares, magnitudes, along] = sums(&residual, &from_origin);
                let scale = squares / magnitudes.max(f32::MIN_POSITIVE);
                (biases[lane], scales[lane]) = match self.metric {
                    Metric::Dot => (0.0, scale),
                    _ => (squares + 2.0 * scale * along, 2.0 * scale),
                };
            }
        }
        blocks
    }
}

/// Replaces `into` with `(a - b) / unit`.
fn difference(a: Code, b: Code, dimensions: usize, unit: f64, into: &mut Vec<f32>) {
    let offset = f64::from(a.header.offset) - f64::from(b.header.offset);
    let [offset, a_step, b_step] = [offset, a.header.step.into(), b.header.step.into()].map(|x| (x / unit) as f32);
    into.resize(dimensions, 0.0);
    vectorized(
        #[inline(always)]
        || {
            for ((into, &a), &b) in into.iter_mut().zip(a.bytes()).zip(b.bytes()) {
                *into = offset + a_step * f32::from(a) - b_step * f32::from(b);
            }
        },
    );
}

/// The sums of a residual's squares and magnitudes, and of `other` under the residual's signs.
fn sums(residual: &[f32], other: &[f32]) -> [f32; 3] {
    vectorized(
        #[inline(always)]
        || {
            let mut sums = [[0.0; 16]; 3];
            for (values, others) in residual.as_chunks::<16>().0.iter().zip(other.as_chunks::<16>().0) {
                for lane in 0..16 {
                    sums[0][lane] += values[lane] * values[lane];
                    sums[1][lane] += values[lane].abs();
                    sums[2][lane] += others[lane] * 1f32.copysign(values[lane]);
                }
            }
            sums.map(|lanes| lanes.iter().sum())
        },
    )
}

fn block_lines(dimensions: usize) -> usize {
    TERM_LINES + rotated_width(dimensions) / 8 * LANES / LINE_BYTES
}

/// A partition's sketch, ready to be swept.
pub struct Sketch {
    centroids: Codes,
    unit: f64,
    blocks: Vec<Line>,
    /// Cell by cell.
    rows: Vec<RowId>,
    /// Where each cell begins, and the last one ends, in `rows` and in `blocks`.
    starts: Vec<(usize, usize)>,
}

impl Sketch {
    /// `rows` has the row of each node. Fails with the reason if the cells are not those of these rows.
    pub fn new(Cells { centroids, sizes, nodes, unit, blocks }: Cells, rows: &[RowId]) -> Result<Self, String> {
        let mut starts = vec![(0, 0)];
        for (cell, &size) in sizes.iter().enumerate() {
            let lines = (size as usize).div_ceil(LANES) * block_lines(centroids.dimensions());
            starts.push((starts[cell].0 + size as usize, starts[cell].1 + lines));
        }
        let fits = starts[sizes.len()] == (rows.len(), blocks.len()) && nodes.len() == rows.len();
        let ordered: Option<Vec<_>> = nodes.iter().map(|&node| rows.get(node as usize).copied()).collect();
        match ordered {
            Some(mut rows) if fits && !sizes.is_empty() && sizes.len() == centroids.count() => {
                rows.shrink_to_fit();
                Ok(Self { centroids, unit, blocks, rows, starts })
            }
            _ => Err(format!("a sketch of {} rows does not fit its partition of {}", nodes.len(), rows.len())),
        }
    }

    /// About what a row takes in memory.
    pub fn bytes_per_row(dimensions: usize) -> usize {
        block_lines(dimensions) * LINE_BYTES / LANES + 2 * size_of::<RowId>()
    }

    pub fn bytes(&self) -> usize {
        let slices = size_of_val(&self.blocks[..]) + size_of_val(&self.rows[..]) + size_of_val(&self.starts[..]);
        self.centroids.bytes() + slices
    }

    fn cell(&self, cell: u32) -> (&[RowId], &[Line]) {
        let (start, end) = (self.starts[cell as usize], self.starts[cell as usize + 1]);
        (&self.rows[start.0..end.0], &self.blocks[start.1..end.1])
    }
}

/// A block's biases, scales and signs.
#[inline(always)]
fn parts(block: &[Line]) -> (&[f32; LANES], &[f32; LANES], &[Line]) {
    let terms = cast_slice::<Line, [f32; LANES]>(&block[..TERM_LINES]);
    (&terms[0], &terms[1], &block[TERM_LINES..])
}
