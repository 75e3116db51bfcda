//! A segment's posting lists for one query, from whichever indexes it has, or else from its rows.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::try_join_all;

use super::{IndexPart, Masked, Segment};
use crate::error::Result;
use crate::format::text_index::StoredText;
use crate::index::text::{Analyzer, List, Sieve, TermRows, Terms, Totals};
use crate::index::{IndexSnapshot, RowSet};
use crate::runtime::compute_if_large;
use crate::schema::FieldId;

/// A query's terms in one column.
pub struct ColumnTerms {
    pub column: FieldId,
    pub analyzer: Arc<Analyzer>,
    pub terms: Arc<Terms>,
}

/// What one index of a segment has for a query, or the rows that have no index.
pub struct TextPart {
    pub indexed: bool,
    /// Of the live rows that the part answers for.
    pub totals: Totals,
    pub has_positions: bool,
    /// Some rows of a fragment, as a list for each term. The lists may hold dead rows.
    pub stretches: Vec<(u32, Vec<List>)>,
}

impl Masked {
    /// Each live row is answered for by exactly one part.
    pub async fn text_parts(&self, query: &ColumnTerms) -> Result<Vec<TextPart>> {
        let mut stored = Vec::new();
        for index in self.segment.indexes(query.column) {
            match index {
                IndexPart::Live(IndexSnapshot::Text(snapshot)) => {
                    let totals = self.live.fragment(0).map(|live| snapshot.totals(live)).unwrap_or_default();
                    let stretches = snapshot.lists(&query.terms).map(|lists| (0, lists)).collect();
                    return Ok(vec![TextPart { indexed: true, totals, has_positions: true, stretches }]);
                }
                IndexPart::Live(_) => {}
                IndexPart::Stored(index) => stored.push(index),
            }
        }
        let opened = try_join_all(stored.iter().map(|index| StoredText::open(index, &query.analyzer))).await?;
        let mut rest = RowSet::from_fragments(
            self.live.fragments().filter(|(_, live)| live.count() > 0).map(|(id, live)| (id, live.clone())),
        );
        let mut reads = Vec::new();
        for index in opened.iter().flatten() {
            let covered = rest.in_fragments(|id| index.covers(id));
            if !covered.is_empty() {
                rest = rest.in_fragments(|id| !index.covers(id));
                reads.push(stored_part(index, covered, &query.terms));
            }
        }
        let mut parts = try_join_all(reads).await?;
        if !rest.is_empty() {
            parts.push(Box::pin(sift(&self.segment, rest, query)).await?);
        }
        Ok(parts)
    }
}

async fn stored_part(index: &StoredText, live: RowSet, terms: &Terms) -> Result<TextPart> {
    let mut totals = Totals::default();
    live.fragments().for_each(|(id, live)| totals += index.totals(id, live));
    let rows = index.rows(terms).await?;
    let stretches = stretches(&live, &rows.iter().map(Option::as_deref).collect::<Vec<_>>());
    Ok(TextPart { indexed: true, totals, has_positions: index.has_positions(), stretches })
}

/// Reads and tokenises `rows`. The part has one stretch for each of their fragments.
pub async fn sift(segment: &Arc<dyn Segment>, rows: RowSet, query: &ColumnTerms) -> Result<TextPart> {
    let mut sieve = Sieve::new(&query.analyzer, query.terms.clone());
    let mut chunks = segment.clone().scan(rows.clone(), vec![query.column]);
    while let Some(chunk) = chunks.try_next().await? {
        sieve = compute_if_large(chunk.columns[0].get_buffer_memory_size(), move || {
            sieve.add(&chunk.rows, &chunk.columns[0]);
            Ok(sieve)
        })
        .await?;
    }
    let (totals, found) = sieve.finish();
    let stretches = stretches(&rows, &found.iter().map(Some).collect::<Vec<_>>());
    Ok(TextPart { indexed: false, totals, has_positions: true, stretches })
}

fn stretches(fragments: &RowSet, terms: &[Option<&TermRows>]) -> Vec<(u32, Vec<List>)> {
    let lists = |id| terms.iter().map(|rows| rows.map(|rows| rows.list(id)).unwrap_or_default()).collect();
    fragments.fragments().map(|(id, _)| (id, lists(id))).collect()
}
