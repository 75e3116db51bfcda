//! Limits how many compactions, index builds and checks run on the node, as each may hold `Budget::job_bytes`.

use tokio::sync::{Mutex, MutexGuard};

use super::Budget;

/// A job of fewer rows takes seconds.
const SHORT_JOB_ROWS: u64 = 1 << 18;

/// One short job and one long one, so that fragments do not pile up behind another table's long rewrite.
#[derive(Default)]
pub(super) struct Slots {
    short: Mutex<()>,
    long: Mutex<()>,
}

impl Budget {
    /// Waits for the right to run a job over this many rows. Flushes and merges need none, and its
    /// holder may wait for them, but never for a second slot.
    pub async fn job_slot(&self, rows: u64) -> MutexGuard<'_, ()> {
        let slots = &self.0.slots;
        if rows < SHORT_JOB_ROWS { slots.short.lock().await } else { slots.long.lock().await }
    }
}
