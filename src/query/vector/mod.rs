//! The nearest rows of a whole table.
//!
//! The indexes of all segments fill one shortlist, by their codes. Those on it that may be among the best
//! are then read and compared exactly. If nearly all of them may, the codes cannot tell the rows apart,
//! and the search is repeated with a longer list. In a large table, one sweep through the stored indexes'
//! sketches takes the place of their walks.

mod best;
mod request;

#[cfg(test)]
mod tests;

use std::time::Instant;

pub use request::VectorQuery;

use super::{Hit, Trace};
use crate::error::Result;
use crate::format::vector_index::{self, StoredVectors, Swept};
use crate::index::RowSet;
use crate::index::vector::{Candidate, Effort, Method, Query, Shortlist};
use crate::schema::FieldId;
use crate::segment::{VectorPart, View};
use best::Best;

/// Rather than widen a list past one in this many rows, or past this length, a search compares every row.
const ROWS_PER_CANDIDATE: usize = 8;
const LONGEST_LIST: usize = 1 << 19;

/// The `k` nearest of `allowed`, which has one set for each segment. They come nearest first, with exact
/// distances, and ties in the order of segment and row.
pub async fn nearest(
    view: &View,
    allowed: &[RowSet],
    request: &VectorQuery,
    k: usize,
    trace: &Trace,
) -> Result<Vec<Hit>> {
    let (column, query) = request.resolve(&view.schema)?;
    if k == 0 {
        return Ok(Vec::new());
    }
    let mut all = Vec::new();
    let mut best = Best::new(view, column, &query, request.distances(), k, trace);
    for (segment, allowed) in allowed.iter().enumerate() {
        if request.exact {
            best.compare_all(segment, allowed.clone()).await?;
            continue;
        }
        let (parts, rest) = VectorPart::divide(&*view.segments[segment].segment, column, allowed, &query).await?;
        all.extend(parts.into_iter().map(|part| (segment, part)));
        best.compare_all(segment, rest).await?;
    }
    // The largest part most likely holds the best rows, which then cut the other walks short.
    all.sort_by_key(|(_, part)| std::cmp::Reverse(part.rows.count()));
    let stored_rows = all.iter().filter_map(|(_, part)| part.stored()).map(StoredVectors::rows).sum();
    let search = Search { view, column, query: &query, trace, parts: all, stored_rows };

    let indexed_rows: usize = search.parts.iter().map(|(_, part)| part.rows.count()).sum();
    let mut effort = Effort::new(k, request.ef.map(|ef| ef.min(indexed_rows.max(1))));
    // The answer then lies further down the list, of which a walk that ends early is not sure.
    if request.min_distance.is_some() {
        effort.far_enough = None;
    }
    loop {
        let mut attempt = best.clone();
        if search.attempt(effort, &mut attempt).await? {
            return Ok(attempt.into_hits());
        }
        effort = effort.widened();
        if effort.width > (indexed_rows / ROWS_PER_CANDIDATE).min(LONGEST_LIST) {
            for (segment, part) in search.parts {
                best.compare_all(segment, part.rows).await?;
            }
            return Ok(best.into_hits());
        }
    }
}

struct Search<'a> {
    view: &'a View,
    column: FieldId,
    query: &'a Query,
    trace: &'a Trace,
    /// Each with its segment.
    parts: Vec<(usize, VectorPart)>,
    stored_rows: usize,
}

/// How a part is searched. The scores of different ways are not equally sure, so each has a list of its own.
#[derive(Clone, Copy, PartialEq)]
enum Way {
    Codes,
    /// With errors of no known size.
    Rough,
    Sketches,
}

impl Search<'_> {
    /// Adds what the indexes find to `best`, and returns whether the effort was enough.
    async fn attempt(&self, effort: Effort, best: &mut Best<'_>) -> Result<bool> {
        let rough = self.shortlist(Way::Rough, effort.rough()).await?;
        best.compare(&rough).await?;
        let (estimated, swept_to) = self.sweep(effort).await?;
        let fine = self.shortlist(Way::Codes, effort).await?;
        best.compare_contenders([&fine[..], &estimated].concat()).await?;
        let contenders = fine.iter().filter(|candidate| best.is_contender(candidate)).count();
        let sweep_is_sure = swept_to == f64::INFINITY || !best.has_room_for(swept_to);
        let last_rough = rough.get(effort.rough().width - 1);
        let rough_is_sure = best.is_full() || last_rough.is_none_or(|last| !best.has_room_for(last.score));
        // A walk is least sure of the far end of its list.
        Ok(rough_is_sure
            && sweep_is_sure
            && (fine.len() < effort.width || contenders < effort.width - effort.width / 8))
    }

    fn parts(&self, way: Way) -> impl Iterator<Item = &(usize, VectorPart)> {
        self.parts.iter().filter(move |(_, part)| {
            way == match part.stored() {
                Some(stored) if stored.is_rough() => Way::Rough,
                Some(stored) if stored.is_swept(self.stored_rows) => Way::Sketches,
                _ => Way::Codes,
            }
        })
    }

    fn index_name(&self) -> &str {
        self.view.schema.indexes().iter().find(|index| index.column == self.column).map_or("", |index| &index.name)
    }

    /// Also gives the score under which the candidates lack no row that the sweep met.
    async fn sweep(&self, effort: Effort) -> Result<(Vec<Candidate>, f64)> {
        let parts = self.parts(Way::Sketches);
        let swept: Vec<Swept> =
            parts.filter_map(|(segment, part)| Some((part.stored()?, *segment, &part.rows))).collect();
        let start = Instant::now();
        let found = vector_index::sweep(&swept, self.query, effort).await?;
        if !swept.is_empty() {
            let rows = (swept.iter().map(|(.., rows)| rows.count()).sum(), found.0.len());
            self.trace.record("", "vector sketch sweep", self.index_name(), rows, start);
        }
        Ok(found)
    }

    /// The most promising candidates come first.
    async fn shortlist(&self, way: Way, effort: Effort) -> Result<Vec<Candidate>> {
        let parts: Vec<_> = self.parts(way).collect();
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let mut shortlist = Shortlist::new(self.query, effort);
        for (segment, part) in parts {
            let start = Instant::now();
            shortlist.segment = *segment;
            let operation = match part.search(&mut shortlist).await? {
                Method::Graph => "vector graph",
                Method::Scan => "vector code scan",
            };
            let rows = (part.rows.count(), shortlist.count_in_segment());
            let name = self.view.segments[*segment].segment.name();
            self.trace.record(name, operation, self.index_name(), rows, start);
        }
        Ok(shortlist.into_candidates())
    }
}
