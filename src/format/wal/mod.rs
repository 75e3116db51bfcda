//! A WAL entry: an Arrow IPC stream as Lance's MemWAL defines it, then notes and a checksum that Lance ignores.
//!
//! An entry of ours says so both in its metadata and by its trailer, so damage to one end cannot make
//! it pass for a stock entry, which has no checksum. `codec` knows its columns.

mod changes;
mod codec;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{Fields, Schema};
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use object_store::ObjectMeta;
use object_store::path::Path;
use serde::Serialize;
use uuid::Uuid;

pub use self::changes::{Before, Changes};
pub use self::codec::{Ending, WalCodec};
use super::ipc;
use super::notes::Notes;
use crate::error::{Error, Result};
use crate::store::Store;

/// Stock Lance cannot replay an entry that is larger than its memtable, by default 100,000 rows.
pub const MAX_ENTRY_ROWS: usize = 65_536;
/// No fence is larger than this, whoever wrote it.
pub const MAX_FENCE_BYTES: u64 = 1024;

const EPOCH: &str = "writer_epoch";
const FENCE: &str = "fence_sentinel";
const WRITER: &str = "pennon_writer";
/// Only an entry of a later format has it.
const FORMAT: &str = "pennon_format";
const MAGIC: [u8; 4] = *b"PNW1";
/// The magic and the checksum.
const SEAL_BYTES: usize = 8;
const LIMITS: ipc::Limits = ipc::Limits { bytes: 4 << 30, rows: u32::MAX as usize };

/// Who sent a batch, and which of theirs it is. The `.proto` file explains the fields.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Origin {
    pub producer: String,
    pub number: u64,
    #[serde(skip)]
    pub part: u32,
    #[serde(skip)]
    pub more: bool,
    #[serde(skip)]
    pub anonymous: bool,
    /// Its name and number.
    #[serde(skip)]
    pub round: Option<(String, u64)>,
}

/// One claim of a shard. Its id makes its entries differ from anyone else's.
#[derive(Debug, Clone, Copy)]
pub struct Writer {
    pub epoch: u64,
    pub id: Uuid,
}

#[derive(Debug)]
pub struct Entry {
    pub epoch: u64,
    /// The table's columns, then `_tombstone`.
    pub batches: Vec<RecordBatch>,
    /// For the rows of all batches, if the table had a change feed.
    pub before: Option<Before>,
    pub notes: Notes,
    /// The write goes on in the next entry, and counts only if that one is there.
    pub continues: bool,
    /// The memory that the batches hold.
    pub bytes: usize,
}

impl Entry {
    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    pub fn is_fence(&self) -> bool {
        self.batches.is_empty() && self.notes.is_empty()
    }
}

/// The first entries of a long write, with their positions. They count only if its last entry follows.
#[derive(Default)]
pub struct Unfinished(Vec<(u64, Entry)>);

impl Unfinished {
    /// Takes the log's next entry, and returns those that it completes, itself included.
    pub fn push(&mut self, position: u64, entry: Entry) -> Option<Vec<(u64, Entry)>> {
        if entry.is_fence() || self.0.last().is_some_and(|(_, last)| last.epoch != entry.epoch) {
            self.0.clear();
        }
        let is_last = !entry.continues;
        self.0.push((position, entry));
        is_last.then(|| std::mem::take(&mut self.0))
    }
}

impl Writer {
    /// An entry with nothing in it. It takes a position, so that nobody else can.
    pub fn fence(&self) -> Result<Bytes> {
        self.encode(Fields::empty(), vec![(FENCE, "true".into())], &[], &Notes::default(), 0)
    }

    /// `bytes` is about the size of the batches.
    fn encode(
        &self,
        fields: Fields,
        mut metadata: Vec<(&str, String)>,
        batches: &[RecordBatch],
        notes: &Notes,
        bytes: usize,
    ) -> Result<Bytes> {
        metadata.extend([(EPOCH, self.epoch.to_string()), (WRITER, self.id.to_string())]);
        let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let room = bytes + notes.bytes() + 512 * (1 + fields.len() * batches.len());
        let schema = Schema::new_with_metadata(fields, metadata);
        let mut stream = StreamWriter::try_new(Vec::with_capacity(room), &schema)?;
        for batch in batches {
            stream.write(batch)?;
        }
        let mut bytes = stream.into_inner()?;
        notes.encode(&mut bytes);
        let checksum = crc32fast::hash(&bytes);
        bytes.extend(MAGIC.into_iter().chain(checksum.to_le_bytes()));
        bytes.shrink_to_fit();
        Ok(bytes.into())
    }
}

/// About how large a batch is when encoded, even if it is a slice of a larger one.
pub fn payload_bytes(batch: &RecordBatch) -> usize {
    column_bytes(batch.columns())
}

pub fn column_bytes<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> usize {
    let size = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(column.get_buffer_memory_size());
    // Arrow writes a validity bit for every value, a vector's components too.
    columns.into_iter().map(size).sum::<usize>() / 30 * 31
}

/// Reads the entry only if it is small enough to be one. An entry that has gone is not.
pub async fn is_stored_fence(store: &Store, entry: &ObjectMeta) -> Result<bool> {
    let bytes = if entry.size <= MAX_FENCE_BYTES { store.get(&entry.location).await? } else { None };
    bytes.map_or(Ok(false), |bytes| is_fence(bytes, &entry.location))
}

pub fn is_fence(bytes: Bytes, path: &Path) -> Result<bool> {
    let stream = read_checked(bytes, path)?;
    Ok(stream.batches.is_empty() && stream.trailer.len() <= SEAL_BYTES)
}

fn read_checked(bytes: Bytes, path: &Path) -> Result<ipc::Stream> {
    let checked = match bytes.split_last_chunk::<SEAL_BYTES>() {
        Some((body, trailer)) if trailer[..4] == MAGIC => Some(trailer[4..] == crc32fast::hash(body).to_le_bytes()),
        _ => None,
    };
    if checked == Some(false) {
        return Err(Error::damaged(path, "its checksum is wrong"));
    }
    let stream = ipc::read(bytes, LIMITS).map_err(|error| Error::damaged(path, error))?;
    if checked.is_none() && (stream.schema.metadata.contains_key(WRITER) || !stream.trailer.is_empty()) {
        return Err(Error::damaged(path, "its checksum is missing"));
    }
    match stream.schema.metadata.get(FORMAT) {
        Some(format) => Err(Error::newer_format(path, format)),
        None => Ok(stream),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Int64Array, ListArray};
    use arrow::datatypes::Int32Type;

    use super::*;
    use crate::format::notes::Note;
    use crate::schema::TableSchema;

    const OWNER: Writer = Writer { epoch: 3, id: Uuid::max() };

    const NOTE: Note = Note { value: [1, 2], expires: 3 };

    /// Two rows, their deletion, and a note.
    fn codec_and_entry() -> (WalCodec, Vec<Changes>, Bytes) {
        let ids: ArrayRef = Arc::new(Int64Array::from(vec![1, 2]));
        let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some(vec![Some(5), None]), None]);
        let rows = RecordBatch::try_from_iter([("list", Arc::new(lists) as ArrayRef), ("id", ids.clone())]).unwrap();
        let codec = WalCodec::new(Arc::new(TableSchema::define(&rows.schema(), &["id".into()], &[]).unwrap()));
        let upserts = Changes::new(rows.columns().iter().cloned().map(Some).collect(), false, None);
        let changes = vec![upserts, Changes::new(vec![None, Some(ids)], true, None)];
        let mut ending = Ending::default();
        ending.notes.insert(b"key", NOTE);
        let bytes = codec.encode(OWNER, &changes, Some(&ending)).unwrap();
        (codec, changes, bytes)
    }

    #[test]
    fn an_entry_gives_back_its_changes_and_notes() {
        let (codec, changes, bytes) = codec_and_entry();
        let entry = codec.decode(bytes, &"entry".into()).unwrap();
        let expected = Vec::from_iter(changes.iter().flat_map(|changes| codec.batches(changes).unwrap()));
        assert_eq!((entry.epoch, entry.batches, entry.notes.get(b"key")), (3, expected, Some(NOTE)));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let (codec, _, bytes) = codec_and_entry();
        let is_noticed = |bytes| matches!(codec.decode(bytes, &"entry".into()), Err(Error::Damaged { .. }));
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.to_vec();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(is_noticed(flipped.into()) && is_noticed(bytes.slice(..bit / 8)), "bit {bit}");
        }
    }

    #[test]
    fn cleanup_can_tell_a_fence_by_its_size() {
        let fence = Writer { epoch: u64::MAX, ..OWNER }.fence().unwrap();
        assert!(fence.len() as u64 <= MAX_FENCE_BYTES && is_fence(fence, &"entry".into()).unwrap());
    }
}
