//! Writes one fragment's column anew, from its first row to its last, with values in place of its nulls.

use arrow::array::{Array, ArrayRef, new_empty_array};
use arrow::compute::interleave;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use lance_table::format::{DataFile, Fragment};

use super::waiting::Sorted;
use crate::budget::Reservation;
use crate::error::{Error, Result};
use crate::format::dataset::{layout, physical_rows};
use crate::format::file::FragmentWriter;
use crate::index::RowSet;
use crate::maintenance::head::Head;
use crate::maintenance::{Holds, Lease, data_files};
use crate::schema::FieldId;
use crate::segment::{RowChunk, Segment};

const CHUNK_BYTES: usize = 4 << 20;

/// Dropping it before `finish` leaves nothing in the store.
pub(super) struct Pass {
    /// As it was when the pass began.
    pub fragment: Fragment,
    /// The rows before this one are written.
    pub position: u32,
    /// How many values it was given, and how many of those went to a live row that had none.
    pub taken: u64,
    pub filled: u64,
    live: RowSet,
    /// The stored values from `position` on: some that have been read, and the rest.
    read: ArrayRef,
    unread: BoxStream<'static, Result<RowChunk>>,
    writer: FragmentWriter,
    /// On a local disk, cleanup could take the unfinished file for one that a crash has left.
    _lease: Lease,
    _memory: Reservation,
}

impl Pass {
    pub async fn begin(head: &Head, holds: &Holds, fragment: &Fragment, column: FieldId) -> Result<Self> {
        let name = layout::new_data_file(None);
        Ok(Self {
            _lease: holds.leases.on_new(format!("{}/{name}", layout::DATA)),
            _memory: data_files::reserve(head.dataset()),
            fragment: fragment.clone(),
            position: 0,
            taken: 0,
            filled: 0,
            live: head.segment.rows().in_fragments(|id| u64::from(id) == fragment.id),
            read: new_empty_array(head.schema.field(column).data_type()),
            unread: head.segment.scan_once(data_files::all_rows(fragment), vec![column]),
            writer: data_files::create(head.dataset(), &head.schema.only(&[column]), name).await?,
        })
    }

    pub fn id(&self) -> u32 {
        self.fragment.id as u32
    }

    /// Writes the rows up to the last of `values`, none of which is for a row before `position`.
    pub async fn take(&mut self, mut values: Sorted) -> Result<()> {
        self.taken += values.count() as u64;
        self.write_until(values.end(), Some(&mut values)).await
    }

    pub async fn finish(mut self) -> Result<DataFile> {
        self.write_until(physical_rows(&self.fragment), None).await?;
        Ok(self.writer.finish().await?.files.remove(0))
    }

    async fn write_until(&mut self, end: u32, mut values: Option<&mut Sorted>) -> Result<()> {
        let live = self.live.fragment(self.id()).cloned().unwrap_or_default();
        while self.position < end {
            if self.read.is_empty() {
                let chunk = self.unread.try_next().await?;
                self.read = chunk.ok_or_else(|| Error::internal("a fragment has too few rows"))?.columns.remove(0);
            }
            let (mut until, mut new) = (end.min(self.position + self.read.len() as u32), None);
            if let Some(values) = &mut values {
                new = values.next(until, CHUNK_BYTES)?;
                until = values.peek().map_or(until, |next| next.min(until));
            }
            let rows = (until - self.position) as usize;
            let mut column = self.read.slice(0, rows);
            if let Some((offsets, new)) = new {
                let mut picks = Vec::from_iter((0..rows).map(|row| (0, row)));
                for (at, offset) in offsets.into_iter().enumerate() {
                    let row = (offset - self.position) as usize;
                    if live.contains(offset) && column.is_null(row) {
                        picks[row] = (1, at);
                        self.filled += 1;
                    }
                }
                column = interleave(&[&column as &dyn Array, &new], &picks)?;
            }
            self.writer.write_columns(&[column]).await?;
            (self.read, self.position) = (self.read.slice(rows, self.read.len() - rows), until);
        }
        Ok(())
    }
}
