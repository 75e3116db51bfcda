//! Counts the requests and replies that are on their way in or out.
//!
//! The cache makes way for them, but writers do not wait for them: a request is freed only by being written.

use super::Budget;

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
