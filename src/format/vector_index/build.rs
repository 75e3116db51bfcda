//! Builds an index from stored rows, in bounded memory.
//!
//! A sample of the rows trains the centroids, one pass sorts every row's code into its partition, and
//! then each partition in turn is linked and written.

use std::io;
use std::sync::Arc;

use futures::TryStreamExt;

use super::range::Ranges;
use super::spill::Buckets;
use super::writer::{IndexWriter, dimensions};
use crate::error::{Error, Result};
use crate::format::index::{ColumnChunk, ColumnSource, IndexTarget, WrittenIndex};
use crate::index::vector::{Centroids, Codes, Packed, Vectors};
use crate::runtime::compute;
use crate::schema::{IndexKind, Metric};

/// Smaller partitions link faster and let a search read less, but it has more of them to walk.
const PARTITION_ROWS: usize = 100_000;
/// Stock Lance probes only so many partitions by default, so they grow instead, while memory allows.
const PREFERRED_MOST_PARTITIONS: usize = 64;
const SAMPLE_PER_PARTITION: usize = 512;
const TRAINING_ROUNDS: usize = 11;

pub async fn build(target: &IndexTarget, source: &dyn ColumnSource) -> Result<WrittenIndex> {
    let IndexKind::Vector(metric) = target.spec.kind else { return Err(Error::internal("not a vector index")) };
    let (dimensions, rows, job_bytes) = (dimensions(target), source.rows(), target.store.budget().job_bytes());
    // A partition is held as a growing graph and as a packed one.
    let linking_bytes = 2 * Codes::bytes_each(dimensions) + 256;
    let most_rows = (job_bytes / 4 * 3 / linking_bytes).max(1024);
    let _memory = target.store.budget().reserve(job_bytes.min(2 * rows * linking_bytes));

    let partitions = match rows {
        _ if rows <= most_rows.min(2 * PARTITION_ROWS) => 1,
        _ => rows.div_ceil(PARTITION_ROWS).min(PREFERRED_MOST_PARTITIONS).max(rows.div_ceil(most_rows / 3 * 2)),
    };
    let centroids = Arc::new(match partitions {
        1 => Centroids::new(vec![0.0; dimensions], dimensions),
        _ => train(source, metric, dimensions, partitions, most_rows).await?,
    });
    let (mut buckets, ranges) = sort(source, metric, &centroids, dimensions, job_bytes / 4).await?;

    let mut writer = IndexWriter::create(target, metric, ranges).await?;
    let is_empty = (0..centroids.count()).all(|bucket| buckets.count(bucket) == 0);
    for bucket in 0..centroids.count() {
        // Rows that k-means cannot part are cut up, and share a centroid. Lance needs at least one partition.
        let count = buckets.count(bucket);
        let cuts = count.div_ceil(most_rows).max(usize::from(is_empty && bucket == 0));
        for cut in 0..cuts {
            let packed;
            (buckets, packed) = compute(move || {
                let codes = buckets.read(bucket, count * cut / cuts..count * (cut + 1) / cuts).map_err(spill_failed)?;
                Ok((buckets, Arc::new(Packed::build(metric, codes))))
            })
            .await?;
            writer.add_partition(centroids.get(bucket), &packed).await?;
        }
    }
    writer.finish().await
}

async fn train(
    source: &dyn ColumnSource,
    metric: Metric,
    dimensions: usize,
    partitions: usize,
    most_rows: usize,
) -> Result<Centroids> {
    let wanted = (partitions * SAMPLE_PER_PARTITION).min(most_rows).max(partitions);
    // An odd step is less likely to keep time with a pattern in the rows.
    let mut chunks = source.scan((source.rows() / wanted) | 1);
    let mut sample = Codes::new(dimensions, wanted);
    while let Some(chunk) = chunks.try_next().await? {
        encode(metric, &chunk, &mut sample);
    }
    compute(move || Ok(Centroids::train(&sample, partitions, TRAINING_ROUNDS))).await
}

async fn sort(
    source: &dyn ColumnSource,
    metric: Metric,
    centroids: &Arc<Centroids>,
    dimensions: usize,
    memory_bytes: usize,
) -> Result<(Buckets, Ranges)> {
    let (mut buckets, mut ranges) =
        (Buckets::new(dimensions, centroids.count(), memory_bytes), Ranges::new(source.rows()));
    let mut chunks = source.scan(1);
    while let Some(chunk) = chunks.try_next().await? {
        let centroids = centroids.clone();
        (buckets, ranges) = compute(move || {
            let mut codes = Codes::new(dimensions, chunk.rows.len());
            encode(metric, &chunk, &mut codes);
            ranges.note(&codes);
            for (code, bucket) in codes.iter().zip(centroids.assign(&codes)) {
                buckets.push(bucket, code).map_err(spill_failed)?;
            }
            Ok((buckets, ranges))
        })
        .await?;
    }
    Ok((buckets, ranges))
}

fn encode(metric: Metric, chunk: &ColumnChunk, codes: &mut Codes) {
    let mut vectors = Vectors::new(&chunk.values);
    for (at, &row) in chunk.rows.iter().enumerate() {
        if let Some(vector) = vectors.get(at) {
            codes.push_vector(metric, row, vector);
        }
    }
}

fn spill_failed(error: io::Error) -> Error {
    Error::Unavailable(format!("a vector index build cannot use {}: {error}", std::env::temp_dir().display()))
}
