//! The centroids that divide a large index into partitions.

use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::block::compare_all;
use super::code::{Codes, Measure, Probe, Rank};
use super::kernel::vectorized;
use super::query::Query;
use crate::index::RowId;
use crate::schema::Metric;

pub struct Centroids {
    values: Vec<f32>,
    codes: Codes,
}

impl Centroids {
    /// `values` holds one centroid after another. One that is not finite is taken as the origin.
    pub fn new(values: Vec<f32>, dimensions: usize) -> Self {
        let mut codes = Codes::new(dimensions, values.len() / dimensions);
        for centroid in values.chunks_exact(dimensions) {
            if !codes.push_vector(Metric::L2, RowId(0), centroid) {
                codes.push_bytes(RowId(0), 0.0, 0.0, &[]);
            }
        }
        Self { values, codes }
    }

    /// Lloyd's k-means, from random members of `sample`. Gives `count` centroids unless the sample is
    /// smaller, and at least one.
    pub fn train(sample: &Codes, count: usize, rounds: usize) -> Self {
        let (dimensions, count) = (sample.dimensions(), count.min(sample.count()));
        let mut members = vec![None; sample.count()];
        let seeds = rand::seq::index::sample(&mut SmallRng::seed_from_u64(0), sample.count(), count);
        seeds.iter().enumerate().for_each(|(centroid, seed)| members[seed] = Some(centroid));

        let mut centroids = Self::new(vec![0.0; count.max(1) * dimensions], dimensions);
        for round in 0..=rounds {
            if round > 0 {
                members = centroids.assign(sample).into_iter().map(Some).collect();
            }
            let (mut sums, mut sizes) = (vec![0.0; centroids.values.len()], vec![0u32; count]);
            for (code, centroid) in sample.iter().zip(&members).filter_map(|(code, member)| Some((code, (*member)?))) {
                let (offset, step) = (f64::from(code.header.offset), f64::from(code.header.step));
                let sums = sums[centroid * dimensions..][..dimensions].iter_mut().zip(code.bytes());
                vectorized(
                    #[inline(always)]
                    || sums.for_each(|(sum, &byte)| *sum += offset + step * f64::from(byte)),
                );
                sizes[centroid] += 1;
            }
            let mut values = centroids.values;
            for (at, value) in values.iter_mut().enumerate().take(count * dimensions) {
                if let size @ 1.. = sizes[at / dimensions] {
                    *value = (sums[at] / f64::from(size)) as f32;
                }
            }
            centroids = Self::new(values, dimensions);
        }
        centroids
    }

    pub(super) fn into_codes(self) -> Codes {
        self.codes
    }

    pub fn count(&self) -> usize {
        self.codes.count()
    }

    pub fn get(&self, centroid: usize) -> &[f32] {
        &self.values[centroid * self.codes.dimensions()..][..self.codes.dimensions()]
    }

    pub fn bytes(&self) -> usize {
        self.values.capacity() * 4 + self.codes.bytes()
    }

    /// The nearest centroid of each code.
    pub fn assign(&self, codes: &Codes) -> Vec<usize> {
        let probes = codes.iter().map(|code| Probe::new(code, Measure::Euclidean, codes.dimensions()));
        let mut nearest = Vec::with_capacity(codes.count());
        compare_all(
            probes,
            self.count(),
            |centroid| self.codes.get(centroid),
            |seeker| {
                nearest.push(seeker.nearest() as usize);
            },
        );
        nearest
    }

    /// Each centroid's score for `query`.
    pub fn scores(&self, query: &Query) -> Vec<f64> {
        let mut ranks = Vec::new();
        query.probe().rank_all(&self.codes.iter().collect::<Vec<_>>(), &mut ranks);
        ranks.into_iter().map(Rank::score).collect()
    }

    /// All the centroids, the most promising for `query` first.
    pub fn ordered(&self, query: &Query) -> Vec<usize> {
        let (mut order, scores): (Vec<_>, _) = ((0..self.count()).collect(), self.scores(query));
        order.sort_by(|&a, &b| scores[a].total_cmp(&scores[b]));
        order
    }
}
