//! Commits a change to the base table on exactly the version that it was worked out for.

use std::collections::BTreeSet;
use std::sync::Arc;

use lance_core::datatypes::Schema;
use lance_table::feature_flags::{FLAG_COVERED_INDEX_METADATA, FLAG_DISABLE_TRANSACTION_FILE, apply_feature_flags};
use lance_table::format::pb::transaction::{self, Operation};
use lance_table::format::{Fragment, IndexMetadata, Manifest, pb};
use lance_table::system_index::is_system_index;
use lance_table::system_index::mem_wal::MEM_WAL_INDEX_NAME;
use roaring::RoaringBitmap;
use uuid::Uuid;

use super::settings::CONFIG_KEY;
use super::support::allow_managed_blobs;
use super::{Dataset, ManifestFile, MemWal, Settings, State, uncovered};
use crate::error::{Error, Result};
use crate::schema::FieldId;

/// The difference between one version and the next. Its files are durable already.
#[derive(Debug, Clone, Default)]
pub struct Edit {
    /// New fragments, under ids that were reserved or that start at `Dataset::next_fragment_id`.
    pub added: Vec<Fragment>,
    /// Fragments that have a new deletion file, or other data files.
    pub updated: Vec<Fragment>,
    /// The fields that have new values in `updated`, which their indexes therefore cover no longer.
    pub filled: Vec<FieldId>,
    /// The version that this one is to be a copy of.
    pub restored: Option<u64>,
    pub removed: Vec<u32>,
    /// Whether `added` holds just the rows of `removed`.
    pub is_rewrite: bool,
    pub added_indexes: Vec<IndexMetadata>,
    /// A segment that is left with no fragment goes without being named here.
    pub removed_indexes: Vec<Uuid>,
    /// The last generation of each shard that the new version holds.
    pub merged: Vec<(Uuid, u64)>,
    /// How many fragment ids to set aside, from `Dataset::next_fragment_id` on.
    pub reserved: u32,
    pub settings: Option<Settings>,
    pub schema: Option<Schema>,
}

impl Dataset {
    /// Commits the next version, or returns `None` if this one is no longer the newest.
    ///
    /// A create-only put also succeeds in a slot that a cleanup has emptied, so nothing may be
    /// removed on the word of the result alone, only on that of `Dataset::latest`.
    pub async fn commit(&self, edit: &Edit) -> Result<Option<Self>> {
        self.commit_next(self.preview(edit)?).await
    }

    /// The version that `edit` would make. A job reads its new fragments through it, to index them.
    pub fn preview(&self, edit: &Edit) -> Result<Self> {
        self.check_supported()?;
        Self::new(&self.store, &self.root, self.naming, self.apply(edit)?)
    }

    fn apply(&self, edit: &Edit) -> Result<ManifestFile> {
        let settings = edit.settings.as_ref().or(self.settings());
        let mut settings = settings.ok_or_else(|| Error::internal(format!("{} is not adopted", self.root)))?.clone();
        let mut manifest = self.next_manifest(edit)?;
        let mut indexes = self.next_indexes(edit, &manifest.fragments);
        let names: BTreeSet<_> =
            indexes.iter().filter(|index| !is_system_index(index)).map(|index| index.name.clone()).collect();

        let mut mem_wal = self.mem_wal.clone().unwrap_or_else(MemWal::new);
        mem_wal.set_dir_id(&settings.dir_id);
        if settings.state == State::Served {
            mem_wal.route(settings.shard_by, settings.shards);
        }
        if let Some((shard, generation)) =
            edit.merged.iter().find(|(shard, last)| *last <= self.merged_generation(*shard))
        {
            return Err(Error::internal(format!("generation {generation} of shard {shard} is merged already")));
        }
        edit.marks().for_each(|mark| mem_wal.mark_merged(mark));
        let forgotten = self.retired().iter().filter(|old| settings.retired.iter().all(|kept| kept.id != old.id));
        forgotten.flat_map(|old| self.ids_of(old.sharding)).for_each(|shard| mem_wal.forget_merged(shard));
        let is_complete = |name: &&str| uncovered(&manifest.fragments, indexes.iter(), name).is_empty();
        let lost_rows = |name: &str| {
            edit.is_rewrite || !edit.filled.is_empty() || self.removed_indexes(edit).any(|index| index.name == name)
        };
        let complete: Vec<_> = names.iter().map(String::as_str).filter(is_complete).collect();
        mem_wal.credit(&complete, |name| names.contains(name) && !lost_rows(name));
        let mem_wal = mem_wal.entry(manifest.version);

        let refilled = indexes.iter().filter(|index| index.fields.iter().any(|field| edit.filled.contains(field)));
        settings.building.extend(refilled.map(|index| index.name.clone()));
        let exists = |name: &String| names.contains(name) || settings.indexes.iter().any(|spec| spec.name == *name);
        settings.building.retain(|name| exists(name) && !is_complete(&name.as_str()));
        settings.built = names;
        settings.streams.follow(self, edit)?;
        manifest.config.insert(CONFIG_KEY.into(), settings.to_json());
        let operation = self.operation(edit, &manifest, &mem_wal);
        indexes.push(mem_wal);

        let flags = self.manifest().writer_feature_flags;
        manifest.writer_feature_flags |= flags & FLAG_COVERED_INDEX_METADATA;
        allow_managed_blobs(&mut manifest);
        apply_feature_flags(&mut manifest, false, flags & FLAG_DISABLE_TRANSACTION_FILE != 0)?;
        Ok(ManifestFile::encode(manifest, indexes, operation))
    }

    fn next_manifest(&self, edit: &Edit) -> Result<Manifest> {
        let kept = self.fragments().iter().filter(|fragment| !edit.removed.contains(&(fragment.id as u32)));
        let kept = kept.map(|old| edit.updated.iter().find(|new| new.id == old.id).unwrap_or(old));
        let mut fragments: Vec<_> = kept.chain(&edit.added).cloned().collect();
        fragments.sort_by_key(|fragment| fragment.id);
        if let Some(pair) = fragments.windows(2).find(|pair| pair[0].id == pair[1].id) {
            return Err(Error::internal(format!("{} has a fragment {} already", self.root, pair[0].id)));
        }
        let schema = edit.schema.as_ref().unwrap_or(&self.manifest().schema).clone();
        let mut manifest = Manifest::new_from_previous(self.manifest(), schema, Arc::new(fragments));
        manifest.max_fragment_id = (self.next_fragment_id() + edit.reserved).checked_sub(1);
        manifest.update_max_fragment_id();
        self.retire_field_ids(&mut manifest);
        Ok(manifest)
    }

    /// By default Lance gives a new column the id after the highest in use, which may be a dropped column's,
    /// and old WAL entries would then put that one's values in it. Its high-water mark rules that out. It is
    /// set only once it is needed, since writers from before Lance 14 refuse a table that has it.
    fn retire_field_ids(&self, next: &mut Manifest) {
        let recorded = self.settings().into_iter().flat_map(|settings| &settings.columns).map(|column| column.id);
        let highest = recorded.chain(self.manifest().schema.max_field_id()).max();
        if highest > next.schema.max_field_id() {
            next.max_allocated_field_id = highest.max(Some(self.manifest().max_field_id()));
        }
        next.update_max_field_id();
    }

    /// The index list without the MemWAL index.
    fn next_indexes(&self, edit: &Edit, fragments: &[Fragment]) -> Vec<IndexMetadata> {
        let is_kept =
            |index: &&IndexMetadata| index.name != MEM_WAL_INDEX_NAME && !edit.removed_indexes.contains(&index.uuid);
        let stamp = |index: &IndexMetadata| IndexMetadata { dataset_version: self.version() + 1, ..index.clone() };
        let uncover = |index: &IndexMetadata| {
            let mut index = index.clone();
            if index.fields.iter().any(|field| edit.filled.contains(field))
                && let Some(covered) = &mut index.fragment_bitmap
            {
                *covered -= RoaringBitmap::from_iter(edit.updated.iter().map(|fragment| fragment.id as u32));
            }
            index
        };
        let all = self.listed_indexes().iter().filter(is_kept).map(uncover).chain(edit.added_indexes.iter().map(stamp));
        let live = fragments.iter().map(|fragment| fragment.id as u32).collect();
        let (mut indexes, spent): (Vec<_>, Vec<_>) = all.partition(|index| {
            is_system_index(index) || index.fragment_bitmap.as_ref().is_none_or(|covered| !covered.is_disjoint(&live))
        });
        // To Lance, an index with no segment at all does not exist.
        for index in spent.into_iter().rev() {
            if !indexes.iter().any(|kept| kept.name == index.name) {
                indexes.push(index);
            }
        }
        indexes
    }

    fn removed_indexes<'a>(&'a self, edit: &'a Edit) -> impl Iterator<Item = &'a IndexMetadata> {
        self.listed_indexes().iter().filter(|index| edit.removed_indexes.contains(&index.uuid))
    }

    /// A stock writer that loses the race for this version reads the operation to decide whether it
    /// may rebase. Lance allows one, so this is the one that says most about what moved.
    fn operation(&self, edit: &Edit, manifest: &Manifest, mem_wal: &IndexMetadata) -> Operation {
        let messages = |fragments: &[Fragment]| fragments.iter().map(Into::into).collect();
        if let Some(version) = edit.restored {
            Operation::Restore(transaction::Restore { version })
        } else if edit.schema.is_some() && !edit.filled.is_empty() {
            let pb::Manifest { fragments, fields: schema, schema_metadata, .. } = manifest.into();
            Operation::Merge(transaction::Merge { fragments, schema, schema_metadata, preserves_nullability: false })
        } else if edit.schema.is_some() {
            let schema = pb::Manifest::from(manifest).fields;
            Operation::Project(transaction::Project { schema, preserves_nullability: false })
        } else if edit.is_rewrite {
            let old_fragments = edit.removed.iter().filter_map(|&id| self.fragment(id)).map(Into::into).collect();
            let group = transaction::rewrite::RewriteGroup { old_fragments, new_fragments: messages(&edit.added) };
            Operation::Rewrite(transaction::Rewrite { groups: vec![group], ..Default::default() })
        } else if edit.added.len() + edit.updated.len() + edit.removed.len() + edit.merged.len() > 0 {
            use transaction::UpdateMode::{RewriteColumns, RewriteRows};
            Operation::Update(transaction::Update {
                fields_modified: edit.filled.iter().map(|&id| id as u32).collect(),
                update_mode: if edit.filled.is_empty() { RewriteRows } else { RewriteColumns }.into(),
                removed_fragment_ids: edit.removed.iter().map(|&id| id.into()).collect(),
                updated_fragments: messages(&edit.updated),
                new_fragments: messages(&edit.added),
                compacted_sstables: edit.marks().collect(),
                ..Default::default()
            })
        } else if edit.added_indexes.len() + edit.removed_indexes.len() > 0 || self.mem_wal.is_none() {
            let new = edit.added_indexes.iter().chain(self.mem_wal.is_none().then_some(mem_wal));
            Operation::CreateIndex(transaction::CreateIndex {
                new_indices: new.map(Into::into).collect(),
                removed_indices: self.removed_indexes(edit).map(Into::into).collect(),
            })
        } else if edit.reserved > 0 {
            Operation::ReserveFragments(transaction::ReserveFragments { num_fragments: edit.reserved })
        } else {
            let entry =
                transaction::UpdateMapEntry { key: CONFIG_KEY.into(), value: manifest.config.get(CONFIG_KEY).cloned() };
            let updates = transaction::UpdateMap { update_entries: vec![entry], replace: false };
            Operation::UpdateConfig(transaction::UpdateConfig { config_updates: Some(updates), ..Default::default() })
        }
    }
}

impl Edit {
    fn marks(&self) -> impl Iterator<Item = pb::CompactedSsTable> {
        self.merged.iter().map(|(shard, last)| pb::CompactedSsTable { shard_id: Some(shard.into()), generation: *last })
    }
}
