//! `pennon create`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::{DataType, Field, Schema};
use pennon_client::encode_schema;
use pennon_client::proto::index::Kind;
use pennon_client::proto::{BTreeIndex, CreateTableRequest, Index, TextIndex, VectorIndex};

use super::catalog::Placing;
use super::input::{self, Encoded, Sampled, Source};
use super::output::note;
use super::settings::Settings;
use super::{Session, tables};

/// A shorter list of floats may be a point on a map, and must not lose its precision.
const MIN_EVIDENT_WIDTH: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon create docs --like rows.parquet --key id --vector vector:cosine --text text --btree rank
  pennon create chunks --like rows.csv --key source,chunk --shards 4 --text body:language=French
  pennon create orders --like exports/ --key id --sequence lsn --feed 24h

The table starts empty. Load the file with `pennon upsert`.")]
pub struct Create {
    table: String,
    /// Take the columns from this Parquet, Arrow, JSON or CSV file, or a folder of them. `-` is standard input
    #[arg(long, value_name = "FILE")]
    like: PathBuf,
    /// The columns that identify a row. With none, rows are only added, or deleted by filter
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    key: Vec<String>,
    /// An integer or timestamp column. Of a key's rows the one with the greatest value wins, not the last to arrive
    #[arg(long, value_name = "COLUMN")]
    sequence: Option<String>,
    /// How many shards take writes in parallel [default: 1]
    #[arg(long, value_name = "N")]
    shards: Option<u32>,
    /// The key column that picks a row's shard [default: the first]
    #[arg(long, value_name = "COLUMN")]
    shard_by: Option<String>,
    #[command(flatten)]
    indexes: Indexes,
    /// Put the table in this folder or at this URL. A drop then keeps its files
    #[arg(long)]
    location: Option<String>,
    #[command(flatten)]
    placing: Placing,
    #[command(flatten)]
    encoded: Encoded,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Args)]
pub struct Indexes {
    /// Index a vector column, for the metric l2 (the default), cosine or dot
    #[arg(long, value_name = "COLUMN[:METRIC]", value_parser = vector_index)]
    vector: Vec<Index>,
    /// Index a column's words. The options are those of Lance's tokenizer, such as stem=false
    #[arg(long, value_name = "COLUMN[:OPTION=VALUE,..]", value_parser = text_index)]
    text: Vec<Index>,
    /// Index a column for filters
    #[arg(long, value_name = "COLUMN", value_delimiter = ',')]
    btree: Vec<String>,
}

impl Indexes {
    pub fn messages(self) -> Vec<Index> {
        let btrees = self.btree.into_iter().map(|column| Index { column, kind: Some(Kind::Btree(BTreeIndex {})) });
        self.vector.into_iter().chain(self.text).chain(btrees).collect()
    }
}

impl Create {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let indexes = self.indexes.messages();
        let named: Vec<_> = indexes.iter().map(|index| index.column.clone()).chain(self.sequence.clone()).collect();
        let columns = input::sample(&Source::find(&[self.like])?, &self.key, &named, self.encoded)?;
        let fields = columns.into_iter().map(|column| field(column, &indexes)).collect::<Result<Vec<_>>>()?;
        let request = CreateTableRequest {
            table: self.table,
            mode: self.placing.mode.into(),
            placement: self.placing.at(self.location)?,
            schema: encode_schema(&Schema::new(fields))?,
            key: self.key,
            shards: self.shards,
            shard_by: self.shard_by.unwrap_or_default(),
            indexes,
            sequence: self.sequence.unwrap_or_default(),
            settings: self.settings.message(),
            trial: None,
        };
        self.placing.confirm(&request.table)?;
        let info = session.client.stub().create_table(request).await?.into_inner();
        if info.key.is_empty() {
            note("With no --key, an upsert only adds rows, and never replaces one.");
        }
        tables::describe(&info, &mut session.out)
    }
}

/// Makes vectors of the lists that are indexed as such, or evidently are.
fn field(Sampled { field, width }: Sampled, indexes: &[Index]) -> Result<Field> {
    let field = field.clone().with_name(input::storable(field.name()));
    let asked =
        indexes.iter().any(|index| index.column == *field.name() && matches!(index.kind, Some(Kind::Vector(_))));
    let item = match field.data_type() {
        DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) => item.data_type(),
        // A column with no values yet would be useless as such.
        DataType::Null => return Ok(field.with_data_type(DataType::Utf8)),
        _ if asked => {
            bail!("column '{}' cannot be a vector: not all its values are lists, as [0.1, 0.2] is", field.name())
        }
        _ => return Ok(field),
    };
    let width = width.filter(|&width| width > 0);
    ensure!(
        width.is_some() || !asked,
        "column '{}' cannot be a vector: its lists are empty or differ in length",
        field.name()
    );
    // A short form counts only as a word, or `member_scores` would be rounded to float32.
    let named_so = field.name().to_lowercase().split(|letter: char| !letter.is_alphabetic()).any(|word| {
        ["vec", "vecs", "emb", "embs"].contains(&word) || word.contains("vector") || word.contains("embed")
    });
    let evident = |width| item.is_floating() && (width >= MIN_EVIDENT_WIDTH || named_so);
    Ok(match width.filter(|&width| asked && item.is_numeric() || evident(width)) {
        Some(width) => {
            let item = if *item == DataType::Float16 { DataType::Float16 } else { DataType::Float32 };
            field.with_data_type(DataType::new_fixed_size_list(item, width.try_into()?, true))
        }
        None => field,
    })
}

fn vector_index(text: &str) -> Result<Index> {
    let (column, metric) = text.rsplit_once(':').unwrap_or((text, "l2"));
    let metric = metric.parse::<crate::schema::Metric>()?.to_string();
    Ok(Index { column: column.to_owned(), kind: Some(Kind::Vector(VectorIndex { metric })) })
}

fn text_index(text: &str) -> Result<Index> {
    let (column, options) = text.rsplit_once(':').unwrap_or((text, ""));
    let mut index = TextIndex::default();
    for option in options.split(',').filter(|option| !option.is_empty()) {
        let (name, value) =
            option.split_once('=').with_context(|| format!("expected OPTION=VALUE, found '{option}'"))?;
        let flag = || value.parse().map(Some).with_context(|| format!("{name} is true or false"));
        let number = || value.parse().map(Some).with_context(|| format!("{name} is a number"));
        match name {
            "base_tokenizer" => index.base_tokenizer = Some(value.to_owned()),
            "language" => index.language = Some(value.to_owned()),
            "with_position" => index.with_position = flag()?,
            "max_token_length" => index.max_token_length = number()?,
            "lower_case" => index.lower_case = flag()?,
            "stem" => index.stem = flag()?,
            "remove_stop_words" => index.remove_stop_words = flag()?,
            "custom_stop_words" => index.custom_stop_words.extend(value.split_whitespace().map(str::to_owned)),
            "ascii_folding" => index.ascii_folding = flag()?,
            "min_ngram_length" => index.min_ngram_length = number()?,
            "max_ngram_length" => index.max_ngram_length = number()?,
            "prefix_only" => index.prefix_only = flag()?,
            _ => bail!(
                "there is no option '{name}'; there are base_tokenizer, language, with_position, max_token_length, \
                 lower_case, stem, remove_stop_words, custom_stop_words, ascii_folding, min_ngram_length, \
                 max_ngram_length and prefix_only"
            ),
        }
    }
    Ok(Index { column: column.to_owned(), kind: Some(Kind::Text(index)) })
}
