//! `upsert`, `patch`, `replace` and `delete`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use pennon_client::proto::{self, CountRequest};
use pennon_client::{MAX_REQUEST_BYTES, Outcome, Write};
use serde_json::json;

use super::confirm::Confirm;
use super::filter::Filter;
use super::output::{clear_progress, counted, grouped, progress};
use super::upload::{Batches, Reading};
use super::{Session, input, tables};

#[derive(clap::Args)]
struct Files {
    table: String,
    /// Parquet, Arrow, JSON or CSV, or a folder of them. `-` is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Skip a row whose value in this column, such as a content hash, is the stored one
    #[arg(long, value_name = "COLUMN")]
    skip_unchanged: Option<String>,
    /// Check that every row fits the table, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    reading: Reading,
}

impl Files {
    async fn batches(&self, whole_rows: bool, session: &Session) -> Result<Batches> {
        Batches::read(&self.files, session.schema(&self.table).await?, whole_rows, self.reading)
    }

    fn conditional(&self, write: Write) -> Write {
        self.skip_unchanged.iter().fold(write, Write::skip_unchanged)
    }

    async fn send(
        self,
        verb: &str,
        whole_rows: bool,
        write: &dyn Fn(RecordBatch) -> Write,
        session: &mut Session,
    ) -> Result<()> {
        let started = Instant::now();
        let batches = self.batches(whole_rows, session).await?;
        if self.dry_run {
            return check(batches, started, session).await;
        }
        let outcome = batches.send(session.client.writer(&self.table), |rows| self.conditional(write(rows))).await?;
        report(format!("{verb} {}", counted(taken(&outcome), "row")), &outcome, started, session)
    }
}

async fn check(mut batches: Batches, started: Instant, session: &mut Session) -> Result<()> {
    let mut rows = 0;
    while let Some(batch) = batches.next().await? {
        rows += batch.num_rows() as u64;
    }
    let seconds = started.elapsed().as_secs_f64();
    let text = format!("checked {} in {seconds:.2} s, and wrote nothing", counted(rows, "row"));
    session.out.result(text, json!({ "rows": rows, "seconds": seconds }))
}

/// A duplicate is a row whose acknowledgement was lost, and that was sent again.
fn taken(outcome: &Outcome) -> u64 {
    outcome.applied + outcome.duplicates
}

fn report(mut text: String, outcome: &Outcome, started: Instant, session: &mut Session) -> Result<()> {
    let (Outcome { rows, applied, skipped, duplicates, deleted, .. }, seconds) =
        (outcome, started.elapsed().as_secs_f64());
    text += &format!(" in {seconds:.2} s");
    if *skipped > 0 {
        text += &format!(", and skipped {}", grouped(*skipped));
    }
    let json = json!({
        "rows": rows, "applied": applied, "skipped": skipped, "duplicates": duplicates, "deleted": deleted,
        "seconds": seconds,
    });
    session.out.result(text, json)
}

/// Asks, with the number of rows that are at stake.
async fn ask(confirm: Confirm, verb: &str, table: &str, filter: &proto::Filter, session: &Session) -> Result<()> {
    if confirm.yes {
        return Ok(());
    }
    let request = CountRequest { table: table.to_owned(), filter: Some(filter.clone()), ..Default::default() };
    let rows = session.client.count(request).await?.rows;
    clear_progress();
    confirm.ask(&format!("{verb} {} of '{table}'?", counted(rows, "row")))
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon upsert docs part-*.parquet
  pennon upsert docs exports/ --skip-unchanged hash
  zcat rows.jsonl.gz | pennon upsert docs -

Rows are written in order. At a bad row the command stops, with every row before it stored.")]
pub struct Upsert {
    /// Skip the rows whose keys exist
    #[arg(long, conflicts_with = "skip_unchanged")]
    if_absent: bool,
    #[command(flatten)]
    files: Files,
}

impl Upsert {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let write = |rows| if self.if_absent { Write::upsert(rows).if_absent() } else { Write::upsert(rows) };
        self.files.send("upserted", true, &write, session).await
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon patch docs ranks.csv
  echo '{\"id\": \"a17\", \"rank\": 3}' | pennon patch docs -

A row has the key and some columns, and the others keep their values. A key that the table lacks is skipped.")]
pub struct Patch {
    #[command(flatten)]
    files: Files,
}

impl Patch {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        self.files.send("patched", false, &Write::patch, session).await
    }
}

#[derive(clap::Args)]
#[command(mut_arg("sql", |sql| sql.required(true)))]
#[command(after_help = "Example:
  pennon replace chunks a.jsonl --where 'source = $name' --param name=a.pdf --yes

It is one write of at most 256 MiB, and atomic in each shard. After a bad row, nothing is written.")]
pub struct Replace {
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    files: Files,
}

impl Replace {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (table, started) = (&self.files.table, Instant::now());
        let filter = self.filter.message(table, session).await?.context("--where is required")?;
        let schema = session.schema(table).await?;
        let mut batches = Batches::read(&self.files.files, schema.clone(), true, self.files.reading)?;
        if self.files.dry_run {
            return check(batches, started, session).await;
        }
        let (mut parts, mut bytes) = (Vec::new(), 0);
        while let Some(rows) = batches.next().await? {
            bytes += rows.columns().iter().flat_map(|column| column.to_data().get_slice_memory_size()).sum::<usize>();
            ensure!(bytes < MAX_REQUEST_BYTES, "a replace is limited to 256 MiB");
            parts.push(rows);
        }
        let columns = parts.first().map_or(schema.arrow(), RecordBatch::schema_ref);
        ensure!(parts.iter().all(|rows| rows.schema_ref() == columns), "the files differ in their columns");
        let write = self.files.conditional(Write::replace(concat_batches(columns, &parts)?, filter.clone()));

        ask(self.confirm, "Replace", table, &filter, session).await?;
        let started = Instant::now();
        let outcome = session.client.write(table, write).await?;
        let text = format!("upserted {} and deleted {}", counted(taken(&outcome), "row"), grouped(outcome.deleted));
        report(text, &outcome, started, session)
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").args(["keys", "sql", "from"]).required(true))]
#[command(override_usage = "pennon delete [OPTIONS] <TABLE> <KEY...|--where SQL|--from FILE...>")]
#[command(after_help = "Examples:
  pennon delete docs a17 a18
  pennon delete chunks a.pdf,0
  pennon delete chunks --where \"source = 'a.pdf'\"
  pennon delete docs --from expired.csv")]
pub struct Delete {
    table: String,
    /// A key of several columns is written as a row of CSV. A missing key is no error
    #[arg(value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
    /// The delete's place in the table's sequence column [default: each row's stored value]
    #[arg(long, value_name = "VALUE", conflicts_with_all = ["sql", "from"], allow_negative_numbers = true)]
    sequence: Option<String>,
    /// Take the keys from files or folders, and with them the sequence column if they have it
    #[arg(long, value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    reading: Reading,
}

impl Delete {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let table = &self.table;
        if let Some(filter) = self.filter.message(table, session).await? {
            ask(self.confirm, "Delete", table, &filter, session).await?;
            let started = Instant::now();
            progress("deleting");
            let outcome = session.client.write(table, Write::delete_where(filter)).await?;
            return report(format!("deleted {}", counted(outcome.deleted, "row")), &outcome, started, session);
        }
        let started = Instant::now();
        let outcome = if self.from.is_empty() {
            session.client.write(table, Write::delete(self.named_keys(session).await?)).await?
        } else {
            let keys = Batches::read(&self.from, session.schema(table).await?, false, self.reading)?;
            keys.send(session.client.writer(table), Write::delete).await?
        };
        report(format!("deleted {}", counted(taken(&outcome), "key")), &outcome, started, session)
    }

    async fn named_keys(&self, session: &Session) -> Result<RecordBatch> {
        let info = session.info(&self.table).await?;
        let schema = tables::schema(&info)?;
        let keys = input::parse_keys(&schema.project(schema.key()), &self.keys)?;
        let Some(value) = &self.sequence else { return Ok(keys) };
        ensure!(!info.sequence.is_empty(), "--sequence: the table has no sequence column");
        input::with_value(&keys, schema.field(schema.column(&info.sequence)?), value).context("--sequence")
    }
}
