//! Rows by key.

use std::sync::Arc;

use foldhash::HashSet;

use super::fetch::{Fetch, Rows};
use crate::error::Result;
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
    let mut pending = Vec::from_iter(0..keys.len());
    if keys.len() > 1 {
        let mut seen = HashSet::default();
        pending.retain(|&at| seen.insert(keys.get(at)));
    }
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
    let rows = rows.into_iter().flatten().collect();
    Ok(Fetch { schema: schema.project(&columns), segments, rows, columns, values: None, trace: None }.start())
}
