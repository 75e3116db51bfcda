//! The rows that pass a filter, and their number.

use std::sync::Arc;
use std::time::Instant;

use futures::future::{try_join, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};

use super::fetch::{Fetch, Rows, batch_of};
use super::filter::Filter;
use super::{Trace, Whole};
use crate::error::Result;
use crate::index::RowSet;
use crate::schema::FieldId;
use crate::segment::View;

/// Up to this many rows are fetched from all segments at once. More are streamed from each in turn.
const FEW_ROWS: usize = 1024;

pub async fn count(table: impl Into<Whole>, filter: Option<Filter>, trace: Arc<Trace>) -> Result<usize> {
    let table = table.into();
    let others = table.shares(filter.as_ref(), &trace)?;
    let others = try_join_all(Vec::from_iter(others.iter().map(|other| other.count())));
    let (others, own) = try_join(others, allowed(&table.view, filter.as_ref(), &trace)).await?;
    Ok(own.iter().map(RowSet::count).chain(others).sum())
}

/// The live rows that pass, for each segment of the view.
pub async fn allowed(view: &View, filter: Option<&Filter>, trace: &Trace) -> Result<Vec<RowSet>> {
    match filter {
        Some(filter) => filter.matching(view, trace).await,
        None => Ok(view.segments.iter().map(|masked| masked.live.clone()).collect()),
    }
}

/// The filter is settled before the first row is sent, so a reply does not end early over a fault in it.
pub async fn scan(
    table: impl Into<Whole>,
    filter: Option<Filter>,
    columns: Vec<FieldId>,
    limit: Option<usize>,
    trace: Arc<Trace>,
) -> Result<Rows> {
    let table = table.into();
    let others = table.shares(filter.as_ref(), &trace)?;
    let others = try_join_all(Vec::from_iter(others.into_iter().map(|other| other.scan(columns.clone(), limit))));
    let (others, own) = try_join(others, scan_view(table.view, filter, columns, limit, trace)).await?;
    if others.is_empty() {
        return Ok(own);
    }
    // In turns, so that no node holds its snapshot unread.
    let all = stream::select_all(others.into_iter().chain([own.batches]));
    let batches = stream::try_unfold((all, limit.unwrap_or(usize::MAX)), async |(mut all, left)| {
        let batch = if left > 0 { all.try_next().await? } else { None };
        Ok(batch
            .map(|batch| (batch.slice(0, batch.num_rows().min(left)), (all, left.saturating_sub(batch.num_rows())))))
    });
    Ok(Rows { schema: own.schema, batches: batches.boxed() })
}

async fn scan_view(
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
        let others = Vec::new();
        return Ok(Fetch { schema, segments, others, rows, columns, values: None, trace: Some(trace) }.start());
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
