//! The command line: `serve` runs a node, and the other commands are clients of one.

mod alter;
mod blob;
mod catalog;
mod changes;
mod confirm;
mod connection;
mod create;
mod demo;
mod exit;
mod export;
mod filter;
mod history;
mod input;
mod jobs;
mod output;
mod read;
mod repair;
mod reshard;
mod serve;
mod settings;
mod status;
mod tables;
mod upload;
mod write;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Arg, CommandFactory, FromArgMatches, Parser};
use pennon_client::Client;
use pennon_client::proto::{OpenTableRequest, TableInfo};

use crate::schema::TableSchema;
use jobs::Job;
use output::Output;

const DEFAULT_ADDRESS: &str = "127.0.0.1:7433";

const AFTER_HELP: &str = "\
Examples:
  pennon serve --store ./pennon-data
  pennon create docs --like rows.parquet --key id --vector vector:cosine --text text
  pennon upsert docs rows.parquet
  pennon search docs --text 'brown fox' --where 'rank < 10'

Exit codes:
  0  done
  1  damaged data, or another failure
  2  bad input: fix the command or the file
  3  the node is down or busy: try again
  4  the API key is missing, unknown or not allowed this";

/// A write node for Lance tables: streamed upserts that are durable and searchable at once
#[derive(Parser)]
#[command(name = "pennon", version, after_help = AFTER_HELP)]
struct Arguments {
    #[command(flatten)]
    connection: connection::Connection,
    /// Print JSON, an object on each line
    #[arg(long, global = true, help_heading = "Client options")]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a node
    Serve(Box<serve::Serve>),
    /// Stream rows into a temporary table, search them, kill the node, and check that none is lost
    #[command(after_help = "Example:\n  pennon demo")]
    Demo,
    #[command(flatten)]
    Client(Box<ClientCommand>),
}

#[derive(clap::Subcommand)]
enum ClientCommand {
    /// Create a table with the columns of a file
    Create(create::Create),
    /// Start serving a Lance table that is already in the store
    Adopt(tables::Adopt),
    /// Serve a Lance table where it lies, outside the node's store
    #[command(after_help = "Example:\n  pennon register docs s3://archive/docs.lance --key id")]
    Register(catalog::Register),
    /// Stop serving a table, and keep its files
    Deregister(catalog::Deregister),
    /// Show where a table's files are
    Locate(catalog::Locate),
    /// Create, show or drop a namespace of tables
    Namespace(catalog::Namespace),
    /// Change a table's feed and write settings
    Configure(settings::Configure),
    /// Add, rename or drop columns, and create or drop indexes
    Alter(alter::Alter),
    /// Insert rows from files, replacing those with the same key
    Upsert(write::Upsert),
    /// Set some columns of existing rows, from files
    Patch(write::Patch),
    /// Upsert rows from files, and delete the other rows that match a filter
    Replace(write::Replace),
    /// Delete rows by key or by filter
    Delete(write::Delete),
    /// Fill the nulls of one column from files, and write only that column
    Backfill(alter::Backfill),
    /// Store a file in a row's blob column
    PutBlob(blob::PutBlob),
    /// Write a blob, or a range of it, to standard output
    GetBlob(blob::GetBlob),
    /// Print rows by key
    Get(read::Get),
    /// Print the best rows for a vector, some words, or both
    Search(read::Search),
    /// Print the rows that match a filter
    Scan(read::Scan),
    /// Count the rows that match a filter
    Count(read::Count),
    /// Write a table, a filter's rows or a search's to a file
    Export(export::Export),
    /// Print a table's inserts, updates and deletes
    Changes(changes::Changes),
    /// List a table's versions, with their tags
    Versions(history::Versions),
    /// Name a version, and keep it from cleanup
    Tag(history::Tag),
    /// Make a table what it was at a version or a tag
    Restore(history::Restore),
    /// Change the number of a table's shards
    Reshard(reshard::Reshard),
    /// List the tables, or describe one
    Tables(tables::Tables),
    /// Show the node's memory, and where each table's rows are
    Status(status::Status),
    /// Write the memtables out as generations
    #[command(after_help = "Example:\n  pennon flush docs")]
    Flush(jobs::Target),
    /// Flush, then merge the generations into the base table, where stock Lance sees them
    #[command(after_help = "Example:\n  pennon compact docs")]
    Compact(jobs::Target),
    /// Compact, then rewrite small fragments and indexes, and prune old versions
    Optimize(jobs::Optimize),
    /// Check checksums, key uniqueness and index coverage. Changes nothing
    #[command(after_help = "Example:\n  pennon verify docs")]
    Verify(jobs::Target),
    /// Set damaged files aside, rebuild what can be rebuilt, and say what was lost
    Repair(repair::Repair),
    /// Delete a table
    Drop(tables::DropTable),
}

pub fn main() -> ExitCode {
    let Arguments { connection, json, command } = arguments();
    let is_client = matches!(command, Command::Client(_));
    if is_client {
        forgo_huge_pages();
    }
    let runtime = crate::runtime::threads("serving").build().expect("the process can start threads");
    let outcome = runtime.block_on(async {
        let out = Output::new(json);
        match command {
            Command::Serve(serve) => serve.run().await,
            Command::Demo => demo::run(out).await,
            Command::Client(command) => command.run(&mut Session { client: connection.open().await?, out }).await,
        }
    });
    // A thread may still be waiting for standard input.
    runtime.shutdown_background();
    outcome.map_or_else(|error| exit::report(&error, is_client), |()| ExitCode::SUCCESS)
}

/// Nearly every command takes a table, and it is explained here once.
fn arguments() -> Arguments {
    let explain = |argument: Arg| {
        if argument.get_id() == "table" && argument.get_help().is_none() {
            argument.help("A name such as docs, or team/docs in a namespace")
        } else {
            argument
        }
    };
    let matches = Arguments::command().mut_subcommands(|command| command.mut_args(explain)).get_matches();
    Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// A client touches little of each, and clearing them can take longer than all the rest of a `get`.
fn forgo_huge_pages() {
    #[cfg(target_os = "linux")]
    // SAFETY: the call takes no pointer, and changes only how this process's memory is backed.
    unsafe {
        libc::prctl(libc::PR_SET_THP_DISABLE, 1_usize, 0_usize, 0_usize, 0_usize);
    }
}

/// What a client command works with.
struct Session {
    client: Client,
    out: Output,
}

impl Session {
    async fn info(&self, table: &str) -> Result<TableInfo> {
        let request = OpenTableRequest { table: table.to_owned(), ..Default::default() };
        Ok(self.client.repeat(request, async |mut stub, request| stub.open_table(request).await).await?.into_inner())
    }

    async fn schema(&self, table: &str) -> Result<Arc<TableSchema>> {
        tables::schema(&self.info(table).await?)
    }
}

impl ClientCommand {
    async fn run(self, session: &mut Session) -> Result<()> {
        match self {
            Self::Create(command) => command.run(session).await,
            Self::Adopt(command) => command.run(session).await,
            Self::Register(command) => command.run(session).await,
            Self::Deregister(command) => command.run(session).await,
            Self::Locate(command) => command.run(session).await,
            Self::Namespace(command) => command.run(session).await,
            Self::Upsert(command) => command.run(session).await,
            Self::Configure(command) => command.run(session).await,
            Self::Patch(command) => command.run(session).await,
            Self::Replace(command) => command.run(session).await,
            Self::Export(command) => command.run(session).await,
            Self::Changes(command) => command.run(session).await,
            Self::Delete(command) => command.run(session).await,
            Self::Alter(command) => command.run(session).await,
            Self::Backfill(command) => command.run(session).await,
            Self::PutBlob(command) => command.run(session).await,
            Self::GetBlob(command) => command.run(session).await,
            Self::Versions(command) => command.run(session).await,
            Self::Tag(command) => command.run(session).await,
            Self::Reshard(command) => command.run(session).await,
            Self::Restore(command) => command.run(session).await,
            Self::Get(command) => command.run(session).await,
            Self::Search(command) => command.run(session).await,
            Self::Scan(command) => command.run(session).await,
            Self::Count(command) => command.run(session).await,
            Self::Tables(command) => command.run(session).await,
            Self::Status(command) => command.run(session).await,
            Self::Flush(target) => target.run(Job::Flush, session).await,
            Self::Compact(target) => target.run(Job::Compact, session).await,
            Self::Optimize(command) => command.run(session).await,
            Self::Verify(target) => target.run(Job::Verify, session).await,
            Self::Repair(command) => command.run(session).await,
            Self::Drop(command) => command.run(session).await,
        }
    }
}

/// Seconds, or a number and a unit.
fn duration(text: &str) -> Result<Duration> {
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86_400.0), ("w", 604_800.0), ("", 1.0)];
    let parse = |(unit, seconds)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * seconds);
    let seconds = units.into_iter().find_map(parse).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.context("expected a time such as 0, 90s, 30m, 12h or 7d")
}
