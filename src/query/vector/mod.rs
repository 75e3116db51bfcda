//! STUB
#![allow(unused)]
use super::{Hit, Trace};
use crate::{error::Result, index::RowSet, schema::Metric, segment::View};
#[derive(Debug, Clone, Default)]
pub struct VectorQuery { pub values: Vec<f32>, pub column: Option<String>, pub metric: Option<Metric>, pub ef: Option<usize>, pub exact: bool, pub min_distance: Option<f32>, pub max_distance: Option<f32> }
/// The `k` nearest of `allowed` (one set for each segment, within its live rows), nearest first, with exact distances.
pub async fn nearest(view: &View, allowed: &[RowSet], query: &VectorQuery, k: usize, trace: &Trace) -> Result<Vec<Hit>> { todo!() }
