//! Makes the table at a path ready to serve, adopting it if another program wrote it.
//!
//! Every reason to refuse is looked for before anything is written. From its first commit on, an
//! adoption says so in the table's settings, and the next open finishes one that a crash cut short.

use std::sync::Arc;

use arrow::util::display::array_value_to_string;
use futures::TryStreamExt;
use object_store::path::Path;

use super::drop::finish_overwrite;
use super::head::{Head, MAX_LOSSES, base_segment};
use super::merge::{Source, merge};
use super::{Keep, Progress, columns, keys, repeats};
use crate::error::{Error, Result};
use crate::format::dataset::{Column, Dataset, Edit, Settings, State, Streams};
use crate::index::RowSet;
use crate::runtime::Runtimes;
use crate::schema::{FieldId, TOMBSTONE, TableSchema};
use crate::segment::{Segment, StoredSegment};
use crate::shard::{self, Shard};
use crate::store::Store;

const EXAMPLE_KEYS: usize = 5;

/// What a user says about a table that may have to be adopted.
#[derive(Debug, Clone, Default)]
pub struct Adoption {
    /// Needed if the table declares none.
    pub key: Vec<String>,
    /// Without this, a table that repeats a key is refused.
    pub repeated_keys: Option<Keep>,
    pub shards: Option<u32>,
    /// Of a repeated key, the row with the greatest value in this column stays.
    pub sequence: Option<String>,
}

impl Adoption {
    /// Accepts a table that declares no key. A shard count is the way to say so, and yields to the table's own.
    pub fn as_it_is() -> Self {
        Self { shards: Some(1), ..Self::default() }
    }
}

/// The newest version of the table at `root`, if there is one, with a key index for every fragment and no key twice.
///
/// `latest` saves a read, for a caller that has just made it.
pub async fn prepare(
    store: &Store,
    root: &Path,
    mut latest: Option<Dataset>,
    adoption: Adoption,
    shards: shard::Settings,
    runtimes: &Runtimes,
) -> Result<Option<Dataset>> {
    for _ in 0..MAX_LOSSES {
        if latest.is_none() {
            latest = Dataset::latest(store, root).await?;
        }
        let Some(dataset) = latest.take().map(Arc::new) else { return Ok(None) };
        let declared = dataset.table_schema()?.key_names();
        if !adoption.key.is_empty() && !declared.is_empty() && adoption.key != declared {
            return Err(refusal(&dataset, format!("its key is ({}), and a key cannot change", declared.join(", "))));
        }
        if let Some(settings) = dataset.settings()
            && matches!(settings.state, State::Served | State::Draining)
            && settings.columns != Column::all(&dataset.manifest().schema)
        {
            let edit = columns::follow(&dataset, settings, has_unmerged_rows(&dataset).await?)?;
            dataset.commit(&edit).await?;
            continue;
        }
        match dataset.settings().map(|settings| (settings.state, settings.key == declared)) {
            Some((State::Purging, _)) => drop(dataset.purge().await?),
            Some((State::Overwriting, _)) => Box::pin(finish_overwrite(&dataset)).await?,
            Some((State::Served, true)) if declared.is_empty() && !adoption.key.is_empty() => {
                return Err(refusal(&dataset, "it is served with no key, and a key cannot change"));
            }
            Some((State::Served, true)) => {
                return Ok(Some(Head::settle(dataset, None).await?.dataset().as_ref().clone()));
            }
            Some((State::Released, _)) if adoption.key.is_empty() && adoption.shards.is_none() => {
                let hint = "open it with its key, or with shards=1 if it has none, to adopt it again";
                return Err(Error::NotFound(format!("{root} was dropped and its files were kept; {hint}")));
            }
            Some((State::Draining, true)) => Box::pin(drain(dataset, shards, runtimes)).await?,
            _ => Box::pin(begin(dataset, &adoption)).await?,
        }
    }
    Err(Error::Unavailable(format!("other programs commit to {root} too often for it to be adopted")))
}

fn refusal(dataset: &Dataset, reason: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("Pennon cannot adopt {}: {reason}", dataset.root()))
}

/// Checks the table, and commits one step: the deletion of repeated keys if there are any, or else
/// the key's declaration. Lance has no one operation for both.
async fn begin(dataset: Arc<Dataset>, adoption: &Adoption) -> Result<()> {
    let (declared, earlier) = (dataset.table_schema()?, dataset.settings());
    let key =
        [adoption.key.clone(), declared.key_names(), earlier.map(|earlier| earlier.key.clone()).unwrap_or_default()];
    let key = key.into_iter().find(|key| !key.is_empty()).unwrap_or_default();
    if key.is_empty() && adoption.shards.is_none() && !dataset.has_mem_wal() {
        let hint = "name one with key=..., or pass shards=1 to serve it without one";
        return Err(refusal(&dataset, format!("it declares no key; {hint}")));
    }
    if declared.column(TOMBSTONE).is_ok() {
        return Err(refusal(&dataset, format!("it has a column '{TOMBSTONE}', a name that the MemWAL reserves")));
    }
    let keyed = declared.with_key(&key).map_err(|error| refusal(&dataset, error))?;
    // The next head finds the table's indexes.
    let schema = TableSchema::new(keyed.lance().as_ref().clone(), Vec::new());
    let is_new_key = schema.key() != declared.key();
    if is_new_key && earlier.is_none() && has_unmerged_rows(&dataset).await? {
        return Err(refusal(
            &dataset,
            "its MemWAL shards were written with no key, so it can only be served without one",
        ));
    }
    if !schema.blob_columns().is_empty() && earlier.is_none() && has_unmerged_rows(&dataset).await? {
        return Err(refusal(&dataset, "it has blob columns, and rows in MemWAL shards that are not merged"));
    }
    // Fragments are marked with the shards of an earlier adoption, whose routing therefore stays.
    let routed = earlier.filter(|earlier| earlier.key == key).map(|earlier| earlier.shards);
    let bucketing = dataset.bucketing().filter(|(column, _)| schema.key().contains(column));
    let shards = routed.or(bucketing.map(|(_, buckets)| buckets)).or(adoption.shards).unwrap_or(1);
    Dataset::check_shards(&schema, shards)?;

    let mut streams = earlier.filter(|_| routed.is_some()).map(|_| dataset.streams()).unwrap_or_default();
    streams.sequence = Streams::new(&schema, adoption.sequence.as_deref())?.sequence.or(streams.sequence);
    streams.break_feed();

    let mut edit = Edit::default();
    if !key.is_empty() {
        let segment = rows_as_declared(&dataset).await?;
        if let Some(reason) = describe_nulls(&segment, &schema, streams.sequence).await? {
            return Err(refusal(&dataset, reason));
        }
        let keep_first = adoption.repeated_keys == Some(Keep::First);
        let beats = |a, b| (a < b) == keep_first;
        let repeated = repeats::among(&segment, &schema, segment.rows(), streams.sequence, &beats).await?;
        if !repeated.is_empty() && adoption.repeated_keys.is_none() && streams.sequence.is_none() {
            let hint =
                "set repeated_keys to keep_first or keep_last to keep that row of each key and delete the others";
            return Err(refusal(
                &dataset,
                format!("{}; {hint}", describe_repeats(&segment, &schema, &repeated).await?),
            ));
        }
        keys::delete_rows(&segment, &repeated, &mut edit).await?;
    }
    if is_new_key && edit.updated.is_empty() && edit.removed.is_empty() {
        edit.schema = Some(schema.lance().as_ref().clone());
    }
    let fresh = Settings {
        adopted: true,
        retention: None,
        dir_id: dataset.dir_id().into(),
        shard_by: bucketing.map(|(column, _)| column).or(schema.key().first().copied()),
        ..Settings::new(&schema, shards)
    };
    let kept = earlier.filter(|_| routed.is_some());
    let settings = kept.map_or(fresh, |kept| columns::recorded(&dataset, kept, schema.lance()));
    edit.settings =
        Some(Settings { state: State::Draining, unique_below: dataset.next_fragment_id(), streams, ..settings });
    dataset.commit(&edit).await.map(drop)
}

/// Why the rows do not fit the key of `schema` as they are, if they do not.
pub(super) async fn check_keys(dataset: &Arc<Dataset>, schema: &TableSchema) -> Result<Option<String>> {
    let segment = rows_as_declared(dataset).await?;
    if let Some(reason) = describe_nulls(&segment, schema, None).await? {
        return Ok(Some(reason));
    }
    let repeated = repeats::among(&segment, schema, segment.rows(), None, &|a, b| a > b).await?;
    if repeated.is_empty() { Ok(None) } else { describe_repeats(&segment, schema, &repeated).await.map(Some) }
}

/// A new key is not known to be free of nulls yet.
async fn rows_as_declared(dataset: &Arc<Dataset>) -> Result<Arc<StoredSegment>> {
    base_segment(dataset.clone(), Arc::new(dataset.table_schema()?)).await
}

async fn describe_nulls(
    segment: &StoredSegment,
    schema: &TableSchema,
    sequence: Option<FieldId>,
) -> Result<Option<String>> {
    for column in schema.key().iter().copied().chain(sequence) {
        let (role, name) = (if Some(column) == sequence { "sequence" } else { "key" }, schema.field(column).name());
        let chunks = segment.scan_once(segment.rows().clone(), vec![column]);
        let nulls =
            chunks.try_fold(0, |nulls, chunk| std::future::ready(Ok(nulls + chunk.columns[0].null_count()))).await?;
        if nulls > 0 {
            return Ok(Some(format!("its {role} column '{name}' is null in {nulls} of its rows")));
        }
    }
    Ok(None)
}

async fn describe_repeats(segment: &StoredSegment, schema: &TableSchema, repeated: &RowSet) -> Result<String> {
    let rows: Vec<_> = repeated.iter().take(EXAMPLE_KEYS).collect();
    let columns = segment.take(&rows, schema.key()).await?;
    let key = |row| {
        let values = columns.iter().map(|column| array_value_to_string(column, row)).collect::<Result<Vec<_>, _>>()?;
        Ok::<_, Error>(format!("({})", values.join(", ").chars().take(100).collect::<String>()))
    };
    let mut examples = (0..rows.len()).map(key).collect::<Result<Vec<_>>>()?;
    examples.dedup();
    Ok(format!("{} of its rows repeat a key, such as {}", repeated.count(), examples.join(", ")))
}

/// A dropped table leaves its shards' fences behind, so a shard may well be empty.
async fn has_unmerged_rows(dataset: &Dataset) -> Result<bool> {
    for id in shard::stored_ids(dataset.store(), &dataset.mem_wal_root()).await? {
        if shard::has_unmerged_rows(dataset, id).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Merges what other writers left in their shards, and then starts to serve.
///
/// Lance leaves routing to its caller, so even a shard with one of our ids may hold any key. Each is
/// merged on its own, since two may hold the same one.
async fn drain(dataset: Arc<Dataset>, settings: shard::Settings, runtimes: &Runtimes) -> Result<()> {
    let mut head = Head::settle(dataset.clone(), None).await?;
    for id in shard::stored_ids(dataset.store(), &dataset.mem_wal_root()).await? {
        if shard::is_retired(&dataset, id).await? {
            continue;
        }
        let shard =
            Shard::open(head.dataset(), head.schema.clone(), id, settings.without_maintenance(), runtimes.clone());
        let shard = shard.await?;
        shard.flush().await?;
        merge(&mut head, &Source::all(&shard, false), &Progress::default()).await?;
        shard.retire(head.dataset().merged_generation(id)).await?;
        shard.collect_garbage().await?;
        shard.close().await?;
    }
    let serve = |head: &Head| Some(Settings { state: State::Served, ..head.settings().clone() });
    head.commit_anywhere(|head| Edit { settings: serve(head), ..Edit::default() }).await.map(drop)
}
