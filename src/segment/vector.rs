//! Which of a segment's indexes answers for which rows of a vector column.

use super::{IndexPart, Segment};
use crate::error::Result;
use crate::format::vector_index::StoredVectors;
use crate::index::vector::{Method, Query, Shortlist, VectorSnapshot};
use crate::index::{IndexSnapshot, RowSet};
use crate::schema::FieldId;

/// Reading a row's vector costs about as much as passing over this many rows of a stored index.
const INDEX_ROWS_PER_READ: usize = 1500;

enum Index {
    Live(VectorSnapshot),
    Stored(StoredVectors),
}

/// An index, and the allowed rows that it answers for.
pub struct VectorPart {
    index: Index,
    pub rows: RowSet,
}

impl VectorPart {
    /// Divides `allowed` among the segment's indexes that can answer `query`. Also returns the rows left over,
    /// which no such index covers, or which are so few that reading them is quicker.
    pub async fn divide(
        segment: &dyn Segment,
        column: FieldId,
        allowed: &RowSet,
        query: &Query,
    ) -> Result<(Vec<Self>, RowSet)> {
        let (mut parts, mut rest) = (Vec::new(), allowed.clone());
        for index in segment.indexes(column) {
            match index {
                IndexPart::Live(IndexSnapshot::Vector(live)) if live.metric() == query.metric() && !rest.is_empty() => {
                    parts.push(Self { index: Index::Live(live), rows: std::mem::take(&mut rest) });
                }
                IndexPart::Live(_) => {}
                IndexPart::Stored(index) => {
                    let rows = rest.in_fragments(|fragment| index.covers(fragment));
                    if !rows.is_empty()
                        && let Some(stored) = StoredVectors::open(&index, query).await?
                        && rows.count() * INDEX_ROWS_PER_READ > stored.rows()
                    {
                        rest = rest.in_fragments(|fragment| !index.covers(fragment));
                        parts.push(Self { index: Index::Stored(stored), rows });
                    }
                }
            }
        }
        Ok((parts, rest))
    }

    pub fn stored(&self) -> Option<&StoredVectors> {
        match &self.index {
            Index::Live(_) => None,
            Index::Stored(stored) => Some(stored),
        }
    }

    pub async fn search(&self, shortlist: &mut Shortlist<'_>) -> Result<Method> {
        match &self.index {
            Index::Live(live) => Ok(self.rows.fragment(0).map_or(Method::Scan, |rows| live.search(rows, shortlist))),
            Index::Stored(stored) => stored.search(&self.rows, shortlist).await,
        }
    }
}
