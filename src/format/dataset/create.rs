//! The first version of a dataset.

use std::sync::Arc;

use lance_core::datatypes::Schema;
use lance_file::version::stable_file_version;
use lance_table::feature_flags::apply_feature_flags;
use lance_table::format::{DataStorageFormat, Fragment, IndexMetadata, Manifest, pb};
use lance_table::io::commit::ManifestNamingScheme;
use object_store::path::Path;

use super::settings::CONFIG_KEY;
use super::support::allow_managed_blobs;
use super::{Dataset, MAX_SHARDS, ManifestFile, MemWal, Settings, State, purge};
use crate::error::{Error, Result};
use crate::format::file::FileVersion;
use crate::schema::TableSchema;
use crate::store::{Created, Store};

impl Dataset {
    /// Commits the first version of an empty table, with its MemWAL index, sharding spec and Pennon's settings.
    pub async fn create(store: &Store, root: &Path, schema: &TableSchema, settings: Settings) -> Result<Self> {
        Self::check_shards(schema, settings.shards)?;
        Self::make_way(store, root).await?;
        let file = empty_table(schema, settings, purge::last_version(store, root).await? + 1)?;
        Self::commit_first(store, root, file).await
    }

    /// As `commit`, but the next version is the first of another table, which has nothing of this one.
    pub async fn overwrite(&self, schema: &TableSchema, settings: Settings) -> Result<Option<Self>> {
        let file = empty_table(schema, Settings { state: State::Overwriting, ..settings }, self.version() + 1)?;
        self.commit_next(Self::new(&self.store, &self.root, self.naming, file)?).await
    }

    /// Fails if a table is at `root`, unless it is one whose purge was cut short, which this finishes.
    pub async fn make_way(store: &Store, root: &Path) -> Result<()> {
        if let Some(old) = Self::latest(store, root).await? {
            if old.state() != Some(State::Purging) {
                return Err(exists(root));
            }
            old.purge().await?;
        }
        Ok(())
    }

    pub fn check_shards(schema: &TableSchema, shards: u32) -> Result<()> {
        if !(1..=MAX_SHARDS).contains(&shards) {
            return Err(Error::Invalid(format!("a table has 1 to {MAX_SHARDS} shards, not {shards}")));
        }
        if shards > 1 && schema.key().is_empty() {
            return Err(Error::invalid("a table with no key has one shard, since rows are routed by key"));
        }
        Ok(())
    }

    /// Commits the only version of a generation, whose files are written.
    pub(in crate::format) async fn create_generation(
        store: &Store,
        root: &Path,
        schema: Schema,
        version: FileVersion,
        fragment: Fragment,
        indexes: Vec<IndexMetadata>,
    ) -> Result<Self> {
        Self::commit_first(store, root, encode_first(first_manifest(schema, vec![fragment], version), indexes)?).await
    }

    async fn commit_first(store: &Store, root: &Path, file: ManifestFile) -> Result<Self> {
        Self::new(store, root, ManifestNamingScheme::V2, file)?.publish().await?.ok_or_else(|| exists(root))
    }

    pub(super) async fn commit_next(&self, next: Self) -> Result<Option<Self>> {
        if self.is_latest().await? { next.publish().await } else { Ok(None) }
    }

    /// Stores this version's manifest, unless another has its number.
    async fn publish(self) -> Result<Option<Self>> {
        let created = self.store.create(&self.manifest_path(), self.file.bytes.clone()).await?;
        Ok((created == Created::Ours).then_some(self))
    }
}

fn empty_table(schema: &TableSchema, mut settings: Settings, version: u64) -> Result<ManifestFile> {
    let mut manifest = first_manifest(schema.lance().as_ref().clone(), Vec::new(), stable_file_version());
    manifest.version = version;
    settings.streams.feed.iter_mut().for_each(|feed| feed.seen = version);
    manifest.config.insert(CONFIG_KEY.into(), settings.to_json());
    let mut mem_wal = MemWal::new();
    mem_wal.route(settings.shard_by, settings.shards);
    encode_first(manifest, vec![mem_wal.entry(version)])
}

fn encode_first(mut manifest: Manifest, indexes: Vec<IndexMetadata>) -> Result<ManifestFile> {
    manifest.update_max_fragment_id();
    allow_managed_blobs(&mut manifest);
    apply_feature_flags(&mut manifest, false, false)?;
    let message = pb::Manifest::from(&manifest);
    let operation = pb::transaction::Operation::Overwrite(pb::transaction::Overwrite {
        fragments: message.fragments,
        schema: message.fields,
        schema_metadata: message.schema_metadata,
        config_upsert_values: message.config,
        initial_bases: Vec::new(),
    });
    Ok(ManifestFile::encode(manifest, indexes, operation))
}

fn first_manifest(schema: Schema, fragments: Vec<Fragment>, version: FileVersion) -> Manifest {
    Manifest::new(schema, Arc::new(fragments), DataStorageFormat::new(version), Default::default())
}

fn exists(root: &Path) -> Error {
    Error::AlreadyExists(format!("there is a Lance table at {root} already"))
}
