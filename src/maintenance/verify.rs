//! Checks a table as it is stored, and changes nothing: every object's checksums, then its keys and indexes.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::format::Fragment;

use super::base::Base;
use super::survey::{Damage, Survey, judge, missing};
use super::{Progress, blobs, keys, repeats};
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::key_index;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::WalCodec;
use crate::index::{Bits, RowId, RowSet};
use crate::schema::TableSchema;
use crate::segment::{Segment, StoredSegment};

/// At most this many of a fragment's keys, evenly spread, are looked up in its key index. Each
/// lookup may read a page, and the index's checksum vouches for the rest.
const PROBED_KEYS: usize = 1 << 18;

/// Adds what it finds wrong to the report's problems. It fails only if the store does.
pub(super) async fn run(base: &Base, progress: &Progress) -> Result<()> {
    // Holding a segment keeps its files from being cleaned up.
    let generations: Vec<_> = base.shards.shards().iter().flat_map(|shard| shard.generations()).collect();
    let served = base.shards.base();
    let (dataset, budget) = (served.dataset(), served.dataset().store().budget());
    let _memory = budget.reserve(budget.job_bytes());
    let check = Check { survey: Survey::new(dataset.store(), progress) };

    if base.shards.leads() {
        progress.stage("checking the base table");
        check.note(check.dataset(dataset, &Arc::new(dataset.table_schema()?)).await)?;
    }
    for generation in &generations {
        progress.stage(&format!("checking {}", generation.segment.name()));
        check.note(check.dataset(generation.segment.dataset(), base.shards.schema()).await)?;
    }
    for segment in Vec::from_iter([&served].into_iter().chain(generations.iter().map(|it| &it.segment))) {
        check.note(blobs::verify(&check.survey.store, dataset.root(), segment, progress).await)?;
    }
    let mut ids = Vec::from_iter(base.shards.shards().iter().map(|shard| shard.id()));
    ids.extend(dataset.retired_shards().into_iter().map(|(_, id)| id).filter(|_| base.shards.leads()));
    for id in ids {
        progress.stage(&format!("checking the log of shard {id}"));
        check.note(check.shard(&ShardPaths::new(&dataset.mem_wal_root(), id), base.shards.schema()).await)?;
    }
    Ok(())
}

struct Check<'a> {
    survey: Survey<'a>,
}

impl Check<'_> {
    fn problem(&self, problem: String) {
        self.survey.progress.add(|report| report.problems.push(problem));
    }

    /// Turns damage into a problem.
    fn note(&self, outcome: Result<()>) -> Result<()> {
        judge(outcome).map(|outcome| outcome.unwrap_or_else(|damage| self.problem(damage.to_string())))
    }

    fn note_all<T>(&self, damage: &Damage<T>) {
        damage.iter().for_each(|(_, error)| self.problem(error.to_string()));
    }

    async fn dataset(&self, served: &Dataset, schema: &Arc<TableSchema>) -> Result<()> {
        let (newest, damage) = self.survey.versions(served.root()).await?;
        self.note_all(&damage);
        let stored = match newest {
            _ if damage.iter().any(|(version, _)| version.number == served.version()) => return Ok(()),
            // Another program may have committed, and pruned the served version, since the node last looked.
            Some(newest) => {
                newest.at(served.version()).await?.or((newest.version() > served.version()).then_some(newest))
            }
            None => None,
        };
        let dataset = Arc::new(stored.ok_or_else(|| missing(&served.manifest_path()))?);
        let damage = self.survey.files(&dataset).await?;
        self.note_all(&damage);
        // What follows would only find the same damage again.
        if !damage.is_empty() {
            return Ok(());
        }
        let segment = Arc::new(StoredSegment::open(dataset.root().to_string(), dataset.clone(), schema.clone()).await?);
        self.coverage(&segment, schema);
        if !schema.key().is_empty() {
            self.keys(&segment, schema).await?;
        }
        self.survey.progress.add(|report| report.rows_checked += segment.rows().count() as u64);
        Ok(())
    }

    /// Each fragment that has rows must be in exactly one segment of each index, once that is built.
    fn coverage(&self, segment: &StoredSegment, schema: &TableSchema) {
        let stored = segment.dataset().indexes();
        let kept_up = schema.indexes().iter().map(|spec| &spec.name);
        let names: BTreeSet<_> = kept_up.chain(stored.iter().map(|index| &index.metadata.name)).collect();
        for name in names {
            let covering = |id| stored.iter().filter(|index| index.metadata.name == *name && index.covers(id)).count();
            let lacking = segment.rows().in_fragments(|id| covering(id) == 0).count();
            let repeated = segment.rows().in_fragments(|id| covering(id) > 1).count();
            if lacking > 0 && segment.dataset().settings().is_none_or(|settings| !settings.building.contains(name)) {
                self.problem(format!("index {name} lacks {lacking} rows of {}; compact adds them", segment.name()));
            }
            if repeated > 0 {
                self.problem(format!("index {name} has {repeated} rows of {} in several segments", segment.name()));
            }
        }
    }

    async fn keys(&self, segment: &Arc<StoredSegment>, schema: &TableSchema) -> Result<()> {
        let dataset = segment.dataset();
        // A generation's tombstones must be unique and indexed too, or a deleted key would come back.
        let mut undeleted = Vec::new();
        for fragment in dataset.fragments() {
            let rows = dataset.undeleted(fragment).await?;
            self.note(self.key_index(segment, schema, fragment, &rows).await)?;
            undeleted.push((fragment.id as u32, rows));
        }
        let repeats = repeats::among(segment, schema, &RowSet::from_fragments(undeleted), None, &|a, b| a > b).await?;
        if let Some(first) = repeats.iter().next() {
            let (count, name) = (repeats.count(), segment.name());
            self.problem(format!("{count} rows of {name} have the key of a later row, such as {}", place(first)));
        }
        Ok(())
    }

    async fn key_index(
        &self,
        segment: &Arc<StoredSegment>,
        schema: &TableSchema,
        fragment: &Fragment,
        rows: &Bits,
    ) -> Result<()> {
        let probed: Bits = rows.iter().step_by(rows.count().div_ceil(PROBED_KEYS).max(1)).collect();
        let mut chunks =
            keys::scan_keys(segment, schema, RowSet::from_fragments([(fragment.id as u32, Arc::new(probed))]));
        while let Some((rows, keys)) = chunks.try_next().await? {
            let (folder, mut is_listed) = (segment.dataset().key_index(fragment), vec![false; rows.len()]);
            let found = &mut |key: usize, offset| is_listed[key] |= rows[key].offset() == offset;
            key_index::find(&self.survey.store, &folder, schema.key().len(), &keys, found).await?;
            if let Some(key) = is_listed.iter().position(|is_listed| !is_listed) {
                return Err(Error::damaged(folder, format!("it lacks the key of {}", place(rows[key]))));
            }
        }
        Ok(())
    }

    async fn shard(&self, paths: &ShardPaths, schema: &Arc<TableSchema>) -> Result<()> {
        let (newest, damage) = self.survey.shard_manifests(paths).await?;
        self.note_all(&damage);
        match newest {
            Some(newest) if damage.iter().all(|(version, _)| *version < newest.version()) => {
                let flushed = newest.flushed_position();
                let mut notes = self.survey.notes(paths, &newest).await?;
                let mut entries = self.survey.log(paths, &WalCodec::new(schema.clone()), flushed).await?;
                // What a flush has made needless meanwhile may be gone.
                let now = self.survey.shard_manifests(paths).await?.0.unwrap_or(newest);
                notes.retain(|(name, _)| now.note_files().iter().any(|listed| listed.name == *name));
                entries.retain(|(position, _)| !(flushed + 1..=now.flushed_position()).contains(position));
                self.note_all(&notes);
                self.note_all(&entries);
            }
            None if damage.is_empty() => return Err(missing(&paths.manifests.folder)),
            // Without the newest manifest, nothing says which other objects should be there.
            _ => {}
        }
        Ok(())
    }
}

fn place(row: RowId) -> String {
    format!("row {} of fragment {}", row.offset(), row.fragment())
}
