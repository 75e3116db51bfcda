//! What a stream processor is promised: exactly once, order by sequence, conditional writes, and the change feed.

mod conditions;
mod feed;
mod once;
mod reshard;

use std::sync::Arc;

use pennon::error::Result;
use pennon::format::wal::Origin;
use pennon::query::filter::Filter;
use pennon::shard::Sequence;
use pennon::table::{Change, Definition, Job, Outcome, PATIENCE, Pending};

use crate::kit::*;

/// Where the earlier writes of a test are when the later ones come.
#[derive(Debug, Clone, Copy)]
enum Place {
    Memtable,
    Replayed,
    Flushed,
    Merged,
    MergedAndRestarted,
}

const PLACES: [Place; 5] = [Place::Memtable, Place::Replayed, Place::Flushed, Place::Merged, Place::MergedAndRestarted];

impl Place {
    async fn bring(self, world: &World, docs: Docs) -> Docs {
        println!("{self:?}");
        match self {
            Self::Memtable | Self::Replayed => {}
            Self::Flushed => drop(docs.run(Job::Flush).await),
            Self::Merged | Self::MergedAndRestarted => drop(docs.optimize().await),
        }
        if matches!(self, Self::Replayed | Self::MergedAndRestarted) { world.crash(docs).await } else { docs }
    }
}

/// `price` is its sequence.
fn sequenced() -> Definition {
    Definition { sequence: Some("price".into()), ..definition() }
}

fn version(id: i64, sequence: i64, text: &str) -> Row {
    Row { price: Some(sequence), ..row(id, text) }
}

fn upsert(rows: &[Row]) -> Change {
    Change::Upsert(Row::batch(rows))
}

fn delete_at(rows: &[Row]) -> Change {
    Change::Delete(Row::batch(rows).project(&[0, 1]).unwrap())
}

fn filter(docs: &Docs, sql: &str) -> Arc<Filter> {
    Arc::new(Filter::parse(docs.table.schema(), sql, None).unwrap())
}

fn from(producer: &str, number: u64) -> Origin {
    Origin { producer: producer.into(), number, ..Origin::default() }
}

async fn queue(docs: &Docs, change: Change, origin: Origin, sequence: &Sequence) -> Result<Pending> {
    docs.table.submit(docs.table.route(change)?, origin, sequence, PATIENCE).await
}

async fn write(docs: &Docs, change: Change, origin: Origin) -> Result<Outcome> {
    queue(docs, change, origin, &Sequence::default()).await?.wait().await
}

/// Applied, skipped and duplicates.
async fn counts(docs: &Docs, change: Change, origin: Origin) -> [usize; 3] {
    let outcome = write(docs, change, origin).await.unwrap();
    [outcome.applied, outcome.skipped, outcome.duplicates]
}
