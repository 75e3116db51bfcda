//! What an index's files say about themselves: the metric, the partitions and how vectors are coded.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{AsArray, FixedSizeListArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type};
use bytes::Bytes;
use lance_index::pb;
use lance_index::vector::hnsw::HnswMetadata;
use lance_index::vector::ivf::storage::IvfModel;
use lance_index::vector::pq::storage::ProductQuantizationMetadata;
use lance_index::vector::sq::storage::ScalarQuantizationMetadata;
use object_store::{GetOptions, GetRange};
use prost::Message;
use serde::de::DeserializeOwned;

pub use lance_index::vector::SQ_CODE_COLUMN as SQ_COLUMN;
pub use lance_index::vector::hnsw::builder::HNSW_METADATA_KEY as HNSW_KEY;
pub use lance_index::vector::ivf::storage::IVF_METADATA_KEY as IVF_KEY;
pub use lance_index::vector::storage::STORAGE_METADATA_KEY as CODING_KEY;
pub use lance_index::{
    INDEX_AUXILIARY_FILE_NAME as VECTOR_FILE, INDEX_FILE_NAME as GRAPH_FILE, INDEX_METADATA_SCHEMA_KEY as INDEX_KEY,
};

use super::sketch::SKETCHES_KEY;
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::format::index::StoredIndex;
use crate::index::vector::{Centroids, Codebook, MAX_DIMENSIONS};
use crate::schema::Metric;

/// Row for row with the vector file: a code, and the offset and step that its bytes count in.
pub const OWN_CODES_FILE: &str = "codes.idx";
pub const OWN_CODES_COLUMNS: [&str; 3] = ["code", "offset", "step"];
/// In the graph file's metadata if the index has that file.
pub const OWN_CODES_KEY: &str = "pennon:codes";

pub enum Coding {
    /// Byte `b` stands for `offset + step * b`.
    OneRange {
        offset: f32,
        step: f32,
    },
    OwnRanges,
    Floats,
    Product {
        codebook: Codebook,
        transposed: bool,
    },
    /// One that Pennon cannot search.
    Other,
}

pub struct Partition {
    /// Its rows in the vector file.
    pub vectors: Range<u64>,
    pub graph: Option<GraphRows>,
}

impl Partition {
    pub fn rows(&self) -> usize {
        (self.vectors.end - self.vectors.start) as usize
    }
}

pub struct GraphRows {
    pub entry: u32,
    /// The rows of the graph file at which each level begins and the last one ends.
    pub levels: Vec<u64>,
}

pub struct Layout {
    pub metric: Metric,
    pub dimensions: usize,
    pub rows: u64,
    pub coding: Coding,
    /// One for each partition.
    pub centroids: Centroids,
    pub partitions: Vec<Partition>,
    /// The graph file's global buffer with each partition's sketch, or nothing.
    pub sketches: Vec<u32>,
}

struct Opened(Option<Arc<Layout>>);

impl Cached for Opened {
    fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |layout| {
            let codebook = if let Coding::Product { codebook, .. } = &layout.coding { codebook.bytes() } else { 0 };
            layout.centroids.bytes() + layout.partitions.len() * 128 + codebook
        })
    }
}

impl Layout {
    /// `None` if the index's metric is not one of Pennon's, or its files are of Lance's first format.
    pub async fn open(index: &StoredIndex) -> Result<Option<Arc<Self>>> {
        let read = || async { Ok(Opened(Self::read(index).await?.map(Arc::new))) };
        Ok(index.store.cache().get_or_load(&index.folder, 0, read).await?.0.clone())
    }

    async fn read(index: &StoredIndex) -> Result<Option<Self>> {
        let graphs = match FileReader::open(&index.store, &index.folder.clone().join(GRAPH_FILE)).await {
            Err(_) if is_first_format(index).await? => return Ok(None),
            opened => opened?,
        };
        let described: lance_index::IndexMetadata = parse(&graphs, metadata(&graphs, INDEX_KEY)?)?;
        let Ok(metric) = described.distance_type.parse() else { return Ok(None) };
        let vectors = FileReader::open(&index.store, &index.folder.clone().join(VECTOR_FILE)).await?;
        let (graph_ivf, vector_ivf) = futures::try_join!(read_ivf(&graphs), read_ivf(&vectors))?;

        let count = vector_ivf.lengths.len();
        let centroids = graph_ivf.centroids.as_ref().filter(|_| graph_ivf.num_partitions() == count);
        let centroids = centroids.filter(|centroids| centroids.value_length() > 0 && graph_ivf.lengths.len() == count);
        let centroids =
            centroids.ok_or_else(|| Error::damaged(graphs.path(), format!("it lacks {count} centroids")))?;
        let dimensions = centroids.value_length() as usize;
        let described_graphs: Vec<String> = list(&graphs, HNSW_KEY)?;
        let sketches = list(&graphs, SKETCHES_KEY)?;
        if !sketches.is_empty() && (sketches.len() != count || dimensions > MAX_DIMENSIONS) {
            return Err(Error::damaged(graphs.path(), "its sketches do not fit its partitions"));
        }
        let partition = |at: usize| {
            let rows = row_range(&vectors, &vector_ivf, at)?;
            let graph = described_graphs.get(at).filter(|_| !rows.is_empty());
            let graph = graph.map(|json| graph_rows(&graphs, row_range(&graphs, &graph_ivf, at)?, json)).transpose()?;
            Ok(Partition { vectors: rows, graph })
        };
        Ok(Some(Self {
            metric,
            dimensions,
            rows: vectors.rows(),
            coding: read_coding(&graphs, &vectors, &described.index_type, dimensions).await?,
            centroids: Centroids::new(floats(&graphs, centroids)?, dimensions),
            partitions: (0..count).map(partition).collect::<Result<_>>()?,
            sketches,
        }))
    }
}

/// Such a file ends with the version 0.1 or 0.2, and Lance's magic bytes.
async fn is_first_format(index: &StoredIndex) -> Result<bool> {
    let options = GetOptions { range: Some(GetRange::Suffix(8)), ..GetOptions::default() };
    let end = index.store.objects().get_opts(&index.folder.clone().join(GRAPH_FILE), options).await?.bytes().await?;
    Ok(matches!(*end, [0, 0, 1 | 2, 0, b'L', b'A', b'N', b'C']))
}

async fn read_coding(graphs: &FileReader, vectors: &FileReader, kind: &str, dimensions: usize) -> Result<Coding> {
    let described = || parse::<[String; 1]>(vectors, metadata(vectors, CODING_KEY)?);
    Ok(match kind {
        _ if graphs.schema().metadata.contains_key(OWN_CODES_KEY) => Coding::OwnRanges,
        "IVF_FLAT" | "IVF_HNSW_FLAT" => Coding::Floats,
        "IVF_SQ" | "IVF_HNSW_SQ" => {
            let ScalarQuantizationMetadata { bounds, .. } = parse(vectors, &described()?[0])?;
            let step = (bounds.end - bounds.start) / 255.0;
            // Lance rounds down, so a byte stands for the middle of its step.
            let (offset, step) = ((bounds.start + step / 2.0) as f32, step as f32);
            if offset.is_finite() && step.is_finite() { Coding::OneRange { offset, step } } else { Coding::Other }
        }
        "IVF_PQ" | "IVF_HNSW_PQ" => {
            let product: ProductQuantizationMetadata = parse(vectors, &described()?[0])?;
            let tensor = match product.codebook_position {
                0 => product.codebook_tensor.into(),
                buffer => vectors.global_buffer(buffer as u32).await?,
            };
            let tensor = pb::Tensor::decode(tensor).map_err(|error| Error::damaged(vectors.path(), error))?;
            let words = FixedSizeListArray::try_from(&tensor).map_err(|error| Error::damaged(vectors.path(), error))?;
            let codebook = Codebook::new(floats(vectors, &words)?, dimensions, product.num_sub_vectors, product.nbits);
            codebook.map_or(Coding::Other, |codebook| Coding::Product { codebook, transposed: product.transposed })
        }
        _ => Coding::Other,
    })
}

fn graph_rows(file: &FileReader, rows: Range<u64>, json: &str) -> Result<GraphRows> {
    let HnswMetadata { entry_point, level_offsets, .. } = parse(file, json)?;
    let levels: Vec<u64> = level_offsets.iter().map(|&offset| rows.start.saturating_add(offset as u64)).collect();
    if levels.len() < 2 || levels[0] != rows.start || !levels.is_sorted() || levels[levels.len() - 1] > rows.end {
        return Err(Error::damaged(file.path(), format!("levels {level_offsets:?} do not fit rows {rows:?}")));
    }
    Ok(GraphRows { entry: entry_point, levels })
}

fn row_range(file: &FileReader, ivf: &IvfModel, partition: usize) -> Result<Range<u64>> {
    let start = ivf.offsets[partition] as u64;
    let rows = start..start.saturating_add(ivf.lengths[partition].into());
    if rows.end > file.rows() {
        return Err(Error::damaged(file.path(), format!("it has {} rows, and not rows {rows:?}", file.rows())));
    }
    Ok(rows)
}

pub async fn ivf_buffer(file: &FileReader) -> Result<Bytes> {
    file.global_buffer(parse(file, metadata(file, IVF_KEY)?)?).await
}

async fn read_ivf(file: &FileReader) -> Result<IvfModel> {
    let message = pb::Ivf::decode(ivf_buffer(file).await?).map_err(|error| Error::damaged(file.path(), error))?;
    IvfModel::try_from(message).map_err(|error| Error::damaged(file.path(), error))
}

fn floats(file: &FileReader, vectors: &FixedSizeListArray) -> Result<Vec<f32>> {
    let values = cast(vectors.values(), &DataType::Float32).map_err(|error| Error::damaged(file.path(), error))?;
    Ok(values.as_primitive::<Float32Type>().values().to_vec())
}

fn metadata<'a>(file: &'a FileReader, key: &str) -> Result<&'a String> {
    file.schema().metadata.get(key).ok_or_else(|| Error::damaged(file.path(), format!("its metadata lacks '{key}'")))
}

/// A JSON list in the metadata, which is empty if it is not there.
fn list<T: DeserializeOwned>(file: &FileReader, key: &str) -> Result<Vec<T>> {
    file.schema().metadata.get(key).map_or(Ok(Vec::new()), |json| parse(file, json))
}

fn parse<T: DeserializeOwned>(file: &FileReader, json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::damaged(file.path(), error))
}
