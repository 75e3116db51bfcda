//! Folds generations into the base table, at a cost that follows their rows and not the table's.
//!
//! A generation's data file becomes a fragment as it is, and its rows keep their offsets. So its key
//! index is copied too, and its indexes need only learn the fragment's id. What it and newer
//! generations supersede goes into deletion files. Rows, indexes and merge marks are one commit.

use std::collections::HashMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use uuid::Uuid;

use super::head::{Head, MAX_LOSSES, contended};
use super::promote::promote;
use super::staging::Staging;
use super::{Progress, indexes, keys};
use crate::error::Result;
use crate::format::dataset::{Edit, layout};
use crate::index::{Bits, RowSet};
use crate::segment::{Segment, StoredSegment};
use crate::shard::{Generation, Shard};

const PARALLEL_GENERATIONS: usize = 2;

/// A generation to merge.
#[derive(Clone)]
pub(super) struct Source {
    pub shard: Uuid,
    pub number: u64,
    pub segment: Arc<StoredSegment>,
    /// Whether the shard holds just the keys that the table routes to it. A shard of stock Lance's may hold any.
    pub is_routed: bool,
}

/// Merges those of `sources` that the base table lacks. Each shard's come oldest first, with no gaps.
pub(super) async fn merge(head: &mut Head, sources: &[Source], progress: &Progress) -> Result<()> {
    merge_among(head, sources, false, progress).await
}

/// As `merge`. With `has_rivals`, other nodes are known to commit too.
pub(super) async fn merge_among(
    head: &mut Head,
    sources: &[Source],
    has_rivals: bool,
    progress: &Progress,
) -> Result<()> {
    let mut merge: Option<Merge> = None;
    for attempt in 0..MAX_LOSSES {
        let pending: Vec<_> = sources.iter().filter(|source| !source.is_in(head)).cloned().collect();
        if pending.is_empty() {
            return Ok(());
        }
        let merge = match &mut merge {
            Some(merge) if merge.still_fits(head, &pending) => merge,
            // Reserving ids costs a commit, which is worth it only once another program is seen to be writing.
            stale => {
                let count = pending.len() as u32;
                let reserved =
                    if has_rivals || attempt > 0 { Some(head.reserve_fragments(count).await?) } else { None };
                stale.insert(Merge::stage(head, pending, reserved).await?)
            }
        };
        if !merge.still_fits(head, &merge.sources) {
            continue;
        }
        let (edit, bytes) = merge.resolve(head).await?;
        if head.commit(&merge.began, &edit).await? {
            progress.add(|report| {
                report.rows_merged += edit.added.iter().filter_map(|new| new.num_rows()).sum::<usize>() as u64;
                report.bytes_written += merge.bytes + bytes;
            });
            return Ok(());
        }
    }
    Err(contended(head.dataset()))
}

impl Source {
    pub fn all(shard: &Shard, is_routed: bool) -> Vec<Self> {
        let source = |Generation { number, segment, .. }| Self { shard: shard.id(), number, segment, is_routed };
        shard.generations().into_iter().map(source).collect()
    }

    fn is_in(&self, head: &Head) -> bool {
        self.number <= head.dataset().merged_generation(self.shard)
    }

    /// The newest row of each key, tombstones included.
    async fn newest(&self) -> Result<RowSet> {
        let dataset = self.segment.dataset();
        let mut fragments = Vec::new();
        for fragment in dataset.fragments() {
            fragments.push((fragment.id as u32, dataset.undeleted(fragment).await?));
        }
        Ok(RowSet::from_fragments(fragments))
    }
}

/// A merge whose new fragments are written.
struct Merge {
    began: Head,
    sources: Vec<Source>,
    has_reserved_ids: bool,
    /// The part of the commit that is the same on any version.
    staged: Edit,
    bytes: u64,
    /// For each key index of the base table that has been searched, the offsets of the merged keys.
    superseded: HashMap<Path, Arc<Bits>>,
}

impl Merge {
    async fn stage(head: &Head, sources: Vec<Source>, reserved: Option<u32>) -> Result<Self> {
        let live = surviving_rows(head, &sources).await?;
        let ids = reserved.unwrap_or(head.dataset().next_fragment_id())..;
        let kept = sources.iter().zip(live).filter(|(_, live)| live.count() > 0);
        let staging = Staging::default();
        let jobs: Vec<_> =
            kept.zip(ids).map(|((source, live), id)| promote(head, source, live, id, &staging)).collect();
        let promoted = stream::iter(jobs).buffered(PARALLEL_GENERATIONS).try_collect().await;
        let promoted: Vec<_> = staging.finish(head.dataset().store(), promoted).await?;

        let (mut staged, mut bytes) = (Edit::default(), 0);
        for new in promoted {
            staged.added.push(new.fragment);
            staged.added_indexes.extend(new.indexes);
            bytes += new.bytes;
        }
        let last: HashMap<_, _> = sources.iter().map(|source| (source.shard, source.number)).collect();
        staged.merged = last.into_iter().collect();
        let has_reserved_ids = reserved.is_some();
        Ok(Self { began: head.clone(), sources, has_reserved_ids, staged, bytes, superseded: HashMap::new() })
    }

    fn still_fits(&self, head: &Head, pending: &[Source]) -> bool {
        let (then, now) = (self.began.dataset(), head.dataset());
        pending.len() == self.sources.len()
            && !self.sources.iter().any(|source| source.is_in(head))
            && (self.has_reserved_ids || then.next_fragment_id() == now.next_fragment_id())
            && then.manifest().schema == now.manifest().schema
            && self.staged.added_indexes.iter().all(|index| indexes::is_same_index(&self.began, head, &index.name))
    }

    /// The whole commit for this very version, and the bytes that its deletion files took.
    async fn resolve(&mut self, head: &Head) -> Result<(Edit, u64)> {
        let (dataset, mut edit) = (head.dataset(), self.staged.clone());
        if head.schema.key().is_empty() {
            return Ok((edit, 0));
        }
        let unsearched =
            dataset.fragments().iter().filter(|old| !self.superseded.contains_key(&dataset.key_index(old)));
        let mut unsearched: Vec<_> = unsearched.map(|old| (old, Bits::default())).collect();
        // A fragment from before the table was resharded names a shard that is gone, and may hold any key.
        let shards = dataset.shard_ids();
        for source in &self.sources {
            let mut targets: Vec<_> = unsearched.iter_mut().collect();
            targets.retain(|(old, _)| {
                !source.is_routed
                    || layout::shard_of(old).is_none_or(|shard| shard == source.shard || !shards.contains(&shard))
            });
            if targets.is_empty() {
                continue;
            }
            let mut chunks = keys::scan_keys(&source.segment, &head.schema, source.newest().await?);
            while let Some((_, keys)) = chunks.try_next().await? {
                for (old, found) in &mut targets {
                    keys::find(dataset, old, &keys, found).await?;
                }
            }
        }
        self.superseded.extend(unsearched.into_iter().map(|(old, found)| (dataset.key_index(old), Arc::new(found))));
        let dead =
            dataset.fragments().iter().map(|old| (old.id as u32, self.superseded[&dataset.key_index(old)].clone()));
        let bytes = keys::delete_rows(&head.segment, &RowSet::from_fragments(dead), &mut edit).await?;
        Ok((edit, bytes))
    }
}

/// For each source, the rows that hold values and that no newer source supersedes. Memtables have no
/// say, since a stock reader of the base table would lose a key whose replacement it cannot see.
async fn surviving_rows(head: &Head, sources: &[Source]) -> Result<Vec<Arc<Bits>>> {
    let mut superseded = vec![Bits::default(); sources.len()];
    for (position, newer) in sources.iter().enumerate() {
        let older: Vec<_> = (0..position).filter(|&older| sources[older].shard == newer.shard).collect();
        if older.is_empty() || head.schema.key().is_empty() {
            continue;
        }
        let mut chunks = keys::scan_keys(&newer.segment, &head.schema, newer.newest().await?);
        while let Some((_, keys)) = chunks.try_next().await? {
            for &older in &older {
                let dataset = sources[older].segment.dataset();
                for fragment in dataset.fragments() {
                    keys::find(dataset, fragment, &keys, &mut superseded[older]).await?;
                }
            }
        }
    }
    let surviving = |(source, superseded): (&Source, Bits)| {
        let live = source.segment.rows().difference(&RowSet::from_fragments([(0, Arc::new(superseded))]));
        live.fragment(0).cloned().unwrap_or_default()
    };
    Ok(sources.iter().zip(superseded).map(surviving).collect())
}
