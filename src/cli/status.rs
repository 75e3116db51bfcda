//! `pennon status`.

use std::collections::BTreeMap;

use anyhow::Result;
use pennon_client::proto::{ShardStatus, StatusRequest, StatusResponse, TableStatus};

use super::Session;
use super::output::{grid, grouped, printable, size};
use crate::server;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon status\n  pennon status docs --disk")]
pub struct Status {
    /// Show this table alone, with its shards
    table: Option<String>,
    /// Also list the store, and show its bytes by kind
    #[arg(long)]
    disk: bool,
}

impl Status {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let request = StatusRequest { table: self.table.clone().unwrap_or_default(), disk: self.disk };
        let node =
            session.client.repeat(request, async |mut stub, request| stub.status(request).await).await?.into_inner();
        session.out.result(self.text(&node)?, server::status::json(&node))
    }

    fn text(&self, node: &StatusResponse) -> Result<String> {
        let [limit, reserved, cached] =
            [node.memory_limit_bytes, node.memory_reserved_bytes, node.memory_cached_bytes].map(size);
        let mut parts =
            vec![format!("pennon {}, with {reserved} in use and {cached} cached of {limit}", printable(&node.version))];
        if node.tables.is_empty() {
            return Ok(parts.remove(0) + "\nno tables");
        }
        let names = [
            "table",
            "live rows",
            "shards",
            "in memtables",
            "in generations",
            "in base table",
            "fragments",
            "version",
            "rows/s",
            "merge lag",
        ];
        parts.push(grid(names, node.tables.iter().map(table_row))?);
        if self.table.is_some() {
            let names = [
                "shard",
                "node",
                "epoch",
                "WAL position",
                "memtable rows",
                "memtable size",
                "unlinked",
                "generations",
                "replayed",
            ];
            parts.push(grid(names, node.tables.iter().flat_map(|table| &table.shards).map(shard_row))?);
        }
        if self.disk {
            parts.push(grid(["table", "kind", "on disk"], node.tables.iter().flat_map(disk_rows))?);
        }
        let lag = |table: &TableStatus| {
            Some(format!("{}: this replica lags by {:.2} s", printable(&table.table), table.replica_lag_seconds?))
        };
        parts.extend(node.tables.iter().filter_map(lag));
        let troubled = node.tables.iter().filter(|table| !table.error.is_empty());
        parts.extend(troubled.map(|table| printable(&format!("{}: {}", table.table, table.error)).into_owned()));
        Ok(parts.join("\n"))
    }
}

fn table_row(table: &TableStatus) -> [String; 10] {
    let sum = |of: fn(&ShardStatus) -> u64| grouped(table.shards.iter().map(of).sum());
    [
        table.table.clone(),
        grouped(table.rows),
        table.shards.len().to_string(),
        sum(|shard| shard.memtable_rows),
        sum(|shard| shard.generation_rows),
        grouped(table.base_rows),
        grouped(table.base_fragments),
        table.base_version.to_string(),
        grouped(table.ingest_rows_per_second.round() as u64),
        format!("{:.0} s", table.merge_lag_seconds),
    ]
}

fn shard_row(shard: &ShardStatus) -> [String; 9] {
    [
        shard.id.clone(),
        printable(&shard.node).into_owned(),
        shard.epoch.to_string(),
        shard.wal_position.to_string(),
        grouped(shard.memtable_rows),
        size(shard.memtable_bytes),
        grouped(shard.unlinked_rows),
        grouped(shard.generations),
        grouped(shard.replayed_rows),
    ]
}

fn disk_rows(table: &TableStatus) -> impl Iterator<Item = [String; 3]> {
    let kinds: BTreeMap<_, _> = table.disk_bytes.iter().map(|(kind, &bytes)| (kind.as_str(), bytes)).collect();
    let total = ("total", kinds.values().sum());
    kinds.into_iter().chain([total]).map(|(kind, bytes)| [table.table.clone(), kind.to_owned(), size(bytes)])
}
