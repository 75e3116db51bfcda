//! Repairs the base table in one commit.
//!
//! A damaged index segment or key index is only taken away: the table builds what it lacks once it is
//! open. A fragment whose data or deletion file is damaged is written again from the rows that can be read.

use std::sync::Arc;

use arrow::array::AsArray;
use lance_table::format::Fragment;

use super::Repair;
use super::salvage::Salvage;
use crate::error::Result;
use crate::format::dataset::{Dataset, Edit, layout, physical_rows};
use crate::format::file::{FragmentReader, data_path};
use crate::index::{Bits, RowId};
use crate::maintenance::head::{base_segment, contended};
use crate::maintenance::survey::{Part, judge};
use crate::maintenance::{data_files, keys, repeats};
use crate::schema::{TOMBSTONE, TableSchema};
use crate::segment::{Segment, StoredSegment};

/// A new fragment that may hold rows which were deleted.
struct Doubtful {
    id: u64,
    old_id: u64,
    /// How many live rows the manifest counted, less those that could not be read.
    expected_rows: usize,
}

impl Repair<'_> {
    pub(super) async fn base(&self, base: &Dataset, served: Option<&StoredSegment>, breaks_feed: bool) -> Result<()> {
        let (damage, schema) = (self.survey.files(base).await?, Arc::new(base.table_schema()?));
        for (_, error) in &damage {
            self.set_aside(error).await?;
        }
        let is_damaged = |part: Part| damage.iter().any(|(damaged, _)| *damaged == part);
        let (mut edit, mut doubtful) = (Edit::default(), Vec::new());
        for index in base.listed_indexes().iter().filter(|index| is_damaged(Part::Index(index.uuid))) {
            edit.removed_indexes.push(index.uuid);
            let is_last = || {
                base.listed_indexes()
                    .iter()
                    .all(|other| other.name != index.name || is_damaged(Part::Index(other.uuid)))
            };
            match schema.indexes().iter().any(|spec| spec.name == index.name) || !is_last() {
                true => self.mended(format!("rebuilt segment {} of index {}", index.uuid, index.name)),
                false => self.lost(format!("index {}, which is of a kind that only Lance can create", index.name)),
            }
        }
        for old in base.fragments() {
            if is_damaged(Part::Data(old.id)) || is_damaged(Part::Deletions(old.id)) {
                let id = u64::from(base.next_fragment_id()) + edit.added.len() as u64;
                let (rows, is_certain) = self.live_rows(base, old, served).await?;
                let (new, lost) = self.rewrite(base, &schema, old, &rows).await?;
                let expected_rows = old.num_rows().unwrap_or(0).saturating_sub(lost);
                doubtful.extend((!is_certain && new.is_some()).then_some(Doubtful {
                    id,
                    old_id: old.id,
                    expected_rows,
                }));
                edit.added.extend(new.map(|new| Fragment { id, ..new }));
                edit.removed.push(old.id as u32);
            } else if is_damaged(Part::Keys(old.id)) {
                self.store().delete_folder(&base.key_index(old)).await?;
                self.mended(format!("rebuilt the key index of fragment {}", old.id));
            }
        }
        if !doubtful.is_empty() {
            self.delete_repeats(base, &schema, &doubtful, &mut edit).await?;
        }
        if breaks_feed || !edit.removed.is_empty() {
            edit.settings = base.settings().cloned();
            edit.settings.iter_mut().for_each(|settings| settings.streams.break_feed());
        }
        if edit.settings.is_some() || !edit.removed_indexes.is_empty() {
            base.commit(&edit).await?.ok_or_else(|| contended(base))?;
        }
        Ok(())
    }

    /// The rows that a fragment's deletion file leaves, and whether that is certain. If not, they are too many.
    async fn live_rows(&self, base: &Dataset, old: &Fragment, served: Option<&StoredSegment>) -> Result<(Bits, bool)> {
        let id = old.id as u32;
        if let Ok(rows) = judge(base.undeleted(old).await)? {
            return Ok((Bits::clone(&rows), true));
        }
        if let Some(rows) = served.filter(|served| served.dataset().fragment(id) == Some(old)) {
            return Ok((rows.rows().fragment(id).map(|rows| Bits::clone(rows)).unwrap_or_default(), true));
        }
        let written_after = old.deletion_file.as_ref().map_or(0, |file| file.read_version);
        if let Some(earlier) = base.at(written_after).await?
            && let Some(fragment) = earlier.fragment(id).filter(|earlier| earlier.files == old.files)
            && let Ok(rows) = judge(earlier.undeleted(fragment).await)?
        {
            return Ok((Bits::clone(&rows), false));
        }
        // A file that was a generation's still has its tombstones, which were never rows.
        let mut rows = Bits::full(physical_rows(old));
        if let Some(data) = old.files.first()
            && let Some(file) = self.open_file(&data_path(base.root(), data)).await?
            && let Ok(marks) = judge(file.read(0..file.rows(), &[TOMBSTONE]).await)?
            && let Some(marks) = marks.column(0).as_boolean_opt()
        {
            marks.values().set_indices_u32().for_each(|row| rows.remove(row));
        }
        Ok((rows, false))
    }

    /// Writes those of `rows` that can be read as a new fragment. Also gives the number of the others.
    async fn rewrite(
        &self,
        base: &Dataset,
        schema: &TableSchema,
        old: &Fragment,
        rows: &Bits,
    ) -> Result<(Option<Fragment>, usize)> {
        let (store, rows) = (self.store(), rows.iter().collect::<Vec<_>>());
        let mut reader = Some(FragmentReader::new(store, base.root(), old, schema.unloaded())?);
        for data in &old.files {
            if self.open_file(&data_path(base.root(), data)).await?.is_none() {
                reader = None;
            }
        }
        let (mut new, mut lost) = (None, rows.clone());
        if let Some(reader) = &reader {
            let name = layout::new_data_file(layout::shard_of(old));
            let mut writer = data_files::create(base, schema, name).await?;
            let mut salvage = Salvage::new(reader, &rows, schema.columns());
            while let Some(columns) = salvage.next().await? {
                writer.write_columns(&columns).await?;
            }
            lost = salvage.lost;
            if lost.len() < rows.len() {
                new = Some(writer.finish().await?);
                self.mended(format!("wrote {} rows of fragment {} again", rows.len() - lost.len(), old.id));
            }
        }
        let keys = self.keys_of(&lost, schema, reader.as_ref(), &base.key_index(old)).await?;
        self.lost_rows(lost.len(), &format!("fragment {}", old.id), &keys, "").await?;
        Ok((new, lost.len()))
    }

    /// A key is live in one place, so a doubtful row whose key is elsewhere too was deleted.
    async fn delete_repeats(
        &self,
        base: &Dataset,
        schema: &Arc<TableSchema>,
        doubtful: &[Doubtful],
        edit: &mut Edit,
    ) -> Result<()> {
        if !schema.key().is_empty() {
            let next = base_segment(Arc::new(base.preview(edit)?), schema.clone()).await?;
            let rank = |row: RowId| (doubtful.iter().all(|new| new.id != u64::from(row.fragment())), row);
            let dead = repeats::among(&next, schema, next.rows(), None, &|a, b| rank(a) > rank(b)).await?;
            let dead = dead.in_fragments(|id| id >= base.next_fragment_id());
            let mut deletions = Edit::default();
            keys::delete_rows(&next, &dead, &mut deletions).await?;
            edit.added.retain(|new| !deletions.removed.contains(&(new.id as u32)));
            edit.added.retain(|new| deletions.updated.iter().all(|updated| updated.id != new.id));
            edit.added.extend(deletions.updated);
        }
        for Doubtful { id, old_id, expected_rows } in doubtful {
            let rows = edit.added.iter().find(|new| new.id == *id).and_then(Fragment::num_rows).unwrap_or(0);
            if rows > *expected_rows {
                self.lost(format!(
                    "the deletion of {} rows of fragment {old_id}, which are back",
                    rows - expected_rows
                ));
            }
        }
        Ok(())
    }
}
