use std::sync::Arc;

use arrow::array::{Array, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use object_store::memory::InMemory;
use object_store::path::Path;
use rand::prelude::*;

use super::*;
use crate::budget::Budget;
use crate::format::dataset::layout::NewIndex;
use crate::format::index::ColumnChunk;
use crate::index::RowSet;
use crate::index::scalar::{LiveBTree, ValueSet};
use crate::schema::{IndexKind, TableSchema};
use crate::store::Store;

/// Row `n` of `values` lies in fragment `n / FRAGMENT_ROWS`.
struct Source(ArrayRef);

const FRAGMENT_ROWS: usize = 7000;

fn address(row: usize) -> RowId {
    RowId::new((row / FRAGMENT_ROWS) as u32, (row % FRAGMENT_ROWS) as u32)
}

impl ColumnSource for Source {
    fn rows(&self) -> usize {
        self.0.len()
    }

    fn scan(&self, _step: usize) -> BoxStream<'_, Result<ColumnChunk>> {
        let chunk = |first: usize| {
            let values = self.0.slice(first, (self.0.len() - first).min(900));
            Ok(ColumnChunk { rows: (first..first + values.len()).map(address).collect(), values })
        };
        stream::iter((0..self.0.len()).step_by(900)).map(chunk).boxed()
    }
}

struct Fixture {
    store: Store,
    schema: TableSchema,
    random: StdRng,
}

impl Fixture {
    /// Has so little memory that a sort of a few pages puts runs aside.
    fn new() -> Self {
        let seed = rand::random();
        println!("seed {seed}");
        let columns = Schema::new(vec![Field::new("tag", DataType::Utf8, true)]);
        Self {
            store: Store::new(Arc::new(InMemory::new()), Budget::new(1 << 20)),
            schema: TableSchema::define(&columns, &[], &[("tag".into(), IndexKind::BTree)]).unwrap(),
            random: StdRng::seed_from_u64(seed),
        }
    }

    /// One value fills more than a page of a long column, and so do its nulls.
    fn values(&mut self, rows: usize) -> ArrayRef {
        let value = |_| match self.random.random_range(0..3) {
            0 => None,
            1 => Some("500".to_owned()),
            _ => Some(self.random.random_range(0..1000).to_string()),
        };
        Arc::new(StringArray::from_iter((0..rows).map(value)))
    }

    async fn index(&self, write: impl AsyncFnOnce(&IndexTarget) -> Result<WrittenIndex>) -> StoredIndex {
        let new = NewIndex::new(&self.store, &Path::from("table"), &self.schema, &self.schema.indexes()[0]);
        let (folder, written) = (new.target.folder.clone(), write(&new.target).await.unwrap());
        assert_eq!(self.store.list(&folder).await.unwrap().len(), 2);
        StoredIndex { store: self.store.clone(), folder, metadata: new.entry(written, []) }
    }

    /// `address` gives the row under which the index should list a value, if it should.
    async fn check(&mut self, index: &StoredIndex, values: &ArrayRef, address: impl Fn(usize) -> Option<RowId>) {
        let everything = RowSet::from_fragments((0..8).map(|id| (id, Arc::new(Bits::full(20_000)))));
        for _ in 0..20 {
            let (points, negated) = (self.values(12), self.random.random());
            let wanted = match self.random.random_range(0..3) {
                0 => ValueSet::null(&DataType::Utf8, negated),
                1 => ValueSet::listed(&points, false).unwrap(),
                _ => ValueSet::compared(&points.slice(0, 1), self.random.random()).unwrap(),
            };
            let found = StoredBTree::plan(index, &wanted).await.unwrap().unwrap().search(&everything).await.unwrap();
            assert!(found.iter().eq(wanted.matches(values).unwrap().set_indices().filter_map(&address)), "{wanted:?}");
        }
    }
}

#[tokio::test]
async fn a_build_larger_than_memory_answers_as_a_scan_would() {
    let mut fixture = Fixture::new();
    for rows in [0, 1, PAGE_ROWS, PAGE_ROWS + 1, 20_000] {
        let source = Source(fixture.values(rows));
        let index = fixture.index(async |target| build(target, &source).await).await;
        fixture.check(&index, &source.0, |row| Some(address(row))).await;
    }
}

#[tokio::test]
async fn a_flushed_index_keeps_its_live_rows_and_nulls_through_promotion() {
    let mut fixture = Fixture::new();
    let values = fixture.values(10_000);
    let mut live_index = LiveBTree::new(&DataType::Utf8).unwrap();
    (0..10).for_each(|batch| live_index.append(&values.slice(batch * 1000, 1000)));
    let live: Bits = (0..10_000).filter(|row| row % 5 > 0).collect();
    let flushed = fixture.index(async |target| write(target, &live_index.snapshot(), &live).await).await;
    let promoted = fixture.index(async |target| promote(target, &flushed, 6).await).await;
    for (index, fragment) in [(flushed, 0), (promoted, 6)] {
        let kept =
            |row: usize| (live.contains(row as u32) || values.is_null(row)).then(|| RowId::new(fragment, row as u32));
        fixture.check(&index, &values, kept).await;
    }
}
