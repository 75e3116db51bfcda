//! What clients ask of a node. Each runs as a task of that node, as a call to the server does.

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::{DataType, Field};
use parking_lot::Mutex;
use pennon::error::{Error, Result};
use pennon::format::wal::Origin;
use pennon::schema::{Alteration, IndexKind};
use pennon::shard::Sequence;
use pennon::table::{Catalog, Job, Table};
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::history::History;
use super::plan::{CELLS, pick};
use crate::kit::model::Changed;
use crate::kit::{Row, Snapshot, feed, get, oracle};

pub const TABLE: &str = "docs";
/// How the names begin of the producers whose writes go only to the shards that have their keys.
pub const ANONYMOUS: &str = "anonymous";
const SPARE: &str = "spare";
/// How long a write waits for room.
pub const PATIENCE: Duration = Duration::from_secs(5);
/// How long a node may take to recover by itself once the faults have ended.
const RECOVERY: Duration = Duration::from_secs(180);

pub struct Client {
    pub catalog: Arc<Catalog>,
    pub history: Arc<Mutex<History>>,
    pub random: StdRng,
}

impl Client {
    pub async fn table(&self) -> Result<Arc<Table>> {
        self.catalog.table(TABLE).await
    }

    /// Streams a producer's writes from the first that is not acknowledged, without waiting between them.
    pub async fn write(&self, producer: &str) -> Result<()> {
        let writes = self.history.lock().unacknowledged(producer);
        let (submitted, mut queue) = mpsc::unbounded_channel();
        let submit = async move {
            let sequence = Sequence::default();
            for (id, write) in writes {
                let anonymous = producer.starts_with(ANONYMOUS);
                let origin = Origin { producer: producer.into(), number: id.number, anonymous, ..Origin::default() };
                let table = self.catalog.writable(TABLE).await?;
                let pending = table.submit(table.route(write.change())?, origin, &sequence, PATIENCE).await?;
                let _ = submitted.send((id, write, pending));
            }
            Ok(())
        };
        let acknowledge = async {
            while let Some((id, write, pending)) = queue.recv().await {
                let outcome = pending.wait().await?;
                assert_eq!(outcome.applied + outcome.skipped + outcome.duplicates, write.ids().len(), "{write:?}");
                self.history.lock().acknowledge(&id);
            }
            Result::<()>::Ok(())
        };
        let (submitted, acknowledged) = futures::join!(submit, acknowledge);
        acknowledged.and(submitted)
    }

    pub async fn get(&mut self) -> Result<()> {
        let (floor, ids) = (self.history.lock().floor(), oracle::distinct_ids(&mut self.random));
        let rows = get(&*self.table().await?, &ids).await?;
        self.history.lock().check(&floor, Some(&ids), &rows);
        Ok(())
    }

    /// Scans a snapshot, and checks every other kind of read of it against that.
    pub async fn read(&mut self) -> Result<Vec<Row>> {
        let floor = self.history.lock().floor();
        let snapshot = self.snapshot().await?;
        let rows = snapshot.scan(None).await?;
        self.history.lock().check(&floor, None, &rows);
        oracle::check_reads(&mut self.random, &snapshot, &rows).await?;
        Ok(rows)
    }

    pub async fn snapshot(&mut self) -> Result<Snapshot> {
        let snapshot = Snapshot::of(&*self.table().await?).await?;
        // A slow reader's files must outlast merges and cleanups.
        if self.random.random_bool(0.2) {
            sleep(Duration::from_millis(self.random.random_range(0..5000))).await;
        }
        Ok(snapshot)
    }

    /// Reads the change feed, if there is one, from where the last reader got to.
    pub async fn follow(&self) -> Result<()> {
        let Some(from) = self.history.lock().bookmark.clone() else { return Ok(()) };
        let floor = self.history.lock().floor();
        let (changes, cursor) = self.changes_after(&from.cursor).await?;
        self.history.lock().check_feed(&floor, &from, &changes, cursor);
        Ok(())
    }

    /// Also gives the cursor of the last.
    pub async fn changes_after(&self, cursor: &str) -> Result<(Vec<Changed>, String)> {
        let table = self.table().await?;
        let mut request = feed::request(&table, Some(cursor)).await?;
        request.previous.retain(|&column| table.schema().field(column).name() != SPARE);
        feed::read(&table, request).await
    }

    pub async fn run(&self, job: Job) -> Result<()> {
        let report = self.table().await?.start(job).finish().await?;
        assert_eq!(report.problems, Vec::<String>::new());
        Ok(())
    }

    /// Rebuilds an index, or adds or drops a column that no write has. Either hands the shards over to a new `Table`.
    pub async fn alter(&mut self) -> Result<()> {
        let alteration = match self.table().await?.schema().column(SPARE) {
            _ if self.random.random_bool(0.3) => {
                // An index is only built anew under another name.
                let name = Some(format!("price_{}", self.random.random::<u8>()));
                Alteration::CreateIndex { column: "price".into(), kind: IndexKind::BTree, name, replace: true }
            }
            Ok(_) => Alteration::Drop(SPARE.into()),
            Err(_) => Alteration::Add(Field::new(SPARE, DataType::Int64, true)),
        };
        match self.catalog.alter(TABLE, vec![alteration]).finish().await {
            // Another client was quicker.
            Err(Error::Invalid(reason) | Error::AlreadyExists(reason)) if reason.contains(SPARE) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub async fn reshard(&mut self) -> Result<()> {
        self.catalog.reshard(TABLE, pick(&mut self.random, [1, 2, 3, CELLS]), None).await.map(drop)
    }

    /// Fails as the table's background work does.
    pub async fn status(&self) -> Result<()> {
        self.table().await?.status().await.error.map_or(Ok(()), Err)
    }

    /// Waits until the node takes a write, and has merged everything if it does that by itself.
    pub async fn await_recovery(&self, producer: &str) -> Result<()> {
        let deadline = Instant::now() + RECOVERY;
        loop {
            let outcome = async {
                self.write(producer).await?;
                let table = self.table().await?;
                let status = table.status().await;
                let is_merged = status.shards.iter().all(|shard| shard.memtable_rows + shard.generations == 0);
                status.error.map_or(Ok(is_merged || !table.shards().settings().maintain), Err)
            };
            match tokio::time::timeout_at(deadline, outcome).await.expect("a call never ended") {
                Ok(true) => return Ok(()),
                outcome @ (Ok(false) | Err(Error::Unavailable(_) | Error::Internal(_))) => {
                    assert!(Instant::now() < deadline, "the node did not recover: {outcome:?}");
                }
                Err(error) => return Err(error),
            }
            sleep(Duration::from_secs(4)).await;
        }
    }
}
