//! An HNSW graph that many threads link into and walk at once.
//!
//! Walks take no lock. One that reads a node's edges while they change sees some old and some new,
//! and all of them lead to linked nodes. Two edges of each node at level 0 are never pruned:
//!
//! - The *ring* passes through every node, so each can be reached from any other.
//! - Copies of a vector hang in a chain of *twins* behind the first, and have no other edges to them.
//!   So they cannot crowd out their neighbours' edges, however many there are.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use parking_lot::Mutex;

use super::arena::Arena;
use super::code::{Code, Codes, Header, Measure, Probe, Rank, encode};
use super::kernel::{LINE_BYTES, Line, prefetch};
use super::packed::{Edges, Packed};
use super::walk::{Near, Nearest, Nodes, descend, walk};
use crate::index::RowId;
use crate::schema::Metric;

/// HNSW's `M`: the most edges that a new node chooses.
pub const EDGES_CHOSEN: usize = 16;
/// HNSW's `ef_construction`. Linking time grows in step with it, and a search needs a narrower beam.
pub const LINK_WIDTH: usize = 48;
pub const LEVELS: usize = 6;
/// One node in `1 << LEVEL_BITS` is also in the next level.
const LEVEL_BITS: usize = 4;
const LOCKS: usize = 1024;

const NONE: u32 = u32::MAX;
const RING: usize = 0;
const TWIN: usize = 1;
/// The slots from here on hold ordinary edges, and then `NONE`s.
const ORDINARY: usize = 2;
const SLOTS: usize = 32;

#[repr(align(64))]
struct Slots([AtomicU32; SLOTS]);

impl Default for Slots {
    fn default() -> Self {
        Self([const { AtomicU32::new(NONE) }; SLOTS])
    }
}

impl Slots {
    #[inline(always)]
    fn ordinary(&self) -> impl Iterator<Item = u32> {
        self.0[ORDINARY..].iter().map(|slot| slot.load(Acquire)).take_while(|&node| node != NONE)
    }

    fn set_ordinary(&self, nodes: &[Near]) {
        let nodes = nodes.iter().map(|near| near.node()).chain(std::iter::repeat(NONE));
        self.0[ORDINARY..].iter().zip(nodes).for_each(|(slot, node)| slot.store(node, Release));
    }
}

pub struct Graph {
    metric: Metric,
    dimensions: usize,
    lines: Arena<Line>,
    headers: Arena<Header>,
    /// A node's edges at level `l` are in row `node >> (l * LEVEL_BITS)`.
    levels: [Arena<Slots>; LEVELS],
    /// One more than the entry's level, above the entry itself. Zero while nothing is linked.
    entry: AtomicU64,
    /// Each guards the changes to some nodes' edges. No thread holds two.
    locks: [Mutex<()>; LOCKS],
}

impl Graph {
    pub fn new(metric: Metric, dimensions: usize) -> Self {
        Self {
            metric,
            dimensions,
            lines: Arena::new(dimensions.div_ceil(LINE_BYTES)),
            headers: Arena::new(1),
            levels: std::array::from_fn(|_| Arena::new(1)),
            entry: AtomicU64::new(0),
            locks: [const { Mutex::new(()) }; LOCKS],
        }
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.lines.bytes()
            + self.headers.bytes()
            + self.levels.iter().map(Arena::bytes).sum::<usize>()
    }

    /// Adds a node for the next row, and returns whether it has a code and so may be linked.
    pub fn push_vector(&self, values: Option<&[f32]>) -> bool {
        let row = RowId(self.count().into());
        let header = self.lines.push(|lines| encode(self.metric, row, values?, lines));
        self.push_header(header.unwrap_or_default());
        header.is_some()
    }

    pub fn push_code(&self, code: Code) {
        self.lines.push(|lines| lines.copy_from_slice(code.lines));
        self.push_header(*code.header);
    }

    fn push_header(&self, header: Header) {
        let node = self.count();
        for (level, slots) in self.levels.iter().enumerate() {
            if node >> (level * LEVEL_BITS) == slots.len() {
                slots.push(|_| ());
            }
        }
        self.headers.push(|headers| headers[0] = header);
    }

    /// Links a node that has a code. Each node is linked at most once.
    pub fn link(&self, node: u32) {
        let height = height_of(node);
        let as_entry = (height as u64 + 1) << 32 | u64::from(node);
        self.slots(0, node).0[RING].store(node, Release);
        let Some(entry) = self
            .entry()
            .or_else(|| self.entry.compare_exchange(0, as_entry, AcqRel, Acquire).err().and_then(|_| self.entry()))
        else {
            return;
        };

        let (probe, graph) = (self.probe(node), Ordinary(self));
        let mut start = descend(&graph, &probe, entry, height);
        let mut beams = Vec::new();
        for level in (0..=height.min(entry.1)).rev() {
            let (beam, _) = walk(&graph, &probe, level, start, LINK_WIDTH, &mut Nearest);
            start = beam[0];
            beams.push(beam);
        }
        let own_rank = probe.rank(probe.code);
        let is_twin = |near: &&Near| near.rank() == own_rank && self.code(near.node()).same_vector(&probe.code);
        if let Some(&twin) = beams.last().and_then(|bottom| bottom.iter().find(is_twin)) {
            self.slots(0, node).set_ordinary(&[twin]);
            return self.splice(TWIN, twin.node(), node);
        }
        // From the bottom up, so that a walk that finds the node at one level can go on from it at the next.
        for (level, mut beam) in beams.into_iter().rev().enumerate() {
            self.keep_diverse(node, &mut beam, EDGES_CHOSEN);
            self.slots(level, node).set_ordinary(&beam);
            if level == 0 {
                self.splice(RING, start.node(), node);
            }
            beam.iter().for_each(|near| self.add_edge(level, near.node(), Near::new(near.rank(), node)));
        }
        if height > entry.1 {
            self.entry.fetch_max(as_entry, AcqRel);
        }
    }

    /// Puts `node` right after `before` in the ring, or in a chain of twins.
    fn splice(&self, slot: usize, before: u32, node: u32) {
        let _lock = self.locks[before as usize % LOCKS].lock();
        let next = &self.slots(0, before).0[slot];
        self.slots(0, node).0[slot].store(next.load(Acquire), Release);
        next.store(node, Release);
    }

    fn add_edge(&self, level: usize, from: u32, to: Near) {
        let _lock = self.locks[from as usize % LOCKS].lock();
        let slots = self.slots(level, from);
        let room = if level == 0 { SLOTS - ORDINARY } else { EDGES_CHOSEN };
        let used = slots.ordinary().count();
        if used < room {
            return slots.0[ORDINARY + used].store(to.node(), Release);
        }
        let nodes: Vec<u32> = slots.ordinary().collect();
        let codes: Vec<Code> = nodes.iter().map(|&node| self.code(node)).inspect(Code::prefetch).collect();
        let mut ranks = Vec::new();
        self.probe(from).rank_all(&codes, &mut ranks);
        let mut edges: Vec<Near> =
            ranks.into_iter().zip(nodes).map(|(rank, node)| Near::new(rank, node)).chain([to]).collect();
        edges.sort_unstable();
        // Leaving some room spares a much-visited node this work at its very next edge.
        self.keep_diverse(from, &mut edges, room - room / 8);
        slots.set_ordinary(&edges);
    }

    /// HNSW's heuristic: going outwards, drop each candidate that is nearer to one already kept than to `node`.
    ///
    /// By dot product, nearly everything is nearer to a long vector than to `node`, which would leave it
    /// two or three edges. So there, angles decide what is dropped.
    fn keep_diverse(&self, node: u32, candidates: &mut Vec<Near>, at_most: usize) {
        let measure = if self.metric == Metric::Dot { Measure::Angle } else { Measure::Euclidean };
        let mut codes: Vec<Code> = candidates.iter().map(|near| self.code(near.node())).collect();
        let mut to_node: Vec<Rank> = candidates.iter().map(|near| near.rank()).collect();
        if measure == Measure::Angle {
            Probe::new(self.code(node), measure, self.dimensions).rank_all(&codes, &mut to_node);
        }
        let (mut kept, mut to_kept) = (1, Vec::new());
        while kept < codes.len().min(at_most) {
            Probe::new(codes[kept - 1], measure, self.dimensions).rank_all(&codes[kept..], &mut to_kept);
            let mut left = kept;
            for (at, &rank) in (kept..).zip(&to_kept) {
                (candidates[left], codes[left], to_node[left]) = (candidates[at], codes[at], to_node[at]);
                left += usize::from(rank >= to_node[at]);
            }
            codes.truncate(left);
            kept += 1;
        }
        candidates.truncate(codes.len().min(at_most));
    }

    /// A copy of `nodes`, which are linked and ascend, without their edges to any other node.
    pub fn pack(&self, nodes: &[u32]) -> Packed {
        let mut renumbered = vec![NONE; nodes.last().map_or(0, |&last| last as usize + 1)];
        let mut codes = Codes::new(self.dimensions, nodes.len());
        for (number, &node) in (0..).zip(nodes) {
            renumbered[node as usize] = number;
            codes.push(self.code(node));
        }
        let number_of = |node: u32| renumbered.get(node as usize).copied().filter(|&number| number != NONE);
        let follow = |slot: usize, node: u32| {
            let next = |node: &u32| Some(self.slots(0, *node).0[slot].load(Acquire)).filter(|&next| next != NONE);
            std::iter::successors(next(&node), next).find_map(number_of)
        };

        let mut edges = Edges::new(nodes.len());
        let (mut entry, mut list) = (0, Vec::new());
        for level in 0..LEVELS {
            for (number, &node) in (0..).zip(nodes).filter(|&(_, &node)| level == 0 || height_of(node) >= level) {
                list.clear();
                list.extend(self.slots(level, node).ordinary().filter_map(number_of));
                if level == 0 {
                    for fixed in [RING, TWIN].into_iter().filter_map(|slot| follow(slot, node)) {
                        if fixed != number && !list.contains(&fixed) {
                            list.push(fixed);
                        }
                    }
                } else if list.is_empty() {
                    continue;
                } else {
                    entry = number;
                }
                edges.push(level, number, &list).expect("the edges are between these nodes");
            }
        }
        Packed::new(codes, Some((edges, entry))).expect("every node has its edges")
    }

    #[inline(always)]
    fn slots(&self, level: usize, node: u32) -> &Slots {
        &self.levels[level].get(node >> (level * LEVEL_BITS))[0]
    }

    fn probe(&self, node: u32) -> Probe<'_> {
        Probe::new(self.code(node), Measure::of(self.metric), self.dimensions)
    }
}

/// A node's highest level. A hash picks one of every 16 neighbouring rows of a level to be in the next, so a
/// node's place in each level follows from its number, and no rhythm in the data can skew the choice.
fn height_of(node: u32) -> usize {
    let is_picked = |level: &usize| {
        let place = node >> (level * LEVEL_BITS);
        let mixed =
            (u64::from(place >> LEVEL_BITS) << 3 | *level as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let pick = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> (64 - LEVEL_BITS);
        u64::from(place) % (1 << LEVEL_BITS) == pick
    };
    (0..LEVELS - 1).take_while(is_picked).count()
}

impl Nodes for Graph {
    fn count(&self) -> u32 {
        self.headers.len()
    }

    #[inline(always)]
    fn code(&self, node: u32) -> Code<'_> {
        Code { header: &self.headers.get(node)[0], lines: self.lines.get(node) }
    }

    fn entry(&self) -> Option<(u32, usize)> {
        let entry = self.entry.load(Acquire);
        Some((entry as u32, ((entry >> 32) as usize).checked_sub(1)?))
    }

    /// `NONE` is past every node, so a walk passes over it.
    #[inline(always)]
    fn edges(&self, level: usize, node: u32) -> impl Iterator<Item = u32> {
        let slots = self.slots(level, node).0.iter().map(|slot| slot.load(Acquire));
        slots.enumerate().take_while(|&(at, node)| at < ORDINARY || node != NONE).map(|(_, node)| node)
    }

    #[inline(always)]
    fn prefetch_edges(&self, level: usize, node: u32) {
        let slots = &self.slots(level, node).0;
        prefetch(&slots[0]);
        prefetch(&slots[SLOTS / 2]);
    }
}

/// The graph as linking sees it, without the ring and the twins.
struct Ordinary<'a>(&'a Graph);

impl Nodes for Ordinary<'_> {
    fn count(&self) -> u32 {
        self.0.count()
    }

    #[inline(always)]
    fn code(&self, node: u32) -> Code<'_> {
        self.0.code(node)
    }

    fn entry(&self) -> Option<(u32, usize)> {
        self.0.entry()
    }

    #[inline(always)]
    fn edges(&self, level: usize, node: u32) -> impl Iterator<Item = u32> {
        self.0.slots(level, node).ordinary()
    }

    #[inline(always)]
    fn prefetch_edges(&self, level: usize, node: u32) {
        self.0.prefetch_edges(level, node);
    }
}
