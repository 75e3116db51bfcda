//! Keeps the base table's indexes covering all its fragments, whoever wrote either.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lance_table::format::IndexMetadata;
use lance_table::system_index::is_system_index;

use super::Progress;
use super::base::Base;
use super::head::{Head, MAX_LOSSES, contended};
use super::staging::Staging;
use crate::error::Result;
use crate::format::dataset::layout::{NewIndex, is_our_index};
use crate::format::dataset::{Dataset, Edit, is_untrained};
use crate::format::index::{ColumnChunk, ColumnSource, kind_of};
use crate::format::stock_index::{self, is_native};
use crate::index::{LiveIndex, RowSet};
use crate::schema::{FieldId, IndexSpec, TableSchema};
use crate::segment::{Segment, StoredSegment};

/// One column of some stored rows.
struct SegmentColumn {
    segment: Arc<StoredSegment>,
    rows: RowSet,
    column: FieldId,
}

impl ColumnSource for SegmentColumn {
    fn rows(&self) -> usize {
        self.rows.count()
    }

    fn scan(&self, step: usize) -> BoxStream<'_, Result<ColumnChunk>> {
        let rows = if step > 1 { self.rows.iter().step_by(step).collect() } else { self.rows.clone() };
        let chunks = self.segment.scan_once(rows, vec![self.column]);
        chunks.map_ok(|mut chunk| ColumnChunk { rows: chunk.rows, values: chunk.columns.remove(0) }).boxed()
    }
}

/// Writes an index segment that covers the fragments of `rows`, which are all of their live rows.
pub(super) async fn build(
    segment: &Arc<StoredSegment>,
    schema: &TableSchema,
    spec: &IndexSpec,
    rows: &RowSet,
    staging: &Staging,
) -> Result<IndexMetadata> {
    let index = NewIndex::new(segment.dataset().store(), segment.dataset().root(), schema, spec);
    staging.folder(&index.target.folder);
    let source = SegmentColumn { segment: segment.clone(), rows: rows.clone(), column: spec.column };
    let written = index.target.build(&source).await?;
    Ok(index.entry(written, rows.fragments().map(|(id, _)| id)))
}

pub(super) fn bytes(indexes: &[IndexMetadata]) -> u64 {
    indexes.iter().filter_map(IndexMetadata::total_size_bytes).sum()
}

fn names(dataset: &Dataset) -> BTreeSet<&str> {
    dataset.listed_indexes().iter().filter(|index| !is_system_index(index)).map(|index| index.name.as_str()).collect()
}

fn segments<'a>(dataset: &'a Dataset, name: &'a str) -> impl Iterator<Item = &'a IndexMetadata> + Send {
    dataset.listed_indexes().iter().filter(move |index| index.name == name)
}

/// The newest segment that another program wrote, which has the last word on what the index is.
fn foreign_segment<'a>(dataset: &'a Dataset, name: &'a str) -> Option<&'a IndexMetadata> {
    segments(dataset, name).filter(|index| !is_our_index(index.uuid)).max_by_key(|index| index.dataset_version)
}

/// The specs of the indexes that Pennon's own segments can join.
pub(super) async fn native(dataset: &Dataset, schema: &TableSchema) -> Result<Vec<IndexSpec>> {
    let mut native = Vec::new();
    for spec in schema.indexes() {
        match foreign_segment(dataset, &spec.name) {
            Some(foreign) if !is_native(&dataset.stored_index(foreign)).await? => {}
            _ => native.push(spec.clone()),
        }
    }
    Ok(native)
}

/// Whether another program has dropped an index. An overwrite removes the MemWAL index along with
/// all the others, and does not mean to drop them.
pub(super) fn is_dropped(dataset: &Dataset, name: &str) -> bool {
    let was_built = dataset.settings().is_some_and(|settings| settings.built.contains(name));
    dataset.has_mem_wal() && was_built && segments(dataset, name).next().is_none()
}

/// The edit that takes note of the indexes that other programs have added, replaced or dropped, and
/// removes the segments that no longer fit. It is empty if there are none.
pub(super) async fn follow(head: &Head) -> Result<Edit> {
    let (dataset, mut settings, mut edit) = (head.dataset(), head.settings().clone(), Edit::default());
    settings.indexes = head.schema.indexes().iter().filter(|spec| !is_dropped(dataset, &spec.name)).cloned().collect();

    for name in names(dataset) {
        let mut joins_foreign = true;
        let mut spec = settings.indexes.iter().find(|spec| spec.name == name).cloned();
        if let Some(foreign) = foreign_segment(dataset, name) {
            let foreign = dataset.stored_index(foreign);
            let is_rival = |new: &IndexSpec, old: &IndexSpec| old.name != name && old.rules_out(new.column, &new.kind);
            spec = spec_of(head, &foreign.metadata)
                .await?
                .filter(|new| !settings.indexes.iter().any(|old| is_rival(new, old)));
            let place = settings.indexes.iter().position(|old| old.name == name);
            let end = settings.indexes.len();
            settings.indexes.splice(place.map_or(end..end, |at| at..at + 1), spec.clone());
            joins_foreign = spec.is_some() && is_native(&foreign).await?;
            // A merge can slip a segment in between another program's reading an index and replacing it.
            for ours in segments(dataset, name).filter(|index| is_our_index(index.uuid)) {
                if !joins_foreign || spec_of(head, ours).await? != spec {
                    edit.removed_indexes.push(ours.uuid);
                }
            }
        }
        if spec.is_some() && joins_foreign {
            let is_searchable =
                |index: &&IndexMetadata| dataset.indexes().iter().any(|kept| kept.metadata.uuid == index.uuid);
            edit.removed_indexes
                .extend(segments(dataset, name).filter(|index| !is_searchable(index)).map(|index| index.uuid));
        }
    }
    edit.settings = (&settings != head.settings()).then_some(settings);
    Ok(edit)
}

/// The live index that would keep up a stored one.
async fn spec_of(head: &Head, index: &IndexMetadata) -> Result<Option<IndexSpec>> {
    let &[column] = index.fields.as_slice() else { return Ok(None) };
    if !head.schema.columns().contains(&column) || is_untrained(index) {
        return Ok(None);
    }
    let kind = kind_of(&head.dataset().stored_index(index)).await?;
    let kind = kind.filter(|kind| LiveIndex::new(kind, head.schema.field(column).data_type()).is_ok());
    Ok(kind.map(|kind| IndexSpec { name: index.name.clone(), column, kind }))
}

/// The indexes that lack some fragment.
pub(super) fn behind(head: &Head) -> Vec<String> {
    let dataset = head.dataset();
    let mut names = names(dataset);
    names.extend(head.native.iter().map(|spec| spec.name.as_str()));
    names.into_iter().filter(|name| !dataset.unindexed(name).is_empty()).map(String::from).collect()
}

/// Gives each index a segment for the fragments that it lacks. One that fails does not hold up the others.
///
/// A segment goes with its last fragment, so compaction keeps these few as well.
pub(super) async fn catch_up(base: &Base, progress: &Progress) -> Result<()> {
    let mut outcome = Ok(());
    for name in behind(&base.latest().await?) {
        let extended = extend(base, &name, progress).await;
        outcome = outcome.and(extended);
    }
    outcome
}

async fn extend(base: &Base, name: &str, progress: &Progress) -> Result<()> {
    let began = base.latest().await?;
    let missing = began.dataset().unindexed(name);
    let (store, rows) = (began.dataset().store(), began.segment.rows().in_fragments(|id| missing.contains(id)));
    if missing.is_empty() {
        return Ok(());
    }
    let _slot = progress.wait_for_slot(store.budget(), rows.count() as u64).await;
    progress.stage(&format!("indexing new rows for {name}"));
    let edit = match began.native.iter().find(|spec| spec.name == name) {
        Some(spec) => {
            let staging = Staging::default();
            let built = build(&began.segment, &began.schema, spec, &rows, &staging).await;
            Edit { added_indexes: vec![staging.finish(store, built).await?], ..Edit::default() }
        }
        None => stock_index::extend(began.dataset(), name).await?,
    };
    if commit(base, &began, &edit).await? {
        progress.add(|report| report.bytes_written += bytes(&edit.added_indexes));
    }
    Ok(())
}

/// Commits an edit that only adds and removes index segments, unless the table has changed under it
/// since `began`. Says whether it did.
pub(super) async fn commit(base: &Base, began: &Head, edit: &Edit) -> Result<bool> {
    let mut turn = base.turn().await?;
    for _ in 0..MAX_LOSSES {
        if edit.added_indexes.is_empty() || !still_fits(began, turn.head(), edit) {
            return Ok(false);
        }
        if turn.commit(began, edit).await? {
            return Ok(true);
        }
    }
    Err(contended(began.dataset()))
}

fn still_fits(began: &Head, head: &Head, edit: &Edit) -> bool {
    let (then, now) = (began.dataset(), head.dataset());
    let fits = |new: &IndexMetadata| {
        let covered = new.fragment_bitmap.clone().unwrap_or_default();
        let has_same_rows =
            |id| now.fragment(id).is_none_or(|now| then.fragment(id).is_some_and(|then| then.files == now.files));
        let overlaps = |other: &IndexMetadata| {
            let shared = other.fragment_bitmap.as_ref().map(|theirs| theirs & &covered);
            !edit.removed_indexes.contains(&other.uuid) && shared.is_none_or(|shared| !shared.is_empty())
        };
        is_same_index(began, head, &new.name)
            && covered.iter().all(has_same_rows)
            && !segments(now, &new.name).any(overlaps)
    };
    let is_listed = |id| now.listed_indexes().iter().any(|index| index.uuid == id);
    edit.added_indexes.iter().all(fits) && edit.removed_indexes.iter().copied().all(is_listed)
}

/// Whether a segment written for the index of this name at `began` may join it at `head`.
pub(super) fn is_same_index(began: &Head, head: &Head, name: &str) -> bool {
    let spec = |head: &Head| head.native.iter().find(|spec| spec.name == name).cloned();
    let model = |head: &Head| foreign_segment(head.dataset(), name).map(|index| index.uuid);
    spec(began) == spec(head) && (spec(head).is_some() || model(began) == model(head))
}
