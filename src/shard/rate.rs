//! How many rows a shard has logged, and how many it has logged lately.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(10);
const STEP: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Rate {
    pub total: u64,
    /// The rows logged in the `STEP` from each time, oldest first.
    steps: VecDeque<(Instant, u64)>,
}

impl Rate {
    pub fn add(&mut self, rows: u64) {
        self.total += rows;
        match self.steps.back_mut() {
            Some((start, in_step)) if start.elapsed() < STEP => *in_step += rows,
            _ => {
                self.steps.retain(|(start, _)| start.elapsed() < WINDOW);
                self.steps.push_back((Instant::now(), rows));
            }
        }
    }

    /// The mean over the last `WINDOW`.
    pub fn per_second(&self) -> f64 {
        let recent = self.steps.iter().filter(|(start, _)| start.elapsed() < WINDOW);
        recent.map(|(_, rows)| rows).sum::<u64>() as f64 / WINDOW.as_secs_f64()
    }
}
