//! Repairs a shard's manifests and log.
//!
//! A damaged object here is overwritten and not removed, since an empty slot would let a stalled writer in.

use std::collections::BTreeMap;
use std::sync::Arc;

use object_store::path::Path;

use super::Repair;
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, list_versions};
use crate::format::shard_manifest::{ListedGeneration, ShardManifest};
use crate::format::shard_paths::ShardPaths;
use crate::format::wal::{WalCodec, Writer};
use crate::runtime;
use crate::store::Created;

impl Repair<'_> {
    /// Says whether anything was changed. If the table steps back to `base`, which may lack generations that the
    /// shard has retired, `added` are the data files of the versions after it.
    pub(super) async fn shard(
        &self,
        base: &Dataset,
        paths: &ShardPaths,
        bucket: u32,
        added: Option<&[Path]>,
    ) -> Result<bool> {
        let steps_back = added.is_some();
        let (sound, damaged) = self.survey.shard_manifests(paths).await?;
        for (_, error) in &damaged {
            self.set_aside(error).await?;
        }
        let sound = sound.unwrap_or(ShardManifest::unclaimed(paths.id, Some(bucket)));
        let newest = damaged.iter().map(|(version, _)| *version).fold(sound.version(), u64::max);
        let (schema, id) = (Arc::new(base.table_schema()?), runtime::new_id());

        if steps_back && bucket == 0 && sound.sealed_for().is_some() {
            self.lost("any writes since the table was resharded, which a damaged version recorded".into());
        }

        // Each version that cannot be read may have been a claim, and this one is.
        let mut next = sound.next(id).renumbered(newest + 1);
        (sound.version()..=newest).for_each(|_| next.raise_epoch());
        let mut unlisted_below = if steps_back { sound.next_generation() } else { 0 };
        if newest > sound.version() {
            // Replaying entries that were flushed changes no key, so all that cleanup has left are replayed.
            let collected = self.last_collected(paths).await?;
            if collected > sound.flushed_position() {
                next.set_flushed_position(collected);
                unlisted_below = u64::MAX;
            }
            self.mended(format!("rebuilt the manifest of shard {bucket} from its files"));
            if schema.key().is_empty() {
                self.lost(format!("how far shard {bucket} was flushed, so its latest rows may be there twice"));
            }
        } else if sound.is_released() {
            next.release();
        }

        let merged = base.merged_generation(paths.id);
        let unmerged: Vec<_> = sound.generations().filter(|listed| listed.number > merged).collect();
        let mut wanted = self.stored_generations(paths, merged + 1..unlisted_below).await?;
        wanted.extend(unmerged.iter().map(|listed| (listed.number, listed.clone())));
        let mut generations = Vec::new();
        if let Some(added) = added {
            let gone: Vec<_> =
                (merged + 1..sound.next_generation()).filter(|gone| !wanted.contains_key(gone)).collect();
            generations = self.merged_generations(base, paths, &gone, added).await?;
            if let gone @ 1.. = gone.len() - generations.len() {
                self.lost(format!(
                    "any changes in {gone} generations of shard {bucket}, which damaged versions merged"
                ));
            }
        }
        for listed in wanted.values() {
            generations.extend(self.generation(base, paths, listed).await?);
        }
        generations.sort_by_key(|(listed, _)| listed.number);
        next.relist(&generations);

        let notes = self.survey.notes(paths, &next).await?;
        for (name, error) in &notes {
            self.set_aside(error).await?;
            next.note_files_mut().retain(|listed| listed.name != *name);
        }
        if !notes.is_empty() || next.flushed_position() > sound.flushed_position() {
            self.lost(format!(
                "some of what shard {bucket} knew of producers and deleted keys, so a batch that is sent again or \
                 late may be applied again"
            ));
        }

        let entries = self.survey.log(paths, &WalCodec::new(schema), next.flushed_position()).await?;
        if damaged.len() + notes.len() + entries.len() == 0 && !steps_back && next.generations().eq(unmerged) {
            return Ok(false);
        }
        if self.store().create(&paths.manifests.path(next.version()), next.encode()).await? != Created::Ours {
            return Err(Error::Unavailable(format!("another node is serving {}; stop it first", paths.root)));
        }
        for (version, _) in &damaged {
            self.store().put(&paths.manifests.path(*version), next.renumbered(*version).encode()).await?;
        }
        for (position, error) in &entries {
            self.set_aside(error).await?;
            self.store().put(&paths.wal.path(*position), Writer { epoch: next.epoch(), id }.fence()?).await?;
            match *position > next.flushed_position() {
                true => self.lost(format!("the writes in entry {position} of the log of shard {bucket}")),
                false => {
                    self.mended(format!("emptied entry {position} of the log of shard {bucket}, which was flushed"))
                }
            }
        }
        Ok(true)
    }

    /// The last position before the log's unbroken end.
    async fn last_collected(&self, paths: &ShardPaths) -> Result<u64> {
        let entries = self.survey.numbered(&paths.wal).await?;
        let last = entries.keys().last().copied().unwrap_or(0);
        Ok((0..=last).rev().find(|position| !entries.contains_key(position)).unwrap_or(0))
    }

    /// The generations with these numbers that were written to the end and are still there, listed or not.
    async fn stored_generations(
        &self,
        paths: &ShardPaths,
        numbers: std::ops::Range<u64>,
    ) -> Result<BTreeMap<u64, ListedGeneration>> {
        let mut found = BTreeMap::new();
        for root in self.store().folders(&paths.root).await? {
            let name = root.filename().unwrap_or_default().to_owned();
            if let Some(number) = ShardPaths::generation_number(&name).filter(|number| numbers.contains(number))
                && !list_versions(self.store(), &root).await?.is_empty()
            {
                found.insert(number, ListedGeneration { number, name });
            }
        }
        Ok(found)
    }
}
