//! Who owns a table's shards, and how a batch is split among them.
//!
//! A node refuses a bad batch whole, but each owner sees only its share. So a batch is split only if every row is sure
//! to fit the table. Any other goes to one node, which judges it.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::kernels::length::length;
use arrow::compute::{cast, max, take_record_batch};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type, SchemaRef};
use uuid::Uuid;

use crate::link::Link;
use crate::proto::write_request::Change;
use crate::proto::{TableInfo, WriteRequest};
use crate::{Result, buckets, decode_schema, encode_rows};

const MAX_KEY_BYTES: i64 = 4096;
/// Blobs and JSON, whose values the node looks into.
const SPECIAL_MARKS: [&str; 2] = ["lance-encoding:blob", "ARROW:extension:name"];

pub(crate) type Shares = Vec<(Arc<Link>, WriteRequest)>;

#[derive(Debug)]
pub(crate) struct Route {
    /// Each owner with its buckets.
    owners: Vec<(Arc<Link>, Vec<u32>)>,
    /// Each bucket's place in `owners`.
    places: Vec<usize>,
    entry: usize,
    table: TableInfo,
    schema: SchemaRef,
}

impl PartialEq for Route {
    fn eq(&self, other: &Self) -> bool {
        (&self.places, &self.table) == (&other.places, &other.table)
            && self.owners().zip(other.owners()).all(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
    }
}

impl Route {
    pub(crate) fn new(by_bucket: Vec<Arc<Link>>, table: TableInfo) -> Result<Self> {
        let (mut owners, mut places) = (Vec::<(Arc<Link>, Vec<u32>)>::new(), Vec::new());
        for (bucket, link) in (0..).zip(by_bucket) {
            let place = owners.iter().position(|(owner, _)| Arc::ptr_eq(owner, &link)).unwrap_or(owners.len());
            if place == owners.len() {
                owners.push((link, Vec::new()));
            }
            owners[place].1.push(bucket);
            places.push(place);
        }
        let entry = Uuid::new_v4().as_u128() as usize % owners.len();
        Ok(Self { owners, places, entry, schema: decode_schema(&table.schema)?, table })
    }

    pub(crate) fn owners(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.owners.iter().map(|(link, _)| link)
    }

    /// For calls that concern all shards. Clients choose differently, to share out the work of merging answers.
    pub(crate) fn entry(&self) -> &Arc<Link> {
        &self.owners[self.entry].0
    }

    /// A request for each owner that must hear of `whole`, which holds `rows`. `None` if it has to go as it is.
    pub(crate) fn split(&self, whole: &WriteRequest, rows: &RecordBatch) -> Option<Shares> {
        let (wrap, has_whole_rows): (fn(_) -> _, _) = match whole.change.as_ref()? {
            Change::Upsert(_) if whole.replace.is_none() => (Change::Upsert, true),
            Change::Patch(_) => (Change::Patch, false),
            Change::Delete(_) => (Change::Delete, false),
            _ => return None,
        };
        if self.owners.len() == 1 || !self.fit(rows, has_whole_rows) {
            return None;
        }
        let (shard_count, keys) = (self.places.len() as u32, rows.column_by_name(&self.table.shard_by)?);
        let mut chosen = vec![Vec::new(); self.owners.len()];
        for (row, bucket) in (0..).zip(buckets(keys, shard_count)?) {
            chosen[self.places[bucket as usize]].push(row);
        }
        let share = |((link, shards), chosen): (&(Arc<Link>, Vec<u32>), Vec<u32>)| {
            let rows = encode_rows(&take_record_batch(rows, &UInt32Array::from(chosen)).ok()?).ok()?;
            let request = WriteRequest {
                change: Some(wrap(rows)),
                shards: shards.clone(),
                shard_count,
                shard_by: self.table.shard_by.clone(),
                hashed_64_bits: keys.data_type().primitive_width() == Some(8),
                ..whole.clone()
            };
            Some((link.clone(), request))
        };
        // Every shard counts a named producer's batches. An empty batch needs an answer too.
        let is_for_all = !whole.anonymous || rows.num_rows() == 0;
        self.owners.iter().zip(chosen).filter(|(_, chosen)| is_for_all || !chosen.is_empty()).map(share).collect()
    }

    fn fit(&self, rows: &RecordBatch, are_whole: bool) -> bool {
        let is_key = |field: &Field| self.table.key.contains(field.name());
        let is_strict = |field: &Field| is_key(field) || *field.name() == self.table.sequence || !field.is_nullable();
        let column_fits = |field: &FieldRef| match rows.column_by_name(field.name()) {
            None => !(is_key(field) || are_whole && is_strict(field)),
            Some(values) => {
                fits(values, field, is_strict(field)) && (!is_key(field) || longest(values) <= Some(MAX_KEY_BYTES))
            }
        };
        let names = HashSet::<_>::from_iter(rows.schema_ref().fields().iter().map(|field| field.name()));
        names.len() == rows.num_columns()
            && names.iter().all(|name| self.schema.index_of(name).is_ok())
            && self.schema.fields().iter().all(column_fits)
    }
}

/// True only if the node is sure to take every value.
fn fits(values: &ArrayRef, field: &Field, refuses_nulls: bool) -> bool {
    use DataType::{Binary, FixedSizeList, LargeBinary, LargeList, LargeUtf8, List, Struct, Utf8};
    if SPECIAL_MARKS.iter().any(|mark| field.metadata().contains_key(*mark)) || refuses_nulls && values.null_count() > 0
    {
        return false;
    }
    let part_fits = |values: &ArrayRef, field: &Field| fits(values, field, !field.is_nullable());
    match (values.data_type(), field.data_type()) {
        (FixedSizeList(_, given), FixedSizeList(item, width)) => {
            given == width && fits(values.as_fixed_size_list().values(), item, true)
        }
        (List(_), List(item) | LargeList(item)) => part_fits(values.as_list::<i32>().values(), item),
        (LargeList(_), List(item) | LargeList(item)) => part_fits(values.as_list::<i64>().values(), item),
        (Struct(given), Struct(wanted)) => {
            given.iter().map(|field| field.name()).eq(wanted.iter().map(|field| field.name()))
                && values.as_struct().columns().iter().zip(wanted).all(|(values, field)| part_fits(values, field))
        }
        (Utf8 | LargeUtf8, Utf8 | LargeUtf8) | (Binary | LargeBinary, Binary | LargeBinary) => true,
        (given, wanted) => given == wanted && !wanted.is_nested() && !matches!(wanted, DataType::Dictionary(..)),
    }
}

/// The bytes of the longest string, if the keys are strings.
fn longest(keys: &ArrayRef) -> Option<i64> {
    max(cast(&length(keys).ok()?, &DataType::Int64).ok()?.as_primitive::<Int64Type>())
}
