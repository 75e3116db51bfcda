//! The page's search box: a few rows, as text to show.

use std::sync::Arc;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use futures::TryStreamExt;
use lance_arrow::json::convert_lance_json_to_arrow;
use pennon_client::proto;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::Result;
use crate::query;
use crate::server::access::{Caller, Right};
use crate::server::convert;

const ROWS: u32 = 10;
const CELL_CHARACTERS: usize = 300;

/// With neither words nor a vector, it shows some rows that pass the filter.
#[derive(Deserialize)]
pub(super) struct Query {
    table: String,
    text: Option<String>,
    vector: Option<Vec<f32>>,
    filter: Option<String>,
}

impl Query {
    pub async fn run(self, caller: &Caller) -> Result<Value> {
        let table = caller.table(&self.table, Right::Read).await?.reader(None).await?;
        let request = proto::SearchRequest {
            text: self.text.map(|query| proto::TextQuery { query, ..Default::default() }),
            vector: self.vector.map(|values| proto::VectorQuery { values, ..Default::default() }),
            filter: self.filter.map(|sql| proto::Filter { sql, ..Default::default() }),
            limit: Some(ROWS),
            ..Default::default()
        };
        let read = async move {
            let mut search = convert::search(&table, request)?;
            search.columns.retain(|&column| is_readable(table.schema().field(column).data_type()));
            let view = table.view().await?;
            let mut found = match search {
                query::Search { vector: None, text: None, filter, columns, limit, .. } => {
                    query::scan(view, filter, columns, Some(limit), Arc::default()).await?
                }
                search => query::search(view, search, Arc::default()).await?,
            };
            let mut rows = Vec::new();
            while let Some(batch) = found.batches.try_next().await? {
                rows.extend(cells(&convert_lance_json_to_arrow(&batch)?)?);
            }
            let columns: Vec<_> = found.schema.fields().iter().map(|field| field.name()).collect();
            Ok(json!({ "columns": columns, "rows": rows }))
        };
        caller.runtimes().read(read).await
    }
}

/// Vectors would fill the page, and tell a reader nothing.
fn is_readable(kind: &DataType) -> bool {
    !matches!(kind, DataType::FixedSizeList(item, _) if item.data_type().is_floating())
}

/// As text, since JavaScript would round a large integer.
fn cells(batch: &RecordBatch) -> Result<Vec<Vec<Option<String>>>> {
    let (options, mut rows) = (FormatOptions::new(), vec![Vec::new(); batch.num_rows()]);
    for column in batch.columns() {
        let formatter = ArrayFormatter::try_new(column, &options)?;
        for (row, cells) in rows.iter_mut().enumerate() {
            cells.push(column.is_valid(row).then(|| shortened(formatter.value(row).to_string())));
        }
    }
    Ok(rows)
}

fn shortened(text: String) -> String {
    match text.char_indices().nth(CELL_CHARACTERS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
