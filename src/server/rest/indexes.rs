//! Creates, lists and drops indexes. Pennon keeps one kind for vectors, one for text and one for filters.

use lance_namespace::ErrorCode;
use lance_table::system_index::is_system_index;
use serde_json::{Value, json};

use super::options::Options;
use super::{Call, Failure, Outcome, columns, reply};
use crate::error::Error;
use crate::query;
use crate::schema::{Alteration, FieldId, IndexKind, TextOptions};
use crate::segment::Segment;
use crate::server::access::Right;
use crate::table::Reader;

const CODES: (ErrorCode, ErrorCode) = (ErrorCode::TableIndexNotFound, ErrorCode::TableIndexAlreadyExists);
/// These size an index that is trained once. Pennon sizes each of its segments as the table grows.
const SIZING: [&str; 8] = [
    "num_partitions",
    "target_partition_size",
    "num_sub_vectors",
    "num_bits",
    "sample_rate",
    "max_iterations",
    "m",
    "ef_construction",
];

pub(super) struct Index {
    name: String,
    columns: Vec<FieldId>,
    kind: String,
    metric: Option<String>,
}

pub(super) async fn create(call: &mut Call) -> Outcome {
    call.open(Right::Admin).await?;
    let options = &mut call.options;
    let kind = match options.require::<String>("index_type")?.to_ascii_uppercase().as_str() {
        "BTREE" | "BITMAP" => IndexKind::BTree,
        "FTS" | "INVERTED" => IndexKind::Text(text_options(options)?),
        "IVF_FLAT" | "IVF_PQ" | "IVF_SQ" | "IVF_RQ" | "IVF_HNSW_FLAT" | "IVF_HNSW_PQ" | "IVF_HNSW_SQ" => {
            for name in SIZING {
                options.take::<u64>(name)?;
            }
            let metric = options.take::<String>("distance_type")?.or(options.take("metric_type")?);
            IndexKind::Vector(metric.map(|metric| metric.parse()).transpose()?.unwrap_or_default())
        }
        other => return Err(Failure::unsupported(format!("building an index of the type {other}"))),
    };
    let (column, name) = (options.require::<String>("column")?, options.take("name")?);
    // A name that is no plain word comes quoted.
    let column = column.trim_matches('`').to_owned();
    let replace = options.take("replace")?.unwrap_or(call.is_lancedb);
    columns::apply(call, vec![Alteration::CreateIndex { column, kind, name, replace }], CODES).await
}

fn text_options(options: &mut Options) -> Outcome<TextOptions> {
    options.only("block_size", 128)?;
    for unused in ["split_identifiers", "split_on_numerics", "preserve_original", "index_operators"] {
        options.only(unused, false)?;
    }
    Ok(TextOptions {
        base_tokenizer: options.take("base_tokenizer")?,
        language: options.take("language")?,
        with_position: options.take("with_position")?,
        max_token_length: options.take("max_token_length")?,
        lower_case: options.take("lower_case")?,
        stem: options.take("stem")?,
        remove_stop_words: options.take("remove_stop_words")?,
        custom_stop_words: options.take("custom_stop_words")?.unwrap_or_default(),
        ascii_folding: options.take("ascii_folding")?,
        min_ngram_length: options.take("min_ngram_length")?,
        max_ngram_length: options.take("max_ngram_length")?,
        prefix_only: options.take("prefix_only")?,
    })
}

pub(super) async fn drop(call: &mut Call) -> Outcome {
    call.open(Right::Admin).await?;
    let name = call.options.require("index_name")?;
    columns::apply(call, vec![Alteration::DropIndex(name)], CODES).await
}

pub(super) async fn list(call: &mut Call) -> Outcome {
    let reader = call.reader().await?;
    let (indexes, next) = call.options.page_by_name(all(&reader), |index| &index.name)?;
    call.options.finish()?;
    let rows = query::count(reader.view().await?, None, Default::default()).await?;
    let indexes = Vec::from_iter(indexes.iter().map(|index| describe(&reader, index, rows)));
    reply(json!({ "indexes": indexes, "page_token": next }))
}

pub(super) async fn stats(call: &mut Call) -> Outcome {
    let reader = call.reader().await?;
    let name: String = call.options.require("index_name")?;
    call.options.finish()?;
    let missing = || Failure::about(CODES.0, CODES.1)(Error::NotFound(format!("there is no index '{name}'")));
    let index = all(&reader).into_iter().find(|index| index.name == name).ok_or_else(missing)?;
    reply(describe(&reader, &index, query::count(reader.view().await?, None, Default::default()).await?))
}

/// Those that Pennon keeps in every layer, and those of other kinds that stock Lance made.
pub(super) fn all(reader: &Reader) -> Vec<Index> {
    let mut all = Vec::from_iter(reader.schema().indexes().iter().map(|spec| {
        let (kind, metric) = match &spec.kind {
            IndexKind::Vector(metric) => ("IVF_HNSW_SQ", Some(metric.to_string())),
            IndexKind::Text(_) => ("FTS", None),
            IndexKind::BTree => ("BTREE", None),
        };
        Index { name: spec.name.clone(), columns: vec![spec.column], kind: kind.into(), metric }
    }));
    for stored in reader.base().dataset().listed_indexes().iter().filter(|index| !is_system_index(index)) {
        if all.iter().all(|known| known.name != stored.name) {
            let details = stored.index_details.as_ref().and_then(|details| details.type_url.rsplit('.').next());
            let kind = details.and_then(|name| name.strip_suffix("IndexDetails")).filter(|kind| *kind != "Vector");
            let kind = kind.unwrap_or("Unknown").to_owned();
            all.push(Index { name: stored.name.clone(), columns: stored.fields.clone(), kind, metric: None });
        }
    }
    all
}

/// Serves as an entry of the listing and as the statistics, whose fields do not clash.
fn describe(reader: &Reader, index: &Index, rows: usize) -> Value {
    let base = reader.base();
    let segments = Vec::from_iter(base.dataset().listed_indexes().iter().filter(|stored| stored.name == index.name));
    let behind = base.dataset().unindexed(&index.name);
    let unindexed = base.rows().in_fragments(|id| behind.contains(id)).count().min(rows);
    let columns = index.columns.iter().filter_map(|&id| reader.schema().lance().field_path(id).ok());
    json!({
        "index_name": index.name,
        "index_uuid": segments.first().map(|segment| segment.uuid).unwrap_or_default().to_string(),
        "columns": Vec::from_iter(columns),
        "status": if unindexed == 0 { "done" } else { "indexing" },
        "index_type": index.kind,
        "distance_type": index.metric,
        "num_indexed_rows": rows - unindexed,
        "num_unindexed_rows": unindexed,
        "num_indices": segments.len(),
        "num_segments": segments.len(),
        "size_bytes": segments.iter().filter_map(|segment| segment.total_size_bytes()).sum::<u64>(),
    })
}
