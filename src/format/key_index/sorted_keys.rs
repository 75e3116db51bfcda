//! Sorted keys, laid out to be small and to be searched as integers.
//!
//! Each key is the prefix that all share, then a head of eight bytes, then a tail that is empty for
//! integers and short strings. No encoded key is a prefix of another, so padding a short head with
//! zeros changes no order.

use std::ops::Range;

use crate::index::scalar::partition_point;
use crate::schema::Keys;

pub struct SortedKeys {
    prefix: Vec<u8>,
    heads: Vec<u64>,
    /// Where each tail starts, and where the last one ends. Empty if all the tails are.
    tail_starts: Vec<usize>,
    tails: Vec<u8>,
}

impl SortedKeys {
    pub fn new(keys: &Keys) -> Self {
        let (first, last) = if keys.is_empty() { Default::default() } else { (keys.get(0), keys.get(keys.len() - 1)) };
        let prefix = Vec::from_iter(first.iter().zip(last).take_while(|(a, b)| a == b).map(|(byte, _)| *byte));
        let (mut heads, mut tail_starts, mut tails) = (Vec::with_capacity(keys.len()), vec![0], Vec::new());
        for key in keys.iter() {
            let (head, tail) = split(key.get(prefix.len()..).unwrap_or_default());
            heads.push(head);
            tails.extend_from_slice(tail);
            tail_starts.push(tails.len());
        }
        if tails.is_empty() {
            tail_starts.clear();
        }
        tail_starts.shrink_to_fit();
        tails.shrink_to_fit();
        Self { prefix, heads, tail_starts, tails }
    }

    pub fn bytes(&self) -> usize {
        self.prefix.len() + size_of_val(&self.heads[..]) + size_of_val(&self.tail_starts[..]) + self.tails.len()
    }

    /// The positions that hold `key`. If none does, the span is empty and lies where the key would.
    #[inline]
    pub fn span(&self, key: &[u8]) -> Range<usize> {
        let Some(rest) = key.strip_prefix(&self.prefix[..]) else {
            let at = if key < &self.prefix[..] { 0 } else { self.heads.len() };
            return at..at;
        };
        let (head, tail) = split(rest);
        let start = self.heads.partition_point(|&other| other < head);
        let ties = match self.heads[start..] {
            [first, ..] if first != head => 0,
            [_, second, ..] if second != head => 1,
            _ => self.heads[start..].partition_point(|&other| other == head),
        };
        if self.tails.is_empty() {
            return start..start + ties;
        }
        let tail_of = |tie: usize| &self.tails[self.tail_starts[start + tie]..self.tail_starts[start + tie + 1]];
        let below = partition_point(ties, |tie| tail_of(tie) < tail);
        start + below..start + below + (below..ties).take_while(|&tie| tail_of(tie) == tail).count()
    }
}

#[inline]
fn split(rest: &[u8]) -> (u64, &[u8]) {
    match rest.split_first_chunk() {
        Some((head, tail)) => (u64::from_be_bytes(*head), tail),
        None => (rest.iter().zip((0..8).rev()).fold(0, |head, (&byte, at)| head | u64::from(byte) << (8 * at)), &[]),
    }
}
