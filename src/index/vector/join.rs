//! Chooses a node's edges from its candidates, as HNSW does, and adds the edges back.

use super::block::Seeker;
use super::code::{Code, Measure, Probe, Rank};
use super::graph::{EDGES_CHOSEN, Graph, Ordinary, height_of, room_at};
use super::walk::{Near, Nearest, Nodes, descend, walk};
use crate::schema::Metric;

/// HNSW's `ef_construction`: how many candidates a node chooses from.
pub const LINK_WIDTH: usize = 48;
/// Where a few short vectors are the nearest to all others, the heuristic alone leaves edges only to those.
const LEAST_EDGES: usize = 6;

/// Its vectors are scratch space.
pub struct Joiner<'a> {
    graph: &'a Graph,
    codes: Vec<Code<'a>>,
    to_node: Vec<Rank>,
    to_kept: Vec<Rank>,
    nearest: Vec<Near>,
}

impl<'a> Joiner<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, codes: Vec::new(), to_node: Vec::new(), to_kept: Vec::new(), nearest: Vec::new() }
    }

    /// Each node's seeker has its candidates at level 0. Those of the next node are loaded while one is joined.
    pub fn join_batch(&mut self, nodes: &[u32], seekers: &[Seeker]) {
        let graph = self.graph;
        let load = |at: usize, candidates: &mut Vec<Near>| {
            candidates.clear();
            candidates.extend(seekers.get(at).into_iter().flat_map(Seeker::found));
            candidates.sort_unstable();
            candidates.truncate(LINK_WIDTH);
            candidates.iter().for_each(|near| graph.code(near.node()).prefetch());
        };
        let (mut ready, mut loading) = (Vec::new(), Vec::new());
        load(0, &mut loading);
        for (at, &node) in nodes.iter().enumerate() {
            std::mem::swap(&mut ready, &mut loading);
            self.keep_diverse(node, &mut ready, EDGES_CHOSEN);
            ready.iter().for_each(|near| graph.prefetch_edges(0, near.node()));
            load(at + 1, &mut loading);
            self.join(0, node, &ready);
            self.join_by_walks(node, 1);
        }
    }

    /// Joins a node to each of its levels from the `lowest` up.
    pub fn join_by_walks(&mut self, node: u32, lowest: usize) {
        let (graph, height) = (self.graph, height_of(node));
        let Some(entry) = graph.entry().filter(|entry| height >= lowest && entry.0 != node) else { return };
        let (probe, nodes) = (graph.probe(node), Ordinary(graph));
        let mut start = descend(&nodes, &probe, entry, height);
        let mut beams = Vec::new();
        for level in (lowest..=height.min(entry.1)).rev() {
            let (beam, _) = walk(&nodes, &probe, level, start, LINK_WIDTH, &mut Nearest);
            start = beam[0];
            beams.push((level, beam));
        }
        // From the bottom up, so that a walk that finds the node at one level can go on from it at the next.
        for (level, mut beam) in beams.into_iter().rev() {
            self.keep_diverse(node, &mut beam, EDGES_CHOSEN);
            self.join(level, node, &beam);
        }
        graph.offer_entry(node);
    }

    fn join(&mut self, level: usize, node: u32, chosen: &[Near]) {
        self.add_edges(level, node, chosen);
        if level == 0 {
            self.graph.add_to_ring(node, chosen.iter().map(|near| near.node()));
        }
        chosen.iter().for_each(|near| self.add_edges(level, near.node(), &[Near::new(near.rank(), node)]));
    }

    fn add_edges(&mut self, level: usize, from: u32, new: &[Near]) {
        self.graph.add_edges(level, from, new, |old| self.thin_out(level, from, old, new));
    }

    /// The edges that a node keeps when it has no room for both the `old` and the `new`.
    fn thin_out(&mut self, level: usize, from: u32, old: &[u32], new: &[Near]) -> Vec<Near> {
        self.codes.clear();
        self.codes.extend(old.iter().map(|&node| self.graph.code(node)).inspect(Code::prefetch));
        self.graph.probe(from).rank_all(&self.codes, &mut self.to_node);
        let old = self.to_node.iter().zip(old).map(|(&rank, &node)| Near::new(rank, node));
        let mut edges: Vec<Near> = old.chain(new.iter().copied()).collect();
        edges.sort_unstable();
        // Leaving some room spares a much-visited node this work at its very next edge.
        self.keep_diverse(from, &mut edges, room_at(level) - room_at(level) / 8);
        edges
    }

    /// HNSW's heuristic: going outwards, drop each candidate that is nearer to one already kept than to `node`.
    ///
    /// By dot product, nearly everything is nearer to a long vector than to `node`, which would leave it
    /// two or three edges. So there, angles decide what is dropped.
    fn keep_diverse(&mut self, node: u32, candidates: &mut Vec<Near>, at_most: usize) {
        let Self { graph, codes, to_node, to_kept, nearest } = self;
        nearest.clear();
        nearest.extend(candidates.iter().take(LEAST_EDGES));
        let measure = if graph.metric == Metric::Dot { Measure::Angle } else { Measure::Euclidean };
        codes.clear();
        codes.extend(candidates.iter().map(|near| graph.code(near.node())));
        if measure == Measure::Angle {
            Probe::new(graph.code(node), measure, graph.dimensions).rank_all(codes, to_node);
        } else {
            to_node.clear();
            to_node.extend(candidates.iter().map(|near| near.rank()));
        }
        let mut kept = 1;
        while kept < codes.len().min(at_most) {
            Probe::new(codes[kept - 1], measure, graph.dimensions).rank_all(&codes[kept..], to_kept);
            let mut left = kept;
            for (at, &rank) in (kept..).zip(&*to_kept) {
                (candidates[left], codes[left], to_node[left]) = (candidates[at], codes[at], to_node[at]);
                left += usize::from(rank >= to_node[at]);
            }
            codes.truncate(left);
            kept += 1;
        }
        candidates.truncate(codes.len().min(at_most));
        nearest.retain(|near| !candidates.contains(near));
        candidates.extend(nearest.iter().take(LEAST_EDGES.saturating_sub(candidates.len())));
    }
}
