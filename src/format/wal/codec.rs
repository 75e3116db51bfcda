//! Turns one table's changes into entries and back.
//!
//! An entry's columns are the table's, then `_tombstone`, then those of the change feed. An entry of
//! deletes leaves out all but the key and the sequence, and readers fill in nulls, as they do for a
//! column that is newer than the entry.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{CastOptions, cast_with_options, concat, concat_batches};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use bytes::Bytes;
use lance_core::datatypes::{Field as LanceField, LANCE_FIELD_ID_KEY};
use object_store::path::Path;

use super::changes::pack;
use super::{Before, Changes, EPOCH, Entry, MAX_ENTRY_ROWS, Origin, SEAL_BYTES, WRITER, Writer};
use super::{payload_bytes, read_checked};
use crate::error::{Error, Result};
use crate::format::file::without_hidden_nulls;
use crate::format::notes::Notes;
use crate::schema::{FieldId, TOMBSTONE, TableSchema, fixed_bytes};

const ORIGINS: &str = "pennon_batches";
const CONTINUES: &str = "pennon_continues";
/// No column of a table has a dot in its name.
const EXISTED: &str = "pennon.existed";
const PREVIOUS: &str = "pennon.previous.";
/// More batches than this in one entry are joined, which keeps it under stock Lance's cap on them.
const SEPARATE_BATCHES: usize = 8;
/// The size of the nulls that all of a shard's tombstones share.
const SHARED_NULL_BYTES: usize = 1 << 20;

/// What the last entry of some writes holds besides rows.
#[derive(Default)]
pub struct Ending {
    pub origins: Vec<Origin>,
    pub notes: Notes,
}

#[derive(Debug)]
pub struct WalCodec {
    table: Arc<TableSchema>,
    /// The table's columns, nullable unless in the key, then `_tombstone`.
    schema: SchemaRef,
    /// The same fields with Lance's ids in their metadata, as entries declare them.
    declared: Vec<FieldRef>,
    null_row_bytes: usize,
    /// For each column, `null_rows` nulls.
    nulls: Vec<OnceLock<ArrayRef>>,
    null_rows: usize,
}

impl WalCodec {
    pub fn new(table: Arc<TableSchema>) -> Self {
        fn declare_id(field: &mut LanceField) {
            field.metadata.insert(LANCE_FIELD_ID_KEY.into(), field.id.to_string());
            field.children.iter_mut().for_each(declare_id);
        }
        let fields = |columns: &[LanceField], tombstone: Field| -> Vec<FieldRef> {
            let columns =
                columns.iter().map(|field| Field::from(field).with_nullable(!table.key().contains(&field.id)));
            columns.chain([tombstone]).map(Arc::new).collect()
        };
        let tombstone = Field::new(TOMBSTONE, DataType::Boolean, false);
        // Stock replay keeps an entry's schema if the fields equal its own, and then refuses it for
        // our metadata. If any field differs, it gives the rows its own schema.
        let marked = tombstone.clone().with_metadata([("pennon".to_owned(), "true".to_owned())].into());
        let mut with_ids = table.unloaded().fields.clone();
        with_ids.iter_mut().for_each(declare_id);
        let null_row_bytes: usize = table.arrow().fields().iter().map(|field| fixed_bytes(field.data_type())).sum();
        Self {
            schema: Arc::new(Schema::new(fields(&table.unloaded().fields, tombstone))),
            declared: fields(&with_ids, marked),
            nulls: vec![OnceLock::new(); table.columns().len()],
            null_rows: (SHARED_NULL_BYTES / null_row_bytes.max(1)).clamp(1, MAX_ENTRY_ROWS / 8),
            null_row_bytes,
            table,
        }
    }

    /// The changes of each entry that these need, in order. There is at least one.
    pub fn pack<'a>(&self, changes: impl Iterator<Item = &'a Changes>) -> Vec<Vec<Changes>> {
        pack(changes, self.null_row_bytes)
    }

    /// `changes` are one entry's, from `pack`. Without an `ending`, the writes go on in the next.
    pub fn encode(&self, writer: Writer, changes: &[Changes], ending: Option<&Ending>) -> Result<Bytes> {
        let is_needed = |&at: &usize| changes.iter().any(|changes| changes.columns[at].is_some());
        let needed = Vec::from_iter((0..self.nulls.len()).filter(is_needed));
        let mut extra = Vec::new();
        if let Some(before) = changes.first().and_then(|changes| changes.before.as_ref()) {
            let previous = before.values.iter().map(|(id, values)| (format!("{PREVIOUS}{id}"), values.data_type()));
            let named = [(EXISTED.to_owned(), &DataType::Boolean)].into_iter().chain(previous);
            extra.extend(named.map(|(name, data_type)| Arc::new(Field::new(name, data_type.clone(), true))));
        }
        let with_extra = |fields: &[FieldRef]| -> Vec<FieldRef> {
            needed.iter().map(|&at| &fields[at]).chain(fields.last()).chain(&extra).cloned().collect()
        };
        let (schema, mut bytes) = (Arc::new(Schema::new(with_extra(self.schema.fields()))), 0);
        let batch = |changes: &Changes| {
            let column = |&at: &usize| {
                changes.columns[at].clone().unwrap_or_else(|| {
                    let data_type = self.schema.field(at).data_type();
                    bytes += fixed_bytes(data_type) * changes.rows / 30 * 31;
                    nulls(data_type, changes.rows)
                })
            };
            let mut columns = Vec::from_iter(needed.iter().map(column).chain([flags(changes.deletes, changes.rows)]));
            if let Some(before) = &changes.before {
                columns.push(Arc::new(before.existed.clone()));
                columns.extend(before.values.iter().map(|(_, values)| values.clone()));
            }
            bytes += changes.bytes + changes.rows;
            RecordBatch::try_new(schema.clone(), columns)
        };
        let mut batches = changes.iter().map(batch).collect::<Result<Vec<_>, _>>()?;
        if batches.len() > SEPARATE_BATCHES {
            batches = vec![concat_batches(&schema, &batches)?];
        }
        let (metadata, notes) = match ending {
            Some(Ending { origins, notes }) => {
                ((ORIGINS, serde_json::to_string(origins).map_err(Error::internal)?), notes)
            }
            None => ((CONTINUES, "true".into()), &Notes::default()),
        };
        writer.encode(with_extra(&self.declared).into(), vec![metadata], &batches, notes, bytes)
    }

    pub fn decode(&self, bytes: Bytes, path: &Path) -> Result<Entry> {
        let stored = bytes.len();
        let stream = read_checked(bytes, path)?;
        let metadata = &stream.schema.metadata;
        let epoch = metadata.get(EPOCH).and_then(|epoch| epoch.parse().ok());
        let mut batches = Vec::new();
        for batch in &stream.batches {
            let fitted = self.reconcile(batch);
            batches.extend(
                fitted.map_err(|error| Error::damaged(path, format!("its rows do not fit the table: {error}")))?,
            );
        }
        // A stock entry may be compressed. Ours are not, and their arrays point into the stored bytes.
        let unpacked = if metadata.contains_key(WRITER) { 0 } else { stream.batches.iter().map(payload_bytes).sum() };
        let notes = Notes::decode(&stream.trailer[..stream.trailer.len().saturating_sub(SEAL_BYTES)]);
        Ok(Entry {
            epoch: epoch.ok_or_else(|| Error::damaged(path, "it has no writer epoch"))?,
            notes: notes.ok_or_else(|| Error::damaged(path, "its notes are cut off"))?,
            before: self.before(&stream.batches),
            continues: metadata.contains_key(CONTINUES),
            bytes: stored.max(unpacked),
            batches,
        })
    }

    /// Changes as a memtable takes them.
    pub fn batches(&self, changes: &Changes) -> Result<Vec<RecordBatch>> {
        Ok(self.widen(&changes.columns, flags(changes.deletes, changes.rows))?)
    }

    /// Matches columns by id, or by name where the entry has no id.
    fn reconcile(&self, batch: &RecordBatch) -> Result<Vec<RecordBatch>, ArrowError> {
        fn identity(field: &Field) -> (bool, &String) {
            field.metadata().get(LANCE_FIELD_ID_KEY).map_or((false, field.name()), |id| (true, id))
        }
        let stored: HashMap<_, _> =
            batch.schema_ref().fields().iter().map(|field| identity(field)).zip(batch.columns()).collect();
        let column = |(field, declared): (&FieldRef, &FieldRef)| {
            let column = stored.get(&identity(declared)).or(stored.get(&(false, field.name())));
            column.map(|column| as_type_of(column, field)).transpose()
        };
        let mut columns = self.schema.fields().iter().zip(&self.declared).map(column).collect::<Result<Vec<_>, _>>()?;
        let tombstones = columns.pop().flatten().unwrap_or_else(|| flags(false, batch.num_rows()));
        self.widen(&columns, tombstones)
    }

    /// A null vector is as large as any other, so rows that lack columns are cut up and share their nulls.
    fn widen(&self, columns: &[Option<ArrayRef>], tombstones: ArrayRef) -> Result<Vec<RecordBatch>, ArrowError> {
        let step = if columns.iter().all(Option::is_some) { usize::MAX } else { self.null_rows };
        let batch = |start: usize| {
            let rows = step.min(tombstones.len() - start);
            let column = |(at, column): (usize, &Option<ArrayRef>)| match column {
                Some(column) if column.len() == rows => column.clone(),
                Some(column) => column.slice(start, rows),
                None => {
                    let shared = || nulls(self.schema.field(at).data_type(), self.null_rows);
                    self.nulls[at].get_or_init(shared).slice(0, rows)
                }
            };
            let columns = columns.iter().enumerate().map(column).chain([tombstones.slice(start, rows)]);
            RecordBatch::try_new(self.schema.clone(), columns.collect())
        };
        (0..tombstones.len()).step_by(step).map(batch).collect()
    }

    /// Has the previous values of those columns that the table still has.
    fn before(&self, batches: &[RecordBatch]) -> Option<Before> {
        let joined = |name: &str| {
            let parts = batches.iter().map(|batch| Some(batch.column_by_name(name)?.as_ref()));
            concat(&parts.collect::<Option<Vec<_>>>()?).ok()
        };
        let existed = joined(EXISTED)?.as_boolean_opt()?.clone();
        let values = |field: &FieldRef| {
            let id: FieldId = field.name().strip_prefix(PREVIOUS)?.parse().ok()?;
            let wanted = self.table.columns().contains(&id).then(|| self.table.field(id))?;
            Some((id, as_type_of(&joined(field.name())?, wanted).ok()?))
        };
        Some(Before { existed, values: batches[0].schema_ref().fields().iter().filter_map(values).collect() })
    }
}

/// Ids in nested fields' metadata are part of an Arrow type, and the cast takes them off.
fn as_type_of(column: &ArrayRef, field: &Field) -> Result<ArrayRef, ArrowError> {
    if column.data_type() == field.data_type() {
        return Ok(column.clone());
    }
    cast_with_options(column, field.data_type(), &CastOptions { safe: false, ..Default::default() })
}

/// A null vector's components are left valid. Arrow would copy their validity a bit at a time.
fn nulls(data_type: &DataType, rows: usize) -> ArrayRef {
    let nulls = new_null_array(data_type, rows);
    without_hidden_nulls(&nulls).unwrap_or(nulls)
}

fn flags(are_set: bool, rows: usize) -> ArrayRef {
    let bits = if are_set { BooleanBuffer::new_set(rows) } else { BooleanBuffer::new_unset(rows) };
    Arc::new(BooleanArray::new(bits, None))
}
