//! Ends a table, by a drop or an overwrite. One commit decides it, and deleting the files can be finished after a crash.

use super::Report;
use super::head::{MAX_LOSSES, contended, gone, latest};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Edit, Settings, State};
use crate::schema::TableSchema;
use crate::shard::discard_shards;

/// Leaves the shards' folder alone.
pub async fn drop_table(dataset: Dataset, keeps_files: bool) -> Result<Report> {
    let gone = || Error::NotFound(format!("{} is not a table of Pennon's", dataset.root()));
    for _ in 0..MAX_LOSSES {
        let latest = Dataset::latest(dataset.store(), dataset.root()).await?.ok_or_else(gone)?;
        let settings = latest.settings().filter(|_| latest.incarnation() == dataset.incarnation()).ok_or_else(gone)?;
        let state = if keeps_files { State::Released } else { State::Purging };
        if settings.state == State::Purging {
            return Ok(Report { bytes_removed: latest.purge().await?, ..Report::default() });
        } else if settings.state == state {
            return Ok(Report::default());
        }
        latest.commit(&Edit { settings: Some(Settings { state, ..settings.clone() }), ..Edit::default() }).await?;
    }
    Err(contended(&dataset))
}

/// Puts an empty table in the place of `old`. Opening it deletes what is left of the old one.
pub async fn overwrite_table(old: &Dataset, schema: &TableSchema, settings: Settings) -> Result<()> {
    for _ in 0..MAX_LOSSES {
        let latest = latest(old).await?;
        if latest.incarnation() == Some(settings.incarnation.as_str()) {
            return Ok(());
        } else if latest.incarnation() != old.incarnation() {
            return Err(gone(old));
        }
        latest.overwrite(schema, settings.clone()).await?;
    }
    Err(contended(old))
}

/// Deletes the files and logged rows of the table that `new` overwrites, and then lets it be served.
pub(super) async fn finish_overwrite(new: &Dataset) -> Result<()> {
    let clear = async {
        new.purge().await?;
        // If another node has got there first, a claim would take the new table's shards from it.
        if new.is_latest().await? {
            discard_shards(new.store(), new.root()).await?;
        }
        let mut settings = new.settings().map(|settings| Settings { state: State::Served, ..settings.clone() });
        // The feed lacks the rows that another program has appended meanwhile.
        if let Some(settings) = settings.as_mut().filter(|_| !new.fragments().is_empty()) {
            settings.streams.break_feed();
        }
        new.commit(&Edit { settings, ..Edit::default() }).await
    };
    match clear.await {
        Err(error) if new.is_latest().await? => Err(error),
        _ => Ok(()),
    }
}
