//! Stock Lance and tantivy as second opinions.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchIterator, StringArray};
use arrow::datatypes::{Float32Type, UInt64Type};
use lance::Dataset;
use lance::dataset::transaction::{Operation, Transaction};
use lance::dataset::{CommitBuilder, WriteParams};
use lance::index::DatasetIndexExt;
use lance_index::IndexType;
use lance_index::scalar::inverted::query::{FtsQuery, MatchQuery, Operator, PhraseQuery};
use lance_index::scalar::{FullTextSearchQuery, InvertedIndexParams};
use object_store::local::LocalFileSystem;
use rand::rngs::StdRng;
use tempfile::TempDir;

use super::layers::{COLUMNS, Layer, Row, Rows, Table};
use super::{close, options, random_rows, some_words};
use crate::budget::Budget;
use crate::format::index::{StoredIndex, kind_of};
use crate::index::RowId;
use crate::index::text::testing::random;
use crate::schema::{IndexKind, TextOptions};
use crate::segment::IndexPart;
use crate::store::Store;

/// A stock table of three fragments, and its rows.
pub(super) async fn stock_table(values: Vec<Row>) -> (TempDir, Store, Dataset, Rows) {
    let folder = TempDir::new().unwrap();
    let per_fragment = values.len() / 3;
    let titles: ArrayRef = Arc::new(StringArray::from_iter(values.iter().map(|row| row[0].as_deref())));
    let batch = RecordBatch::try_from_iter_with_nullable([(COLUMNS[0], titles, true)]).unwrap();
    let params = WriteParams { max_rows_per_file: per_fragment, ..WriteParams::default() };
    let batches = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
    let dataset = Dataset::write(batches, folder.path().to_str().unwrap(), Some(params)).await.unwrap();
    let store = Store::new(Arc::new(LocalFileSystem::new_with_prefix(&folder).unwrap()), Budget::new(1 << 20));
    let address = |at: usize| RowId::new((at / per_fragment) as u32, (at % per_fragment) as u32);
    (folder, store, dataset, Rows::new((0..).map(address).zip(values)))
}

pub(super) async fn stock_index(dataset: &mut Dataset, store: &Store, params: &InvertedIndexParams) -> StoredIndex {
    dataset.create_index(&COLUMNS[..1], IndexType::Inverted, None, params, false).await.unwrap();
    let metadata = dataset.load_indices().await.unwrap()[0].clone();
    StoredIndex { store: store.clone(), folder: format!("_indices/{}", metadata.uuid).into(), metadata }
}

async fn stock_scores(dataset: &Dataset, query: FtsQuery, limit: Option<i64>) -> HashMap<RowId, f32> {
    let mut scan = dataset.scan();
    scan.full_text_search(FullTextSearchQuery::new_query(query).limit(limit)).unwrap().with_row_id().fast_search();
    let found = scan.try_into_batch().await.unwrap();
    let rows = found["_rowid"].as_primitive::<UInt64Type>().values().iter().map(|&row| RowId(row));
    rows.zip(found["_score"].as_primitive::<Float32Type>().values().iter().copied()).collect()
}

async fn assert_stock_agrees(dataset: &Dataset, table: &Table, phrases: bool, random: &mut StdRng) {
    let mut matches = 0;
    for round in 0..if phrases { 18 } else { 8 } {
        let (words, column) = (format!("red {}", some_words(random, 2)), Some(COLUMNS[0].to_owned()));
        let loose =
            |operator| MatchQuery::new(words.clone()).with_column(column.clone()).with_operator(operator).into();
        let (ours, query): (_, FtsQuery) = match round % if phrases { 3 } else { 2 } {
            0 => (table.scores(&words, false).await, loose(Operator::Or)),
            1 => (table.scores(&words, true).await, loose(Operator::And)),
            _ => (
                table.scores(&format!("\"{words}\""), false).await,
                PhraseQuery::new(words.clone()).with_column(column).into(),
            ),
        };
        let all = stock_scores(dataset, query.clone(), None).await;
        assert_eq!(ours.len(), all.len(), "{query}");
        for (row, &score) in &all {
            assert!(close(ours[row], score.into()), "{} against {score} for {query}", ours[row]);
        }
        // With a limit, stock Lance skips by the bounds in the index.
        let least = stock_scores(dataset, query.clone(), Some(5)).await.into_values().fold(f32::MAX, f32::min);
        assert!(ours.values().filter(|&&score| score > least * 1.0001).count() < 5, "{query}");
        matches += all.len();
    }
    assert!(matches > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn stock_lance_scores_our_index_segments_as_we_do() {
    let mut random = random(6);
    for (json, count, phrases) in [
        ("{}", 4500, true),
        (r#"{"with_position": false, "language": "French", "max_token_length": 0}"#, 300, false),
        (r#"{"base_tokenizer": "icu", "custom_stop_words": ["fox"]}"#, 300, true),
        (r#"{"base_tokenizer": "code"}"#, 300, true),
    ] {
        println!("{json}");
        let mut values = random_rows(&mut random, count);
        // The last fragment's index has no partition.
        values[count / 3 * 2..].fill([None, None]);
        let (_folder, store, dataset, mut rows) = stock_table(values).await;
        let mut table = Table::on(store, &options(json));
        let spec = &table.view.schema.indexes()[0];
        let indexes = [
            table.build(&rows, &rows.all.in_fragments(|id| id == 0), spec).await,
            table.promote(&rows, 1, spec).await,
            table.promote(&rows, 2, spec).await,
        ];
        assert!(count < 1000 || indexes[0].metadata.files.as_ref().unwrap().len() > 4, "a build makes partitions");
        let new_indices = indexes.iter().map(|index| index.metadata.clone()).collect();
        let commit = Transaction::new(1, Operation::CreateIndex { new_indices, removed_indices: Vec::new() }, None);
        let dataset = CommitBuilder::new(Arc::new(dataset)).execute(commit).await.unwrap();
        rows.indexes.extend(indexes.map(|index| (0, IndexPart::Stored(index))));
        table.add_segment(rows);
        assert_stock_agrees(&dataset, &table, phrases, &mut random).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn we_score_stock_indexes_as_stock_lance_does() {
    let mut random = random(7);
    for (json, searchable) in [
        (r#"{"with_position": true}"#, true),
        (r#"{"base_tokenizer": "whitespace", "max_token_length": null, "stem": false}"#, true),
        (r#"{"with_position": true, "format_version": 1}"#, true),
        (r#"{"block_size": 256}"#, false),
        (r#"{"base_tokenizer": "code", "split_identifiers": true}"#, false),
    ] {
        let (_folder, store, mut dataset, mut rows) = stock_table(random_rows(&mut random, 900)).await;
        let params: InvertedIndexParams = serde_json::from_str(json).unwrap();
        let index = stock_index(&mut dataset, &store, &params).await;
        let kind = kind_of(&index).await.unwrap();
        assert_eq!(kind.is_some(), searchable, "{json}");
        if let Some(IndexKind::Text(options)) = kind {
            let mut table = Table::on(store, &options);
            rows.indexes.push((0, IndexPart::Stored(Arc::new(index))));
            // Without the text, only the index can answer. Format 1's positions are not read.
            if !json.contains("format_version") {
                rows.values.clear();
            }
            table.add_segment(rows);
            assert_stock_agrees(&dataset, &table, params.has_positions(), &mut random).await;
        }
    }
}

#[tokio::test]
async fn tantivy_matches_the_same_rows() {
    use tantivy::schema::{Schema, TEXT};
    let mut random = random(8);
    let rows = random_rows(&mut random, 600);
    let mut schema = Schema::builder();
    let field = schema.add_text_field(COLUMNS[0], TEXT);
    let index = tantivy::Index::create_in_ram(schema.build());
    let mut writer = index.writer_with_num_threads(1, 20 << 20).unwrap();
    for [title, _] in &rows {
        writer.add_document(tantivy::doc!(field => title.clone().unwrap_or_default())).unwrap();
    }
    writer.commit().unwrap();
    let searcher = index.reader().unwrap().searcher();

    let plain =
        TextOptions { stem: Some(false), remove_stop_words: Some(false), ascii_folding: Some(false), ..options("{}") };
    let mut table = Table::new(&plain);
    table.add(Layer::Generation, rows).await;
    let mut matches = 0;
    for round in 0..200 {
        let word = some_words(&mut random, 1);
        let query = format!("{word} \"{}\"", some_words(&mut random, 3));
        let mut parser = tantivy::query::QueryParser::for_index(&index, vec![field]);
        if round % 2 == 1 {
            parser.set_conjunction_by_default();
        }
        let theirs =
            searcher.search(&parser.parse_query(&query).unwrap(), &tantivy::collector::DocSetCollector).unwrap();
        let ours: BTreeSet<_> = table.scores(&query, round % 2 == 1).await.into_keys().map(RowId::offset).collect();
        assert_eq!(ours, theirs.iter().map(|address| address.doc_id).collect(), "{query}");
        matches += ours.len();
    }
    assert!(matches > 1000);
}
