//! A segment's posting lists for one query, from whichever indexes it has, or else from its rows.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::try_join_all;

use super::{IndexPart, Masked, Segment};
use crate::error::Result;
use crate::format::text_index::StoredText;
use crate::index::text::{Analyzer, Census, List, Sieve, Terms, Totals};
use crate::index::{Bits, IndexSnapshot, RowSet};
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
    pub stretches: Vec<TextLists>,
}

/// Some rows of a fragment, as a list for each term.
pub struct TextLists {
    pub fragment: u32,
    pub lists: Vec<List>,
    /// Counts the live ones, unless all are.
    pub census: Option<Arc<Census>>,
}

impl TextPart {
    fn of_index(has_positions: bool) -> Self {
        Self { indexed: true, totals: Totals::default(), has_positions, stretches: Vec::new() }
    }

    fn add(&mut self, fragment: u32, live: &Arc<Bits>, census: &Arc<Census>, lists: Vec<List>) {
        self.totals += census.totals(live);
        if lists.iter().any(|list| !list.is_empty()) {
            self.stretches.push(TextLists { fragment, lists, census: Some(census.clone()) });
        }
    }
}

impl Masked {
    /// Each live row is answered for by exactly one part.
    pub async fn text_parts(&self, query: &ColumnTerms) -> Result<Vec<TextPart>> {
        let mut stored = Vec::new();
        for index in self.segment.indexes(query.column) {
            match index {
                IndexPart::Live(IndexSnapshot::Text(snapshot)) => {
                    let mut part = TextPart::of_index(true);
                    if let Some(live) = self.live.fragment(0) {
                        snapshot.lists(&query.terms).for_each(|(census, lists)| part.add(0, live, census, lists));
                    }
                    return Ok(vec![part]);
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
    let (rows, mut part) = (index.rows(terms).await?, TextPart::of_index(index.has_positions()));
    for (fragment, live) in live.fragments() {
        if let Some(census) = index.census(fragment) {
            part.add(fragment, live, census, rows.iter().map(|rows| rows.list(fragment)).collect());
        }
    }
    Ok(part)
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
    let lists = |fragment| found.iter().map(|rows| rows.list(fragment)).collect();
    let stretches = rows.fragments().map(|(fragment, _)| TextLists { fragment, lists: lists(fragment), census: None });
    Ok(TextPart { indexed: false, totals, has_positions: true, stretches: stretches.collect() })
}
