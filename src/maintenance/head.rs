//! The newest version of the base table that is fit to read and to commit on.
//!
//! Other programs may commit anything. Before one of their versions becomes the head, its new
//! fragments get key indexes, its repeated keys are deleted, and its indexes are noted.

use std::sync::Arc;

use lance_table::format::Fragment;

use super::{blobs, columns, indexes, keys, repeats};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Edit, Settings, State};
use crate::schema::{IndexSpec, TableSchema};
use crate::segment::StoredSegment;

/// A job gives up after losing the race for this many versions in a row.
pub(super) const MAX_LOSSES: usize = 32;

#[derive(Clone)]
pub(super) struct Head {
    pub segment: Arc<StoredSegment>,
    /// This version's own. Another program may have added columns or indexes since the shards were opened.
    pub schema: Arc<TableSchema>,
    /// The indexes whose segments Pennon writes itself. Stock Lance's code extends the others.
    pub native: Vec<IndexSpec>,
}

impl Head {
    /// `known` is an earlier head of the same table, whose fragments need no second look.
    pub async fn settle(mut dataset: Arc<Dataset>, known: Option<&Dataset>) -> Result<Self> {
        for _ in 0..MAX_LOSSES {
            check_same_table(&dataset, known)?;
            let head = Self::open(dataset.clone()).await?;
            keys::index_fragments(&head, known).await?;
            blobs::set_inline_apart(&head, known).await?;
            let mut edit = indexes::follow(&head).await?;
            repeats::remove_new(&head, known, &mut edit).await?;
            if dataset.has_changes_past_feed().await? {
                edit.settings.get_or_insert_with(|| head.settings().clone()).streams.break_feed();
            }
            // Lance's restore brings old settings back, and the writes are in the shards that are open.
            if let Some(known) = known.filter(|known| known.sharding().since > dataset.sharding().since) {
                let settings = edit.settings.get_or_insert_with(|| head.settings().clone());
                settings.set_sharding(known.sharding());
                settings.retired = known.retired().to_vec();
            }
            let deletes = edit.updated.len() + edit.removed.len() + edit.removed_indexes.len();
            if deletes == 0 && edit.settings.is_none() && dataset.has_intact_mem_wal() {
                let Some(schema) = columns::loosened(&dataset, head.settings()) else { return Ok(head) };
                edit.schema = Some(schema);
            }
            dataset.commit(&head.stamp(&edit)).await?;
            dataset = latest(&dataset).await?;
        }
        Err(contended(&dataset))
    }

    /// Takes a version as it is.
    pub async fn open(dataset: Arc<Dataset>) -> Result<Self> {
        let schema = Arc::new(dataset.table_schema()?);
        let native = indexes::native(&dataset, &schema).await?;
        let segment = base_segment(dataset, schema.clone()).await?;
        Ok(Self { segment, schema, native })
    }

    pub fn dataset(&self) -> &Arc<Dataset> {
        self.segment.dataset()
    }

    pub fn settings(&self) -> &Settings {
        self.dataset().settings().expect("only an adopted table has a head")
    }

    /// The rows as they would be with a new fragment, which can then be indexed before its commit.
    pub async fn preview(&self, fragment: &Fragment) -> Result<Arc<StoredSegment>> {
        let preview = self.dataset().preview(&Edit { added: vec![fragment.clone()], ..Edit::default() })?;
        base_segment(Arc::new(preview), self.schema.clone()).await
    }

    /// Moves on to the store's newest version.
    pub async fn refresh(&mut self) -> Result<()> {
        if !self.dataset().is_latest().await? {
            *self = Box::pin(Self::settle(latest(self.dataset()).await?, Some(self.dataset()))).await?;
        }
        Ok(())
    }

    /// Commits on this version, and says whether it won. Either way the head moves on to what the
    /// store then holds. `began` is the head at which the job wrote its first file.
    pub async fn commit(&mut self, began: &Self, edit: &Edit) -> Result<bool> {
        if began.settings().swept_at != self.settings().swept_at {
            return Err(Error::Unavailable(format!("another node has cleaned up {} meanwhile", self.dataset().root())));
        }
        let next = self.dataset().commit(&self.stamp(edit)).await?;
        let won = next.is_some();
        match next {
            Some(next) if next.is_latest().await? => *self = Self::open(Arc::new(next)).await?,
            _ => self.refresh().await?,
        }
        Ok(won)
    }

    /// Commits an edit that holds on any version, such as a change of settings.
    pub async fn commit_anywhere(&mut self, edit: impl Fn(&Self) -> Edit) -> Result<Self> {
        for _ in 0..MAX_LOSSES {
            let parent = self.clone();
            if self.commit(&parent, &edit(&parent)).await? {
                return Ok(parent);
            }
        }
        Err(contended(self.dataset()))
    }

    /// Sets fragment ids aside and returns the first. Index segments name their rows by these ids,
    /// so a job that has them keeps its files however many commits pass it.
    pub async fn reserve_fragments(&mut self, count: u32) -> Result<u32> {
        let parent = self.commit_anywhere(|_| Edit { reserved: count, ..Edit::default() }).await?;
        Ok(parent.dataset().next_fragment_id())
    }

    /// A head repeats no key, and no edit of Pennon's but a restore makes it do so.
    fn stamp(&self, edit: &Edit) -> Edit {
        let mut edit = edit.clone();
        let settings = edit.settings.get_or_insert_with(|| self.settings().clone());
        if edit.restored.is_none() {
            settings.unique_below = self.dataset().next_fragment_id();
        }
        edit
    }
}

pub(super) async fn base_segment(dataset: Arc<Dataset>, schema: Arc<TableSchema>) -> Result<Arc<StoredSegment>> {
    StoredSegment::open("base".into(), dataset, schema).await.map(Arc::new)
}

pub(super) async fn latest(dataset: &Dataset) -> Result<Arc<Dataset>> {
    Dataset::latest(dataset.store(), dataset.root()).await?.map(Arc::new).ok_or_else(|| gone(dataset))
}

pub(super) fn contended(dataset: &Dataset) -> Error {
    Error::Unavailable(format!("other programs commit to {} too often for this job to get its turn", dataset.root()))
}

pub(super) fn gone(dataset: &Dataset) -> Error {
    Error::NotFound(format!("{} has been dropped or replaced", dataset.root()))
}

/// Restoring an old version brings its record of the columns back too, so that of `known` counts as well.
pub(super) fn check_columns(dataset: &Dataset, known: Option<&Dataset>) -> Result<()> {
    let records = [Some(dataset), known].into_iter().filter_map(|version| version?.settings());
    let mut records = records.filter(|settings| Some(settings.incarnation.as_str()) == dataset.incarnation());
    records.try_for_each(|settings| columns::check(dataset, settings))
}

/// The shards hold rows under the columns and the key that the table had when they were opened.
pub(super) fn check_same_table(dataset: &Dataset, known: Option<&Dataset>) -> Result<()> {
    let has_shards = |settings: &&Settings| matches!(settings.state, State::Served | State::Draining);
    let settings = dataset.settings().filter(has_shards).ok_or_else(|| gone(dataset))?;
    check_columns(dataset, known)?;
    let changed = |what: String| Error::Invalid(format!("another program has changed {what} of {}", dataset.root()));
    if dataset.table_schema()?.key_names() != settings.key {
        return Err(changed("the key".into()));
    }
    let Some(known) = known else { return Ok(()) };
    if known.settings().is_some_and(|known| known.incarnation != settings.incarnation) {
        return Err(gone(dataset));
    }
    if known.sharding().since < settings.sharded_since {
        return Err(Error::Unavailable(format!("{} has been given other shards", dataset.root())));
    }
    for old in &known.manifest().schema.fields {
        if dataset.manifest().schema.field_by_id(old.id).is_some_and(|new| new.data_type() != old.data_type()) {
            return Err(changed(format!("the type of column '{}'", old.name)));
        }
    }
    Ok(())
}
