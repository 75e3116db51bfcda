//! What a shard remembers besides its rows: how far each producer has got, the rows of a round, and
//! the sequences that no stored row shows.
//!
//! A note is a key, two numbers and an expiry, and a newer note replaces an older one of its key.
//! Notes travel in the WAL entry of the write that made them, and then lie in sorted `file`s.

pub mod file;
pub mod keys;

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Note {
    pub value: [u64; 2],
    /// In seconds since 1970.
    pub expires: u64,
}

impl Note {
    /// Unless it has expired by `now`.
    pub fn value_at(self, now: u64) -> Option<[u64; 2]> {
        (self.expires > now).then_some(self.value)
    }
}

/// The newest note of each key, in the order in which the keys first came.
#[derive(Debug, Clone, Default)]
pub struct Notes {
    hasher: RandomState,
    places: HashTable<u32>,
    keys: Vec<u8>,
    /// Each with the end of its key.
    notes: Vec<(usize, Note)>,
}

fn key_at<'a>(keys: &'a [u8], notes: &[(usize, Note)], place: u32) -> &'a [u8] {
    let start = place.checked_sub(1).map_or(0, |before| notes[before as usize].0);
    &keys[start..notes[place as usize].0]
}

impl Notes {
    pub fn len(&self) -> usize {
        self.notes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.notes.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.places.allocation_size() + self.keys.capacity() + self.notes.capacity() * size_of::<(usize, Note)>()
    }

    pub fn get(&self, key: &[u8]) -> Option<Note> {
        let is_key = |&place: &u32| key_at(&self.keys, &self.notes, place) == key;
        self.places.find(self.hasher.hash_one(key), is_key).map(|&place| self.notes[place as usize].1)
    }

    pub fn insert(&mut self, key: &[u8], note: Note) {
        let Self { hasher, places, keys, notes } = self;
        let is_key = |&place: &u32| key_at(keys, notes, place) == key;
        match places.entry(hasher.hash_one(key), is_key, |&place| hasher.hash_one(key_at(keys, notes, place))) {
            Entry::Occupied(place) => notes[*place.get() as usize].1 = note,
            Entry::Vacant(place) => {
                place.insert(notes.len() as u32);
                keys.extend_from_slice(key);
                notes.push((keys.len(), note));
            }
        }
    }

    pub fn extend(&mut self, newer: &Self) {
        newer.iter().for_each(|(key, note)| self.insert(key, note));
    }

    pub fn at(&self, place: u32) -> (&[u8], Note) {
        (key_at(&self.keys, &self.notes, place), self.notes[place as usize].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], Note)> {
        (0..self.len() as u32).map(|place| self.at(place))
    }

    /// For each note: its key's length in four bytes, the key, and three numbers of eight.
    pub(super) fn encode(&self, bytes: &mut Vec<u8>) {
        for (key, Note { value: [first, second], expires }) in self.iter() {
            bytes.extend((key.len() as u32).to_le_bytes());
            bytes.extend_from_slice(key);
            bytes.extend_from_slice([first, second, expires].map(u64::to_le_bytes).as_flattened());
        }
    }

    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let mut notes = Self::default();
        while !bytes.is_empty() {
            let (length, rest) = bytes.split_first_chunk()?;
            let (key, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
            let (numbers, rest) = rest.split_first_chunk::<24>()?;
            let [first, second, expires] = std::array::from_fn(|at| u64::from_le_bytes(numbers.as_chunks().0[at]));
            notes.insert(key, Note { value: [first, second], expires });
            bytes = rest;
        }
        Some(notes)
    }
}
