//! Vectors to search, and the plainest way to search them.

use std::sync::Arc;

use arrow::array::{ArrayRef, FixedSizeListArray};
use arrow::datatypes::Float32Type;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::Shortlist;
use crate::index::RowId;
use crate::schema::Metric;

pub const METRICS: [Metric; 3] = [Metric::L2, Metric::Cosine, Metric::Dot];

/// Components are uniform between -1 and 1.
pub fn random_vectors(seed: u64, count: usize, dimensions: usize) -> Vec<Vec<f32>> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count).map(|_| (0..dimensions).map(|_| random.random_range(-1.0..1.0)).collect()).collect()
}

/// Random vectors around some forty centres, as embeddings lie.
pub fn clustered_vectors(seed: u64, count: usize, dimensions: usize) -> Vec<Vec<f32>> {
    let centres = random_vectors(!seed, 41, dimensions);
    let around =
        |(vector, centre): (Vec<f32>, &Vec<f32>)| vector.iter().zip(centre).map(|(a, b)| a / 2.0 + b).collect();
    random_vectors(seed, count, dimensions).into_iter().zip(centres.iter().cycle()).map(around).collect()
}

/// An empty vector stands for a null. The first must not be one.
pub fn column(vectors: &[Vec<f32>]) -> ArrayRef {
    let rows = vectors.iter().map(|vector| (!vector.is_empty()).then(|| vector.iter().copied().map(Some)));
    Arc::new(FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows, vectors[0].len() as i32))
}

/// Lance's `_distance`, straight from its definition. It is not finite where there is none.
pub fn distance(metric: Metric, a: &[f32], b: &[f32]) -> f64 {
    let pairs = |a: &[f32], b: &[f32], term: fn(f64, f64) -> f64| -> f64 {
        a.iter().zip(b).map(|(&a, &b)| term(a.into(), b.into())).sum()
    };
    let dot = |a, b| pairs(a, b, |a, b| a * b);
    match metric {
        _ if b.is_empty() => f64::NAN,
        Metric::L2 => pairs(a, b, |a, b| (a - b) * (a - b)),
        Metric::Cosine => 1.0 - dot(a, b) / (dot(a, a) * dot(b, b)).sqrt(),
        Metric::Dot => 1.0 - dot(a, b),
    }
}

/// The positions of the `k` nearest of the vectors that `allows` accepts.
pub fn exhaustive(
    metric: Metric,
    vectors: &[Vec<f32>],
    query: &[f32],
    k: usize,
    allows: impl Fn(u32) -> bool,
) -> Vec<u32> {
    let distances = vectors.iter().map(|vector| distance(metric, query, vector));
    let mut all: Vec<_> = distances.zip(0..).filter(|&(distance, at)| distance.is_finite() && allows(at)).collect();
    all.sort_by(|a, b| a.0.total_cmp(&b.0));
    all.into_iter().take(k).map(|(_, at)| at).collect()
}

/// The list's rows, the nearest by their codes first.
pub fn listed(shortlist: Shortlist) -> Vec<RowId> {
    shortlist.into_candidates().into_iter().map(|candidate| candidate.row).collect()
}
