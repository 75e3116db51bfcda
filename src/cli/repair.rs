//! `pennon repair`.

use anyhow::Result;
use pennon_client::proto::JobRequest;
use serde_json::json;

use super::Session;
use super::confirm::Confirm;
use super::jobs::follow;
use super::output::{counted, printable};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon verify docs\n  pennon repair docs")]
pub struct Repair {
    table: String,
    #[command(flatten)]
    confirm: Confirm,
}

impl Repair {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let table = self.table;
        self.confirm.ask(&format!("Repair '{table}', and give up any rows that only damaged files hold?"))?;
        let updates = session.client.stub().repair(JobRequest { table: table.clone() }).await?;
        let report = follow(&table, updates.into_inner()).await?;

        let mut text = match report.problems.len() {
            0 => format!("{}: no damage", printable(&table)),
            problems => format!("{}: found {}", printable(&table), counted(problems as u64, "problem")),
        };
        for (label, lines) in [("problem", &report.problems), ("repaired", &report.repairs), ("lost", &report.losses)] {
            text.extend(lines.iter().map(|line| format!("\n{label}: {}", printable(line))));
        }
        if !report.problems.is_empty() && report.losses.is_empty() {
            text += "\nnothing was lost";
        }
        if !report.set_aside.is_empty() {
            text += &format!("\nthe damaged objects are kept in {}", printable(&report.set_aside));
        }
        let json = json!({
            "table": table,
            "problems": report.problems,
            "repairs": report.repairs,
            "losses": report.losses,
            "rows_lost": report.rows_lost,
            "set_aside": report.set_aside,
        });
        session.out.result(text, json)
    }
}
