//! The memory that large requests hold, from their arrival until they have been served.
//!
//! They share a fixed amount, and wait their turn for it. Requests that have arrived in part could
//! fill it and wait for each other, so one request at a time may overdraw it and finish.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::{Budget, InTransit};
use crate::error::{Error, Result};
use crate::server::limits::{self, WAITING_REQUESTS};

const PATIENCE: Duration = Duration::from_secs(120);

pub(super) struct Share {
    budget: Budget,
    bytes: Arc<Semaphore>,
    overdraft: Arc<Semaphore>,
    queue: Semaphore,
}

impl Share {
    pub fn new(budget: &Budget) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            bytes: Semaphore::new(limits::request_share(budget.limit())).into(),
            overdraft: Semaphore::new(1).into(),
            queue: Semaphore::new(WAITING_REQUESTS),
        })
    }
}

/// What one call holds of the share.
pub(in crate::server) struct Room {
    share: Arc<Share>,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    counted: Vec<InTransit>,
    permits: Vec<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Room {
    pub(super) fn new(share: Arc<Share>) -> Arc<Self> {
        Arc::new(Self { share, held: Mutex::default() })
    }

    pub async fn take(&self, bytes: usize) -> Result<()> {
        let share = &self.share;
        if self.held.lock().overdraft.is_none() {
            match share.bytes.clone().try_acquire_many_owned(bytes as u32) {
                Ok(permit) => self.held.lock().permits.push(permit),
                Err(_) => self.wait_for(bytes).await?,
            }
        }
        self.held.lock().counted.push(share.budget.in_transit(bytes));
        Ok(())
    }

    async fn wait_for(&self, bytes: usize) -> Result<()> {
        let share = &self.share;
        let _place = share.queue.try_acquire().map_err(|_| {
            Error::Unavailable(format!(
                "the node is at its limit of {WAITING_REQUESTS} large requests that wait for memory"
            ))
        })?;
        let _buffered = share.budget.in_transit(limits::stream_window(share.budget.limit()));
        tokio::select! {
            biased;
            Ok(permit) = share.bytes.clone().acquire_many_owned(bytes as u32) => self.held.lock().permits.push(permit),
            Ok(permit) = share.overdraft.clone().acquire_owned() => self.held.lock().overdraft = Some(permit),
            () = tokio::time::sleep(PATIENCE) => {
                return Err(Error::Unavailable("the node had no memory for the request in time; none of it was stored".into()));
            }
        }
        Ok(())
    }

    pub fn clear(&self) {
        *self.held.lock() = Held::default();
    }

    pub(super) fn is_clear(&self) -> bool {
        self.held.lock().counted.is_empty()
    }

    /// Whether this holds memory that another request waits for.
    pub(super) fn is_in_the_way(&self) -> bool {
        !self.is_clear() && self.share.queue.available_permits() < WAITING_REQUESTS
    }
}
