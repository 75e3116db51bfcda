//! Changes of a live table's columns, indexes and contents, and its history.

mod backfill;
mod blobs;
mod history;
mod model;
mod priority;
mod schema;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type};
use futures::TryStreamExt;
use pennon::error::Result;
use pennon::query;
use pennon::schema::Alteration;
use pennon::shard::Sequence;
use pennon::table::{At, Catalog, Change};

use crate::kit::*;

/// An integer column, by id.
type Values = BTreeMap<i64, Option<i64>>;

fn add(name: &str) -> Alteration {
    Alteration::Add(Field::new(name, DataType::Int64, true))
}

fn compute(name: &str, sql: &str) -> Alteration {
    Alteration::Compute { name: name.into(), sql: sql.into() }
}

fn rename(from: &str, to: &str) -> Alteration {
    Alteration::Rename { from: from.into(), to: to.into() }
}

fn remove(name: &str) -> Alteration {
    Alteration::Drop(name.into())
}

/// `rows` and one more column.
fn with(rows: RecordBatch, name: &str, values: impl IntoIterator<Item = Option<i64>>) -> RecordBatch {
    let schema = rows.schema();
    let old = schema.fields().iter().map(|field| field.name().as_str()).zip(rows.columns().iter().cloned());
    RecordBatch::try_from_iter(old.chain([(name, Arc::new(Int64Array::from_iter(values)) as ArrayRef)])).unwrap()
}

/// Writes as an adapter does, to whichever table serves the name by now.
async fn write(catalog: &Arc<Catalog>, change: Change) -> Result<()> {
    let table = catalog.writable("docs").await?;
    let patience = Duration::from_secs(60);
    let pending = table.submit(table.route(change)?, Default::default(), &Sequence::default(), patience).await?;
    drop(table);
    pending.wait().await.map(drop)
}

async fn values_at(catalog: &Arc<Catalog>, at: Option<At>, column: &str) -> Result<Values> {
    let reader = catalog.table("docs").await?.reader(at).await?;
    let columns = vec![reader.schema().key()[0], reader.schema().column(column)?];
    let rows = query::scan(reader.view().await?, None, columns, None, Arc::default()).await?;
    let mut values = Values::new();
    for batch in rows.batches.try_collect::<Vec<_>>().await? {
        let [ids, found] = [0, 1].map(|at| batch.column(at).as_primitive::<Int64Type>());
        for (id, value) in ids.values().iter().zip(found) {
            assert!(values.insert(*id, value).is_none(), "{id} comes twice");
        }
    }
    Ok(values)
}

impl Docs {
    async fn try_alter(&mut self, alterations: impl Into<Vec<Alteration>>) -> Result<()> {
        let outcome = self.node.catalog.alter("docs", alterations.into()).finish().await;
        self.refetch().await;
        outcome.map(drop)
    }

    async fn alter(&mut self, alterations: impl Into<Vec<Alteration>>) {
        self.try_alter(alterations).await.unwrap();
    }

    async fn restore(&mut self, at: At) {
        self.node.catalog.restore("docs", at).await.unwrap();
        self.refetch().await;
    }

    async fn refetch(&mut self) {
        self.table = self.node.catalog.table("docs").await.unwrap();
    }

    async fn values(&self, column: &str) -> Values {
        values_at(&self.node.catalog, None, column).await.unwrap()
    }

    async fn upsert_with(&self, ids: &[i64], name: &str, value: Option<i64>) {
        let batch = with(Row::batch(&rows(ids.to_vec(), "red")), name, vec![value; ids.len()]);
        write(&self.node.catalog, Change::Upsert(batch)).await.unwrap();
    }

    fn names(&self) -> Vec<String> {
        self.table.schema().arrow().fields().iter().map(|field| field.name().clone()).collect()
    }
}
