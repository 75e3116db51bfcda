//! Rankings that are the same however far they are read, so that pages have no gaps and no repeats.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use futures::future::{try_join, try_join_all};

use super::others::merged;
use super::text::{Gathered, TextQuery};
use super::vector::{self, VectorQuery};
use super::{Hit, Share, Trace};
use crate::error::Result;
use crate::index::RowSet;
use crate::segment::View;

/// The rows that a first, usual page has.
pub const FIRST_TIER: usize = 10;
/// Fusion adds up ranks as far as this.
pub const FUSION_DEPTH: usize = 100;
const TIER_GROWTH: usize = 4;
/// The `k` of Cormack, Clarke and Büttcher's reciprocal rank fusion (SIGIR 2009).
const FUSION_K: f32 = 60.0;

/// The rows that a search may rank.
pub struct Candidates<'a> {
    pub view: &'a View,
    /// One set for each segment of the view.
    pub allowed: Vec<RowSet>,
    pub others: &'a [Arc<dyn Share>],
    pub trace: &'a Trace,
}

impl Candidates<'_> {
    /// The first `depth` rows or more of a vector ranking.
    ///
    /// A wider approximate search may find rows that a narrower one missed, which would shift the pages
    /// under a reader. So the ranking grows in tiers of fixed sizes, from `first_tier` on, and each
    /// tier's search only appends the nearest rows that are not in it yet.
    pub async fn nearest(&self, query: &VectorQuery, first_tier: usize, depth: usize) -> Result<Vec<Hit>> {
        let mut tier = if query.exact { depth } else { first_tier };
        let mut ranking = self.tier(query, tier).await?;
        while ranking.len() == tier && tier < depth {
            tier = (tier * TIER_GROWTH).max(FUSION_DEPTH);
            let known = HashSet::from_iter(ranking.iter().map(|hit| (hit.segment, hit.row)));
            let wider = self.tier(query, tier).await?;
            ranking.extend(wider.into_iter().filter(|hit| !known.contains(&(hit.segment, hit.row))));
            ranking.truncate(tier);
        }
        Ok(ranking)
    }

    async fn tier(&self, query: &VectorQuery, k: usize) -> Result<Vec<Hit>> {
        // The others are asked first, so that they work meanwhile.
        let others = try_join_all(Vec::from_iter(self.others.iter().map(|other| other.nearest(query, k))));
        let (others, own) = try_join(others, vector::nearest(self.view, &self.allowed, query, k, self.trace)).await?;
        Ok(merged(self.view, own, others, 1.0, k))
    }

    /// The `k` best matches, under the statistics of the whole table.
    pub async fn best(&self, query: &TextQuery, k: usize) -> Result<Vec<Hit>> {
        let others = try_join_all(Vec::from_iter(self.others.iter().map(|other| other.statistics(query))));
        let (others, mut own) = try_join(others, Gathered::of(self.view, query, self.trace)).await?;
        for other in others {
            own.statistics.iter_mut().zip(other).for_each(|(sum, other)| *sum += other);
        }
        let others = try_join_all(Vec::from_iter(self.others.iter().map(|other| other.best(&own.statistics, k))));
        let (others, own) = try_join(others, own.best(&self.allowed, k)).await?;
        Ok(merged(self.view, own, others, -1.0, k))
    }
}

/// Reciprocal rank fusion, best first. Ties go to the better single rank, and then to the first ranking.
///
/// A row scores `1 / (60 + rank)` for each ranking whose first `FUSION_DEPTH` rows hold it. A row
/// that is in neither scores by its better rank alone, which puts it after all of those. So reading
/// the rankings further changes no score, and the first `n` rows need only `n` of each.
pub fn fuse(rankings: [&[Hit]; 2]) -> Vec<Hit> {
    let mut fused: Vec<Hit> = Vec::new();
    let mut places = HashMap::default();
    for at in 0..rankings[0].len().max(rankings[1].len()) {
        let value = 1.0 / (FUSION_K + (at + 1) as f32);
        for hit in rankings.iter().filter_map(|ranking| ranking.get(at)) {
            let place = *places.entry((hit.segment, hit.row)).or_insert(fused.len());
            match fused.get_mut(place) {
                None => fused.push(Hit { value, ..*hit }),
                Some(known) if at < FUSION_DEPTH => known.value += value,
                Some(_) => {}
            }
        }
    }
    fused.sort_by(|a, b| b.value.total_cmp(&a.value));
    fused
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::index::RowId;

    fn ranking(rows: impl IntoIterator<Item = u64>) -> Vec<Hit> {
        rows.into_iter().map(|row| Hit { segment: 0, row: RowId(row), value: 0.0 }).collect()
    }

    #[test]
    fn a_row_in_both_rankings_adds_up_its_reciprocal_ranks() {
        let fused = fuse([&ranking([1, 2]), &ranking([3, 4, 2])]);
        let expected = [(2, 1.0 / 62.0 + 1.0 / 63.0), (1, 1.0 / 61.0), (3, 1.0 / 61.0), (4, 1.0 / 62.0)];
        assert_eq!(Vec::from_iter(fused.iter().map(|hit| (hit.row.0, hit.value))), expected);
    }

    #[test]
    fn reading_the_rankings_further_changes_no_earlier_row() {
        let seed = rand::random();
        println!("seed {seed}");
        let random = &mut StdRng::seed_from_u64(seed);
        let [mut vector, mut text] = [ranking(0..500), ranking(0..500)];
        vector.shuffle(random);
        text.shuffle(random);
        let whole = fuse([&vector, &text]);
        for depth in 1..500 {
            let read = depth.max(FUSION_DEPTH);
            assert_eq!(fuse([&vector[..read], &text[..read]])[..depth], whole[..depth]);
        }
    }
}
