//! Searches the sketches of several stored indexes as one, through the cache.

use futures::{StreamExt, TryStreamExt, stream};

use tokio::time::Instant;

use super::search::{StoredVectors, give_way};
use super::sketch;
use crate::error::Result;
use crate::index::RowSet;
use crate::index::vector::{Candidate, Effort, Query, Sketch, Sketched, Sweep};

/// The nearest partitions are swept together up to this many rows, and more follow only while they add something.
const WAVE_ROWS: usize = 2_000_000;
/// A wave's sketches are all held at once, so they take no more than one in so many of the budget's bytes.
const WAVE_SHARE: usize = 3;
const PARALLEL_LOADS: usize = 8;

/// An index with sketches, its segment, and which of its rows may be found.
pub type Swept<'a> = (&'a StoredVectors, usize, &'a RowSet);

/// The candidates, the most promising first, and the score under which no row met is missing from them.
pub async fn sweep(indexes: &[Swept<'_>], query: &Query, effort: Effort) -> Result<(Vec<Candidate>, f64)> {
    let Some((first, ..)) = indexes.first() else { return Ok((Vec::new(), f64::INFINITY)) };
    let row_bytes = Sketch::bytes_per_row(query.dimensions());
    let wave_rows = WAVE_ROWS.min(first.index.store.budget().limit() / WAVE_SHARE / row_bytes);
    let mut partitions = Vec::new();
    for (at, (stored, ..)) in indexes.iter().enumerate() {
        // The only partition of an index is near every query, whatever its centroid says.
        let is_whole = stored.layout.partitions.len() == 1;
        let scores = stored.layout.centroids.scores(query).into_iter().enumerate();
        partitions.extend(scores.map(|(partition, score)| (if is_whole { f64::MIN } else { score }, at, partition)));
    }
    partitions.sort_by(|a, b| a.0.total_cmp(&b.0));

    let allowed = indexes.iter().map(|(.., allowed)| allowed.count()).sum();
    let mut sweep =
        Sweep::new(query, effort, &Vec::from_iter(indexes.iter().map(|(stored, ..)| stored.rows())), allowed);
    let (mut rest, mut turn) = (&partitions[..], Instant::now());
    while !rest.is_empty() {
        let mut rows = 0;
        let has_room = |&&(_, at, partition): &&(f64, usize, usize)| {
            rows += indexes[at].0.layout.partitions[partition].rows();
            rows <= wave_rows
        };
        let wave;
        (wave, rest) = rest.split_at(rest.iter().take_while(has_room).count().max(1));
        let loads = wave.iter().map(|&(_, at, partition)| {
            let stored = indexes[at].0;
            sketch::get(&stored.index, &stored.layout, partition)
        });
        let sketches: Vec<_> = stream::iter(Vec::from_iter(loads)).buffered(PARALLEL_LOADS).try_collect().await?;
        let sketched = wave.iter().zip(&sketches);
        let sketched: Vec<_> = sketched
            .map(|(&(_, at, _), sketch)| Sketched { sketch, segment: indexes[at].1, allowed: indexes[at].2 })
            .collect();
        let mut wave = sweep.wave(&sketched);
        while wave.step() {
            give_way(&mut turn).await;
        }
        if !wave.was_fruitful() {
            break;
        }
    }
    Ok(sweep.finish())
}
