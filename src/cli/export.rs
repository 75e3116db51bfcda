//! `pennon export`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::writer::FileWriter;
use clap::ValueEnum;
use futures::TryStreamExt;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use pennon_client::Rows;
use serde_json::json;

use super::Session;
use super::confirm::Confirm;
use super::exit::Failure;
use super::output::{CsvWriter, Replacement, counted, json_lines, note, printable, progress};
use super::read::{Ranking, Scan, explain};

/// A Parquet row group is held in memory until it is this large.
const ROW_GROUP_BYTES: usize = 64 << 20;

#[derive(ValueEnum, Clone, Copy)]
enum Format {
    Parquet,
    #[value(alias = "feather")]
    Arrow,
    #[value(alias = "ndjson")]
    Jsonl,
    Json,
    Csv,
    Tsv,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon export docs docs.parquet
  pennon export docs recent.csv --where 'rank < 10' --columns id,text
  pennon export docs - --format jsonl --text 'brown fox' --limit 100")]
pub struct Export {
    #[command(flatten)]
    scan: Scan,
    /// It appears once it is whole. `-` is standard output
    file: PathBuf,
    /// [default: by the file's extension]
    #[arg(long)]
    format: Option<Format>,
    /// In CSV, put no apostrophe before text that a spreadsheet would run as a formula
    #[arg(long)]
    verbatim: bool,
    #[command(flatten)]
    confirm: Confirm,
    #[command(flatten)]
    ranking: Ranking,
}

impl Export {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let named = self.file.extension().and_then(|extension| Format::from_str(extension.to_str()?, true).ok());
        let format = self.format.or(named);
        let format = format.context("name the file .parquet, .arrow, .jsonl, .json, .csv or .tsv, or give --format")?;
        let name = self.file.display().to_string();
        if self.file == Path::new("-") {
            let mut rows = self.ranking.rows(self.scan, session).await?;
            let mut pipe = Pipe { is_closed: false };
            let copied = copy(&mut rows, &mut pipe, format, self.verbatim).await;
            return if pipe.is_closed { Ok(()) } else { copied.and_then(|_| explain(rows.steps(), &session.out)) };
        }
        if self.file.exists() {
            ensure!(self.file.is_file(), "{name} is not a file; for standard output, give -");
            self.confirm.ask(&format!("Overwrite {name}?"))?;
        }
        let replacement = Replacement::of(&self.file).context(name.clone())?;
        let mut rows = self.ranking.rows(self.scan, session).await?;
        let count = tokio::select! {
            count = copy(&mut rows, replacement.file(), format, self.verbatim) => count?,
            _ = tokio::signal::ctrl_c() => bail!(Failure("interrupted".into())),
        };
        replacement.finish().map_err(unwritten)?;
        let text = format!("exported {} to {}", counted(count, "row"), printable(&name));
        session.out.result(text, json!({ "rows": count, "file": name }))?;
        explain(rows.steps(), &session.out)
    }
}

async fn copy(rows: &mut Rows, sink: impl Write + Send, format: Format, verbatim: bool) -> Result<u64> {
    let mut next = rows.try_next().await?;
    let mut sink = BufWriter::with_capacity(1 << 20, sink);
    let mut writer = Writer::new(&mut sink, rows.schema()?, format, verbatim).map_err(unwritten)?;
    let mut count = 0;
    while let Some(batch) = next {
        writer.write(&batch).map_err(unwritten)?;
        count += batch.num_rows() as u64;
        progress(counted(count, "row"));
        next = rows.try_next().await?;
    }
    writer.finish().and_then(|()| Ok(sink.flush()?)).map_err(unwritten)?;
    Ok(count)
}

fn unwritten(error: anyhow::Error) -> anyhow::Error {
    error.context(Failure("cannot write the output".into()))
}

type Sink<'a> = &'a mut (dyn Write + Send);

enum Writer<'a> {
    Parquet(Box<ArrowWriter<Sink<'a>>>),
    Arrow(Box<FileWriter<Sink<'a>>>),
    Lines(Sink<'a>),
    /// With what goes before the next row.
    Array(Sink<'a>, &'static str),
    Csv(Box<CsvWriter<Sink<'a>>>),
}

impl<'a> Writer<'a> {
    fn new(sink: Sink<'a>, schema: SchemaRef, format: Format, verbatim: bool) -> Result<Self> {
        Ok(match format {
            Format::Parquet => {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                Self::Parquet(ArrowWriter::try_new(sink, schema, Some(properties))?.into())
            }
            Format::Arrow => Self::Arrow(FileWriter::try_new(sink, &schema)?.into()),
            Format::Jsonl => Self::Lines(sink),
            Format::Json => {
                sink.write_all(b"[")?;
                Self::Array(sink, "\n")
            }
            Format::Csv => Self::Csv(CsvWriter::new(sink, &schema, b',', verbatim)?.into()),
            Format::Tsv => Self::Csv(CsvWriter::new(sink, &schema, b'\t', verbatim)?.into()),
        })
    }

    fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        match self {
            Self::Parquet(writer) => {
                writer.write(rows)?;
                if writer.memory_size() > ROW_GROUP_BYTES {
                    writer.flush()?;
                }
            }
            Self::Arrow(writer) => writer.write(rows)?,
            Self::Lines(sink) => sink.write_all(&json_lines(rows)?)?,
            Self::Array(sink, before) => {
                for line in str::from_utf8(&json_lines(rows)?)?.lines() {
                    write!(sink, "{}{line}", std::mem::replace(before, ",\n"))?;
                }
            }
            Self::Csv(writer) => writer.write(rows)?,
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        match self {
            Self::Parquet(writer) => _ = writer.close()?,
            Self::Arrow(mut writer) => writer.finish()?,
            Self::Lines(_) => {}
            Self::Array(sink, _) => sink.write_all(b"\n]\n")?,
            Self::Csv(mut writer) => {
                writer.flush()?;
                if writer.guarded > 0 {
                    let cells = counted(writer.guarded, "cell");
                    note(format!("put ' before {cells} that a spreadsheet would run as a formula; see --verbatim"));
                }
            }
        }
        Ok(())
    }
}

/// Standard output. It notes that its reader has gone, which each format's writer would report in its own way.
struct Pipe {
    is_closed: bool,
}

impl Pipe {
    fn noted<T>(&mut self, written: io::Result<T>) -> io::Result<T> {
        written.inspect_err(|error| self.is_closed |= error.kind() == ErrorKind::BrokenPipe)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.noted(io::stdout().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.noted(io::stdout().flush())
    }
}
