//! `metadata.lance`: an index's options, partitions and codecs.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch};
use lance_index::pbold::InvertedIndexDetails;
use lance_index::scalar::InvertedIndexParams;
use lance_index::scalar::inverted::{
    DELETED_FRAGMENTS_COL, METADATA_FILE, POSITIONS_CODEC_KEY, POSITIONS_CODEC_PACKED_DELTA_V1, POSTING_TAIL_CODEC_KEY,
    POSTING_TAIL_CODEC_VARINT_DELTA_V1, TOKEN_SET_FORMAT_KEY,
};
use roaring::RoaringBitmap;

use crate::error::{Error, Result};
use crate::format::file::FileReader;
use crate::format::index::StoredIndex;
use crate::index::text::options_in;
use crate::schema::TextOptions;

const PARAMS_KEY: &str = "params";
const PARTITIONS_KEY: &str = "partitions";
const FST: &str = "fst";

pub(super) struct Metadata {
    /// Absent if no options give this index's parameters.
    pub options: Option<TextOptions>,
    pub partitions: Vec<u64>,
    /// Fragments whose rows in the index are out of date.
    pub stale_fragments: RoaringBitmap,
    /// Whether the last block of a list is in varints. Format 1 has 32-bit values there.
    pub varint_tails: bool,
    /// Whether there are positions, in the one codec that Pennon reads.
    pub positions: bool,
}

impl Metadata {
    /// Nothing for an index of list elements, and for layouts older than format 1 or newer than 3.
    pub(super) async fn read(index: &StoredIndex) -> Result<Option<Self>> {
        let details = index.metadata.index_details.as_ref().filter(|_| index.has_details("InvertedIndexDetails"));
        let Some(details) = details.filter(|_| (1..=3).contains(&index.metadata.index_version)) else {
            return Ok(None);
        };
        let details: InvertedIndexDetails =
            prost::Message::decode(&details.value[..]).map_err(|error| Error::damaged(&index.folder, error))?;
        if details.document_granularity != 0 {
            return Ok(None);
        }
        let file = FileReader::open(&index.store, &index.folder.clone().join(METADATA_FILE)).await?;
        let value = |key: &str| file.schema().metadata.get(key).map_or("", String::as_str);
        if value(TOKEN_SET_FORMAT_KEY) != FST {
            return Ok(None);
        }
        let mut stale_fragments = RoaringBitmap::new();
        if file.rows() > 0 && file.schema().field(DELETED_FRAGMENTS_COL).is_some() {
            let batch = file.read(0..1, &[DELETED_FRAGMENTS_COL]).await?;
            let bytes = batch.column(0).as_binary_opt::<i32>().map_or(&[][..], |column| column.value(0));
            stale_fragments =
                RoaringBitmap::deserialize_from(bytes).map_err(|error| Error::damaged(file.path(), error))?;
        }
        Ok(Some(Self {
            options: serde_json::from_str(value(PARAMS_KEY)).ok().and_then(|params| options_in(&params)),
            partitions: serde_json::from_str(value(PARTITIONS_KEY))
                .map_err(|error| Error::damaged(file.path(), error))?,
            stale_fragments,
            varint_tails: value(POSTING_TAIL_CODEC_KEY) == POSTING_TAIL_CODEC_VARINT_DELTA_V1,
            positions: value(POSITIONS_CODEC_KEY) == POSITIONS_CODEC_PACKED_DELTA_V1,
        }))
    }
}

/// The file's one row, with its keys in the schema. `codecs` are the keys of the postings' schema.
pub(super) fn batch(
    params: &InvertedIndexParams,
    partitions: u64,
    codecs: &HashMap<String, String>,
) -> Result<RecordBatch> {
    let mut keys = codecs.clone();
    keys.insert(PARAMS_KEY.into(), serde_json::to_string(params).map_err(Error::internal)?);
    keys.insert(PARTITIONS_KEY.into(), serde_json::Value::from_iter(0..partitions).to_string());
    keys.insert(TOKEN_SET_FORMAT_KEY.into(), FST.into());
    let mut none = Vec::new();
    RoaringBitmap::new().serialize_into(&mut none).map_err(Error::internal)?;
    let column: ArrayRef = Arc::new(BinaryArray::from_vec(vec![&none]));
    let mut batch = RecordBatch::try_from_iter([(DELETED_FRAGMENTS_COL, column)])?;
    *batch.schema_metadata_mut() = keys;
    Ok(batch)
}
