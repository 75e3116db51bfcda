//! Rations the time that long reads take from the thread that accepts and commits.

use std::time::Duration;

use tokio::time::Instant;

/// Reads that hold the thread for longer than this ...
const SHORT_READ: Duration = Duration::from_millis(2);
/// ... may together have one part in this many of its time.
const ONE_PART_IN: u32 = 20;
/// They may run this far ahead of that share, so that one hard search among hundreds does not slow the rest.
const ADVANCE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Shortcut {
    /// When the long reads so far will have been within their share.
    repaid_at: Instant,
}

impl Shortcut {
    pub fn new() -> Self {
        Self { repaid_at: Instant::now() }
    }

    pub fn is_open(&self, now: Instant) -> bool {
        self.repaid_at <= now + ADVANCE * ONE_PART_IN
    }

    pub fn charge(&mut self, start: Instant, took: Duration) {
        if took > SHORT_READ {
            self.repaid_at = self.repaid_at.max(start) + took * ONE_PART_IN;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of 10,000 reads, sent back to back, take the shortcut.
    fn taken(micros: impl Fn(u32) -> u64) -> Vec<bool> {
        let (mut shortcut, mut now) = (Shortcut::new(), Instant::now());
        let read = |number| {
            let (is_open, took) = (shortcut.is_open(now), Duration::from_micros(micros(number)));
            if is_open {
                shortcut.charge(now, took);
            }
            now += took;
            is_open
        };
        (0..10_000).map(read).collect()
    }

    #[test]
    fn a_rare_long_read_keeps_no_other_off_the_thread() {
        assert!(!taken(|number| if number % 300 == 0 { 3_000 } else { 400 }).contains(&false));
    }

    #[test]
    fn long_reads_get_a_twentieth_of_the_thread() {
        let count = taken(|_| 5_000).into_iter().filter(|&is_taken| is_taken).count();
        assert!((500..505).contains(&count), "{count}");
    }
}
