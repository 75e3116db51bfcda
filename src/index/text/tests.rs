use std::sync::Arc;

use arrow::array::{ArrayRef, LargeListBuilder, LargeStringArray, StringArray, StringBuilder};
use arrow::datatypes::DataType;
use rand::RngExt;

use super::testing::{random, texts, tokens};
use super::tokenizer::Tokenizer;
use super::vocabulary::Vocabulary;
use super::*;
use crate::error::Error;
use crate::index::{Bits, RowId};
use crate::schema::TextOptions;

fn options(json: &str) -> TextOptions {
    serde_json::from_str(json).unwrap()
}

type Contents = Vec<(String, Vec<(u32, Vec<u32>)>)>;

fn contents(snapshot: &TextSnapshot) -> Contents {
    let mut contents = Vec::new();
    snapshot.for_each_term(|term, pieces| {
        let rows = pieces.iter().flat_map(Piece::iter).map(|(row, positions)| (row, positions.to_vec()));
        contents.push((term.to_owned(), rows.collect()));
    });
    contents
}

fn indexed(values: ArrayRef) -> Contents {
    let mut index = LiveText::new(&TextOptions::default(), values.data_type()).unwrap();
    index.append(&values);
    contents(&index.snapshot())
}

#[test]
fn remembered_words_give_the_tokens_that_lance_gives() {
    let mut random = random(1);
    let alphabets: [Vec<char>; 3] = [
        (0..128u8).map(char::from).collect(),
        "aesthing  E9".chars().collect(),
        "aes  'İßéÉΣς日本\u{301}\u{a0}٣½ﬁ😀\t\u{b}".chars().collect(),
    ];
    for json in [
        "{}",
        r#"{"base_tokenizer": "whitespace", "max_token_length": 0}"#,
        r#"{"language": "german", "lower_case": false, "ascii_folding": false, "max_token_length": 5}"#,
        r#"{"stem": false, "custom_stop_words": ["e", "s"]}"#,
        r#"{"base_tokenizer": "ngram", "max_ngram_length": 4}"#,
    ] {
        let analyzer = Analyzer::of(&options(json)).unwrap();
        let (mut tokenizer, mut terms) = (Tokenizer::new(&analyzer), Vocabulary::default());
        for round in 0..600 {
            let alphabet = &alphabets[round % 3];
            let text: String = (0..round / 3).map(|_| alphabet[random.random_range(0..alphabet.len())]).collect();
            tokenizer.add(Some(&text));
            let ours = tokenizer.take(|term| terms.find_or_add(term)).tokens;
            let ours: Vec<_> = ours.iter().map(|token| (Some(token.term), token.position as usize)).collect();
            let lances: Vec<_> = tokens(&analyzer, &text).iter().map(|(term, at)| (terms.find(term), *at)).collect();
            assert_eq!(ours, lances, "{json} on {text:?}");
        }
    }
}

#[test]
fn unusable_columns_and_options_are_refused_with_the_reason() {
    let refusal = |json, column| match LiveText::new(&options(json), &column) {
        Err(Error::Invalid(reason)) => reason,
        _ => panic!("{json} was not refused on {column}"),
    };
    assert!(refusal("{}", DataType::Int64).contains("Int64"));
    assert!(refusal("{}", DataType::new_list(DataType::Binary, true)).contains("lists of strings"));
    for (json, reason) in [
        (r#"{"base_tokenizer": "jieba/../../x"}"#, "no tokenizer 'jieba/../../x'; use simple"),
        (r#"{"base_tokenizer": "lindera/ipadic"}"#, "no tokenizer"),
        (r#"{"language": "Klingon"}"#, "English"),
        (r#"{"language": ""}"#, "language"),
        (r#"{"base_tokenizer": "ngram", "min_ngram_length": 0}"#, "greater than 0"),
        (r#"{"base_tokenizer": "ngram", "min_ngram_length": 4}"#, "max_gram"),
        (r#"{"base_tokenizer": "ngram", "max_ngram_length": 4000000000}"#, "at most 32"),
    ] {
        let refusal = refusal(json, DataType::Utf8);
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn a_list_reads_as_its_strings_joined() {
    let mut lists = LargeListBuilder::new(StringBuilder::new());
    lists.append_value([Some("skipped")]);
    lists.append_value([Some("red"), None, Some(""), Some("fox")]);
    lists.append_null();
    lists.append_value([Some("fox")]);
    let expected = vec![("red".into(), vec![(0, vec![0])]), ("fox".into(), vec![(0, vec![1]), (2, vec![0])])];
    assert_eq!(indexed(Arc::new(lists.finish().slice(1, 3))), expected);
    assert_eq!(indexed(Arc::new(LargeStringArray::from(vec![Some("red fox"), None, Some("fox")]))), expected);
}

#[test]
fn a_snapshot_holds_its_rows_however_they_arrived_and_whatever_follows() {
    let mut random = random(2);
    let values: ArrayRef = Arc::new(StringArray::from(texts(&mut random, 1500)));
    let mut index = LiveText::new(&TextOptions::default(), &DataType::Utf8).unwrap();
    let (mut rows, mut snapshots) = (0, Vec::new());
    while rows < values.len() {
        let most = if random.random_ratio(1, 30) { 200 } else { 3 };
        let count = random.random_range(0..most).min(values.len() - rows);
        index.append(&values.slice(rows, count));
        rows += count;
        snapshots.push((rows, index.snapshot()));
    }
    for (rows, snapshot) in snapshots.iter().rev().step_by(40) {
        assert_eq!(contents(snapshot), indexed(values.slice(0, *rows)), "after {rows} rows");
    }
}

#[test]
fn words_that_differ_only_in_length_or_far_from_their_start_have_numbers_of_their_own() {
    let words = (0..300).flat_map(|length| ["\0".repeat(length), "x".repeat(length) + "y", "x".repeat(length) + "z"]);
    let (words, mut vocabulary) = (Vec::from_iter(words), Vocabulary::default());
    for (word, number) in words.iter().zip(0..) {
        assert_eq!((vocabulary.find(word), vocabulary.find_or_add(word)), (None, number));
    }
    for (word, number) in words.iter().zip(0..) {
        let (text, mut found) = (format!("{word}{word}{:20}", 'b'), Vec::new());
        vocabulary.number_all(&text, &[0..word.len(), word.len()..2 * word.len()], |number| found.push(number));
        assert_eq!(found, [number; 2]);
    }
    assert!(vocabulary.iter().eq(&words));
}

#[test]
fn full_runs_and_huge_rows_keep_every_token() {
    let (row, huge) = ("red fox ".repeat(500), "red ".repeat(70_000));
    let rows = Vec::from_iter((0..800).map(|at| if at == 700 { &huge } else { &row }));
    let values: ArrayRef = Arc::new(StringArray::from_iter_values(&rows));
    let mut index = LiveText::new(&TextOptions::default(), &DataType::Utf8).unwrap();
    for (first, count) in [(0, 1), (1, 100), (101, 690), (791, 9)] {
        index.append(&values.slice(first, count));
    }
    let lengths = Vec::from_iter(rows.iter().map(|row| row.len() as u32 / 4));
    assert_eq!(Vec::from_iter(index.snapshot().lengths()), lengths);
    let red = (0..).zip(lengths).map(|(at, length)| (at, (0..length).step_by(if at == 700 { 1 } else { 2 }).collect()));
    assert!(contents(&index.snapshot())[0] == ("red".into(), red.collect()));
}

#[test]
fn a_large_chunk_is_sifted_in_pieces_that_keep_their_rows() {
    let analyzer = Analyzer::of(&TextOptions::default()).unwrap();
    let terms = Terms::new(&analyzer, &[Clause::Words("fox")], false).unwrap();
    let text = |at: u32| "red ".repeat(999) + if at.is_multiple_of(7) { "fox" } else { "hen" };
    let values: ArrayRef = Arc::new(StringArray::from_iter_values((0..200).map(text)));
    let mut sieve = Sieve::new(&analyzer, Arc::new(terms));
    sieve.add(&Vec::from_iter((0..200).map(|at| RowId::new(0, at))), &values);
    let (totals, found) = sieve.finish();
    assert_eq!(totals, Totals { rows: 200, terms: 200_000 });
    let offsets = Vec::from_iter(found[0].list(0).entries().iter().map(|posting| posting.offset));
    assert_eq!(offsets, Vec::from_iter((0..200u32).step_by(7)));
}

#[test]
fn statistics_follow_masks_that_change_little_or_much() {
    let mut random = random(3);
    let lengths: Vec<u32> = (0..3000).map(|_| random.random_range(0..5)).collect();
    let census = Census::new(Lengths::new(70, &lengths));
    let rows = || (70..).zip(lengths.iter().copied());
    // The rows of each length share a term.
    let lists = [1, 2, 3].map(|term| {
        let mut list = TermRowsBuilder::default();
        rows().filter(|row| row.1 == term).for_each(|(row, _)| list.push(RowId::new(0, row), 1, term, &[]));
        (term, list.finish().list(0))
    });
    let mut live = Arc::new(Bits::full(3200));
    for _ in 0..400 {
        let kept = || rows().filter(|&(row, length)| live.contains(row) && length > 0);
        let totals = Totals { rows: kept().count() as u64, terms: kept().map(|row| u64::from(row.1)).sum() };
        assert_eq!(census.totals(&live), totals);
        for (term, list) in lists.iter().filter(|_| random.random()) {
            assert_eq!(census.count(&live, &term.to_string(), list), kept().filter(|row| row.1 == *term).count());
        }
        for _ in 0..if random.random_ratio(1, 20) { 300 } else { random.random_range(0..4) } {
            let (live, row) = (Arc::make_mut(&mut live), random.random_range(0..3200));
            if live.contains(row) { live.remove(row) } else { live.insert(row) }
        }
    }
}

#[test]
fn no_posting_scores_above_its_bound_in_any_corpus() {
    let mut random = random(12);
    for _ in 0..300 {
        let (mut list, longest) = (TermRowsBuilder::default(), 2 << random.random_range(0..20));
        for row in 0..random.random_range(1..100) {
            let length: u32 = random.random_range(1..longest);
            list.push(RowId::new(0, row), random.random_range(1..=length).isqrt(), length, &[]);
        }
        let list = list.finish().list(0);
        let bm25 = Bm25::new(Totals { rows: 1, terms: 1 << random.random_range(0..22) });
        for (bound, block) in list.blocks(0..list.len()) {
            assert!(block.iter().all(|&posting| bm25.score(1.0, posting) <= bm25.at_most(1.0, [bound]) * 1.000_002));
        }
    }
}

#[test]
fn memory_follows_what_was_appended() {
    let mut index = LiveText::new(&TextOptions::default(), &DataType::Utf8).unwrap();
    let row: ArrayRef = Arc::new(StringArray::from(vec!["red fox"]));
    index.append(&row);
    assert!(index.bytes() < 2048, "{}", index.bytes());
    (0..5000).for_each(|_| index.append(&row));
    assert!((10_000 * 24..10_000 * 40).contains(&index.bytes()), "{}", index.bytes());
}
