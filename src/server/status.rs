//! What the node and its tables are doing, as far as a caller may see.

use pennon_client::proto::{ShardStatus, StatusRequest, StatusResponse, TableStatus};
use serde_json::{Value, json};

use super::access::{Caller, Right};
use super::convert;
use crate::error::Result;

pub(super) async fn of_node(caller: &Caller, StatusRequest { table, disk }: StatusRequest) -> Result<StatusResponse> {
    let mut tables = Vec::new();
    if table.is_empty() {
        for table in caller.tables().await? {
            let status = of_table(caller, &table, disk).await;
            tables.push(status.unwrap_or_else(|error| TableStatus {
                table,
                error: error.to_string(),
                ..Default::default()
            }));
        }
    } else {
        tables.push(of_table(caller, &table, disk).await?);
    }
    let budget = caller.budget();
    Ok(StatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        memory_limit_bytes: budget.limit() as u64,
        memory_reserved_bytes: (budget.reserved() + budget.bytes_in_transit()) as u64,
        memory_cached_bytes: budget.cache().bytes() as u64,
        tables,
    })
}

async fn of_table(caller: &Caller, name: &str, disk: bool) -> Result<TableStatus> {
    let (status, disk) = caller.catalog(name, Right::Read)?.status(name, disk).await?;
    let here = caller.cluster.as_ref().map_or("", |cluster| &cluster.me().address);
    Ok(TableStatus { disk_bytes: disk.into_iter().collect(), ..convert::table_status(name, here, status) })
}

/// With the field names of the `.proto` file.
pub fn json(node: &StatusResponse) -> Value {
    let shard = |shard: &ShardStatus| {
        json!({
            "id": shard.id,
            "node": shard.node,
            "epoch": shard.epoch,
            "wal_position": shard.wal_position,
            "memtable_rows": shard.memtable_rows,
            "memtable_bytes": shard.memtable_bytes,
            "unlinked_rows": shard.unlinked_rows,
            "generations": shard.generations,
            "generation_rows": shard.generation_rows,
            "replayed_rows": shard.replayed_rows,
        })
    };
    let table = |table: &TableStatus| {
        json!({
            "table": table.table,
            "rows": table.rows,
            "ingest_rows_per_second": table.ingest_rows_per_second,
            "merge_lag_seconds": table.merge_lag_seconds,
            "replica_lag_seconds": table.replica_lag_seconds,
            "shards": table.shards.iter().map(shard).collect::<Vec<_>>(),
            "base_version": table.base_version,
            "base_rows": table.base_rows,
            "base_fragments": table.base_fragments,
            "disk_bytes": table.disk_bytes,
            "error": table.error,
        })
    };
    json!({
        "version": node.version,
        "memory_limit_bytes": node.memory_limit_bytes,
        "memory_reserved_bytes": node.memory_reserved_bytes,
        "memory_cached_bytes": node.memory_cached_bytes,
        "tables": node.tables.iter().map(table).collect::<Vec<_>>(),
    })
}
