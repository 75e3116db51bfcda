//! The writes that are decided and perhaps not yet applied.
//!
//! They are kept in two windows, which together hold every write since some point. The older goes once
//! its last write is applied. Rows are indexed only when a later write has to look them up, so plain
//! upserts pay nothing for it.

use std::sync::{Arc, Weak};

use crate::error::Result;
use crate::format::notes::Notes;
use crate::format::wal::Changes;
use crate::schema::TableSchema;
use crate::segment::Segment;
use crate::segment::memtable::Memtable;
use crate::shard::notes::SharedNotes;
use crate::shard::state::State;

/// This many are not worth a timer.
const FEW_NOTES: usize = 256;

/// The newer window first.
#[derive(Default)]
pub(super) struct Waiting {
    windows: [Window; 2],
    /// The table's, with no indexes.
    schema: Option<Arc<TableSchema>>,
}

#[derive(Default)]
struct Window {
    notes: SharedNotes,
    rows: Option<Memtable>,
    /// The writes after those in `rows`.
    unread: Vec<Weak<Vec<Changes>>>,
    last: Weak<Vec<Changes>>,
}

impl Waiting {
    pub fn add(&mut self, changes: &Arc<Vec<Changes>>, notes: &Notes) {
        let newer = &mut self.windows[0];
        newer.notes.add(notes);
        newer.last = Arc::downgrade(changes);
        newer.unread.push(newer.last.clone());
    }

    pub fn forget_applied(&mut self) {
        let [newer, older] = &mut self.windows;
        if older.last.strong_count() == 0 {
            *older = Window::default();
            std::mem::swap(newer, older);
            if older.last.strong_count() == 0 {
                *older = Window::default();
            }
        }
    }

    pub fn holds_much(&self) -> bool {
        self.windows.iter().any(|window| window.rows.is_some() || window.notes.read().len() > FEW_NOTES)
    }

    /// Newest first.
    pub fn notes(&self) -> Vec<SharedNotes> {
        self.windows.iter().map(|window| window.notes.clone()).collect()
    }

    /// Newest first. What they lack is in any snapshot of the layers that is taken afterwards.
    pub fn rows(&mut self, state: &State) -> Result<Vec<Arc<dyn Segment>>> {
        let schema = self.schema.get_or_insert_with(|| Arc::new(state.schema.only(state.schema.columns())));
        for at in (0..self.windows.len()).rev() {
            for write in std::mem::take(&mut self.windows[at].unread) {
                let Some(write) = write.upgrade() else {
                    // It is applied, and so is all before it, which must not hide it.
                    self.windows[at..].iter_mut().for_each(|window| window.rows = None);
                    continue;
                };
                for changes in write.iter().filter(|changes| changes.rows() > 0) {
                    let rows = match &mut self.windows[at].rows {
                        Some(rows) => rows,
                        none => {
                            none.insert(Memtable::new("waiting rows".into(), schema.clone(), state.store.budget())?)
                        }
                    };
                    rows.append(state.codec.batches(changes)?, changes.bytes())?;
                }
            }
        }
        let memtables = self.windows.iter().filter_map(|window| window.rows.as_ref());
        Ok(memtables.map(|rows| Arc::new(rows.snapshot()) as _).collect())
    }
}
