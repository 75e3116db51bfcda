//! Reads a partition, or a piece of one, into the form that is searched.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{ArrowPrimitiveType, Float32Type, UInt8Type, UInt32Type, UInt64Type};
use futures::TryStreamExt;
use lance_core::ROW_ID;
use lance_index::vector::PQ_CODE_COLUMN;
use lance_index::vector::flat::storage::FLAT_COLUMN;

use super::layout::{Coding, GRAPH_FILE, GraphRows, Layout, OWN_CODES_COLUMNS, OWN_CODES_FILE, SQ_COLUMN, VECTOR_FILE};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::format::index::{IndexTarget, StoredIndex};
use crate::index::RowId;
use crate::index::vector::{Codebook, Codes, Edges, Outline, Packed, ProductCodes, Vectors, dimensions_of};
use crate::schema::Metric;

pub const BATCH_ROWS: u32 = 2048;
pub const GRAPH_COLUMNS: [&str; 3] = ["__vector_id", "__neighbors", "_distance"];
/// In no set of rows.
const NO_ROW: RowId = RowId(u64::MAX);

/// About what a node takes in memory, edges included.
pub fn bytes_per_node(dimensions: usize) -> usize {
    Codes::bytes_each(dimensions) + 80
}

/// A cache entry, named by the index's folder and the row at which the entry ends in the vector file.
pub enum Part {
    Codes(Arc<Packed>),
    Product(ProductCodes),
}

impl Cached for Part {
    fn bytes(&self) -> usize {
        match self {
            Self::Codes(packed) => packed.bytes(),
            Self::Product(codes) => codes.bytes(),
        }
    }
}

impl Part {
    /// How many of the index's rows the cache can hold as one entry.
    pub fn most_rows(index: &StoredIndex, layout: &Layout) -> u64 {
        (index.store.budget().limit() / 2 / bytes_per_node(layout.dimensions)) as u64
    }

    /// Caches what `target` is about to hold as its only partition.
    pub fn keep(packed: Arc<Packed>, target: &IndexTarget) {
        target.store.cache().insert(&target.folder, packed.codes.count() as u64, Arc::new(Self::Codes(packed)));
    }

    /// The index's only partition, if it has but one and that is cached.
    pub fn kept(index: &StoredIndex, layout: &Layout) -> Option<Arc<Packed>> {
        match index.store.cache().get::<Self>(&index.folder, layout.rows)?.as_ref() {
            Self::Codes(packed) if packed.codes.count() as u64 == layout.rows => Some(packed.clone()),
            _ => None,
        }
    }

    /// `rows` are some of the partition's. They come with a graph only if they are all of them.
    pub async fn get(index: &StoredIndex, layout: &Layout, partition: usize, rows: Range<u64>) -> Result<Arc<Self>> {
        let load = || async {
            let reader = Reader { index, layout, rows: rows.clone() };
            if let Coding::Product { codebook, transposed } = &layout.coding {
                return Ok(Self::Product(reader.product(codebook, *transposed, partition).await?));
            }
            let _memory = index.store.budget().reserve(reader.count() * bytes_per_node(layout.dimensions));
            let partition = &layout.partitions[partition];
            let graph = async {
                match &partition.graph {
                    Some(graph) if partition.vectors == rows => Ok(Some((reader.edges(graph).await?, graph.entry))),
                    _ => Ok(None),
                }
            };
            let (codes, graph) = futures::try_join!(reader.codes(), graph)?;
            Ok(Self::Codes(Packed::new(codes, graph).map_err(|reason| Error::damaged(&index.folder, reason))?.into()))
        };
        index.store.cache().get_or_load(&index.folder, rows.end, load).await
    }
}

/// The graph of the partition that has these rows, without its codes.
pub async fn outline(index: &StoredIndex, layout: &Layout, rows: Range<u64>, graph: &GraphRows) -> Result<Outline> {
    let reader = Reader { index, layout, rows };
    let (rows, edges) = futures::try_join!(row_ids(index, reader.rows.clone()), reader.edges(graph))?;
    Outline::new(layout.dimensions, rows, edges, graph.entry).map_err(|reason| Error::damaged(&index.folder, reason))
}

/// The table's row for each of these rows of the vector file.
pub async fn row_ids(index: &StoredIndex, rows: Range<u64>) -> Result<Vec<RowId>> {
    let file = FileReader::open(&index.store, &index.folder.clone().join(VECTOR_FILE)).await?;
    let batch = file.read(rows, &[ROW_ID]).await?;
    let rows = values::<UInt64Type>(batch.column(0)).map_err(|reason| Error::damaged(file.path(), reason))?;
    Ok(rows.iter().map(|&row| RowId(row)).collect())
}

struct Reader<'a> {
    index: &'a StoredIndex,
    layout: &'a Layout,
    rows: Range<u64>,
}

impl Reader<'_> {
    fn count(&self) -> usize {
        (self.rows.end - self.rows.start) as usize
    }

    async fn open(&self, name: &str) -> Result<FileReader> {
        FileReader::open(&self.index.store, &self.index.folder.clone().join(name)).await
    }

    /// Hands `each` the rows a batch at a time, and lets other searches run in between.
    async fn read(
        &self,
        name: &str,
        rows: Range<u64>,
        columns: &[&str],
        mut each: impl FnMut(&RecordBatch) -> Result<(), String>,
    ) -> Result<()> {
        let file = self.open(name).await?;
        let mut batches = file.stream(rows, columns, BATCH_ROWS).await?;
        while let Some(batch) = batches.try_next().await? {
            each(&batch).map_err(|reason| Error::damaged(file.path(), reason))?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn codes(&self) -> Result<Codes> {
        let Layout { metric, dimensions, ref coding, .. } = *self.layout;
        let (name, columns) = match coding {
            Coding::OwnRanges => (OWN_CODES_FILE, &OWN_CODES_COLUMNS[..]),
            Coding::Floats => (VECTOR_FILE, &[FLAT_COLUMN][..]),
            _ => (VECTOR_FILE, &[SQ_COLUMN][..]),
        };
        let (rows, mut codes) = (row_ids(self.index, self.rows.clone()).await?, Codes::new(dimensions, self.count()));
        let push_batch = |batch: &RecordBatch| {
            let rows = &rows[codes.count()..][..batch.num_rows()];
            match *coding {
                Coding::Floats => return push_floats(metric, rows, batch.column(0), &mut codes),
                Coding::OneRange { offset, step } => {
                    let all = rows.iter().zip(byte_rows(batch.column(0), dimensions)?);
                    all.for_each(|(&row, bytes)| codes.push_bytes(row, offset, step, bytes));
                }
                _ => {
                    let ranges =
                        values::<Float32Type>(batch.column(1))?.iter().zip(values::<Float32Type>(batch.column(2))?);
                    let all = rows.iter().zip(ranges).zip(byte_rows(batch.column(0), dimensions)?);
                    all.for_each(|((&row, (&offset, &step)), bytes)| codes.push_bytes(row, offset, step, bytes));
                }
            }
            Ok(())
        };
        self.read(name, self.rows.clone(), columns, push_batch).await?;
        Ok(codes)
    }

    async fn edges(&self, GraphRows { levels, .. }: &GraphRows) -> Result<Edges> {
        let (mut edges, mut row) = (Edges::new(self.count()), levels[0]);
        let push_batch = |batch: &RecordBatch| {
            let lists = batch.column(1).as_list_opt::<i32>().ok_or("its edges are not lists")?;
            let targets = values::<UInt32Type>(lists.values())?;
            for (&node, ends) in values::<UInt32Type>(batch.column(0))?.iter().zip(lists.offsets().windows(2)) {
                let level = levels.partition_point(|&start| start <= row) - 1;
                edges.push(level, node, &targets[ends[0] as usize..ends[1] as usize])?;
                row += 1;
            }
            Ok(())
        };
        self.read(GRAPH_FILE, levels[0]..levels[levels.len() - 1], &GRAPH_COLUMNS[..2], push_batch).await?;
        Ok(edges)
    }

    async fn product(&self, codebook: &Codebook, transposed: bool, partition: usize) -> Result<ProductCodes> {
        let (count, width) = (self.count(), codebook.code_bytes());
        let mut bytes = Vec::with_capacity(count * width);
        let push_batch = |batch: &RecordBatch| {
            byte_rows(batch.column(0), width)?.for_each(|row| bytes.extend_from_slice(row));
            Ok(())
        };
        self.read(VECTOR_FILE, self.rows.clone(), &[PQ_CODE_COLUMN], push_batch).await?;
        if !transposed {
            bytes = (0..bytes.len()).map(|at| bytes[at % count * width + at / count]).collect();
        }
        // Lance codes a vector's difference from its centroid, except under the dot product.
        let origin = match self.layout.metric {
            Metric::Dot => vec![0.0; self.layout.dimensions],
            _ => self.layout.centroids.get(partition).to_vec(),
        };
        Ok(ProductCodes::new(codebook, row_ids(self.index, self.rows.clone()).await?, bytes, origin))
    }
}

fn push_floats(metric: Metric, rows: &[RowId], column: &ArrayRef, codes: &mut Codes) -> Result<(), String> {
    if dimensions_of(column.data_type()) != Some(codes.dimensions()) {
        return Err(format!("its vectors are of type {}", column.data_type()));
    }
    let mut vectors = Vectors::new(column);
    for (at, &row) in rows.iter().enumerate() {
        // A graph's edges count every row, so one with no distance keeps its place.
        if !vectors.get(at).is_some_and(|vector| codes.push_vector(metric, row, vector)) {
            codes.push_bytes(NO_ROW, 0.0, 0.0, &[]);
        }
    }
    Ok(())
}

pub fn values<T: ArrowPrimitiveType>(column: &ArrayRef) -> Result<&[T::Native], String> {
    let wrong = || format!("a column holds {} instead of {}", column.data_type(), T::DATA_TYPE);
    Ok(column.as_primitive_opt::<T>().ok_or_else(wrong)?.values())
}

fn byte_rows(column: &ArrayRef, width: usize) -> Result<impl Iterator<Item = &[u8]>, String> {
    let lists = column.as_fixed_size_list_opt().filter(|lists| lists.value_length() as usize == width);
    let lists = lists.ok_or_else(|| format!("its codes are {} instead of {width} bytes", column.data_type()))?;
    Ok(values::<UInt8Type>(lists.values())?.chunks_exact(width))
}
