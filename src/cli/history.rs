//! `versions`, `tag` and `restore`, and the options that name a version.

use anyhow::Result;
use chrono::{DateTime, SecondsFormat};
use pennon_client::proto::at::Point;
use pennon_client::proto::{self, CreateTagRequest, DeleteTagRequest, HistoryRequest, RestoreRequest};
use serde_json::json;

use super::Session;
use super::confirm::Confirm;
use super::output::{grid, printable};

#[derive(clap::Args)]
pub struct At {
    #[command(flatten)]
    past: Past,
    /// On a replica, first catch up with every acknowledged write
    #[arg(long, conflicts_with_all = ["version", "tag"])]
    fresh: bool,
}

#[derive(clap::Args)]
struct Past {
    /// The table as it was at this version
    #[arg(long, value_name = "N", conflicts_with = "tag")]
    version: Option<u64>,
    /// The table as it was at this tag
    #[arg(long, value_name = "NAME")]
    tag: Option<String>,
}

impl At {
    pub fn message(self) -> Option<proto::At> {
        if self.fresh { Some(proto::At { point: Some(Point::Fresh(true)) }) } else { self.past.message() }
    }
}

impl Past {
    fn message(self) -> Option<proto::At> {
        let point = self.version.map(Point::Version).or(self.tag.map(Point::Tag))?;
        Some(proto::At { point: Some(point) })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pennon versions docs --tagged")]
pub struct Versions {
    table: String,
    /// Only those that have a tag
    #[arg(long)]
    tagged: bool,
}

impl Versions {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let lists = session.client.repeat(HistoryRequest { table: self.table }, async |mut stub, request| {
            Ok::<_, tonic::Status>((stub.list_tags(request.clone()).await?, stub.list_versions(request).await?))
        });
        let (tags, versions) = lists.await?;
        let tags = tags.into_inner().tags;
        let describe = |proto::Version { version, unix_micros }| {
            let time = DateTime::from_timestamp_micros(unix_micros).unwrap_or_default();
            let names = Vec::from_iter(tags.iter().filter(|tag| tag.version == version).map(|tag| tag.name.as_str()));
            (version, time.to_rfc3339_opts(SecondsFormat::Secs, true), names)
        };
        let versions = versions.into_inner().versions.into_iter().map(describe);
        let mut versions = versions.filter(|(_, _, tags)| !self.tagged || !tags.is_empty());
        if session.out.json {
            return versions.try_for_each(|(version, time, tags)| {
                session.out.result("", json!({ "version": version, "time": time, "tags": tags }))
            });
        }
        let rows = versions.map(|(version, time, tags)| [version.to_string(), time, tags.join(", ")]);
        session.out.result(grid(["version", "time", "tags"], rows)?, json!(null))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon tag docs before-import
  pennon tag docs launch --version 12
  pennon tag docs before-import --delete")]
pub struct Tag {
    table: String,
    name: String,
    /// The version to name [default: one with every acknowledged write]
    #[arg(long, value_name = "N")]
    version: Option<u64>,
    /// Move the tag if it exists
    #[arg(long)]
    replace: bool,
    /// Delete the tag, and so let cleanup remove its version
    #[arg(long, conflicts_with_all = ["version", "replace"])]
    delete: bool,
}

impl Tag {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (Self { table, name, version, replace, delete }, mut stub) = (self, session.client.stub());
        if delete {
            stub.delete_tag(DeleteTagRequest { table, name: name.clone() }).await?;
            return session.out.result(format!("deleted the tag {}", printable(&name)), json!({ "tag": name }));
        }
        let proto::Tag { name, version } =
            stub.create_tag(CreateTagRequest { table, name, version, replace }).await?.into_inner();
        session
            .out
            .result(format!("{} is version {version}", printable(&name)), json!({ "tag": name, "version": version }))
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("point").args(["version", "tag"]).required(true))]
#[command(after_help = "Example:
  pennon restore docs --tag before-import

It makes a new version. The one before that holds every write until now, so a restore can be undone.")]
pub struct Restore {
    table: String,
    #[command(flatten)]
    at: Past,
    #[command(flatten)]
    confirm: Confirm,
}

impl Restore {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        self.confirm.ask(&format!("Take back every later write to '{}'?", self.table))?;
        let request = RestoreRequest { table: self.table, at: self.at.message() };
        let version = session.client.live_stub().await?.restore(request).await?.into_inner().version;
        session.out.result(format!("restored, as version {version}"), json!({ "version": version }))
    }
}
