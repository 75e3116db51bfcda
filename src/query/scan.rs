//! The rows that pass a filter, and their number.

use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};

use super::Trace;
use super::fetch::{Fetch, Rows, batch_of};
use super::filter::Filter;
use crate::error::Result;
use crate::index::RowSet;
use crate::schema::FieldId;
use crate::segment::View;

/// Up to this many rows are fetched from all segments at once. More are streamed from each in turn.
const FEW_ROWS: usize = 1024;

pub async fn count(view: Arc<View>, filter: Option<Filter>, trace: Arc<Trace>) -> Result<usize> {
    Ok(allowed(&view, filter.as_ref(), &trace).await?.iter().map(RowSet::count).sum())
}

/// The live rows that pass, for each segment of the view.
pub(super) async fn allowed(view: &View, filter: Option<&Filter>, trace: &Trace) -> Result<Vec<RowSet>> {
    match filter {
        Some(filter) => filter.matching(view, trace).await,
        None => Ok(view.segments.iter().map(|masked| masked.live.clone()).collect()),
    }
}

/// The filter is settled before the first row is sent, so a reply does not end early over a fault in it.
pub async fn scan(
    view: Arc<View>,
    filter: Option<Filter>,
    columns: Vec<FieldId>,
    limit: Option<usize>,
    trace: Arc<Trace>,
) -> Result<Rows> {
    let chosen = match limit {
        Some(limit) => first_allowed(&view, filter.as_ref(), limit, &trace).await?,
        None => allowed(&view, filter.as_ref(), &trace).await?,
    };
    let schema = view.schema.project(&columns);
    let segments = Vec::from_iter(view.segments.iter().map(|masked| masked.segment.clone()));
    let total: usize = chosen.iter().map(RowSet::count).sum();
    if columns.is_empty() {
        return Ok(Rows { batches: stream::iter([batch_of(&schema, Vec::new(), total)]).boxed(), schema });
    }
    if total <= FEW_ROWS {
        let rows = chosen.iter().enumerate().flat_map(|(at, rows)| rows.iter().map(move |row| (at, row))).collect();
        return Ok(Fetch { schema, segments, rows, columns, values: None, trace: Some(trace) }.start());
    }
    let reply = schema.clone();
    let parts = Vec::from_iter(segments.into_iter().zip(chosen).filter(|(_, rows)| !rows.is_empty()));
    let batches = stream::iter(parts).flat_map(move |(segment, rows)| {
        let (reply, trace, count, start) = (reply.clone(), trace.clone(), rows.count(), Instant::now());
        let mut sent = 0;
        segment.clone().scan(rows, columns.clone()).and_then(move |chunk| {
            sent += chunk.rows.len();
            if sent == count {
                trace.record(segment.name(), "read", "", (count, count), start);
            }
            std::future::ready(batch_of(&reply, chunk.columns, chunk.rows.len()))
        })
    });
    Ok(Rows { schema, batches: batches.boxed() })
}

/// As `allowed`, but stops at `limit` rows.
async fn first_allowed(view: &View, filter: Option<&Filter>, mut limit: usize, trace: &Trace) -> Result<Vec<RowSet>> {
    let mut chosen = Vec::new();
    for masked in &view.segments {
        if limit == 0 {
            break;
        }
        let rows = match filter {
            Some(filter) => filter.matching_in(&view.schema, masked, limit, trace).await?,
            None => masked.live.clone(),
        };
        let rows = if rows.count() > limit { rows.iter().take(limit).collect() } else { rows };
        limit -= rows.count();
        chosen.push(rows);
    }
    Ok(chosen)
}
