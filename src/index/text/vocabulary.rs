//! Distinct strings, numbered in the order added and stored end to end.
//!
//! Indexing spends most of its time here, waiting for memory. So the hash table is a plain array, whose slots
//! can be fetched for many words at once, and a short word is whole in its slot.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops::Range;

use foldhash::fast::RandomState;

/// How many words `number_all` takes.
pub(super) const WORDS_AT_ONCE: usize = 32;
/// A slot holds this many of a word's bytes, then a byte for its length, and then its number.
const SHORT: usize = 11;
const NUMBER_BIT: usize = 8 * (SHORT + 1);
const EMPTY: u128 = u128::MAX;

#[derive(Default)]
pub(super) struct Vocabulary {
    text: String,
    ends: Vec<usize>,
    /// A power of two of them, with linear probing.
    slots: Vec<u128>,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct Key {
    /// The word's slot without its number.
    head: u128,
    hash: usize,
}

impl Vocabulary {
    pub(super) fn len(&self) -> u32 {
        self.ends.len() as u32
    }

    pub(super) fn get(&self, number: u32) -> &str {
        &self.text[self.span(number)]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|number| self.get(number))
    }

    pub(super) fn find(&self, word: &str) -> Option<u32> {
        self.probe(self.key(word, &(0..word.len())), word.as_bytes()).ok()
    }

    pub(super) fn find_or_add(&mut self, word: &str) -> u32 {
        self.make_room(1);
        let key = self.key(word, &(0..word.len()));
        self.probe(key, word.as_bytes()).unwrap_or_else(|at| self.add(key, word, at))
    }

    /// `find_or_add` for some words of a text.
    pub(super) fn number_all(&mut self, text: &str, words: &[Range<usize>], mut visit: impl FnMut(u32)) {
        self.make_room(words.len());
        let keys = &mut [Key::default(); WORDS_AT_ONCE][..words.len()];
        keys.iter_mut().zip(words).for_each(|(key, word)| *key = self.key(text, word));
        // Nothing branches on these reads, so the processor has them all under way together.
        black_box(keys.iter().fold(0, |any, key| any | self.slots[key.hash & (self.slots.len() - 1)] as u8));
        for (&key, word) in keys.iter().zip(words) {
            let found = self.probe(key, &text.as_bytes()[word.clone()]);
            visit(found.unwrap_or_else(|at| self.add(key, &text[word.clone()], at)));
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.capacity() + self.ends.capacity() * size_of::<usize>() + size_of_val(&self.slots[..])
    }

    fn span(&self, number: u32) -> Range<usize> {
        let number = number as usize;
        number.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[number]
    }

    /// Takes the text around the word too, since reading past its end is faster than stopping there.
    #[inline(always)]
    fn key(&self, text: &str, word: &Range<usize>) -> Key {
        let (text, length) = (&text.as_bytes()[word.start..], word.len());
        let bytes = match text.first_chunk() {
            Some(bytes) => u128::from_le_bytes(*bytes),
            None => text[..length].iter().rev().fold(0, |bytes, &byte| bytes << 8 | u128::from(byte)),
        };
        let head = bytes & ((1 << (8 * length.min(SHORT))) - 1) | (length.min(SHORT + 1) as u128) << (8 * SHORT);
        let hash = if length <= SHORT { self.hasher.hash_one(head) } else { self.hasher.hash_one(&text[..length]) };
        Key { head, hash: hash as usize }
    }

    /// The word's number, or else the empty slot where it belongs.
    #[inline(always)]
    fn probe(&self, key: Key, word: &[u8]) -> Result<u32, usize> {
        let mask = self.slots.len().wrapping_sub(1);
        let mut at = key.hash & mask;
        while let Some(&slot) = self.slots.get(at).filter(|slot| **slot != EMPTY) {
            let (head, number) = (slot & ((1 << NUMBER_BIT) - 1), (slot >> NUMBER_BIT) as u32);
            if head == key.head && (word.len() <= SHORT || self.get(number).as_bytes() == word) {
                return Ok(number);
            }
            at = (at + 1) & mask;
        }
        Err(at)
    }

    #[inline(never)]
    fn add(&mut self, key: Key, word: &str, at: usize) -> u32 {
        let number = self.len();
        self.text.push_str(word);
        self.ends.push(self.text.len());
        self.slots[at] = key.head | u128::from(number) << NUMBER_BIT;
        number
    }

    /// Keeps a quarter of the slots empty. Words go back in order, so the early, common ones need no probing.
    #[inline]
    fn make_room(&mut self, more: usize) {
        let needed = (self.ends.len() + more) * 4 / 3 + 1;
        if needed > self.slots.len() {
            self.slots = vec![EMPTY; needed.next_power_of_two()];
            for number in 0..self.len() {
                let key = self.key(&self.text, &self.span(number));
                let at = self.probe(key, self.get(number).as_bytes()).expect_err("the words are distinct");
                self.slots[at] = key.head | u128::from(number) << NUMBER_BIT;
            }
        }
    }
}
