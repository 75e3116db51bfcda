//! The columns of a batch of changes.

use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Int64Array, RecordBatch, StringArray, StructArray, new_null_array,
};
use arrow::buffer::NullBuffer;
use arrow::compute::{filter_record_batch, not, or};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};

use super::cursor::Share;
use crate::error::{Error, Result};
use crate::format::bucket::buckets;
use crate::format::dataset::Feed;
use crate::format::wal::Before;
use crate::schema::{FieldId, TableSchema};
use crate::shard::feed::gap;

pub(super) struct Shape {
    table: Arc<TableSchema>,
    pub columns: Vec<FieldId>,
    previous: Vec<FieldId>,
    previous_fields: Fields,
    share: Option<Share>,
    pub schema: SchemaRef,
}

impl Shape {
    pub fn new(
        table: Arc<TableSchema>,
        feed: &Feed,
        asked: Vec<FieldId>,
        previous: Vec<FieldId>,
        share: Option<Share>,
    ) -> Result<Self> {
        if let Some(&column) = previous.iter().find(|column| !feed.previous.contains(column)) {
            let name = table.field(column).name();
            return Err(Error::Invalid(format!("the feed does not record column '{name}': add it to feed_previous")));
        }
        let key = table.key().iter().filter(|column| !asked.contains(column));
        let columns = Vec::from_iter(key.chain(&asked).copied());
        let field = |&column: &FieldId| table.field(column).clone().with_nullable(!table.key().contains(&column));
        let previous_fields = Fields::from_iter(previous.iter().map(|column| field(column).with_nullable(true)));
        let mut added =
            vec![Field::new("_change", DataType::Utf8, false), Field::new("_order", DataType::Int64, false)];
        if !previous.is_empty() {
            added.push(Field::new("_previous", DataType::Struct(previous_fields.clone()), true));
        }
        let mut fields = Vec::from_iter(columns.iter().map(field));
        if let Some(taken) = added.iter().map(Field::name).find(|&name| fields.iter().any(|field| field.name() == name))
        {
            return Err(Error::Invalid(format!("the feed adds a column '{taken}', so leave the table's own out")));
        }
        fields.extend(added);
        Ok(Self { table, columns, previous, previous_fields, share, schema: Arc::new(Schema::new(fields)) })
    }

    /// Rows of a snapshot, with one array for each of `columns`.
    pub fn inserts(&self, mut columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
        columns.push(Arc::new(StringArray::from_iter_values(std::iter::repeat_n("insert", rows))));
        columns.push(Arc::new(Int64Array::from_value(0, rows)));
        if !self.previous.is_empty() {
            columns.push(new_null_array(&DataType::Struct(self.previous_fields.clone()), rows));
        }
        self.own(RecordBatch::try_new(self.schema.clone(), columns)?)
    }

    /// Logged rows, of which the first has the order `first`. Deleting a missing key is no change.
    pub fn changes(&self, rows: &RecordBatch, before: &Before, first: u64) -> Result<RecordBatch> {
        let deletes = rows.column(self.table.columns().len()).as_boolean();
        let mut columns = Vec::from_iter(self.columns.iter().map(|&id| rows.column(self.table.position(id)).clone()));
        let kinds = deletes.values().iter().zip(before.existed.values()).map(|kind| match kind {
            (true, _) => "delete",
            (false, true) => "update",
            (false, false) => "insert",
        });
        columns.push(Arc::new(StringArray::from_iter_values(kinds)));
        columns.push(Arc::new(Int64Array::from_iter_values((first as i64..).take(rows.num_rows()))));
        if !self.previous.is_empty() {
            let values = |&id: &FieldId| {
                let found = before.values.iter().find(|(column, _)| *column == id).map(|(_, values)| values.clone());
                let name = self.table.field(id).name();
                found.ok_or_else(|| gap(format!("previous values of column '{name}' were not recorded then")))
            };
            let values = self.previous.iter().map(values).collect::<Result<_>>()?;
            let existed = NullBuffer::new(before.existed.values().clone());
            columns.push(Arc::new(StructArray::try_new(self.previous_fields.clone(), values, Some(existed))?));
        }
        let changes = RecordBatch::try_new(self.schema.clone(), columns)?;
        self.own(filter_record_batch(&changes, &or(&not(deletes)?, &before.existed)?)?)
    }

    /// The rows that are in the reader's share.
    fn own(&self, rows: RecordBatch) -> Result<RecordBatch> {
        let Some(share) = self.share else { return Ok(rows) };
        let buckets = buckets(&rows[self.table.field(share.column).name().as_str()], share.count)?;
        let is_own = BooleanArray::from(Vec::from_iter(buckets.into_iter().map(|bucket| bucket == share.bucket)));
        Ok(filter_record_batch(&rows, &is_own)?)
    }
}
