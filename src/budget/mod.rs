//! One memory budget for the whole node.
//!
//! Memory that cannot be dropped (memtables, masks, queued requests, a job's working set) is
//! reserved. The cache gets what is left. Writers are admitted only while reservations are under
//! a share of the limit, which is what slows them when they outrun flushing.

mod cache;
mod machine;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub use cache::{Cache, Cached};
pub use machine::available_memory;

/// The percentage of the limit that may be reserved before writers wait.
const WRITE_SHARE: usize = 70;
/// The percentage that the cache keeps even so, because flushes and merges read through it.
const CACHE_FLOOR: usize = 10;
/// Resizing the cache takes its lock, so it follows the reservations in this many steps.
const CACHE_STEPS: usize = 128;

#[derive(Clone)]
pub struct Budget(Arc<Shared>);

struct Shared {
    limit: usize,
    reserved: Mutex<usize>,
    cache: Cache,
    released: Notify,
    pressure: Notify,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared {
            limit,
            reserved: Mutex::new(0),
            cache: Cache::new(limit),
            released: Notify::new(),
            pressure: Notify::new(),
        }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn reserved(&self) -> usize {
        *self.0.reserved.lock()
    }

    /// What one flush, merge or index build may plan to hold at a time.
    pub fn job_bytes(&self) -> usize {
        self.0.limit / 5
    }

    pub fn cache(&self) -> &Cache {
        &self.0.cache
    }

    /// Accounts for memory that is needed whether or not there is room.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        let mut reservation = Reservation { budget: self.clone(), bytes: 0 };
        reservation.resize(bytes);
        reservation
    }

    /// Waits until writers may use more memory. The caller sets the deadline.
    pub async fn room(&self) {
        loop {
            let released = self.0.released.notified();
            if !self.is_tight() {
                return;
            }
            self.0.pressure.notify_waiters();
            released.await;
        }
    }

    /// Whether writers have to wait.
    fn is_tight(&self) -> bool {
        self.reserved() >= self.0.limit / 100 * WRITE_SHARE
    }

    /// Returns once the budget is tight, so that holders of memory can give some back.
    pub async fn pressure(&self) {
        let pressure = self.0.pressure.notified();
        if !self.is_tight() {
            pressure.await;
        }
    }
}

impl std::fmt::Debug for Budget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Budget({} of {} bytes reserved)", self.reserved(), self.limit())
    }
}

/// Memory that counts against the budget until this is dropped.
#[derive(Debug)]
pub struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) {
        let shared = &self.budget.0;
        let step = (shared.limit / CACHE_STEPS).max(1);
        let mut reserved = shared.reserved.lock();
        let steps_before = *reserved / step;
        *reserved = *reserved - self.bytes + bytes;
        if *reserved / step != steps_before {
            shared.cache.resize(shared.limit.saturating_sub(*reserved).max(shared.limit / 100 * CACHE_FLOOR));
        }
        drop(reserved);
        if bytes < self.bytes {
            shared.released.notify_waiters();
        }
        self.bytes = bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}
