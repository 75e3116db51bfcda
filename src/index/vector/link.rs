//! Links nodes into a graph, a batch at a time.
//!
//! The edges are those of HNSW: each node chooses a diverse few of its nearest among the nodes before it, and
//! they link back. But at level 0 it finds those without a walk. As in PiPNN, the nodes are
//! kept in clusters, and all of a batch that lie near one are compared with its members in a matrix product.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use parking_lot::{Condvar, Mutex};

use super::block::{Seeker, compare};
use super::clusters::{Clusters, Visit};
use super::graph::Graph;
use super::join::Joiner;
use super::walk::Nodes;
use crate::schema::Metric;

/// A batch loads most of the graph's codes whatever its size, so a larger one costs less for each node.
pub const LINK_BATCH: usize = 4096;
/// By dot product, a node's best neighbours may be long vectors in far clusters. So once one vector is this many
/// times as long as another, walks find the candidates.
const LIKE_LENGTHS: f64 = 1.25;

/// Many threads may link batches into one graph at once.
pub struct Linker {
    known: Mutex<Known>,
    /// How many batches have ended.
    ended: Mutex<usize>,
    batch_ended: Condvar,
}

/// What is kept of the batches that have begun.
struct Known {
    batches: usize,
    clusters: Clusters,
    /// The first node with each vector, under that vector's hash.
    originals: HashTable<(u32, u32)>,
    /// The least and the greatest squared length.
    lengths: Range<f64>,
}

impl Linker {
    pub fn new(graph: &Graph) -> Self {
        let clusters = Clusters::new(graph.dimensions);
        let known = Known { batches: 0, clusters, originals: HashTable::new(), lengths: f64::INFINITY..0.0 };
        Self { known: Mutex::new(known), ended: Mutex::new(0), batch_ended: Condvar::new() }
    }

    /// About what is kept for each node.
    pub fn bytes_per_node(dimensions: usize) -> usize {
        20 + dimensions / 100
    }

    /// Links nodes that have codes, and ascend. Each node is linked at most once.
    pub fn link(&self, graph: &Graph, batch: &[u32]) {
        let (number, nodes, visits) = self.known.lock().begin(graph, batch);
        let _turn = Turn { linker: self, number };
        let mut joiner = Joiner::new(graph);
        match visits {
            Some(visits) => joiner.join_batch(&nodes, &find_candidates(graph, &nodes, &visits)),
            None => nodes.iter().for_each(|&node| joiner.join_by_walks(node, 0)),
        }
    }
}

/// Ends a batch when dropped, so that one that panics does not leave the threads of later ones waiting for ever.
struct Turn<'a> {
    linker: &'a Linker,
    number: usize,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        // A node may hang only on those of an earlier batch, so no walk is sure to reach it until that has ended.
        let mut ended = self.linker.ended.lock();
        self.linker.batch_ended.wait_while(&mut ended, |ended| *ended < self.number);
        *ended += 1;
        self.linker.batch_ended.notify_all();
    }
}

impl Known {
    /// Returns the batch's number, its nodes without the twins, and their visits unless they are to walk.
    fn begin(&mut self, graph: &Graph, batch: &[u32]) -> (usize, Vec<u32>, Option<Vec<Visit>>) {
        let nodes: Vec<u32> = batch.iter().copied().filter(|&node| !self.hang_as_twin(graph, node)).collect();
        if let Some(&first) = nodes.first().filter(|_| graph.entry().is_none()) {
            graph.start_at(first);
        }
        for length in nodes.iter().map(|&node| graph.probe(node).squared_length) {
            self.lengths = self.lengths.start.min(length)..self.lengths.end.max(length);
        }
        let are_near = graph.metric != Metric::Dot || self.lengths.end <= LIKE_LENGTHS.powi(2) * self.lengths.start;
        let visits = are_near.then(|| self.clusters.add(&nodes, |node| graph.code(node)));
        self.batches += 1;
        (self.batches - 1, nodes, visits)
    }

    /// Returns false if no earlier node has the same vector.
    fn hang_as_twin(&mut self, graph: &Graph, node: u32) -> bool {
        let code = graph.code(node);
        let vector = (code.header.offset.to_bits(), code.header.step.to_bits(), code.bytes());
        let hash = FixedState::default().hash_one(vector) as u32;
        let widen = |hash: u32| u64::from(hash) << 32 | u64::from(hash);
        let is_same = |&(theirs, other): &(u32, u32)| theirs == hash && graph.code(other).same_vector(&code);
        match self.originals.entry(widen(hash), is_same, |&(hash, _)| widen(hash)) {
            Entry::Occupied(original) => {
                graph.add_twin(original.get().1, node);
                true
            }
            Entry::Vacant(place) => {
                place.insert((hash, node));
                false
            }
        }
    }
}

/// A node does not see the later ones of its batch. So the first nodes of a region get long edges, as they do when
/// linked one by one, and walks cross the data along those.
fn find_candidates<'a>(graph: &'a Graph, nodes: &[u32], visits: &[Visit]) -> Vec<Seeker<'a>> {
    let end = nodes.last().map_or(0, |last| last + 1);
    let mut seekers: Vec<_> = nodes.iter().map(|&node| Seeker::new(graph.probe(node), node..end)).collect();
    let groups = visits.iter().map(|(members, visitors)| (&members[..], &visitors[..]));
    compare(&mut seekers, groups, |node| graph.code(node));
    seekers
}
