//! Which fragments to rewrite together.
//!
//! A rewrite builds its indexes anew, which costs about as much as ingesting the rows did. So
//! fragments are joined only where the result is several times the largest of them. A row is then
//! rewritten a logarithmic number of times. And in what is left, each fragment is a fixed share of
//! all the smaller ones together, so their number is logarithmic too.
//!
//! After a resharding, the fragments of the old shards are rewritten once, as fragments of the new ones. Until then
//! every merge looks for its keys in them, and every owner searches them.

use std::collections::BTreeMap;

use lance_table::format::Fragment;
use uuid::Uuid;

use crate::format::dataset::{Dataset, layout, physical_rows};
use crate::maintenance::data_files;

/// Fragments count as at least this large, since a rewrite of fewer rows costs no less.
const FLOOR_ROWS: u64 = 256;
/// A fragment below this is rewritten in about a second, so having few of them matters more.
const SMALL_ROWS: u64 = 1 << 15;
/// How many times its largest part a result must be.
const SMALL_GROWTH: u64 = 4;
const LARGE_GROWTH: u64 = 8;
/// Half of what Lance's own writers aim for. They index such fragments together, so joining them gains nothing.
const FOREIGN_FULL_ROWS: u64 = 1 << 19;
/// A result stays within S3's 10,000 parts of 5 MiB, and its bitmaps within a few MiB.
const MAX_BYTES: u64 = 32 << 30;
const MAX_ROWS: u64 = 1 << 26;
/// The fragments of old shards are taken in groups that give each new shard about so many rows.
const SPLIT_ROWS: u64 = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::maintenance) enum Effort {
    /// What pays for itself.
    Due,
    /// Until no dead rows and few fragments remain.
    Full,
}

/// Fragments that become one, or one for each shard.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Plan {
    /// The shard that owns all their keys, if one is known to.
    pub shard: Option<Uuid>,
    pub splits: bool,
    /// In ascending order.
    pub fragments: Vec<u32>,
    pub live_rows: u64,
    pub effort: Effort,
}

#[derive(Debug, Clone)]
struct Size {
    id: u32,
    live: u64,
    dead: u64,
    live_bytes: u64,
    is_foreign: bool,
}

impl Size {
    fn of(fragment: &Fragment) -> Self {
        let rows = u64::from(physical_rows(fragment));
        let live = fragment.num_rows().map_or(rows, |live| live as u64);
        let bytes: u64 = fragment.files.iter().map(data_files::bytes).sum();
        Self {
            id: fragment.id as u32,
            live,
            dead: rows - live,
            live_bytes: bytes / rows.max(1) * live,
            is_foreign: !fragment.files.iter().any(|file| layout::is_ours(layout::DATA, &file.path)),
        }
    }

    fn is_full(&self) -> bool {
        self.is_foreign && self.live >= FOREIGN_FULL_ROWS
    }
}

/// Rewrites that share no fragment, the cheapest first. `is_free` is asked about each fragment's id and live rows.
pub(super) fn plan(dataset: &Dataset, effort: Effort, is_free: impl Fn(u32, u64) -> bool) -> Vec<Plan> {
    let ids = dataset.shard_ids();
    let only_shard = ids.first().filter(|_| ids.len() == 1).copied();
    let mut shards: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for fragment in dataset.fragments() {
        let size = Size::of(fragment);
        if size.live > 0 && is_free(size.id, size.live) {
            shards.entry(only_shard.or(layout::shard_of(fragment))).or_default().push(size);
        }
    }
    let plan = |shard, splits, group: Vec<Size>| {
        let mut fragments: Vec<_> = group.iter().map(|size| size.id).collect();
        fragments.sort_unstable();
        Plan { shard, splits, fragments, effort, live_rows: group.iter().map(|size| size.live).sum() }
    };
    let (mut plans, mut of_old_shards) = (Vec::new(), Vec::new());
    for (shard, sizes) in shards {
        if shard.is_some_and(|shard| !ids.contains(&shard)) {
            of_old_shards.extend(sizes);
        } else {
            plans.extend(groups(sizes, effort).into_iter().map(|group| plan(shard, false, group)));
        }
    }
    let split_rows = MAX_ROWS.min(ids.len() as u64 * SPLIT_ROWS);
    plans.extend(within_limits(of_old_shards, split_rows).into_iter().map(|group| plan(None, true, group)));
    plans.sort_by_key(|plan| plan.live_rows);
    plans
}

fn groups(mut sizes: Vec<Size>, effort: Effort) -> Vec<Vec<Size>> {
    sizes.sort_by_key(|size| (size.live, size.id));
    let chosen = match effort {
        Effort::Due => due(sizes),
        Effort::Full => full(sizes),
    };
    let mut groups = within_limits(chosen, MAX_ROWS);
    groups.retain(|group| group.len() > 1 || group[0].dead > 0);
    groups
}

fn within_limits(sizes: Vec<Size>, max_rows: u64) -> Vec<Vec<Size>> {
    let mut groups: Vec<Vec<Size>> = Vec::new();
    let (mut rows, mut bytes) = (0, 0);
    for size in sizes {
        (rows, bytes) = (rows + size.live, bytes + size.live_bytes);
        match groups.last_mut() {
            Some(group) if rows <= max_rows && bytes <= MAX_BYTES => group.push(size),
            _ => {
                (rows, bytes) = (size.live, size.live_bytes);
                groups.push(vec![size]);
            }
        }
    }
    groups
}

/// The most of the smallest that grow enough together, and any that are mostly dead. Those cost
/// less to rewrite than the writes that killed their rows did.
fn due(sizes: Vec<Size>) -> Vec<Size> {
    let (mut rows, mut bytes, mut joined) = (0, 0, 0);
    for (count, size) in (1..).zip(&sizes).take_while(|(_, size)| !size.is_full()) {
        (rows, bytes) = (rows + size.live.max(FLOOR_ROWS), bytes + size.live_bytes);
        let growth = if size.live < SMALL_ROWS { SMALL_GROWTH } else { LARGE_GROWTH };
        if rows >= growth * size.live.max(FLOOR_ROWS) && rows <= MAX_ROWS && bytes <= MAX_BYTES {
            joined = count;
        }
    }
    (0..).zip(sizes).filter(|(rank, size)| *rank < joined || size.dead > size.live).map(|(_, size)| size).collect()
}

/// All but the large ones that have no dead rows and would hardly grow.
fn full(mut sizes: Vec<Size>) -> Vec<Size> {
    let mut smaller = 0;
    sizes.retain(|size| {
        let dwarfs_the_rest = size.live >= SMALL_ROWS && size.live > SMALL_GROWTH * smaller;
        smaller += size.live;
        size.dead > 0 || !(dwarfs_the_rest || size.is_full())
    });
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn size(id: u32, live: u64, dead: u64) -> Size {
        Size { id, live, dead, live_bytes: live * 1700, is_foreign: false }
    }

    fn ids(sizes: &[Size], effort: Effort) -> Vec<Vec<u32>> {
        groups(sizes.to_vec(), effort).iter().map(|group| group.iter().map(|size| size.id).collect()).collect()
    }

    /// Merges generations of these sizes. Returns the most fragments at rest, and how often a row was rewritten.
    fn simulate(generations: impl Iterator<Item = u64>) -> (usize, f64) {
        let (mut sizes, mut most, mut ingested, mut rewritten) = (Vec::new(), 0, 0, 0);
        for (id, rows) in (0..).zip(generations) {
            sizes.push(size(id, rows, 0));
            ingested += rows;
            while let Some(group) = groups(sizes.clone(), Effort::Due).pop() {
                let rows = group.iter().map(|size| size.live).sum();
                sizes.retain(|size| group.iter().all(|part| part.id != size.id));
                sizes.push(size(group[0].id, rows, 0));
                rewritten += rows;
            }
            most = most.max(sizes.len());
        }
        (most, rewritten as f64 / ingested as f64)
    }

    #[test]
    fn fragments_stay_few_and_rows_are_seldom_rewritten() {
        let trickle = simulate(std::iter::repeat_n(1, 100_000));
        let flood = simulate(std::iter::repeat_n(140_000, 15));
        let large = simulate(std::iter::repeat_n(140_000, 130));
        let mixed = simulate((0..5000).map(|n| [1, 900, 17, 30_000, 4000][n % 5] >> (n % 7)));
        println!("{trickle:?} {flood:?} {large:?} {mixed:?}");
        assert!(trickle.0 <= 20 && flood.0 <= 8 && large.0 <= 15 && mixed.0 <= 35);
        assert!(trickle.1 < 60.0 && flood.1 < 0.6 && large.1 < 2.0 && mixed.1 < 3.5);
    }

    #[test]
    fn a_mostly_dead_fragment_is_rewritten() {
        assert_eq!(ids(&[size(0, 40_000, 60_000), size(1, 60_000, 40_000), size(2, 9, 0)], Effort::Due), [[0]]);
    }

    #[test]
    fn full_effort_leaves_no_dead_rows_and_spares_a_clean_giant() {
        assert_eq!(ids(&[size(0, 900_000, 0), size(1, 500, 0), size(2, 9, 0)], Effort::Full), [[2, 1]]);
        assert_eq!(ids(&[size(0, 900_000, 1), size(1, 500, 0)], Effort::Full), [[1, 0]]);
        assert!(ids(&[size(0, 500, 0)], Effort::Full).is_empty());
    }

    #[test]
    fn an_adopted_table_is_not_rewritten_for_its_size() {
        let sizes: Vec<_> = (0..100).map(|id| Size { is_foreign: true, ..size(id, 1 << 20, 0) }).collect();
        assert!(ids(&sizes, Effort::Due).is_empty() && ids(&sizes, Effort::Full).is_empty());
    }

    #[test]
    fn no_result_outgrows_the_limit() {
        let sizes: Vec<_> = (0..5).map(|id| size(id, 9_000_000, 1)).collect();
        assert_eq!(ids(&sizes, Effort::Full), [vec![0, 1], vec![2, 3], vec![4]]);
    }
}
