//! `lancedb`'s calls on the MemWAL, which it calls RTE. Every table of Pennon's has one, so none can be disabled.

use serde_json::{Value, json};

use super::{Call, Failure, Outcome, reply};
use crate::server::access::Right;
use crate::shard::ShardStatus;
use crate::table::Job;

/// Sets the routing. Every index is kept up in every layer, which covers any list of them.
pub(super) async fn enable(call: &mut Call) -> Outcome {
    let table = call.open(Right::Admin).await?;
    let mut sharding = call.options.nested("sharding")?.ok_or_else(|| Failure::invalid("'sharding' is missing"))?;
    let buckets = match sharding.require::<String>("mode")?.as_str() {
        "unsharded" => None,
        "bucket" => Some((sharding.require("column")?, sharding.require("num_buckets")?)),
        other => return Err(Failure::unsupported(format!("sharding by '{other}'"))),
    };
    sharding.finish()?;
    for name in call.options.take::<Vec<String>>("maintained_indexes")?.unwrap_or_default() {
        if table.schema().indexes().iter().all(|spec| spec.name != name) {
            return Err(Failure::invalid(format!("the table has no index '{name}' that a shard can keep")));
        }
    }
    call.options.only("writer_config_defaults", json!({}))?;
    call.options.finish()?;
    call.catalog(Right::Admin)?.route_by(&call.name, buckets).await?;
    reply(json!({}))
}

pub(super) async fn spec(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    call.options.finish()?;
    let (schema, shards) = (table.schema(), table.shards().count());
    let sharding = match table.shard_column().filter(|_| shards > 1) {
        Some(column) => json!({ "mode": "bucket", "column": schema.field(column).name(), "num_buckets": shards }),
        None => json!({ "mode": "unsharded" }),
    };
    let indexes = Vec::from_iter(schema.indexes().iter().map(|spec| &spec.name));
    reply(json!({ "rte_spec": { "sharding": sharding, "maintained_indexes": indexes } }))
}

pub(super) async fn stats(call: &mut Call) -> Outcome {
    call.open(Right::Read).await?;
    let with_rows = call.options.flag("include_sstable_rows")?;
    call.options.finish()?;
    let (status, _) = call.catalog(Right::Read)?.status(&call.name, false).await?;
    let shards = Vec::from_iter(status.shards.iter().map(|shard| shard_stats(shard, with_rows)));
    reply(json!({ "rte_stats": { "table_shards": shards } }))
}

fn shard_stats(status: &ShardStatus, with_rows: bool) -> Value {
    let generations = status.listed.iter().map(
        |(number, bytes, rows)| json!({ "generation": number, "bytes": bytes, "rows": with_rows.then_some(rows) }),
    );
    json!({
        "shard_id": status.id.to_string(),
        "status": if status.has_failed { "Failed" } else { "Active" },
        "writer_epoch": status.epoch,
        "manifest_version": status.manifest_version,
        "current_generation": status.next_generation,
        "replay_after_wal_entry_position": status.flushed_position,
        "wal_entry_position_last_seen": status.wal_position,
        "sstables": Vec::from_iter(generations),
        // It would keep the client from asking for a merge, and `compact` waits its turn by itself.
        "compacting": false,
    })
}

pub(super) async fn flush(call: &mut Call) -> Outcome {
    run(call, Job::Flush).await
}

pub(super) async fn compact(call: &mut Call) -> Outcome {
    run(call, Job::Compact).await
}

async fn run(call: &mut Call, job: Job) -> Outcome {
    let table = call.open(Right::Write).await?;
    call.options.finish()?;
    table.start(job).finish().await?;
    reply(json!({}))
}
