//! `--where` and its parameters.

use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use pennon_client::proto;

use super::Session;
use super::input::parse_parameter;

#[derive(clap::Args)]
pub struct Filter {
    /// Only the rows that match this SQL predicate
    #[arg(long = "where", value_name = "SQL")]
    sql: Option<String>,
    /// The value of $NAME in the predicate: text, or JSON (5, true, [1, 2]) unless it is compared with a string column
    #[arg(long = "param", value_name = "NAME=VALUE", requires = "sql", value_parser = parameter)]
    parameters: Vec<(String, String)>,
}

fn parameter(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("expected NAME=VALUE")?;
    Ok((name.trim_start_matches('$').to_owned(), value.to_owned()))
}

impl Filter {
    pub async fn message(&self, table: &str, session: &Session) -> Result<Option<proto::Filter>> {
        let Some(sql) = self.sql.as_deref() else { return Ok(None) };
        if self.parameters.is_empty() {
            return Ok(Some(sql.into()));
        }
        let schema = session.schema(table).await?;
        let values =
            self.parameters.iter().map(|(name, text)| (name, parse_parameter(name, text, sql, schema.arrow())));
        Ok(Some(proto::Filter::with_parameters(sql, &RecordBatch::try_from_iter(values)?)?))
    }
}
