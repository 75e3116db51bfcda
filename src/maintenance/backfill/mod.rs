//! Fills the nulls of one column by key, and writes only that column.
//!
//! Keys are resolved against the version at which the backfill began, whose rows compaction leaves in
//! place meanwhile. A write that comes later kills the row that the value was meant for, and so wins.
//!
//! Values wait until their fragment has them all, or the backfill ends. Then the fragment gets a new file
//! for the column, in a commit of its own. If they outgrow memory first, those that come in the order of
//! their rows go straight into that file, and only others go through a temporary one.

mod pass;
mod waiting;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::take;
use futures::TryStreamExt;
use lance_table::format::{DataFile, Fragment};

use self::pass::Pass;
use self::waiting::Waiting;
use super::head::{Head, MAX_LOSSES, base_segment, contended};
use super::{Maintainer, data_files, keys};
use crate::error::{Error, Result};
use crate::format::dataset::Edit;
use crate::index::Bits;
use crate::schema::{FieldId, Keys, TableSchema};
use crate::segment::{Found, Segment, StoredSegment};

/// How far a backfill has come.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Filled {
    pub received: u64,
    /// Rows whose value has been committed.
    pub filled: u64,
    /// Values that were null, or whose key is missing, had a value, or has been written since the backfill began.
    pub skipped: u64,
    pub bytes_written: u64,
    /// To a temporary file.
    pub bytes_spilled: u64,
}

pub struct Filling {
    began: Arc<StoredSegment>,
    /// The key and the column, under the names that they had at the start.
    schema: TableSchema,
    column: FieldId,
    fragments: BTreeMap<u32, Gaps>,
    waiting: Waiting,
    /// Of the fragment whose values go straight into its file.
    open: Option<Pass>,
    report: Filled,
}

#[derive(Default)]
struct Gaps {
    /// The rows that are null and have not been sent a value.
    rows: Bits,
    last_sent: Option<u32>,
    /// Values have come out of order, or it has been written once already.
    must_wait: bool,
}

/// Values for some ascending rows of a fragment.
pub struct Part {
    fragment: u32,
    offsets: Vec<u32>,
    values: ArrayRef,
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
            let began = base_segment(head.dataset().clone(), head.schema.clone()).await?;
            self.base.holds.keep_in_place(&began);
            drop(lane);
            let schema = head.schema.only(&[head.schema.key(), &[column]].concat());
            let fragments = null_rows(&began, &schema, column).await?;
            let waiting = Waiting::new(head.dataset().store().budget());
            Ok(Filling { began, schema, column, fragments, waiting, open: None, report: Filled::default() })
        })
        .await
    }

    /// Commits the fragments that now have all their values, and keeps the other values within memory.
    pub async fn fill(&self, filling: &mut Filling, parts: Vec<Part>) -> Result<()> {
        self.job(async {
            for Part { fragment, offsets, values } in parts {
                if filling.open.as_ref().is_some_and(|open| open.id() == fragment && offsets[0] < open.position) {
                    self.commit_fragment(filling, fragment).await?;
                }
                let gaps = filling.fragments.entry(fragment).or_default();
                offsets.iter().for_each(|&offset| gaps.rows.remove(offset));
                gaps.must_wait |= gaps.last_sent > Some(offsets[0]);
                gaps.last_sent = offsets.last().copied();
                let is_complete = gaps.rows.count() == 0;
                filling.waiting.add(fragment, offsets, values);
                if is_complete {
                    self.commit_fragment(filling, fragment).await?;
                }
            }
            if filling.waiting.is_full() {
                self.write_through(filling).await?;
            }
            filling.waiting.make_room()
        })
        .await
    }

    /// Commits one fragment that has values left. Says whether there was one.
    pub async fn fill_next(&self, filling: &mut Filling) -> Result<bool> {
        let Some(fragment) = filling.open.as_ref().map(Pass::id).or(filling.waiting.largest(|_| true)) else {
            return Ok(false);
        };
        self.job(self.commit_fragment(filling, fragment)).await.map(|()| true)
    }

    /// Stays with one fragment for as long as values come for it.
    async fn write_through(&self, filling: &mut Filling) -> Result<()> {
        let open = filling.open.as_ref().map(Pass::id);
        let busy = filling.waiting.largest(|id| Some(id) == open);
        let Some(id) = busy.or(filling.waiting.largest(|id| !filling.fragments[&id].must_wait)) else { return Ok(()) };
        if let Some(idle) = open.filter(|&open| open != id) {
            self.commit_fragment(filling, idle).await?;
        }
        filling.open = self.pass_with_values(filling, id).await?;
        Ok(())
    }

    /// The pass over a fragment, once it has taken the values that wait. There is none if the fragment is gone.
    async fn pass_with_values(&self, filling: &mut Filling, id: u32) -> Result<Option<Pass>> {
        let values = filling.waiting.take(id);
        let mut pass = match filling.open.take_if(|open| open.id() == id) {
            Some(open) => open,
            None => {
                let head = self.base.latest().await?;
                // Its rows have all been written since, unless another program has moved them.
                let Some(fragment) = filling.fragment_in(&head, id)? else {
                    filling.report.skipped += values.count() as u64;
                    return Ok(None);
                };
                Pass::begin(&head, &self.base.holds, fragment, filling.column).await?
            }
        };
        pass.take(values).await?;
        Ok(Some(pass))
    }

    async fn commit_fragment(&self, filling: &mut Filling, id: u32) -> Result<()> {
        // Cleanup must not see the file between its end and its commit.
        let _lane = self.long_lane.lock().await;
        filling.fragments.entry(id).or_default().must_wait = true;
        let Some(pass) = self.pass_with_values(filling, id).await? else { return Ok(()) };
        let (old, taken, mut filled) = (pass.fragment.clone(), pass.taken, pass.filled);
        if filled > 0 {
            let (began, file) = (self.base.latest().await?, pass.finish().await?);
            filling.report.bytes_written += data_files::bytes(&file);
            filled *= u64::from(self.commit_file(&began, filling, &old, file).await?);
        }
        filling.report.filled += filled;
        filling.report.skipped += taken - filled;
        Ok(())
    }

    /// Says whether the fragment was still there, with the values that the file was made from.
    async fn commit_file(&self, began: &Head, filling: &mut Filling, old: &Fragment, file: DataFile) -> Result<bool> {
        let filled = filling.schema.only(&[filling.column]).lance().field_ids();
        let holders = |fragment: &Fragment| {
            let holds = |file: &&DataFile| file.fields.iter().any(|id| filled.contains(id));
            Vec::from_iter(fragment.files.iter().filter(holds).map(|file| file.path.clone()))
        };
        let mut turn = self.base.turn().await?;
        for _ in 0..MAX_LOSSES {
            let now = filling.fragment_in(turn.head(), old.id as u32)?;
            let Some(mut new) = now.filter(|now| holders(now) == holders(old)).cloned() else { return Ok(false) };
            data_files::replace(&mut new, file.clone(), &turn.head().schema.lance().field_ids());
            if turn.commit(began, &Edit { updated: vec![new], filled: filled.clone(), ..Edit::default() }).await? {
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

    pub fn schema(&self) -> &TableSchema {
        &self.schema
    }

    /// Finds the rows that some keys' values are for. Of a key that comes twice, the first value counts.
    pub async fn resolve(&mut self, rows: &RecordBatch) -> Result<Vec<Part>> {
        let is_known = rows.schema_ref().fields().iter().all(|field| self.schema.column(field.name()).is_ok());
        if !is_known || rows.column_by_name(self.schema.field(self.column).name()).is_none() {
            let wanted = Vec::from_iter(self.schema.arrow().fields().iter().map(|field| field.name()));
            return Err(Error::Invalid(format!("the rows of this backfill must have just the columns {wanted:?}")));
        }
        let mut key = self.schema.conform_rows(rows)?.into_parts().1;
        let values = key.pop().expect("the column comes after the key");
        let found = self.began.find(&Keys::encode(&key)?).await?;

        let (nulls, mut wanted) = (values.logical_nulls(), Vec::new());
        for (at, found) in found.into_iter().enumerate() {
            if let Found::Row(row) = found
                && nulls.as_ref().is_none_or(|nulls| nulls.is_valid(at))
                && self.fragments.get(&row.fragment()).is_some_and(|gaps| gaps.rows.contains(row.offset()))
            {
                wanted.push((row, at as u32));
            }
        }
        wanted.sort_unstable();
        wanted.dedup_by_key(|(row, _)| *row);
        self.report.received += values.len() as u64;
        self.report.skipped += (values.len() - wanted.len()) as u64;

        let mut parts = Vec::new();
        for rows in wanted.chunk_by(|a, b| a.0.fragment() == b.0.fragment()) {
            let (offsets, picks): (_, Vec<_>) = rows.iter().map(|(row, at)| (row.offset(), *at)).unzip();
            let values = take(&values, &UInt32Array::from(picks), None)?;
            parts.push(Part { fragment: rows[0].0.fragment(), offsets, values });
        }
        Ok(parts)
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
}

/// By fragment, the live rows that have no value.
async fn null_rows(base: &StoredSegment, schema: &TableSchema, column: FieldId) -> Result<BTreeMap<u32, Gaps>> {
    let (ids, mut nulls) = (schema.only(&[column]).lance().field_ids(), BTreeMap::<u32, Gaps>::new());
    let is_stored = |id| {
        let mut files = base.dataset().fragment(id).into_iter().flat_map(|fragment| &fragment.files);
        files.any(|file| file.fields.iter().any(|field| ids.contains(field)))
    };
    for (id, rows) in base.rows().in_fragments(|id| !is_stored(id)).fragments() {
        nulls.entry(id).or_default().rows = Bits::clone(rows);
    }
    let mut chunks = base.scan_once(base.rows().in_fragments(is_stored), vec![column]);
    while let Some(chunk) = chunks.try_next().await? {
        for (_, row) in chunk.rows.iter().enumerate().filter(|(at, _)| chunk.columns[0].is_null(*at)) {
            nulls.entry(row.fragment()).or_default().rows.insert(row.offset());
        }
    }
    Ok(nulls)
}
