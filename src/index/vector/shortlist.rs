//! The best candidates of one search, gathered from any number of graphs and scans.
//!
//! The graphs share one radius, so each is walked only as far as it can still improve on the others.
//! The radius follows the distances as well as a count (Al-Jazzazi et al., "Distance Adaptive Beam Search
//! for Provably Accurate Graph-Based Nearest Neighbor Search", 2025): where many rows are almost as near
//! as the best ones, which is where a walk goes astray, it takes in more of them. And a walk that is
//! still finding better rows goes on.

use std::collections::BinaryHeap;

use super::code::{Code, Measure, Probe, Rank};
use super::effort::Effort;
use super::query::Query;
use super::walk::{Goal, Nodes, descend, walk};
use crate::index::RowId;

/// A walk scores about this many nodes for each place in its beam.
const SCORED_PER_PLACE: f64 = 14.0;
/// A walk pays about this many times what a scan pays for a node.
const WALK_COST: f64 = 3.0;
/// A query that was hard in one graph is hard in the next, which may show no sign of it until late. So a walk passes
/// on this share of the nodes that it had to follow.
const PASSED_ON: f64 = 0.7;
/// Keeping a longer beam in order costs more than a scan would.
const LONGEST_BEAM: usize = 8192;

/// How some nodes were searched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Graph,
    Scan,
}

#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub segment: usize,
    pub row: RowId,
    /// From the codes.
    pub score: f64,
    /// The exact score is all but sure to be no less.
    pub floor: f64,
}

/// Counts of the rows that a shortlist has taken, some of which it has since dropped.
#[derive(Debug, Clone, Copy, Default)]
pub struct Progress {
    pub listed: usize,
    /// Those that were among the very best at the time.
    pub leading: usize,
}

#[derive(Clone)]
pub struct Shortlist<'a> {
    query: &'a Query,
    probe: Probe<'a>,
    effort: Effort,
    /// The segment that is being searched.
    pub segment: usize,
    candidates: Vec<Candidate>,
    /// Each candidate's rank, above its position in `candidates`.
    worst_first: BinaryHeap<u64>,
    /// The ranks of the best `effort.anchor` candidates, each above that rank with the margin added.
    anchors: BinaryHeap<u64>,
    /// A row must be nearer than this to be kept.
    limit: Rank,
    /// The last anchor, with the margin.
    reach: Rank,
    /// The same, with as many margins as are far enough.
    horizon: Rank,
    /// How many nodes each walk must follow, by what the walks before it needed.
    least_followed: usize,
    progress: Progress,
}

impl<'a> Shortlist<'a> {
    pub fn new(query: &'a Query, effort: Effort) -> Self {
        let room = effort.width.min(1024);
        Self {
            query,
            probe: query.probe(),
            effort,
            segment: 0,
            candidates: Vec::with_capacity(room),
            worst_first: BinaryHeap::with_capacity(room),
            anchors: BinaryHeap::new(),
            limit: Rank::LAST,
            reach: Rank::LAST,
            horizon: Rank::LAST,
            least_followed: 0,
            progress: Progress::default(),
        }
    }

    pub fn query(&self) -> &'a Query {
        self.query
    }

    /// Until it is, no allowed row has been passed over.
    pub fn is_full(&self) -> bool {
        self.candidates.len() == self.effort.width
    }

    /// How many candidates are from the segment that is being searched.
    pub fn count_in_segment(&self) -> usize {
        self.candidates.iter().filter(|candidate| candidate.segment == self.segment).count()
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    /// The most promising first.
    pub fn into_candidates(mut self) -> Vec<Candidate> {
        self.candidates.sort_unstable_by(|a, b| a.score.total_cmp(&b.score));
        self.candidates
    }

    /// Walks a graph in which `rows` nodes, which are `share` of all, are allowed. Returns false, with the list
    /// as it was, if scanning them is the better way.
    pub(super) fn walk(&mut self, nodes: &impl Nodes, rows: usize, share: f64, allows: impl Fn(RowId) -> bool) -> bool {
        let beam = self.effort.beam.max((self.effort.beam_growth * f64::from(nodes.count()).sqrt()) as usize);
        let budget = rows as f64 / WALK_COST;
        // Once the list is full, only the rows that improve on it widen the beam.
        let wanted = if self.is_full() { self.effort.depth / 2 } else { self.effort.depth };
        let places = (wanted as f64 / share).max(beam as f64);
        let Some(entry) = nodes.entry().filter(|_| places * SCORED_PER_PLACE < budget) else {
            return false;
        };
        let (before, probe, effort) = (self.clone(), self.probe, self.effort);
        let start = descend(nodes, &probe, entry, 0);
        let mut goal = Gather {
            list: self,
            allows,
            budget: budget as usize,
            longest_beam: LONGEST_BEAM.max(effort.width),
            ties_left: effort.width,
            leading: before.progress.leading,
            least_followed: before.least_followed,
        };
        let has_ended = walk(nodes, &probe, 0, start, beam, &mut goal).1;
        let passed_on = (PASSED_ON * goal.least_followed as f64) as usize;
        self.least_followed = self.least_followed.max(passed_on);
        // Stock Lance's graphs can have parts that no walk reaches, which would leave the list short.
        let done = has_ended && self.is_full();
        if !done {
            *self = before;
        }
        done
    }

    /// Returns whether there were any.
    pub(super) fn scan<'c>(&mut self, mut codes: impl Iterator<Item = Code<'c>>) -> bool {
        const BATCH: usize = 16;
        let (probe, mut ranks) = (self.probe, Vec::new());
        let (mut ready, mut loading) = (Vec::with_capacity(BATCH), Vec::with_capacity(BATCH));
        loop {
            for code in codes.by_ref().take(BATCH) {
                code.prefetch();
                loading.push(code);
            }
            probe.rank_all(&ready, &mut ranks);
            for (&code, &rank) in ready.iter().zip(&ranks) {
                if rank < self.limit {
                    self.offer_code(code, rank);
                }
            }
            if loading.is_empty() {
                return !ready.is_empty();
            }
            ready.clear();
            std::mem::swap(&mut ready, &mut loading);
        }
    }

    /// Offers a row whose score has an error of no known size.
    #[inline]
    pub(super) fn offer_rough(&mut self, row: RowId, score: f64) {
        if Rank::of(score) < self.limit {
            self.offer(row, Rank::of(score), f64::NEG_INFINITY, score);
        }
    }

    fn offer_code(&mut self, code: Code, rank: Rank) {
        let (probe, score) = (self.probe, rank.score());
        // For vectors of one length, this gives the dot product the margin that cosine has.
        let lengths = || (probe.squared_length * code.header.squared_length(probe.dimensions).abs()).sqrt();
        let scale = if probe.measure == Measure::Dot { lengths() + score } else { score };
        // A row whose code is coarse may be as much worse than its score as it may be better.
        let floor = probe.floor(code.header, score);
        self.offer(RowId(code.header.row), rank, floor, score + (self.effort.margin * scale).max(score - floor));
    }

    fn offer(&mut self, row: RowId, rank: Rank, floor: f64, reach: f64) {
        let above = |low: u32| u64::from(rank.0) << 32 | u64::from(low);
        let candidate = Candidate { segment: self.segment, row, score: rank.score(), floor };
        self.progress.listed += 1;
        if !self.is_full() {
            self.worst_first.push(above(self.candidates.len() as u32));
            self.candidates.push(candidate);
        } else if let Some(mut worst) = self.worst_first.peek_mut() {
            self.candidates[*worst as u32 as usize] = candidate;
            *worst = above(*worst as u32);
        }

        let anchor = above(Rank::of(reach).0);
        if self.anchors.len() < self.effort.anchor {
            self.anchors.push(anchor);
            self.progress.leading += 1;
        } else if let Some(mut last) = self.anchors.peek_mut().filter(|last| anchor < **last) {
            *last = anchor;
            self.progress.leading += 1;
        }

        if self.is_full()
            && let (Some(worst), Some(anchor)) = (self.worst_first.peek(), self.anchors.peek())
        {
            self.limit = Rank((worst >> 32) as u32);
            self.reach = Rank(*anchor as u32);
            let score = Rank((anchor >> 32) as u32).score();
            let beyond = |margins: f64| Rank::of(score + margins * (self.reach.score() - score));
            self.horizon = self.effort.far_enough.map_or(Rank::LAST, beyond);
        }
    }
}

/// The goal of a search's walk.
struct Gather<'s, 'a, F> {
    list: &'s mut Shortlist<'a>,
    allows: F,
    budget: usize,
    longest_beam: usize,
    /// No more copies of a vector can matter than the list holds.
    ties_left: usize,
    /// The list's count of leading rows, when last seen.
    leading: usize,
    least_followed: usize,
}

impl<F: Fn(RowId) -> bool> Goal for Gather<'_, '_, F> {
    #[inline(always)]
    fn radius(&self) -> Rank {
        self.list.limit.max(self.list.reach)
    }

    #[inline(always)]
    fn horizon(&mut self, followed: usize) -> Rank {
        let Shortlist { effort, progress, horizon, .. } = &*self.list;
        if std::mem::replace(&mut self.leading, progress.leading) < progress.leading {
            self.least_followed = self.least_followed.max((effort.persistence * followed as f64) as usize);
        }
        if followed >= effort.beam.max(self.least_followed) { *horizon } else { Rank::LAST }
    }

    fn least_followed(&self) -> usize {
        self.least_followed
    }

    #[inline(always)]
    fn meet(&mut self, code: Code, rank: Rank, tied: bool) -> bool {
        if rank < self.list.limit {
            if (self.allows)(RowId(code.header.row)) {
                self.list.offer_code(code, rank);
            }
        } else if tied {
            self.ties_left = self.ties_left.saturating_sub(1);
            return self.ties_left > 0;
        }
        true
    }

    #[inline(always)]
    fn is_lost(&self, reached: Rank, scored: usize, held: usize) -> bool {
        // Past the last candidate the radius has settled, and the beam shows how much is still to come.
        let expected =
            if reached >= self.list.limit { scored.max(held * SCORED_PER_PLACE as usize / 2) } else { scored };
        expected > self.budget || held > self.longest_beam
    }
}
