//! Reads what can still be read of a fragment whose data file is damaged.

use std::collections::HashSet;
use std::ops::Range;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter;
use arrow::datatypes::UInt64Type;
use futures::TryStreamExt;
use object_store::path::Path;

use super::Repair;
use crate::error::Result;
use crate::format::file::{FileReader, FragmentReader, Reuse};
use crate::maintenance::keys::KEY_INDEX_FILES;
use crate::maintenance::survey::judge;
use crate::schema::{FieldId, TableSchema};

const CHUNK_ROWS: usize = 1024;
/// Damage to a page's dictionary spoils all its rows. After this many failed reads, chunks are given up whole.
const MAX_FAILURES: usize = 8192;

/// A chunk that cannot be read is halved, down to single rows.
pub(super) struct Salvage<'a> {
    reader: &'a FragmentReader,
    rows: &'a [u32],
    columns: &'a [FieldId],
    /// Places in `rows`, with the next at the end.
    pending: Vec<Range<usize>>,
    failures: usize,
    pub lost: Vec<u32>,
}

impl<'a> Salvage<'a> {
    pub fn new(reader: &'a FragmentReader, rows: &'a [u32], columns: &'a [FieldId]) -> Self {
        let pending = (0..rows.len()).step_by(CHUNK_ROWS).rev().map(|at| at..rows.len().min(at + CHUNK_ROWS)).collect();
        Self { reader, rows, columns, pending, failures: 0, lost: Vec::new() }
    }

    /// The next sound rows, in order.
    pub async fn next(&mut self) -> Result<Option<Vec<ArrayRef>>> {
        while let Some(chunk) = self.pending.pop() {
            tokio::task::yield_now().await;
            let rows = &self.rows[chunk.clone()];
            if let Ok(columns) = judge(self.reader.take(rows, self.columns, Reuse::Never).await)? {
                return Ok(Some(columns));
            }
            self.failures += 1;
            if rows.len() == 1 || self.failures > MAX_FAILURES {
                self.lost.extend(rows);
            } else {
                let middle = chunk.start + rows.len() / 2;
                self.pending.extend([middle..chunk.end, chunk.start..middle]);
            }
        }
        Ok(None)
    }
}

impl Repair<'_> {
    /// A Lance file, unless it is missing or its metadata is damaged.
    pub(super) async fn open_file(&self, path: &Path) -> Result<Option<FileReader>> {
        let open = async {
            self.survey.object(path, None).await?;
            FileReader::open(self.store(), path).await
        };
        Ok(judge(open.await)?.ok())
    }

    /// As many of the keys of some rows as are known. The key index spells out only a key of one column.
    pub(super) async fn keys_of(
        &self,
        rows: &[u32],
        schema: &TableSchema,
        reader: Option<&FragmentReader>,
        key_index: &Path,
    ) -> Result<Vec<RecordBatch>> {
        let mut chunks = Vec::new();
        if schema.key().len() == 1
            && let Ok(keys) = judge(self.indexed_keys(rows, key_index).await)?
        {
            chunks = keys;
        } else if let Some(reader) = reader.filter(|_| !schema.key().is_empty()) {
            let mut keys = Salvage::new(reader, rows, schema.key());
            while let Some(columns) = keys.next().await? {
                chunks.push(columns);
            }
        }
        let names = || schema.key().iter().map(|&column| schema.field(column).name());
        chunks.into_iter().map(|columns| Ok(RecordBatch::try_from_iter(names().zip(columns))?)).collect()
    }

    async fn indexed_keys(&self, rows: &[u32], key_index: &Path) -> Result<Vec<Vec<ArrayRef>>> {
        let path = key_index.clone().join(KEY_INDEX_FILES[0]);
        self.survey.object(&path, None).await?;
        let (file, wanted) =
            (FileReader::open(self.store(), &path).await?, HashSet::<u32>::from_iter(rows.iter().copied()));
        let (mut entries, mut keys) = (file.stream(0..file.rows(), &["values", "ids"], 1 << 16).await?, Vec::new());
        while let Some(entries) = entries.try_next().await? {
            let offsets = entries.column(1).as_primitive::<UInt64Type>();
            let is_wanted = BooleanArray::from_unary(offsets, |offset| wanted.contains(&(offset as u32)));
            keys.push(vec![filter(entries.column(0), &is_wanted)?]);
        }
        Ok(keys)
    }
}
