//! Times a table's searches in this process, one at a time, with no socket or client in the way.
//!
//! `engine STORE TABLE QUERIES.arrow [EF...]` takes over a table in a folder, whose node must have stopped, and moves
//! none of its rows between layers. The queries are a `vector` column of float32, a `text` column, or both.
//! It prints a line of JSON for the texts, and one for the vectors with the default `ef` and with each given one.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use arrow::array::{AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::Float32Type;
use arrow::ipc::reader::FileReader;
use arrow::util::display::array_value_to_string;
use futures::TryStreamExt;
use pennon::budget::{Budget, available_memory};
use pennon::query::text::TextQuery;
use pennon::query::vector::VectorQuery;
use pennon::query::{self, Search};
use pennon::runtime::Runtimes;
use pennon::schema::FieldId;
use pennon::shard::Settings;
use pennon::store::Store;
use pennon::table::{Catalog, Table};
use serde_json::{Value, json};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const LIMIT: usize = 10;

type Query = (Option<VectorQuery>, Option<TextQuery>);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1).filter(|argument| argument != "--bench"));
    let [store, table, queries, efforts @ ..] = &arguments[..] else {
        bail!("usage: engine STORE TABLE QUERIES.arrow [EF...]");
    };
    let efforts = efforts.iter().map(|ef| ef.parse().map(Some)).collect::<Result<Vec<Option<usize>>, _>>()?;
    let file = FileReader::try_new(File::open(queries)?, None)?;
    let queries = concat_batches(&file.schema(), &file.collect::<Result<Vec<_>, _>>()?)?;

    let budget = Budget::new(available_memory() / 2);
    let settings = Settings::new(&budget).without_maintenance();
    let catalog = Catalog::new(Store::open(store, budget)?, settings, Runtimes::start()?);
    let table = catalog.table(table).await?;
    while table.status().await.shards.iter().any(|shard| shard.unlinked_rows > 0) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    if let Some(texts) = queries.column_by_name("text") {
        let query = |text: &str| (None, Some(TextQuery { query: text.into(), ..TextQuery::default() }));
        let queries = Vec::from_iter(texts.as_string::<i32>().iter().flatten().map(query));
        println!("{}", measure(&table, &queries, json!({"kind": "text"})).await?);
    }
    if let Some(vectors) = queries.column_by_name("vector") {
        for ef in [None].into_iter().chain(efforts) {
            let queries = Vec::from_iter(vectors.as_fixed_size_list().iter().flatten().map(|vector| {
                let values = vector.as_primitive::<Float32Type>().values().to_vec();
                (Some(VectorQuery { values, ef, ..VectorQuery::default() }), None)
            }));
            println!("{}", measure(&table, &queries, json!({"kind": "vector", "ef": ef})).await?);
        }
    }
    catalog.close().await;
    Ok(())
}

/// A first pass warms the cache and notes the keys. `ranking` reads no column, as a library that returns row numbers.
async fn measure(table: &Table, queries: &[Query], mut figures: Value) -> Result<Value> {
    let key = &table.schema().key()[..1];
    let mut keys = Vec::new();
    for query in queries {
        let batches = search(table, query.clone(), key).await?;
        let rows = batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |row| (batch.column(0), row)));
        keys.push(rows.map(|(column, row)| array_value_to_string(column, row)).collect::<Result<Vec<_>, _>>()?);
    }
    figures["keys"] = keys.into();
    for (prefix, columns) in [("", key), ("ranking_", &[][..])] {
        let mut times = Vec::new();
        for query in queries.iter().cloned() {
            let start = Instant::now();
            search(table, query, columns).await?;
            times.push(start.elapsed());
        }
        times.sort_unstable();
        for percent in [50, 99] {
            let time = times[times.len() * percent / 100];
            figures[format!("{prefix}p{percent}_ms")] = (1e3 * time.as_secs_f64()).into();
        }
    }
    Ok(figures)
}

async fn search(table: &Table, (vector, text): Query, columns: &[FieldId]) -> Result<Vec<RecordBatch>> {
    let search = Search { vector, text, filter: None, columns: columns.to_vec(), limit: LIMIT, offset: 0 };
    Ok(query::search(table.whole().await?, search, Arc::default()).await?.batches.try_collect().await?)
}
