//! Searches a stored index, partition by partition, through the cache.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::layout::{Coding, Layout};
use super::load::{Part, bytes_per_node};
use super::on_disk::OnDisk;
use crate::error::Result;
use crate::format::index::StoredIndex;
use crate::index::RowSet;
use crate::index::vector::{Method, Query, Shortlist};
use crate::schema::Metric;
use tokio::time::Instant;

/// How long a search keeps its thread before it lets others have a turn.
const TURN: Duration = Duration::from_millis(1);
/// Past this many rows in all, a sweep and its reads of a local disk take less time than walking every graph.
const MOST_ROWS_WALKED: usize = 300_000;
/// So they do past a thirtieth of that, if the vectors are this wide: a walk then loads much for each node, and
/// sketches err little.
const WIDE: usize = 1024;

pub struct StoredVectors {
    pub(super) index: Arc<StoredIndex>,
    pub(super) layout: Arc<Layout>,
}

impl StoredVectors {
    /// `None` if the index cannot answer `query`, being of another kind or metric.
    pub async fn open(index: &Arc<StoredIndex>, query: &Query) -> Result<Option<Self>> {
        if !index.has_details("VectorIndexDetails") {
            return Ok(None);
        }
        let fits = |layout: &Arc<Layout>| {
            (layout.metric, layout.dimensions) == (query.metric(), query.dimensions())
                && !matches!(layout.coding, Coding::Other)
        };
        Ok(Layout::open(index).await?.filter(fits).map(|layout| Self { index: index.clone(), layout }))
    }

    /// Dead ones included.
    pub fn rows(&self) -> usize {
        self.layout.rows as usize
    }

    /// Whether its scores have errors of no known size, and so do not compare with those of other indexes.
    pub fn is_rough(&self) -> bool {
        matches!(self.layout.coding, Coding::Product { .. })
    }

    /// Whether a search of stored indexes with `rows` in all had better sweep this one's sketches than walk its graphs.
    /// A sweep leaves several times more vectors to read, each a request if the store is remote.
    pub fn is_swept(&self, rows: usize) -> bool {
        let store = &self.index.store;
        let graphs_fit = rows * bytes_per_node(self.layout.dimensions) <= store.budget().limit() / 2;
        // The vectors, and as much again for the rest of their files.
        let is_local = store.fits_on_disk(2 * (rows * self.layout.dimensions * size_of::<f32>()) as u64);
        let most_walked = if self.layout.dimensions < WIDE { MOST_ROWS_WALKED } else { MOST_ROWS_WALKED / 30 };
        !self.layout.sketches.is_empty() && (!graphs_fit || (rows > most_walked && is_local))
    }

    /// Offers the nearest of `allowed`, which are in fragments that the index covers, to the shortlist.
    ///
    /// Partitions are searched from the nearest centroid outwards, until several in a row have had nothing
    /// to add to the best candidates.
    pub async fn search(&self, allowed: &RowSet, shortlist: &mut Shortlist<'_>) -> Result<Method> {
        let share = (allowed.count() as f64 / self.rows() as f64).min(1.0);
        let table = match &self.layout.coding {
            Coding::Product { codebook, .. } => codebook.table(shortlist.query()),
            _ => Vec::new(),
        };
        let (mut method, mut fruitless, mut turn) = (Method::Scan, 0, Instant::now());
        for partition in self.layout.centroids.ordered(shortlist.query()) {
            let (before, mut has_allowed) = (shortlist.progress(), false);
            let mut note = |used: Option<Method>| {
                has_allowed |= used.is_some();
                method = used.filter(|&used| used == Method::Graph).unwrap_or(method);
            };
            if let Some(on_disk) = OnDisk::open(&self.index, &self.layout, partition).await?
                && on_disk.search(allowed, share, shortlist, &mut note)?
            {
                give_way(&mut turn).await;
            } else {
                for rows in self.pieces(partition) {
                    note(match Part::get(&self.index, &self.layout, partition, rows).await?.as_ref() {
                        Part::Codes(packed) => packed.search(allowed, share, shortlist),
                        Part::Product(codes) => codes.search(&table, allowed, shortlist),
                    });
                    give_way(&mut turn).await;
                }
            }
            fruitless = match shortlist.progress() {
                now if now.leading > before.leading => 0,
                now if now.listed > before.listed => fruitless + 1,
                // Not even a poor candidate says more, unless the filter was the reason.
                _ => fruitless + 2 * usize::from(has_allowed),
            };
            if fruitless >= self.patience(share) && shortlist.is_full() {
                break;
            }
        }
        Ok(method)
    }

    /// The fewer rows a filter passes, the farther off the best of them are, and the less a centroid says of them.
    fn patience(&self, share: f64) -> usize {
        // A centroid says nothing of the lengths of its vectors.
        let factor = if self.layout.metric == Metric::Dot { 4.0 } else { 2.0 };
        ((self.layout.partitions.len() as f64).sqrt().max(2.5) * factor * share.powf(-0.2)).round() as usize
    }

    /// A partition that is too large for the cache is scanned in pieces, without its graph.
    fn pieces(&self, partition: usize) -> impl Iterator<Item = Range<u64>> + use<> {
        let partition = &self.layout.partitions[partition];
        let (Range { start, end }, all) = (partition.vectors.clone(), partition.rows() as u64);
        let fitting = Part::most_rows(&self.index, &self.layout);
        let rows = if all <= fitting || self.is_rough() { all } else { fitting / 16 }.max(1);
        (start..end).step_by(rows as usize).map(move |first| first..end.min(first + rows))
    }
}

pub(super) async fn give_way(turn: &mut Instant) {
    if turn.elapsed() > TURN {
        tokio::task::yield_now().await;
        *turn = Instant::now();
    }
}
