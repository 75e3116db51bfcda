//! `flush`, `compact`, `optimize` and `verify`.

use std::time::{Duration, Instant};

use anyhow::Result;
use pennon_client::Stub;
use pennon_client::proto::{JobRequest, JobUpdate, OptimizeRequest, Report};
use serde_json::json;
use tonic::{Status, Streaming};

use super::exit::{Failure, describe};
use super::output::{counted, note, printable, progress, size};
use super::{Session, duration, tables};

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Flush,
    Compact,
    Optimize { older_than: Option<Duration>, retention: Option<Duration> },
    Verify,
}

#[derive(clap::Args)]
pub struct Target {
    /// [default: every table]
    table: Option<String>,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon optimize docs --older-than 0\n  pennon optimize docs --retention 30d")]
pub struct Optimize {
    #[command(flatten)]
    target: Target,
    /// Prune the versions older than this, this once, such as 0, 12h or 7d [default: the table's retention]
    #[arg(long, value_name = "AGE", value_parser = duration, requires = "table")]
    older_than: Option<Duration>,
    /// Keep versions this long from now on
    #[arg(long, value_name = "AGE", value_parser = duration, requires = "table")]
    retention: Option<Duration>,
}

impl Optimize {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        self.target.run(Job::Optimize { older_than: self.older_than, retention: self.retention }, session).await
    }
}

impl Target {
    pub async fn run(self, job: Job, session: &mut Session) -> Result<()> {
        if let Some(table) = self.table {
            return job.run(&table, session).await;
        }
        // One table's trouble must not keep the job from the others.
        let mut outcome = Ok(());
        for table in tables::names(session).await? {
            if let Err(error) = job.run(&table, session).await
                && let Err(earlier) = std::mem::replace(&mut outcome, Err(error.context(table)))
            {
                note(format!("error: {}", describe(&earlier)));
            }
        }
        outcome
    }
}

impl Job {
    async fn run(self, table: &str, session: &mut Session) -> Result<()> {
        let started = Instant::now();
        let report = session.client.repeat(self, |stub, job| job.follow(table, stub)).await?;
        let seconds = started.elapsed().as_secs_f64();

        let mut text =
            format!("{}: {} ({seconds:.2} s)", printable(table), summary(&report).unwrap_or("nothing to do".into()));
        if self == Self::Verify && report.problems.is_empty() {
            text += "\nno problems";
        }
        text.extend(report.problems.iter().map(|problem| format!("\nproblem: {}", printable(problem))));
        let json = json!({
            "table": table,
            "seconds": seconds,
            "rows_flushed": report.rows_flushed,
            "rows_merged": report.rows_merged,
            "rows_rewritten": report.rows_rewritten,
            "rows_checked": report.rows_checked,
            "bytes_written": report.bytes_written,
            "bytes_removed": report.bytes_removed,
            "bytes_checked": report.bytes_checked,
            "versions_removed": report.versions_removed,
            "problems": report.problems,
        });
        session.out.result(text, json)?;
        match report.problems.len() {
            0 => Ok(()),
            problems => Err(Failure(format!("found {}", counted(problems as u64, "problem"))).into()),
        }
    }

    async fn follow(self, name: &str, mut stub: Stub) -> Result<Report, Status> {
        let table = name.to_owned();
        let updates = match self {
            Self::Flush => stub.flush(JobRequest { table }).await,
            Self::Compact => stub.compact(JobRequest { table }).await,
            Self::Verify => stub.verify(JobRequest { table }).await,
            Self::Optimize { older_than, retention } => {
                let [older_than_seconds, retention_seconds] =
                    [older_than, retention].map(|age| age.map(|age| age.as_secs_f64()));
                stub.optimize(OptimizeRequest { table, older_than_seconds, retention_seconds }).await
            }
        };
        follow(name, updates?.into_inner()).await
    }
}

/// Shows a job's progress, and gives its last report.
pub async fn follow(name: &str, mut updates: Streaming<JobUpdate>) -> Result<Report, Status> {
    loop {
        let update =
            updates.message().await?.ok_or_else(|| Status::unavailable("the node stopped before the job was done"))?;
        let report = update.report.unwrap_or_default();
        if update.done {
            return Ok(report);
        }
        progress(format!("{name}: {}… {}", update.stage, summary(&report).unwrap_or_default()));
    }
}

fn summary(report: &Report) -> Option<String> {
    let rows: fn(u64) -> String = |count| counted(count, "row");
    let parts = [
        ("flushed", report.rows_flushed, rows),
        ("merged", report.rows_merged, rows),
        ("rewrote", report.rows_rewritten, rows),
        ("checked", report.rows_checked, rows),
        ("read", report.bytes_checked, size),
        ("wrote", report.bytes_written, size),
        ("pruned", report.versions_removed, |count| counted(count, "version")),
        ("freed", report.bytes_removed, size),
    ];
    let done = parts
        .into_iter()
        .filter(|(_, amount, _)| *amount > 0)
        .map(|(verb, amount, show)| format!("{verb} {}", show(amount)));
    done.reduce(|before, part| format!("{before}, {part}"))
}
