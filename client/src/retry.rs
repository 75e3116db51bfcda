//! When to try a call again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Error, Options, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Retry {
    limit: Duration,
    on_retry: fn(&Error),
    failing_since: Option<Instant>,
}

impl Retry {
    pub(crate) fn new(options: &Options) -> Self {
        Self { limit: options.retry_for, on_retry: options.on_retry, failing_since: None }
    }

    /// The node has answered, so the next outage gets the whole time again.
    pub(crate) fn succeeded(&mut self) {
        self.failing_since = None;
    }

    /// Pauses before the next try, or gives `error` back if there is to be none.
    pub(crate) async fn failed(&mut self, error: Error) -> Result<()> {
        let failing_for = self.failing_since.map_or(Duration::ZERO, |since| since.elapsed());
        if !error.is_transient() || failing_for >= self.limit {
            return Err(error);
        }
        if self.failing_since.is_none() {
            self.failing_since = Some(Instant::now());
            (self.on_retry)(&error);
        }
        sleep((failing_for / 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        Ok(())
    }
}
