//! A graph whose codes stay where they are stored, and are read one by one as a search reaches them.
//!
//! It takes a fraction of the memory of a [`Packed`](super::Packed), and a walk reads a few of every hundred codes.

use std::cell::OnceCell;

use super::code::Codes;
use super::packed::{Edges, Walkable, local_share, membership};
use super::shortlist::{Method, Shortlist};
use crate::index::{RowId, RowSet};

/// A walk keeps the codes that it has read in groups of this many nodes, each made when it is first needed.
const GROUP: usize = 16;
const SCAN_BATCH: usize = 256;

type Group = Box<[OnceCell<Box<Codes>>; GROUP]>;

pub struct Outline {
    dimensions: usize,
    rows: Vec<RowId>,
    edges: Edges,
    entry: u32,
}

impl Outline {
    /// Fails with the reason if the graph is not one of these rows.
    pub fn new(dimensions: usize, rows: Vec<RowId>, mut edges: Edges, entry: u32) -> Result<Self, String> {
        edges.finish(rows.len(), entry)?;
        Ok(Self { dimensions, rows, edges, entry })
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.rows[..]) + self.edges.bytes()
    }

    /// As `Packed::search`. `read` appends the code of a node, which has the given row.
    pub fn search(
        &self,
        allowed: &RowSet,
        share: f64,
        shortlist: &mut Shortlist,
        read: impl Fn(u32, RowId, &mut Codes),
    ) -> Option<Method> {
        let read_all = |nodes: &[u32]| {
            let mut codes = Codes::new(self.dimensions, nodes.len());
            nodes.iter().for_each(|&node| read(node, self.rows[node as usize], &mut codes));
            codes
        };
        let groups: Vec<OnceCell<Group>> = vec![OnceCell::new(); self.rows.len().div_ceil(GROUP)];
        let code = |node: u32| {
            let group = groups[node as usize / GROUP].get_or_init(Group::default);
            group[node as usize % GROUP].get_or_init(|| Box::new(read_all(&[node]))).get(0)
        };
        let share = local_share(share, allowed, self.rows.len(), |node| self.rows[node]);
        let (graph, rows) = (Walkable { code, edges: &self.edges, entry: self.entry }, share * self.rows.len() as f64);
        if shortlist.walk(&graph, rows as usize, share, |row| allowed.contains(row)) {
            return Some(Method::Graph);
        }
        let mut is_allowed = membership(allowed);
        let nodes: Vec<u32> =
            (0..).zip(&self.rows).filter(|(_, row)| is_allowed(**row)).map(|(node, _)| node).collect();
        for batch in nodes.chunks(SCAN_BATCH) {
            shortlist.scan(read_all(batch).iter());
        }
        (!nodes.is_empty()).then_some(Method::Scan)
    }
}
