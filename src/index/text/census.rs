//! The statistics of the live ones among some rows, kept up as one mask follows another.
//!
//! Counting a common term's live rows would read its whole list, and so undo what the search saves by skipping.
//! But a mask differs from the last in few rows, so a count is corrected by looking up just those.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};

use super::lengths::{Lengths, Totals};
use super::postings::{List, bit};
use crate::index::Bits;

/// A shorter list is counted in about the time that recalling its count would take.
const REMEMBER_FROM: usize = 128;
/// Looking one row up in a list takes as long as counting this many postings.
const LOOKUP_COST: usize = 64;
/// How much of two masks is compared at a time, in search of a difference.
const WORDS_AT_ONCE: usize = 64;

pub struct Census {
    pub lengths: Lengths,
    /// How many of the rows have terms.
    rows_with_terms: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The last one asked about. A mask never changes, so its address stands for its contents.
    mask: Arc<Bits>,
    totals: Totals,
    /// The latest rows to enter or leave the mask, each with 1 or -1, and how many did before those.
    changes: Vec<(u32, i32)>,
    forgotten: usize,
    /// For each term, a number of changes, and its count after that many.
    counts: HashMap<Box<str>, (usize, usize)>,
}

impl Census {
    pub fn new(lengths: Lengths) -> Arc<Self> {
        let rows_with_terms = lengths.rows().filter(|&offset| lengths.get(offset) > 0).count() as u64;
        Arc::new(Self { lengths, rows_with_terms, state: Mutex::default() })
    }

    pub fn totals(&self, live: &Arc<Bits>) -> Totals {
        self.under(live).totals
    }

    /// How many of the rows in `list`, which are all those here that use `term`, are live.
    pub fn count(&self, live: &Arc<Bits>, term: &str, list: &List) -> usize {
        let words = live.words();
        let count_all = || list.entries().iter().map(|posting| bit(words, posting.offset)).sum();
        if list.len() < REMEMBER_FROM {
            return count_all();
        }
        let state = self.under(live);
        let now = state.forgotten + state.changes.len();
        let known = match state.counts.get(term) {
            _ if state.totals.rows == self.rows_with_terms => return list.len(),
            Some(&(then, count)) if then == now => return count,
            Some(&(then, count)) if then >= state.forgotten && (now - then) * LOOKUP_COST <= list.len() => {
                Some((count, state.changes[then - state.forgotten..].to_vec()))
            }
            _ => None,
        };
        drop(state);
        let count = known.map_or_else(count_all, |(count, changes)| {
            let is_listed = |offset| list.entries().binary_search_by_key(&offset, |posting| posting.offset).is_ok();
            let listed = changes.into_iter().filter(|&(offset, _)| is_listed(offset));
            count.wrapping_add_signed(listed.map(|(_, change)| change as isize).sum())
        });
        let counts = &mut self.state.lock().counts;
        if counts.len() > self.most_kept() {
            counts.clear();
        }
        counts.insert(term.into(), (now, count));
        count
    }

    /// With about a byte a row for the changes and the counts.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.lengths.bytes() + self.lengths.rows().len()
    }

    /// More changes than this would be of no use even to a list of all rows.
    fn most_kept(&self) -> usize {
        self.lengths.rows().len() / LOOKUP_COST
    }

    /// Brings the state to `live`.
    fn under(&self, live: &Arc<Bits>) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if Arc::ptr_eq(&state.mask, live) {
            return state;
        }
        let (before, rows) = (std::mem::replace(&mut state.mask, live.clone()), self.lengths.rows());
        let (before, after, end) = (before.words(), live.words(), rows.end.div_ceil(64) as usize);
        for first in (rows.start as usize / 64..end).step_by(WORDS_AT_ONCE) {
            let words = first..end.min(first + WORDS_AT_ONCE);
            if before.get(words.clone()).is_some_and(|same| after.get(words.clone()) == Some(same)) {
                continue;
            }
            for at in words {
                let mut changed = before.get(at).unwrap_or(&0) ^ after.get(at).unwrap_or(&0);
                while changed != 0 {
                    let offset = at as u32 * 64 + changed.trailing_zeros();
                    changed &= changed - 1;
                    state.note(offset, self.lengths.get(offset), self.most_kept());
                }
            }
        }
        state
    }
}

impl State {
    #[inline]
    fn note(&mut self, offset: u32, length: u32, most_kept: usize) {
        let (row, change) = (Totals::of_row(length), if self.mask.contains(offset) { 1 } else { -1 });
        self.totals.rows = self.totals.rows.wrapping_add_signed(change * row.rows as i64);
        self.totals.terms = self.totals.terms.wrapping_add_signed(change * row.terms as i64);
        if self.changes.len() > most_kept {
            self.forgotten += self.changes.len();
            self.changes.clear();
        }
        self.changes.push((offset, change as i32));
    }
}
