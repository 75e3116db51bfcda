//! Writes an `IVF_HNSW_SQ` index, one partition after another.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, FixedSizeListArray, Float32Array, ListArray, RecordBatch, UInt8Array, UInt32Array, UInt64Array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef};
use lance_core::ROW_ID;
use lance_core::datatypes::Schema;
use lance_index::pb::vector_index_details::{Compression, ScalarQuantization};
use lance_index::pb::{self, HnswParameters, VectorIndexDetails, VectorMetricType};
use lance_index::vector::DISTANCE_TYPE_KEY;
use lance_index::vector::hnsw::HnswMetadata;
use lance_index::vector::hnsw::builder::HnswBuildParams;
use lance_index::vector::ivf::storage::IvfModel;
use lance_index::vector::sq::storage::SQ_METADATA_KEY;
use lance_table::format::IndexFile;
use prost::Message;
use serde_json::json;

use super::layout::{
    CODING_KEY, GRAPH_FILE, HNSW_KEY, INDEX_KEY, IVF_KEY, OWN_CODES_COLUMNS, OWN_CODES_FILE, OWN_CODES_KEY, SQ_COLUMN,
    VECTOR_FILE,
};
use super::load::GRAPH_COLUMNS;
use super::range::{Ranges, convert};
use super::sketch::{self, SKETCHES_KEY};
use crate::error::{Error, Result};
use crate::format::file::{FileVersion, FileWriter};
use crate::format::index::{IndexTarget, WrittenIndex};
use crate::index::vector::{Cells, Codes, EDGES_CHOSEN, LEVELS, LINK_WIDTH, Packed, dimensions_of};
use crate::runtime::compute;
use crate::schema::Metric;

/// This version keeps codes and edges as plain arrays, which are the quickest to read back. Later ones
/// need a structural encoding forced on the lists, which adds a byte to every edge.
const VERSION: FileVersion = FileVersion::V2_0;
const BATCH_BYTES: usize = 4 << 20;

pub fn dimensions(target: &IndexTarget) -> usize {
    dimensions_of(&target.column_type).expect("only a vector column has a vector index")
}

pub struct IndexWriter<'a> {
    target: &'a IndexTarget,
    metric: Metric,
    range: Range<f64>,
    vectors: FileWriter,
    graphs: FileWriter,
    own_codes: Option<FileWriter>,
    vector_rows: IvfModel,
    graph_rows: IvfModel,
    centroids: Vec<f32>,
    /// The JSON for each partition's graph.
    described_graphs: Vec<String>,
    /// The buffer with each partition's sketch, if the index has them.
    sketches: Option<Vec<u32>>,
}

impl<'a> IndexWriter<'a> {
    pub async fn create(target: &'a IndexTarget, metric: Metric, ranges: Ranges) -> Result<Self> {
        let is_large = sketch::is_worthwhile(ranges.count(), dimensions(target));
        let (range, is_coarse) = ranges.choose();
        let nothing = Packed::new(Codes::new(dimensions(target), 0), None).map_err(Error::internal)?;
        let own_codes = own_code_batch(&nothing.codes, 0..0)?;
        Ok(Self {
            target,
            metric,
            vectors: create(target, VECTOR_FILE, vector_batch(&nothing.codes, 0..0, &range)?).await?,
            graphs: create(target, GRAPH_FILE, graph_batch(&nothing, metric, 0, Vec::new())?).await?,
            own_codes: if is_coarse { Some(create(target, OWN_CODES_FILE, own_codes).await?) } else { None },
            range,
            vector_rows: IvfModel::empty(),
            graph_rows: IvfModel::empty(),
            centroids: Vec::new(),
            described_graphs: Vec::new(),
            // A sketch counts all its rows in one unit too.
            sketches: (is_large && !is_coarse).then(Vec::new),
        })
    }

    pub async fn add_partition(&mut self, centroid: &[f32], packed: &Arc<Packed>) -> Result<()> {
        let (count, metric) = (packed.codes.count() as u32, self.metric);
        let batch_rows = BATCH_BYTES / centroid.len().max(256);
        for first in (0..count).step_by(batch_rows) {
            let nodes = first..count.min(first + batch_rows as u32);
            if let Some(file) = &mut self.own_codes {
                file.write(&own_code_batch(&packed.codes, nodes.clone())?).await?;
            }
            let (packed, range) = (packed.clone(), self.range.clone());
            self.vectors.write(&compute(move || vector_batch(&packed.codes, nodes, &range)).await?).await?;
        }

        let bottom: Vec<u32> = (0..count).collect();
        let mut levels = vec![bottom.as_slice()];
        levels.extend(packed.graph().iter().flat_map(|(edges, _)| edges.upper_levels()));
        levels.resize(LEVELS, &[]);
        let mut level_offsets = vec![0];
        for (level, nodes) in levels.into_iter().enumerate() {
            for nodes in nodes.chunks(batch_rows) {
                let (packed, nodes) = (packed.clone(), nodes.to_vec());
                self.graphs.write(&compute(move || graph_batch(&packed, metric, level, nodes)).await?).await?;
            }
            level_offsets.push(level_offsets[level] + nodes.len() as u32);
        }

        if let Some(sketches) = &mut self.sketches {
            let packed = packed.clone();
            let bytes = compute(move || Ok(sketch::encode(Cells::build(metric, &packed.codes)))).await?;
            sketches.push(self.graphs.add_global_buffer(bytes).await?);
        }

        self.centroids.extend_from_slice(centroid);
        self.vector_rows.add_partition(count);
        self.graph_rows.add_partition(level_offsets[LEVELS]);
        // Stock compaction fails unless this is byte for byte the JSON that Lance would write.
        let described = HnswMetadata {
            entry_point: packed.graph().map_or(0, |(_, entry)| entry),
            params: HnswBuildParams::default()
                .max_level(LEVELS as u16)
                .num_edges(EDGES_CHOSEN)
                .ef_construction(LINK_WIDTH),
            level_offsets: level_offsets.into_iter().map(|offset| offset as usize).collect(),
        };
        self.described_graphs.push(serde_json::to_string(&described).map_err(Error::internal)?);
        Ok(())
    }

    pub async fn finish(mut self) -> Result<WrittenIndex> {
        let (dimensions, metric) = (dimensions(self.target), self.metric.to_string());
        // Lance compares a query with the centroids only if both have the column's type.
        let centroids = fixed_lists(Arc::new(Float32Array::from(self.centroids)), dimensions);
        self.graph_rows.centroids = Some(cast(&centroids, &self.target.column_type)?.to_data().into());

        let coding = json!({"dim": dimensions, "num_bits": 8, "bounds": self.range}).to_string();
        self.vectors.add_metadata(DISTANCE_TYPE_KEY, metric.clone());
        self.vectors.add_metadata(CODING_KEY, json!([coding]).to_string());
        self.vectors.add_metadata(SQ_METADATA_KEY, coding);
        self.graphs.add_metadata(INDEX_KEY, json!({"type": "IVF_HNSW_SQ", "distance_type": metric}).to_string());
        self.graphs.add_metadata(HNSW_KEY, json!(self.described_graphs).to_string());
        if let Some(sketches) = &self.sketches {
            self.graphs.add_metadata(SKETCHES_KEY, json!(sketches).to_string());
        }
        if self.own_codes.is_some() {
            self.graphs.add_metadata(OWN_CODES_KEY, OWN_CODES_FILE.into());
        }
        for (file, rows) in [(&mut self.vectors, &self.vector_rows), (&mut self.graphs, &self.graph_rows)] {
            let buffer = file.add_global_buffer(pb::Ivf::try_from(rows)?.encode_to_vec().into()).await?;
            file.add_metadata(IVF_KEY, buffer.to_string());
        }

        let writers =
            [(VECTOR_FILE, Some(self.vectors)), (GRAPH_FILE, Some(self.graphs)), (OWN_CODES_FILE, self.own_codes)];
        let mut files = Vec::new();
        for (name, writer) in writers {
            if let Some(writer) = writer {
                files.push(IndexFile { path: name.into(), size_bytes: writer.finish().await? });
            }
        }
        Ok(WrittenIndex { details: details(self.metric), version: 1, files })
    }
}

async fn create(target: &IndexTarget, name: &str, like: RecordBatch) -> Result<FileWriter> {
    let schema = Schema::try_from(like.schema_ref().as_ref())?;
    FileWriter::create(&target.store, &target.folder.clone().join(name), schema, VERSION).await
}

fn details(metric: Metric) -> prost_types::Any {
    let metric = match metric {
        Metric::L2 => VectorMetricType::L2,
        Metric::Cosine => VectorMetricType::Cosine,
        Metric::Dot => VectorMetricType::Dot,
    };
    let (max_connections, construction_ef, max_level) = (EDGES_CHOSEN as u32, LINK_WIDTH as u32, LEVELS as u32);
    let details = VectorIndexDetails {
        metric_type: metric.into(),
        hnsw_index_config: Some(HnswParameters { max_connections, construction_ef, max_level }),
        compression: Some(Compression::Sq(ScalarQuantization { num_bits: 8 })),
        ..VectorIndexDetails::default()
    };
    prost_types::Any::from_msg(&details).expect("a vector has room for any message")
}

fn vector_batch(codes: &Codes, nodes: Range<u32>, range: &Range<f64>) -> Result<RecordBatch> {
    let mut bytes = vec![0; nodes.len() * codes.dimensions()];
    for (node, bytes) in nodes.clone().zip(bytes.chunks_exact_mut(codes.dimensions())) {
        convert(codes.get(node), range, bytes);
    }
    let rows = UInt64Array::from_iter_values(nodes.map(|node| codes.get(node).header.row));
    batch([ROW_ID, SQ_COLUMN], [Arc::new(rows), fixed_lists(Arc::new(UInt8Array::from(bytes)), codes.dimensions())])
}

fn own_code_batch(codes: &Codes, nodes: Range<u32>) -> Result<RecordBatch> {
    let bytes: Vec<&[u8]> = nodes.clone().map(|node| &codes.get(node).bytes()[..codes.dimensions()]).collect();
    let bytes = fixed_lists(Arc::new(UInt8Array::from(bytes.concat())), codes.dimensions());
    let offsets = Float32Array::from_iter_values(nodes.clone().map(|node| codes.get(node).header.offset));
    let steps = Float32Array::from_iter_values(nodes.map(|node| codes.get(node).header.step));
    batch(OWN_CODES_COLUMNS, [bytes, Arc::new(offsets), Arc::new(steps)])
}

/// Lance needs the edges' distances when it repairs a graph after deletes.
fn graph_batch(packed: &Packed, metric: Metric, level: usize, nodes: Vec<u32>) -> Result<RecordBatch> {
    let (mut targets, mut distances, mut ends) = (Vec::new(), Vec::new(), vec![0]);
    for &node in &nodes {
        let first = targets.len();
        targets.extend(packed.graph().iter().flat_map(|(edges, _)| edges.of(level, node)));
        packed.scores(metric, node, &targets[first..], &mut distances);
        ends.push(targets.len() as i32);
    }
    if metric == Metric::Dot {
        distances.iter_mut().for_each(|score| *score += 1.0);
    }
    let ends = OffsetBuffer::new(ends.into());
    let lists = |items: ArrayRef| Arc::new(ListArray::new(item(items.data_type()), ends.clone(), items, None));
    let (targets, distances) = (Arc::new(UInt32Array::from(targets)), Arc::new(Float32Array::from(distances)));
    batch(GRAPH_COLUMNS, [Arc::new(UInt32Array::from(nodes)), lists(targets), lists(distances)])
}

fn batch<const N: usize>(names: [&str; N], columns: [ArrayRef; N]) -> Result<RecordBatch> {
    let nullable = names.into_iter().zip(columns).map(|(name, column)| (name, column, true));
    Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
}

fn fixed_lists(items: ArrayRef, width: usize) -> ArrayRef {
    Arc::new(FixedSizeListArray::new(item(items.data_type()), width as i32, items, None))
}

fn item(data_type: &DataType) -> FieldRef {
    Arc::new(Field::new_list_field(data_type.clone(), true))
}
