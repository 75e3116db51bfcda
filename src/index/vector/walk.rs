//! The best-first walk over a graph, which both linking and searching use.
//!
//! This is the search of Malkov and Yashunin, "Efficient and robust approximate nearest neighbor search using
//! Hierarchical Navigable Small World graphs" (2016), with one sorted array in place of its two heaps.

use std::cell::RefCell;

use super::code::{Code, Probe, Rank};

/// The most edges that a node may have at one level.
pub const MAX_EDGES: usize = 128;

pub trait Nodes {
    /// Edges to later nodes, which a live graph may gain during a walk, are not followed.
    fn count(&self) -> u32;

    fn code(&self, node: u32) -> Code<'_>;

    /// Where every walk starts, and the level of that node.
    fn entry(&self) -> Option<(u32, usize)>;

    fn edges(&self, level: usize, node: u32) -> impl Iterator<Item = u32>;

    fn prefetch_edges(&self, level: usize, node: u32);
}

/// What a walk is for, beyond filling its beam.
pub trait Goal {
    /// Nodes nearer than this stay in the beam, however many they are.
    fn radius(&self) -> Rank;

    /// Sees a node that is near enough for the beam, and says whether to go on from it.
    /// `tied` nodes score just as the node that led to them, so are most likely copies of it.
    fn meet(&mut self, code: Code, rank: Rank, tied: bool) -> bool;

    /// Nodes beyond this are not followed, once the walk has followed this many.
    fn horizon(&mut self, followed: usize) -> Rank;

    /// How many nodes the walk must follow, even if its beam runs out before.
    fn least_followed(&self) -> usize;

    /// Whether to give up, having come as far out as `reached`, scored this many nodes and kept this many.
    fn is_lost(&self, reached: Rank, scored: usize, held: usize) -> bool;
}

/// The goal of a walk that wants only its beam.
pub struct Nearest;

impl Goal for Nearest {
    fn radius(&self) -> Rank {
        Rank::FIRST
    }

    fn meet(&mut self, _: Code, _: Rank, _: bool) -> bool {
        true
    }

    fn horizon(&mut self, _: usize) -> Rank {
        Rank::LAST
    }

    fn least_followed(&self) -> usize {
        0
    }

    fn is_lost(&self, _: Rank, _: usize, _: usize) -> bool {
        false
    }
}

/// A rank, a node, and in the lowest bit whether the node's edges have been followed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Near(u64);

impl Near {
    #[inline(always)]
    pub fn new(rank: Rank, node: u32) -> Self {
        Self(u64::from(rank.0) << 32 | u64::from(node) << 1)
    }

    #[inline(always)]
    pub fn rank(self) -> Rank {
        Rank((self.0 >> 32) as u32)
    }

    #[inline(always)]
    pub fn node(self) -> u32 {
        self.0 as u32 >> 1
    }
}

/// The nearest nodes so far, in order: `width` of them, and any more that lie within the goal's radius.
struct Beam {
    nodes: Vec<Near>,
    width: usize,
    /// Every node before this position has been followed.
    cursor: usize,
}

impl Beam {
    #[inline(always)]
    fn follow_next(&mut self, horizon: Rank) -> Option<Near> {
        self.cursor += self.nodes.get(self.cursor..)?.iter().position(|near| near.0 & 1 == 0)?;
        let next = self.nodes.get_mut(self.cursor).filter(|next| next.rank() <= horizon)?;
        next.0 |= 1;
        Some(*next)
    }

    /// A node must be nearer than this to enter.
    #[inline(always)]
    fn limit(&self, radius: Rank) -> Rank {
        self.nodes.get(self.width - 1).map_or(Rank::LAST, |last| last.rank().max(radius))
    }

    #[inline(always)]
    fn insert(&mut self, near: Near, radius: Rank) {
        let at = self.nodes.partition_point(|held| *held < near);
        self.nodes.insert(at, near);
        self.cursor = self.cursor.min(at);
        while self.nodes.len() > self.width && self.nodes[self.nodes.len() - 1].rank() >= radius {
            self.nodes.pop();
        }
    }

    /// Takes in up to `more` of the nodes `met` that lie beyond it, and returns whether there were any.
    fn widen(&mut self, more: usize, met: &[Near]) -> bool {
        let (held, last) = (self.nodes.len(), self.nodes[self.nodes.len() - 1].rank());
        let mut beyond: Vec<Near> = met.iter().copied().filter(|near| near.rank() > last).collect();
        if more < beyond.len() {
            beyond.select_nth_unstable(more);
            beyond.truncate(more);
        }
        beyond.sort_unstable();
        self.nodes.extend(beyond);
        self.width = self.width.max(self.nodes.len());
        self.nodes.len() > held
    }
}

/// A bit for each node that a walk has scored, which stays in the nearest cache where a stamp for each would not.
#[derive(Default)]
struct Visited {
    words: Vec<u64>,
    /// So that the next walk clears only their words.
    nodes: Vec<u32>,
    /// With their ranks, from which a beam is widened.
    met: Vec<Near>,
}

impl Visited {
    fn begin(&mut self, nodes: u32) {
        self.nodes.drain(..).for_each(|node| self.words[node as usize / 64] = 0);
        self.met.clear();
        self.words.resize(self.words.len().max(nodes.div_ceil(64) as usize), 0);
    }

    /// Copies those of `nodes` that are new to the start of `new`.
    #[inline(always)]
    fn sift<'a>(&mut self, nodes: impl Iterator<Item = u32>, new: &'a mut [u32]) -> &'a [u32] {
        let (words, mut count) = (&mut self.words[..], 0);
        for node in nodes {
            let (word, bit) = (&mut words[node as usize / 64], 1 << (node % 64));
            new[count] = node;
            count += usize::from(*word & bit == 0);
            *word |= bit;
        }
        self.nodes.extend_from_slice(&new[..count]);
        &new[..count]
    }
}

/// The neighbours of one node that the walk had not seen before.
struct Batch<'a> {
    from: Rank,
    nodes: [u32; MAX_EDGES + 1],
    codes: Vec<Code<'a>>,
}

impl Batch<'_> {
    fn new() -> Self {
        Self { from: Rank::FIRST, nodes: [0; MAX_EDGES + 1], codes: Vec::with_capacity(32) }
    }
}

thread_local! {
    static VISITED: RefCell<Visited> = RefCell::default();
}

/// Goes greedily from the entry through the levels above `level`. Returns where to start at `level`, or at
/// the entry's level if that is lower.
pub fn descend(nodes: &impl Nodes, probe: &Probe, (entry, top): (u32, usize), level: usize) -> Near {
    let start = Near::new(probe.rank(nodes.code(entry)), entry);
    (level + 1..=top).rev().fold(start, |start, level| walk(nodes, probe, level, start, 1, &mut Nearest).0[0])
}

/// Returns the beam, nearest first, and whether the walk came to its end.
pub fn walk(
    nodes: &impl Nodes,
    probe: &Probe,
    level: usize,
    start: Near,
    width: usize,
    goal: &mut impl Goal,
) -> (Vec<Near>, bool) {
    let mut visited = VISITED.take();
    let known = nodes.count();
    visited.begin(known);
    let mut beam = Beam { nodes: Vec::with_capacity(width + 1), width, cursor: 0 };
    let (mut loading, mut ready) = (&mut Batch::new(), &mut Batch::new());
    let (mut ranks, mut passed) = (Vec::with_capacity(MAX_EDGES), [0; MAX_EDGES + 1]);
    let (mut followed, mut lost) = (0, false);

    visited.sift(std::iter::once(start.node()), &mut loading.nodes);
    goal.meet(nodes.code(start.node()), start.rank(), false);
    beam.nodes.push(Near::new(start.rank(), start.node()));
    // Memory is the cost, so one node's neighbours are loaded while those of the node before are scored.
    while !lost {
        loading.codes.clear();
        if let Some(from) = beam.follow_next(goal.horizon(followed)) {
            followed += 1;
            let edges = nodes.edges(level, from.node()).filter(|&node| node < known);
            for &node in visited.sift(edges, &mut loading.nodes) {
                let code = nodes.code(node);
                code.prefetch();
                loading.codes.push(code);
            }
            loading.from = from.rank();
        } else if ready.codes.is_empty() {
            // Widening passes over every node met, so it takes no small steps.
            let more = goal.least_followed().saturating_sub(followed);
            if more == 0 || !beam.widen(more.max(followed / 4), &visited.met) {
                break;
            }
        }

        probe.rank_all(&ready.codes, &mut ranks);
        let (limit, mut count) = (beam.limit(goal.radius()), 0);
        for (at, &rank) in ranks.iter().enumerate() {
            passed[count] = at as u8;
            count += usize::from(rank < limit);
        }
        for at in passed[..count].iter().map(|&at| usize::from(at)) {
            if goal.meet(ready.codes[at], ranks[at], ranks[at] == ready.from) {
                nodes.prefetch_edges(level, ready.nodes[at]);
                beam.insert(Near::new(ranks[at], ready.nodes[at]), goal.radius());
            }
        }
        visited.met.extend(ranks.iter().zip(&ready.nodes).map(|(&rank, &node)| Near::new(rank, node)));
        lost = goal.is_lost(loading.from, visited.met.len(), beam.nodes.len());
        std::mem::swap(&mut loading, &mut ready);
    }
    VISITED.set(visited);
    (beam.nodes, !lost)
}
