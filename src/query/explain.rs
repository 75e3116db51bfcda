//! The record of what a read did.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub segment: String,
    pub operation: Cow<'static, str>,
    /// Empty if no index was used.
    pub index: String,
    pub rows_in: usize,
    pub rows_out: usize,
    pub time: Duration,
}

/// Collects steps if the caller asked for them.
#[derive(Debug, Default)]
pub struct Trace(Option<Mutex<Vec<Step>>>);

impl Trace {
    pub fn new(explain: bool) -> Self {
        Self(explain.then(Mutex::default))
    }

    /// `rows` are those that the step could choose from, and those that it gave.
    pub fn record(&self, segment: &str, operation: &'static str, index: &str, rows: (usize, usize), start: Instant) {
        if let Some(steps) = &self.0 {
            let (segment, index) = (segment.to_owned(), index.to_owned());
            steps.lock().push(Step {
                segment,
                operation: operation.into(),
                index,
                rows_in: rows.0,
                rows_out: rows.1,
                time: start.elapsed(),
            });
        }
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// Adds the steps that another node took.
    pub fn extend(&self, node: &str, steps: Vec<Step>) {
        if let Some(all) = &self.0 {
            let placed = |step: Step| Step { segment: format!("{} at {node}", step.segment).trim().into(), ..step };
            all.lock().extend(steps.into_iter().map(placed));
        }
    }

    pub fn take(&self) -> Vec<Step> {
        self.0.as_ref().map(|steps| std::mem::take(&mut *steps.lock())).unwrap_or_default()
    }
}
