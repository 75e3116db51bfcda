//! Unpacks posting lists and positions. Bytes that are not as described here give `None`.
//!
//! A list is cut into blocks of 128 postings. A block is a score (4 bytes), its document numbers,
//! and how often each uses the term. A full block packs them: the first number (4 bytes), then a
//! width (1 byte) and the gaps, then a width and the uses. A shorter, last block has varints instead.
//!
//! Positions are gaps within each document. Each block's are packed 128 at a time, and the rest are varints.

use lance_bitpacking::{BitPacker, BitPacker4x};

use super::BLOCK;

/// The document numbers, which ascend, and each one's uses of the term.
pub(super) fn postings<'a>(
    blocks: impl Iterator<Item = &'a [u8]>,
    count: usize,
    varint_tails: bool,
) -> Option<(Vec<u32>, Vec<u32>)> {
    let (mut documents, mut uses) = (Vec::with_capacity(count), Vec::with_capacity(count));
    for block in blocks {
        let bytes = &mut block.get(4..)?;
        let left = count.checked_sub(documents.len())?;
        if left >= BLOCK {
            let first = fixed(bytes)?;
            let (width, packed) = packed(bytes)?;
            BitPacker4x::new().decompress_sorted(first, packed, block_space(&mut documents), width);
            values(bytes, BLOCK, &mut uses)?;
        } else if varint_tails {
            let start = documents.len();
            values(bytes, left, &mut documents)?;
            add_up(&mut documents[start..]);
            values(bytes, left, &mut uses)?;
        } else {
            for column in [&mut documents, &mut uses] {
                (0..left).try_for_each(|_| fixed(bytes).map(|value| column.push(value)))?;
            }
        }
    }
    let sound = documents.len() == count && documents.is_sorted_by(|a, b| a < b) && !uses.contains(&0);
    sound.then_some((documents, uses))
}

/// Every document's positions, end to end.
pub(super) fn positions(mut bytes: &[u8], uses: &[u32]) -> Option<Vec<u32>> {
    let mut positions = Vec::new();
    for uses in uses.chunks(BLOCK) {
        let mut start = positions.len();
        let end = start + uses.iter().map(|&uses| uses as usize).sum::<usize>();
        while positions.len() < end {
            values(&mut bytes, BLOCK.min(end - positions.len()), &mut positions)?;
        }
        for &uses in uses {
            add_up(&mut positions[start..start + uses as usize]);
            start += uses as usize;
        }
    }
    bytes.is_empty().then_some(positions)
}

/// Reads at most a block of values.
fn values(bytes: &mut &[u8], count: usize, values: &mut Vec<u32>) -> Option<()> {
    if count == BLOCK {
        let (width, packed) = packed(bytes)?;
        BitPacker4x::new().decompress(packed, block_space(values), width);
    } else {
        for _ in 0..count {
            values.push(prost::encoding::decode_varint(bytes).ok()?.try_into().ok()?);
        }
    }
    Some(())
}

fn packed<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let width = *bytes.split_off_first().filter(|width| **width <= 32)?;
    Some((width, bytes.split_off(..BitPacker4x::compressed_block_size(width))?))
}

fn fixed(bytes: &mut &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
}

fn block_space(values: &mut Vec<u32>) -> &mut [u32] {
    let start = values.len();
    values.resize(start + BLOCK, 0);
    &mut values[start..]
}

fn add_up(gaps: &mut [u32]) {
    for at in 1..gaps.len() {
        gaps[at] = gaps[at].wrapping_add(gaps[at - 1]);
    }
}
