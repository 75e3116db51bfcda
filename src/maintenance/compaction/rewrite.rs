//! Writes the live rows of some fragments as one, or as one for each shard, and commits that in their place with its indexes.
//!
//! The table moves on meanwhile. Whatever happens to one of the old rows, be it rewritten by a
//! merge, deleted, or moved by another program, it stops being live where it was. So the commit
//! deletes the copies of exactly those rows, and the result holds the same rows as the version before.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::format::{Fragment, IndexMetadata};
use uuid::Uuid;

use super::plan::{Effort, Plan};
use crate::budget::Reservation;
use crate::error::Result;
use crate::format::bucket::buckets;
use crate::format::dataset::{Edit, layout, write_deletions};
use crate::index::{Bits, RowId, RowSet};
use crate::maintenance::base::{Base, REWRITE_GAP, Turn};
use crate::maintenance::head::{Head, MAX_LOSSES, contended};
use crate::maintenance::staging::Staging;
use crate::maintenance::{Progress, data_files, indexes, keys};
use crate::segment::Segment;

/// A rewrite whose files are durable.
pub(super) struct Rewrite {
    began: Head,
    copied: Copied,
    /// Each new fragment, with the bucket whose rows it has.
    fragments: Vec<(u16, Fragment)>,
    indexes: Vec<IndexMetadata>,
    effort: Effort,
}

/// The rows that a rewrite copies. The n-th of those in a bucket is row n of that bucket's new fragment.
struct Copied {
    rows: RowSet,
    /// Of each row, or none if they all count as bucket 0.
    buckets: Vec<u16>,
    _memory: Reservation,
}

impl Copied {
    async fn new(head: &Head, plan: &Plan) -> Result<Self> {
        let rows = head.segment.rows().in_fragments(|id| plan.fragments.contains(&id));
        let sharding = head.dataset().sharding();
        let column = sharding.column.filter(|_| plan.splits);
        let mut found = Vec::<u16>::with_capacity(column.map_or(0, |_| rows.count()));
        let memory = head.dataset().store().budget().reserve(found.capacity() * size_of::<u16>());
        if let Some(column) = column {
            let mut chunks = head.segment.scan_once(rows.clone(), vec![column]);
            while let Some(chunk) = chunks.try_next().await? {
                found.extend(buckets(&chunk.columns[0], sharding.shards)?.into_iter().map(|bucket| bucket as u16));
            }
        }
        Ok(Self { rows, buckets: found, _memory: memory })
    }

    fn with_buckets(&self) -> impl Iterator<Item = (RowId, u16)> {
        self.rows.iter().zip(self.buckets.iter().copied().chain(std::iter::repeat(0)))
    }

    fn in_bucket(&self, wanted: u16) -> impl Iterator<Item = RowId> {
        self.with_buckets().filter(move |(_, bucket)| *bucket == wanted).map(|(row, _)| row)
    }
}

impl Rewrite {
    /// Gives nothing if the table has changed so that the plan is of no use.
    pub async fn stage(base: &Base, plan: &Plan, progress: &Progress) -> Result<Option<Self>> {
        let (began, staging) = (base.latest().await?, Staging::default());
        let store = began.dataset().store().clone();
        let written = Self::write(base, began, plan, &staging, progress).await;
        staging.finish(&store, written).await
    }

    async fn write(
        base: &Base,
        began: Head,
        plan: &Plan,
        staging: &Staging,
        progress: &Progress,
    ) -> Result<Option<Self>> {
        let copied = Copied::new(&began, plan).await?;
        if copied.rows.is_empty() {
            return Ok(None);
        }
        progress.stage(&format!("rewriting {} rows of {} fragments", copied.rows.count(), plan.fragments.len()));
        let (ids, mut buckets, mut fragments) = (began.dataset().shard_ids(), BTreeSet::new(), Vec::new());
        buckets.extend(copied.with_buckets().map(|(_, bucket)| bucket));
        for bucket in buckets {
            let mut rows = RowSet::default();
            copied.in_bucket(bucket).for_each(|row| rows.insert(row));
            let shard = if plan.splits { Some(ids[usize::from(bucket)]) } else { plan.shard };
            fragments.push((bucket, copy_rows(&began, shard, rows, staging, progress).await?));
        }
        let first_id = paced_turn(base, plan.effort).await?.reserve_fragments(fragments.len() as u32).await?;
        let mut indexes = Vec::new();
        for (id, (_, fragment)) in (first_id..).zip(&mut fragments) {
            fragment.id = id.into();
            indexes.extend(index(&began, fragment, staging, progress).await?);
        }
        Ok(Some(Self { began, copied, fragments, indexes, effort: plan.effort }))
    }

    /// Says whether it committed. If not, its files are left to cleanup.
    pub async fn commit(self, base: &Base, progress: &Progress) -> Result<bool> {
        for _ in 0..MAX_LOSSES {
            let mut turn = paced_turn(base, self.effort).await?;
            let Some((edit, bytes)) = self.resolve(turn.head()).await? else { return Ok(false) };
            if turn.commit(&self.began, &edit).await? {
                progress.add(|report| {
                    report.rows_rewritten += self.copied.rows.count() as u64;
                    report.bytes_written += bytes;
                });
                return Ok(true);
            }
        }
        Err(contended(self.began.dataset()))
    }

    /// The commit for this very version, and the bytes of its deletion files.
    async fn resolve(&self, head: &Head) -> Result<Option<(Edit, u64)>> {
        let left = head.segment.rows().in_fragments(|id| self.copied.rows.fragment(id).is_some());
        if left.is_empty() || !self.still_fits(head, &left) {
            return Ok(None);
        }
        let (dataset, mut added, mut bytes) = (head.dataset(), Vec::new(), 0);
        for (bucket, fragment) in &self.fragments {
            let rows = (0..).zip(self.copied.in_bucket(*bucket));
            let live: Bits = rows.filter(|(_, old)| left.contains(*old)).map(|(new, _)| new).collect();
            if live.count() > 0 {
                let (mut fragment, live) = (fragment.clone(), Arc::new(live));
                bytes +=
                    write_deletions(dataset.store(), dataset.root(), dataset.version(), &mut fragment, live).await?;
                added.push(fragment);
            }
        }
        let is_wanted = |index: &&IndexMetadata| indexes::is_same_index(&self.began, head, &index.name);
        let edit = Edit {
            added,
            removed: left.fragments().map(|(id, _)| id).collect(),
            is_rewrite: true,
            added_indexes: self.indexes.iter().filter(is_wanted).cloned().collect(),
            ..Edit::default()
        };
        Ok(Some((edit, bytes)))
    }

    /// Another program may have changed columns, or restored an old version, which brings rows and ids back.
    fn still_fits(&self, head: &Head, left: &RowSet) -> bool {
        let (then, now) = (self.began.dataset(), head.dataset());
        let is_reserved = |id| id < now.next_fragment_id() && now.fragment(id).is_none();
        let has_same_files = |id| then.fragment(id).map(|old| &old.files) == now.fragment(id).map(|old| &old.files);
        then.manifest().schema.fields == now.manifest().schema.fields
            && left.fragments().all(|(id, _)| has_same_files(id))
            && left.difference(&self.copied.rows).is_empty()
            && self.fragments.iter().all(|(_, fragment)| is_reserved(fragment.id as u32))
    }
}

async fn paced_turn(base: &Base, effort: Effort) -> Result<Turn<'_>> {
    if effort == Effort::Due {
        base.keep_distance(REWRITE_GAP).await?;
    }
    base.turn().await
}

/// Writes a new fragment's key index, and one segment of each other index.
async fn index(head: &Head, fragment: &Fragment, staging: &Staging, progress: &Progress) -> Result<Vec<IndexMetadata>> {
    let segment = head.preview(fragment).await?;
    if !head.schema.key().is_empty() {
        let folder = segment.dataset().key_index(fragment);
        staging.folder(&folder);
        let bytes = keys::write_key_index(&segment, &head.schema, fragment, &folder).await?;
        progress.add(|report| report.bytes_written += bytes);
    }
    // One at a time, since each may take a whole job's memory.
    let (rows, mut indexes) = (segment.rows().in_fragments(|id| u64::from(id) == fragment.id), Vec::new());
    for spec in &head.native {
        progress.stage(&format!("building {} over {} rows", spec.name, rows.count()));
        indexes.push(indexes::build(&segment, &head.schema, spec, &rows, staging).await?);
    }
    progress.add(|report| report.bytes_written += indexes::bytes(&indexes));
    Ok(indexes)
}

async fn copy_rows(
    head: &Head,
    shard: Option<Uuid>,
    rows: RowSet,
    staging: &Staging,
    progress: &Progress,
) -> Result<Fragment> {
    let dataset = head.dataset();
    let _memory = data_files::reserve(dataset);
    let name = layout::new_data_file(shard);
    staging.data_file(dataset, &name);
    let mut writer = data_files::create(dataset, &head.schema, name).await?;
    let mut chunks = head.segment.scan_once(rows, head.schema.columns().to_vec());
    while let Some(chunk) = chunks.try_next().await? {
        writer.write_columns(&chunk.columns).await?;
    }
    let fragment = writer.finish().await?;
    progress.add(|report| report.bytes_written += data_files::bytes(&fragment.files[0]));
    Ok(fragment)
}
