//! Corrects the guess at what a large part will grow to, from a sample of the stored rows that it copies.
//!
//! The guess comes from the sizes of files, which are compressed, and is an average over the whole table.

use futures::future::try_join_all;

use super::{Action, Part, ShardSet};
use crate::error::Result;
use crate::format::wal::column_bytes;
use crate::query;
use crate::schema::Keys;
use crate::segment::Segment;

const SAMPLED_ROWS: usize = 16;
/// A part is sampled if it has this many rows, or would pass the limit were the guess this many times too low.
const MANY_ROWS: usize = 4096;
const MARGIN: usize = 16;

impl ShardSet {
    /// `limit` is the weight at which the part is to be cut.
    pub async fn weigh(&self, part: &mut Part, action: &Action, limit: usize) -> Result<()> {
        let (rows, schema) = (part.rows(), self.schema());
        let is_small = rows <= SAMPLED_ROWS || rows < MANY_ROWS && part.weight() < limit / MARGIN;
        let rewrites = matches!(action, Action::Merge { .. } | Action::Matching { rewrite: Some(_), .. });
        if is_small || !(rewrites || self.keeps_previous()) {
            return Ok(());
        }
        let sample = part.columns.take(&Vec::from_iter((0..rows as u32).step_by(rows.div_ceil(SAMPLED_ROWS))))?;
        let (keys, segments) = (Keys::encode(&sample.key(schema))?, self.newest_first());
        let places = query::locate(&segments, &keys, (0..keys.len()).collect()).await?;
        let places = Vec::from_iter(places.into_iter().flatten().map(|(segment, row)| (segment, [row])));
        let takes = places.iter().map(|(segment, row)| Segment::take(&*segments[*segment], row, schema.columns()));
        let takes = Vec::from_iter(takes);
        let stored = try_join_all(takes).await?;
        part.growth = part.growth.max(column_bytes(stored.iter().flatten()) / stored.len().max(1));
        Ok(())
    }
}
