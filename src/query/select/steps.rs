//! Steps from one stream of rows to another.

use std::hash::BuildHasher;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, RecordBatch, UInt64Array};
use arrow::compute::{
    SortColumn, SortOptions, cast, concat_batches, filter_record_batch, lexsort_to_indices, take_record_batch,
};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::row::{RowConverter, SortField};
use bytesize::ByteSize;
use foldhash::HashMap;
use foldhash::quality::FixedState;
use futures::{StreamExt, TryStreamExt, stream};

use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::query::fetch::batch_of;
use crate::query::{Formula, Rows};
use crate::runtime::compute_if_large;
use crate::schema::unknown_column;

pub(super) const ROW_ID: &str = "_rowid";

pub(super) enum Output {
    Column { name: String, source: String },
    Computed { name: String, formula: Formula },
}

impl Output {
    pub fn columns(&self) -> &[String] {
        match self {
            Self::Column { source, .. } => std::slice::from_ref(source),
            Self::Computed { formula, .. } => formula.columns(),
        }
    }

    /// Arrow's file format allows a column only one dictionary, so dictionaries come as their values.
    fn field(&self, given: &Schema) -> Result<Field> {
        let field = match self {
            Self::Column { name, source } => given.field_with_name(source)?.clone().with_name(name),
            Self::Computed { name, formula } => Field::new(name, formula.data_type().clone(), true),
        };
        Ok(match field.data_type().clone() {
            DataType::Dictionary(_, values) => field.with_data_type(*values),
            _ => field,
        })
    }

    fn values(&self, rows: &RecordBatch, wanted: &DataType) -> Result<ArrayRef> {
        let values = match self {
            Self::Column { source, .. } => rows.column(rows.schema_ref().index_of(source)?).clone(),
            Self::Computed { formula, .. } => formula.evaluate(rows)?,
        };
        Ok(if values.data_type() == wanted { values } else { cast(&values, wanted)? })
    }
}

impl Rows {
    /// `columns` gives those of `fields` for each batch.
    fn map(
        self,
        fields: Vec<FieldRef>,
        mut columns: impl FnMut(&RecordBatch, &Schema) -> Result<Vec<ArrayRef>> + Send + 'static,
    ) -> Self {
        let schema = Arc::new(Schema::new(fields));
        let next = schema.clone();
        let convert = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            batch_of(&next, columns(&batch, &next)?, batch.num_rows())
        };
        Self { schema, batches: self.batches.map(convert).boxed() }
    }

    pub(super) fn select(self, outputs: Vec<Output>) -> Result<Self> {
        let fields = outputs.iter().map(|output| output.field(&self.schema).map(Arc::new)).collect::<Result<_>>()?;
        Ok(self.map(fields, move |rows, wanted| {
            outputs.iter().zip(wanted.fields()).map(|(output, field)| output.values(rows, field.data_type())).collect()
        }))
    }

    pub(super) fn numbered(self, number: i32) -> Self {
        let fields =
            [&[Arc::new(Field::new("query_index", DataType::Int32, false))][..], &self.schema.fields()[..]].concat();
        self.map(fields, move |rows, _| {
            Ok([&[Arc::new(Int32Array::from_value(number, rows.num_rows())) as ArrayRef][..], rows.columns()].concat())
        })
    }

    /// Lance's row ids are places, which a flush or a merge would change between two searches that a client joins by
    /// them. These are a hash of the `identity` columns. Rows that are equal in those get ids that follow each other.
    pub(super) fn with_row_ids(self, identity: &[String]) -> Result<Self> {
        let sort_field = |&at: &usize| SortField::new(self.schema.field(at).data_type().clone());
        let mut hashed = identity.iter().map(|name| self.schema.index_of(name)).collect::<Result<Vec<_>, _>>()?;
        hashed.retain(|at| RowConverter::supports_fields(&[sort_field(at)]));
        if hashed.is_empty() {
            return Err(Error::invalid("the table has no key, and no column by which to give its rows ids"));
        }
        let converter = RowConverter::new(hashed.iter().map(sort_field).collect())?;
        let fields = [&self.schema.fields()[..], &[Arc::new(Field::new(ROW_ID, DataType::UInt64, true))]].concat();
        let mut repeats = HashMap::<u64, u64>::default();
        Ok(self.map(fields, move |rows, _| {
            let encoded =
                converter.convert_columns(&Vec::from_iter(hashed.iter().map(|&at| rows.column(at).clone())))?;
            let ids = UInt64Array::from_iter_values(encoded.iter().map(|row| {
                // Some clients keep them in signed integers.
                let hash = FixedState::default().hash_one(row.as_ref()) >> 2;
                hash + *repeats.entry(hash).and_modify(|earlier| *earlier += 1).or_default()
            }));
            Ok([rows.columns(), &[Arc::new(ids) as ArrayRef]].concat())
        }))
    }

    pub(super) fn passing(self, condition: Formula) -> Self {
        let thin = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            Ok(filter_record_batch(&batch, &condition.test(&batch)?)?)
        };
        Self { schema: self.schema, batches: self.batches.map(thin).boxed() }
    }

    pub(super) fn skip(self, mut count: usize) -> Self {
        let rest = move |batch: RecordBatch| {
            let skipped = count.min(batch.num_rows());
            count -= skipped;
            batch.slice(skipped, batch.num_rows() - skipped)
        };
        Self { schema: self.schema, batches: self.batches.map_ok(rest).boxed() }
    }

    /// The first `depth` rows in this order. At most about twice as many are held.
    pub(super) async fn sorted(
        mut self,
        order: &[(String, SortOptions)],
        depth: usize,
        budget: &Budget,
    ) -> Result<Self> {
        let position = |name: &str| self.schema.index_of(name).map_err(|_| unknown_column(name, &self.schema));
        let keys = order.iter().map(|(name, options)| Ok((position(name)?, *options))).collect::<Result<Arc<[_]>>>()?;
        let (mut held, mut rows, mut bytes) = (Vec::new(), 0, 0);
        loop {
            let next = self.batches.try_next().await?;
            let is_last = next.is_none();
            if let Some(batch) = next {
                (rows, bytes) = (rows + batch.num_rows(), bytes + slice_bytes(&batch)?);
                held.push(batch);
            }
            // Sorting copies the rows twice.
            if bytes > budget.job_bytes() / 3 {
                let limit = ByteSize(budget.job_bytes() as u64 / 3);
                return Err(Error::TooLarge(format!("this node sorts at most {limit}; ask for fewer rows or columns")));
            }
            if is_last || rows > 2 * depth {
                let (schema, keys, _memory) = (self.schema.clone(), keys.clone(), budget.reserve(3 * bytes));
                let first = compute_if_large(bytes, move || first_rows(&schema, &held, &keys, depth)).await?;
                if is_last {
                    return Ok(Self { schema: self.schema, batches: stream::iter([Ok(first)]).boxed() });
                }
                (rows, bytes, held) = (first.num_rows(), slice_bytes(&first)?, vec![first]);
            }
        }
    }
}

fn slice_bytes(batch: &RecordBatch) -> Result<usize> {
    Ok(batch.columns().iter().map(|column| column.to_data().get_slice_memory_size()).sum::<Result<_, _>>()?)
}

fn first_rows(
    schema: &SchemaRef,
    batches: &[RecordBatch],
    keys: &[(usize, SortOptions)],
    depth: usize,
) -> Result<RecordBatch> {
    let all = concat_batches(schema, batches)?;
    let key =
        |&(at, options): &(usize, SortOptions)| SortColumn { values: all.column(at).clone(), options: Some(options) };
    let order = lexsort_to_indices(&Vec::from_iter(keys.iter().map(key)), Some(depth)).map_err(Error::invalid)?;
    Ok(take_record_batch(&all, &order)?)
}
