//! What a search leaves unread, in every layer and under masks.

use std::sync::Arc;

use lance_index::scalar::InvertedIndexParams;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use rand::RngExt;
use rand::rngs::StdRng;

use super::layers::{COLUMNS, Layer, Row, Table};
use super::oracles::{stock_index, stock_table};
use super::{best, close};
use crate::budget::Budget;
use crate::index::text::testing::{Exhaustive, random, words};
use crate::query::Trace;
use crate::query::text::{TextQuery, parse};
use crate::schema::TextOptions;
use crate::segment::IndexPart;
use crate::store::Store;

const K: usize = 3;

fn rows(random: &mut StdRng, count: usize, most_words: usize) -> Vec<Row> {
    let lengths = Vec::from_iter((0..count).map(|_| random.random_range(most_words / 8..most_words)));
    lengths.into_iter().map(|length| [Some(words(random, length)), None]).collect()
}

fn table_in(memory: usize) -> Table {
    Table::on(Store::new(Arc::new(InMemory::new()), Budget::new(memory)), &TextOptions::default())
}

/// With no layer, stock Lance builds the index.
async fn table_of(layer: Option<Layer>, values: Vec<Row>) -> (Table, Option<tempfile::TempDir>) {
    let mut table = table_in(64 << 20);
    if let Some(layer) = layer {
        table.add(layer, values).await;
        return (table, None);
    }
    let (folder, store, mut dataset, mut rows) = stock_table(values).await;
    let index = stock_index(&mut dataset, &store, &InvertedIndexParams::default().with_position(true)).await;
    rows.indexes.push((0, IndexPart::Stored(Arc::new(index))));
    table.add_segment(rows);
    (table, Some(folder))
}

#[tokio::test(flavor = "multi_thread")]
async fn the_best_rows_are_found_without_reading_every_posting() {
    let mut random = random(10);
    let many = Vec::from_iter((1..=12).map(|rank| format!("w{}", 150 * rank))).join(" ") + " red fox running cafe";
    // With the percentage that may be read. A rare word rules out far more rows than a block's bound does.
    let queries = [
        ("red", false, 80),
        (r#""red fox""#, false, 80),
        ("red fox w700", false, 25),
        ("red fox w40", true, 25),
        (&many, false, 25),
    ];
    for (count, most_words) in [(24_000, 24), (3000, 400)] {
        let values = rows(&mut random, count, most_words);
        let is_live = Vec::from_iter((0..count).map(|_| random.random_ratio(4, 5)));
        let texts = values.iter().zip(&is_live).filter(|(_, live)| **live).map(|(row, _)| row[0].as_deref());
        let corpus = Exhaustive::new(&TextOptions::default(), texts);
        for layer in [Some(Layer::Memtable), Some(Layer::Generation), Some(Layer::Built), None] {
            let (mut table, _folder) = table_of(layer, values.clone()).await;
            let masked = &mut table.view.segments[0];
            masked.live = masked.live.iter().zip(&is_live).filter(|(_, live)| **live).map(|(row, _)| row).collect();
            for (text, all_words, percent) in queries {
                let query = TextQuery { query: text.into(), columns: vec![COLUMNS[0].into()], all_words };
                let trace = Trace::new(true);
                let hits = best(&table.view, &table.live(), &query, K, &trace).await.unwrap();
                let mut expected =
                    Vec::from_iter(corpus.scores(&parse::clauses(text).unwrap(), all_words).into_values());
                expected.sort_by(|a, b| b.total_cmp(a));
                assert!(hits.len() == K && hits.iter().zip(expected).all(|(hit, score)| close(hit.value, score)));

                let [listed, _, read] = &trace.take()[..] else { panic!("a search has three steps") };
                assert_eq!(read.index, "title_idx");
                let (case, listed, read) = ((layer, most_words, text), listed.rows_out, read.rows_out);
                assert!(read * 100 < listed * percent, "{case:?} read {read} of {listed}");
            }
        }
    }
}

#[tokio::test]
async fn a_cache_at_its_floor_keeps_what_every_search_needs() {
    let mut table = table_in(3 << 20);
    table.add(Layer::Generation, rows(&mut random(11), 24_000, 24)).await;
    let _all_memory = table.store.budget().reserve(3 << 20);
    assert_eq!(table.search("w20", K).await.len(), K);
    let IndexPart::Stored(index) = &table.segments[0].indexes[0].1 else { unreachable!() };
    table.store.objects().delete(&index.folder.clone().join("part_0_docs.lance")).await.unwrap();
    for rank in 21..300 {
        assert_eq!(table.search(&format!("w{rank}"), K).await.len(), K);
    }
}
