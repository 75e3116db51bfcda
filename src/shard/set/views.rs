//! Keeps a view of the set: its segments, each with the mask of its live rows.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{ShardSet, any_signal};
use crate::budget::Reservation;
use crate::error::Result;
use crate::format::dataset::{Dataset, layout};
use crate::segment::{Masked, Segment, StoredSegment, View};
use crate::shard::layers::{Cursor, Layers};
use crate::shard::masks::{ShardMasks, hide};
use crate::shard::state::State;

/// With no reads, masks follow the writes this far behind, so that the next read has little to catch up.
const MASK_DELAY: Duration = Duration::from_millis(50);

/// A view, and what the next one is derived from.
pub(super) struct Resolved {
    view: Arc<View>,
    dataset: Arc<Dataset>,
    base: Masked,
    shards: Vec<ShardMasks>,
    _reservation: Reservation,
}

impl ShardSet {
    /// The table with every write that was acknowledged before this call.
    pub async fn view(&self) -> Result<Arc<View>> {
        Ok(self.resolve().await?.view.clone())
    }

    /// As `view`, with the WAL position of each shard that it stands at. Given a held `bucket`, it has that one's
    /// rows and as few others as it can. The base table comes last, so that a scan soon lets go of the memtables.
    pub async fn view_of(&self, bucket: Option<usize>) -> Result<(View, Vec<u64>)> {
        let resolved = self.resolve().await?;
        let (mut base, mut upper) = (resolved.base.clone(), &resolved.shards[..]);
        if let Some(shard) = bucket.and_then(|bucket| self.held.buckets.binary_search(&bucket).ok()) {
            // A fragment of a shard that the table has left behind may hold any key.
            let is_held = |id: &_| self.held.ids.contains(id);
            let owner = |id| resolved.dataset.fragment(id).and_then(layout::shard_of).filter(is_held);
            base.live = base.live.in_fragments(|id| owner(id).is_none_or(|owner| owner == self.shards[shard].id()));
            upper = &upper[shard..=shard];
        }
        let upper = upper.iter().flat_map(|shard| shard.masked.iter().rev().map(|(_, masked)| masked.clone()));
        let view = View { schema: self.schema.clone(), segments: upper.chain([base]).collect() };
        Ok((view, resolved.shards.iter().map(|shard| shard.layers.active().wal_position).collect()))
    }

    async fn resolve(&self) -> Result<Arc<Resolved>> {
        let resolved = self.resolve_now().await;
        self.check_not_superseded().and(resolved)
    }

    async fn resolve_now(&self) -> Result<Arc<Resolved>> {
        let seen = self.resolved.load_full();
        if let Some(resolved) = seen.as_ref().filter(|resolved| self.is_current(resolved)) {
            return Ok(resolved.clone());
        }
        let wanted: Vec<Cursor> = self.snapshots().iter().map(|layers| layers.end()).collect();
        let _turn = self.resolving.lock().await;
        let earlier = self.resolved.load_full();
        // Whoever had the turn before may have got far enough.
        if let Some(resolved) = &earlier
            && !seen.is_some_and(|seen| Arc::ptr_eq(&seen, resolved))
            && resolved.shards.iter().zip(wanted).all(|(masks, wanted)| masks.layers.end() >= wanted)
        {
            return Ok(resolved.clone());
        }
        let base = self.base();
        let mut masked = earlier.as_ref().map_or_else(|| unmasked(&base), |earlier| earlier.base.clone());
        let shards = self.follow_shards(earlier.as_deref(), self.snapshots(), &base, Some(&mut masked)).await?;
        Ok(self.publish(&base, masked, shards))
    }

    /// Moves reads to a newer base version. Its mask is made first, so they do not wait for that.
    pub async fn install_base(&self, dataset: Arc<Dataset>) -> Result<Arc<StoredSegment>> {
        let base = self.held.open_base(dataset, self.schema.clone()).await?;
        let mut masked = unmasked(&base);
        let mut cursors = vec![Cursor::default(); self.shards.len()];
        // The second pass takes the writes that came during the first.
        for _ in 0..2 {
            self.hide_in_base(&base, &mut masked, &self.snapshots(), &mut cursors).await?;
        }
        let _turn = self.resolving.lock().await;
        if base.dataset().version() < self.base.load().dataset().version() {
            return Ok(self.base());
        }
        let snapshots = self.snapshots();
        self.hide_in_base(&base, &mut masked, &snapshots, &mut cursors).await?;
        let shards = self.follow_shards(self.resolved.load_full().as_deref(), snapshots, &base, None).await?;
        self.served.lock().push((base.dataset().version(), Arc::downgrade(&base)));
        self.base.store(base.clone());
        self.publish(&base, masked, shards);
        self.share_settings();
        Ok(base)
    }

    fn is_current(&self, resolved: &Resolved) -> bool {
        self.shards
            .iter()
            .zip(&resolved.shards)
            .all(|(shard, masks)| Arc::ptr_eq(&shard.state.layers.load(), &masks.layers))
    }

    async fn hide_in_base(
        &self,
        base: &StoredSegment,
        masked: &mut Masked,
        snapshots: &[Arc<Layers>],
        cursors: &mut [Cursor],
    ) -> Result<()> {
        for ((shard, layers), cursor) in self.shards.iter().zip(snapshots).zip(cursors) {
            let merged = base.dataset().merged_generation(shard.id());
            hide(&self.schema, layers, merged, *cursor, vec![(0, masked)]).await?;
            *cursor = layers.end();
        }
        Ok(())
    }

    async fn follow_shards(
        &self,
        earlier: Option<&Resolved>,
        snapshots: Vec<Arc<Layers>>,
        base: &StoredSegment,
        mut base_mask: Option<&mut Masked>,
    ) -> Result<Vec<ShardMasks>> {
        let mut shards = Vec::with_capacity(snapshots.len());
        for (at, layers) in snapshots.into_iter().enumerate() {
            let earlier = earlier.map(|earlier| &earlier.shards[at]);
            let merged = base.dataset().merged_generation(self.shards[at].id());
            shards.push(ShardMasks::follow(earlier, &self.schema, layers, merged, base_mask.as_deref_mut()).await?);
        }
        Ok(shards)
    }

    fn publish(&self, segment: &StoredSegment, base: Masked, shards: Vec<ShardMasks>) -> Arc<Resolved> {
        let upper = shards.iter().flat_map(|shard| shard.masked.iter().map(|(_, masked)| masked));
        let segments: Vec<_> =
            [&base].into_iter().chain(upper).filter(|masked| !masked.live.is_empty()).cloned().collect();
        let bytes = segments.iter().map(|masked| masked.live.bytes()).sum();
        let view = Arc::new(View { schema: self.schema.clone(), segments });
        let reservation = segment.dataset().store().budget().reserve(bytes);
        let dataset = segment.dataset().clone();
        let resolved = Arc::new(Resolved { view, dataset, base, shards, _reservation: reservation });
        self.resolved.store(Some(resolved.clone()));
        resolved
    }
}

fn unmasked(base: &Arc<StoredSegment>) -> Masked {
    Masked { segment: base.clone(), live: base.rows().clone() }
}

/// Keeps the view current. That also lets go of flushed memtables, which an old view would hold in memory.
pub(super) async fn follow(set: Weak<ShardSet>, states: Vec<Arc<State>>) {
    loop {
        let progressed = any_signal(states.iter().map(|state| &state.progressed));
        let Some(set) = set.upgrade() else { return };
        let caught_up = set.view().await.is_ok();
        drop(set);
        if caught_up {
            progressed.await;
        }
        tokio::time::sleep(if caught_up { MASK_DELAY } else { 20 * MASK_DELAY }).await;
    }
}
