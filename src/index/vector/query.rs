//! The vector that a search is for, and its exact distance to others.

use super::code::{Codes, Measure, Probe, scale_of};
use super::kernel::{dot, sum_over};
use crate::error::{Error, Result};
use crate::index::RowId;
use crate::schema::Metric;

pub struct Query {
    metric: Metric,
    values: Vec<f32>,
    scale: f64,
    code: Codes,
}

impl Query {
    pub fn new(metric: Metric, values: &[f32]) -> Result<Self> {
        if let Some(at) = values.iter().position(|value| !value.is_finite()) {
            return Err(Error::Invalid(format!("the query vector holds {} at position {at}", values[at])));
        }
        let scale = scale_of(metric, values)
            .ok_or_else(|| Error::invalid("the query vector is all zeros, so it has no cosine distance"))?;
        let mut code = Codes::new(values.len(), 1);
        code.push_vector(metric, RowId(0), values);
        Ok(Self { metric, values: values.to_vec(), scale, code })
    }

    pub fn metric(&self) -> Metric {
        self.metric
    }

    pub fn dimensions(&self) -> usize {
        self.values.len()
    }

    /// The exact score, or `None` for a vector that has no distance to anything.
    pub fn score(&self, other: &[f32]) -> Option<f64> {
        let score = match self.metric {
            Metric::L2 => sum_over(&self.values, other, |a, b| (a - b) * (a - b)),
            Metric::Dot => 0.0 - dot(&self.values, other),
            Metric::Cosine => {
                let (ours, theirs) = (self.scale, scale_of(self.metric, other)?);
                sum_over(&self.values, other, |a, b| (a * ours - b * theirs).powi(2))
            }
        };
        score.is_finite().then_some(score)
    }

    /// Lance's `_distance` for a score.
    pub fn distance(&self, score: f64) -> f32 {
        (match self.metric {
            Metric::L2 => score,
            Metric::Cosine => score / 2.0,
            Metric::Dot => 1.0 + score,
        }) as f32
    }

    /// The components as they are compared: for cosine, at unit length.
    pub(super) fn scaled(&self) -> Vec<f32> {
        self.values.iter().map(|&value| (f64::from(value) * self.scale) as f32).collect()
    }

    pub(super) fn probe(&self) -> Probe<'_> {
        Probe::new(self.code.get(0), Measure::of(self.metric), self.dimensions())
    }
}
