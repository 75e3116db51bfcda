//! Between the messages of `proto/` and the engine's types.

use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::datatypes::Schema;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use lance_arrow::json::lance_json_to_arrow_json;
use pennon_client::proto::{self, index::Kind, open_table_request::RepeatedKeys};
use tonic::Status;

use super::limits;
use crate::error::{Error, Result};
use crate::format::ipc;
use crate::maintenance::{Adoption, Keep, Report};
use crate::query::filter::Filter;
use crate::query::text::TextQuery;
use crate::query::vector::VectorQuery;
use crate::query::{Search, Trace};
use crate::schema::{FieldId, IndexKind, TableSchema, TextOptions};
use crate::shard::ShardStatus;
use crate::table::{Definition, Reader, StreamOptions, Table, TableStatus};

const DEFAULT_LIMIT: u32 = 10;
/// gRPC carries an error's message in a header, and clients refuse large headers.
const MAX_MESSAGE_BYTES: usize = 2000;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let mut message = error.to_string();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        match error {
            Error::Invalid(_) => Self::invalid_argument(message),
            Error::TooLarge(_) | Error::Expired(_) => Self::out_of_range(message),
            Error::NotFound(_) => Self::not_found(message),
            Error::AlreadyExists(_) => Self::already_exists(message),
            Error::Denied(_) => Self::permission_denied(message),
            Error::Unavailable(_) => Self::unavailable(message),
            Error::Moved(_) => {
                let mut status = Self::unavailable(message);
                status.metadata_mut().insert(super::gate::MOVED, tonic::metadata::MetadataValue::from_static("1"));
                status
            }
            // The cluster's map says who is to have the shard.
            Error::Fenced { by_pennon: true, .. } => Self::unavailable(message),
            Error::Fenced { .. } => Self::failed_precondition(message),
            Error::Damaged { .. } => Self::data_loss(message),
            Error::Internal(_) => {
                tracing::error!("{error}");
                Self::internal(message)
            }
        }
    }
}

/// All rows of an Arrow IPC stream, as one batch.
pub(super) fn batch(bytes: Bytes) -> Result<RecordBatch> {
    let mut stream = ipc::read(bytes, limits::REQUEST)?;
    if !stream.trailer.is_empty() {
        return Err(Error::invalid("more bytes follow the end of the Arrow IPC stream"));
    }
    if stream.batches.len() == 1 {
        return Ok(stream.batches.remove(0));
    }
    concat_batches(&stream.schema, &stream.batches).map_err(Error::invalid)
}

/// Lance stores JSON in a binary form of its own. Callers see it as text.
pub(super) fn shown(stored: &Schema) -> Schema {
    let fields: Vec<_> = stored.fields().iter().map(|field| lance_json_to_arrow_json(field)).collect();
    Schema::new_with_metadata(fields, stored.metadata.clone())
}

/// A string field that may be left out.
pub(super) fn given(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

pub(super) fn duration(seconds: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| Error::Invalid(format!("{seconds} seconds is not a length of time")))
}

/// The two types have the same fields.
macro_rules! text_options {
    ($from:expr => $($to:ident)::+) => {
        text_options!($from => $($to)::+ {
            base_tokenizer, language, with_position, max_token_length, lower_case, stem, remove_stop_words,
            custom_stop_words, ascii_folding, min_ngram_length, max_ngram_length, prefix_only
        })
    };
    ($from:expr => $($to:ident)::+ { $($field:ident),* }) => { $($to)::+ { $($field: $from.$field),* } };
}

pub(super) fn index(index: proto::Index) -> Result<(String, IndexKind)> {
    let kind = match index.kind {
        Some(Kind::Vector(vector)) => {
            IndexKind::Vector(given(vector.metric).map(|metric| metric.parse()).transpose()?.unwrap_or_default())
        }
        Some(Kind::Text(text)) => IndexKind::Text(text_options!(text => TextOptions)),
        Some(Kind::Btree(_)) => IndexKind::BTree,
        None => return Err(Error::Invalid(format!("the index on column '{}' has no kind", index.column))),
    };
    Ok((index.column, kind))
}

pub(super) fn definition(request: proto::CreateTableRequest) -> Result<Definition> {
    Ok(Definition {
        columns: ipc::read(request.schema, limits::REQUEST)?.schema,
        key: request.key,
        indexes: request.indexes.into_iter().map(index).collect::<Result<_>>()?,
        shards: request.shards.unwrap_or(1),
        shard_by: given(request.shard_by),
        sequence: given(request.sequence),
        options: stream_options(request.settings.unwrap_or_default())?,
    })
}

pub(super) fn stream_options(settings: proto::StreamSettings) -> Result<StreamOptions> {
    Ok(StreamOptions {
        wal_gap: settings.wal_gap_seconds.map(duration).transpose()?,
        deleted_keys: settings.deleted_keys_seconds.map(duration).transpose()?,
        feed: settings.feed_seconds.map(duration).transpose()?,
        feed_previous: settings.feed_previous.map(|columns| columns.names),
    })
}

pub(super) fn adoption(request: &proto::OpenTableRequest) -> Adoption {
    let repeated_keys = match request.repeated_keys() {
        RepeatedKeys::Refuse => None,
        RepeatedKeys::KeepFirst => Some(Keep::First),
        RepeatedKeys::KeepLast => Some(Keep::Last),
    };
    let sequence = given(request.sequence.clone());
    Adoption { key: request.key.clone(), repeated_keys, shards: request.shards, sequence }
}

pub(super) fn schema_message(schema: &TableSchema) -> Result<Bytes> {
    Ok(StreamWriter::try_new(Vec::new(), &shown(schema.arrow()))?.into_inner()?.into())
}

pub(super) fn table_info(table: &Table) -> Result<proto::TableInfo> {
    let schema = table.schema();
    let name = |column: FieldId| schema.field(column).name().clone();
    let indexes = schema.indexes().iter().map(|spec| proto::Index {
        column: name(spec.column),
        kind: Some(match spec.kind.clone() {
            IndexKind::Vector(metric) => Kind::Vector(proto::VectorIndex { metric: metric.to_string() }),
            IndexKind::Text(options) => Kind::Text(text_options!(options => proto::TextIndex)),
            IndexKind::BTree => Kind::Btree(proto::BTreeIndex {}),
        }),
    });
    let streams = table.streams();
    let previous = streams.feed.iter().flat_map(|feed| &feed.previous).filter(|id| schema.columns().contains(id));
    let settings = proto::StreamSettings {
        wal_gap_seconds: Some(streams.wal_gap.as_secs_f64()),
        deleted_keys_seconds: Some(streams.deleted_keys.as_secs_f64()),
        feed_seconds: Some(streams.feed.as_ref().map_or(0.0, |feed| feed.retention.as_secs_f64())),
        feed_previous: Some(proto::Columns { names: previous.copied().map(name).collect() }),
    };
    Ok(proto::TableInfo {
        table: table.name().to_owned(),
        schema: schema_message(schema)?,
        key: schema.key().iter().copied().map(name).collect(),
        shards: table.shards().count() as u32,
        indexes: indexes.collect(),
        index_names: table.index_names(),
        shard_by: table.shard_column().map(name).unwrap_or_default(),
        sequence: streams.sequence.map(name).unwrap_or_default(),
        settings: Some(settings),
        is_new: false,
    })
}

pub(super) fn columns(table: &Reader, columns: Option<proto::Columns>) -> Result<Vec<FieldId>> {
    table.columns(columns.as_ref().map(|columns| &columns.names[..]))
}

pub(super) fn filter(table: &Reader, filter: Option<proto::Filter>) -> Result<Option<Filter>> {
    filter.map(|filter| predicate(table.schema(), filter)).transpose()
}

pub(super) fn predicate(schema: &TableSchema, filter: proto::Filter) -> Result<Filter> {
    let parameters = Some(filter.parameters).filter(|bytes| !bytes.is_empty()).map(batch).transpose()?;
    Filter::parse(schema, &filter.sql, parameters.as_ref())
}

pub(super) fn search(table: &Reader, mut request: proto::SearchRequest) -> Result<Search> {
    // Stock Lance has its users name the ranking's column, which a search here always adds.
    let ranking = match (&request.vector, &request.text) {
        (Some(_), Some(_)) => "_relevance_score",
        (Some(_), None) => "_distance",
        (None, _) => "_score",
    };
    if let Some(columns) = &mut request.columns {
        columns.names.retain(|name| name != ranking);
    }
    let vector = |query: proto::VectorQuery| {
        Ok::<_, Error>(VectorQuery {
            values: query.values,
            column: given(query.column),
            metric: given(query.metric).map(|metric| metric.parse()).transpose()?,
            ef: query.ef.map(|ef| ef as usize),
            exact: query.exact,
            min_distance: query.min_distance,
            max_distance: query.max_distance,
        })
    };
    Ok(Search {
        vector: request.vector.map(vector).transpose()?,
        text: request.text.map(|text| TextQuery {
            query: text.query,
            columns: text.columns,
            all_words: text.all_words,
        }),
        filter: filter(table, request.filter)?,
        columns: columns(table, request.columns)?,
        limit: request.limit.unwrap_or(DEFAULT_LIMIT) as usize,
        offset: request.offset as usize,
    })
}

pub(super) fn steps(trace: &Trace) -> Vec<proto::Step> {
    let steps = trace.take().into_iter().map(|step| proto::Step {
        segment: step.segment,
        operation: step.operation.into_owned(),
        index: step.index,
        rows_in: step.rows_in as u64,
        rows_out: step.rows_out as u64,
        seconds: step.time.as_secs_f64(),
    });
    steps.collect()
}

pub(super) fn report(report: Report) -> proto::Report {
    proto::Report {
        rows_flushed: report.rows_flushed,
        rows_merged: report.rows_merged,
        rows_rewritten: report.rows_rewritten,
        rows_checked: report.rows_checked,
        bytes_written: report.bytes_written,
        bytes_removed: report.bytes_removed,
        bytes_checked: report.bytes_checked,
        versions_removed: report.versions_removed,
        problems: report.problems,
        repairs: report.repairs,
        losses: report.losses,
        rows_lost: report.rows_lost,
        set_aside: report.set_aside,
    }
}

pub(super) fn table_status(name: &str, here: &str, status: TableStatus) -> proto::TableStatus {
    let shard = |shard: ShardStatus| proto::ShardStatus {
        id: shard.id.to_string(),
        epoch: shard.epoch,
        wal_position: shard.wal_position,
        memtable_rows: shard.memtable_rows,
        memtable_bytes: shard.memtable_bytes,
        unlinked_rows: shard.unlinked_rows,
        generations: shard.generations,
        generation_rows: shard.generation_rows,
        replayed_rows: shard.replayed_rows,
        node: shard.node.unwrap_or_else(|| here.to_owned()),
    };
    proto::TableStatus {
        table: name.to_owned(),
        rows: status.rows,
        ingest_rows_per_second: status.shards.iter().map(|shard| shard.rows_per_second).sum(),
        merge_lag_seconds: status.merge_lag().as_secs_f64(),
        replica_lag_seconds: status.replica_lag.map(|lag| lag.as_secs_f64()),
        shards: status.shards.into_iter().map(shard).collect(),
        base_version: status.base_version,
        base_rows: status.base_rows,
        base_fragments: status.base_fragments,
        disk_bytes: Default::default(),
        error: status.error.map(|error| error.to_string()).unwrap_or_default(),
    }
}
