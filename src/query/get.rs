//! Rows by key.

use std::sync::Arc;

use super::fetch::{Fetch, Rows};
use crate::error::Result;
use crate::index::RowId;
use crate::schema::{FieldId, Keys, TableSchema};
use crate::segment::{Found, Segment};

/// Needs no masks: for each key the first of `segments` (newest first) that knows it decides.
/// Rows come in the order asked, each key once.
pub async fn get(
    schema: Arc<TableSchema>,
    segments: Vec<Arc<dyn Segment>>,
    keys: Keys,
    columns: Vec<FieldId>,
) -> Result<Rows> {
    let pending = keys.distinct();
    let rows = locate(&segments, &keys, pending).await?.into_iter().flatten().collect();
    let schema = schema.project(&columns);
    Ok(Fetch { schema, segments, others: Vec::new(), rows, columns, values: None, trace: None }.start())
}

/// For each key at the positions in `pending`, its segment's position and its row, if it has one.
pub async fn locate(
    segments: &[Arc<dyn Segment>],
    keys: &Keys,
    mut pending: Vec<usize>,
) -> Result<Vec<Option<(usize, RowId)>>> {
    let (mut asked, mut rows) = (keys.clone(), vec![None; keys.len()]);
    for (position, segment) in segments.iter().enumerate() {
        if pending.is_empty() {
            break;
        }
        if pending.len() < asked.len() {
            asked = pending.iter().map(|&at| keys.get(at)).collect();
        }
        let mut answers = segment.find(&asked).await?.into_iter();
        pending.retain(|&at| {
            let answer = answers.next();
            if let Some(Found::Row(row)) = answer {
                rows[at] = Some((position, row));
            }
            answer == Some(Found::Absent)
        });
    }
    Ok(rows)
}
