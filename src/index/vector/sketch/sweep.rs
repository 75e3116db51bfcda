//! One search through any number of sketches: their cells, nearest first, until many in a row add nothing.

use std::collections::BinaryHeap;

use super::lookup::{LANES, Tables};
use super::rotation::rotate;
use super::{Sketch, block_lines, difference, parts};
use crate::index::vector::code::{Code, Measure, Probe, Rank};
use crate::index::vector::effort::Effort;
use crate::index::vector::kernel::{Line, dot, prefetch, vectorized};
use crate::index::vector::query::Query;
use crate::index::vector::shortlist::Candidate;
use crate::index::{RowId, RowSet};

/// The variance of a sum under a row's signs, as a share of the squared length of what is summed: 1 - 2/π.
const SIGN_NOISE: f64 = 0.363;
/// How many standard deviations below and above its estimate a row's score is taken to lie.
const BELOW: f64 = 2.1;
const ABOVE: f64 = 1.5;
/// A sweep ends after this many rows in a row have added nothing, times the square root of all its rows.
const PATIENCE: f64 = 100.0;
const STEP_CELLS: usize = 128;
const SORTED_AT_ONCE: usize = 8 * STEP_CELLS;
/// How many blocks before its turn a block is asked for.
const AHEAD: usize = 3;
/// The most candidates kept, for each row of the effort's depth.
const KEPT_PER_PLACE: usize = 16;

/// A sketch, and which of its rows may be found.
pub struct Sketched<'a> {
    pub sketch: &'a Sketch,
    pub segment: usize,
    pub allowed: &'a RowSet,
}

pub struct Sweep<'a> {
    query: &'a Query,
    probe: Probe<'a>,
    k: usize,
    most_kept: usize,
    patience: usize,
    candidates: Vec<Candidate>,
    /// The `k` best estimates, each above the most that its score is likely to be.
    best: BinaryHeap<(Rank, Rank)>,
    /// Every row met that may score less than this is a candidate.
    bound: f64,
    /// How many rows have been scanned, and had been when `best` last changed.
    scanned: usize,
    last_gain: usize,
    /// Of the farthest centroid so far.
    horizon: Rank,
}

/// A query as one sketch measures it.
struct Aim {
    tables: Tables,
    /// What the tables count in, in the sketch's unit.
    length: f64,
}

/// A cell of one of a wave's sketches.
#[derive(Clone, Copy)]
struct Cell {
    /// Of its centroid.
    rank: Rank,
    sketch: u32,
    number: u32,
}

/// The sketches that are being swept.
pub struct Wave<'w, 'a> {
    sweep: &'w mut Sweep<'a>,
    sketches: &'w [Sketched<'w>],
    aims: Vec<Option<Aim>>,
    /// The farthest first, apart from the first `unsorted`, which most searches never come to.
    cells: Vec<Cell>,
    unsorted: usize,
    /// The sweep's, when the wave began.
    last_gain: usize,
}

impl Wave<'_, '_> {
    /// Scans a few more cells, and returns whether any that are worth it remain.
    pub fn step(&mut self) -> bool {
        if self.unsorted > 0 && self.cells.len() < self.unsorted + 2 * STEP_CELLS {
            let (cells, first) = (&mut self.cells[..self.unsorted], self.unsorted.saturating_sub(SORTED_AT_ONCE));
            cells.select_nth_unstable_by_key(first, |cell| !cell.rank.0).2.sort_unstable_by_key(|cell| !cell.rank.0);
            self.unsorted = first;
        }
        let sweep = &mut *self.sweep;
        for _ in 0..STEP_CELLS {
            // A cell that is nearer than one of an earlier wave would have been scanned before it.
            let is_due = |cell: &Cell| !sweep.is_spent() || cell.rank < sweep.horizon;
            let Some(cell) = self.cells.pop().filter(is_due) else { return false };
            sweep.horizon = sweep.horizon.max(cell.rank);
            let mut coming =
                self.cells.iter().rev().map(|cell| (self.sketches[cell.sketch as usize].sketch, cell.number));
            let next = coming.next().map(|(sketch, number)| sketch.cell(number).1).unwrap_or_default();
            if let Some((sketch, number)) = coming.next() {
                prefetch(&sketch.starts[number as usize]);
                prefetch(sketch.centroids.get(number).header);
            }
            let part = &self.sketches[cell.sketch as usize];
            let aim = self.aims[cell.sketch as usize].get_or_insert_with(|| sweep.aim(part.sketch));
            sweep.scan(part, aim, (cell.number, cell.rank.score()), next);
        }
        true
    }

    /// Whether farther sketches may still be worth a wave.
    pub fn was_fruitful(&self) -> bool {
        !self.sweep.is_spent() || self.sweep.last_gain > self.last_gain
    }
}

impl<'a> Sweep<'a> {
    /// `sizes` are the rows of each index, of which `allowed` in all may be found.
    pub fn new(query: &'a Query, effort: Effort, sizes: &[usize], allowed: usize) -> Self {
        let (probe, rows) = (query.probe(), sizes.iter().sum::<usize>() as f64);
        // Rows that are dealt out to several indexes have coarser cells, and the best of few allowed rows lie farther off.
        let spread = (rows.sqrt() * sizes.iter().map(|&size| (size as f64).sqrt()).sum::<f64>()).sqrt();
        let usual = PATIENCE * spread * (rows / allowed as f64).sqrt();
        // A centroid says nothing of the lengths of its vectors.
        let factor = if probe.measure == Measure::Dot { 3.0 } else { 1.0 };
        Self {
            query,
            probe,
            k: effort.rows,
            most_kept: effort.depth.saturating_mul(KEPT_PER_PLACE),
            patience: (usual * factor * effort.patience) as usize,
            candidates: Vec::new(),
            best: BinaryHeap::new(),
            bound: f64::INFINITY,
            last_gain: 0,
            horizon: Rank::FIRST,
            scanned: 0,
        }
    }

    /// Ranks the cells of some more sketches.
    pub fn wave<'w>(&'w mut self, sketches: &'w [Sketched<'w>]) -> Wave<'w, 'a> {
        let (mut cells, mut centroids, mut ranks) = (Vec::new(), Vec::new(), Vec::new());
        for (sketch, part) in (0..).zip(sketches) {
            centroids.clear();
            centroids.extend(part.sketch.centroids.iter());
            self.probe.rank_all(&centroids, &mut ranks);
            cells.extend((0..).zip(&ranks).map(|(number, &rank)| Cell { rank, sketch, number }));
        }
        let aims = sketches.iter().map(|_| None).collect();
        Wave { last_gain: self.last_gain, sweep: self, sketches, aims, unsorted: cells.len(), cells }
    }

    /// The candidates, the most promising first, and the score under which no row met is missing from them.
    pub fn finish(mut self) -> (Vec<Candidate>, f64) {
        self.prune();
        self.candidates.sort_unstable_by(|a, b| a.score.total_cmp(&b.score));
        (self.candidates, self.bound)
    }

    fn is_spent(&self) -> bool {
        self.scanned - self.last_gain >= self.patience && self.best.len() == self.k
    }

    fn aim(&self, sketch: &Sketch) -> Aim {
        let (dimensions, origin) = (self.query.dimensions(), sketch.centroids.get(0));
        let mut values = Vec::new();
        let length = if self.probe.measure == Measure::Dot {
            let scaled = self.query.scaled();
            let length = dot(&scaled, &scaled).sqrt().max(f64::MIN_POSITIVE);
            values.extend(scaled.iter().map(|&value| (f64::from(value) / length) as f32));
            length
        } else {
            let length = self.probe.rank(origin).score().sqrt().max(sketch.unit * 1e-3);
            difference(self.probe.code, origin, dimensions, length, &mut values);
            length
        };
        rotate(&mut values, &mut Vec::new());
        Aim { tables: Tables::new(&values), length: length / sketch.unit }
    }

    /// `score` is that of the cell's centroid. The `next` cell's blocks are fetched from memory meanwhile.
    fn scan(&mut self, part: &Sketched, aim: &Aim, (cell, score): (u32, f64), next: &[Line]) {
        let (sketch, tables) = (part.sketch, &aim.tables);
        let (rows, blocks) = sketch.cell(cell);
        let (centroid, area): (Code, f64) = (sketch.centroids.get(cell), sketch.unit * sketch.unit);
        let summed = if self.probe.measure == Measure::Dot { aim.length.powi(2) } else { score / area };
        let deviation = (SIGN_NOISE * summed + aim.length.powi(2) * f64::from(tables.noise())).sqrt();
        let floor = self.probe.floor(centroid.header, score);
        let (least, step) = (aim.length * f64::from(tables.least), aim.length * f64::from(tables.step));
        let (reach, step_f32) = ((least + BELOW * deviation) as f32, step as f32);
        self.scanned += rows.len();

        let lines = block_lines(self.query.dimensions());
        let mut ahead = blocks.chunks_exact(lines).skip(AHEAD).chain(next.chunks_exact(lines).take(AHEAD));
        for (rows, block) in rows.chunks(LANES).zip(blocks.chunks_exact(lines)) {
            ahead.next().unwrap_or_default().iter().for_each(prefetch);
            let (biases, scales, signs) = parts(block);
            let (totals, limit) = (tables.totals(signs), ((self.bound - floor) / area) as f32);
            let too_far = vectorized(
                #[inline(always)]
                || {
                    let low = |lane: usize| biases[lane] - scales[lane] * (reach + step_f32 * f32::from(totals[lane]));
                    (0..LANES).fold(0u32, |too_far, lane| too_far | u32::from(low(lane) > limit) << lane)
                },
            );
            let mut near = !too_far & (u32::MAX >> (LANES - rows.len()));
            while near != 0 {
                let lane = near.trailing_zeros() as usize;
                near &= near - 1;
                if part.allowed.contains(rows[lane]) {
                    let scale = area * f64::from(scales[lane]);
                    let rest = area * f64::from(biases[lane]) - scale * (least + step * f64::from(totals[lane]));
                    self.offer(part.segment, rows[lane], (score + rest, floor + rest), scale * deviation);
                }
            }
        }
        ahead.flatten().for_each(prefetch);
    }

    /// `floor` allows for the codes' error alone, and `deviation` is that of the signs.
    fn offer(&mut self, segment: usize, row: RowId, (score, floor): (f64, f64), deviation: f64) {
        self.candidates.push(Candidate { segment, row, score, floor: floor - BELOW * deviation });
        let estimate = (Rank::of(score), Rank::of(score + ABOVE * deviation + (score - floor)));
        if self.best.len() < self.k || self.best.peek().is_some_and(|worst| estimate < *worst) {
            self.best.push(estimate);
            if self.best.len() > self.k {
                self.best.pop();
            }
            self.last_gain = self.scanned;
            if let Some(worst) = self.best.peek().filter(|_| self.best.len() == self.k) {
                self.bound = self.bound.min(Rank(worst.1.0.saturating_add(1)).score());
            }
        }
        if self.candidates.len() / 2 >= self.most_kept {
            self.prune();
        }
    }

    fn prune(&mut self) {
        self.candidates.retain(|candidate| candidate.floor <= self.bound);
        if self.candidates.len() > self.most_kept {
            let (_, dropped, _) =
                self.candidates.select_nth_unstable_by(self.most_kept, |a, b| a.floor.total_cmp(&b.floor));
            self.bound = dropped.floor.next_down();
            self.candidates.truncate(self.most_kept);
        }
    }
}
