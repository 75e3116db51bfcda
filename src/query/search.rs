//! Vector, text and hybrid search: filter, rank, cut the page out, and fetch its columns.

use std::sync::Arc;
use std::time::Instant;

use arrow::datatypes::{DataType, Field, SchemaBuilder};

use super::fetch::{Fetch, Rows};
use super::filter::Filter;
use super::ranking::{self, Candidates, FIRST_TIER, FUSION_DEPTH};
use super::text::TextQuery;
use super::vector::VectorQuery;
use super::{Trace, Whole, scan};
use crate::error::{Error, Result};
use crate::schema::FieldId;

/// The limit on `limit + offset`.
pub(super) const MAX_DEPTH: usize = 100_000;

pub struct Search {
    pub vector: Option<VectorQuery>,
    pub text: Option<TextQuery>,
    pub filter: Option<Filter>,
    pub columns: Vec<FieldId>,
    pub limit: usize,
    pub offset: usize,
}

pub async fn search(table: impl Into<Whole>, search: Search, trace: Arc<Trace>) -> Result<Rows> {
    let table = table.into();
    let Search { vector, text, filter, columns, limit, offset } = search;
    let depth = limit.saturating_add(offset).max(1);
    if depth > MAX_DEPTH {
        return Err(Error::TooLarge(format!("limit + offset is {depth}, and may be at most {MAX_DEPTH}")));
    }
    let (view, others) = (&table.view, table.shares(filter.as_ref(), &trace)?);
    let allowed = scan::allowed(view, filter.as_ref(), &trace).await?;
    let candidates = Candidates { view, allowed, others: &others, trace: &trace };
    let (name, mut hits) = match (&vector, &text) {
        (Some(vector), None) => ("_distance", candidates.nearest(vector, FIRST_TIER, depth).await?),
        (None, Some(text)) => ("_score", candidates.best(text, depth).await?),
        (Some(vector), Some(text)) => {
            let depth = depth.max(FUSION_DEPTH);
            let nearest = candidates.nearest(vector, FUSION_DEPTH, depth);
            let (nearest, best) = futures::try_join!(nearest, candidates.best(text, depth))?;
            let start = Instant::now();
            let fused = ranking::fuse([&nearest, &best]);
            trace.record("", "fuse", "", (nearest.len() + best.len(), fused.len()), start);
            ("_relevance_score", fused)
        }
        (None, None) => return Err(Error::invalid("a search needs a vector, a text or both")),
    };
    hits.truncate(offset + limit);
    let page = hits.get_mut(offset..).unwrap_or_default();
    if text.is_none() {
        // A later tier may have found a nearer row than an earlier one did.
        page.sort_by(|a, b| a.value.total_cmp(&b.value));
    }
    let mut schema = SchemaBuilder::from(view.schema.project(&columns).fields());
    schema.push(Field::new(name, DataType::Float32, true));
    let fetch = Fetch {
        schema: Arc::new(schema.finish()),
        segments: view.segments.iter().map(|masked| masked.segment.clone()).collect(),
        others,
        rows: page.iter().map(|hit| (hit.segment, hit.row)).collect(),
        columns,
        values: Some(Vec::from_iter(page.iter().map(|hit| hit.value)).into()),
        trace: Some(trace),
    };
    Ok(fetch.start())
}
