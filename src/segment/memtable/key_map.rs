//! Where each key lies in a memtable, as of any snapshot.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use parking_lot::RwLock;

use crate::schema::Keys;

/// The lock is given up after this many keys, so that neither side waits more than microseconds.
const KEYS_PER_LOCK: usize = 128;
const NO_ROW: u32 = u32::MAX;

/// The table has each key's newest row, and each row links to the one that it superseded. A reader
/// follows the links back to the rows of its snapshot.
#[derive(Default)]
pub(super) struct KeyMap {
    hasher: RandomState,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    newest: HashTable<Slot>,
    rows: Rows,
}

/// The hash is kept so that growing the table reads no key.
struct Slot {
    hash: u32,
    row: u32,
}

#[derive(Default)]
struct Rows {
    keys: Vec<u8>,
    key_ends: Vec<usize>,
    superseded: Vec<u32>,
}

impl Rows {
    fn key(&self, row: u32) -> &[u8] {
        let start = row.checked_sub(1).map_or(0, |before| self.key_ends[before as usize]);
        &self.keys[start..self.key_ends[row as usize]]
    }
}

/// The table picks buckets by the low bits of a hash, and tags by the high ones.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

impl KeyMap {
    /// Records the keys of the next rows, and reports each row that they supersede.
    pub(super) fn append(&self, keys: &Keys, mut supersede: impl FnMut(u32)) {
        for start in (0..keys.len()).step_by(KEYS_PER_LOCK) {
            let State { newest, rows } = &mut *self.state.write();
            for key in (start..keys.len().min(start + KEYS_PER_LOCK)).map(|at| keys.get(at)) {
                let (hash, row) = (self.hasher.hash_one(key) as u32, rows.superseded.len() as u32);
                let is_key = |slot: &Slot| slot.hash == hash && rows.key(slot.row) == key;
                let superseded = match newest.entry(widen(hash), is_key, |slot| widen(slot.hash)) {
                    Entry::Occupied(slot) => {
                        let superseded = std::mem::replace(&mut slot.into_mut().row, row);
                        supersede(superseded);
                        superseded
                    }
                    Entry::Vacant(slot) => {
                        slot.insert(Slot { hash, row });
                        NO_ROW
                    }
                };
                rows.keys.extend_from_slice(key);
                rows.key_ends.push(rows.keys.len());
                rows.superseded.push(superseded);
            }
        }
    }

    /// Each key's newest row among the first `written`.
    pub(super) fn find(&self, keys: &Keys, written: u32) -> Vec<Option<u32>> {
        let mut found = Vec::with_capacity(keys.len());
        for start in (0..keys.len()).step_by(KEYS_PER_LOCK) {
            let State { newest, rows } = &*self.state.read();
            found.extend((start..keys.len().min(start + KEYS_PER_LOCK)).map(|at| {
                let key = keys.get(at);
                let hash = self.hasher.hash_one(key) as u32;
                let mut row = newest.find(widen(hash), |slot| slot.hash == hash && rows.key(slot.row) == key)?.row;
                while row != NO_ROW && row >= written {
                    row = rows.superseded[row as usize];
                }
                (row != NO_ROW).then_some(row)
            }));
        }
        found
    }

    pub(super) fn bytes(&self) -> usize {
        let State { newest, rows } = &*self.state.read();
        newest.allocation_size() + rows.keys.capacity() + 8 * rows.key_ends.capacity() + 4 * rows.superseded.capacity()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_finds_the_rows_of_its_time() {
        let keys = |keys: &[&str]| keys.iter().map(|key| key.as_bytes()).collect::<Keys>();
        let (map, mut superseded) = (KeyMap::default(), Vec::new());
        map.append(&keys(&["a", "b", "a", "c", "a"]), |row| superseded.push(row));
        assert_eq!(superseded, [0, 2]);
        assert_eq!(map.find(&keys(&["a", "c", "d"]), 5), [Some(4), Some(3), None]);
        assert_eq!(map.find(&keys(&["a", "c", "b"]), 2), [Some(0), None, Some(1)]);
    }
}
