//! `get`, `search`, `scan` and `count`.

use anyhow::{Context, Result, ensure};
use arrow::compute::concat_batches;
use futures::TryStreamExt;
use pennon_client::Rows;
use pennon_client::proto::{self, CountRequest, ScanRequest, SearchRequest, Step, TextQuery, VectorQuery};
use serde_json::json;

use super::Session;
use super::filter::Filter;
use super::history::At;
use super::input::{parse_keys, parse_vector};
use super::output::{Output, grid, grouped, note};

/// Rows are aligned this many at a time, so that a scan of any size can be printed.
const PAGE_ROWS: usize = 1000;

#[derive(clap::Args)]
struct Selection {
    table: String,
    #[command(flatten)]
    filter: Filter,
    /// Also show the segments and indexes used, on standard error
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    at: At,
}

#[derive(clap::Args)]
pub struct Columns {
    /// The columns to give [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Option<Vec<String>>,
}

impl Columns {
    pub fn message(self) -> Option<proto::Columns> {
        self.columns.map(|names| proto::Columns { names })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon get docs a17 a18 --columns id,text\n  pennon get chunks a.pdf,0 a.pdf,1")]
pub struct Get {
    table: String,
    /// A key of several columns is written as a row of CSV. Missing keys are left out
    #[arg(required = true, value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
    #[command(flatten)]
    columns: Columns,
    #[command(flatten)]
    at: At,
}

impl Get {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let schema = session.schema(&self.table).await?;
        let keys = parse_keys(&schema.project(schema.key()), &self.keys)?;
        let rows = session.client.get_at(&self.table, &keys, self.columns.message(), self.at.message()).await?;
        print(rows, &mut session.out).await
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon scan docs --where 'rank < 10 AND source = $source' --param source=\"Tom's notes.pdf\"
  pennon scan docs --json > docs.jsonl")]
pub struct Scan {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    columns: Columns,
    /// Stop after this many rows [default: all, or 10 in a search]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Scan {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        print(session.client.scan(self.request(session).await?).await?, &mut session.out).await
    }

    async fn request(self, session: &Session) -> Result<ScanRequest> {
        let Selection { table, filter, explain, at } = self.selection;
        let filter = filter.message(&table, session).await?;
        Ok(ScanRequest { table, filter, columns: self.columns.message(), limit: self.limit, explain, at: at.message() })
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pennon count docs --where \"source LIKE '%.pdf'\"")]
pub struct Count {
    #[command(flatten)]
    selection: Selection,
}

impl Count {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let Selection { table, filter, explain: explained, at } = self.selection;
        let request = CountRequest {
            filter: filter.message(&table, session).await?,
            table,
            explain: explained,
            at: at.message(),
        };
        let count = session.client.count(request).await?;
        session.out.result(count.rows, json!({ "rows": count.rows }))?;
        explain(&count.steps, &session.out)
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("query").args(["text", "vector"]).required(true).multiple(true))]
#[command(after_help = "Examples:
  pennon search docs --text 'brown \"quick fox\"' --columns id,text
  pennon search docs --vector '[0.1, -0.3, 0.7]' --where 'rank < 10' --limit 5
  pennon search docs --vector \"$(cat query.json)\" --text 'brown fox'")]
pub struct Search {
    #[command(flatten)]
    scan: Scan,
    #[command(flatten)]
    ranking: Ranking,
}

impl Search {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        print(self.ranking.rows(self.scan, session).await?, &mut session.out).await
    }
}

#[derive(clap::Args)]
pub struct Ranking {
    /// Rank by BM25, as _score. Words in double quotes are a phrase
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    text: Option<String>,
    /// Rank by distance, as _distance. With --text, both rankings are fused into _relevance_score
    #[arg(long, value_name = "[X,Y,..]", allow_hyphen_values = true)]
    vector: Option<String>,
    /// How many of the best rows to skip
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u32,

    /// The columns to search [default: all with a text index]
    #[arg(long, value_name = "A,B", value_delimiter = ',', requires = "text", help_heading = "Text options")]
    text_column: Vec<String>,
    /// Match only rows that have every word
    #[arg(long, requires = "text", help_heading = "Text options")]
    all_words: bool,

    /// The column to search, if the table has several vector columns
    #[arg(long, value_name = "COLUMN", requires = "vector", help_heading = "Vector options")]
    vector_column: Option<String>,
    /// How many candidates the graph search keeps. More is slower and finds more
    #[arg(long, value_name = "N", requires = "vector", help_heading = "Vector options")]
    ef: Option<u32>,
    /// Compare with every row instead of using the index
    #[arg(long, requires = "vector", help_heading = "Vector options")]
    exact: bool,
    /// Keep rows at this distance or more
    #[arg(long, value_name = "D", requires = "vector", allow_negative_numbers = true, help_heading = "Vector options")]
    min_distance: Option<f32>,
    /// Keep rows nearer than this
    #[arg(long, value_name = "D", requires = "vector", allow_negative_numbers = true, help_heading = "Vector options")]
    max_distance: Option<f32>,
    /// l2, cosine or dot [default: the index's, or l2]
    #[arg(long, requires = "vector", help_heading = "Vector options")]
    metric: Option<String>,
}

impl Ranking {
    /// The best of the rows that `scan` gives. With nothing to rank by, just those.
    pub async fn rows(self, scan: Scan, session: &Session) -> Result<Rows> {
        let mut scan = scan.request(session).await?;
        if self.text.is_none() && self.vector.is_none() {
            ensure!(self.offset == 0, "--offset needs --text or --vector");
            return Ok(session.client.scan(scan).await?);
        }
        // The ranking is added whether or not it is asked for.
        if let Some(proto::Columns { names }) = &mut scan.columns {
            names.retain(|name| !["_distance", "_score", "_relevance_score"].contains(&name.as_str()));
        }
        let values = self.vector.as_deref().map(parse_vector).transpose().context("--vector")?;
        ensure!(values.as_ref().is_none_or(|values| !values.is_empty()), "--vector has no values");
        let request = SearchRequest {
            vector: values.map(|values| VectorQuery {
                values,
                column: self.vector_column.unwrap_or_default(),
                ef: self.ef,
                exact: self.exact,
                min_distance: self.min_distance,
                max_distance: self.max_distance,
                metric: self.metric.unwrap_or_default(),
            }),
            text: self.text.map(|query| TextQuery { query, columns: self.text_column, all_words: self.all_words }),
            table: scan.table,
            at: scan.at,
            filter: scan.filter,
            columns: scan.columns,
            explain: scan.explain,
            limit: scan.limit.map(|limit| limit.try_into().unwrap_or(u32::MAX)),
            offset: self.offset,
        };
        Ok(session.client.search(request).await?)
    }
}

async fn print(mut rows: Rows, out: &mut Output) -> Result<()> {
    let (mut page, mut page_rows, mut any) = (Vec::new(), 0, false);
    while let Some(batch) = rows.try_next().await? {
        any |= batch.num_rows() > 0;
        page_rows += batch.num_rows();
        page.push(batch);
        if page_rows >= PAGE_ROWS || out.json {
            out.rows(&concat_batches(&rows.schema()?, &std::mem::take(&mut page))?)?;
            page_rows = 0;
        }
        if out.is_closed() {
            return Ok(());
        }
    }
    if page_rows > 0 {
        out.rows(&concat_batches(&rows.schema()?, &page)?)?;
    } else if !any && !out.json {
        note("no rows");
    }
    explain(rows.steps(), out)
}

pub fn explain(steps: &[Step], out: &Output) -> Result<()> {
    if out.json {
        for Step { segment, operation, index, rows_in, rows_out, seconds } in steps {
            note(json!({ "segment": segment, "operation": operation, "index": index, "rows_in": rows_in, "rows_out": rows_out, "seconds": seconds }).to_string());
        }
    } else if !steps.is_empty() {
        let row = |step: &Step| {
            let Step { segment, operation, index, rows_in, rows_out, seconds } = step.clone();
            [segment, operation, index, grouped(rows_in), grouped(rows_out), format!("{:.3}", seconds * 1e3)]
        };
        grid(["segment", "operation", "index", "rows in", "rows out", "ms"], steps.iter().map(row))?
            .lines()
            .for_each(note);
    }
    Ok(())
}
