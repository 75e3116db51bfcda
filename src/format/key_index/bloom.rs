//! A Bloom filter that keeps all the bits of a key in one word, so that a probe is one memory access.
//!
//! It is stored, so neither the hash nor the choice of bits may ever change.

use bytes::Bytes;

/// About one absent key in 200 passes.
const KEYS_PER_WORD: usize = 4;

pub struct Bloom(Vec<u64>);

impl Bloom {
    pub fn for_keys(keys: usize) -> Self {
        Self(vec![0; keys / KEYS_PER_WORD + 1])
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (words @ [_, ..], []) = bytes.as_chunks() else { return None };
        Some(Self(words.iter().copied().map(u64::from_le_bytes).collect()))
    }

    pub fn to_bytes(&self) -> Bytes {
        self.0.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    pub fn insert(&mut self, key: &[u8]) {
        let (word, bits) = self.place(key);
        self.0[word] |= bits;
    }

    #[inline]
    pub fn may_hold(&self, key: &[u8]) -> bool {
        let (word, bits) = self.place(key);
        self.0[word] & bits == bits
    }

    #[inline]
    fn place(&self, key: &[u8]) -> (usize, u64) {
        let hash = hash(key);
        let bits = (0..5).fold(0, |bits, n| bits | 1 << (hash >> (6 * n) & 63));
        ((((hash >> 32) * self.0.len() as u64) >> 32) as usize, bits)
    }
}

#[inline]
fn hash(key: &[u8]) -> u64 {
    // Folds the two halves of a product with 2^64 divided by the golden ratio.
    let mix = |state: u64, word: u64| {
        let product = u128::from(state ^ word) * 0x9E37_79B9_7F4A_7C15;
        (product >> 64) as u64 ^ product as u64
    };
    let words = key.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let last = match key.last_chunk() {
        Some(&last) => u64::from_le_bytes(last),
        None => key.iter().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    mix(mix(words.fold(0x243F_6A88_85A3_08D3, mix), last), key.len() as u64)
}
