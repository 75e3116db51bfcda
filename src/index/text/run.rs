//! An immutable index of consecutive rows of a memtable.

use std::ops::Range;
use std::sync::Arc;

use super::census::Census;
use super::lengths::Lengths;
use super::postings::{List, Postings};
use super::tokenizer::Token;

/// About how many terms share an entry of a run's directory.
const BUCKET_TERMS: usize = 4;

/// Where a term's list starts. The next term's start is its end.
pub(super) struct Start {
    pub term: u32,
    posting: u32,
}

pub(super) struct Run {
    /// In ascending order, and then one for the end of the last list.
    starts: Vec<Start>,
    /// For each value of `term >> shift`, the first of `starts` that has it or more.
    directory: Vec<u32>,
    shift: u32,
    postings: Arc<Postings>,
    pub census: Arc<Census>,
}

impl Run {
    /// A counting sort of the tokens by term. `counts` has a slot for each term, and is all zeros before and after.
    pub(super) fn invert(first_row: u32, lengths: &[u32], tokens: &[Token], counts: &mut [u32]) -> Self {
        let terms = count_terms(tokens, counts);
        let (mut starts, mut next) = (Vec::with_capacity(terms.len() + 1), 0);
        for &term in &terms {
            starts.push(next);
            next += std::mem::replace(&mut counts[term as usize], next);
        }
        starts.push(next);

        let (mut rows, mut positions) = (vec![0; tokens.len()], vec![0; tokens.len()]);
        let mut rest = tokens;
        for (row, &length) in (0u32..).zip(lengths) {
            for token in rest.split_off(..length as usize).unwrap_or_default() {
                let slot = &mut counts[token.term as usize];
                (rows[*slot as usize], positions[*slot as usize]) = (row, token.position);
                *slot += 1;
            }
        }
        terms.iter().for_each(|&term| counts[term as usize] = 0);

        let ends = group_by_row(&mut rows, &mut starts);
        let postings = Postings::with_positions(first_row, lengths, &rows, ends, positions);
        let (directory, shift) = directory(&terms);
        let starts = terms.into_iter().chain([u32::MAX]).zip(starts).map(|(term, posting)| Start { term, posting });
        let census = Census::new(Lengths::new(first_row, lengths));
        Self { starts: starts.collect(), directory, shift, postings, census }
    }

    /// The few starts that hold the term's and the next, if the run uses it.
    #[inline]
    pub(super) fn bucket(&self, term: u32) -> &[Start] {
        match self.directory.get((term >> self.shift) as usize..) {
            Some(&[first, end, ..]) => &self.starts[first as usize..=end as usize],
            _ => &[],
        }
    }

    pub(super) fn list(&self, term: u32, bucket: &[Start]) -> List {
        match &bucket[bucket.partition_point(|start| start.term < term)..] {
            [start, next, ..] if start.term == term => List::new(&self.postings, start.until(next)),
            _ => List::default(),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let lists = size_of_val(&self.starts[..]) + size_of_val(&self.directory[..]) + self.postings.bytes();
        size_of::<Self>() + lists + self.census.bytes()
    }
}

impl Start {
    fn until(&self, next: &Self) -> Range<usize> {
        self.posting as usize..next.posting as usize
    }
}

/// A run's `directory` and `shift`.
fn directory(terms: &[u32]) -> (Vec<u32>, u32) {
    let last = terms.last().map_or(0, |&last| last as usize);
    let shift = (last * BUCKET_TERMS / terms.len().max(1)).clamp(1, u32::MAX as usize).ilog2();
    let mut directory = vec![0; (last >> shift) + 2];
    terms.iter().for_each(|term| directory[(term >> shift) as usize + 1] += 1);
    (1..directory.len()).for_each(|at| directory[at] += directory[at - 1]);
    (directory, shift)
}

/// Counts each term's tokens, and gives the terms that have any in ascending order.
fn count_terms(tokens: &[Token], counts: &mut [u32]) -> Vec<u32> {
    let (mut terms, mut distinct) = (vec![0; tokens.len() + 1], 0);
    let mut note = |term, is_new| {
        terms[distinct] = term;
        distinct += usize::from(is_new);
    };
    // Looking through all the counts is faster than sorting the terms, unless the tokens are few.
    if tokens.len() * 8 < counts.len() {
        for token in tokens {
            counts[token.term as usize] += 1;
            note(token.term, counts[token.term as usize] == 1);
        }
    } else {
        tokens.iter().for_each(|token| counts[token.term as usize] += 1);
        (0..).zip(counts).for_each(|(term, count)| note(term, *count > 0));
    }
    let mut terms = terms[..distinct].to_vec();
    terms.sort_unstable();
    terms
}

/// Makes one posting of a term's tokens in one row, and gives where each posting's tokens end. `rows`, and the
/// `starts` of the terms in it, go from tokens to postings. Most lists are short, so nothing branches on their ends.
fn group_by_row(rows: &mut Vec<u32>, starts: &mut [u32]) -> Vec<u32> {
    // Until its token is reached, a slot says whether a term starts there. Then it counts the postings before.
    let mut before = vec![0; rows.len() + 1];
    starts.iter().for_each(|&start| before[start as usize] = 1);
    let (mut ends, mut postings) = (vec![0; rows.len()], 0);
    before[0] = 0;
    for at in 0..rows.len() {
        let is_last = (before[at + 1] == 1) | (rows.get(at + 1) != Some(&rows[at]));
        (rows[postings], ends[postings]) = (rows[at], at as u32 + 1);
        postings += usize::from(is_last);
        before[at + 1] = postings as u32;
    }
    starts.iter_mut().for_each(|start| *start = before[*start as usize]);
    rows.truncate(postings);
    ends[..postings].to_vec()
}

/// A term's postings in one run.
pub struct Piece<'a>(&'a Postings, Range<usize>);

impl<'a> Piece<'a> {
    /// Each row's offset, and where the row uses the term.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (u32, &'a [u32])> + use<'a> {
        self.0.placed(self.1.clone())
    }
}

/// Visits the terms that `runs` use, all below `terms`, in ascending order. Each has its pieces in row order.
pub(super) fn for_each_term<'a>(runs: &'a [Arc<Run>], terms: u32, mut visit: impl FnMut(u32, &[Piece<'a>])) {
    // A group of terms at a time, since asking every run for every term would grow as their product.
    const GROUP: u32 = 256;
    let mut cursors = vec![0; runs.len()];
    let mut group = Vec::from_iter((0..GROUP).map(|_| Vec::new()));
    for first in (0..terms).step_by(GROUP as usize) {
        for (run, at) in runs.iter().zip(&mut cursors) {
            while let [start, next, ..] = &run.starts[*at..]
                && let Some(pieces) = group.get_mut((start.term - first) as usize)
            {
                pieces.push(Piece(&run.postings, start.until(next)));
                *at += 1;
            }
        }
        for (term, pieces) in (first..).zip(&mut group).filter(|(_, pieces)| !pieces.is_empty()) {
            visit(term, pieces);
            pieces.clear();
        }
    }
}
