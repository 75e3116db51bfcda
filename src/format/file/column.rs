//! Reads rows of one column of a data file, by the cheapest of three ways: straight from the file,
//! from decoded blocks in the cache, or through Lance's decoder.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, UInt32Array};
use arrow::compute::{concat, interleave, take};
use arrow::datatypes::DataType;
use lance_file::reader::ReaderProjection;
use smallvec::SmallVec;

use super::FileReader;
use super::blocks::Blocks;
use super::reader::detach;
use super::source::Source;
use super::zipped::Zipped;
use crate::budget::Cached;
use crate::error::Result;

/// One read decodes no more than this for the cache. Past that, it decodes only its own rows.
const LOAD_BYTES: usize = 8 << 20;
/// A scan keeps a column if that takes no more than one in so many of the budget's bytes.
const SCAN_SHARE: usize = 16;
/// Where one in so many rows is wanted, decoding them all is faster than skipping the others.
const DENSE: usize = 4;
/// What an array costs besides what Arrow counts.
const BLOCK_BYTES: usize = 128;

/// How likely the rows are to be read again, and so whether they are cached.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reuse {
    /// A few rows that a user asked for.
    Lookup,
    /// Many rows, as for a filter. Only columns that are small next to the cache are kept.
    Scan,
    /// Maintenance, which reads rows once.
    Never,
}

struct Block(ArrayRef);

impl Cached for Block {
    fn bytes(&self) -> usize {
        self.0.get_array_memory_size() + BLOCK_BYTES
    }
}

/// A block that a read needs.
struct Needed {
    rows: Range<u32>,
    /// How many of the read's rows it holds.
    wanted: usize,
    block: Option<Arc<Block>>,
}

pub(super) struct Column {
    source: Arc<Source>,
    projection: ReaderProjection,
    pub data_type: DataType,
    pub blocks: Blocks,
    zipped: Zipped,
}

impl Column {
    /// `projection` has one top-level field.
    pub fn new(source: &Arc<Source>, file: &FileReader, projection: ReaderProjection) -> Result<Self> {
        let field = &projection.schema.fields[0];
        let (data_type, leaves) = (field.data_type(), file.columns(&projection)?);
        let zipped = match leaves[..] {
            [leaf] if source.may_be_local() && !field.is_blob() => Zipped::new(leaf, &data_type),
            _ => Zipped::default(),
        };
        let blocks = Blocks::new(&leaves, file.rows() as u32, &data_type);
        Ok(Self { source: source.clone(), projection, data_type, blocks, zipped })
    }

    /// Reads some ascending rows, at least one, if that needs no waiting.
    pub fn read_now(&self, rows: &[u32]) -> Result<Option<ArrayRef>> {
        if let Some(array) = self.zipped.read(&self.source, &self.data_type, rows)? {
            return Ok(Some(array));
        }
        let cached: Option<SmallVec<[_; 10]>> =
            self.needed(rows).map(|needed| needed.block.is_some().then_some(needed)).collect();
        cached.map(|blocks| gather(&blocks, rows)).transpose()
    }

    /// Reads the rows that `read_now` would not.
    pub async fn load(&self, rows: &[u32], reuse: Reuse) -> Result<ArrayRef> {
        let keep = match reuse {
            Reuse::Lookup => true,
            Reuse::Scan => {
                !self.blocks.is_wide() && self.blocks.total_bytes() <= self.source.store.budget().limit() / SCAN_SHARE
            }
            Reuse::Never => false,
        };
        if !keep {
            return self.decode_rows(rows).await;
        }
        let mut needed: Vec<_> = self.needed(rows).collect();
        let missing: Vec<_> =
            needed.iter().filter(|needed| needed.block.is_none()).map(|needed| needed.rows.clone()).collect();
        if missing.iter().map(|block| self.blocks.bytes(block)).sum::<usize>() > LOAD_BYTES {
            return self.decode_rows(rows).await;
        }
        let (decoded, mut start) = (self.decode(missing).await?, 0);
        for needed in needed.iter_mut().filter(|needed| needed.block.is_none()) {
            let block = Arc::new(Block(detach(&decoded.slice(start, needed.rows.len()))));
            start += needed.rows.len();
            self.source.store.cache().insert(&self.source.path, self.part(&needed.rows), block.clone());
            needed.block = Some(block);
        }
        gather(&needed, rows)
    }

    fn needed<'a>(&'a self, rows: &'a [u32]) -> impl Iterator<Item = Needed> + 'a {
        self.blocks.holding(rows, self.source.is_local()).map(|(rows, wanted)| {
            let block = self.source.store.cache().get::<Block>(&self.source.path, self.part(&rows));
            // A block from before a nested field was renamed or dropped is of no use. Nor is one of the size that
            // suited the file before it came into the disk cache, or left it.
            let block = block.filter(|block| block.0.data_type() == &self.data_type && block.0.len() == rows.len());
            Needed { rows, wanted, block }
        })
    }

    fn part(&self, block: &Range<u32>) -> u64 {
        u64::from(self.projection.column_indices[0]) << 32 | u64::from(block.start)
    }

    async fn decode_rows(&self, rows: &[u32]) -> Result<ArrayRef> {
        let all = rows[0]..rows[rows.len() - 1] + 1;
        if all.len() == rows.len() || all.len() > rows.len() * DENSE {
            return self
                .decode(rows.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[run.len() - 1] + 1).collect())
                .await;
        }
        let wanted = UInt32Array::from_iter_values(rows.iter().map(|row| row - all.start));
        Ok(take(&self.decode(vec![all]).await?, &wanted, None)?)
    }

    async fn decode(&self, ranges: Vec<Range<u32>>) -> Result<ArrayRef> {
        let ranges = ranges.into_iter().map(|rows| rows.start.into()..rows.end.into()).collect();
        Ok(FileReader::over(&self.source).await?.decode(&self.projection, ranges).await?.column(0).clone())
    }
}

/// Picks rows out of the blocks that hold them.
fn gather(blocks: &[Needed], rows: &[u32]) -> Result<ArrayRef> {
    let arrays = blocks.iter().map(|needed| &needed.block.as_ref().expect("every block is loaded").0);
    let all = rows[0]..rows[rows.len() - 1] + 1;
    if all.len() == rows.len() {
        let slice = |(needed, array): (&Needed, &ArrayRef)| {
            array.slice(all.start.saturating_sub(needed.rows.start) as usize, needed.wanted)
        };
        let mut slices: SmallVec<[_; 1]> = blocks.iter().zip(arrays).map(slice).collect();
        return Ok(match slices.len() {
            1 => slices.remove(0),
            _ => concat(&slices.iter().map(AsRef::as_ref).collect::<Vec<_>>())?,
        });
    }
    let mut places = Vec::with_capacity(rows.len());
    for (block, needed) in blocks.iter().enumerate() {
        let rows = &rows[places.len()..][..needed.wanted];
        places.extend(rows.iter().map(|row| (block, (row - needed.rows.start) as usize)));
    }
    Ok(interleave(&arrays.map(AsRef::as_ref).collect::<Vec<&dyn Array>>(), &places)?)
}
