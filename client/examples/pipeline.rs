//! Writes numbered batches exactly once, patches and deletes some rows, and reads it all back from the change feed.
//!
//! Start `pennon serve`, and run `cargo run -p pennon-client --example pipeline`, twice.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::util::pretty::print_batches;
use pennon_client::proto::{ChangesRequest, CreateTableRequest, StreamSettings};
use pennon_client::{Client, Code, Result, Write, encode_schema};

fn orders(ids: &[i64], cents: i64) -> Result<RecordBatch> {
    let column = |values: Vec<i64>| Arc::new(Int64Array::from(values)) as ArrayRef;
    Ok(RecordBatch::try_from_iter([("id", column(ids.to_vec())), ("cents", column(vec![cents; ids.len()]))])?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = std::env::var("PENNON_SERVER").unwrap_or("127.0.0.1:7433".into());
    let client = Client::connect(&address).await?;
    let table = CreateTableRequest {
        table: "orders".into(),
        schema: encode_schema(orders(&[], 0)?.schema_ref())?,
        key: vec!["id".into()],
        settings: Some(StreamSettings { feed_seconds: Some(3600.0), ..Default::default() }),
        ..Default::default()
    };
    match client.stub().create_table(table).await {
        Err(status) if status.code() != Code::AlreadyExists => return Err(status.into()),
        _ => println!("last applied: {:?}", client.last_applied("orders", "importer").await?),
    }

    // The second run sends the same numbers, so its batches are duplicates and change nothing.
    let mut importer = client.producer("orders", "importer");
    importer.send(1, Write::upsert(orders(&[1, 2, 3], 500)?)).await?;
    importer.send(2, Write::upsert(orders(&[3, 4], 700)?).if_absent()).await?;
    importer.send(3, Write::patch(orders(&[2], 0)?)).await?;
    importer.send(4, Write::delete_where("cents = 0")).await?;
    let done = importer.wait().await?;
    println!("applied {}, skipped {}, duplicates {}", done.applied, done.skipped, done.duplicates);

    let ends = client.cursors("orders").await?;
    let all = ChangesRequest { table: "orders".into(), after: ends.earliest, until: ends.latest, ..Default::default() };
    let mut changes = client.changes(all).await?;
    while let Some(batch) = changes.next().await? {
        if batch.rows.num_rows() > 0 {
            print_batches(&[batch.rows])?;
        }
    }
    Ok(())
}
