//! Which rows of the older layers are still live.
//!
//! Keys are the truth and masks are derived from them: a row is hidden once its key is written to a
//! newer layer. Each key is looked up once in each older segment, off the acknowledgement path.

use std::sync::Arc;

use futures::TryStreamExt;

use super::layers::{Cursor, Layer, Layers};
use crate::error::Result;
use crate::index::{Bits, RowSet};
use crate::schema::{Keys, TableSchema};
use crate::segment::{Found, Masked, Segment};

/// Keys are looked up this many at a time, if there are so many, since a lookup shares each page that it reads.
const KEYS_PER_LOOKUP: usize = 32_768;

/// The masks of one shard's layers, as of one snapshot of them.
#[derive(Clone)]
pub(super) struct ShardMasks {
    pub layers: Arc<Layers>,
    /// By layer number, oldest first.
    pub masked: Vec<(u64, Masked)>,
}

impl ShardMasks {
    /// The masks of `layers`, given those of an earlier snapshot. Hides the new keys in `base` too.
    pub async fn follow(
        earlier: Option<&Self>,
        schema: &TableSchema,
        layers: Arc<Layers>,
        merged: u64,
        base: Option<&mut Masked>,
    ) -> Result<Self> {
        let from = earlier.map_or(Cursor::default(), |earlier| earlier.layers.end());
        // A flush moves no row, so a generation takes over its memtable's mask. Nothing was newer than
        // the layer at the cursor, so that one starts afresh.
        let inherited = |layer: &Layer| {
            let (_, masked) =
                earlier?.masked.iter().find(|(number, _)| *number == layer.number && *number < from.number)?;
            Some(masked.live.clone())
        };
        let mask = |layer: Layer| {
            let live = inherited(&layer).unwrap_or_else(|| layer.segment.rows().clone());
            (layer.number, Masked { segment: layer.segment, live })
        };
        let mut masked: Vec<_> = layers.above(merged).map(mask).collect();
        let targets = masked.iter_mut().map(|(number, masked)| (*number, masked)).chain(base.map(|base| (0, base)));
        hide(schema, &layers, merged, from, targets.collect()).await?;
        Ok(Self { layers, masked })
    }
}

/// Hides the keys written since `from` in each target whose number is below that of their layer.
pub(super) async fn hide(
    schema: &TableSchema,
    layers: &Layers,
    merged: u64,
    from: Cursor,
    mut targets: Vec<(u64, &mut Masked)>,
) -> Result<()> {
    if schema.key().is_empty() {
        return Ok(());
    }
    for layer in layers.above(merged).filter(|layer| layer.number >= from.number).collect::<Vec<_>>() {
        let start = if layer.number == from.number { from.rows } else { 0 };
        let is_older = |(number, masked): &(u64, &mut Masked)| *number < layer.number && !masked.live.is_empty();
        if start == layer.written || !targets.iter().any(is_older) {
            continue;
        }
        for start in (start..layer.written).step_by(KEYS_PER_LOOKUP) {
            let end = layer.written.min(start + KEYS_PER_LOOKUP as u32);
            let keys = read_keys(schema, &layer.segment, (start..end).collect()).await?;
            for (_, masked) in targets.iter_mut().filter(|target| is_older(target)) {
                for found in masked.segment.find(&keys).await? {
                    if let Found::Row(row) = found {
                        masked.live.remove(row);
                    }
                }
            }
        }
    }
    Ok(())
}

async fn read_keys(schema: &TableSchema, segment: &Arc<dyn Segment>, offsets: Bits) -> Result<Keys> {
    let chunks = segment.clone().scan(RowSet::from_fragments([(0, Arc::new(offsets))]), schema.key().to_vec());
    let mut parts: Vec<Keys> = chunks.and_then(async |chunk| Keys::encode(&chunk.columns)).try_collect().await?;
    Ok(if parts.len() == 1 { parts.remove(0) } else { parts.iter().flat_map(Keys::iter).collect() })
}
