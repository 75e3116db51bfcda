//! Scans the product-quantised codes of an index that stock Lance built.
//!
//! A vector is cut into pieces, and each piece is kept as the number of a word in that piece's codebook.
//! Scores from such codes are rough, so every candidate that they give is compared exactly.

use super::kernel::dot;
use super::packed::membership;
use super::query::Query;
use super::shortlist::{Method, Shortlist};
use crate::index::{RowId, RowSet};
use crate::schema::Metric;

pub struct Codebook {
    /// By piece, then by word.
    values: Vec<f32>,
    pieces: usize,
    words: usize,
}

impl Codebook {
    /// `None` unless `values` are those of a codebook of this shape.
    pub fn new(values: Vec<f32>, dimensions: usize, pieces: usize, bits: u32) -> Option<Self> {
        let words = matches!(bits, 4 | 8).then(|| 1 << bits)?;
        let fits = dimensions.is_multiple_of(pieces) && (pieces * bits as usize).is_multiple_of(8);
        (fits && values.len() == words * dimensions).then_some(Self { values, pieces, words })
    }

    pub fn bytes(&self) -> usize {
        self.values.capacity() * 4
    }

    pub fn code_bytes(&self) -> usize {
        self.pieces * self.words.ilog2() as usize / 8
    }

    /// The dot products of `query` with every word.
    pub fn table(&self, query: &Query) -> Vec<[f32; 256]> {
        self.tabulate(&query.scaled(), dot)
    }

    /// For each byte of a code and each value that it can have, the sum of `term` over the pieces that it holds.
    fn tabulate(&self, vector: &[f32], term: impl Fn(&[f32], &[f32]) -> f64) -> Vec<[f32; 256]> {
        let width = vector.len() / self.pieces;
        let pieces = vector.chunks_exact(width).zip(self.values.chunks_exact(width * self.words));
        let terms = pieces.flat_map(|(piece, words)| words.chunks_exact(width).map(|word| term(piece, word) as f32));
        let terms: Vec<f32> = terms.collect();
        if self.words == 256 {
            return terms.as_chunks().0.to_vec();
        }
        terms.chunks_exact(32).map(|two| std::array::from_fn(|byte| two[byte % 16] + two[16 + byte / 16])).collect()
    }
}

/// The codes of one partition.
pub struct ProductCodes {
    rows: Vec<RowId>,
    /// The first byte of every code, then the second, and so on.
    bytes: Vec<u8>,
    /// What the codes are differences from.
    origin: Vec<f32>,
    squared_lengths: Vec<f32>,
}

impl ProductCodes {
    pub fn new(codebook: &Codebook, rows: Vec<RowId>, bytes: Vec<u8>, origin: Vec<f32>) -> Self {
        let table = codebook.tabulate(&origin, |origin, word| dot(word, word) + 2.0 * dot(origin, word));
        let mut codes = Self { rows, bytes, origin, squared_lengths: Vec::new() };
        codes.squared_lengths = codes.look_up(&table);
        codes
    }

    pub fn bytes(&self) -> usize {
        self.rows.capacity() * 12 + self.bytes.capacity() + self.origin.capacity() * 4
    }

    /// Offers the nearest of `allowed` to the shortlist. `table` is the codebook's for the list's query.
    /// Returns `None` if none of these rows are allowed.
    pub fn search(&self, table: &[[f32; 256]], allowed: &RowSet, shortlist: &mut Shortlist) -> Option<Method> {
        let query = shortlist.query();
        let scaled = query.scaled();
        let euclidean = query.metric() != Metric::Dot;
        let apart = dot(&scaled, &scaled) + dot(&self.origin, &self.origin) - 2.0 * dot(&scaled, &self.origin);
        let (mut is_allowed, mut method) = (membership(allowed), None);
        for ((&row, product), &squared_length) in self.rows.iter().zip(self.look_up(table)).zip(&self.squared_lengths) {
            if is_allowed(row) {
                let score =
                    if euclidean { apart + f64::from(squared_length - 2.0 * product) } else { (-product).into() };
                shortlist.offer_rough(row, score);
                method = Some(Method::Scan);
            }
        }
        method
    }

    fn look_up(&self, table: &[[f32; 256]]) -> Vec<f32> {
        let mut sums = vec![0.0; self.rows.len()];
        for (terms, bytes) in table.iter().zip(self.bytes.chunks_exact(sums.len().max(1))) {
            sums.iter_mut().zip(bytes).for_each(|(sum, &byte)| *sum += terms[byte as usize]);
        }
        sums
    }
}
