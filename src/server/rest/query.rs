//! Scans, searches and counts.

use std::sync::Arc;

use arrow::compute::SortOptions;
use axum::body::Body;
use axum::response::IntoResponse;
use futures::TryStreamExt;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::call::{reader, take_envelope};
use super::options::Options;
use super::{Call, Failure, Outcome, reply, text_query};
use crate::query::filter::Filter;
use crate::query::vector::VectorQuery;
use crate::query::{self, Select, Trace};
use crate::server::access::Right;
use crate::server::reply::Chunks;
use crate::table::{Reader, Table};

const ARROW_FILE: &str = "application/vnd.apache.arrow.file";
/// The candidates that a search keeps by default. No option that asks for more effort gets fewer.
const USUAL_CANDIDATES: usize = 160;
/// So Lance's customary 20 probes are the usual effort.
const CANDIDATES_PER_PROBE: usize = 8;

pub(super) async fn query(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    let (reader, select) = parse(table, &mut call.options).await?;
    let budget = call.caller.budget().clone();
    let read =
        async move { Chunks::start_file(select.run(reader.view().await?, &budget, Arc::default()).await?).await };
    let chunks = call.caller.runtimes().read(read).await?;
    let body = match chunks.whole() {
        Some(whole) => Body::from(whole),
        None => Body::from_stream(chunks.respond(&call.caller).into_inner().map_ok(|chunk| chunk.arrow)),
    };
    Ok(([(CONTENT_TYPE, ARROW_FILE)], body).into_response())
}

pub(super) async fn count(call: &mut Call) -> Outcome {
    let reader = call.reader().await?;
    let sql: Option<String> = call.options.take("predicate")?;
    call.options.finish()?;
    let count = async move {
        let filter = sql.map(|sql| Filter::parse(reader.schema(), &sql, None)).transpose()?;
        query::count(reader.view().await?, filter, Arc::default()).await
    };
    reply(call.caller.runtimes().read(count).await?.into())
}

/// There is no plan apart from what a read does, so this runs the query too.
pub(super) async fn explain(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    let mut options = call.options.nested("query")?.ok_or_else(|| Failure::invalid("'query' is missing"))?;
    let with_measures = call.options.flag("verbose")?;
    call.options.finish()?;
    take_envelope(&mut options)?;
    call.options = options;
    steps(call, table, with_measures).await
}

pub(super) async fn analyze(call: &mut Call) -> Outcome {
    let table = call.open(Right::Read).await?;
    steps(call, table, true).await
}

async fn steps(call: &mut Call, table: Arc<Table>, with_measures: bool) -> Outcome {
    let (reader, select) = parse(table, &mut call.options).await?;
    let (budget, trace) = (call.caller.budget().clone(), Arc::new(Trace::new(true)));
    let read = async move {
        let rows = select.run(reader.view().await?, &budget, trace.clone()).await?;
        rows.batches.try_for_each(|_| std::future::ready(Ok(()))).await.map(|()| trace.take())
    };
    let lines = call.caller.runtimes().read(read).await?.into_iter().map(|step| {
        let index = if step.index.is_empty() { String::new() } else { format!(" index={}", step.index) };
        let measures = format!(" rows_in={} rows_out={} time={:?}", step.rows_in, step.rows_out, step.time);
        format!("{} {}{index}{}\n", step.operation, step.segment, if with_measures { measures.as_str() } else { "" })
    });
    reply(lines.collect::<String>().into())
}

async fn parse(table: Arc<Table>, options: &mut Options) -> Outcome<(Reader, Select)> {
    if options.take("use_rte")? == Some(false) && !options.has("version") {
        options.add(json!({ "version": table.shards().base().dataset().version() }))?;
    }
    let reader = reader(table, options).await?;
    let limit = options.require("k")?;
    // It allows a search to leave out the rows that no index has, and every row is in one.
    options.flag("fast_search")?;
    let select = Select {
        vectors: vectors(options, limit)?,
        text: options.nested("full_text_query")?.map(text_query::parse).transpose()?,
        filter: options.take("filter")?,
        filters_after_ranking: options.take("prefilter")? == Some(false),
        outputs: options.raw("columns").map(outputs).transpose()?.flatten(),
        order: options.each("order_by")?.into_iter().map(sort_key).collect::<Outcome<_>>()?,
        with_row_id: options.flag("with_row_id")?,
        offset: options.take("offset")?.unwrap_or(0),
        limit,
    };
    options.finish().map(|()| (reader, select))
}

fn vectors(options: &mut Options, limit: usize) -> Outcome<Vec<VectorQuery>> {
    let mut given = options.raw("vector").unwrap_or_default();
    if given.is_object() {
        let mut forms = Options::of(given)?;
        given = forms.raw("single_vector").or_else(|| forms.raw("multi_vector")).unwrap_or_default();
        forms.finish()?;
    }
    let vectors: Result<Vec<Vec<f32>>, _> = match given.get(0) {
        None if given.is_array() || given.is_null() => Ok(Vec::new()),
        Some(Value::Array(_)) => serde_json::from_value(given),
        _ => serde_json::from_value(given).map(|one| vec![one]),
    };
    let query = VectorQuery {
        values: Vec::new(),
        column: options.take("vector_column")?,
        metric: options.take::<String>("distance_type")?.map(|metric| metric.parse()).transpose()?,
        ef: effort(options, limit)?,
        exact: options.flag("bypass_vector_index")?,
        min_distance: options.take("lower_bound")?,
        max_distance: options.take("upper_bound")?,
    };
    let vectors = vectors.map_err(|error| Failure::invalid(format!("'vector' is no list of numbers: {error}")))?;
    Ok(vectors.into_iter().map(|values| VectorQuery { values, ..query.clone() }).collect())
}

/// Pennon has one measure of effort: the candidates that it keeps, and then ranks by their exact distance.
fn effort(options: &mut Options, limit: usize) -> Outcome<Option<usize>> {
    let probes: Option<usize> = options.take("nprobes")?;
    let probes = options.take("minimum_nprobes")?.or(probes);
    if options.take::<usize>("maximum_nprobes")?.is_some_and(|most| most != 0 && Some(most) != probes) {
        return Err(Failure::unsupported("'maximum_nprobes'"));
    }
    let refined = options.take::<usize>("refine_factor")?.map(|factor| factor.saturating_mul(limit));
    let raised = probes.map(|probes| probes.saturating_mul(CANDIDATES_PER_PROBE)).max(refined);
    Ok(options.take("ef")?.max(raised.map(|candidates| candidates.max(USUAL_CANDIDATES))))
}

/// Each column of the reply by name, with the SQL that gives it.
fn outputs(given: Value) -> Outcome<Option<Vec<(String, String)>>> {
    let malformed = || Failure::invalid("'columns' is a list of names, or an object of names and expressions");
    let text = |value: &Value| value.as_str().map(str::to_owned).ok_or_else(malformed);
    let pairs: Outcome<Vec<_>> = match &given {
        Value::Array(names) => names.iter().map(|name| Ok((text(name)?, text(name)?))).collect(),
        Value::Object(aliases) if !aliases.is_empty() && aliases.values().all(Value::is_string) => {
            aliases.iter().map(|(name, sql)| Ok((name.clone(), text(sql)?))).collect()
        }
        _ => {
            let mut forms = Options::of(given).map_err(|_| malformed())?;
            let form = forms.raw("column_names").or_else(|| forms.raw("column_aliases"));
            forms.finish()?;
            return Ok(form.map(outputs).transpose()?.flatten());
        }
    };
    pairs.map(Some)
}

fn sort_key(mut given: Options) -> Outcome<(String, SortOptions)> {
    let (column, descending) = (given.require("column_name")?, given.take("ascending")? == Some(false));
    let nulls_first = given.flag("nulls_first")?;
    given.finish().map(|()| (column, SortOptions { descending, nulls_first }))
}
