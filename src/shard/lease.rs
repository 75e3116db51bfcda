//! Why a read from an owner's memory is not stale.
//!
//! A successor acknowledges and shows nothing until a lease's length after its claim. So an owner that saw no
//! claim at some time may answer the reads that start within that length of it. This assumes that
//! the two clocks run at rates within a tenth of each other, and that neither stops. Writes need no clock.
//! There is no wait after an owner that has released the shard, or whose `witness` shows that it has ended.

use std::sync::Arc;
use std::time::Duration;

use crossbeam::atomic::AtomicCell;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::state::State;
use crate::error::Result;

pub(super) struct Lease {
    length: Duration,
    /// There was no successor at this time.
    confirmed: AtomicCell<Instant>,
    predecessors_end: Instant,
    renewing: Arc<Mutex<()>>,
}

impl Lease {
    /// `confirmed` is after our claim.
    pub fn new(length: Duration, confirmed: Instant, was_released: bool) -> Self {
        let predecessors_end = if was_released { confirmed } else { confirmed + length.mul_f32(1.1) };
        Self { length, confirmed: confirmed.into(), predecessors_end, renewing: Arc::default() }
    }

    pub fn predecessors_are_gone(&self) -> bool {
        Instant::now() >= self.predecessors_end
    }

    pub async fn outlast_predecessors(&self) {
        if !self.predecessors_are_gone() {
            tokio::time::sleep_until(self.predecessors_end).await;
        }
    }

    fn age_at(&self, start: Instant) -> Duration {
        start.saturating_duration_since(self.confirmed.load())
    }
}

/// Whether a read that began at `start` may go ahead at once. Reads keep the lease fresh, so an idle shard costs nothing.
pub(super) fn holds(state: &Arc<State>, start: Instant) -> bool {
    let lease = &state.lease;
    let age = lease.age_at(start);
    if age > lease.length / 2
        && let Ok(turn) = lease.renewing.clone().try_lock_owned()
    {
        let state = state.clone();
        tokio::spawn(async move {
            // If this fails the lease runs out, and a read then meets the error itself.
            let _ = renew(&state).await;
            drop(turn);
        });
    }
    age <= lease.length && state.check().is_ok()
}

/// Waits until a read that began at `start` may go ahead.
pub(super) async fn confirm(state: &State, start: Instant) -> Result<()> {
    let _turn = state.lease.renewing.lock().await;
    state.check()?;
    if state.lease.age_at(start) > state.lease.length {
        renew(state).await?;
    }
    Ok(())
}

async fn renew(state: &State) -> Result<()> {
    let asked = Instant::now();
    state.notice(state.manifests.refresh().await)?;
    state.lease.confirmed.store(asked);
    Ok(())
}
