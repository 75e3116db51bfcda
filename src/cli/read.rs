//! `get`, `search`, `scan` and `count`.

use anyhow::{Context, Result, ensure};
use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use futures::TryStreamExt;
use pennon_client::proto::{self, CountRequest, ScanRequest, SearchRequest, Step, TextQuery, VectorQuery};
use pennon_client::{Rows, encode_rows};
use serde_json::json;

use super::Session;
use super::input::{parse_parameter, parse_vector};
use super::output::{Output, grid, grouped, note};

/// Rows are aligned this many at a time, so that a scan of any size can be printed.
const PAGE_ROWS: usize = 1000;

#[derive(clap::Args)]
struct Filter {
    /// Keep the rows that match this SQL predicate
    #[arg(long = "where", value_name = "SQL")]
    sql: Option<String>,
    /// The value of $NAME in the predicate: text, or JSON (5, true, [1, 2]) unless it is compared with a string column
    #[arg(long = "param", value_name = "NAME=VALUE", requires = "sql", value_parser = parameter)]
    parameters: Vec<(String, String)>,
    /// Also show the segments and indexes used, on standard error
    #[arg(long)]
    explain: bool,
}

fn parameter(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.trim_start_matches('$').to_owned(), value.to_owned()))
}

impl Filter {
    async fn message(self, table: &str, session: &Session) -> Result<Option<proto::Filter>> {
        let Some(sql) = self.sql else { return Ok(None) };
        if self.parameters.is_empty() {
            return Ok(Some(proto::Filter { sql, ..Default::default() }));
        }
        let schema = session.schema(table).await?;
        let values =
            self.parameters.iter().map(|(name, text)| (name, parse_parameter(name, text, &sql, schema.arrow())));
        Ok(Some(proto::Filter { parameters: encode_rows(&RecordBatch::try_from_iter(values)?)?, sql }))
    }
}

#[derive(clap::Args)]
struct Columns {
    /// The columns to print [default: all]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    columns: Option<Vec<String>>,
}

impl Columns {
    fn message(self) -> Option<proto::Columns> {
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
}

impl Get {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let keys = session.keys(&self.table, &self.keys).await?;
        print(session.client.get(&self.table, &keys, self.columns.message()).await?, &mut session.out).await
    }
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon scan docs --where 'rank < 10 AND source = $source' --param source=\"Tom's notes.pdf\"
  pennon scan docs --json > docs.jsonl")]
pub struct Scan {
    table: String,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    columns: Columns,
    /// Stop after this many rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Scan {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let (table, explain, limit) = (self.table, self.filter.explain, self.limit);
        let filter = self.filter.message(&table, session).await?;
        let request = ScanRequest { table, filter, columns: self.columns.message(), limit, explain };
        print(session.client.scan(request).await?, &mut session.out).await
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pennon count docs --where \"source LIKE '%.pdf'\"")]
pub struct Count {
    table: String,
    #[command(flatten)]
    filter: Filter,
}

impl Count {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let request = CountRequest {
            explain: self.filter.explain,
            filter: self.filter.message(&self.table, session).await?,
            table: self.table,
        };
        let count = session.client.stub().count(request).await?.into_inner();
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
    table: String,
    /// Rank by BM25, as _score. Words in double quotes are a phrase
    #[arg(long, value_name = "WORDS", allow_hyphen_values = true)]
    text: Option<String>,
    /// Rank by distance, as _distance. With --text, both rankings are fused into _relevance_score
    #[arg(long, value_name = "[X,Y,..]", allow_hyphen_values = true)]
    vector: Option<String>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    columns: Columns,
    /// How many rows to print
    #[arg(long, value_name = "N", default_value_t = 10)]
    limit: u32,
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

impl Search {
    pub async fn run(mut self, session: &mut Session) -> Result<()> {
        // The ranking is added whether or not it is asked for.
        if let Some(names) = &mut self.columns.columns {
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
            explain: self.filter.explain,
            filter: self.filter.message(&self.table, session).await?,
            table: self.table,
            columns: self.columns.message(),
            limit: Some(self.limit),
            offset: self.offset,
        };
        print(session.client.search(request).await?, &mut session.out).await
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

fn explain(steps: &[Step], out: &Output) -> Result<()> {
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
