//! Packs posting lists into the rows of `invert.lance`. `decode` describes the blocks.

use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, Float32Builder, LargeBinaryBuilder, ListBuilder, RecordBatch, UInt32Builder,
};
use arrow::datatypes::SchemaRef;
use lance_bitpacking::{BitPacker, BitPacker4x};
use lance_index::scalar::inverted::COMPRESSED_POSITION_COL;
use prost::encoding::encode_varint;

use super::BLOCK;
use crate::index::text::Bm25;

/// How many blocks share a second-level entry of impacts.
const BLOCKS_PER_GROUP: usize = 32;

/// One term's postings.
#[derive(Default)]
pub(super) struct Postings {
    pub documents: Vec<u32>,
    pub uses: Vec<u32>,
    /// Each document's first position, then the gaps to its others.
    pub gaps: Vec<u32>,
}

pub(super) struct Encoder {
    schema: SchemaRef,
    with_positions: bool,
    blocks: ListBuilder<LargeBinaryBuilder>,
    best_scores: Float32Builder,
    counts: UInt32Builder,
    impacts: ListBuilder<LargeBinaryBuilder>,
    positions: LargeBinaryBuilder,
    position_starts: ListBuilder<UInt32Builder>,
    bytes: Vec<u8>,
}

impl Encoder {
    pub(super) fn new(schema: SchemaRef) -> Self {
        Self {
            with_positions: schema.index_of(COMPRESSED_POSITION_COL).is_ok(),
            schema,
            blocks: ListBuilder::default(),
            best_scores: Float32Builder::new(),
            counts: UInt32Builder::new(),
            impacts: ListBuilder::default(),
            positions: LargeBinaryBuilder::new(),
            position_starts: ListBuilder::default(),
            bytes: Vec::new(),
        }
    }

    /// Adds the next term. `lengths` are the partition's, by document, and `bm25` scores the partition alone.
    pub(super) fn push(&mut self, postings: &Postings, lengths: &[u32], bm25: Bm25) {
        let weight = bm25.weight(postings.documents.len() as u64);
        let mut best = 0f32;
        let mut groups = smallvec::SmallVec::<[Impacts; 1]>::new();
        for (block, (documents, uses)) in postings.documents.chunks(BLOCK).zip(postings.uses.chunks(BLOCK)).enumerate()
        {
            let mut impacts = Impacts { last_document: documents[documents.len() - 1], ..Impacts::default() };
            documents.iter().zip(uses).for_each(|(&document, &uses)| impacts.add(uses, lengths[document as usize]));
            let shares = impacts.frontier.iter().map(|&(uses, length)| bm25.share(uses as f32, length as f32));
            // Rounded up, since Lance works the same score out in another order.
            let score = weight * shares.fold(0.0, f32::max) * (1.0 + 4.0 * f32::EPSILON);
            best = best.max(score);

            self.bytes.clear();
            self.bytes.extend(score.to_le_bytes());
            put_documents(&mut self.bytes, documents);
            put_values(&mut self.bytes, uses);
            self.blocks.values().append_value(&self.bytes);

            if block % BLOCKS_PER_GROUP == 0 {
                groups.push(Impacts::default());
            }
            let group = &mut groups[block / BLOCKS_PER_GROUP];
            group.last_document = impacts.last_document;
            impacts.frontier.iter().for_each(|&(uses, length)| group.add(uses, length));
            self.push_impacts(impacts);
        }
        groups.into_iter().for_each(|group| self.push_impacts(group));
        self.blocks.append(true);
        self.impacts.append(true);
        self.best_scores.append_value(best);
        self.counts.append_value(postings.documents.len() as u32);
        if self.with_positions {
            self.push_positions(postings);
        }
    }

    fn push_positions(&mut self, postings: &Postings) {
        self.bytes.clear();
        let mut gaps = &postings.gaps[..];
        for uses in postings.uses.chunks(BLOCK) {
            self.position_starts.values().append_value(self.bytes.len() as u32);
            let of_block;
            (of_block, gaps) = gaps.split_at(uses.iter().sum::<u32>() as usize);
            of_block.chunks(BLOCK).for_each(|gaps| put_values(&mut self.bytes, gaps));
        }
        self.positions.append_value(&self.bytes);
        self.position_starts.append(true);
    }

    /// The last document and the number of pairs, then each pair as steps from the one before.
    fn push_impacts(&mut self, mut impacts: Impacts) {
        impacts.frontier.iter_mut().for_each(|(_, length)| *length = length_code(*length));
        impacts.frontier.sort_unstable_by_key(|&(uses, code)| (code, std::cmp::Reverse(uses)));
        impacts.frontier.dedup_by_key(|(_, code)| *code);
        self.bytes.clear();
        encode_varint(impacts.last_document.into(), &mut self.bytes);
        encode_varint(impacts.frontier.len() as u64, &mut self.bytes);
        let mut before = (0, 0);
        for (uses, code) in impacts.frontier {
            // A step of one in the length is implied.
            let step = Some((code - before.1) as u8).filter(|&step| step != 1);
            encode_varint(u64::from(uses - before.0 - 1) << 1 | u64::from(step.is_some()), &mut self.bytes);
            self.bytes.extend(step);
            before = (uses, code);
        }
        self.impacts.values().append_value(&self.bytes);
    }

    /// About how much has been added since the last batch.
    pub(super) fn bytes(&self) -> usize {
        self.blocks.values_ref().values_slice().len() + self.positions.values_slice().len() + 64 * self.counts.len()
    }

    pub(super) fn take_batch(&mut self) -> RecordBatch {
        let mut columns: Vec<ArrayRef> = vec![
            Arc::new(self.blocks.finish()),
            Arc::new(self.best_scores.finish()),
            Arc::new(self.counts.finish()),
            Arc::new(self.impacts.finish()),
        ];
        if self.with_positions {
            columns.extend([Arc::new(self.positions.finish()) as ArrayRef, Arc::new(self.position_starts.finish())]);
        }
        RecordBatch::try_new(self.schema.clone(), columns).expect("the columns are those of Lance's schema")
    }
}

/// What Lance bounds the scores of some postings by.
#[derive(Default)]
struct Impacts {
    last_document: u32,
    /// The pairs of uses and length that no other pair beats in both.
    frontier: smallvec::SmallVec<[(u32, u32); 8]>,
}

impl Impacts {
    #[inline]
    fn add(&mut self, uses: u32, length: u32) {
        if !self.frontier.iter().any(|&(most, least)| most >= uses && least <= length) {
            self.frontier.retain(|&mut (most, least)| most > uses || least < length);
            self.frontier.push((uses, length));
        }
    }
}

/// A length rounded down to four significant bits, as a byte that sorts as the lengths do.
fn length_code(length: u32) -> u32 {
    let dropped = (u32::BITS - length.leading_zeros()).saturating_sub(4);
    (length >> dropped) + 8 * dropped
}

fn put_documents(bytes: &mut Vec<u8>, documents: &[u32]) {
    let first = documents[0];
    if documents.len() < BLOCK {
        encode_varint(first.into(), bytes);
        return documents.windows(2).for_each(|pair| encode_varint((pair[1] - pair[0]).into(), bytes));
    }
    let packer = BitPacker4x::new();
    let width = packer.num_bits_sorted(first, documents);
    bytes.extend(first.to_le_bytes());
    packer.compress_sorted(first, documents, packed_space(bytes, width), width);
}

fn put_values(bytes: &mut Vec<u8>, values: &[u32]) {
    if values.len() < BLOCK {
        return values.iter().for_each(|&value| encode_varint(value.into(), bytes));
    }
    let packer = BitPacker4x::new();
    let width = packer.num_bits(values);
    packer.compress(values, packed_space(bytes, width), width);
}

fn packed_space(bytes: &mut Vec<u8>, width: u8) -> &mut [u8] {
    bytes.push(width);
    let start = bytes.len();
    bytes.resize(start + BitPacker4x::compressed_block_size(width), 0);
    &mut bytes[start..]
}
