//! What clients ask of a node of a cluster. Each runs as a task of that node, as a call to the server does.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use pennon::error::{Error, Result};
use pennon::format::wal::Origin;
use pennon::table::Lane;
use tokio::sync::mpsc;

use super::history::History;
use crate::kit::oracle::{self, KEYS};
use crate::kit::{Row, get, ids};
use crate::simulation::clients::{ANONYMOUS, Client, PATIENCE, TABLE};

pub struct Caller {
    pub client: Client,
    pub history: Arc<Mutex<History>>,
}

impl Caller {
    /// Sends each of the history's writes that it is given, without waiting between them, until one fails.
    pub async fn stream(&self, producer: &str, mut writes: mpsc::UnboundedReceiver<usize>) -> Result<()> {
        let (submitted, mut queue) = mpsc::unbounded_channel();
        let submit_all = async move {
            let mut lane = Lane::default();
            while let Some(at) = writes.recv().await {
                let (write, number) = {
                    let history = self.history.lock();
                    (history.write(at), history.number(at))
                };
                let anonymous = producer == ANONYMOUS;
                let origin = Origin { producer: producer.into(), number, anonymous, ..Origin::default() };
                let submit = async {
                    let table = self.client.catalog.writable(TABLE).await?;
                    let batch = table.route(write.change())?;
                    lane.submit(table, batch, origin, PATIENCE).await
                };
                let pending = submit.await;
                let has_failed = pending.is_err();
                if submitted.send((at, write, pending)).is_err() || has_failed {
                    break;
                }
            }
            Result::<()>::Ok(())
        };
        let acknowledge_all = async {
            while let Some((at, write, pending)) = queue.recv().await {
                let outcome = pending?.wait().await?;
                let (named, counted) = (write.ids().len(), outcome.applied + outcome.skipped + outcome.duplicates);
                assert!(named == 0 || named == counted, "{outcome:?} for {write:?}");
                self.history.lock().acknowledge(at);
            }
            Result::<()>::Ok(())
        };
        futures::try_join!(submit_all, acknowledge_all).map(drop)
    }

    /// With no producer, as over REST. The server makes such a write again if it is told `Moved`.
    pub async fn write_once(&self, at: usize) -> Result<()> {
        let change = self.history.lock().write(at).change();
        let outcome = async { self.client.catalog.writable(TABLE).await?.write(change).await }.await;
        match outcome {
            Ok(_) => self.history.lock().acknowledge(at),
            Err(Error::Moved(_)) => self.history.lock().refuse(at),
            Err(_) => {}
        }
        outcome.map(drop)
    }

    pub async fn get(&mut self) -> Result<()> {
        let (start, ids) = (self.history.lock().now(), oracle::distinct_ids(&mut self.client.random));
        let rows = get(&*self.client.table().await?, &ids).await?;
        self.history.lock().read(start, Some(ids), &rows);
        Ok(())
    }

    pub async fn scan(&mut self) -> Result<Vec<Row>> {
        let start = self.history.lock().now();
        let rows = self.client.snapshot().await?.scan(None).await?;
        self.history.lock().read(start, None, &rows);
        Ok(rows)
    }

    /// Checks every kind of read against a scan. Each takes its own snapshots of the other nodes, so no write may
    /// be under way.
    pub async fn check_reads(&mut self) -> Result<Vec<Row>> {
        let (rows, snapshot) = (self.scan().await?, self.client.snapshot().await?);
        oracle::check_reads(&mut self.client.random, &snapshot, &rows).await?;
        Ok(rows)
    }

    /// For while writes go on.
    pub async fn search(&mut self) -> Result<()> {
        let snapshot = self.client.snapshot().await?;
        let mut rankings = Vec::new();
        if snapshot.has_index_on("vector") {
            rankings.push(snapshot.nearest([0.0, 0.0], KEYS as usize, None).await?);
        }
        if snapshot.has_index_on("text") {
            rankings.push(snapshot.matching("red owl", KEYS as usize, None).await?);
        }
        for hits in rankings {
            assert_eq!(BTreeSet::from_iter(ids(&hits)).len(), hits.len(), "a search has a key twice: {hits:?}");
        }
        self.scan().await.map(drop)
    }

    /// Reads the change feed, if there is one, from where the last reader got to. Returns the rows that it leads to.
    pub async fn follow(&self) -> Result<Option<Vec<Row>>> {
        let Some((cursor, mut rows)) = self.history.lock().mirror.clone() else { return Ok(None) };
        let (changes, cursor) = self.client.changes_after(&cursor).await?;
        for (old, new) in changes {
            let id = old.as_ref().or(new.as_ref()).unwrap().id;
            assert_eq!(rows.remove(&id), old, "the feed has lost or repeated a change before {new:?}");
            rows.extend(new.map(|row| (id, row)));
        }
        self.history.lock().mirror = Some((cursor, rows.clone()));
        Ok(Some(rows.into_values().collect()))
    }
}
