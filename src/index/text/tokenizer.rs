//! Turns a column's values into numbered terms, running Lance's filters once for each distinct word.

use arrow::array::{Array, AsArray};
use arrow::datatypes::DataType;
use lance_index::scalar::inverted::tokenizer::document_tokenizer::LanceTokenizer;
use lance_tokenizer::TokenStream;

use super::analyzer::Analyzer;
use super::vocabulary::Vocabulary;

/// The memo starts again at this size. Common words are back in it at once.
const MEMO_BYTES: usize = 16 << 20;
/// A longer word is unlikely to come again.
const MEMO_WORD_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Token {
    pub term: u32,
    /// Counts the words that a filter dropped too.
    pub position: u32,
}

/// The tokenizers whose words are found here. Their filters look at one word at a time.
#[derive(Clone, Copy)]
enum Split {
    Alphanumeric,
    Whitespace,
    Other,
}

pub(super) struct Tokenizer {
    split: Split,
    chain: Box<dyn LanceTokenizer>,
    words: Vocabulary,
    /// What each of `words` becomes, unless a filter drops it.
    terms: Vec<Option<u32>>,
}

impl Tokenizer {
    pub(super) fn new(analyzer: &Analyzer) -> Self {
        let split = match analyzer.base_tokenizer() {
            "simple" => Split::Alphanumeric,
            "whitespace" => Split::Whitespace,
            _ => Split::Other,
        };
        Self { split, chain: analyzer.chain(), words: Vocabulary::default(), terms: Vec::new() }
    }

    /// Appends the tokens of `text`. `number` must always give one term the same number.
    pub(super) fn tokenize(&mut self, text: &str, number: &mut dyn FnMut(&str) -> u32, tokens: &mut Vec<Token>) {
        let (split, mut position) = (self.split, 0);
        let add = |word: &str| {
            tokens.extend(self.term(word, number).map(|term| Token { term, position }));
            position += 1;
        };
        match split {
            Split::Alphanumeric if text.is_ascii() => for_each_ascii_word(text, add),
            Split::Alphanumeric => text.split(|c: char| !c.is_alphanumeric()).filter(|w| !w.is_empty()).for_each(add),
            Split::Whitespace => text.split_ascii_whitespace().for_each(add),
            Split::Other => {
                let mut stream = self.chain.token_stream_for_doc(text);
                while let Some(token) = stream.next() {
                    tokens.push(Token { term: number(&token.text), position: token.position as u32 });
                }
            }
        }
    }

    #[inline]
    fn term(&mut self, word: &str, number: &mut dyn FnMut(&str) -> u32) -> Option<u32> {
        match self.words.find(word) {
            Some(known) => self.terms[known as usize],
            None => self.learn(word, number),
        }
    }

    #[cold]
    fn learn(&mut self, word: &str, number: &mut dyn FnMut(&str) -> u32) -> Option<u32> {
        let term = self.chain.token_stream_for_doc(word).next().map(|token| number(&token.text));
        if word.len() <= MEMO_WORD_BYTES {
            if self.bytes() > MEMO_BYTES {
                (self.words, self.terms) = Default::default();
            }
            self.words.add(word);
            self.terms.push(term);
        }
        term
    }

    pub(super) fn bytes(&self) -> usize {
        self.words.bytes() + self.terms.capacity() * size_of::<Option<u32>>()
    }
}

/// Finds the edges of words in a bitmap of 64 bytes at a time, so that no branch depends on a word's length.
#[inline]
fn for_each_ascii_word(text: &str, mut visit: impl FnMut(&str)) {
    let mut start = None;
    for (chunk, base) in text.as_bytes().chunks(64).zip((0..).step_by(64)) {
        let mut flags = [0u8; 64];
        flags.iter_mut().zip(chunk).for_each(|(flag, byte)| *flag = u8::from(byte.is_ascii_alphanumeric()));
        // The product moves the low bit of each of eight bytes into the top byte.
        let gather = |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        let inside = flags.as_chunks().0.iter().rev().fold(0, |bits, eight| bits << 8 | gather(eight));
        let mut edges = inside ^ (inside << 1 | u64::from(start.is_some()));
        while edges != 0 {
            let edge = base + edges.trailing_zeros() as usize;
            edges &= edges - 1;
            match start.take() {
                Some(start) => visit(&text[start..edge]),
                None => start = Some(edge),
            }
        }
    }
    if let Some(start) = start {
        visit(&text[start..]);
    }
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
