//! Text search over all segments: gather the statistics of the live rows, then pick the best under them.

mod parse;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

pub use self::parse::QUOTES;
use super::{Hit, Trace};
use crate::error::{Error, Result};
use crate::index::text::{Analyzer, List, Place, Search, Statistics, Stretch, Terms, Top, Totals};
use crate::index::{Bits, RowSet};
use crate::schema::{IndexKind, IndexSpec, TableSchema, TextOptions};
use crate::segment::text::{ColumnTerms, TextLists, TextPart, sift};
use crate::segment::{Masked, View};

/// A search lets others run, and can be cancelled, after about this many postings.
const POSTINGS_PER_TURN: usize = 1 << 19;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct TextQuery {
    /// Any string. Words in double quotes are a phrase.
    pub query: String,
    /// If empty, every column with a text index.
    pub columns: Vec<String>,
    /// Whether a row must have every word and phrase in one column, instead of any.
    pub all_words: bool,
}

/// What a view has for a query, before any row is scored.
pub struct Gathered<'a> {
    columns: Vec<(ColumnSearch<'a>, Vec<Vec<TextPart>>)>,
    /// For each column, of all the view's live rows. Those of the table's other shares are to be added.
    pub statistics: Vec<Statistics>,
}

impl<'a> Gathered<'a> {
    pub async fn of(view: &'a View, query: &TextQuery, trace: &'a Trace) -> Result<Self> {
        let clauses = parse::clauses(&query.query)?;
        let mut gathered = Self { columns: Vec::new(), statistics: Vec::new() };
        for (spec, options) in text_indexes(&view.schema, &query.columns)? {
            let analyzer = Analyzer::of(options)?;
            let terms = Arc::new(Terms::new(&analyzer, &clauses, query.all_words)?);
            if terms.iter().next().is_some() {
                let query = ColumnTerms { column: spec.column, analyzer, terms };
                let search = ColumnSearch { view, spec, query, trace, postings: AtomicUsize::new(0) };
                let (parts, statistics) = search.gather().await?;
                gathered.columns.push((search, parts));
                gathered.statistics.push(statistics);
            }
        }
        Ok(gathered)
    }

    /// The `k` best of `allowed` (one set for each segment), best first.
    ///
    /// Each column is a corpus of its own, and a row scores as its best column does. A tie goes to the
    /// earlier segment and then the earlier row.
    pub async fn best(&self, allowed: &[RowSet], k: usize) -> Result<Vec<Hit>> {
        let mut found = Vec::new();
        for ((search, parts), statistics) in self.columns.iter().zip(&self.statistics).take_while(|_| k > 0) {
            found.extend(search.pick(parts, statistics, allowed, k).await?.into_rows());
        }
        if self.columns.len() > 1 && k > 0 {
            found = best_of_each_row(found, k);
        }
        let hit = |(place, value): (Place, f32)| Hit { segment: place.source, row: place.row, value };
        Ok(found.into_iter().map(hit).collect())
    }
}

fn text_indexes<'a>(schema: &'a TableSchema, names: &[String]) -> Result<Vec<(&'a IndexSpec, &'a TextOptions)>> {
    let mut indexes: Vec<(&IndexSpec, _)> = Vec::new();
    for spec in schema.indexes() {
        if let IndexKind::Text(options) = &spec.kind
            && indexes.iter().all(|(other, _)| other.column != spec.column)
        {
            indexes.push((spec, options));
        }
    }
    for name in names {
        let column = schema.column(name)?;
        if indexes.iter().all(|(spec, _)| spec.column != column) {
            return Err(Error::Invalid(format!("column '{name}' has no text index")));
        }
    }
    indexes.retain(|(spec, _)| names.is_empty() || names.contains(schema.field(spec.column).name()));
    if indexes.is_empty() {
        return Err(Error::invalid("the table has no text index"));
    }
    Ok(indexes)
}

/// A row among the best overall is among the best of the column that gives it its score.
fn best_of_each_row(mut found: Vec<(Place, f32)>, k: usize) -> Vec<(Place, f32)> {
    found.sort_unstable_by(|a, b| a.0.cmp(&b.0).then(b.1.total_cmp(&a.1)));
    found.dedup_by_key(|(place, _)| *place);
    let mut top = Top::new(k);
    found.into_iter().for_each(|(place, score)| top.offer(place, score));
    top.into_rows().collect()
}

struct ColumnSearch<'a> {
    view: &'a View,
    spec: &'a IndexSpec,
    query: ColumnTerms,
    trace: &'a Trace,
    /// How many have been looked at in this turn.
    postings: AtomicUsize,
}

impl ColumnSearch<'_> {
    /// Each segment's parts, and their statistics together.
    async fn gather(&self) -> Result<(Vec<Vec<TextPart>>, Statistics)> {
        let parts = try_join_all(self.view.segments.iter().map(|masked| self.parts_of(masked))).await?;
        let terms = &self.query.terms;
        let mut statistics = Statistics { totals: Totals::default(), rows_with: vec![0; terms.iter().count()] };
        for (masked, parts) in self.view.segments.iter().zip(&parts) {
            for part in parts {
                let (start, mut counted) = (Instant::now(), 0);
                statistics.totals += part.totals;
                for TextLists { fragment, lists, census } in &part.stretches {
                    let Some(live) = masked.live.fragment(*fragment) else { continue };
                    for ((rows, list), (term, _)) in statistics.rows_with.iter_mut().zip(lists).zip(terms.iter()) {
                        let count = census.as_ref().map_or(list.len(), |census| census.count(live, term, list));
                        *rows += count as u64;
                        counted += count;
                    }
                    self.take_turns(lists).await;
                }
                self.record(masked, "text statistics", part, (part.totals.rows as usize, counted), start);
            }
        }
        Ok((parts, statistics))
    }

    async fn parts_of(&self, masked: &Masked) -> Result<Vec<TextPart>> {
        let start = Instant::now();
        let parts = masked.text_parts(&self.query).await?;
        let index = if parts.iter().any(|part| part.indexed) { &self.spec.name } else { "" };
        let postings = parts.iter().flat_map(|part| &part.stretches).map(|stretch| postings(&stretch.lists)).sum();
        self.trace.record(masked.segment.name(), "text postings", index, (masked.live.count(), postings), start);
        Ok(parts)
    }

    /// The `k` best rows of all parts.
    async fn pick(
        &self,
        parts: &[Vec<TextPart>],
        statistics: &Statistics,
        allowed: &[RowSet],
        k: usize,
    ) -> Result<Top> {
        let (view, mut search) = (self.view, Search::new(statistics.totals, k));
        for (source, ((masked, parts), allowed)) in view.segments.iter().zip(parts).zip(allowed).enumerate() {
            for part in parts {
                let (start, before) = (Instant::now(), search.postings);
                for TextLists { fragment, lists, .. } in &part.stretches {
                    let Some(allowed) = allowed.fragment(*fragment).filter(|rows| rows.count() > 0) else { continue };
                    let reread = match !part.has_positions && self.query.terms.needs_positions() {
                        true => Some(Box::pin(self.positions_from_text(masked, *fragment, lists, allowed)).await?),
                        false => None,
                    };
                    let placed = reread.as_ref().unwrap_or(lists);
                    let stretch = Stretch { source, fragment: *fragment, allowed, lists, placed };
                    for rows in self.query.terms.steps(&stretch) {
                        self.query.terms.search(&stretch, rows, statistics, &mut search);
                        self.take_turns(lists).await;
                    }
                }
                self.record(masked, "text search", part, (allowed.count(), search.postings - before), start);
            }
        }
        Ok(search.top)
    }

    /// Where an index has no positions, the rows that have all of a phrase's words are read to see their order.
    async fn positions_from_text(
        &self,
        masked: &Masked,
        fragment: u32,
        lists: &[List],
        allowed: &Bits,
    ) -> Result<Vec<List>> {
        let rows = RowSet::from_fragments([(fragment, Arc::new(self.query.terms.phrase_candidates(lists, allowed)))]);
        Ok(sift(&masked.segment, rows, &self.query).await?.stretches.swap_remove(0).lists)
    }

    async fn take_turns(&self, searched: &[List]) {
        let more = postings(searched);
        if self.postings.fetch_add(more, Ordering::Relaxed) + more > POSTINGS_PER_TURN {
            self.postings.store(0, Ordering::Relaxed);
            tokio::task::yield_now().await;
        }
    }

    fn record(&self, masked: &Masked, operation: &'static str, part: &TextPart, rows: (usize, usize), start: Instant) {
        self.trace.record(
            masked.segment.name(),
            operation,
            if part.indexed { &self.spec.name } else { "" },
            rows,
            start,
        );
    }
}

fn postings(lists: &[List]) -> usize {
    lists.iter().map(List::len).sum()
}
