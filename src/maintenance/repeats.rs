//! Finds the keys that another program has put in the base table more than once.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::format::Fragment;

use super::head::Head;
use super::keys;
use crate::error::Result;
use crate::format::dataset::{Dataset, Edit, layout};
use crate::index::{Bits, RowId, RowSet};
use crate::schema::{FieldId, Keys, TableSchema};
use crate::segment::{RowChunk, Segment, StoredSegment};
use crate::shard::ranks;

/// What an entry of a map from key to row costs besides the key, with the map's spare room.
const ENTRY_BYTES: usize = 96;

/// Which row of a repeated key stays, in the table's order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    First,
    Last,
}

/// Adds to `edit` the deletion of every row whose key comes again in a later commit of another program.
pub(super) async fn remove_new(head: &Head, known: Option<&Dataset>, edit: &mut Edit) -> Result<()> {
    let dataset = head.dataset();
    let is_unchecked = |fragment: &Fragment| {
        let id = fragment.id as u32;
        if known.is_some_and(|known| known.fragment(id).is_some()) {
            return !keys::has_same_keys(dataset, known, fragment);
        }
        id >= head.settings().unique_below
            && !fragment.files.iter().all(|file| layout::is_ours(layout::DATA, &file.path))
    };
    let new = head.segment.rows().in_fragments(|id| dataset.fragment(id).is_some_and(is_unchecked));
    if head.schema.key().is_empty() || new.is_empty() {
        return Ok(());
    }
    let ages = ages(head, known).await?;
    let order = |row: RowId| (ages.get(&row.fragment()).copied().unwrap_or(row.fragment()), row);
    let dead = among(&head.segment, &head.schema, &new, None, &|a, b| order(a) > order(b)).await?;

    let old = dataset.fragments().iter().filter(|fragment| new.fragment(fragment.id as u32).is_none());
    let mut old: Vec<_> = old.map(|fragment| (fragment, Bits::default())).collect();
    let mut chunks = keys::scan_keys(&head.segment, &head.schema, if old.is_empty() { RowSet::default() } else { new });
    while let Some((_, keys)) = chunks.try_next().await? {
        for (fragment, found) in &mut old {
            keys::find(dataset, fragment, &keys, found).await?;
        }
    }
    let superseded =
        RowSet::from_fragments(old.into_iter().map(|(fragment, found)| (fragment.id as u32, Arc::new(found))));
    keys::delete_rows(&head.segment, &dead.union(&superseded), edit).await?;
    Ok(())
}

/// A higher fragment id means newer rows, except after a compaction. For the fragments made by those
/// since the last check, this gives the id of the newest fragment that their rows came from.
async fn ages(head: &Head, known: Option<&Dataset>) -> Result<HashMap<u32, u32>> {
    let mut rewrites = head.dataset().rewrites();
    for version in (known.map_or(1, |known| known.version() + 1)..head.dataset().version()).rev() {
        match head.dataset().at(version).await? {
            Some(earlier) if earlier.next_fragment_id() > head.settings().unique_below => {
                rewrites.extend(earlier.rewrites())
            }
            _ => break,
        }
    }
    let mut ages = HashMap::new();
    for (old, new) in rewrites.into_iter().rev() {
        let age = old.iter().map(|id| *ages.get(id).unwrap_or(id)).max().unwrap_or_default();
        ages.extend(new.into_iter().map(|id| (id, age)));
    }
    Ok(ages)
}

/// Those of `rows` whose key is also that of a row with a greater `sequence`, or an equal one that `beats` them.
///
/// It takes as many passes over the keys as it needs to stay within a job's memory.
pub(super) async fn among(
    segment: &Arc<StoredSegment>,
    schema: &TableSchema,
    rows: &RowSet,
    sequence: Option<FieldId>,
    beats: &(dyn Fn(RowId, RowId) -> bool + Sync),
) -> Result<RowSet> {
    let budget = segment.dataset().store().budget();
    let Some((_, sample)) = keys::scan_keys(segment, schema, rows.clone()).try_next().await? else {
        return Ok(RowSet::default());
    };
    let key_bytes = sample.iter().map(<[u8]>::len).sum::<usize>() / sample.len().max(1);
    let bytes = rows.count() * (key_bytes + ENTRY_BYTES);
    let passes = bytes.div_ceil(budget.job_bytes().max(1));
    let _memory = budget.reserve(bytes / passes);

    let (hasher, mut beaten) = (foldhash::fast::RandomState::default(), RowSet::default());
    for pass in 0..passes {
        let mut best = hashbrown::HashMap::<Box<[u8]>, (u64, RowId)>::with_capacity(rows.count() / passes);
        let mut chunks = segment.scan_once(rows.clone(), schema.key().iter().copied().chain(sequence).collect());
        while let Some(RowChunk { rows, columns }) = chunks.try_next().await? {
            let (key, sequence) = columns.split_at(schema.key().len());
            let (keys, ranks) = (Keys::encode(key)?, sequence.first().map(|column| ranks(column)).transpose()?);
            for (at, key) in keys.iter().enumerate().filter(|(_, key)| hasher.hash_one(key) as usize % passes == pass) {
                let this = (ranks.as_ref().map_or(0, |ranks| ranks.value(at)), rows[at]);
                let best = best.entry_ref(key).or_insert(this);
                if *best != this {
                    let wins = if this.0 == best.0 { beats(this.1, best.1) } else { this.0 > best.0 };
                    beaten.insert(if wins { std::mem::replace(best, this) } else { this }.1);
                }
            }
            tokio::task::yield_now().await;
        }
    }
    Ok(beaten)
}
