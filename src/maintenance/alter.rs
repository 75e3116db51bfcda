//! Works out and commits a change of a table's columns and indexes.
//!
//! All of it is one commit. Only a computed column has files to write before that, and most of them
//! are written while the table still takes writes.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{filter, take};
use arrow::datatypes::Field;
use futures::TryStreamExt;
use lance_table::format::{DataFile, Fragment};
use lance_table::system_index::is_system_index;
use tokio::sync::MutexGuard;

use super::cleanup::Cleaner;
use super::head::Head;
use super::staging::Staging;
use super::{Maintainer, Progress, data_files};
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Edit, Settings, layout};
use crate::index::{LiveIndex, RowId};
use crate::query::filter::Expression;
use crate::schema::{Alteration, Draft, FieldId, TableSchema};
use crate::segment::{RowChunk, Segment};

/// An expression may make far more bytes than it reads, so it gets no more rows than this at a time.
const EVALUATED_ROWS: usize = 4096;

/// A change that has been found possible.
pub struct Altering<'a> {
    maintainer: &'a Maintainer,
    began: Head,
    draft: Draft,
    /// The new columns that are not simply null, in the table's order.
    computed: Vec<(FieldId, Expression)>,
    /// By fragment: the files that the values were computed from, and the file that holds them.
    written: HashMap<u64, (Vec<DataFile>, DataFile)>,
    staging: Staging,
    /// Keeps compaction from moving the rows, and cleanup from the new files.
    _lane: Option<MutexGuard<'a, Cleaner>>,
}

impl Maintainer {
    /// Refuses what cannot be done. Expressions read the columns as they are before any of the alterations.
    pub async fn plan(&self, alterations: Vec<Alteration>) -> Result<Altering<'_>> {
        let began = self.job(self.base.latest()).await?;
        let (dataset, mut computed) = (began.dataset(), Vec::new());
        let stored = dataset.listed_indexes().iter().filter(|index| !is_system_index(index));
        let mut draft = Draft {
            schema: dataset.table_schema()?,
            stored_indexes: stored.map(|index| (index.name.clone(), index.fields.clone())).collect(),
            last_id: began
                .settings()
                .columns
                .iter()
                .map(|old| old.id)
                .fold(dataset.manifest().max_field_id(), i32::max),
        };
        for alteration in alterations {
            match alteration {
                Alteration::Add(field) => drop(draft.add(field)?),
                Alteration::Compute { name, sql } => {
                    let expression = Expression::parse(&began.schema, &sql)?;
                    let column = draft.add(Field::new(name, expression.data_type().clone(), true))?;
                    computed.extend((!expression.is_null()).then_some((column, expression)));
                }
                Alteration::Rename { from, to } => draft.rename(&from, &to)?,
                Alteration::Drop(name) => draft.drop(&name)?,
                Alteration::AllowNulls(name) => draft.allow_nulls(&name)?,
                Alteration::CreateIndex { column, kind, name, replace } => {
                    LiveIndex::check(&kind, draft.schema.field(draft.schema.column(&column)?))?;
                    draft.create_index(&column, kind, name, replace)?;
                }
                Alteration::DropIndex(name) => draft.drop_index(&name)?,
            }
        }
        computed.retain(|(column, _)| draft.schema.columns().contains(column));
        let new =
            Vec::from_iter(draft.schema.columns().iter().copied().filter(|id| !began.schema.columns().contains(id)));
        data_files::check_storable(dataset, &draft.schema.only(&new))?;
        dataset.preview(&Edit { schema: Some(draft.schema.lance().as_ref().clone()), ..Edit::default() })?;
        let _lane = if computed.is_empty() { None } else { Some(self.long_lane.lock().await) };
        let (written, staging) = Default::default();
        Ok(Altering { maintainer: self, began, draft, computed, written, staging, _lane })
    }
}

impl Altering<'_> {
    /// Writes the computed columns of the base table's fragments that lack them.
    pub async fn prepare(&mut self, progress: &Progress) -> Result<()> {
        if self.computed.is_empty() {
            return Ok(());
        }
        let maintainer = self.maintainer;
        maintainer.job(async { self.compute(&maintainer.base.latest().await?, progress).await }).await
    }

    /// The table is paused.
    pub async fn commit(&mut self, progress: &Progress) -> Result<()> {
        let maintainer = self.maintainer;
        let commit = async {
            let turn = maintainer.base.turn().await?;
            self.compute(turn.head(), progress).await?;
            self.edit(turn.head())?;
            // From here on a version may name the files.
            self.staging = Staging::default();
            turn.commit_last(|head| self.edit(head)).await
        };
        maintainer.job(commit).await
    }

    /// Passes the outcome on, and deletes the files of a change that did not get as far as its commit.
    pub async fn finish<T>(self, outcome: Result<T>) -> Result<T> {
        self.staging.finish(self.began.dataset().store(), outcome).await
    }

    fn computed_columns(&self) -> Vec<FieldId> {
        self.computed.iter().map(|(column, _)| *column).collect()
    }

    fn file_for(&self, fragment: &Fragment) -> Option<&DataFile> {
        self.written.get(&fragment.id).filter(|(read, _)| *read == fragment.files).map(|(_, file)| file)
    }

    async fn compute(&mut self, head: &Head, progress: &Progress) -> Result<()> {
        self.check(head)?;
        if self.computed.is_empty() {
            return Ok(());
        }
        progress.stage("computing the new columns");
        let (dataset, schema) = (head.dataset(), self.draft.schema.only(&self.computed_columns()));
        let mut read = Vec::from_iter(self.computed.iter().flat_map(|(_, expression)| expression.columns()).copied());
        read.sort_unstable();
        read.dedup();
        let _memory = data_files::reserve(dataset);
        for fragment in dataset.fragments() {
            if self.file_for(fragment).is_some() {
                continue;
            }
            let name = layout::new_data_file(None);
            self.staging.data_file(dataset, &name);
            let mut writer = data_files::create(dataset, &schema, name).await?;
            let mut chunks = head.segment.scan_once(data_files::all_rows(fragment), read.clone());
            while let Some(chunk) = chunks.try_next().await? {
                for start in (0..chunk.rows.len()).step_by(EVALUATED_ROWS) {
                    let rows = chunk.rows[start..chunk.rows.len().min(start + EVALUATED_ROWS)].to_vec();
                    let columns = chunk.columns.iter().map(|column| column.slice(start, rows.len())).collect();
                    writer.write(&self.evaluate(head, &schema, &read, RowChunk { rows, columns })?).await?;
                }
            }
            let file = writer.finish().await?.files.remove(0);
            progress.add(|report| {
                report.rows_rewritten += fragment.num_rows().unwrap_or(0) as u64;
                report.bytes_written += data_files::bytes(&file);
            });
            self.written.insert(fragment.id, (fragment.files.clone(), file));
        }
        Ok(())
    }

    /// Dead rows get nulls. They are never looked at, so they cause no error.
    fn evaluate(&self, head: &Head, schema: &TableSchema, read: &[FieldId], chunk: RowChunk) -> Result<RecordBatch> {
        let is_live = |row: &RowId| head.segment.rows().contains(*row);
        let live = BooleanArray::from(Vec::from_iter(chunk.rows.iter().map(is_live)));
        let mut ranks = 0..;
        let places =
            UInt32Array::from_iter(live.values().iter().map(|is_live| if is_live { ranks.next() } else { None }));
        let mut columns = Vec::new();
        for (column, expression) in &self.computed {
            let input = |id| filter(&chunk.columns[read.partition_point(|other| other < id)], &live);
            let inputs = expression.columns().iter().map(input).collect::<Result<_, _>>()?;
            let values = expression.evaluate(inputs, live.true_count())?;
            columns.push((schema.field(*column).name(), take(&values, &places, None)?));
        }
        schema.conform_rows(&RecordBatch::try_from_iter(columns)?)
    }

    fn check(&self, head: &Head) -> Result<()> {
        let ids = |head: &Head| head.dataset().manifest().max_field_id();
        if !head.schema.is_same(&self.began.schema) || ids(head) > ids(&self.began) {
            return Err(raced(head));
        }
        Ok(())
    }

    fn edit(&self, head: &Head) -> Result<Edit> {
        self.check(head)?;
        let (dataset, schema) = (head.dataset(), &self.draft.schema);
        let (ids, mut updated) = (schema.lance().field_ids(), Vec::new());
        for old in dataset.fragments() {
            let mut new = old.clone();
            if !self.computed.is_empty() {
                new.files.push(self.file_for(old).ok_or_else(|| raced(head))?.clone());
            }
            data_files::drop_unused(&mut new, &ids);
            updated.extend((new.files != old.files).then_some(new));
        }
        let stays = |name: &String| self.draft.stored_indexes.iter().any(|(kept, _)| kept == name);
        let was_there = |name: &String| self.began.dataset().listed_indexes().iter().any(|old| old.name == *name);
        let is_kept_up = |name: &String| {
            let spec = |schema: &TableSchema| schema.indexes().iter().find(|spec| spec.name == *name).cloned();
            spec(schema) == spec(&self.began.schema)
        };
        // An index that had no segment when the change was planned may have got its first since.
        let goes = |name: &String| if was_there(name) { !stays(name) } else { !is_kept_up(name) };
        let gone = dataset.listed_indexes().iter().filter(|index| !is_system_index(index) && goes(&index.name));
        let begun = schema.indexes().iter().map(|spec| &spec.name).filter(|name| goes(name));
        let settings = Settings {
            building: head.settings().building.iter().chain(begun).cloned().collect(),
            key: schema.key_names(),
            columns: Column::all(schema.lance()),
            indexes: schema.indexes().to_vec(),
            ..head.settings().clone()
        };
        Ok(Edit {
            updated,
            filled: self.computed_columns(),
            removed_indexes: gone.map(|index| index.uuid).collect(),
            schema: Some(schema.lance()).filter(|&new| new != head.schema.lance()).cloned().map(Arc::unwrap_or_clone),
            settings: Some(settings),
            ..Edit::default()
        })
    }
}

fn raced(head: &Head) -> Error {
    Error::Unavailable(format!("another program changed {} meanwhile; nothing was altered", head.dataset().root()))
}
