//! Runs a plan on one segment: indexes first, and then scans of only the rows that are still in doubt.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::buffer::BooleanBuffer;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};

use super::plan::{Join, Plan, Test};
use crate::error::Result;
use crate::index::RowSet;
use crate::index::scalar::Marks;
use crate::query::Trace;
use crate::schema::{IndexKind, TableSchema};
use crate::segment::{Segment, scalar};

/// How long a scan runs before it lets other reads run, and can be dropped.
const TIME_SLICE: Duration = Duration::from_millis(2);

/// The ways to find rows, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Key,
    BTree,
    Scan,
}

pub struct Evaluation<'a> {
    pub schema: &'a TableSchema,
    pub segment: &'a Arc<dyn Segment>,
    pub trace: &'a Trace,
}

impl Evaluation<'_> {
    /// The rows of `within` that pass, or at least `enough` of them.
    pub fn passing<'a>(&'a self, plan: &'a Plan, mut within: RowSet, enough: usize) -> BoxFuture<'a, Result<RowSet>> {
        async move {
            match plan {
                _ if within.is_empty() => Ok(within),
                Plan::Joined(Join::All, parts) => {
                    let mut parts = Vec::from_iter(parts);
                    let tests = parts.iter().take_while(|part| matches!(part, Plan::Test(_))).count();
                    parts[..tests].sort_by_cached_key(|part| self.way(part));
                    for (part, done) in parts.iter().zip(1..) {
                        within =
                            self.passing(part, within, if done == parts.len() { enough } else { usize::MAX }).await?;
                    }
                    Ok(within)
                }
                Plan::Joined(Join::Any, parts) if self.way(plan) != Way::Scan => {
                    let mut passed = RowSet::default();
                    for part in parts {
                        passed = passed.union(&self.passing(part, within.difference(&passed), enough).await?);
                        tokio::task::coop::consume_budget().await;
                    }
                    Ok(passed)
                }
                Plan::Test(test) => match self.way(plan) {
                    Way::Key => self.by_key(test, &within).await,
                    Way::BTree => {
                        let scalar::Looked { matching, unknown } = self.by_btree(test, &within).await?;
                        if unknown.is_empty() {
                            return Ok(matching);
                        }
                        Ok(matching.union(&self.scan(plan, unknown, enough).await?))
                    }
                    Way::Scan => self.scan(plan, within, enough).await,
                },
                _ => self.scan(plan, within, enough).await,
            }
        }
        .boxed()
    }

    fn way(&self, plan: &Plan) -> Way {
        match plan {
            Plan::Joined(Join::All, parts) => parts.iter().map(|part| self.way(part)).min().unwrap_or(Way::Key),
            Plan::Joined(Join::Any, parts) => parts.iter().map(|part| self.way(part)).max().unwrap_or(Way::Key),
            Plan::Test(Test { subject, wanted }) if self.schema.key() == [subject.column] && wanted.is_list() => {
                Way::Key
            }
            Plan::Test(Test { subject, .. })
                if subject.is_whole_column() && scalar::has_btree(self.segment.as_ref(), subject.column) =>
            {
                Way::BTree
            }
            _ => Way::Scan,
        }
    }

    async fn by_key(&self, test: &Test, within: &RowSet) -> Result<RowSet> {
        let start = Instant::now();
        let found = scalar::look_up_keys(self.segment.as_ref(), &test.wanted, within).await?;
        self.trace.record(self.segment.name(), "filter", "key", (within.count(), found.count()), start);
        Ok(found)
    }

    async fn by_btree(&self, Test { subject, wanted }: &Test, within: &RowSet) -> Result<scalar::Looked> {
        let start = Instant::now();
        let looked = scalar::look_up(self.segment.as_ref(), subject.column, wanted, within).await?;
        let rows = (within.count() - looked.unknown.count(), looked.matching.count());
        if rows.0 > 0 {
            let mut indexes = self.schema.indexes().iter();
            let index = indexes.find(|index| index.column == subject.column && index.kind == IndexKind::BTree);
            self.trace.record(self.segment.name(), "filter", index.map_or("btree", |index| &index.name), rows, start);
        }
        Ok(looked)
    }

    async fn scan(&self, plan: &Plan, within: RowSet, enough: usize) -> Result<RowSet> {
        let start = Instant::now();
        let mut columns = Vec::new();
        plan.add_columns(&mut columns);
        let mut chunks = self.segment.clone().scan(within.clone(), columns.clone());
        let (mut marks, mut read, mut passed, mut slice_start) =
            (Marks::new(&within), 0, 0, tokio::time::Instant::now());
        while passed < enough
            && let Some(chunk) = chunks.try_next().await?
        {
            let column = |id| chunk.columns[columns.iter().position(|&it| it == id).expect("it was read")].clone();
            let passes = plan.passes(&column, BooleanBuffer::new_set(chunk.rows.len()))?;
            marks.extend(passes.set_indices().map(|at| chunk.rows[at]));
            (read, passed) = (read + passes.len(), passed + passes.count_set_bits());
            if slice_start.elapsed() > TIME_SLICE {
                tokio::task::yield_now().await;
                slice_start = tokio::time::Instant::now();
            }
        }
        self.trace.record(self.segment.name(), "filter", "", (read, passed), start);
        Ok(marks.finish())
    }
}
