//! Generations that Pennon wrote, and base tables that the `lance` crate wrote.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, RecordBatchIterator, StringArray, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::{DataType, Field, Schema};
use futures::{StreamExt, TryStreamExt};
use lance::dataset::{NewColumnTransform, WriteParams};
use lance_file::version::LanceFileVersion;
use tempfile::TempDir;

use super::*;
use crate::budget::Budget;
use crate::format::file::FileVersion;
use crate::format::generation::{self, GenerationRows};
use crate::format::key_index::KeyChunk;
use crate::store::Store;

fn folder() -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path().to_str().unwrap(), Budget::new(64 << 20)).unwrap();
    (folder, store)
}

fn numbers(values: &[i64]) -> ArrayRef {
    Arc::new(Int64Array::from(values.to_vec()))
}

fn texts(values: &[Option<&str>]) -> ArrayRef {
    Arc::new(StringArray::from(values.to_vec()))
}

fn table(more: &[Field]) -> TableSchema {
    let fields = [Field::new("id", DataType::Int64, false), Field::new("text", DataType::Utf8, false)];
    TableSchema::define(&Schema::new([&fields, more].concat()), &["id".into()], &[]).unwrap()
}

async fn find(segment: &StoredSegment, keys: &[i64]) -> Vec<Found> {
    segment.find(&Keys::encode(&[numbers(keys)]).unwrap()).await.unwrap()
}

#[tokio::test]
async fn a_generation_tells_rows_from_tombstones_and_predates_a_column_with_their_id() {
    let (_folder, store) = folder();
    let tombstones: ArrayRef = Arc::new(BooleanArray::from(vec![false, false, true, false, true, true]));
    let text = texts(&[Some("old"), Some("gone"), None, Some("new"), None, None]);
    let batch =
        RecordBatch::try_from_iter([("id", numbers(&[1, 2, 1, 1, 2, 3])), ("text", text), (TOMBSTONE, tombstones)]);
    let (newest, live) = (Bits::from_iter([3, 4, 5]), Bits::from_iter([3]));
    let rows = GenerationRows { batches: vec![batch.unwrap()], newest: &newest, live: &live, indexes: &[] };
    let (dataset, _) = generation::write(&store, &"g".into(), &table(&[]), FileVersion::V2_2, rows).await.unwrap();

    let schema = Arc::new(table(&[Field::new("flag", DataType::Boolean, true)]));
    assert_eq!(dataset.manifest().schema.field(TOMBSTONE).unwrap().id, schema.column("flag").unwrap());
    let segment = StoredSegment::open("g".into(), Arc::new(dataset), schema.clone()).await.unwrap();
    assert!(segment.rows().iter().eq([RowId(3)]));
    assert_eq!(
        find(&segment, &[4, 3, 2, 1]).await,
        [Found::Absent, Found::Deleted, Found::Deleted, Found::Row(RowId(3))]
    );
    let read = segment.take(&[RowId(0), RowId(3), RowId(4)], schema.columns()).await.unwrap();
    assert_eq!(
        read,
        [numbers(&[1, 1, 2]), texts(&[Some("old"), Some("new"), None]), new_null_array(&DataType::Boolean, 3)]
    );
}

#[tokio::test]
async fn a_null_in_a_required_column_of_a_live_row_is_damage() {
    let (_folder, store) = folder();
    let tombstones: ArrayRef = Arc::new(BooleanArray::from(vec![false, false]));
    let columns = [("id", numbers(&[1, 2])), ("text", texts(&[Some("a"), None])), (TOMBSTONE, tombstones)];
    let (batches, all) = (vec![RecordBatch::try_from_iter(columns).unwrap()], Bits::full(2));
    let rows = GenerationRows { batches, newest: &all, live: &all, indexes: &[] };
    let schema = Arc::new(table(&[]));
    let (dataset, _) = generation::write(&store, &"g".into(), &schema, FileVersion::V2_2, rows).await.unwrap();
    let segment = StoredSegment::open("g".into(), Arc::new(dataset), schema.clone()).await.unwrap();

    let taken = segment.take(&[RowId(1)], schema.columns()).await.err();
    let scanned = segment.scan_once(segment.rows().clone(), schema.columns().to_vec()).try_next().await.err();
    for error in [taken, scanned] {
        assert!(matches!(&error, Some(Error::Damaged { reason, .. }) if reason.contains("\"text\"")), "{error:?}");
    }
}

#[tokio::test]
async fn a_stock_table_reads_as_it_is_after_deletes_repeats_and_schema_changes() {
    for version in [LanceFileVersion::V2_0, LanceFileVersion::V2_1, LanceFileVersion::V2_2] {
        let (folder, store) = folder();
        let columns = vec![numbers(&[1, 2, 3, 4, 2, 2, 3]), texts(&["a", "b", "c", "d", "e", "f", "g"].map(Some))];
        let batch = RecordBatch::try_new(table(&[]).arrow().clone(), columns).unwrap();
        let params = WriteParams { max_rows_per_file: 3, data_storage_version: Some(version), ..Default::default() };
        let uri = format!("{}/t", folder.path().display());
        let mut stock =
            lance::Dataset::write(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()), &uri, Some(params))
                .await
                .unwrap();
        let computed = NewColumnTransform::SqlExpressions(vec![("tens".into(), "id * 10".into())]);
        stock.add_columns(computed, None, None).await.unwrap();
        let empty = Schema::new(vec![Field::new("empty", DataType::Utf8, true)]);
        stock.add_columns(NewColumnTransform::AllNulls(empty.into()), None, None).await.unwrap();
        stock.delete("text = 'a' OR text = 'g'").await.unwrap();

        let dataset = Arc::new(Dataset::latest(&store, &"t".into()).await.unwrap().unwrap());
        let schema = Arc::new(dataset.table_schema().unwrap());
        let segment = Arc::new(StoredSegment::open("base".into(), dataset.clone(), schema.clone()).await.unwrap());
        for fragment in dataset.fragments() {
            let offsets: Vec<u32> = (0..fragment.physical_rows.unwrap() as u32).collect();
            let columns = segment
                .fragment(fragment.id as u32)
                .unwrap()
                .reader
                .take(&offsets, schema.key(), Reuse::Never)
                .await
                .unwrap();
            let chunks = stream::iter([Ok(KeyChunk { columns, offsets })]).boxed();
            key_index::write(&store, &dataset.key_index(fragment), &[DataType::Int64], chunks).await.unwrap();
        }
        let row = |fragment, offset| Found::Row(RowId::new(fragment, offset));
        assert_eq!(find(&segment, &[1, 2, 3]).await, [Found::Absent, row(1, 2), row(0, 2)]);

        let expected = stock.scan().try_into_batch().await.unwrap();
        let rows: Vec<_> = segment.rows().iter().collect();
        assert_eq!(segment.take(&rows, schema.columns()).await.unwrap(), expected.columns());
        let chunks: Vec<_> =
            segment.clone().scan(segment.rows().clone(), schema.columns().to_vec()).try_collect().await.unwrap();
        assert_eq!(chunks.iter().flat_map(|chunk| chunk.rows.clone()).collect::<Vec<_>>(), rows);
        for (column, expected) in expected.columns().iter().enumerate() {
            assert_eq!(
                &concat(&chunks.iter().map(|chunk| chunk.columns[column].as_ref()).collect::<Vec<_>>()).unwrap(),
                expected
            );
        }
    }
}
