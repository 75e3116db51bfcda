//! Ends Pennon's serving of a table. One commit decides it, and deleting the files can be finished after a crash.

use super::Report;
use super::head::{MAX_LOSSES, contended};
use crate::error::{Error, Result};
use crate::format::dataset::{Dataset, Edit, Settings, State};
use crate::store::Store;

/// Leaves the shards' folder alone.
pub async fn drop_table(store: &Store, dataset: Dataset, keeps_files: bool) -> Result<Report> {
    let (root, dropped) = (dataset.root(), dataset.settings().map(|settings| &settings.incarnation));
    let gone = || Error::NotFound(format!("{root} is not a table of Pennon's"));
    for _ in 0..MAX_LOSSES {
        let latest = Dataset::latest(store, root).await?.ok_or_else(gone)?;
        let settings = latest.settings().filter(|settings| Some(&settings.incarnation) == dropped).ok_or_else(gone)?;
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
