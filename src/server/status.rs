//! What the node and its tables are doing, as far as a caller may see.

use pennon_client::proto::{StatusRequest, StatusResponse, TableStatus};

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
        memory_reserved_bytes: budget.reserved() as u64,
        memory_cached_bytes: budget.cache().bytes() as u64,
        tables,
    })
}

async fn of_table(caller: &Caller, name: &str, disk: bool) -> Result<TableStatus> {
    let table = caller.table(name, Right::Read).await?;
    let mut status = convert::table_status(name, table.status().await);
    if disk {
        status.disk_bytes = table.disk_use().await?.into_iter().map(|(kind, bytes)| (kind.into(), bytes)).collect();
    }
    Ok(status)
}
