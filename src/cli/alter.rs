//! `alter` and `backfill`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use arrow::datatypes::{DataType, Field, Schema};
use lance_arrow::BLOB_META_KEY;
use pennon_client::proto::alteration::Kind;
use pennon_client::proto::{AlterRequest, Alteration, BackfillRequest, ComputedColumn, CreateIndex, Rename};
use pennon_client::{encode_rows, encode_schema};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::confirm::Confirm;
use super::create::Indexes;
use super::output::{counted, grouped, note, size};
use super::upload::{Batches, Reading};
use super::{Session, jobs, tables};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true).args(CHANGES))]
#[command(after_help = "Examples:
  pennon alter docs --add 'embedding2:vector(768)' --vector embedding2:cosine
  pennon alter docs --compute 'words=length(text)' --rename rank=position
  pennon alter docs --drop draft --drop-index text_idx --yes

Writes go on meanwhile. All of the changes are made or none, in the order in which the options are listed here.")]
pub struct Alter {
    table: String,
    /// Drop an index, by the name that `pennon tables TABLE` shows
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    drop_index: Vec<String>,
    /// Drop a column, and its indexes
    #[arg(long, value_name = "COLUMN", value_delimiter = ',')]
    drop: Vec<String>,
    /// Give a column another name
    #[arg(long, value_name = "OLD=NEW", value_parser = pair)]
    rename: Vec<(String, String)>,
    /// Make a column nullable
    #[arg(long, value_name = "COLUMN", value_delimiter = ',')]
    allow_nulls: Vec<String>,
    /// Add a column of nulls. The type is string, int, float, bool, vector(N), blob, or Arrow's, such as Date32
    #[arg(long, value_name = "NAME:TYPE", value_parser = field)]
    add: Vec<Field>,
    /// Add a column that has the value of a SQL expression in the rows that exist
    #[arg(long, value_name = "NAME=SQL", value_parser = pair)]
    compute: Vec<(String, String)>,
    #[command(flatten)]
    indexes: Indexes,
    /// Let a new index take the place of one of the same kind on its column
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    confirm: Confirm,
}

const CHANGES: [&str; 9] = ["drop_index", "drop", "rename", "allow_nulls", "add", "compute", "vector", "text", "btree"];

fn pair(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected a column's name, '=' and a value")?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

fn field(text: &str) -> Result<Field> {
    let (name, kind) = text.split_once(':').context("expected NAME:TYPE")?;
    let plain = kind.to_ascii_lowercase();
    let width = plain.strip_prefix("vector(").and_then(|rest| rest.strip_suffix(')'));
    let data_type = match (plain.as_str(), width) {
        (_, Some(width)) => {
            DataType::new_fixed_size_list(DataType::Float32, width.parse().context("expected vector(N)")?, true)
        }
        ("string", _) => DataType::Utf8,
        ("int", _) => DataType::Int64,
        ("float", _) => DataType::Float64,
        ("bool", _) => DataType::Boolean,
        ("blob", _) => DataType::LargeBinary,
        _ => kind.parse().ok().context("expected string, int, float, bool, vector(N), blob, or a type of Arrow's")?,
    };
    let marks = (plain == "blob").then(|| (BLOB_META_KEY.to_owned(), "true".to_owned()));
    Ok(Field::new(name, data_type, true).with_metadata(marks.into_iter().collect()))
}

impl Alter {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let Self { table, replace, .. } = self;
        if !self.drop.is_empty() {
            self.confirm.ask(&format!("Drop the columns {} of '{table}'?", self.drop.join(", ")))?;
        }
        let mut kinds = Vec::from_iter(self.drop_index.into_iter().map(Kind::DropIndex));
        kinds.extend(self.drop.into_iter().map(Kind::Drop));
        kinds.extend(self.rename.into_iter().map(|(column, name)| Kind::Rename(Rename { column, name })));
        kinds.extend(self.allow_nulls.into_iter().map(Kind::AllowNulls));
        kinds.push(Kind::Add(encode_schema(&Schema::new(self.add))?));
        kinds.extend(self.compute.into_iter().map(|(name, sql)| Kind::Compute(ComputedColumn { name, sql })));
        let create = |index| Kind::CreateIndex(CreateIndex { index: Some(index), name: None, replace });
        kinds.extend(self.indexes.messages().into_iter().map(create));

        let alterations = kinds.into_iter().map(|kind| Alteration { kind: Some(kind) }).collect();
        let updates = session.client.stub().alter(AlterRequest { table: table.clone(), alterations }).await?;
        jobs::follow(&table, updates.into_inner()).await?;
        tables::describe(&session.info(&table).await?, &mut session.out)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  pennon backfill docs embedding2 embeddings/

The rows have the key and the column, in any order. Only nulls are filled, so the command can be run again after a
failure. Give it all the files at once, since each run writes the column anew.")]
pub struct Backfill {
    table: String,
    column: String,
    /// Parquet, Arrow, JSON or CSV, or a folder of them. `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

impl Backfill {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (started, Self { table, column, files, reading }) = (Instant::now(), self);
        let mut batches = Batches::read(&files, session.schema(&table).await?, false, reading)?;
        let (requests, queue) = mpsc::channel(1);
        requests.send(BackfillRequest { table, column, ..Default::default() }).await?;
        let mut updates = session.client.stub().backfill(ReceiverStream::new(queue)).await?.into_inner();
        let send = async move {
            while let Some(rows) = batches.next().await? {
                requests.send(BackfillRequest { rows: encode_rows(&rows)?, ..Default::default() }).await?;
            }
            anyhow::Ok(())
        };
        let hear = async move {
            while let Some(update) = updates.message().await? {
                if update.done {
                    return Ok(update);
                }
            }
            Err(Status::unavailable("the node stopped before the backfill was done"))
        };
        let (sent, done) = tokio::try_join!(async { Ok(send.await) }, hear)?;
        let (filled, seconds) = (counted(done.filled, "row"), started.elapsed().as_secs_f64());
        sent.inspect_err(|_| note(format!("stopped after filling {filled}")))?;
        session.out.result(
            format!(
                "filled {filled}, skipped {} and wrote {} in {seconds:.2} s",
                grouped(done.skipped),
                size(done.bytes_written)
            ),
            json!({
                "received": done.received, "filled": done.filled, "skipped": done.skipped,
                "bytes_written": done.bytes_written, "seconds": seconds,
            }),
        )
    }
}
