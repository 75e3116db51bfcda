//! Turns a column's values into numbered terms, running Lance's filters once for each distinct word.

use std::ops::Range;

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use lance_index::scalar::inverted::tokenizer::document_tokenizer::LanceTokenizer;
use lance_tokenizer::TokenStream;

use super::analyzer::Analyzer;
use super::vocabulary::{Vocabulary, WORDS_AT_ONCE};

/// The known words are forgotten at this size. Common ones are back at once.
const KNOWN_BYTES: usize = 32 << 20;
/// The term of a word that a filter drops.
const DROPPED: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Token {
    pub term: u32,
    /// Counts the words that a filter dropped too.
    pub position: u32,
}

/// The tokens of consecutive rows, end to end.
#[derive(Default)]
pub(super) struct Tokenized {
    pub tokens: Vec<Token>,
    /// How many each row has.
    pub lengths: Vec<u32>,
}

impl Tokenized {
    pub(super) fn rows(&self) -> impl Iterator<Item = &[Token]> {
        let mut rest = &self.tokens[..];
        self.lengths.iter().map_while(move |&length| rest.split_off(..length as usize))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Split {
    Alphanumeric,
    Whitespace,
    /// Lance's chain finds the words, and filters them as it goes.
    Other,
}

pub(super) struct Tokenizer {
    split: Split,
    chain: Box<dyn LanceTokenizer>,
    words: Vocabulary,
    /// What each of `words` becomes, but for those that are new in `added`.
    terms: Vec<u32>,
    /// The rows since the last `take`, with the numbers of words in place of terms.
    added: Tokenized,
}

impl Tokenizer {
    pub(super) fn new(analyzer: &Analyzer) -> Self {
        let split = match analyzer.base_tokenizer() {
            "simple" => Split::Alphanumeric,
            "whitespace" => Split::Whitespace,
            _ => Split::Other,
        };
        let (words, terms, added) = Default::default();
        Self { split, chain: analyzer.chain(), words, terms, added }
    }

    /// Adds a row, and says how many words now wait to be taken.
    pub(super) fn add(&mut self, text: Option<&str>) -> usize {
        let first = self.added.tokens.len();
        match (text, self.split) {
            (None, _) => {}
            (Some(text), Split::Alphanumeric) if text.is_ascii() => {
                self.add_words(text, stretches(text, u8::is_ascii_alphanumeric));
            }
            (Some(text), Split::Alphanumeric) => self.add_words(text, alphanumeric_words(text)),
            (Some(text), Split::Whitespace) => self.add_words(text, stretches(text, |it| !it.is_ascii_whitespace())),
            (Some(text), Split::Other) => self.chain.token_stream_for_doc(text).process(&mut |token| {
                let term = self.words.find_or_add(&token.text);
                self.added.tokens.push(Token { term, position: token.position as u32 });
            }),
        }
        self.added.lengths.push((self.added.tokens.len() - first) as u32);
        self.added.tokens.len()
    }

    fn add_words(&mut self, text: &str, mut words: impl Iterator<Item = Range<usize>>) {
        let (mut some, mut position) = ([const { 0..0 }; WORDS_AT_ONCE], 0);
        loop {
            let mut count = 0;
            for word in words.by_ref().take(WORDS_AT_ONCE) {
                some[count] = word;
                count += 1;
            }
            self.words.number_all(text, &some[..count], |term| {
                self.added.tokens.push(Token { term, position });
                position += 1;
            });
            if count < WORDS_AT_ONCE {
                return;
            }
        }
    }

    /// The rows added since the last call. `number` must always give one term the same number.
    pub(super) fn take(&mut self, number: impl FnMut(&str) -> u32) -> Tokenized {
        self.learn_new_words(number);
        let Tokenized { mut tokens, mut lengths } = std::mem::take(&mut self.added);
        let (mut read, mut kept) = (0, 0);
        for length in &mut lengths {
            let (row, kept_before) = (read..read + *length as usize, kept);
            read = row.end;
            for at in row {
                let term = self.terms[tokens[at].term as usize];
                tokens[kept] = Token { term, ..tokens[at] };
                kept += usize::from(term != DROPPED);
            }
            *length = (kept - kept_before) as u32;
        }
        tokens.truncate(kept);
        if self.bytes() > KNOWN_BYTES {
            (self.words, self.terms) = Default::default();
        }
        Tokenized { tokens, lengths }
    }

    /// Starting Lance's chain costs more than filtering a word, so all go through it as one text.
    fn learn_new_words(&mut self, mut number: impl FnMut(&str) -> u32) {
        let known = self.terms.len();
        let new = (known as u32..self.words.len()).map(|word| self.words.get(word));
        if self.split == Split::Other {
            self.terms.extend(new.map(number));
        } else if new.len() > 0 {
            self.terms.resize(known + new.len(), DROPPED);
            let text = Vec::from_iter(new).join(" ");
            let mut learn = |token: &lance_tokenizer::Token| self.terms[known + token.position] = number(&token.text);
            self.chain.token_stream_for_doc(&text).process(&mut learn);
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.words.bytes() + self.terms.capacity() * size_of::<u32>()
    }
}

/// Only the stretches that hold characters beyond ASCII are decoded.
fn alphanumeric_words(text: &str) -> impl Iterator<Item = Range<usize>> {
    let words = stretches(text, |byte| byte.is_ascii_alphanumeric() | !byte.is_ascii()).flat_map(|stretch| {
        let Range { mut start, end } = stretch;
        let doubtful = Some(&text[stretch]).filter(|stretch| !stretch.is_ascii()).unwrap_or_default();
        let separators = doubtful.match_indices(|c: char| !c.is_alphanumeric());
        let separators = separators.map(move |(at, separator)| (start + at, separator.len())).chain([(end, 0)]);
        separators.map(move |(at, length)| std::mem::replace(&mut start, at + length)..at)
    });
    words.filter(|word| !word.is_empty())
}

/// The longest stretches of bytes that are `inside`. Their edges are found in a bitmap of 64 bytes at a time, so that
/// no branch depends on a word's length.
#[inline(always)]
fn stretches(text: &str, inside: impl Fn(&u8) -> bool) -> impl Iterator<Item = Range<usize>> {
    let (mut end, mut edges, mut is_inside) = (0, 0u64, 0);
    let mut next_edge = move || {
        while edges == 0 {
            let bits = bitmap(text.as_bytes().get(end..)?, &inside);
            (edges, is_inside, end) = (bits ^ (bits << 1 | is_inside), bits >> 63, end + 64);
        }
        let edge = end - 64 + edges.trailing_zeros() as usize;
        edges &= edges - 1;
        Some(edge)
    };
    std::iter::from_fn(move || Some(next_edge()?..next_edge()?))
}

/// A bit for each of the first 64 bytes. Spaces, which are never inside, make up for any that are missing.
#[inline(never)]
fn bitmap(bytes: &[u8], inside: impl Fn(&u8) -> bool) -> u64 {
    let mut flags = bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [b' '; 64];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    });
    flags.iter_mut().for_each(|byte| *byte = inside(byte).into());
    // The product moves the low bit of each of eight bytes into the top byte.
    let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |bits, eight| bits << 8 | gather(eight))
}

/// Whether Lance indexes a column of this type as text.
pub(super) fn is_text(column: &DataType) -> bool {
    match column {
        DataType::List(item) | DataType::LargeList(item) => {
            matches!(item.data_type(), DataType::Utf8 | DataType::LargeUtf8)
        }
        other => other.is_string(),
    }
}

/// Visits every row. A list reads as its strings joined by spaces, as in Lance.
pub(super) fn for_each_text(values: &dyn Array, visit: &mut dyn FnMut(Option<&str>)) {
    let mut joined = String::new();
    let mut visit_list = |items: Option<arrow::array::ArrayRef>| {
        let Some(items) = items else { return visit(None) };
        joined.clear();
        for_each_text(&items, &mut |item| {
            if let Some(item) = item {
                joined.extend([if joined.is_empty() { "" } else { " " }, item]);
            }
        });
        visit(Some(&joined));
    };
    match values.data_type() {
        DataType::List(_) => values.as_list::<i32>().iter().for_each(&mut visit_list),
        DataType::LargeList(_) => values.as_list::<i64>().iter().for_each(&mut visit_list),
        DataType::Utf8 => values.as_string::<i32>().iter().for_each(visit),
        DataType::LargeUtf8 => values.as_string::<i64>().iter().for_each(visit),
        _ => values.as_string_view().iter().for_each(visit),
    }
}
