//! `pennon configure`, and the same settings for `create`.

use std::time::Duration;

use anyhow::Result;
use pennon_client::proto::{Columns, ConfigureRequest, StreamSettings, TableInfo};
use serde_json::{Map, Value, json};

use super::{Session, duration, tables};

#[derive(clap::Args)]
#[command(next_help_heading = "Table settings")]
pub struct Settings {
    /// Keep a change feed for this long, such as 24h. 0 is no feed
    #[arg(long, value_name = "TIME", value_parser = duration)]
    feed: Option<Duration>,
    /// The columns whose previous values the feed records. '' is none
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    feed_previous: Option<Vec<String>>,
    /// Remember a deleted key's sequence for this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    deleted_keys: Option<Duration>,
    /// The least time between a shard's WAL puts, such as 250ms: fewer requests, for more latency
    #[arg(long, value_name = "TIME", value_parser = duration)]
    wal_gap: Option<Duration>,
}

impl Settings {
    pub fn message(self) -> Option<StreamSettings> {
        let [feed_seconds, deleted_keys_seconds, wal_gap_seconds] =
            [self.feed, self.deleted_keys, self.wal_gap].map(|time| time.map(|time| time.as_secs_f64()));
        let named = |names: Vec<String>| Columns { names: names.into_iter().filter(|name| !name.is_empty()).collect() };
        let feed_previous = self.feed_previous.map(named);
        Some(StreamSettings { feed_seconds, feed_previous, deleted_keys_seconds, wal_gap_seconds })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon configure docs --feed 24h --feed-previous text
  pennon configure docs --wal-gap 250ms

A setting that is not given keeps its value.")]
pub struct Configure {
    table: String,
    #[command(flatten)]
    settings: Settings,
}

impl Configure {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let request = ConfigureRequest { table: self.table, settings: self.settings.message() };
        tables::describe(session.client.stub().configure(request).await?.get_ref(), &mut session.out)
    }
}

/// For people, the settings that have an effect. For programs, all.
pub fn describe(info: &TableInfo) -> (Vec<String>, Map<String, Value>) {
    let settings = info.settings.clone().unwrap_or_default();
    let previous = settings.feed_previous.as_ref().map(|columns| columns.names.clone()).unwrap_or_default();
    let sequence = Some(&info.sequence).filter(|column| !column.is_empty());
    let (feed, deleted_keys, gap) =
        (settings.feed_seconds(), settings.deleted_keys_seconds(), settings.wal_gap_seconds());
    let phrases = [
        sequence.map(|column| format!("sequence {column}, deleted keys kept {}", time(deleted_keys))),
        (feed > 0.0).then(|| format!("feed kept {}", time(feed))),
        (feed > 0.0 && !previous.is_empty()).then(|| format!("previous values of ({})", previous.join(", "))),
        (gap > 0.0).then(|| format!("WAL gap {}", time(gap))),
    ];
    let members = [
        ("sequence", json!(sequence)),
        ("feed_seconds", json!(feed)),
        ("feed_previous", json!(previous)),
        ("deleted_keys_seconds", json!(deleted_keys)),
        ("wal_gap_seconds", json!(gap)),
    ];
    (phrases.into_iter().flatten().collect(), members.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

/// As `duration` reads it.
fn time(seconds: f64) -> String {
    let whole = [("d", 86_400.0), ("h", 3600.0), ("m", 60.0)].into_iter().find(|(_, unit)| seconds % unit == 0.0);
    whole.map_or(format!("{seconds}s"), |(name, unit)| format!("{}{name}", seconds / unit))
}
