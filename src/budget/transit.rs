//! Counts the requests and replies that are on their way in or out.
//!
//! The cache makes way for them, but writers do not wait for them: a request is freed only by being written.

use std::time::Duration;

use tokio::sync::mpsc;

use super::Budget;
use crate::error::{Error, Result};

/// Counts until it is dropped.
pub struct InTransit {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn in_transit(&self, bytes: usize) -> InTransit {
        self.0.change(|accounts| accounts.in_transit += bytes);
        InTransit { budget: self.clone(), bytes }
    }

    pub fn bytes_in_transit(&self) -> usize {
        self.0.accounts.lock().in_transit
    }
}

impl Drop for InTransit {
    fn drop(&mut self) {
        self.budget.0.change(|accounts| accounts.in_transit -= self.bytes);
    }
}

/// How long a caller may leave a chunk unread while writers wait for memory.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// Waits for the caller to take a chunk, unless that holds up writers: a snapshot holds memtables that they may need.
pub async fn send_unless_in_the_way<T>(sender: &mpsc::Sender<T>, chunk: T, budget: &Budget) -> Result<()> {
    let holds_up_writers = async {
        tokio::time::sleep(LONGEST_PAUSE).await;
        budget.pressure().await;
    };
    tokio::select! {
        _ = sender.send(chunk) => Ok(()),
        () = holds_up_writers => Err(Error::Unavailable(
            "the reply was left unread while the node ran short of memory; read it again without pausing".into(),
        )),
    }
}
