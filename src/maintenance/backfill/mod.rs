//! Fills the nulls of one column by key, and writes only that column.
//!
//! Keys are resolved against the version at which the backfill began, whose rows compaction leaves in
//! place meanwhile. A write that comes later kills the row that the value was meant for, and so wins.
//! Values wait until their fragment has them all, or the backfill ends. Then the fragment gets a new
//! file for the column, in a commit of its own.

mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{interleave, take};
use futures::TryStreamExt;
use lance_table::format::{DataFile, Fragment};

use self::waiting::{Sorted, Waiting};
use super::head::{Head, MAX_LOSSES, contended};
use super::staging::Staging;
use super::{Maintainer, column_files, keys};
use crate::error::{Error, Result};
use crate::format::dataset::Edit;
use crate::index::{Bits, RowId};
use crate::schema::{FieldId, Keys, TableSchema};
use crate::segment::{Found, Segment, StoredSegment};

const CHUNK_BYTES: usize = 4 << 20;

/// How far a backfill has come.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Filled {
    pub received: u64,
    /// Rows that have their value for good.
    pub filled: u64,
    /// Values that were null, or whose key is missing, had a value, or has been written since the backfill began.
    pub skipped: u64,
    pub bytes_written: u64,
    /// To a temporary file, since they did not fit in memory.
    pub bytes_spilled: u64,
}

pub struct Filling {
    began: Arc<StoredSegment>,
    /// The key and the column, under the names that they had at the start.
    schema: TableSchema,
    column: FieldId,
    /// By fragment, the rows that are null and have not been sent a value.
    missing: BTreeMap<u32, Bits>,
    waiting: Waiting,
    report: Filled,
}

impl Maintainer {
    /// Covers the rows that the base table has now.
    pub async fn begin_backfill(&self, name: &str) -> Result<Filling> {
        self.job(async {
            let lane = self.long_lane.lock().await;
            let head = self.base.latest().await?;
            let column = head.schema.column(name)?;
            if head.schema.key().is_empty() || head.schema.key().contains(&column) {
                return Err(Error::Invalid(format!("a backfill needs a key that column '{name}' is not part of")));
            }
            let began =
                Arc::new(StoredSegment::open("base".into(), head.dataset().clone(), head.schema.clone()).await?);
            self.base.holds.keep_in_place(&began);
            drop(lane);
            let schema = head.schema.only(&[head.schema.key(), &[column]].concat());
            let missing = null_rows(&began, &schema, column).await?;
            let waiting = Waiting::new(head.dataset().store().budget());
            Ok(Filling { began, schema, column, missing, waiting, report: Filled::default() })
        })
        .await
    }

    /// Gives a fragment the values that wait for it.
    pub async fn fill(&self, filling: &mut Filling, fragment: u32) -> Result<()> {
        self.job(async {
            let _lane = self.long_lane.lock().await;
            let (head, mut values) = (self.base.latest().await?, filling.waiting.take(fragment));
            let (count, staging) = (values.count() as u64, Staging::default());
            let mut filled = 0;
            // Every row of a fragment that is gone has been written since, unless another program moved them.
            if let Some(old) = filling.fragment_in(&head, fragment)? {
                let written = filling.write(&head, old, &mut values, &staging).await;
                let (file, rows) = staging.finish(head.dataset().store(), written).await?;
                filling.report.bytes_written += column_files::bytes(&file);
                if rows > 0 && self.commit_column(&head, old, file, filling.column).await? {
                    filled = rows;
                }
            }
            filling.report.filled += filled;
            filling.report.skipped += count - filled;
            Ok(())
        })
        .await
    }

    /// Says whether the fragment was still there to take the file.
    async fn commit_column(&self, began: &Head, old: &Fragment, file: DataFile, column: FieldId) -> Result<bool> {
        let mut turn = self.base.turn().await?;
        for _ in 0..MAX_LOSSES {
            let head = turn.head();
            let now = head.dataset().fragment(old.id as u32).filter(|now| now.files == old.files);
            let Some(mut new) = now.filter(|_| head.schema.lance() == began.schema.lance()).cloned() else {
                return Ok(false);
            };
            column_files::replace(&mut new, file.clone(), &head.schema.lance().field_ids());
            let filled = head.schema.only(&[column]).lance().field_ids();
            if turn.commit(began, &Edit { updated: vec![new], filled, ..Edit::default() }).await? {
                return Ok(true);
            }
        }
        Err(contended(began.dataset()))
    }
}

impl Filling {
    pub fn report(&self) -> Filled {
        Filled { bytes_spilled: self.waiting.spilled_bytes(), ..self.report }
    }

    /// The fragments that have values waiting.
    pub fn unwritten(&self) -> Vec<u32> {
        self.waiting.fragments()
    }

    /// Takes keys with their values, and returns the fragments that now have all of theirs.
    pub async fn add(&mut self, rows: &RecordBatch) -> Result<Vec<u32>> {
        let name = self.schema.field(self.column).name();
        let is_known = |given: &String| self.schema.column(given).is_ok();
        let given = rows.schema_ref().fields();
        if rows.column_by_name(name).is_none() || !given.iter().all(|field| is_known(field.name())) {
            let wanted = Vec::from_iter(self.schema.arrow().fields().iter().map(|field| field.name()));
            return Err(Error::Invalid(format!("the rows of this backfill must have just the columns {wanted:?}")));
        }
        let rows = self.schema.conform_rows(rows)?;
        let array = |column: &FieldId| rows.column(self.schema.position(*column)).clone();
        let (values, keys) = (array(&self.column), Keys::encode(&Vec::from_iter(self.schema.key().iter().map(array)))?);

        let (nulls, mut wanted) = (values.logical_nulls(), Vec::new());
        for (at, found) in self.began.find(&keys).await?.into_iter().enumerate() {
            if let Found::Row(row) = found
                && nulls.as_ref().is_none_or(|nulls| nulls.is_valid(at))
                && let Some(missing) = self.missing.get_mut(&row.fragment())
                && missing.contains(row.offset())
            {
                missing.remove(row.offset());
                wanted.push((row, at as u32));
            }
        }
        self.report.received += keys.len() as u64;
        self.report.skipped += (keys.len() - wanted.len()) as u64;
        wanted.sort_unstable();

        let mut complete = Vec::new();
        for part in wanted.chunk_by(|a, b| a.0.fragment() == b.0.fragment()) {
            let (fragment, picks) = (part[0].0.fragment(), UInt32Array::from_iter_values(part.iter().map(|it| it.1)));
            self.waiting.add(fragment, part.iter().map(|it| it.0.offset()).collect(), take(&values, &picks, None)?);
            complete.extend((self.missing[&fragment].count() == 0).then_some(fragment));
        }
        if complete.is_empty() {
            self.waiting.make_room()?;
        }
        Ok(complete)
    }

    fn fragment_in<'a>(&self, head: &'a Head, id: u32) -> Result<Option<&'a Fragment>> {
        let field = self.schema.field(self.column);
        if !head.schema.columns().contains(&self.column)
            || head.schema.field(self.column).data_type() != field.data_type()
        {
            return Err(Error::Invalid(format!("column '{}' was dropped during its backfill", field.name())));
        }
        let now = head.dataset().fragment(id);
        Ok(now.filter(|now| keys::has_same_keys(head.dataset(), Some(self.began.dataset()), now)))
    }

    /// Writes the column with `values` in place of the nulls of live rows, and counts those.
    async fn write(
        &self,
        head: &Head,
        old: &Fragment,
        values: &mut Sorted,
        staging: &Staging,
    ) -> Result<(DataFile, u64)> {
        let _memory = column_files::reserve(head.dataset());
        let mut writer = column_files::create(head.dataset(), &head.schema.only(&[self.column]), staging).await?;
        let (mut chunks, mut filled) = (head.segment.scan_once(column_files::all_rows(old), vec![self.column]), 0);
        while let Some(chunk) = chunks.try_next().await? {
            let (stored, start): (&ArrayRef, _) = (&chunk.columns[0], chunk.rows[0].offset());
            let (mut first, end) = (start, start + stored.len() as u32);
            while first < end {
                let new = values.next(end, CHUNK_BYTES)?;
                let until = values.peek().map_or(end, |next| next.min(end));
                let mut picks = Vec::from_iter((first..until).map(|offset| (0, (offset - start) as usize)));
                let mut sources: Vec<&dyn Array> = vec![stored];
                if let Some((offsets, new)) = &new {
                    sources.push(new);
                    for (at, &offset) in offsets.iter().enumerate() {
                        let is_live = head.segment.rows().contains(RowId::new(old.id as u32, offset));
                        if is_live && stored.is_null((offset - start) as usize) {
                            picks[(offset - first) as usize] = (1, at);
                            filled += 1;
                        }
                    }
                }
                writer.write_columns(&[interleave(&sources, &picks)?]).await?;
                first = until;
            }
        }
        Ok((writer.finish().await?.files.remove(0), filled))
    }
}

/// By fragment, the live rows that have no value.
async fn null_rows(base: &StoredSegment, schema: &TableSchema, column: FieldId) -> Result<BTreeMap<u32, Bits>> {
    let (ids, mut nulls) = (schema.only(&[column]).lance().field_ids(), BTreeMap::<u32, Bits>::new());
    let is_stored = |id| {
        let mut files = base.dataset().fragment(id).into_iter().flat_map(|fragment| &fragment.files);
        files.any(|file| file.fields.iter().any(|field| ids.contains(field)))
    };
    let absent = base.rows().in_fragments(|id| !is_stored(id));
    nulls.extend(absent.fragments().map(|(id, rows)| (id, Bits::clone(rows))));
    let mut chunks = base.scan_once(base.rows().in_fragments(is_stored), vec![column]);
    while let Some(chunk) = chunks.try_next().await? {
        for (_, row) in chunk.rows.iter().enumerate().filter(|(at, _)| chunk.columns[0].is_null(*at)) {
            nulls.entry(row.fragment()).or_default().insert(row.offset());
        }
    }
    Ok(nulls)
}
