//! Vector, text and hybrid search: filter, rank, cut the page out, and fetch its columns.

use std::sync::Arc;
use std::time::Instant;

use arrow::datatypes::{DataType, Field, SchemaBuilder};

use super::fetch::{Fetch, Rows};
use super::filter::Filter;
use super::ranking::{self, FIRST_TIER, FUSION_DEPTH};
use super::text::{self, TextQuery};
use super::vector::VectorQuery;
use super::{Trace, scan};
use crate::error::{Error, Result};
use crate::schema::FieldId;
use crate::segment::View;

/// The limit on `limit + offset`.
const MAX_DEPTH: usize = 100_000;

pub struct Search {
    pub vector: Option<VectorQuery>,
    pub text: Option<TextQuery>,
    pub filter: Option<Filter>,
    pub columns: Vec<FieldId>,
    pub limit: usize,
    pub offset: usize,
}

pub async fn search(view: Arc<View>, search: Search, trace: Arc<Trace>) -> Result<Rows> {
    let Search { vector, text, filter, columns, limit, offset } = search;
    let depth = limit.saturating_add(offset).max(1);
    if depth > MAX_DEPTH {
        return Err(Error::TooLarge(format!("limit + offset is {depth}, and may be at most {MAX_DEPTH}")));
    }
    let allowed = scan::allowed(&view, filter.as_ref(), &trace).await?;
    let (name, mut hits) = match (&vector, &text) {
        (Some(vector), None) => {
            ("_distance", ranking::nearest(&view, &allowed, vector, (FIRST_TIER, depth), &trace).await?)
        }
        (None, Some(text)) => ("_score", text::best(&view, &allowed, text, depth, &trace).await?),
        (Some(vector), Some(text)) => {
            let depth = depth.max(FUSION_DEPTH);
            let nearest = ranking::nearest(&view, &allowed, vector, (FUSION_DEPTH, depth), &trace);
            let (nearest, best) = futures::try_join!(nearest, text::best(&view, &allowed, text, depth, &trace))?;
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
        rows: page.iter().map(|hit| (hit.segment, hit.row)).collect(),
        columns,
        values: Some(Vec::from_iter(page.iter().map(|hit| hit.value)).into()),
        trace: Some(trace),
    };
    Ok(fetch.start())
}
