//! One version of a shard's manifest: Lance's `ShardManifest`, behind fields of our own that it ignores.
//!
//! Ours come first, so that a file that is cut short still shows that it should have a checksum.

use bytes::Bytes;
use lance_table::format::pb;
use object_store::path::Path;
use prost::Message;
use uuid::Uuid;

use crate::error::{Error, Result};

/// Epochs, generations and positions stay far below this, so adding to them cannot overflow.
const MAX_COUNTER: u64 = 1 << 48;

#[derive(Debug, Clone, PartialEq)]
pub struct ShardManifest {
    lance: pb::ShardManifest,
    stamp: Stamp,
}

#[derive(Clone, PartialEq, Message)]
struct Checksum {
    /// Of everything after this field.
    #[prost(fixed32, optional, tag = "1000")]
    crc32: Option<u32>,
}

/// Only a manifest of a later format has it.
#[derive(Clone, PartialEq, Message)]
struct Format {
    #[prost(uint32, optional, tag = "1010")]
    number: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
struct Stamp {
    /// Makes two claims of one epoch differ.
    #[prost(bytes = "vec", tag = "1001")]
    writer: Vec<u8>,
    #[prost(bool, tag = "1002")]
    released: bool,
    #[prost(message, repeated, tag = "1003")]
    note_files: Vec<ListedNotes>,
    #[prost(message, optional, tag = "1004")]
    feed: Option<FeedStart>,
    #[prost(uint64, optional, tag = "1005")]
    sealed_for: Option<u64>,
    #[prost(bytes = "vec", tag = "1006")]
    witness: Vec<u8>,
}

/// A file of notes that a manifest lists.
#[derive(Clone, PartialEq, Message)]
pub struct ListedNotes {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, tag = "2")]
    pub notes: u64,
    /// When the last of them expires.
    #[prost(uint64, tag = "3")]
    pub expires: u64,
}

/// The WAL holds every change of the feed `id` that comes after this position.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct FeedStart {
    #[prost(fixed64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub after: u64,
}

/// A generation that a manifest lists.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ListedGeneration {
    pub number: u64,
    pub name: String,
}

impl ShardManifest {
    /// What the first claim of a shard starts from. `bucket` is its value under the table's sharding spec.
    pub fn unclaimed(shard: Uuid, bucket: Option<u32>) -> Self {
        let entry = |bucket: u32| pb::ShardFieldEntry { field_id: "bucket".into(), value: bucket.to_le_bytes().into() };
        let lance = pb::ShardManifest {
            shard_id: Some((&shard).into()),
            shard_spec_id: bucket.is_some().into(),
            shard_field_entries: bucket.map(entry).into_iter().collect(),
            current_generation: 1,
            ..Default::default()
        };
        Self { lance, stamp: Stamp { released: true, ..Stamp::default() } }
    }

    pub fn version(&self) -> u64 {
        self.lance.version
    }

    pub fn epoch(&self) -> u64 {
        self.lance.writer_epoch
    }

    /// WAL entries up to this position are in generations.
    pub fn flushed_position(&self) -> u64 {
        self.lance.replay_after_wal_entry_position
    }

    pub fn next_generation(&self) -> u64 {
        self.lance.current_generation
    }

    pub fn generations(&self) -> impl Iterator<Item = ListedGeneration> {
        self.lance.sstables.iter().map(|table| ListedGeneration { number: table.generation, name: table.path.clone() })
    }

    /// Oldest first. They hold the notes of the WAL up to `flushed_position`.
    pub fn note_files(&self) -> &[ListedNotes] {
        &self.stamp.note_files
    }

    pub fn note_files_mut(&mut self) -> &mut Vec<ListedNotes> {
        &mut self.stamp.note_files
    }

    pub fn feed(&self) -> Option<FeedStart> {
        self.stamp.feed
    }

    pub fn set_feed(&mut self, start: FeedStart) {
        self.stamp.feed = Some(start);
    }

    /// Whether every earlier owner has stopped serving reads, so that the next need not wait for a lease.
    pub fn is_released(&self) -> bool {
        self.stamp.released
    }

    /// That of the writer's process, once every earlier owner has stopped serving reads.
    pub fn witness(&self) -> Option<Uuid> {
        Uuid::from_slice(&self.stamp.witness).ok()
    }

    pub fn set_witness(&mut self, witness: Option<Uuid>) {
        self.stamp.witness = witness.map(Vec::from).unwrap_or_default();
    }

    pub fn is_by_pennon(&self) -> bool {
        !self.stamp.writer.is_empty()
    }

    pub fn is_sealed(&self) -> bool {
        self.lance.status() == pb::ShardStatus::Sealed
    }

    /// If a resharding has sealed the shard, the base version that it was to commit on.
    pub fn sealed_for(&self) -> Option<u64> {
        self.stamp.sealed_for
    }

    pub fn seal(&mut self, base_version: u64) {
        self.lance.set_status(pb::ShardStatus::Sealed);
        self.stamp.sealed_for = Some(base_version);
    }

    pub fn unseal(&mut self) {
        self.lance.set_status(pb::ShardStatus::Active);
        self.stamp.sealed_for = None;
    }

    /// The next version, so far unchanged, as `writer` writes it.
    pub fn next(&self, writer: Uuid) -> Self {
        let lance = pb::ShardManifest { version: self.version() + 1, ..self.lance.clone() };
        let mut stamp = Stamp { writer: writer.into(), released: false, ..self.stamp.clone() };
        if stamp.writer != self.stamp.writer {
            stamp.witness.clear();
        }
        Self { lance, stamp }
    }

    pub fn raise_epoch(&mut self) {
        self.lance.writer_epoch += 1;
    }

    pub fn release(&mut self) {
        self.stamp.released = true;
    }

    pub fn pass_generation(&mut self, number: u64) {
        self.lance.current_generation = number + 1;
    }

    pub fn add_generation(&mut self, generation: &ListedGeneration, rows: u64) {
        self.pass_generation(generation.number);
        self.lance.sstables.push(pb::SsTable {
            generation: generation.number,
            path: generation.name.clone(),
            physical_rows: Some(rows),
            ..Default::default()
        });
    }

    pub fn set_flushed_position(&mut self, position: u64) {
        self.lance.replay_after_wal_entry_position = position;
        self.lance.wal_entry_position_last_seen = self.lance.wal_entry_position_last_seen.max(position);
    }

    pub fn remove_generations(&mut self, through: u64) {
        self.lance.sstables.retain(|table| table.generation > through);
    }

    /// Lists just these generations, each with its number of rows. No number is used again.
    pub fn relist(&mut self, generations: &[(ListedGeneration, u64)]) {
        let next = self.next_generation();
        self.lance.sstables.clear();
        generations.iter().for_each(|(generation, rows)| self.add_generation(generation, *rows));
        self.lance.current_generation = self.next_generation().max(next);
    }

    /// The same, to stand in for another version.
    pub fn renumbered(&self, version: u64) -> Self {
        Self { lance: pb::ShardManifest { version, ..self.lance.clone() }, stamp: self.stamp.clone() }
    }

    pub fn encode(&self) -> Bytes {
        let body = [self.stamp.encode_to_vec(), self.lance.encode_to_vec()].concat();
        [Checksum { crc32: Some(crc32fast::hash(&body)) }.encode_to_vec(), body].concat().into()
    }

    pub fn decode(bytes: &[u8], path: &Path, version: u64) -> Result<Self> {
        let damaged = |error| Error::damaged(path, error);
        let checksum = Checksum::decode(bytes).map_err(damaged)?;
        let stamp = Stamp::decode(bytes).map_err(damaged)?;
        let is_ours = checksum.crc32.is_some() || !stamp.writer.is_empty();
        if is_ours && checksum.crc32 != Some(crc32fast::hash(&bytes[checksum.encoded_len()..])) {
            return Err(Error::damaged(path, "its checksum is wrong"));
        }
        if let Some(format) = Format::decode(bytes).map_err(damaged)?.number {
            return Err(Error::newer_format(path, format));
        }
        let lance = pb::ShardManifest::decode(bytes).map_err(damaged)?;
        if lance.version != version {
            return Err(Error::damaged(path, format!("it should be version {version}, and says {}", lance.version)));
        }
        let counters = [lance.writer_epoch, lance.current_generation, lance.replay_after_wal_entry_position];
        if counters.into_iter().chain(lance.sstables.iter().map(|table| table.generation)).any(|at| at > MAX_COUNTER) {
            return Err(Error::damaged(path, "it counts further than any shard can have got"));
        }
        Ok(Self { lance, stamp })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let mut manifest = ShardManifest::unclaimed(Uuid::from_u128(7), Some(3)).next(Uuid::from_u128(0x1234 << 60));
        manifest.raise_epoch();
        manifest.add_generation(&ListedGeneration { number: 1, name: "0badcafe_gen_1".into() }, 10);
        let (bytes, path) = (manifest.encode(), Path::from("manifest"));
        assert_eq!(ShardManifest::decode(&bytes, &path, 1).unwrap(), manifest);
        assert_eq!(pb::ShardManifest::decode(&bytes[..]).unwrap(), manifest.lance);

        let is_noticed = |bytes: &[u8]| matches!(ShardManifest::decode(bytes, &path, 1), Err(Error::Damaged { .. }));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_noticed(&flipped) && is_noticed(&bytes[..bit / 8]), "bit {bit}");
        }
    }
}
