//! A memtable as it stood after some write, read as a segment.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_empty_array};
use arrow::compute::{interleave, take};
use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};

use super::{Chunk, Shared};
use crate::error::Result;
use crate::format::generation::GenerationRows;
use crate::index::vector::VectorSnapshot;
use crate::index::{Bits, IndexSnapshot, RowId, RowSet};
use crate::schema::{FieldId, Keys};
use crate::segment::{Found, IndexPart, RowChunk, Segment};

/// A scan's chunks hold at most about this much, counting every column.
const SCAN_BYTES: usize = 4 << 20;
/// A scan's chunk that has this many rows ends with its batch, which is cheaper than joining several.
const SCAN_ROWS: usize = 512;

pub struct MemtableSnapshot {
    pub(super) shared: Arc<Shared>,
    pub(super) chunks: imbl::Vector<Chunk>,
    pub(super) rows: RowSet,
    pub(super) live: Arc<Bits>,
    pub(super) newest: Arc<Bits>,
    pub(super) indexes: Vec<IndexSnapshot>,
}

impl MemtableSnapshot {
    /// Rows written, superseded ones and tombstones included.
    pub fn written(&self) -> u32 {
        self.chunks.last().map_or(0, Chunk::end)
    }

    /// The memory that the memtable holds now.
    pub fn bytes(&self) -> usize {
        self.shared.reservation.lock().bytes()
    }

    /// Rows that some vector graph has yet to link.
    pub fn unlinked(&self) -> usize {
        self.graphs().map(VectorSnapshot::unlinked).max().unwrap_or(0)
    }

    /// Links some rows into each graph. Returns false if other threads have taken them all.
    pub fn link(&self, at_most: usize) -> bool {
        self.graphs().map(|graph| graph.link(&self.live, at_most)).sum::<usize>() > 0
    }

    pub fn as_generation(&self) -> GenerationRows<'_> {
        GenerationRows {
            batches: self.chunks.iter().map(|chunk| RecordBatch::clone(&chunk.batch)).collect(),
            newest: &self.newest,
            live: &self.live,
            indexes: &self.indexes,
        }
    }

    fn graphs(&self) -> impl Iterator<Item = &VectorSnapshot> {
        self.indexes.iter().filter_map(|index| match index {
            IndexSnapshot::Vector(graph) => Some(graph),
            _ => None,
        })
    }

    fn chunk_of(&self, offset: u32) -> &Chunk {
        let (Ok(at) | Err(at)) = self.chunks.binary_search_by(|chunk| chunk.end().cmp(&(offset + 1)));
        &self.chunks[at]
    }

    fn gather(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        let mut chunks: Vec<&Chunk> = Vec::new();
        let mut places = Vec::with_capacity(rows.len());
        for offset in rows.iter().map(|row| row.offset()) {
            if chunks.last().is_none_or(|chunk| offset >= chunk.end()) {
                chunks.push(self.chunk_of(offset));
            }
            places.push((chunks.len() - 1, (offset - chunks[chunks.len() - 1].first) as usize));
        }
        let schema = &self.shared.schema;
        let column = |&id: &FieldId| {
            let position = schema.position(id);
            let arrays: Vec<_> = chunks.iter().map(|chunk| chunk.batch.column(position).as_ref()).collect();
            Ok(match arrays[..] {
                [] => new_empty_array(schema.field(id).data_type()),
                [array] if places[rows.len() - 1].1 - places[0].1 < rows.len() => array.slice(places[0].1, rows.len()),
                [array] => {
                    take(array, &UInt32Array::from_iter_values(places.iter().map(|place| place.1 as u32)), None)?
                }
                _ => interleave(&arrays, &places)?,
            })
        };
        columns.iter().map(column).collect()
    }

    /// The rows of a scan's next chunk: those of `wanted` from `start` on, as many as fit.
    fn next_rows(&self, wanted: &Bits, start: u32) -> Vec<RowId> {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        let mut current: Option<&Chunk> = None;
        for offset in wanted.iter_from(start) {
            let chunk = match current {
                Some(chunk) if offset < chunk.end() => chunk,
                _ if rows.len() >= SCAN_ROWS => break,
                _ => current.insert(self.chunk_of(offset)),
            };
            rows.push(RowId::new(0, offset));
            bytes += chunk.row_bytes;
            if bytes >= SCAN_BYTES {
                break;
            }
        }
        rows
    }
}

#[async_trait]
impl Segment for MemtableSnapshot {
    fn name(&self) -> &str {
        &self.shared.name
    }

    fn rows(&self) -> &RowSet {
        &self.rows
    }

    fn indexes(&self, column: FieldId) -> Vec<IndexPart> {
        let specs = self.shared.schema.indexes().iter().zip(&self.indexes);
        specs.filter(|(spec, _)| spec.column == column).map(|(_, index)| IndexPart::Live(index.clone())).collect()
    }

    async fn find(&self, keys: &Keys) -> Result<Vec<Found>> {
        let answer = |newest: Option<u32>| match newest {
            None => Found::Absent,
            Some(offset) if self.live.contains(offset) => Found::Row(RowId::new(0, offset)),
            Some(_) => Found::Deleted,
        };
        Ok(self.shared.keys.find(keys, self.written()).into_iter().map(answer).collect())
    }

    async fn take(&self, rows: &[RowId], columns: &[FieldId]) -> Result<Vec<ArrayRef>> {
        self.gather(rows, columns)
    }

    fn scan(self: Arc<Self>, rows: RowSet, columns: Vec<FieldId>) -> BoxStream<'static, Result<RowChunk>> {
        let wanted = rows.fragment(0).cloned().unwrap_or_default();
        let mut start = 0;
        let chunks = std::iter::from_fn(move || {
            let rows = self.next_rows(&wanted, start);
            start = rows.last()?.offset() + 1;
            Some(self.gather(&rows, &columns).map(|columns| RowChunk { rows, columns }))
        });
        // Nothing here waits, so this is where other reads get a turn and a cancelled one stops.
        let fairly = |chunk| async {
            tokio::task::coop::consume_budget().await;
            chunk
        };
        stream::iter(chunks).then(fairly).boxed()
    }
}
