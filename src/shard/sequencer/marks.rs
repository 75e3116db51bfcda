//! How far each producer has got in this shard, so that a resend is applied once.

use std::sync::Arc;

use super::known::Known;
use crate::error::Result;
use crate::format::notes::{Note, Notes, keys};
use crate::format::wal::Origin;
use crate::shard::state::State;
use crate::shard::write::{Action, Part, Plan};

const DAY: u64 = 24 * 3600;
/// For how many seconds a producer or a round is remembered after its last batch.
pub(super) const REMEMBERED: u64 = 7 * DAY;
/// A producer that a client made up lives no longer than the client's resends.
const REMEMBERED_ANONYMOUS: u64 = DAY;
/// All of a request's rows, or all of a batch's requests.
pub(in crate::shard) const ALL: u32 = u32::MAX;

/// The number of a batch, then one of its requests and how many rows of that are done. Marks only rise.
fn mark(number: u64, request: u32, rows: u32) -> [u64; 2] {
    [number, u64::from(request) << 32 | u64::from(rows)]
}

/// Notes that the producer has got to the end of `part`. Returns how many of its first rows were dealt with
/// before, or `None` if all of it was.
pub(super) async fn advance(known: &Known, plan: &Plan, part: &Part, notes: &mut Notes) -> Result<Option<usize>> {
    let origin = &plan.origin;
    if origin.producer.is_empty() {
        return Ok(Some(0));
    }
    let is_whole = part.ends && !origin.more;
    // A filter matches other rows each time, so only its end is marked.
    let counts_rows = !matches!(plan.action, Action::Matching { .. });
    let rows = if part.ends || !counts_rows { ALL } else { (part.first + part.rows()) as u32 };
    let (key, end) = (keys::progress(&origin.producer), mark(origin.number, origin.part, rows));
    let found = known.note(&key).await?;
    if found >= Some(end) {
        return Ok(None);
    }
    let expires = known.now + if origin.anonymous { REMEMBERED_ANONYMOUS } else { REMEMBERED };
    if part.ends || counts_rows {
        notes.insert(&key, Note { value: if is_whole { mark(origin.number, ALL, ALL) } else { end }, expires });
    }
    if is_whole && !origin.anonymous {
        notes.insert(&keys::applied(&origin.producer), Note { value: [origin.number, 0], expires });
    }
    Ok(Some((rows_done(found, origin) as usize).saturating_sub(part.first).min(part.rows())))
}

/// How many of its rows of a request a shard with this mark has dealt with.
pub(in crate::shard) fn rows_done(found: Option<[u64; 2]>, origin: &Origin) -> u32 {
    let [start, end] = [0, ALL].map(|rows| mark(origin.number, origin.part, rows));
    found.map_or(start, |found| found.clamp(start, end))[1] as u32
}

/// The batch number in one of a producer's notes.
pub(in crate::shard) async fn noted_number(state: &Arc<State>, key: &[u8]) -> Result<Option<u64>> {
    // A replica keeps no files of notes.
    state.store.check_writable()?;
    let known = Known::new(state.clone(), state.streams.load_full(), Vec::new());
    Ok(known.note(key).await?.map(|value| value[0]))
}
