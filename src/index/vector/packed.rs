//! Codes and their graph at rest, in as little memory as a fast walk allows.

use rayon::prelude::*;

use super::code::{Code, Codes, Measure, Probe};
use super::graph::Graph;
use super::kernel::prefetch;
use super::link::{LINK_BATCH, Linker};
use super::shortlist::{Method, Shortlist};
use super::walk::{MAX_EDGES, Nodes};
use crate::index::{Bits, RowId, RowSet};
use crate::schema::Metric;

/// One list of edges for each node at level 0, then one for each node of level 1, and so on.
#[derive(Clone)]
pub struct Edges {
    nodes: u32,
    /// An edge takes only the bytes that the highest node number needs.
    edge_bytes: usize,
    /// The edges, then four bytes of padding so that any of them can be read as a `u32`.
    bytes: Vec<u8>,
    /// Where each list begins and the last one ends, counted in edges.
    starts: Vec<u32>,
    /// For each level above 0, the number of its first list, and its nodes in ascending order.
    upper: Vec<(usize, Vec<u32>)>,
}

impl Edges {
    pub fn new(nodes: usize) -> Self {
        let edge_bytes = nodes.max(1).ilog2() as usize / 8 + 1;
        Self { nodes: nodes as u32, edge_bytes, bytes: vec![0; 4], starts: vec![0], upper: Vec::new() }
    }

    /// Lists come by level, and within a level by node. Fails with the reason if this one cannot be right.
    pub fn push(&mut self, level: usize, node: u32, edges: &[u32]) -> Result<(), String> {
        let lists = self.starts.len() - 1;
        if let Some(stray) = edges.iter().chain([&node]).find(|&&node| node >= self.nodes) {
            return Err(format!("a graph of {} nodes refers to node {stray}", self.nodes));
        }
        while self.upper.len() < level {
            self.upper.push((lists, Vec::new()));
        }
        if level > 0 && self.upper[level - 1].1.last() < Some(&node) {
            self.upper[level - 1].1.push(node);
        } else if level > 0 || node as usize != lists {
            return Err(format!("node {node} is out of order at level {level}"));
        }
        self.bytes.truncate(self.bytes.len() - 4);
        for edge in edges.iter().take(MAX_EDGES) {
            self.bytes.extend_from_slice(&edge.to_le_bytes());
            self.bytes.truncate(self.bytes.len() - 4 + self.edge_bytes);
        }
        self.starts.push((self.bytes.len() / self.edge_bytes) as u32);
        self.bytes.extend_from_slice(&[0; 4]);
        Ok(())
    }

    /// Checks that every list has come, for this many nodes, and gives back spare memory.
    pub(super) fn finish(&mut self, count: usize, entry: u32) -> Result<(), String> {
        let bottom = self.upper.first().map_or(self.starts.len() - 1, |(first, _)| *first);
        if bottom != count || self.nodes as usize != bottom || entry >= self.nodes {
            return Err(format!("{count} vectors have a graph of {bottom} nodes with entry {entry}"));
        }
        self.bytes.shrink_to_fit();
        self.starts.shrink_to_fit();
        Ok(())
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.len() + 4 * (self.starts.len() + self.upper_levels().map(<[_]>::len).sum::<usize>())
    }

    /// The nodes of each level above 0.
    pub fn upper_levels(&self) -> impl Iterator<Item = &[u32]> {
        self.upper.iter().map(|(_, nodes)| nodes.as_slice())
    }

    #[inline(always)]
    pub fn of(&self, level: usize, node: u32) -> impl Iterator<Item = u32> {
        let list = match level.checked_sub(1).map(|above| &self.upper[above]) {
            None => Some(node as usize),
            Some((first, nodes)) => nodes.binary_search(&node).ok().map(|at| first + at),
        };
        let mask = u32::MAX >> (32 - 8 * self.edge_bytes);
        list.map_or(0..0, |list| self.starts[list]..self.starts[list + 1]).map(move |edge| {
            let bytes = self.bytes[edge as usize * self.edge_bytes..].first_chunk().expect("the bytes are padded");
            u32::from_le_bytes(*bytes) & mask
        })
    }
}

#[derive(Clone)]
pub struct Packed {
    pub codes: Codes,
    /// The edges and the entry. Codes with no graph are scanned.
    graph: Option<(Edges, u32)>,
}

impl Packed {
    /// Fails with the reason if the graph is not one of these codes.
    pub fn new(codes: Codes, graph: Option<(Edges, u32)>) -> Result<Self, String> {
        let mut graph = graph.filter(|_| codes.count() > 0);
        if let Some((edges, entry)) = &mut graph {
            edges.finish(codes.count(), *entry)?;
        }
        Ok(Self { codes, graph })
    }

    /// Links `codes` on every core.
    pub fn build(metric: Metric, codes: Codes) -> Self {
        let graph = Graph::new(metric, codes.dimensions());
        codes.iter().for_each(|code| graph.push_code(code));
        drop(codes);
        let nodes: Vec<u32> = (0..graph.count()).collect();
        let linker = Linker::new(&graph);
        // Batches taken in order keep the threads near each other, as they are in a memtable.
        nodes.chunks(LINK_BATCH).par_bridge().for_each(|batch| linker.link(&graph, batch));
        graph.pack(&nodes)
    }

    pub fn graph(&self) -> Option<(&Edges, u32)> {
        self.graph.as_ref().map(|(edges, entry)| (edges, *entry))
    }

    pub fn bytes(&self) -> usize {
        self.codes.bytes() + self.graph().map_or(0, |(edges, _)| edges.bytes())
    }

    /// Appends the scores from `node` to each of `others`.
    pub fn scores(&self, metric: Metric, node: u32, others: &[u32], scores: &mut Vec<f32>) {
        let probe = Probe::new(self.codes.get(node), Measure::of(metric), self.codes.dimensions());
        let codes: Vec<Code> = others.iter().map(|&other| self.codes.get(other)).inspect(Code::prefetch).collect();
        let mut ranks = Vec::new();
        probe.rank_all(&codes, &mut ranks);
        scores.extend(ranks.iter().map(|rank| rank.score() as f32));
    }

    /// Offers the nearest of `allowed` to the shortlist. About `share` of the whole index's nodes are allowed.
    /// Returns `None` if none of these are.
    pub fn search(&self, allowed: &RowSet, share: f64, shortlist: &mut Shortlist) -> Option<Method> {
        let headers = self.codes.headers();
        if let Some((edges, entry)) = self.graph() {
            let share = local_share(share, allowed, headers.len(), |node| RowId(headers[node].row));
            let (graph, rows) =
                (Walkable { code: |node| self.codes.get(node), edges, entry }, share * headers.len() as f64);
            if shortlist.walk(&graph, rows as usize, share, |row| allowed.contains(row)) {
                return Some(Method::Graph);
            }
        }
        let mut is_allowed = membership(allowed);
        let nodes = (0..).zip(headers).filter(|(_, header)| is_allowed(RowId(header.row)));
        shortlist.scan(nodes.map(|(node, _)| self.codes.get(node))).then_some(Method::Scan)
    }
}

/// The share of a partition's `count` nodes that are allowed, given that of the whole index. A filter
/// that is related to the vectors passes much of one partition and little of another.
pub(super) fn local_share(share: f64, allowed: &RowSet, count: usize, row_of: impl Fn(usize) -> RowId) -> f64 {
    const SAMPLES: u64 = 128;
    if share > 0.7 {
        return share;
    }
    // Steps of the golden ratio are even, and in time with no pattern in the rows.
    let places = (0..SAMPLES).map(|n| (n * 0x9e37_79b9 % (1 << 32) * count as u64) >> 32);
    places.filter(|&at| allowed.contains(row_of(at as usize))).count() as f64 / SAMPLES as f64
}

/// Tests rows against a set, fastest when they come fragment by fragment.
pub(super) fn membership(set: &RowSet) -> impl FnMut(RowId) -> bool {
    let words_of = |fragment| set.fragment(fragment).map_or(&[][..], |bits| Bits::words(bits));
    let (mut fragment, mut words) = (0, words_of(0));
    move |row| {
        if row.fragment() != fragment {
            (fragment, words) = (row.fragment(), words_of(row.fragment()));
        }
        words.get(row.offset() as usize / 64).is_some_and(|word| word >> (row.offset() % 64) & 1 == 1)
    }
}

pub(super) struct Walkable<'a, F> {
    /// Gives a node's code.
    pub code: F,
    pub edges: &'a Edges,
    pub entry: u32,
}

impl<'a, F: Fn(u32) -> Code<'a>> Nodes for Walkable<'a, F> {
    fn count(&self) -> u32 {
        self.edges.nodes
    }

    #[inline(always)]
    fn code(&self, node: u32) -> Code<'_> {
        // If the node scores well, finding its edges should not have to wait for memory twice.
        prefetch(&self.edges.starts[node as usize]);
        (self.code)(node)
    }

    fn entry(&self) -> Option<(u32, usize)> {
        Some((self.entry, self.edges.upper.len()))
    }

    #[inline(always)]
    fn edges(&self, level: usize, node: u32) -> impl Iterator<Item = u32> {
        self.edges.of(level, node)
    }

    #[inline(always)]
    fn prefetch_edges(&self, level: usize, node: u32) {
        if level == 0 {
            let start = self.edges.starts[node as usize] as usize * self.edges.edge_bytes;
            self.edges.bytes[start..].iter().step_by(48).take(2).for_each(prefetch);
        }
    }
}
