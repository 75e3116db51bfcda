//! One memory budget for the whole node.
//!
//! Memory that cannot be dropped (memtables, masks, queued requests, a job's working set) is
//! reserved. The cache gets what is left. Writers are admitted only while reservations are under
//! a share of the limit, which is what slows them when they outrun flushing.

mod cache;
mod machine;
mod resident;
mod slots;
mod transit;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub use cache::{Cache, Cached};
pub use machine::available_memory;
pub use resident::resident_bytes;
pub use transit::{InTransit, send_unless_in_the_way};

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
    accounts: Mutex<Accounts>,
    cache: Cache,
    released: Notify,
    pressure: Notify,
    slots: slots::Slots,
}

#[derive(Default)]
struct Accounts {
    reserved: usize,
    /// What the process holds that nobody has reserved, and the cache must do without.
    withheld: usize,
    in_transit: usize,
}

impl Accounts {
    fn taken(&self) -> usize {
        self.reserved + self.withheld + self.in_transit
    }
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Accounts)) {
        let step = (self.limit / CACHE_STEPS).max(1);
        let mut accounts = self.accounts.lock();
        let steps_before = accounts.taken() / step;
        change(&mut accounts);
        let taken = accounts.taken();
        if taken / step != steps_before {
            self.cache.resize(self.limit.saturating_sub(taken).max(self.limit / 100 * CACHE_FLOOR));
        }
    }
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared {
            limit,
            accounts: Mutex::default(),
            cache: Cache::new(limit),
            released: Notify::new(),
            pressure: Notify::new(),
            slots: Default::default(),
        }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn reserved(&self) -> usize {
        self.0.accounts.lock().reserved
    }

    /// What one flush, merge or index build may plan to hold at a time.
    pub fn job_bytes(&self) -> usize {
        self.0.limit / 5
    }

    /// The most memory that one write may take. It is held twice while it is logged, and whole by a replay.
    pub fn write_bytes(&self) -> usize {
        (self.0.limit / 4).clamp(16 << 20, 1 << 30)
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

    fn withhold_from_cache(&self, bytes: usize) {
        self.0.change(|accounts| accounts.withheld = bytes);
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
        shared.change(|accounts| accounts.reserved = accounts.reserved - self.bytes + bytes);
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
