//! Reads of the table `docs` that may fail, as plain Rust values.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{Float32Type, Int64Type};
use futures::TryStreamExt;
use pennon::error::Result;
use pennon::query::filter::Filter;
use pennon::query::text::TextQuery;
use pennon::query::vector::VectorQuery;
use pennon::query::{self, Rows, Search, Whole};
use pennon::table::Table;

use super::{Row, keys};

/// The table at one moment, if one node has all of it.
pub struct Snapshot(Whole);

impl Snapshot {
    pub async fn of(table: &Table) -> Result<Self> {
        Ok(Self(table.whole().await?))
    }

    pub fn has_index_on(&self, column: &str) -> bool {
        let schema = &self.0.view.schema;
        schema.indexes().iter().any(|index| schema.field(index.column).name() == column)
    }

    /// In the order of their ids.
    pub async fn scan(&self, filter: Option<&str>) -> Result<Vec<Row>> {
        let columns = self.0.view.schema.columns().to_vec();
        let scan = query::scan(self.0.clone(), self.filter(filter), columns, None, Arc::default()).await?;
        Ok(by_id(&[collect(scan).await?]))
    }

    pub async fn count(&self, filter: Option<&str>) -> Result<usize> {
        query::count(self.0.clone(), self.filter(filter), Arc::default()).await
    }

    /// Ids and distances.
    pub async fn nearest(&self, vector: [f32; 2], limit: usize, filter: Option<&str>) -> Result<Vec<(i64, f32)>> {
        self.search(Some(VectorQuery { values: vector.into(), ..Default::default() }), None, limit, filter).await
    }

    /// Ids and scores.
    pub async fn matching(&self, words: &str, limit: usize, filter: Option<&str>) -> Result<Vec<(i64, f32)>> {
        self.search(None, Some(TextQuery { query: words.into(), ..Default::default() }), limit, filter).await
    }

    async fn search(
        &self,
        vector: Option<VectorQuery>,
        text: Option<TextQuery>,
        limit: usize,
        filter: Option<&str>,
    ) -> Result<Vec<(i64, f32)>> {
        let columns = self.0.view.schema.key().to_vec();
        let search = Search { vector, text, filter: self.filter(filter), columns, limit, offset: 0 };
        let found = collect(query::search(self.0.clone(), search, Arc::default()).await?).await?;
        let values = found.column(1).as_primitive::<Float32Type>().values().iter().copied();
        Ok(found.column(0).as_primitive::<Int64Type>().values().iter().copied().zip(values).collect())
    }

    fn filter(&self, sql: Option<&str>) -> Option<Filter> {
        sql.map(|sql| Filter::parse(&self.0.view.schema, sql, None).unwrap())
    }
}

pub async fn get(table: &Table, ids: &[i64]) -> Result<Vec<Row>> {
    Ok(Row::all_of(&collect(table.get(&keys(ids), table.columns(None)?).await?).await?))
}

/// The base table alone, in the order of its ids.
pub async fn read_with_stock_lance(stock: &lance::Dataset) -> Vec<Row> {
    by_id(&stock.scan().try_into_stream().await.unwrap().try_collect::<Vec<_>>().await.unwrap())
}

async fn collect(rows: Rows) -> Result<RecordBatch> {
    Ok(concat_batches(&rows.schema, &rows.batches.try_collect::<Vec<_>>().await?)?)
}

fn by_id(batches: &[RecordBatch]) -> Vec<Row> {
    let mut rows: Vec<_> = batches.iter().flat_map(Row::all_of).collect();
    rows.sort_by_key(|row| row.id);
    rows
}
