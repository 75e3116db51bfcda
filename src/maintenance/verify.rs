//! Checks a table as it is stored, and changes nothing.
//!
//! It reads through a cache of its own, since the node's would hide what has happened to a file since.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::format::{Fragment, IndexMetadata};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt};

use super::base::Base;
use super::{Progress, keys, repeats};
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, layout};
use crate::format::file::{self, data_path};
use crate::format::key_index;
use crate::format::shard_manifest::ShardManifest;
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::WalCodec;
use crate::index::{Bits, RowId, RowSet};
use crate::schema::TableSchema;
use crate::segment::{Segment, StoredSegment};
use crate::store::Store;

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
    let store = Store::new(dataset.store().objects().clone(), Budget::new(budget.job_bytes()));
    let check = Check { store, progress };

    progress.stage("checking the base table");
    check.note(check.dataset(dataset, &Arc::new(dataset.table_schema()?)).await)?;
    for generation in &generations {
        progress.stage(&format!("checking {}", generation.segment.name()));
        check.note(check.dataset(generation.segment.dataset(), base.shards.schema()).await)?;
    }
    for shard in base.shards.shards() {
        progress.stage(&format!("checking the log of shard {}", shard.id()));
        check.note(check.log(&ShardPaths::new(&dataset.mem_wal_root(), shard.id()), base.shards.schema()).await)?;
    }
    Ok(())
}

struct Check<'a> {
    store: Store,
    progress: &'a Progress,
}

impl Check<'_> {
    fn problem(&self, problem: String) {
        self.progress.add(|report| report.problems.push(problem));
    }

    /// Turns damage into a problem, and says whether there was none.
    fn note(&self, outcome: Result<()>) -> Result<bool> {
        match outcome {
            Err(damage @ Error::Damaged { .. }) => self.problem(damage.to_string()),
            other => return other.map(|()| true),
        }
        Ok(false)
    }

    async fn dataset(&self, served: &Dataset, schema: &Arc<TableSchema>) -> Result<()> {
        let stored = match Dataset::latest(&self.store, served.root()).await? {
            Some(latest) => latest.at(served.version()).await?,
            None => None,
        };
        let dataset = Arc::new(stored.ok_or_else(|| missing(&served.manifest_path()))?);
        let (mut is_sound, mut unchecked) = (true, Vec::new());
        for fragment in dataset.fragments() {
            for data in &fragment.files {
                let size = data.file_size_bytes.get().map(u64::from);
                let checked = self.lance_file(&data_path(dataset.root(), data), size).await;
                unchecked.extend(matches!(checked, Ok(false)).then_some(fragment.id as u32));
                is_sound &= self.note(checked.map(drop))?;
            }
            is_sound &= self.note(dataset.verify_deletions(fragment).await)?;
            for name in keys::KEY_INDEX_FILES.iter().filter(|_| !schema.key().is_empty()) {
                is_sound &=
                    self.note(self.lance_file(&dataset.key_index(fragment).join(*name), None).await.map(drop))?;
            }
        }
        for index in dataset.listed_indexes() {
            self.index_files(&dataset, index).await?;
        }
        // What follows would only find the same damage again.
        if !is_sound {
            return Ok(());
        }
        let segment = Arc::new(StoredSegment::open(dataset.root().to_string(), dataset.clone(), schema.clone()).await?);
        self.coverage(&segment, schema);
        // Where there is no checksum, the best evidence is that the rows can be decoded.
        let mut chunks =
            segment.scan_once(segment.rows().in_fragments(|id| unchecked.contains(&id)), schema.columns().to_vec());
        while chunks.try_next().await?.is_some() {}
        if !schema.key().is_empty() {
            self.keys(&segment, schema).await?;
        }
        self.progress.add(|report| report.rows_checked += segment.rows().count() as u64);
        Ok(())
    }

    async fn object(&self, path: &Path, listed_bytes: Option<u64>) -> Result<ObjectMeta> {
        match (self.store.objects().head(path).await, listed_bytes) {
            (Err(object_store::Error::NotFound { .. }), _) => Err(missing(path)),
            (Ok(found), Some(listed)) if found.size != listed => {
                Err(Error::damaged(path, format!("it has {} bytes, and the manifest says {listed}", found.size)))
            }
            (found, _) => Ok(found?),
        }
    }

    /// Says whether the file has a checksum.
    async fn lance_file(&self, path: &Path, listed_bytes: Option<u64>) -> Result<bool> {
        let bytes = self.object(path, listed_bytes).await?.size;
        if bytes == 0 {
            return Err(Error::damaged(path, "it is empty"));
        }
        let has_checksum = file::verify(&self.store, path).await?;
        self.progress.add(|report| report.bytes_checked += bytes);
        Ok(has_checksum)
    }

    /// Another program's index may have files of any kind, so only their sizes are checked.
    async fn index_files(&self, dataset: &Dataset, index: &IndexMetadata) -> Result<()> {
        let folder = layout::index_folder(dataset.root(), index.uuid);
        for listed in index.files.iter().flatten() {
            let (path, bytes) = (listed.path.split('/').fold(folder.clone(), Path::join), Some(listed.size_bytes));
            self.note(match layout::is_our_index(index.uuid) {
                true => self.lance_file(&path, bytes).await.map(drop),
                false => self.object(&path, bytes).await.map(drop),
            })?;
        }
        Ok(())
    }

    /// Each fragment that has rows must be in exactly one segment of each index.
    fn coverage(&self, segment: &StoredSegment, schema: &TableSchema) {
        let stored = segment.dataset().indexes();
        let kept_up = schema.indexes().iter().map(|spec| &spec.name);
        let names: BTreeSet<_> = kept_up.chain(stored.iter().map(|index| &index.metadata.name)).collect();
        for name in names {
            let covering = |id| stored.iter().filter(|index| index.metadata.name == *name && index.covers(id)).count();
            let lacking = segment.rows().in_fragments(|id| covering(id) == 0).count();
            let repeated = segment.rows().in_fragments(|id| covering(id) > 1).count();
            if lacking > 0 {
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
            key_index::find(&self.store, &folder, schema.key().len(), &keys, found).await?;
            if let Some(key) = is_listed.iter().position(|is_listed| !is_listed) {
                return Err(Error::damaged(folder, format!("it lacks the key of {}", place(rows[key]))));
            }
        }
        Ok(())
    }

    /// The newest manifest, and the entries that a restart would replay. One that a flush has just made
    /// needless may vanish meanwhile.
    async fn log(&self, paths: &ShardPaths, schema: &Arc<TableSchema>) -> Result<()> {
        let manifests = self.store.list(&paths.manifests.folder).await?;
        let newest = manifests.iter().filter_map(|object| paths.manifests.number(&object.location)).max();
        let newest = newest.ok_or_else(|| missing(&paths.manifests.folder))?;
        let path = paths.manifests.path(newest);
        let Some(bytes) = self.store.get(&path).await? else { return Ok(()) };
        let flushed = ShardManifest::decode(&bytes, &path, newest)?.flushed_position();

        let (codec, mut entries) = (WalCodec::new(schema.clone()), self.store.list(&paths.wal.folder).await?);
        entries.retain(|entry| paths.wal.number(&entry.location).is_some_and(|position| position > flushed));
        for entry in entries {
            if let Some(bytes) = self.store.get(&entry.location).await? {
                self.progress.add(|report| report.bytes_checked += entry.size);
                self.note(codec.decode(bytes, &entry.location).map(drop))?;
            }
        }
        Ok(())
    }
}

fn missing(path: &Path) -> Error {
    Error::damaged(path, "it is missing")
}

fn place(row: RowId) -> String {
    format!("row {} of fragment {}", row.offset(), row.fragment())
}
