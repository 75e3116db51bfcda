//! Reads records as programs write them, 64 bytes at a time and with no branch for each byte.
//!
//! A block becomes one bit mask for each special byte, and the parity of the quotes so far tells what is inside quotes
//! (Langdale and Lemire, "Parsing gigabytes of JSON per second", 2019). That holds only while each quote opens a cell,
//! closes it or is doubled. At any other quote these functions give up, and leave the record to `cells`.

use super::cells::Cell;

const BLOCK: usize = 64;

/// Carries the state of the quotes from block to block.
struct Quotes {
    /// All ones inside quotes.
    inside: u64,
    /// 1 if the last byte was a delimiter, or there was none.
    after_delimiter: u64,
    after_closing: u64,
}

/// Bits for the bytes of one block.
struct Block {
    inside: u64,
    /// Those outside quotes.
    delimiters: u64,
    /// The second quote of each pair.
    doubled: u64,
    /// Quotes that would open in the middle of a cell.
    stray: u64,
    /// What follows a closing quote, and should not.
    trailing: u64,
}

impl Quotes {
    const START: Self = Self { inside: 0, after_delimiter: 1, after_closing: 0 };

    #[inline(always)]
    fn read(&mut self, quotes: u64, delimiters: u64) -> Block {
        let inside = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |parity, step| parity ^ parity << step) ^ self.inside;
        let (opening, closing, delimiters) = (quotes & inside, quotes & !inside, delimiters & !inside);
        let (after_delimiter, after_closing) =
            (delimiters << 1 | self.after_delimiter, closing << 1 | self.after_closing);
        *self = Self {
            inside: (inside >> 63).wrapping_neg(),
            after_delimiter: delimiters >> 63,
            after_closing: closing >> 63,
        };
        Block {
            inside,
            delimiters,
            doubled: opening & after_closing,
            stray: opening & !(after_delimiter | after_closing),
            trailing: after_closing & !(quotes | delimiters),
        }
    }
}

/// The length of the first record with its line break.
#[inline]
pub fn record_length(text: &[u8], delimiter: u8, line_break: u8) -> Option<usize> {
    let mut state = Quotes::START;
    for (number, bytes) in text.as_chunks::<BLOCK>().0.iter().enumerate() {
        let block = state.read(equal(bytes, b'"'), equal(bytes, delimiter));
        let ends = equal(bytes, line_break) & !block.inside;
        if ends | block.stray != 0 {
            let end = ends.trailing_zeros();
            return (end < block.stray.trailing_zeros()).then_some(number * BLOCK + end as usize + 1);
        }
    }
    None
}

/// Appends the record's cells, and says whether those are all of them.
#[inline]
pub fn split_into<'a>(cells: &mut Vec<Cell<'a>>, record: &'a str, delimiter: u8) -> bool {
    let (text, mut state, mut start, mut has_quotes) = (record.as_bytes(), Quotes::START, 0, false);
    for at in (0..=text.len()).step_by(BLOCK) {
        let both = |bytes: &[u8; BLOCK]| (equal(bytes, b'"'), equal(bytes, delimiter));
        let (quotes, delimiters) = match text[at..].first_chunk() {
            Some(bytes) => both(bytes),
            None => {
                // Reading the last whole block again is quicker than making a copy.
                let left = text.len() - at;
                let (quotes, delimiters) = match text.last_chunk() {
                    Some(bytes) => {
                        let (quotes, delimiters) = both(bytes);
                        (quotes >> 1 >> (63 - left), delimiters >> 1 >> (63 - left))
                    }
                    None => {
                        let mut padded = [0; BLOCK];
                        padded[..left].copy_from_slice(text);
                        both(&padded)
                    }
                };
                // The record's end closes its last cell, as a delimiter would.
                (quotes, delimiters | 1 << left)
            }
        };
        let Block { mut delimiters, mut doubled, stray, trailing, .. } = state.read(quotes, delimiters);
        if stray | trailing != 0 {
            return false;
        }
        while delimiters != 0 {
            let (end, before) = (at + delimiters.trailing_zeros() as usize, delimiters ^ (delimiters - 1));
            let quoted = text.get(start) == Some(&b'"');
            let written = &record[start + usize::from(quoted)..end - usize::from(quoted)];
            cells.push(Cell { written, quoted, has_quotes: has_quotes || doubled & before != 0 });
            (start, has_quotes, doubled, delimiters) = (end + 1, false, doubled & !before, delimiters & !before);
        }
        has_quotes |= doubled != 0;
    }
    start > text.len()
}

/// A bit for each byte that is `wanted`, the first byte's lowest.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn equal(bytes: &[u8; BLOCK], wanted: u8) -> u64 {
    use std::arch::x86_64::{__m128i, _mm_cmpeq_epi8, _mm_movemask_epi8, _mm_set1_epi8};
    // SAFETY: every x86-64 processor has SSE2.
    let bits = |part| unsafe { _mm_movemask_epi8(_mm_cmpeq_epi8(part, _mm_set1_epi8(wanted as i8))) } as u64;
    let [a, b, c, d]: [__m128i; 4] = bytemuck::cast(*bytes);
    bits(a) | bits(b) << 16 | bits(c) << 32 | bits(d) << 48
}

#[cfg(not(target_arch = "x86_64"))]
use portable_equal as equal;

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn portable_equal(bytes: &[u8; BLOCK], wanted: u8) -> u64 {
    // The product has the lowest bit of each of a word's bytes in its highest byte.
    let bits = |word: &[u8; 8]| u64::from_le_bytes(*word).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    let found = bytes.map(|byte| u8::from(byte == wanted));
    found.as_chunks().0.iter().rfold(0, |mask, word| mask << 8 | bits(word))
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::super::cells::{any_record_length, split_any_into};
    use super::*;

    #[test]
    fn blocks_read_a_record_as_the_general_rules_do_or_leave_it_to_them() {
        const SEED: u64 = 8;
        let mut random = StdRng::seed_from_u64(SEED);
        let sound =
            ["", "a", "é", "fourteen bytes", "\"\"", "\"a,\n\"", "\"\"\"\"", "\"a \"\"long\"\" one, with all\""];
        for _ in 0..20_000 {
            let cells = (0..random.random_range(1..30)).map(|_| *sound.choose(&mut random).unwrap());
            let mut record = Vec::from_iter(cells).join(",");
            let is_sound: bool = random.random();
            if !is_sound {
                let at = record.floor_char_boundary(random.random_range(0..=record.len()));
                record.insert(at, *['"', ' ', 'x', ','].choose(&mut random).unwrap());
            }
            let (mut quick, mut general) = (Vec::new(), Vec::new());
            if split_into(&mut quick, &record, b',') {
                split_any_into(&mut general, &record, b',').unwrap();
                assert!(quick == general, "seed {SEED}: {record}");
            } else {
                assert!(!is_sound, "seed {SEED}: {record}");
            }

            let text = format!("{record}\nstray\"{:BLOCK$}\n", "").into_bytes();
            let length = record_length(&text, b',', b'\n');
            if is_sound || length.is_some() {
                assert_eq!(length, any_record_length(&text, b',', b'\n', true).unwrap(), "seed {SEED}: {record}");
            }
            let bytes = text.first_chunk().unwrap();
            assert_eq!(equal(bytes, b'"'), portable_equal(bytes, b'"'));
        }
    }
}
