//! Distinct strings, numbered in the order added and stored end to end.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

#[derive(Default)]
pub(super) struct Vocabulary {
    text: String,
    ends: Vec<usize>,
    numbers: HashTable<u32>,
    hasher: RandomState,
}

impl Vocabulary {
    pub(super) fn len(&self) -> u32 {
        self.ends.len() as u32
    }

    #[inline]
    pub(super) fn find(&self, word: &str) -> Option<u32> {
        let same = |&number: &u32| self.text.as_bytes()[span(&self.ends, number)] == *word.as_bytes();
        self.numbers.find(self.hasher.hash_one(word), same).copied()
    }

    /// Adds a word that is not there yet.
    pub(super) fn add(&mut self, word: &str) -> u32 {
        let number = self.len();
        self.text.push_str(word);
        self.ends.push(self.text.len());
        let hash = |&number: &u32| self.hasher.hash_one(&self.text[span(&self.ends, number)]);
        self.numbers.insert_unique(hash(&number), number, hash);
        number
    }

    pub(super) fn find_or_add(&mut self, word: &str) -> u32 {
        self.find(word).unwrap_or_else(|| self.add(word))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|number| &self.text[span(&self.ends, number)])
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.capacity() + self.ends.capacity() * size_of::<usize>() + self.numbers.allocation_size()
    }
}

#[inline]
fn span(ends: &[usize], number: u32) -> std::ops::Range<usize> {
    let number = number as usize;
    number.checked_sub(1).map_or(0, |before| ends[before])..ends[number]
}
