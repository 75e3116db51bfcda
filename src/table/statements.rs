//! Writes as Lance's own API states them, with SQL for their conditions and values.

use std::sync::Arc;

use arrow::array::RecordBatch;

use super::blobs::{Blobs, check_rows};
use super::write::Stated;
use super::{Catalog, Change, Matched, Merge, Outcome, Rewrite, Table};
use crate::error::Result;
use crate::format::wal::Origin;
use crate::maintenance::{Lease, Progress, Successors, Urge};
use crate::query::filter::Filter;
use crate::schema::TableSchema;

/// A clause is absent, applies to every row, or has a condition.
pub struct MergeInsert {
    /// Columns that they lack keep their values.
    pub rows: RecordBatch,
    /// Its condition names the stored row `target` and the given one `source`.
    pub update_matched: Option<Option<String>>,
    pub insert_missing: bool,
    pub delete_others: Option<Option<String>>,
}

impl MergeInsert {
    /// Fails if the merge would be refused once the table has this key.
    pub fn check(&self, schema: &TableSchema, key: &[String]) -> Result<()> {
        let keyed = schema.with_key(key)?;
        keyed.conform_keys(&self.rows)?;
        let given = self.rows.schema_ref().fields().iter().map(|field| keyed.column(field.name()));
        check_rows(&keyed.only(&given.collect::<Result<Vec<_>>>()?), &self.rows)?;
        Stated { condition: self.update_matched.clone().flatten(), values: None }.test(&keyed)?;
        self.change(&keyed).map(drop)
    }

    fn change(&self, schema: &TableSchema) -> Result<Change> {
        let matched = if self.update_matched.is_some() { Matched::Update } else { Matched::Skip };
        let others = self.delete_others.as_ref().map(|sql| filter(schema, sql.as_deref().unwrap_or("true")));
        Ok(Change::Merge(Merge {
            partial: self.rows.num_columns() < schema.columns().len(),
            matched,
            condition: self.update_matched.clone().flatten(),
            insert_missing: self.insert_missing,
            delete_others: others.transpose()?,
            ..Merge::new(self.rows.clone())
        }))
    }
}

impl Catalog {
    pub async fn merge_insert(self: &Arc<Self>, name: &str, merge: MergeInsert) -> Result<Outcome> {
        let table = self.writable(name).await?;
        let change = merge.change(table.schema())?;
        table.write(change).await
    }

    /// Sets each named column to the value of its expression, in the rows that pass. Returns their number.
    pub async fn update(self: &Arc<Self>, name: &str, sql: Option<&str>, values: &[(String, String)]) -> Result<usize> {
        let table = self.writable(name).await?;
        let filter = sql.map(|sql| filter(table.schema(), sql)).transpose()?;
        Ok(table.write(Change::Update { filter, values: values.to_vec() }).await?.updated)
    }

    /// Returns the number of rows deleted.
    pub async fn delete_where(self: &Arc<Self>, name: &str, sql: &str) -> Result<usize> {
        let table = self.writable(name).await?;
        let doomed = filter(table.schema(), sql)?;
        Ok(table.write(Change::DeleteWhere(doomed)).await?.deleted)
    }

    /// Makes these the table's only rows.
    pub async fn overwrite(self: &Arc<Self>, name: &str, rows: RecordBatch) -> Result<()> {
        let table = self.writable(name).await?;
        if table.schema().key().is_empty() {
            let mut blobs = Blobs::default();
            let rows = table.schema().conform_rows(&blobs.take_from(table.schema(), rows)?)?;
            let leases = table.store_blobs(blobs).await?;
            table.amend(None, Successors::Given(rows)).await?;
            leases.into_iter().for_each(Lease::settle);
            return Ok(());
        }
        let delete_others = Some(filter(table.schema(), "true")?);
        table.write(Change::Merge(Merge { delete_others, ..Merge::new(rows) })).await.map(drop)
    }
}

impl Table {
    /// A delete or an update by filter in a table that has no key.
    ///
    /// It leaves no producer's mark. Done again, it could harm only the rows that the producer sent after it, so it
    /// counts as a duplicate if any of those are applied.
    pub(super) async fn amend_matching(
        &self,
        filter: Option<Arc<Filter>>,
        rewrite: Option<Rewrite>,
        origin: &Origin,
    ) -> Result<Outcome> {
        for shard in self.shards.shards().iter().filter(|_| !origin.producer.is_empty()) {
            shard.catch_up().await?;
            if shard.last_begun(&origin.producer).await? >= Some(origin.number) {
                return Ok(Outcome::default());
            }
        }
        Ok(match rewrite {
            Some(rewrite) => {
                Outcome { updated: self.amend(filter, Successors::Rewritten(rewrite)).await?, ..Outcome::default() }
            }
            None => Outcome { deleted: self.amend(filter, Successors::None).await?, ..Outcome::default() },
        })
    }

    /// Changes a table that has no key, behind every write submitted so far. Returns the number of rows that passed.
    async fn amend(&self, filter: Option<Arc<Filter>>, successors: Successors) -> Result<usize> {
        let _hurry = self.runtimes.background.hurry();
        self.flush(&Progress::default()).await?;
        let maintainer = self.maintainer.clone();
        let amend = async move {
            maintainer.merge_generations(Urge::Asked, &Progress::default()).await?;
            maintainer.amend(filter, successors).await
        };
        self.runtimes.background.spawn(amend).await?
    }
}

fn filter(schema: &TableSchema, sql: &str) -> Result<Arc<Filter>> {
    Filter::parse(schema, sql, None).map(Arc::new)
}
