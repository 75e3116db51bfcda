//! A WAL entry: an Arrow IPC stream as Lance's MemWAL defines it, then a checksum that Lance ignores.
//!
//! Its columns are the table's, then `_tombstone`. An entry of ours says so both in its metadata and
//! by its trailer, so damage to one end cannot make it pass for a stock entry, which has no checksum.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use lance_core::datatypes::{Field as LanceField, LANCE_FIELD_ID_KEY};
use object_store::ObjectMeta;
use object_store::path::Path;
use serde::Serialize;
use uuid::Uuid;

use super::ipc;
use crate::error::{Error, Result};
use crate::schema::{FieldId, TOMBSTONE, TableSchema};
use crate::store::Store;

/// Stock Lance cannot replay an entry that is larger than its memtable, by default 100,000 rows.
pub const MAX_ENTRY_ROWS: usize = 65_536;
/// No entry without rows is larger than this, whoever wrote it.
pub const MAX_FENCE_BYTES: u64 = 1024;

const EPOCH: &str = "writer_epoch";
const FENCE: &str = "fence_sentinel";
const WRITER: &str = "pennon_writer";
const ORIGINS: &str = "pennon_batches";
const CONTINUES: &str = "pennon_continues";
const MAGIC: [u8; 4] = *b"PNW1";
const LIMITS: ipc::Limits = ipc::Limits { bytes: 4 << 30, rows: u32::MAX as usize };

/// Who sent a batch, and its number among that producer's.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Origin {
    pub producer: String,
    pub number: u64,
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
    /// In `WalCodec::schema`. A fence has none.
    pub batches: Vec<RecordBatch>,
    /// The write goes on in the next entry, and counts only if that one is there.
    pub continues: bool,
    /// The memory that the batches hold.
    pub bytes: usize,
}

impl Writer {
    /// An entry with no rows. It takes a position, so that nobody else can.
    pub fn fence(&self) -> Result<Bytes> {
        self.encode(Fields::empty(), vec![(FENCE, "true".into())], &[])
    }

    fn encode(&self, fields: Fields, mut metadata: Vec<(&str, String)>, batches: &[RecordBatch]) -> Result<Bytes> {
        metadata.extend([(EPOCH, self.epoch.to_string()), (WRITER, self.id.to_string())]);
        let metadata = metadata.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let room: usize = batches.iter().map(|batch| payload_bytes(batch) + 512 * batch.num_columns()).sum();
        let schema = Schema::new_with_metadata(fields, metadata);
        let mut stream = StreamWriter::try_new(Vec::with_capacity(room), &schema)?;
        for batch in batches {
            stream.write(batch)?;
        }
        let mut bytes = stream.into_inner()?;
        let checksum = crc32fast::hash(&bytes);
        bytes.extend(MAGIC.into_iter().chain(checksum.to_le_bytes()));
        bytes.shrink_to_fit();
        Ok(bytes.into())
    }
}

/// About how large a batch is when encoded, even if it is a slice of a larger one.
pub fn payload_bytes(batch: &RecordBatch) -> usize {
    let size = |column: &ArrayRef| column.to_data().get_slice_memory_size().unwrap_or(column.get_buffer_memory_size());
    // Arrow writes a validity bit for every value, a vector's components too.
    batch.columns().iter().map(size).sum::<usize>() / 30 * 31
}

/// Reads the entry only if it is small enough to be one. An entry that has gone is not.
pub async fn is_stored_fence(store: &Store, entry: &ObjectMeta) -> Result<bool> {
    let bytes = if entry.size <= MAX_FENCE_BYTES { store.get(&entry.location).await? } else { None };
    bytes.map_or(Ok(false), |bytes| is_fence(bytes, &entry.location))
}

pub fn is_fence(bytes: Bytes, path: &Path) -> Result<bool> {
    Ok(read_checked(bytes, path)?.batches.is_empty())
}

fn read_checked(bytes: Bytes, path: &Path) -> Result<ipc::Stream> {
    let checked = match bytes.split_last_chunk::<8>() {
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
    Ok(stream)
}

/// Turns one table's changes into entries and back.
#[derive(Debug)]
pub struct WalCodec {
    table: Arc<TableSchema>,
    schema: SchemaRef,
    /// The same fields with Lance's ids in their metadata, as entries declare them.
    declared: Fields,
}

impl WalCodec {
    pub fn new(table: Arc<TableSchema>) -> Self {
        fn declare_id(field: &mut LanceField) {
            field.metadata.insert(LANCE_FIELD_ID_KEY.into(), field.id.to_string());
            field.children.iter_mut().for_each(declare_id);
        }
        let fields = |columns: &[LanceField], tombstone: Field| -> Fields {
            let columns =
                columns.iter().map(|field| Field::from(field).with_nullable(!table.key().contains(&field.id)));
            columns.chain([tombstone]).collect()
        };
        let tombstone = Field::new(TOMBSTONE, DataType::Boolean, false);
        // Stock replay keeps an entry's schema if the fields equal its own, and then refuses it for
        // our metadata. If any field differs, it gives the rows its own schema.
        let marked = tombstone.clone().with_metadata([("pennon".to_owned(), "true".to_owned())].into());
        let mut with_ids = table.lance().fields.clone();
        with_ids.iter_mut().for_each(declare_id);
        let schema = Arc::new(Schema::new(fields(&table.lance().fields, tombstone)));
        Self { schema, declared: fields(&with_ids, marked), table }
    }

    /// Whole rows, which are in the table's schema, as changes.
    pub fn upserts(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        self.changes(rows.columns().to_vec(), BooleanBuffer::new_unset(rows.num_rows()))
    }

    /// Tombstones for the keys in `key`, which are the key's columns.
    pub fn deletes(&self, key: &[ArrayRef]) -> Result<RecordBatch> {
        let rows = key.first().map_or(0, |column| column.len());
        let column = |id: &FieldId| match self.table.key().iter().position(|part| part == id) {
            Some(part) => key[part].clone(),
            None => new_null_array(self.table.field(*id).data_type(), rows),
        };
        self.changes(self.table.columns().iter().map(column).collect(), BooleanBuffer::new_set(rows))
    }

    fn changes(&self, mut columns: Vec<ArrayRef>, tombstones: BooleanBuffer) -> Result<RecordBatch> {
        columns.push(Arc::new(BooleanArray::new(tombstones, None)));
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }

    /// `origins` are those of the writes that end in this entry.
    pub fn encode(
        &self,
        writer: Writer,
        batches: &[RecordBatch],
        origins: &[Origin],
        continues: bool,
    ) -> Result<Bytes> {
        let mut metadata = vec![(ORIGINS, serde_json::to_string(origins).map_err(Error::internal)?)];
        metadata.extend(continues.then(|| (CONTINUES, "true".into())));
        writer.encode(self.declared.clone(), metadata, batches)
    }

    pub fn decode(&self, bytes: Bytes, path: &Path) -> Result<Entry> {
        let stored = bytes.len();
        let stream = read_checked(bytes, path)?;
        let metadata = &stream.schema.metadata;
        let epoch = metadata.get(EPOCH).and_then(|epoch| epoch.parse().ok());
        let batches = stream.batches.iter().map(|batch| self.reconcile(batch)).collect::<Result<Vec<_>, _>>();
        let batches =
            batches.map_err(|error| Error::damaged(path, format!("its rows do not fit the table: {error}")))?;
        // A stock entry may be compressed. Ours are not, and their arrays point into the stored bytes.
        let unpacked = if metadata.contains_key(WRITER) { 0 } else { batches.iter().map(payload_bytes).sum() };
        Ok(Entry {
            epoch: epoch.ok_or_else(|| Error::damaged(path, "it has no writer epoch"))?,
            continues: metadata.contains_key(CONTINUES),
            bytes: stored.max(unpacked),
            batches,
        })
    }

    /// Matches columns by id, or by name where the entry has no id. A column that it predates is null.
    fn reconcile(&self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        fn identity(field: &Field) -> (bool, &String) {
            field.metadata().get(LANCE_FIELD_ID_KEY).map_or((false, field.name()), |id| (true, id))
        }
        let stored: HashMap<_, _> =
            batch.schema_ref().fields().iter().map(|field| identity(field)).zip(batch.columns()).collect();
        let column = |(field, declared): (&Arc<Field>, &Arc<Field>)| {
            match stored.get(&identity(declared)).or(stored.get(&(false, field.name()))) {
                // Ids in nested fields' metadata are part of an Arrow type, and the cast takes them off.
                Some(column) => {
                    cast_with_options(column, field.data_type(), &CastOptions { safe: false, ..Default::default() })
                }
                None if field.name() == TOMBSTONE => {
                    Ok(Arc::new(BooleanArray::new(BooleanBuffer::new_unset(batch.num_rows()), None)) as ArrayRef)
                }
                None => Ok(new_null_array(field.data_type(), batch.num_rows())),
            }
        };
        let columns = self.schema.fields().iter().zip(&self.declared).map(column).collect::<Result<_, _>>()?;
        RecordBatch::try_new(self.schema.clone(), columns)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::{Int64Array, ListArray};
    use arrow::datatypes::Int32Type;

    use super::*;

    const OWNER: Writer = Writer { epoch: 3, id: Uuid::max() };

    fn codec_and_changes() -> (WalCodec, Vec<RecordBatch>) {
        let ids: ArrayRef = Arc::new(Int64Array::from(vec![1, 2]));
        let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([Some(vec![Some(5), None]), None]);
        let rows = RecordBatch::try_from_iter([("list", Arc::new(lists) as ArrayRef), ("id", ids.clone())]).unwrap();
        let codec = WalCodec::new(Arc::new(TableSchema::define(&rows.schema(), &["id".into()], &[]).unwrap()));
        let changes = vec![codec.upserts(&rows).unwrap(), codec.deletes(&[ids]).unwrap()];
        (codec, changes)
    }

    #[test]
    fn an_entry_names_its_producers_and_gives_back_its_changes() {
        let (codec, changes) = codec_and_changes();
        let bytes = codec.encode(OWNER, &changes, &[Origin { producer: "p".into(), number: 9 }], false).unwrap();
        let entry = codec.decode(bytes.clone(), &"entry".into()).unwrap();
        assert_eq!((entry.epoch, entry.batches), (3, changes));
        assert_eq!(ipc::read(bytes, LIMITS).unwrap().schema.metadata[ORIGINS], r#"[{"producer":"p","number":9}]"#);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_noticed() {
        let (codec, changes) = codec_and_changes();
        let bytes = codec.encode(OWNER, &changes, &[], false).unwrap();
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
