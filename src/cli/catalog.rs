//! `register`, `deregister`, `locate` and `namespace`, and the options that place a table.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use pennon_client::proto::{
    self, CreateNamespaceRequest, DropNamespaceRequest, NamespaceInfo, NamespaceRequest, RegisterTableRequest,
    TableEntry, TableRequest,
};
use serde_json::json;

use super::Session;
use super::confirm::Confirm;
use super::output::{Output, printable};
use super::tables::{self, Adopt};

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum Mode {
    Create,
    ExistOk,
    Overwrite,
}

impl From<Mode> for i32 {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Create => proto::Mode::Create.into(),
            Mode::ExistOk => proto::Mode::ExistOk.into(),
            Mode::Overwrite => proto::Mode::Overwrite.into(),
        }
    }
}

#[derive(clap::Args)]
pub struct Placing {
    /// What to do if the name is taken
    #[arg(long, default_value = "create")]
    pub mode: Mode,
    /// How to reach the location. Write a secret as env:PENNON_SECRET_NAME, a variable of the node's
    #[arg(long, value_name = "KEY=VALUE")]
    storage_option: Vec<String>,
    /// Keep this with the table's name
    #[arg(long, value_name = "KEY=VALUE")]
    property: Vec<String>,
    #[command(flatten)]
    confirm: Confirm,
}

impl Placing {
    pub fn confirm(&self, table: &str) -> Result<()> {
        match self.mode {
            Mode::Overwrite => self.confirm.ask(&format!("Drop the table '{table}' for good, if it exists?")),
            Mode::Create | Mode::ExistOk => Ok(()),
        }
    }

    pub fn at(&self, location: Option<String>) -> Result<Option<proto::Placement>> {
        let (storage_options, properties) = (pairs(&self.storage_option)?, pairs(&self.property)?);
        Ok(Some(proto::Placement { location: location.unwrap_or_default(), storage_options, properties }))
    }
}

/// The error quotes no argument, since one may be a stray secret.
fn pairs(arguments: &[String]) -> Result<HashMap<String, String>> {
    let split = |argument: &String| argument.split_once('=').map(|(key, value)| (key.into(), value.into()));
    arguments.iter().map(split).collect::<Option<_>>().context("storage options and properties are written KEY=VALUE")
}

#[derive(clap::Args)]
pub struct Register {
    #[command(flatten)]
    adopt: Adopt,
    /// The table's folder as the node reaches it: a URL, an absolute path, or a path in the node's store
    location: String,
    #[command(flatten)]
    placing: Placing,
}

impl Register {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let adoption = self.adopt.request();
        self.placing.confirm(&adoption.table)?;
        let request = RegisterTableRequest {
            table: adoption.table.clone(),
            placement: self.placing.at(Some(self.location))?,
            mode: self.placing.mode.into(),
            adoption: Some(adoption),
        };
        tables::describe(session.client.stub().register_table(request).await?.get_ref(), &mut session.out)
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pennon deregister docs")]
pub struct Deregister {
    table: String,
}

impl Deregister {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let entry = session.client.stub().deregister_table(TableRequest { table: self.table }).await?.into_inner();
        let text = format!("deregistered {}; its files stay at {}", entry.table, entry.location);
        session.out.result(printable(&text), entry_json(&entry))
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pennon locate docs")]
pub struct Locate {
    table: String,
}

impl Locate {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let entry = session.client.stub().describe_table(TableRequest { table: self.table }).await?.into_inner();
        session.out.result(printable(&entry.location), entry_json(&entry))
    }
}

fn entry_json(entry: &TableEntry) -> serde_json::Value {
    let TableEntry { table, location, external, storage_options, properties } = entry;
    json!({
        "table": table, "location": location, "external": external,
        "storage_options": storage_options, "properties": properties,
    })
}

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon namespace create team\n  pennon namespace show team")]
pub struct Namespace {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a namespace, whose tables are then named NAME/TABLE
    #[command(after_help = "Example:\n  pennon namespace create team --property owner=search")]
    Create {
        name: String,
        /// What to do if it exists. Only an empty one can be overwritten
        #[arg(long, default_value = "create")]
        mode: Mode,
        /// Keep this with the namespace
        #[arg(long, value_name = "KEY=VALUE")]
        property: Vec<String>,
    },
    /// List a namespace's properties, namespaces and tables
    #[command(after_help = "Example:\n  pennon namespace show team")]
    Show {
        /// [default: the root]
        name: Option<String>,
    },
    /// Drop a namespace
    #[command(after_help = "Example:\n  pennon namespace drop team --cascade")]
    Drop {
        name: String,
        /// Also drop its tables and namespaces. External tables keep their files
        #[arg(long)]
        cascade: bool,
        #[command(flatten)]
        confirm: Confirm,
    },
}

impl Namespace {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let mut stub = session.client.stub();
        match self.action {
            Action::Create { name, mode, property } => {
                let request =
                    CreateNamespaceRequest { namespace: name, mode: mode.into(), properties: pairs(&property)? };
                show(stub.create_namespace(request).await?.get_ref(), &mut session.out)
            }
            Action::Show { name } => {
                let request = NamespaceRequest { namespace: name.unwrap_or_default() };
                show(stub.describe_namespace(request).await?.get_ref(), &mut session.out)
            }
            Action::Drop { name, cascade, confirm } => {
                if cascade {
                    confirm.ask(&format!("Drop the namespace '{}' and every table in it?", printable(&name)))?;
                }
                stub.drop_namespace(DropNamespaceRequest { namespace: name.clone(), cascade }).await?;
                session.out.result(format!("dropped {}", printable(&name)), json!({ "namespace": name }))
            }
        }
    }
}

fn show(info: &NamespaceInfo, out: &mut Output) -> Result<()> {
    let NamespaceInfo { namespace, properties, namespaces, tables } = info;
    let mut lines = vec![format!("{namespace}/")];
    lines.extend(BTreeMap::from_iter(properties).iter().map(|(key, value)| format!("  {key} = {value}")));
    lines.extend(namespaces.iter().map(|name| format!("  {name}/")));
    lines.extend(tables.iter().map(|name| format!("  {name}")));
    out.result(
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"),
        json!({ "namespace": namespace, "properties": properties, "namespaces": namespaces, "tables": tables }),
    )
}
