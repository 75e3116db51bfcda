//! Finds a segment's rows by value, through its key index or its BTrees.

use super::{Found, IndexPart, Segment};
use crate::error::Result;
use crate::format::btree_index::StoredBTree;
use crate::index::scalar::{Marks, ValueSet};
use crate::index::{IndexSnapshot, RowSet};
use crate::schema::{FieldId, Keys};

/// Reading one row's value costs about as much as visiting this many index entries.
const ENTRIES_PER_READ: usize = 500;

/// What a segment's BTrees say about some rows.
pub struct Looked {
    pub matching: RowSet,
    /// The rows that no index answered for.
    pub unknown: RowSet,
}

pub fn has_btree(segment: &dyn Segment, column: FieldId) -> bool {
    segment.indexes(column).iter().any(|part| match part {
        IndexPart::Live(snapshot) => matches!(snapshot, IndexSnapshot::BTree(_)),
        IndexPart::Stored(index) => StoredBTree::describes(index),
    })
}

pub async fn look_up(segment: &dyn Segment, column: FieldId, wanted: &ValueSet, within: &RowSet) -> Result<Looked> {
    let mut looked = Looked { matching: RowSet::default(), unknown: within.clone() };
    for part in segment.indexes(column) {
        match part {
            IndexPart::Live(IndexSnapshot::BTree(index)) => {
                return Ok(Looked { matching: index.search(wanted, within)?, unknown: RowSet::default() });
            }
            IndexPart::Live(_) => {}
            IndexPart::Stored(index) => {
                let covered = looked.unknown.in_fragments(|fragment| index.covers(fragment));
                if !covered.is_empty()
                    && let Some(pages) = StoredBTree::plan(&index, wanted).await?
                    && pages.cost() < covered.count() * ENTRIES_PER_READ
                {
                    looked.matching = looked.matching.union(&pages.search(&covered).await?);
                    looked.unknown = looked.unknown.in_fragments(|fragment| !index.covers(fragment));
                }
            }
        }
    }
    Ok(looked)
}

/// The rows of `within` whose key, of one column, is in a set that `is_list`.
pub async fn look_up_keys(segment: &dyn Segment, wanted: &ValueSet, within: &RowSet) -> Result<RowSet> {
    let found = segment.find(&Keys::encode(&[wanted.list()?])?).await?;
    let mut marks = Marks::new(within);
    marks.extend(found.into_iter().filter_map(|found| if let Found::Row(row) = found { Some(row) } else { None }));
    Ok(marks.finish())
}
