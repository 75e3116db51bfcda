//! Commits a table's settings for streams.

use super::Maintainer;
use super::head::{MAX_LOSSES, contended};
use crate::error::Result;
use crate::format::dataset::{Edit, Settings, Streams};

impl Maintainer {
    /// `change` may be called more than once.
    pub async fn change_streams(&self, change: impl Fn(Streams) -> Result<Streams>) -> Result<()> {
        self.job(async {
            let mut turn = self.base.turn().await?;
            for _ in 0..MAX_LOSSES {
                let head = turn.head().clone();
                let settings = Settings { streams: change(head.dataset().streams())?, ..head.settings().clone() };
                if settings == *head.settings()
                    || turn.commit(&head, &Edit { settings: Some(settings), ..Edit::default() }).await?
                {
                    return Ok(());
                }
            }
            Err(contended(turn.head().dataset()))
        })
        .await
    }
}
