mod layers;
mod oracles;
mod skipping;

use std::collections::HashMap;

use object_store::ObjectStoreExt;
use rand::RngExt;
use rand::rngs::StdRng;

use self::layers::{COLUMNS, LAYERS, Layer, Row, Table};
use super::*;
use crate::index::RowId;
use crate::index::text::Clause::{Phrase, Words};
use crate::index::text::testing::{Exhaustive, random, texts, words};
use crate::segment::IndexPart;

fn options(json: &str) -> TextOptions {
    serde_json::from_str(json).unwrap()
}

fn titles<'a>(titles: impl IntoIterator<Item = &'a str>) -> Vec<Row> {
    titles.into_iter().map(|title| [Some(title.into()), None]).collect()
}

fn random_rows(random: &mut StdRng, count: usize) -> Vec<Row> {
    texts(random, count).into_iter().zip(texts(random, count)).map(<[_; 2]>::from).collect()
}

fn some_words(random: &mut StdRng, most: usize) -> String {
    let count = random.random_range(1..=most);
    words(random, count)
}

/// Allows for the rounding of lengths over 4,096.
fn close(ours: f32, theirs: f64) -> bool {
    (f64::from(ours) - theirs).abs() <= 4e-4 * theirs + 1e-6
}

#[tokio::test]
async fn every_search_agrees_with_exhaustive_scoring_of_the_live_rows() {
    let mut random = random(5);
    for (json, rows) in [
        ("{}", 9000),
        (r#"{"with_position": false, "remove_stop_words": false}"#, 400),
        (r#"{"base_tokenizer": "ngram", "min_ngram_length": 2}"#, 150),
    ] {
        let mut table = Table::new(&options(json));
        for layer in LAYERS {
            let count = if matches!(layer, Layer::Memtable | Layer::Built) { rows } else { rows.min(400) };
            table.add(layer, random_rows(&mut random, count)).await;
        }
        for _ in 0..2 {
            for masked in &mut table.view.segments {
                masked.live = masked.live.iter().filter(|_| random.random_ratio(4, 5)).collect();
            }
            let live = table.live();
            let places: Vec<_> =
                live.iter().enumerate().flat_map(|(at, rows)| rows.iter().map(move |row| (at, row))).collect();
            let text = |column: usize, (at, row): &(usize, RowId)| table.segments[*at].values[row][column].as_deref();
            let corpora =
                [0, 1].map(|column| Exhaustive::new(&options(json), places.iter().map(|place| text(column, place))));
            for round in 0..30 {
                let clause = |_| match random.random_ratio(1, 3) {
                    true => format!("\"{}\"", some_words(&mut random, 3)),
                    false => some_words(&mut random, 3),
                };
                let query = (0..1 + round % 2).map(clause).collect::<Vec<_>>().join(" ");
                let query = if random.random() { query } else { format!("{query} {}", some_words(&mut random, 2)) };
                let columns = [0..1, 1..2, 0..2][random.random_range(0..3)].clone();
                let names = COLUMNS[columns.clone()].iter().map(|name| name.to_string()).collect();
                let query = TextQuery { query, columns: names, all_words: random.random_ratio(1, 4) };
                let one_in = [1, 1, 3, 50][random.random_range(0..4)];
                let allowed: Vec<RowSet> =
                    live.iter().map(|rows| rows.iter().filter(|row| row.0 % one_in == 0).collect()).collect();

                let mut expected = HashMap::new();
                let clauses = parse::clauses(&query.query).unwrap();
                for (at, score) in corpora[columns].iter().flat_map(|corpus| corpus.scores(&clauses, query.all_words)) {
                    if places[at].1.0 % one_in == 0 {
                        let best = expected.entry(places[at]).or_insert(score);
                        *best = score.max(*best);
                    }
                }
                let all = best(&table.view, &allowed, &query, usize::MAX, &Trace::default()).await.unwrap();
                assert_eq!(all.len(), expected.len(), "{json} {query:?}");
                for hit in &all {
                    assert!(close(hit.value, expected.remove(&(hit.segment, hit.row)).unwrap()), "{json} {query:?}");
                }
                assert!(all.is_sorted_by(|a, b| a.value >= b.value));
                let k = [1, 10, 100][random.random_range(0..3)];
                let few = best(&table.view, &allowed, &query, k, &Trace::default()).await.unwrap();
                assert_eq!(few, all[..k.min(all.len())], "skipping changed the answer to {json} {query:?}");
            }
        }
    }
}

#[tokio::test]
async fn bm25_has_one_corpus_in_every_pair_of_layers() {
    for (newer, older) in LAYERS.into_iter().flat_map(|newer| LAYERS.map(|older| (newer, older))) {
        let mut table = Table::new(&TextOptions::default());
        table.add(newer, titles(["red", "blue"])).await;
        table.add(older, titles(["red"; 8])).await;
        let hits = table.search("red", 20).await;
        assert_eq!(hits.iter().map(|hit| hit.0).collect::<Vec<_>>(), [0, 1, 1, 1, 1, 1, 1, 1, 1], "ties go by place");
        assert!(
            hits.iter().all(|hit| hit.2 == hits[0].2 && close(hit.2, (1.5f64 / 9.5).ln_1p())),
            "{newer:?} {older:?}"
        );
    }
}

#[tokio::test]
async fn rewritten_rows_are_not_found_and_take_no_places() {
    for layer in LAYERS {
        let mut table = Table::new(&TextOptions::default());
        table.add(Layer::Memtable, titles(["blue"; 50])).await;
        table.add(layer, titles((0..1000).map(|at| if at < 50 { "red apple red" } else { "red" }))).await;
        assert_eq!(table.search("apple", 100).await.len(), 50);
        let rows: Vec<_> = table.live()[1].iter().collect();
        rows[..50].iter().for_each(|&row| table.view.segments[1].live.remove(row));
        assert_eq!(table.search("apple", 100).await, []);
        let hits = table.search("red", 10).await;
        assert_eq!(hits.iter().map(|hit| hit.1).collect::<Vec<_>>(), rows[50..60]);
        assert!(close(hits[0].2, (50.5f64 / 950.5).ln_1p()), "{layer:?}");
    }
}

#[tokio::test]
async fn phrases_keep_order_gaps_and_repeats() {
    let rows = [
        "quick brown fox",
        "fox quick",
        "the quick foxes",
        "fox of the wood",
        "fox in a wood",
        "fox wood",
        "very very good",
        "very good very",
    ];
    for json in ["{}", r#"{"with_position": false}"#] {
        for layer in LAYERS {
            let mut table = Table::new(&options(json));
            table.add(layer, titles(rows)).await;
            for (query, all_words, expected) in [
                (r#""quick fox""#, false, &[2][..]),
                ("“quick fox”", false, &[2]),
                (r#"brown "quick fox""#, false, &[0, 2]),
                (r#"brown "quick fox""#, true, &[]),
                (r#"fox "quick brown""#, true, &[0]),
                (r#""fox of the wood""#, false, &[3, 4]),
                (r#""the wood" "of the""#, true, &[3, 4, 5]),
                (r#""very very""#, false, &[6]),
                (r#"good "brown"#, false, &[0, 6, 7]),
            ] {
                let scores = table.scores(query, all_words).await;
                let found: Vec<_> = table.live()[0]
                    .iter()
                    .zip(0..)
                    .filter(|(row, _)| scores.contains_key(row))
                    .map(|hit| hit.1)
                    .collect();
                assert_eq!(found, expected, "{query} in {layer:?} with {json}");
            }
        }
    }
}

#[tokio::test]
async fn a_long_query_is_searched_in_steps_that_miss_no_row() {
    let mut table = Table::new(&TextOptions::default());
    table.add(Layer::Generation, random_rows(&mut random(9), 3000)).await;
    let query = r#"w30 "red fox" "#;
    for all_words in [false, true] {
        let (once, often) = (table.scores(query, all_words).await, table.scores(&query.repeat(1000), all_words).await);
        assert!(once.len() == often.len() && !once.is_empty());
        assert!(once.iter().all(|(row, &score)| close(often[row], 1000.0 * f64::from(score))));
    }
}

#[test]
fn quotes_pair_from_the_left() {
    assert_eq!(parse::clauses(r#"a "b c" d"#).unwrap(), [Words("a"), Phrase("b c"), Words("d")]);
    assert_eq!(parse::clauses(r#"„a“"" 5" nail"#).unwrap(), [Phrase("a"), Words(r#"5" nail"#)]);
    assert_eq!(parse::clauses("").unwrap(), []);
}

#[tokio::test]
async fn any_string_is_a_query_up_to_the_limits() {
    let mut table = Table::new(&TextOptions::default());
    for layer in LAYERS {
        table.add(layer, titles(["red fox"])).await;
        table.add(layer, vec![[None, Some("the".into())]]).await;
    }
    for query in ["", " ", "\"", "\"\"", "the of", "\"the\"", "*", "(", "\\", "\0", "😀", "NOT", &"x".repeat(16 << 10)]
    {
        assert_eq!(table.search(query, 10).await, [], "{query:?}");
    }
    for query in ["-red", "+red AND (", "title:fox^2", "fox*", "\"red", "red”", "'; red --", &"fox ".repeat(4096)] {
        assert_eq!(table.search(query, 10).await.len(), LAYERS.len(), "{query:?}");
    }
    assert_eq!(table.search("red", 0).await, []);
    let refusal = async |query: String, columns: &[&str]| {
        let query =
            TextQuery { query, columns: columns.iter().map(|name| name.to_string()).collect(), all_words: false };
        best(&table.view, &table.live(), &query, 10, &Trace::default()).await.unwrap_err().to_string()
    };
    assert!(refusal("x".repeat(20_000), &[]).await.contains("the limit is 16384"));
    assert!(refusal("x ".repeat(4097), &[]).await.contains("at most 4096 terms"));
    assert!(refusal("red".into(), &["titel"]).await.contains("the nearest is 'title'"));
}

#[tokio::test]
async fn an_index_with_other_options_is_passed_over() {
    let mut table = Table::new(&options(r#"{"stem": false}"#));
    table.add(Layer::Built, titles(["running foxes"])).await;
    table.view.schema = Table::new(&TextOptions::default()).view.schema;
    let (query, trace) = (TextQuery { query: "fox".into(), ..TextQuery::default() }, Trace::new(true));
    assert_eq!(best(&table.view, &table.live(), &query, 10, &trace).await.unwrap().len(), 1);
    assert!(trace.take().iter().all(|step| step.index.is_empty()));
}

#[tokio::test]
async fn explain_names_the_index_of_each_indexed_layer() {
    for layer in LAYERS {
        let mut table = Table::new(&TextOptions::default());
        table.add(layer, titles(["red", "blue", "red"])).await;
        let (query, trace) =
            (TextQuery { query: "red".into(), columns: vec!["title".into()], all_words: false }, Trace::new(true));
        best(&table.view, &table.live(), &query, 10, &trace).await.unwrap();
        let steps: Vec<_> =
            trace.take().into_iter().map(|step| (step.operation, step.index, step.rows_in, step.rows_out)).collect();
        let index = if matches!(layer, Layer::Unindexed) { "" } else { "title_idx" };
        assert_eq!(
            steps,
            ["text postings", "text statistics", "text search"].map(|step| (step.into(), index.into(), 3, 2))
        );
    }
}

#[tokio::test]
async fn a_damaged_index_file_is_named() {
    for file in ["metadata.lance", "part_0_tokens.lance", "part_0_invert.lance", "part_0_docs.lance"] {
        let mut table = Table::new(&TextOptions::default());
        table.add(Layer::Generation, titles(["red fox"])).await;
        let IndexPart::Stored(index) = &table.segments[0].indexes[0].1 else { unreachable!() };
        let path = index.folder.clone().join(file);
        let bytes = table.store.get(&path).await.unwrap().unwrap();
        table.store.objects().put(&path, bytes.slice(..bytes.len() - 9).into()).await.unwrap();
        let query = TextQuery { query: "red".into(), ..TextQuery::default() };
        let error = best(&table.view, &table.live(), &query, 10, &Trace::default()).await.unwrap_err();
        assert!(matches!(&error, Error::Damaged { object, .. } if object.ends_with(file)), "{error}");
    }
}

#[tokio::test]
async fn postings_that_contradict_the_lengths_are_damage() {
    let mut table = Table::new(&TextOptions::default());
    table.add(Layer::Generation, titles(["red red red"])).await;
    table.add(Layer::Generation, titles(["red"])).await;
    let [long, short] = [0, 1].map(|at: usize| {
        let IndexPart::Stored(index) = &table.segments[at].indexes[0].1 else { unreachable!() };
        index.folder.clone().join("part_0_docs.lance")
    });
    table.store.objects().copy(&short, &long).await.unwrap();
    let query = TextQuery { query: "red".into(), ..TextQuery::default() };
    let error = best(&table.view, &table.live(), &query, 10, &Trace::default()).await.unwrap_err();
    assert!(matches!(error, Error::Damaged { .. }), "{error}");
}

async fn best(
    view: &crate::segment::View,
    allowed: &[crate::index::RowSet],
    query: &TextQuery,
    k: usize,
    trace: &Trace,
) -> crate::error::Result<Vec<crate::query::Hit>> {
    super::Gathered::of(view, query, trace).await?.best(allowed, k).await
}
