//! Makes a damaged table whole again, at the cost of what only the damaged objects held.
//!
//! It runs while the table is closed, and needs nothing of it to open. Each damaged object is copied
//! aside before anything is changed, and each change is one put, so a repair that is cut short can be run again.

mod base;
mod generation;
mod salvage;
mod shard;

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::json::LineDelimitedWriter;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::Progress;
use super::survey::{Damage, Survey};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, State, Version, layout};
use crate::format::shard_paths::ShardPaths;
use crate::runtime;
use crate::segment::StoredSegment;
use crate::store::Store;

/// `served` is the base table as the node last held it, if it was open. Memory may still have what the store has lost.
pub async fn repair(store: &Store, root: &Path, served: Option<&StoredSegment>, progress: &Progress) -> Result<()> {
    let _memory = store.budget().reserve(store.budget().job_bytes());
    let aside = root.clone().join(layout::DAMAGED).join(runtime::now().format("%Y%m%dT%H%M%S%.3fZ").to_string());
    let repair = Repair { survey: Survey::new(store, progress), root: root.clone(), aside };

    progress.stage("checking the table's versions");
    let (mut base, mut damaged) = repair.survey.versions(root).await?;
    if let Some(served) = served.map(StoredSegment::dataset)
        && let Some((_, error)) = damaged.iter().find(|(version, _)| version.number == served.version())
    {
        repair.set_aside(error).await?;
        served.store_again().await?;
        repair.mended(format!("wrote version {} again from memory", served.version()));
        (base, damaged) = repair.survey.versions(root).await?;
    }
    let base = match (base, damaged.last()) {
        (Some(base), _) if base.state() == Some(State::Served) => base,
        (_, Some((_, error))) => {
            return Err(Error::Invalid(format!("{error}; no sound version is left to go back to")));
        }
        (_, None) => return Err(Error::NotFound(format!("{root} is not a table of Pennon's"))),
    };

    // The shards go first: they must list the generations that the damaged versions merged before those versions go.
    let steps_back = damaged.last().is_some_and(|(version, _)| version.number > base.version());
    let mut breaks_feed = steps_back;
    let added = repair.added_files(&base, &damaged).await?;
    for (bucket, id) in (0..).zip(base.shard_ids()) {
        progress.stage(&format!("checking shard {bucket}"));
        let paths = ShardPaths::new(&base.mem_wal_root(), id);
        breaks_feed |= repair.shard(&base, &paths, bucket, steps_back.then_some(&added)).await?;
    }
    for (bucket, id) in base.retired_shards() {
        breaks_feed |= repair.shard(&base, &ShardPaths::new(&base.mem_wal_root(), id), bucket, None).await?;
    }
    repair.remove_versions(&base, damaged).await?;
    progress.stage("checking the base table");
    let outcome = repair.base(&base, served, breaks_feed).await;
    store.cache().forget(|path| path.prefix_matches(root));
    outcome
}

struct Repair<'a> {
    survey: Survey<'a>,
    root: Path,
    /// This repair's folder for damaged objects.
    aside: Path,
}

impl Repair<'_> {
    fn store(&self) -> &Store {
        &self.survey.store
    }

    fn mended(&self, what: String) {
        self.survey.progress.add(|report| report.repairs.push(what));
    }

    fn lost(&self, what: String) {
        tracing::warn!(folder = %self.root, "a repair has lost {what}");
        self.survey.progress.add(|report| report.losses.push(what));
    }

    /// Reports damage, and keeps a copy of its object.
    async fn set_aside(&self, damage: &Error) -> Result<()> {
        self.survey.progress.add(|report| report.problems.push(damage.to_string()));
        let Error::Damaged { object, .. } = damage else { return Ok(()) };
        self.keep(&Path::parse(object).map_err(Error::internal)?).await
    }

    async fn keep(&self, object: &Path) -> Result<()> {
        let copy = object.prefix_match(&self.root).into_iter().flatten().fold(self.aside.clone(), Path::join);
        match self.store().objects().copy(object, &copy).await {
            Ok(()) => self.survey.progress.add(|report| report.set_aside = self.aside.to_string()),
            Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    /// Reports lost rows, and stores those of their keys that are known, so that the rows can be sent again.
    async fn lost_rows(&self, rows: usize, of: &str, keys: &[RecordBatch], consequence: &str) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        let (known, mut lines) = (keys.iter().map(RecordBatch::num_rows).sum::<usize>(), Vec::new());
        let mut what = format!("{rows} rows of {of}{consequence}");
        if known > 0 {
            let path = self.aside.clone().join(format!("keys of {of}.jsonl").replace(' ', "-"));
            LineDelimitedWriter::new(&mut lines).write_batches(&keys.iter().collect::<Vec<_>>())?;
            self.store().put(&path, lines).await?;
            what += &format!("; {known} of their keys are in {path}");
        }
        self.survey.progress.add(|report| report.rows_lost += rows as u64);
        self.lost(what);
        Ok(())
    }

    async fn remove_versions(&self, base: &Dataset, damaged: Damage<Version>) -> Result<()> {
        for (version, error) in &damaged {
            self.set_aside(error).await?;
            if version.number < base.version() {
                self.lost(format!("the old version {}, which no row depends on", version.number));
                continue;
            }
            self.lost(format!(
                "version {}: the table is back at version {}, without any later change of columns, indexes or \
                 settings, and without what other programs committed since",
                version.number,
                base.version()
            ));
        }
        base.remove_versions(damaged.into_iter().map(|(version, _)| version).collect()).await.map(drop)
    }

    /// The data files that only the damaged versions after `base` name, in the order in which they were added.
    /// Their names can still be found in those bytes. Cleanup will remove the files, so they are kept too.
    async fn added_files(&self, base: &Dataset, damaged: &Damage<Version>) -> Result<Vec<Path>> {
        let mut manifests = Vec::new();
        for (version, _) in damaged.iter().filter(|(version, _)| version.number > base.version()) {
            manifests.extend(self.store().get(&version.object.location).await?.unwrap_or_default());
        }
        let mut added = BTreeMap::new();
        for object in self.store().list(&self.root.clone().join(layout::DATA)).await? {
            let name = object.location.filename().unwrap_or_default();
            if let Some(place) = memchr::memmem::find(&manifests, name.as_bytes())
                && !base.fragments().iter().any(|old| old.files.iter().any(|file| file.path == name))
            {
                self.keep(&object.location).await?;
                added.insert(place, object.location);
            }
        }
        Ok(added.into_values().collect())
    }
}
