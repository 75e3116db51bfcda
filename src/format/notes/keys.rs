//! The kinds of note, told apart by the first byte of their keys.
//!
//! | Key | Value |
//! |---|---|
//! | A row's `Keys` encoding, which starts with 1 | The key's sequence, where no row has it; the table's restores |
//! | 2, producer | The number of its last batch; that batch's part, and the rows of it that are done |
//! | 3, producer | The number of its last whole batch |
//! | 4, hash of a round's name | The highest number |
//! | The same, number, hash of a row | How often the row was applied; who first sent it |
//! | The same, hash of a producer | How often this producer has sent it |

use ring::digest::{SHA256, digest};

use super::Note;

const PROGRESS: u8 = 2;
const APPLIED: u8 = 3;
const ROUND: u8 = 4;
/// Among a billion rows of a round, two share a hash of this length once in 10^11 rounds.
const HASH_BYTES: usize = 12;

pub fn progress(producer: &str) -> Vec<u8> {
    [&[PROGRESS][..], producer.as_bytes()].concat()
}

pub fn applied(producer: &str) -> Vec<u8> {
    [&[APPLIED][..], producer.as_bytes()].concat()
}

pub fn round(name: &str) -> Vec<u8> {
    [&[ROUND][..], &hash::<HASH_BYTES>(name.as_bytes())].concat()
}

pub fn row_in_round(round: &[u8], number: u64, row: &[u8]) -> Vec<u8> {
    [round, &number.to_be_bytes(), &hash::<HASH_BYTES>(row)].concat()
}

pub fn row_from(row_in_round: &[u8], sender: u64) -> Vec<u8> {
    [row_in_round, &sender.to_be_bytes()].concat()
}

pub fn fingerprint(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(hash(bytes))
}

fn hash<const BYTES: usize>(bytes: &[u8]) -> [u8; BYTES] {
    *digest(&SHA256, bytes).as_ref().first_chunk().expect("a digest is longer")
}

/// Given notes in the order of their keys, tells which are still of use.
pub(super) struct Sieve {
    now: u64,
    /// A round's key comes just before those of its rows.
    round: (Vec<u8>, u64),
}

impl Sieve {
    pub fn new(now: u64) -> Self {
        Self { now, round: Default::default() }
    }

    pub fn keeps(&mut self, key: &[u8], note: Note) -> bool {
        let mut is_past = false;
        if let Some((round @ [ROUND, ..], rest)) = key.split_at_checked(1 + HASH_BYTES) {
            match rest.first_chunk() {
                None => self.round = (round.to_vec(), note.value[0]),
                Some(&number) => is_past = round == self.round.0 && u64::from_be_bytes(number) < self.round.1,
            }
        }
        !is_past && note.expires > self.now
    }
}
