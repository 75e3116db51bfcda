//! A partition's 1-bit sketch as a global buffer of the graph file, which stock Lance ignores.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::layout::{GRAPH_FILE, Layout};
use super::load::row_ids;
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::format::index::StoredIndex;
use crate::index::RowId;
use crate::index::vector::{Cells, Codes, Line, Sketch};

/// In the graph file's metadata: a JSON list with the number of each partition's buffer.
pub const SKETCHES_KEY: &str = "pennon:sketches";
/// Fewer components have codes that are small already, and too few signs to tell rows apart.
const LEAST_DIMENSIONS: usize = 64;
/// Scanning the codes of fewer rows takes microseconds.
const LEAST_ROWS: usize = 2048;

pub fn is_worthwhile(rows: usize, dimensions: usize) -> bool {
    rows >= LEAST_ROWS && dimensions >= LEAST_DIMENSIONS
}

/// [`Cells`], with each centroid's bytes, offset and step apart.
#[derive(Message)]
struct Stored {
    #[prost(bytes = "bytes", tag = 1)]
    centroids: Bytes,
    #[prost(float, repeated, tag = 2)]
    offsets: Vec<f32>,
    #[prost(float, repeated, tag = 3)]
    steps: Vec<f32>,
    #[prost(uint32, repeated, tag = 4)]
    sizes: Vec<u32>,
    #[prost(uint32, repeated, tag = 5)]
    nodes: Vec<u32>,
    #[prost(double, tag = 6)]
    unit: f64,
    #[prost(bytes = "bytes", tag = 7)]
    blocks: Bytes,
}

pub fn encode(Cells { centroids, sizes, nodes, unit, blocks }: Cells) -> Bytes {
    let (offsets, steps) = centroids.headers().iter().map(|header| (header.offset, header.step)).unzip();
    let centroids = centroids.iter().flat_map(|code| &code.bytes()[..centroids.dimensions()]).copied().collect();
    let blocks = Bytes::copy_from_slice(bytemuck::cast_slice(&blocks));
    Stored { centroids, offsets, steps, sizes, nodes, unit, blocks }.encode_to_vec().into()
}

fn decode(bytes: Bytes, dimensions: usize, rows: &[RowId]) -> Result<Sketch, String> {
    let stored = Stored::decode(bytes).map_err(|error| error.to_string())?;
    let mut centroids = Codes::new(dimensions, stored.centroids.len() / dimensions);
    for ((bytes, &offset), &step) in stored.centroids.chunks_exact(dimensions).zip(&stored.offsets).zip(&stored.steps) {
        centroids.push_bytes(RowId(0), offset, step, bytes);
    }
    let blocks = stored.blocks.as_chunks().0.iter().map(|&line| Line(line)).collect();
    Sketch::new(Cells { centroids, sizes: stored.sizes, nodes: stored.nodes, unit: stored.unit, blocks }, rows)
}

impl Cached for Sketch {
    fn bytes(&self) -> usize {
        self.bytes()
    }
}

/// The index has sketches.
pub async fn get(index: &StoredIndex, layout: &Layout, partition: usize) -> Result<Arc<Sketch>> {
    let load = || async {
        let vectors = layout.partitions[partition].vectors.clone();
        let bytes = layout.partitions[partition].rows() * Sketch::bytes_per_row(layout.dimensions);
        let _memory = index.store.budget().reserve(2 * bytes);
        let file = FileReader::open(&index.store, &index.folder.clone().join(GRAPH_FILE)).await?;
        let (bytes, rows) =
            futures::try_join!(file.global_buffer(layout.sketches[partition]), row_ids(index, vectors))?;
        decode(bytes, layout.dimensions, &rows).map_err(|reason| Error::damaged(file.path(), reason))
    };
    index.store.cache().get_or_load(&index.folder, partition as u64, load).await
}
