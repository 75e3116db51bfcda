//! STUB
#![allow(unused)]
use super::{Hit, Trace};
use crate::{error::Result, index::RowSet, segment::View};
#[derive(Debug, Clone, Default)]
pub struct TextQuery { pub query: String, pub columns: Vec<String>, pub all_words: bool }
/// The `k` best of `allowed` (one set for each segment), best first. BM25 statistics come from all of the view's live rows.
pub async fn best(view: &View, allowed: &[RowSet], query: &TextQuery, k: usize, trace: &Trace) -> Result<Vec<Hit>> { todo!() }
