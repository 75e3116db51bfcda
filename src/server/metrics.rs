//! `/metrics`, for Prometheus.

use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use axum::Extension;
use axum::response::IntoResponse;
use http::header::CONTENT_TYPE;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::time::Instant;
use tonic::Code;

use super::access::{Caller, Right};
use super::rest::Failure;
use crate::budget::resident_bytes;
use crate::error::{Error, Result};
use crate::shard::{FENCINGS, ShardStatus};
use crate::table::TableStatus;

const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Values are not escaped, and need not be: they are our own names, and those of tables.
type Label = [(&'static str, String); 1];

static CALLS: LazyLock<Family<Label, Histogram>> = LazyLock::new(|| Family::new_with_constructor(latencies));
static ACKNOWLEDGEMENTS: LazyLock<Histogram> = LazyLock::new(latencies);
static REFUSALS: LazyLock<Family<Label, Counter>> = LazyLock::new(Family::default);

/// From 0.1 ms to 52 s.
fn latencies() -> Histogram {
    Histogram::new(exponential_buckets(0.0001, 2.0, 20))
}

pub(super) fn answered(call: &str, started: Instant) {
    CALLS.get_or_create(&[("call", call.to_owned())]).observe(started.elapsed().as_secs_f64());
}

pub(super) fn acknowledged(arrived: Instant) {
    ACKNOWLEDGEMENTS.observe(arrived.elapsed().as_secs_f64());
}

pub(super) fn refused(code: Code) {
    REFUSALS.get_or_create(&[("code", format!("{code:?}"))]).inc();
}

pub(super) async fn serve(Extension(caller): Extension<Caller>) -> impl IntoResponse {
    text(&caller).await.map(|text| ([(CONTENT_TYPE, FORMAT)], text)).map_err(Failure::from)
}

async fn text(caller: &Caller) -> Result<String> {
    let mut tables = Vec::new();
    let catalog = caller.whole_catalog(Right::Read)?;
    // Only the open ones, so that a scrape neither lists the store nor waits for a replay.
    for table in catalog.open_tables() {
        tables.push(([("table", table.name().to_owned())], table.status().await));
    }
    let mut registry = Registry::with_prefix("pennon");
    registry.register("call_seconds", "Time until a call's reply begins", CALLS.clone());
    registry.register("acknowledgement_seconds", "Time from a gRPC batch's arrival", ACKNOWLEDGEMENTS.clone());
    registry.register(
        "refusals",
        "Requests refused for their key, their origin or a limit of the port",
        REFUSALS.clone(),
    );
    registry.register("fencings", "Shards that another node has taken without a handover", FENCINGS.clone());
    catalog.store().register_metrics(&mut registry);

    let written = Family::<Label, Counter>::default();
    for (label, status) in &tables {
        written.get_or_create(label).inc_by(status.shards.iter().map(|shard| shard.written_rows).sum());
    }
    registry.register("written_rows", "Rows and deletes logged since the table was opened", written);

    let mut gauge = |name: &str, help: &str, values: Vec<(Label, f64)>| {
        let family = Family::<Label, Gauge<f64, AtomicU64>>::default();
        values.iter().for_each(|(label, value)| _ = family.get_or_create(label).set(*value));
        registry.register(name, help, family);
    };
    let budget = caller.budget();
    let memory = [
        ("limit", budget.limit()),
        ("reserved", budget.reserved()),
        ("in_transit", budget.bytes_in_transit()),
        ("cached", budget.cache().bytes()),
    ];
    let memory = memory.into_iter().chain(resident_bytes().map(|bytes| ("resident", bytes)));
    let memory = memory.map(|(kind, bytes)| ([("kind", kind.to_owned())], bytes as f64));
    gauge("memory_bytes", "The memory budget, its uses, and the process's real size", memory.collect());

    let lags = tables.iter().filter_map(|(label, status)| Some((label.clone(), status.replica_lag?.as_secs_f64())));
    gauge("replica_lag_seconds", "A replica's reads lack no write that is older than this", lags.collect());

    let mut of_tables = |name: &str, help: &str, of: fn(&TableStatus) -> f64| {
        gauge(name, help, tables.iter().map(|(label, status)| (label.clone(), of(status))).collect());
    };
    of_tables("rows", "Live rows", |table| table.rows as f64);
    of_tables("shards_owned", "The table's shards that this node holds", |table| table.shards.len() as f64);
    of_tables("unflushed_bytes", "The size of the memtables", |table| sum(table, |shard| shard.memtable_bytes));
    of_tables("unmerged_generations", "Generations that wait to be merged", |table| {
        sum(table, |shard| shard.generations)
    });
    of_tables("merge_lag_seconds", "The age of the oldest write that the base table lacks", |table| {
        table.merge_lag().as_secs_f64()
    });
    of_tables("failing", "1 if the table's status has an error", |table| table.error.is_some().into());
    of_tables("fenced", "1 if another node has taken the table over", |table| {
        matches!(table.error, Some(Error::Fenced { .. })).into()
    });

    if let Some(cluster) = &caller.cluster {
        let nodes = Gauge::<i64>::default();
        nodes.set(cluster.members().len() as i64);
        registry.register("cluster_nodes", "The members of the store's cluster", nodes);
    }

    let mut text = String::new();
    encode(&mut text, &registry).map_err(Error::internal)?;
    Ok(classic(&text))
}

/// From OpenMetrics to the text that `promtool` and every scraper read, whose comments give a counter's full name.
fn classic(text: &str) -> String {
    let counters = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(text.to_owned(), |text, name| text.replace(&format!(" {name} "), &format!(" {name}_total ")))
}

fn sum(table: &TableStatus, of: fn(&ShardStatus) -> u64) -> f64 {
    table.shards.iter().map(of).sum::<u64>() as f64
}
