//! Writes the live rows of some fragments as one, and commits it in their place with its indexes.
//!
//! The table moves on meanwhile. Whatever happens to one of the old rows, be it rewritten by a
//! merge, deleted, or moved by another program, it stops being live where it was. So the commit
//! deletes the copies of exactly those rows, and the result holds the same rows as the version before.

use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::format::{Fragment, IndexMetadata};

use super::plan::{Effort, Plan};
use crate::error::Result;
use crate::format::dataset::{Edit, layout, write_deletions};
use crate::format::file::FragmentWriter;
use crate::index::{Bits, RowSet};
use crate::maintenance::base::{Base, REWRITE_GAP, Turn};
use crate::maintenance::head::{Head, MAX_LOSSES, contended};
use crate::maintenance::staging::Staging;
use crate::maintenance::{Progress, indexes, keys};
use crate::segment::{Segment, StoredSegment};

/// A chunk of rows, the writer's pages, and the parts that it is uploading.
pub(in crate::maintenance) const COPY_BYTES: usize = 64 << 20;

/// A rewrite whose files are durable.
pub(super) struct Rewrite {
    began: Head,
    /// The n-th of these is row n of the new fragment.
    copied: RowSet,
    fragment: Fragment,
    indexes: Vec<IndexMetadata>,
    effort: Effort,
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
        let copied = began.segment.rows().in_fragments(|id| plan.fragments.contains(&id));
        if copied.is_empty() {
            return Ok(None);
        }
        progress.stage(&format!("rewriting {} rows of {} fragments", copied.count(), plan.fragments.len()));
        let mut fragment = copy_rows(&began, plan, &copied, staging, progress).await?;
        let id = paced_turn(base, plan.effort).await?.reserve_fragments(1).await?;
        fragment.id = id.into();

        let preview = began.dataset().preview(&Edit { added: vec![fragment.clone()], ..Edit::default() })?;
        let segment = Arc::new(StoredSegment::open("base".into(), Arc::new(preview), began.schema.clone()).await?);
        if !began.schema.key().is_empty() {
            let folder = segment.dataset().key_index(&fragment);
            staging.folder(&folder);
            let bytes = keys::write_key_index(&segment, &began.schema, &fragment, &folder).await?;
            progress.add(|report| report.bytes_written += bytes);
        }
        // One at a time, since each may take a whole job's memory.
        let (rows, mut indexes) = (segment.rows().in_fragments(|other| other == id), Vec::new());
        for spec in &began.native {
            progress.stage(&format!("building {} over {} rows", spec.name, rows.count()));
            indexes.push(indexes::build(&segment, &began.schema, spec, &rows, staging).await?);
        }
        progress.add(|report| report.bytes_written += indexes::bytes(&indexes));
        Ok(Some(Self { began, copied, fragment, indexes, effort: plan.effort }))
    }

    /// Says whether it committed. If not, its files are left to cleanup.
    pub async fn commit(self, base: &Base, progress: &Progress) -> Result<bool> {
        for _ in 0..MAX_LOSSES {
            let mut turn = paced_turn(base, self.effort).await?;
            let Some((edit, bytes)) = self.resolve(turn.head()).await? else { return Ok(false) };
            if turn.commit(&self.began, &edit).await? {
                progress.add(|report| {
                    report.rows_rewritten += self.copied.count() as u64;
                    report.bytes_written += bytes;
                });
                return Ok(true);
            }
        }
        Err(contended(self.began.dataset()))
    }

    /// The commit for this very version, and the bytes of its deletion file.
    async fn resolve(&self, head: &Head) -> Result<Option<(Edit, u64)>> {
        let left = head.segment.rows().in_fragments(|id| self.copied.fragment(id).is_some());
        if left.is_empty() || !self.still_fits(head, &left) {
            return Ok(None);
        }
        let live: Bits =
            (0..).zip(self.copied.iter()).filter(|(_, old)| left.contains(*old)).map(|(new, _)| new).collect();
        let (dataset, mut fragment) = (head.dataset(), self.fragment.clone());
        let bytes =
            write_deletions(dataset.store(), dataset.root(), dataset.version(), &mut fragment, Arc::new(live)).await?;
        let is_wanted = |index: &&IndexMetadata| indexes::is_same_index(&self.began, head, &index.name);
        let edit = Edit {
            added: vec![fragment],
            removed: left.fragments().map(|(id, _)| id).collect(),
            is_rewrite: true,
            added_indexes: self.indexes.iter().filter(is_wanted).cloned().collect(),
            ..Edit::default()
        };
        Ok(Some((edit, bytes)))
    }

    /// Another program may have changed columns, or restored an old version, which brings rows and ids back.
    fn still_fits(&self, head: &Head, left: &RowSet) -> bool {
        let (then, now, id) = (self.began.dataset(), head.dataset(), self.fragment.id as u32);
        let has_same_files = |id| then.fragment(id).map(|old| &old.files) == now.fragment(id).map(|old| &old.files);
        then.manifest().schema.fields == now.manifest().schema.fields
            && left.fragments().all(|(id, _)| has_same_files(id))
            && left.difference(&self.copied).is_empty()
            && id < now.next_fragment_id()
            && now.fragment(id).is_none()
    }
}

async fn paced_turn(base: &Base, effort: Effort) -> Result<Turn<'_>> {
    if effort == Effort::Due {
        base.keep_distance(REWRITE_GAP).await?;
    }
    base.turn().await
}

async fn copy_rows(
    head: &Head,
    plan: &Plan,
    rows: &RowSet,
    staging: &Staging,
    progress: &Progress,
) -> Result<Fragment> {
    let dataset = head.dataset();
    let (store, root) = (dataset.store(), dataset.root());
    let _memory = store.budget().reserve(COPY_BYTES.min(store.budget().job_bytes()));
    let name = layout::new_data_file(plan.shard);
    staging.data_file(dataset, &name);
    let mut writer = FragmentWriter::named(store, root, name, head.schema.lance(), dataset.file_version()).await?;
    let mut chunks = head.segment.scan_once(rows.clone(), head.schema.columns().to_vec());
    while let Some(chunk) = chunks.try_next().await? {
        writer.write_columns(&chunk.columns).await?;
    }
    let fragment = writer.finish().await?;
    progress.add(|report| report.bytes_written += fragment.files[0].file_size_bytes.get().map_or(0, u64::from));
    Ok(fragment)
}
