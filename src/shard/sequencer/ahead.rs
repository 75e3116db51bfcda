//! Reads what queued writes will look up into the cache, while they wait for their turn.
//!
//! The sequencer decides one write at a time. On a bucket, each small write would otherwise wait out
//! its own requests after those of all the writes before it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use tokio::sync::Semaphore;

use super::decide::is_blind;
use super::known::Known;
use crate::error::{Error, Result};
use crate::schema::{FieldId, Keys};
use crate::shard::state::State;
use crate::shard::write::{Action, Columns, Matched, Part, Plan};

/// A larger write keeps the store busy by itself, and what it reads may not stay in the cache.
const FEW_ROWS: usize = 256;
const WRITES_AT_ONCE: usize = 32;

pub(in crate::shard) struct ReadAhead(Semaphore);

impl Default for ReadAhead {
    fn default() -> Self {
        Self(Semaphore::new(WRITES_AT_ONCE))
    }
}

/// Call it before the write is queued. The reading is called off if the result is dropped before it has begun.
pub(in crate::shard) fn read_ahead(state: &Arc<State>, part: &Part, plan: &Arc<Plan>) -> Option<Arc<Columns>> {
    let is_worthwhile = state.queued_bytes.load(Ordering::Relaxed) > 0
        && !is_blind(plan, &state.streams.load())
        && (1..=FEW_ROWS).contains(&part.rows())
        && state.store.local_path(&state.paths.root).is_none();
    let given = is_worthwhile.then(|| Arc::new(part.columns.clone()))?;
    // The sequencer meets any error again.
    state.runtimes.query.spawn(read(state.clone(), Arc::downgrade(&given), plan.clone()));
    Some(given)
}

async fn read(state: Arc<State>, given: Weak<Columns>, plan: Arc<Plan>) -> Result<()> {
    let _turn = state.read_ahead.0.acquire().await.map_err(Error::internal)?;
    let Some(given) = given.upgrade() else { return Ok(()) };
    let known = Known::new(state.clone(), state.streams.load_full(), Vec::new()).with_rows(Vec::new())?;
    let is_read = |column: &FieldId| {
        let by_merge = match &plan.action {
            Action::Merge { matched: Matched::UpdateIf(_), .. } => true,
            Action::Merge { matched: Matched::UpdateIfChanged(compared), .. } => compared == column,
            Action::Merge { .. } => given.get(*column).is_none(),
            _ => false,
        };
        let streams = &known.streams;
        by_merge || streams.sequence == Some(*column) || streams.feed.iter().any(|feed| feed.previous.contains(column))
    };
    let columns = Vec::from_iter(known.schema().columns().iter().copied().filter(is_read));
    let (keys, rows) = (Keys::encode(&given.key(known.schema()))?, Vec::from_iter(0..given.rows() as u32));
    known.locate(&keys, rows.len()).await?.read(&rows, &columns).await?;
    known.notes(&keys, &given).await.map(drop)
}
