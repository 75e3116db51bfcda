//! `tables`, `adopt` and `drop`.

use std::sync::Arc;

use anyhow::Result;
use arrow::datatypes::{DataType, Field, Schema};
use pennon_client::decode_schema;
use pennon_client::proto::index::Kind;
use pennon_client::proto::open_table_request::RepeatedKeys;
use pennon_client::proto::{DropTableRequest, ListTablesRequest, OpenTableRequest, TableInfo};
use serde_json::json;

use super::confirm::Confirm;
use super::output::{Output, counted, grid, note, printable, size};
use super::{Session, settings};
use crate::schema::{TableSchema, is_blob};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  pennon tables\n  pennon tables docs")]
pub struct Tables {
    /// Show this table's columns, key and indexes
    table: Option<String>,
}

impl Tables {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        if let Some(table) = self.table {
            return describe(&session.info(&table).await?, &mut session.out);
        }
        for table in names(session).await? {
            session.out.result(printable(&table), json!({ "table": table }))?;
        }
        Ok(())
    }
}

pub async fn names(session: &Session) -> Result<Vec<String>> {
    let listed = session.client.repeat(ListTablesRequest {}, async |mut stub, request| stub.list_tables(request).await);
    let tables = listed.await?.into_inner().tables;
    if tables.is_empty() && !session.out.json {
        note("no tables");
    }
    Ok(tables)
}

/// That of the rows to send, which bring a blob's bytes.
pub fn schema(info: &TableInfo) -> Result<Arc<TableSchema>> {
    let sent = |field: &Arc<Field>| match is_blob(field) {
        true => Arc::new(Field::new(field.name(), DataType::LargeBinary, field.is_nullable())),
        false => field.clone(),
    };
    let columns = Schema::new(Vec::from_iter(decode_schema(&info.schema)?.fields().iter().map(sent)));
    Ok(Arc::new(TableSchema::described(&columns, &info.key)?))
}

pub fn describe(info: &TableInfo, out: &mut Output) -> Result<()> {
    let schema = decode_schema(&info.schema)?;
    let indexes = |field: &Field| {
        let kinds =
            info.indexes.iter().filter(|index| index.column == *field.name()).filter_map(|index| index.kind.as_ref());
        let name = |kind: &Kind| match kind {
            Kind::Vector(vector) => format!("vector:{}", vector.metric),
            Kind::Text(_) => "text".to_owned(),
            Kind::Btree(_) => "btree".to_owned(),
        };
        kinds.map(name).collect::<Vec<_>>()
    };
    let row = |field: &Field| {
        let nulls = if field.is_nullable() { "" } else { " not null" };
        [field.name().clone(), type_name(field) + nulls, indexes(field).join(", ")]
    };
    let column = |field: &Field| json!({ "name": field.name(), "type": type_name(field), "nullable": field.is_nullable(), "indexes": indexes(field) });
    let fields = || schema.fields().iter().map(AsRef::as_ref);
    let key = if info.key.is_empty() { "no key".to_owned() } else { format!("key ({})", info.key.join(", ")) };
    let (phrases, members) = settings::describe(info);
    let title = [vec![key, counted(info.shards.into(), "shard")], phrases].concat().join(", ");
    let title = format!("{}: {title}", info.table);
    let columns: Vec<_> = fields().map(column).collect();
    let mut json = json!({
        "table": info.table, "key": info.key, "shards": info.shards, "shard_by": info.shard_by, "columns": columns,
        "index_names": info.index_names,
    });
    members.into_iter().for_each(|(name, value)| json[name] = value);
    let mut text = format!("{}\n{}", printable(&title), grid(["column", "type", "indexes"], fields().map(row))?);
    if !info.index_names.is_empty() {
        text += &format!("\nindexes by name: {}", printable(&info.index_names.join(", ")));
    }
    out.result(text, json)
}

fn type_name(field: &Field) -> String {
    match field.data_type() {
        _ if is_blob(field) => "Blob".to_owned(),
        _ if lance_arrow::json::JsonEncoding::of_field(field).is_some() => "Json".to_owned(),
        DataType::FixedSizeList(item, width) if item.data_type().is_floating() => {
            format!("Vector({width} x {})", item.data_type())
        }
        other => other.to_string(),
    }
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Repeats {
    Refuse,
    KeepFirst,
    KeepLast,
}

#[derive(clap::Args)]
#[command(after_help = "Example, for the Lance table <store>/docs.lance:\n  pennon adopt docs --key id")]
pub struct Adopt {
    table: String,
    /// The columns that identify a row, if the table's schema declares none
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    key: Vec<String>,
    /// What to do about a key that the table holds more than once
    #[arg(long, value_name = "HOW", default_value = "refuse")]
    repeated_keys: Repeats,
    /// An integer or timestamp column. Of a key's rows, now and later, the one with the greatest value wins
    #[arg(long, value_name = "COLUMN")]
    sequence: Option<String>,
    /// How many shards take writes in parallel, if the table has none yet [default: 1]
    #[arg(long, value_name = "N")]
    shards: Option<u32>,
}

impl Adopt {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        describe(session.client.stub().open_table(self.request()).await?.get_ref(), &mut session.out)
    }

    pub fn request(self) -> OpenTableRequest {
        let repeated_keys = match self.repeated_keys {
            Repeats::Refuse => RepeatedKeys::Refuse,
            Repeats::KeepFirst => RepeatedKeys::KeepFirst,
            Repeats::KeepLast => RepeatedKeys::KeepLast,
        };
        OpenTableRequest {
            table: self.table,
            key: self.key,
            repeated_keys: repeated_keys.into(),
            shards: self.shards,
            sequence: self.sequence.unwrap_or_default(),
        }
    }
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  pennon drop docs --yes")]
pub struct DropTable {
    table: String,
    /// Also delete the files of an external table, which are otherwise kept
    #[arg(long)]
    purge: bool,
    #[command(flatten)]
    confirm: Confirm,
}

impl DropTable {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let name = printable(&self.table).into_owned();
        self.confirm.ask(&format!("Drop the table '{}' for good?", self.table))?;
        let request = DropTableRequest { table: self.table.clone(), purge: self.purge };
        let removed = session.client.live_stub().await?.drop_table(request).await?.into_inner().bytes_removed;
        session.out.result(
            format!("dropped {name}, and removed {}", size(removed)),
            json!({ "table": self.table, "bytes_removed": removed }),
        )
    }
}
