//! The objects that cleanup must leave though no row or version refers to them: blobs that are on their way
//! into a row or being read, and files that are being written outside the lane of long jobs.
//!
//! Leases are in memory only. A write checks that its blobs exist, so after a restart the worst that can
//! happen to a blob that no row had yet is that it has to be uploaded again.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio::time::Instant;

/// How long an upload waits for its row, and a write whose outcome is unknown for its entry to land.
const LINGER: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Leases {
    /// Cleanup has this to itself from its last look at the leases until it has deleted.
    pub(super) sweeping: RwLock<()>,
    /// By an object's path in the table's folder.
    by_uri: Mutex<HashMap<String, Holders>>,
}

#[derive(Default)]
struct Holders {
    count: usize,
    until: Option<Instant>,
}

impl Holders {
    fn is_in_force(&self) -> bool {
        self.count > 0 || self.until.is_some_and(|until| Instant::now() < until)
    }
}

/// What becomes of a blob when its lease is dropped.
#[derive(Clone, Copy)]
enum Ending {
    Unchanged,
    Lingers,
    /// A row refers to it.
    Settled,
}

pub struct Lease {
    leases: Arc<Leases>,
    uris: Vec<String>,
    ending: Ending,
}

impl Leases {
    /// For an object that is yet to be written.
    pub fn on_new(self: &Arc<Self>, uri: String) -> Lease {
        self.lease(vec![uri])
    }

    /// Those of the objects that exist once this returns stay.
    pub async fn on_stored(self: &Arc<Self>, uris: Vec<String>) -> Lease {
        let _guard = self.sweeping.read().await;
        self.lease(uris)
    }

    pub(super) fn covers(&self, uri: &str) -> bool {
        self.by_uri.lock().get(uri).is_some_and(Holders::is_in_force)
    }

    pub(super) fn forget_expired(&self) {
        self.by_uri.lock().retain(|_, holders| holders.is_in_force());
    }

    fn lease(self: &Arc<Self>, uris: Vec<String>) -> Lease {
        let mut by_uri = self.by_uri.lock();
        uris.iter().for_each(|uri| by_uri.entry(uri.clone()).or_default().count += 1);
        Lease { leases: self.clone(), uris, ending: Ending::Unchanged }
    }
}

impl Lease {
    /// Makes it last a while after it is dropped, unless it is settled.
    pub fn lingering(mut self) -> Self {
        self.ending = Ending::Lingers;
        self
    }

    /// Ends it, since the write that it was for has been applied.
    pub fn settle(mut self) {
        self.ending = Ending::Settled;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut by_uri = self.leases.by_uri.lock();
        for uri in &self.uris {
            let holders = by_uri.get_mut(uri).expect("an entry stays while it has holders");
            holders.count -= 1;
            match self.ending {
                Ending::Unchanged => {}
                Ending::Lingers => holders.until = Some(Instant::now() + LINGER),
                Ending::Settled => holders.until = None,
            }
            if !holders.is_in_force() {
                by_uri.remove(uri);
            }
        }
    }
}
