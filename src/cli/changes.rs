//! `pennon changes`.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use pennon_client::proto::ChangesRequest;
use serde_json::json;

use super::Session;
use super::output::{Replacement, note};
use super::read::Columns;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon changes docs --after now --follow --columns id,text --previous text
  pennon changes docs --snapshot --cursor-file docs.cursor --json >> docs.log

The table needs a feed: `pennon configure docs --feed 24h`. _change is insert, update or delete.")]
pub struct Changes {
    table: String,
    /// Start after this cursor, or `now` [default: at the oldest change that is kept]
    #[arg(long, value_name = "CURSOR", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    after: Option<String>,
    /// Start with the table's rows as inserts, and go on from there with no gap
    #[arg(long, conflicts_with = "after")]
    snapshot: bool,
    /// Keep the cursor in this file after each batch, and start from it if it exists
    #[arg(long, value_name = "FILE")]
    cursor_file: Option<PathBuf>,
    /// Wait for more changes, instead of ending at the present
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    columns: Columns,
    /// Add these columns' previous values, as _previous. The table's --feed-previous must name them
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    previous: Vec<String>,
}

impl Changes {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let saved = self.cursor_file.as_deref().map(load).transpose()?.flatten();
        let ends = session.client.cursors(&self.table).await?;
        let snapshot = self.snapshot && saved.is_none();
        let mut cursor = match saved.or(self.after) {
            Some(cursor) if cursor != "now" => cursor,
            None if !snapshot => ends.earliest,
            _ => ends.latest.clone(),
        };
        let request = ChangesRequest {
            table: self.table,
            after: cursor.clone(),
            until: if self.follow { String::new() } else { ends.latest },
            snapshot,
            columns: self.columns.message(),
            previous: self.previous,
            ..Default::default()
        };
        let mut changes = session.client.changes(request).await?;
        while let Some(batch) = changes.next().await? {
            if batch.rows.num_rows() > 0 {
                session.out.rows(&batch.rows)?;
            }
            // The cursor must not pass rows that nobody was given.
            if session.out.is_closed() {
                return Ok(());
            }
            let Some(reached) = batch.cursor else { continue };
            if let Some(path) = &self.cursor_file {
                save(path, &reached).with_context(|| path.display().to_string())?;
            }
            cursor = reached;
        }
        match self.cursor_file {
            Some(_) => {}
            None if session.out.json => note(json!({ "cursor": cursor }).to_string()),
            None => note(format!("to go on from here: --after {cursor}")),
        }
        Ok(())
    }
}

fn load(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(cursor) => Ok(Some(cursor.trim().to_owned()).filter(|cursor| !cursor.is_empty())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).context(path.display().to_string()),
    }
}

fn save(path: &Path, cursor: &str) -> Result<()> {
    let replacement = Replacement::of(path)?;
    writeln!(replacement.file(), "{cursor}")?;
    replacement.finish()
}
