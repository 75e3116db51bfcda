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
use super::code::{Code, Codes, Header, Measure, Probe, encode};
use super::kernel::{LINE_BYTES, Line, prefetch};
use super::packed::{Edges, Packed};
use super::walk::{Near, Nodes};
use crate::index::RowId;
use crate::schema::Metric;

/// HNSW's `M`: the most edges that a new node chooses.
pub const EDGES_CHOSEN: usize = 16;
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

    /// Sets the ordinary edges from the `first` on.
    fn set_ordinary(&self, first: usize, nodes: impl Iterator<Item = u32>) {
        self.0[ORDINARY + first..].iter().zip(nodes).for_each(|(slot, node)| slot.store(node, Release));
    }
}

pub struct Graph {
    pub metric: Metric,
    pub dimensions: usize,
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

    /// Makes the first node to be linked the entry, and the whole of the ring.
    pub fn start_at(&self, node: u32) {
        self.slots(0, node).0[RING].store(node, Release);
        self.offer_entry(node);
    }

    /// A node that has its edges becomes the entry if it is higher.
    pub fn offer_entry(&self, node: u32) {
        if self.entry().is_none_or(|(_, top)| height_of(node) > top) {
            self.entry.fetch_max((height_of(node) as u64 + 1) << 32 | u64::from(node), AcqRel);
        }
    }

    /// Puts `node` in the ring after the first of `near` that is in it, or else after the entry.
    pub fn add_to_ring(&self, node: u32, near: impl Iterator<Item = u32>) {
        let is_in_ring = |node: &u32| self.slots(0, *node).0[RING].load(Acquire) != NONE;
        if !is_in_ring(&node) {
            let before = near.chain(self.entry().map(|(entry, _)| entry)).find(is_in_ring);
            self.splice(RING, before.expect("the entry is in the ring"), node);
        }
    }

    pub fn add_twin(&self, original: u32, node: u32) {
        self.slots(0, node).set_ordinary(0, std::iter::once(original));
        self.splice(TWIN, original, node);
    }

    /// Puts `node` right after `before` in the ring, or in a chain of twins.
    fn splice(&self, slot: usize, before: u32, node: u32) {
        let _lock = self.locks[before as usize % LOCKS].lock();
        let next = &self.slots(0, before).0[slot];
        self.slots(0, node).0[slot].store(next.load(Acquire), Release);
        next.store(node, Release);
    }

    /// If the node has no room for the `new` edges, `thin_out` is given its old ones, and says which of both it keeps.
    pub fn add_edges(&self, level: usize, from: u32, new: &[Near], thin_out: impl FnOnce(&[u32]) -> Vec<Near>) {
        let _lock = self.locks[from as usize % LOCKS].lock();
        let slots = self.slots(level, from);
        let used = slots.ordinary().count();
        if used + new.len() <= room_at(level) {
            return slots.set_ordinary(used, new.iter().map(|near| near.node()));
        }
        let kept = thin_out(&slots.ordinary().collect::<Vec<_>>());
        slots.set_ordinary(0, kept.iter().map(|near| near.node()).chain(std::iter::repeat(NONE)));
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

    pub fn probe(&self, node: u32) -> Probe<'_> {
        Probe::new(self.code(node), Measure::of(self.metric), self.dimensions)
    }
}

/// The most ordinary edges that a node has at a level.
pub fn room_at(level: usize) -> usize {
    if level == 0 { SLOTS - ORDINARY } else { EDGES_CHOSEN }
}

/// A node's highest level. A hash picks one of every 16 neighbouring rows of a level to be in the next, so a
/// node's place in each level follows from its number, and no rhythm in the data can skew the choice.
pub fn height_of(node: u32) -> usize {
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
pub struct Ordinary<'a>(pub &'a Graph);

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
