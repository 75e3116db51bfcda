//! Checks a batch against the table, and splits it by key.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::compute::max;
use bytesize::ByteSize;

use super::Stated;
use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::format::wal::{Origin, column_bytes};
use crate::query::filter::Filter;
use crate::schema::{FieldId, TableSchema};
use crate::shard::{Action, Columns, Matched, Others, Part, Rewrite, ranks};
use crate::table::blobs::Blobs;
use crate::table::{Definition, Table};

/// A batch as a user sends it.
pub enum Change {
    Upsert(RecordBatch),
    /// The keys to delete, and perhaps their sequences.
    Delete(RecordBatch),
    Merge(Merge),
    DeleteWhere(Arc<Filter>),
    /// Sets each named column, which is not in the key, to the value of its SQL expression.
    Update {
        filter: Option<Arc<Filter>>,
        values: Vec<(String, String)>,
    },
}

/// An upsert with conditions.
pub struct Merge {
    pub rows: RecordBatch,
    /// Columns that `rows` lack keep their values, or are null in a new row.
    pub partial: bool,
    pub matched: Matched,
    /// In place of `matched`: update where this SQL holds, which names the stored row `target` and the given one `source`.
    pub condition: Option<String>,
    pub insert_missing: bool,
    /// The stored rows that pass are deleted, unless `rows` have their keys.
    pub delete_others: Option<Arc<Filter>>,
}

impl Merge {
    /// An upsert that counts its inserts and updates.
    pub fn new(rows: RecordBatch) -> Self {
        Self {
            rows,
            partial: false,
            matched: Matched::Update,
            condition: None,
            insert_missing: true,
            delete_others: None,
        }
    }

    pub fn patch(rows: RecordBatch) -> Self {
        Self { partial: true, insert_missing: false, ..Self::new(rows) }
    }
}

/// A batch that fits the table.
pub struct Routed {
    pub(in crate::table) action: Action,
    pub(in crate::table) stated: Stated,
    /// One for each shard that it is for.
    pub(in crate::table) parts: Vec<Part>,
    /// The rows as they came, and the growth of each, until the batch is submitted.
    pub(in crate::table) unsplit: Option<(Columns, usize)>,
    /// Whether a part may be cut up, since it is small next to what it becomes.
    pub(in crate::table) may_cut: bool,
    pub(in crate::table) blobs: Blobs,
    /// Whether the outcome is to have the keys of the rows that were not skipped.
    pub returns_keys: bool,
}

impl Routed {
    /// Makes it a batch's share for some of the shards.
    pub fn restrict(&mut self, buckets: &[u32]) -> Result<()> {
        let is_other = |part: &Part| !buckets.contains(&(part.bucket() as u32));
        if let Some(bucket) = buckets.iter().find(|&&bucket| bucket as usize >= self.parts.len()) {
            return Err(Error::Invalid(format!("the table has no shard {bucket}")));
        } else if let Some(stray) = self.parts.iter().find(|part| part.rows() > 0 && is_other(part)) {
            return Err(Error::Invalid(format!("the batch has rows of shard {}, which it is not for", stray.bucket())));
        }
        self.parts.retain(|part| !is_other(part));
        Ok(())
    }

    /// Whether shards that have no row of it must hear of it too.
    pub(in crate::table) fn is_for_all(&self, origin: &Origin) -> bool {
        // "Last applied" is the least of the shards' numbers.
        let is_tracked = !origin.producer.is_empty() && !origin.anonymous && !origin.more;
        is_tracked || matches!(self.action, Action::Merge { others: Some(_), .. } | Action::Matching { .. })
    }
}

impl Table {
    /// Refuses the whole batch if any of it does not fit.
    pub fn route(&self, change: Change) -> Result<Routed> {
        let (schema, sequence) = (self.schema(), self.sequence_column());
        let (mut blobs, mut stated) = (Blobs::default(), Stated::default());
        let (rows, action, growth) = match change {
            Change::Upsert(rows) => (whole(schema, &blobs.take_from(schema, rows)?)?, Action::Upsert, 0),
            Change::Delete(keys) => {
                let (mut ids, mut arrays) = (schema.key().to_vec(), self.key_columns(&keys)?);
                if let Some(at) = sequence.and_then(|id| keys.schema_ref().index_of(schema.field(id).name()).ok()) {
                    let given = some_columns(schema, &keys.project(&[at])?, &[])?;
                    ids.extend(given.ids.iter());
                    arrays.extend(given.arrays);
                } else if sequence.is_some() && keys.num_columns() > ids.len() {
                    // With its sequence misspelt, a late delete would always apply. Reads add names such as `_score`.
                    for field in keys.schema_ref().fields().iter().filter(|field| !field.name().starts_with('_')) {
                        schema.column(field.name())?;
                    }
                }
                (Columns { ids: ids.into(), arrays }, Action::Delete, self.shards.tombstone_bytes())
            }
            Change::Merge(mut merge) => {
                stated.condition = merge.condition.take();
                merge.matched = stated.test(schema)?.unwrap_or(merge.matched);
                self.merge(Merge { rows: blobs.take_from(schema, merge.rows)?, ..merge }, sequence)?
            }
            Change::DeleteWhere(filter) => self.matching(Some(filter), None)?,
            Change::Update { filter, values } => {
                stated.values = Some(values);
                self.matching(filter, stated.rewrite(self)?)?
            }
        };
        check_sequence(schema, sequence, &rows)?;
        let bytes = column_bytes(&rows.arrays);
        let may_cut = growth > 0 && !matches!(action, Action::Merge { others: Some(_), .. });
        check_size(&self.budget, rows.rows(), if may_cut { bytes } else { bytes + growth * rows.rows() })?;
        let parts = self.split(&rows, bytes, growth)?;
        Ok(Routed { parts, unsplit: Some((rows, growth)), action, stated, may_cut, blobs, returns_keys: false })
    }

    /// Fails unless a client has split a batch as this table would. A share with no stray row proves nothing: its
    /// shards would count the batch as done, and pass over their rows in the other shares when it is sent again.
    pub fn check_split(&self, count: u32, column: &str, is_64_bits: bool) -> Result<()> {
        let is_same = self.shard_column.map(|id| self.schema().field(id)).is_some_and(|field| {
            field.name() == column && is_64_bits == (field.data_type().primitive_width() == Some(8))
        });
        if is_same && count as usize == self.shards.count() {
            return Ok(());
        }
        Err(Error::Unavailable(format!("table '{}' is not sharded as the batch was split; send it whole", self.name)))
    }

    pub(super) fn split(&self, rows: &Columns, bytes: usize, growth: usize) -> Result<Vec<Part>> {
        Part::split(rows, bytes, growth, self.shard_column, self.shards.count())
    }

    fn merge(&self, merge: Merge, sequence: Option<FieldId>) -> Result<(Columns, Action, usize)> {
        let (schema, Merge { rows, partial, matched, insert_missing, delete_others, .. }) = (self.schema(), merge);
        if partial || !insert_missing || delete_others.is_some() || !matches!(matched, Matched::Update) {
            self.check_keyed()?;
        }
        if let Matched::UpdateIfChanged(column) = matched
            && let name = schema.field(column).name()
            && rows.column_by_name(name).is_none()
        {
            return Err(Error::Invalid(format!("column '{name}': it is to be compared, and is missing")));
        }
        let rows = if partial { some_columns(schema, &rows, schema.key())? } else { whole(schema, &rows)? };
        let offered = sequence.and_then(|column| rows.get(column)).map(|column| ranks(column)).transpose()?;
        let others = delete_others.map(|filter| Others { filter, sequence: offered.as_ref().and_then(max) });
        let growth = if rows.ids.len() < schema.columns().len() { self.shards.row_bytes() } else { 0 };
        Ok((rows, Action::Merge { matched, insert_missing, others }, growth))
    }

    /// The keys are found later.
    fn matching(&self, filter: Option<Arc<Filter>>, rewrite: Option<Rewrite>) -> Result<(Columns, Action, usize)> {
        let (schema, growth) = (self.schema(), self.matching_growth(rewrite.is_some()));
        // There are no rows yet, so in a table with no key any columns will do.
        let ids = if schema.key().is_empty() { schema.columns() } else { schema.key() };
        let arrays = RecordBatch::new_empty(schema.project(ids)).columns().to_vec();
        Ok((Columns { ids: ids.into(), arrays }, Action::Matching { filter, rewrite }, growth))
    }

    pub(super) fn matching_growth(&self, rewrites: bool) -> usize {
        if rewrites { self.shards.row_bytes() } else { self.shards.tombstone_bytes() }
    }

    pub(in crate::table) fn check_keyed(&self) -> Result<()> {
        if self.schema().key().is_empty() {
            return Err(Error::Invalid(format!("table '{}' has no key, so rows cannot be named by one", self.name)));
        }
        Ok(())
    }

    /// What an upsert of so many rows takes even if it leaves columns out, unless it is refused for that.
    pub fn least_bytes(&self, rows: usize) -> usize {
        (rows * self.schema().fixed_row_bytes()).min(self.budget.write_bytes())
    }
}

impl Definition {
    /// Fails if a new table would refuse these rows, so that an overwrite need not drop the old one to find out.
    pub fn try_out(&self, rows: Option<RecordBatch>, budget: &Budget) -> Result<TableSchema> {
        let ((schema, _), mut blobs) = (self.check()?, Blobs::default());
        let Some(rows) = rows else { return Ok(schema) };
        let rows = whole(&schema, &blobs.take_from(&schema, rows)?)?;
        if let Some(uri) = blobs.any_referred() {
            return Err(Error::Invalid(format!("a new table has no stored blobs, such as {uri}; send their bytes")));
        }
        check_sequence(&schema, self.streams(&schema)?.sequence, &rows)?;
        check_size(budget, rows.rows(), column_bytes(&rows.arrays)).map(|()| schema)
    }
}

fn check_size(budget: &Budget, rows: usize, bytes: usize) -> Result<()> {
    let limit = budget.write_bytes();
    if bytes > limit {
        return Err(Error::TooLarge(format!(
            "the batch would take {} of memory, and this node's limit is {}; send at most {} rows or keys at a time",
            ByteSize(bytes as u64),
            ByteSize(limit as u64),
            (rows as f64 * 0.9 * limit as f64 / bytes as f64) as usize,
        )));
    }
    Ok(())
}

fn whole(schema: &TableSchema, rows: &RecordBatch) -> Result<Columns> {
    Ok(Columns { ids: schema.columns().into(), arrays: schema.conform_rows(rows)?.into_parts().1 })
}

/// The columns that `rows` have, which must include those `required`.
fn some_columns(schema: &TableSchema, rows: &RecordBatch, required: &[FieldId]) -> Result<Columns> {
    let given =
        rows.schema_ref().fields().iter().map(|field| schema.column(field.name())).collect::<Result<Vec<_>>>()?;
    let is_wanted = |column: &FieldId| given.contains(column) || required.contains(column);
    whole(&schema.only(&Vec::from_iter(schema.columns().iter().copied().filter(is_wanted))), rows)
}

fn check_sequence(schema: &TableSchema, sequence: Option<FieldId>, rows: &Columns) -> Result<()> {
    let Some((column, values)) = sequence.and_then(|column| Some((column, rows.get(column)?))) else { return Ok(()) };
    let Some(row) = values.nulls().and_then(|nulls| nulls.iter().position(|is_valid| !is_valid)) else { return Ok(()) };
    Err(Error::Invalid(format!("column '{}', row {row}: a sequence cannot be null", schema.field(column).name())))
}

/// From a function that gives some columns in any types to one that gives whole rows that fit the table.
pub(super) fn checked(schema: &Arc<TableSchema>, sequence: Option<FieldId>, rewrite: Rewrite) -> Rewrite {
    let schema = schema.clone();
    Arc::new(move |rows: &RecordBatch| {
        let changed = some_columns(&schema, &rewrite(rows)?, &[])?;
        check_sequence(&schema, sequence, &changed)?;
        let columns =
            schema.columns().iter().zip(rows.columns()).map(|(&id, old)| changed.get(id).unwrap_or(old).clone());
        Ok(RecordBatch::try_new(rows.schema(), columns.collect())?)
    })
}
