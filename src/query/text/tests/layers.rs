//! Segments of one or two text columns, with each kind of index that a search can meet.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use async_trait::async_trait;
use futures::stream::{self, BoxStream, StreamExt};
use lance_table::format::IndexMetadata;
use object_store::memory::InMemory;
use object_store::path::Path;
use uuid::Uuid;

use super::best;
use crate::budget::Budget;
use crate::error::Result;
use crate::format::index::{ColumnChunk, ColumnSource, IndexTarget, StoredIndex, WrittenIndex};
use crate::index::{Bits, IndexSnapshot, LiveIndex, RowId, RowSet};
use crate::query::Trace;
use crate::query::text::TextQuery;
use crate::schema::{FieldId, IndexKind, IndexSpec, Keys, TableSchema, TextOptions};
use crate::segment::{Found, IndexPart, Masked, RowChunk, Segment, View};
use crate::store::Store;

pub const COLUMNS: [&str; 2] = ["title", "body"];

pub type Row = [Option<String>; 2];

#[derive(Debug, Clone, Copy)]
pub enum Layer {
    Memtable,
    Generation,
    /// A generation's index moved to fragment 7.
    Promoted,
    /// Built over three fragments, in several partitions if there are enough rows.
    Built,
    Unindexed,
}

pub const LAYERS: [Layer; 5] = [Layer::Memtable, Layer::Generation, Layer::Promoted, Layer::Built, Layer::Unindexed];

pub struct Rows {
    pub values: std::collections::BTreeMap<RowId, Row>,
    pub all: RowSet,
    pub indexes: Vec<(FieldId, IndexPart)>,
}

impl Rows {
    pub fn new(rows: impl Iterator<Item = (RowId, Row)>) -> Self {
        let values: std::collections::BTreeMap<_, _> = rows.collect();
        Self { all: values.keys().copied().collect(), values, indexes: Vec::new() }
    }

    fn column(&self, rows: &[RowId], column: FieldId) -> ArrayRef {
        Arc::new(StringArray::from_iter(rows.iter().map(|row| self.values[row][column as usize].as_deref())))
    }

    fn chunks(&self, rows: &RowSet, column: FieldId) -> Vec<ColumnChunk> {
        let rows: Vec<_> = rows.iter().collect();
        rows.chunks(200).map(|rows| ColumnChunk { rows: rows.to_vec(), values: self.column(rows, column) }).collect()
    }
}

#[async_trait]
impl Segment for Rows {
    fn name(&self) -> &str {
        "rows"
    }

    fn rows(&self) -> &RowSet {
        &self.all
    }

    fn indexes(&self, column: FieldId) -> Vec<IndexPart> {
        self.indexes.iter().filter(|(id, _)| *id == column).map(|(_, index)| index.clone()).collect()
    }

    async fn find(&self, _: &Keys) -> Result<Vec<Found>> {
        unreachable!("text search needs no keys")
    }

    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        Ok(columns.iter().map(|&column| self.column(rows, column)).collect())
    }

    fn scan(self: Arc<Self>, rows: RowSet, columns: Vec<FieldId>) -> BoxStream<'static, Result<RowChunk>> {
        let chunks = self.chunks(&rows, columns[0]).into_iter();
        stream::iter(chunks.map(|chunk| Ok(RowChunk { rows: chunk.rows, columns: vec![chunk.values] }))).boxed()
    }
}

struct Column<'a>(&'a Rows, &'a RowSet, FieldId);

impl ColumnSource for Column<'_> {
    fn rows(&self) -> usize {
        self.1.count()
    }

    fn scan(&self, _: usize) -> BoxStream<'_, Result<ColumnChunk>> {
        stream::iter(self.0.chunks(self.1, self.2).into_iter().map(Ok)).boxed()
    }
}

pub struct Table {
    pub store: Store,
    pub view: View,
    pub segments: Vec<Arc<Rows>>,
}

impl Table {
    /// The memory is so small that builds make several partitions and the cache evicts.
    pub fn new(options: &TextOptions) -> Self {
        Self::on(Store::new(Arc::new(InMemory::new()), Budget::new(1 << 20)), options)
    }

    pub fn on(store: Store, options: &TextOptions) -> Self {
        let columns = Schema::new(COLUMNS.map(|name| Field::new(name, DataType::Utf8, true)).to_vec());
        let index =
            |(name, column)| IndexSpec { name: format!("{name}_idx"), column, kind: IndexKind::Text(options.clone()) };
        let schema =
            TableSchema::new((&columns).try_into().unwrap(), COLUMNS.into_iter().zip(0..).map(index).collect());
        Self { store, view: View { schema: Arc::new(schema), segments: Vec::new() }, segments: Vec::new() }
    }

    pub async fn add(&mut self, layer: Layer, values: Vec<Row>) {
        let third = values.len().div_ceil(3) as u32;
        let address = |at: u32| match layer {
            Layer::Memtable | Layer::Generation => RowId::new(0, at),
            Layer::Promoted => RowId::new(7, at),
            Layer::Built | Layer::Unindexed => RowId::new(at / third * 2, at % third),
        };
        let mut rows = Rows::new((0..).map(address).zip(values));
        for spec in self.view.schema.indexes() {
            let index = match layer {
                Layer::Memtable => IndexPart::Live(live(&rows, &rows.all, spec)),
                Layer::Generation => IndexPart::Stored(self.flush(&rows, 0, spec).await),
                Layer::Promoted => IndexPart::Stored(self.promote(&rows, 7, spec).await),
                Layer::Built => IndexPart::Stored(self.build(&rows, &rows.all, spec).await),
                Layer::Unindexed => continue,
            };
            rows.indexes.push((spec.column, index));
        }
        self.add_segment(rows);
    }

    pub fn add_segment(&mut self, rows: Rows) {
        let rows = Arc::new(rows);
        self.view.segments.push(Masked { segment: rows.clone(), live: rows.all.clone() });
        self.segments.push(rows);
    }

    /// Writes one fragment's rows as those of a generation.
    async fn flush(&self, rows: &Rows, fragment: u32, spec: &IndexSpec) -> Arc<StoredIndex> {
        let (of_fragment, target) = (rows.all.in_fragments(|id| id == fragment), self.target(spec));
        let written = target.write(&live(rows, &of_fragment, spec), &Bits::full(of_fragment.count() as u32)).await;
        stored(target, written.unwrap(), [0])
    }

    pub async fn promote(&self, rows: &Rows, fragment: u32, spec: &IndexSpec) -> Arc<StoredIndex> {
        let (source, target) = (self.flush(rows, fragment, spec).await, self.target(spec));
        let written = target.promote(&source, fragment).await.unwrap();
        stored(target, written, [fragment])
    }

    pub async fn build(&self, rows: &Rows, covered: &RowSet, spec: &IndexSpec) -> Arc<StoredIndex> {
        let target = self.target(spec);
        let written = target.build(&Column(rows, covered, spec.column)).await.unwrap();
        stored(target, written, covered.fragments().map(|(id, _)| id))
    }

    fn target(&self, spec: &IndexSpec) -> IndexTarget {
        let folder = Path::from(format!("_indices/{}", Uuid::new_v4()));
        IndexTarget { store: self.store.clone(), folder, spec: spec.clone(), column_type: DataType::Utf8 }
    }

    pub fn live(&self) -> Vec<RowSet> {
        self.view.segments.iter().map(|masked| masked.live.clone()).collect()
    }

    /// Searches all live rows, and gives each hit's segment, row and score.
    pub async fn search(&self, query: &str, k: usize) -> Vec<(usize, RowId, f32)> {
        let query = TextQuery { query: query.into(), ..TextQuery::default() };
        let hits = best(&self.view, &self.live(), &query, k, &Trace::default()).await.unwrap();
        hits.into_iter().map(|hit| (hit.segment, hit.row, hit.value)).collect()
    }

    /// Every match in the first column.
    pub async fn scores(&self, query: &str, all_words: bool) -> HashMap<RowId, f32> {
        let query = TextQuery { query: query.into(), columns: vec![COLUMNS[0].into()], all_words };
        let hits = best(&self.view, &self.live(), &query, usize::MAX, &Trace::default()).await.unwrap();
        hits.into_iter().map(|hit| (hit.row, hit.value)).collect()
    }
}

fn live(rows: &Rows, chosen: &RowSet, spec: &IndexSpec) -> IndexSnapshot {
    let mut index = LiveIndex::new(&spec.kind, &DataType::Utf8).unwrap();
    rows.chunks(chosen, spec.column).iter().for_each(|chunk| index.append(&chunk.values));
    index.snapshot()
}

fn stored(target: IndexTarget, written: WrittenIndex, fragments: impl IntoIterator<Item = u32>) -> Arc<StoredIndex> {
    let metadata = IndexMetadata {
        uuid: target.folder.filename().unwrap().parse().unwrap(),
        fields: vec![target.spec.column],
        covering_fields: Vec::new(),
        name: target.spec.name,
        dataset_version: 1,
        fragment_bitmap: Some(fragments.into_iter().collect()),
        index_details: Some(Arc::new(written.details)),
        index_version: written.version,
        created_at: None,
        base_id: None,
        files: Some(written.files),
    };
    Arc::new(StoredIndex { store: target.store, folder: target.folder, metadata })
}
