//! Lance's MemWAL index, the manifest entry that says how rows are routed and which generations are merged.

use std::sync::Arc;

use anyhow::Context;
use lance_table::format::{IndexMetadata, pb};
use lance_table::system_index::mem_wal::MEM_WAL_INDEX_NAME;
use prost::Message;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use uuid::Uuid;

use crate::runtime;
use crate::schema::FieldId;

/// The most buckets that Lance allows.
pub const MAX_SHARDS: u32 = 1024;

const DETAILS_TYPE: &str = "/lance.table.MemWalIndexDetails";
const DIR_ID_FIELD: u32 = 13;

/// What Lance 15 adds to `MemWalIndexDetails`.
#[derive(Clone, Message)]
struct Added {
    #[prost(string, tag = "13")]
    dir_id: String,
}

#[derive(Debug, Clone)]
pub(super) struct MemWal {
    details: pb::MemWalIndexDetails,
    added: Added,
    /// The fields of later versions still, as stored.
    unknown: Vec<u8>,
}

impl MemWal {
    pub fn new() -> Self {
        let details = pb::MemWalIndexDetails { maintain_all_indexes: Some(true), ..Default::default() };
        Self { details, added: Added::default(), unknown: Vec::new() }
    }

    pub fn find(indexes: &[IndexMetadata]) -> anyhow::Result<Option<Self>> {
        let Some(index) = indexes.iter().find(|index| index.name == MEM_WAL_INDEX_NAME) else { return Ok(None) };
        let stored = index.index_details.as_ref().context("its MemWAL index has no details")?.value.as_slice();
        let (mut rest, mut unknown) = (stored, Vec::new());
        while !rest.is_empty() {
            let field = rest;
            let (number, wire_type) = decode_key(&mut rest)?;
            skip_field(wire_type, number, &mut rest, DecodeContext::default())?;
            if number > DIR_ID_FIELD {
                unknown.extend(&field[..field.len() - rest.len()]);
            }
        }
        Ok(Some(Self { details: Message::decode(stored)?, added: Message::decode(stored)?, unknown }))
    }

    /// Lance caches the details by the entry's id, so each entry has a new one.
    pub fn entry(&self, version: u64) -> IndexMetadata {
        let value = [self.details.encode_to_vec(), self.added.encode_to_vec(), self.unknown.clone()].concat();
        IndexMetadata {
            uuid: runtime::new_id(),
            fields: Vec::new(),
            covering_fields: Vec::new(),
            name: MEM_WAL_INDEX_NAME.into(),
            dataset_version: version,
            fragment_bitmap: None,
            index_details: Some(Arc::new(prost_types::Any { type_url: DETAILS_TYPE.into(), value })),
            index_version: 0,
            created_at: Some(runtime::now()),
            base_id: None,
            files: None,
        }
    }

    pub fn dir_id(&self) -> &str {
        &self.added.dir_id
    }

    pub fn set_dir_id(&mut self, dir_id: &str) {
        self.added.dir_id = dir_id.into();
    }

    /// Routes rows by the bucket of a key column.
    pub fn route(&mut self, column: Option<FieldId>, shards: u32) {
        let mut field = pb::ShardingField {
            field_id: "bucket".into(),
            transform: Some("unsharded".into()),
            result_type: "int32".into(),
            ..Default::default()
        };
        if shards > 1 {
            field.transform = Some("bucket".into());
            field.source_ids.extend(column);
            field.parameters.insert("num_buckets".into(), shards.to_string());
        }
        self.details.num_shards = shards;
        self.details.sharding_specs = vec![pb::ShardingSpec { spec_id: 1, fields: vec![field] }];
    }

    pub fn bucketing(&self) -> Option<(FieldId, u32)> {
        let field = self.details.sharding_specs.first()?.fields.first()?;
        Some((*field.source_ids.first()?, field.parameters.get("num_buckets")?.parse().ok()?))
    }

    pub fn merged_generation(&self, shard: Uuid) -> u64 {
        let shard = Some((&shard).into());
        self.details.compacted_sstables.iter().find(|mark| mark.shard_id == shard).map_or(0, |mark| mark.generation)
    }

    pub fn mark_merged(&mut self, mark: pb::CompactedSsTable) {
        self.details.compacted_sstables.retain(|old| old.shard_id != mark.shard_id);
        self.details.compacted_sstables.push(mark);
    }

    pub fn forget_merged(&mut self, shard: Uuid) {
        let shard = Some((&shard).into());
        self.details.compacted_sstables.retain(|mark| mark.shard_id != shard);
    }

    /// An index that covers every fragment holds every merged generation. Any other keeps the
    /// progress that it had, if `kept` says that it lost no rows, and else has none, which means behind.
    pub fn credit(&mut self, complete: &[&str], kept: impl Fn(&str) -> bool) {
        let details = &mut self.details;
        details.index_catchup.retain(|old| kept(&old.index_name) && !complete.contains(&old.index_name.as_str()));
        if !details.compacted_sstables.is_empty() {
            details.index_catchup.extend(complete.iter().map(|&name| pb::IndexCatchupProgress {
                index_name: name.into(),
                caught_up_generations: details.compacted_sstables.clone(),
            }));
        }
        details.index_catchup.sort_by(|a, b| a.index_name.cmp(&b.index_name));
    }
}
