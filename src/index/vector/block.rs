//! Compares many codes with many, as a matrix product.
//!
//! A walk waits for memory at every code that it scores. Here each code is loaded once for all the rows that
//! want it, and no step branches on a score, so a comparison costs a small fraction of what it does there.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::code::{Code, Measure, Probe, Rank};
use super::kernel::{Line, prefetch};
use super::tile::{self, LANES, ROWS};
use super::walk::Near;

/// A row in search of its nearest codes.
#[repr(C, align(64))]
pub struct Seeker<'a> {
    /// The best two that each lane has met: a score, with the node in place of its last 32 bits. That loses a
    /// few of the nearest, where three share a lane, and needs neither a heap nor a branch.
    best: [[f64; LANES]; 2],
    probe: Probe<'a>,
    hidden: Range<u32>,
}

impl<'a> Seeker<'a> {
    /// It passes over the `hidden` nodes.
    pub fn new(probe: Probe<'a>, hidden: Range<u32>) -> Self {
        Self { best: [[f64::INFINITY; LANES]; 2], probe, hidden }
    }

    /// It has met a node.
    pub fn nearest(&self) -> u32 {
        self.best[0].iter().copied().fold(f64::INFINITY, lesser).to_bits() as u32
    }

    /// In no order.
    pub fn found(&self) -> impl Iterator<Item = Near> {
        let met = self.best.as_flattened().iter().filter(|best| best.is_finite());
        met.map(|&best| Near::new(Rank::of(best), best.to_bits() as u32))
    }

    #[inline(always)]
    fn prefetch(&self) {
        self.best.as_flattened().iter().step_by(8).for_each(prefetch);
        prefetch(&self.probe);
        prefetch(&self.hidden);
    }

    /// `dots` are the products of its bytes with those of each lane.
    #[inline(always)]
    fn meet(&mut self, block: &Block, dots: &[i32; LANES]) {
        let (probe, start, end) = (&self.probe, i64::from(self.hidden.start), i64::from(self.hidden.end));
        let (weight, base, least) = match probe.measure {
            Measure::Euclidean => (2.0, probe.squared_length, 0.0),
            _ => (1.0, 0.0, f64::NEG_INFINITY),
        };
        let [total, offset, step] =
            [probe.total, probe.code.header.offset.into(), probe.code.header.step.into()].map(|term| weight * term);
        let [mut first, mut second] = self.best;
        for (lane, &dot) in dots.iter().enumerate() {
            let product =
                total * block.offsets[lane] + offset * block.sums[lane] + step * block.steps[lane] * f64::from(dot);
            let (score, node) = (greater(base + block.bases[lane] - product, least), block.nodes[lane]);
            let tagged = f64::from_bits(score.to_bits() >> 32 << 32 | node as u64);
            let tagged = if (start <= node) & (node < end) { f64::INFINITY } else { tagged };
            second[lane] = lesser(greater(tagged, first[lane]), second[lane]);
            first[lane] = lesser(tagged, first[lane]);
        }
        self.best = [first, second];
    }
}

/// Up to `LANES` codes, each down one lane, and the terms that turn products of their bytes into scores.
#[repr(C, align(64))]
pub struct Block {
    /// The squared lengths, if they count. Infinite for an empty lane, whose node is 0.
    bases: [f64; LANES],
    offsets: [f64; LANES],
    steps: [f64; LANES],
    /// Of the bytes, times the step.
    sums: [f64; LANES],
    nodes: [i64; LANES],
    /// Four bytes of each lane in turn, then the next four of each.
    quads: Vec<[Line; 2]>,
}

impl Block {
    pub fn new(dimensions: usize) -> Self {
        let (zeros, quads) = ([0.0; LANES], vec![Default::default(); dimensions.div_ceil(4)]);
        Self { bases: zeros, offsets: zeros, steps: zeros, sums: zeros, nodes: [0; LANES], quads }
    }

    pub fn fill(&mut self, like: &Probe, nodes: &[u32], codes: &[Code]) {
        (self.bases, self.nodes) = ([f64::INFINITY; LANES], [0; LANES]);
        for (lane, (&node, Code { header, lines })) in (0..LANES).zip(nodes.iter().zip(codes)) {
            self.bases[lane] = if like.measure == Measure::Dot { 0.0 } else { header.squared_length(like.dimensions) };
            (self.offsets[lane], self.steps[lane]) = (header.offset.into(), header.step.into());
            (self.sums[lane], self.nodes[lane]) = (self.steps[lane] * f64::from(header.sum), node.into());
            let quads = cast_slice_mut::<_, [u32; LANES]>(&mut self.quads);
            quads.iter_mut().zip(cast_slice(lines)).for_each(|(quad, &bytes)| quad[lane] = bytes);
        }
    }

    /// Shows the block to the `picked` seekers, and meanwhile loads the `upcoming` codes. It is compiled into
    /// each kernel, which gives the `dots` of a tile.
    #[inline(always)]
    pub fn show(
        &self,
        seekers: &mut [Seeker],
        picked: &[u32],
        upcoming: &[Code],
        dots: impl Fn(&[[Line; 2]], [Code; ROWS]) -> [[i32; LANES]; ROWS],
    ) {
        let mut upcoming = upcoming.chunks(upcoming.len().div_ceil(picked.len().div_ceil(ROWS)).max(1));
        for (tile, rows) in picked.chunks(ROWS).enumerate() {
            upcoming.next().into_iter().flatten().for_each(Code::prefetch);
            picked.iter().skip(ROWS * (tile + 2)).take(ROWS).for_each(|&row| seekers[row as usize].prefetch());
            picked
                .iter()
                .skip(ROWS * (tile + 1))
                .take(ROWS)
                .for_each(|&row| seekers[row as usize].probe.code.prefetch());
            let codes = std::array::from_fn(|n| seekers[rows[n.min(rows.len() - 1)] as usize].probe.code);
            for (&row, dots) in rows.iter().zip(&dots(&self.quads, codes)) {
                seekers[row as usize].meet(self, dots);
            }
        }
    }
}

/// For each group of nodes and of places in `seekers`, shows those nodes to those seekers. All the seekers
/// have one measure, which is not the angle.
pub fn compare<'a, 'c>(
    seekers: &mut [Seeker],
    groups: impl Iterator<Item = (&'a [u32], &'a [u32])>,
    code: impl Fn(u32) -> Code<'c>,
) {
    let Some(like) = seekers.first().map(|seeker| seeker.probe) else { return };
    let groups = groups.filter(|(_, picked)| !picked.is_empty());
    let mut parts = groups.flat_map(|(nodes, picked)| nodes.chunks(LANES).map(move |nodes| (nodes, picked))).peekable();
    let mut block = Block::new(like.dimensions as usize);
    let mut codes: Vec<Code> = parts.peek().iter().flat_map(|(nodes, _)| *nodes).map(|&node| code(node)).collect();
    while let Some((nodes, picked)) = parts.next() {
        block.fill(&like, nodes, &codes);
        codes.clear();
        codes.extend(parts.peek().iter().flat_map(|(nodes, _)| *nodes).map(|&node| code(node)));
        tile::show(&block, seekers, picked, &codes);
    }
}

/// Shows each of `count` nodes to each probe, and hands `each` the seekers in order.
pub fn compare_all<'a, 'c>(
    mut probes: impl Iterator<Item = Probe<'a>>,
    count: usize,
    code: impl Fn(u32) -> Code<'c>,
    mut each: impl FnMut(&Seeker),
) {
    /// This many stay in the processor's cache.
    const AT_ONCE: u32 = 512;
    let (nodes, places): (Vec<u32>, Vec<u32>) = ((0..count as u32).collect(), (0..AT_ONCE).collect());
    let mut seekers = Vec::new();
    loop {
        seekers.clear();
        seekers.extend(probes.by_ref().take(places.len()).map(|probe| Seeker::new(probe, 0..0)));
        let picked = &places[..seekers.len()];
        if picked.is_empty() {
            return;
        }
        compare(&mut seekers, std::iter::once((&nodes[..], picked)), &code);
        seekers.iter().for_each(&mut each);
    }
}

/// Unlike `f64::min`, this is one instruction.
#[inline(always)]
fn lesser(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

#[inline(always)]
fn greater(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}
