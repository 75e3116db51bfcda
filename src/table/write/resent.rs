//! Takes out of a batch the rows that the table's shards had before it was resharded.

use super::Routed;
use crate::error::Result;
use crate::format::wal::{Origin, column_bytes};
use crate::shard::{Ancestry, Outcome};
use crate::table::Table;

impl Table {
    /// Accounts for those rows as duplicates, and says whether the present shards have anything left to do.
    pub(super) async fn drop_resent(&self, batch: &mut Routed, origin: &Origin) -> Result<(Outcome, bool)> {
        let mut outcome = Outcome::default();
        let (Some((rows, growth)), Some(ancestry)) = (batch.unsplit.take(), self.ancestry()) else {
            return Ok((outcome, true));
        };
        let undone = Box::pin(ancestry.undone(origin, &rows, batch.parts.len() == self.shards.count())).await?;
        let left = undone.as_deref().unwrap_or_default();
        if left.len() < rows.rows() {
            let resent = Vec::from_iter((0..rows.rows() as u32).filter(|row| left.binary_search(row).is_err()));
            (outcome.rows, outcome.duplicates) = (resent.len(), resent.len());
            if batch.returns_keys {
                outcome.keys.push(rows.take(&resent)?.copy_of_key(self.schema())?);
            }
            let left = rows.take(left)?;
            let buckets = Vec::from_iter(batch.parts.iter().map(|part| part.bucket()));
            batch.parts = self.split(&left, column_bytes(&left.arrays), growth)?;
            batch.parts.retain(|part| buckets.contains(&part.bucket()));
        }
        Ok((outcome, undone.is_some()))
    }

    /// As `last_applied`, for the shards that the table had before.
    pub(super) async fn last_applied_before(&self, producer: &str) -> Result<Option<u64>> {
        let Some(ancestry) = self.ancestry() else { return Ok(None) };
        Box::pin(ancestry.last_applied(producer)).await
    }

    fn ancestry(&self) -> Option<Ancestry> {
        Ancestry::of(self.shards.base().dataset())
    }
}
