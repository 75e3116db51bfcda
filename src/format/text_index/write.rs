//! The three ways to a stored index: from a memtable, from a generation's index, and from stored rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, LargeBinaryArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::{Field, Schema, SchemaRef};
use futures::TryStreamExt;
use futures::future::try_join_all;
use lance_core::ROW_ID;
use lance_encoding::constants::COMPRESSION_META_KEY;
use lance_index::pbold::InvertedIndexDetails;
use lance_index::scalar::inverted::builder::inverted_list_schema_for_version;
use lance_index::scalar::inverted::{
    COMPRESSED_POSITION_COL, DOCS_FILE, INVERT_LIST_FILE, METADATA_FILE, NUM_TOKEN_COL, TOKEN_FST_BYTES_COL,
    TOKEN_NEXT_ID_COL, TOKEN_TOTAL_LENGTH_COL, TOKENS_FILE,
};
use lance_table::format::IndexFile;
use object_store::ObjectStoreExt;

use super::encode::{Encoder, Postings};
use super::metadata::{self, Metadata};
use super::partition::Documents;
use super::partition_file;
use crate::error::{Error, Result};
use crate::format::file::{FileVersion, FileWriter};
use crate::format::index::{ColumnSource, IndexTarget, StoredIndex, WrittenIndex};
use crate::index::text::{Analyzer, Bm25, LiveText, TextSnapshot, Totals};
use crate::index::{Bits, RowId};
use crate::runtime::compute;
use crate::schema::{IndexKind, TextOptions};

const BATCH_BYTES: usize = 4 << 20;
/// Encoded postings, and the buffers that write them, take less than this part of the live index's size.
const ENCODED_SHARE: usize = 2;
/// The document number of a row that is not kept.
const LEFT_OUT: u32 = u32::MAX;

/// Rows that are not `live` are left out, so that stock Lance's statistics leave them out too.
pub async fn write(target: &IndexTarget, snapshot: &TextSnapshot, live: &Bits) -> Result<WrittenIndex> {
    let _memory = target.store.budget().reserve(snapshot.bytes() / ENCODED_SHARE);
    let mut writer = Writer::new(target)?;
    writer.partition(snapshot.clone(), live.iter().map(|offset| (offset, RowId::new(0, offset))).collect()).await?;
    writer.finish().await
}

/// Indexes as many rows as fit the job's memory, writes them as a partition, and starts again.
pub async fn build(target: &IndexTarget, source: &dyn ColumnSource) -> Result<WrittenIndex> {
    let budget = target.store.budget();
    let mut memory = budget.reserve(0);
    let mut writer = Writer::new(target)?;
    let mut chunks = source.scan(1);
    loop {
        let (mut index, mut rows) = (LiveText::new(options(target), &target.column_type)?, Vec::new());
        memory.resize(0);
        while memory.bytes() <= budget.job_bytes()
            && let Some(chunk) = chunks.try_next().await?
        {
            rows.extend((rows.len() as u32..).zip(chunk.rows));
            index = compute(move || {
                index.append(&chunk.values);
                Ok(index)
            })
            .await?;
            memory.resize(index.bytes() + index.bytes() / ENCODED_SHARE + 2 * size_of_val(&rows[..]));
        }
        writer.partition(index.snapshot(), rows).await?;
        if memory.bytes() <= budget.job_bytes() {
            return writer.finish().await;
        }
    }
}

/// Only the documents' file is written again. The store copies the others.
pub async fn promote(target: &IndexTarget, source: &StoredIndex, fragment: u32) -> Result<WrittenIndex> {
    let (Some(metadata), Some(details)) = (Metadata::read(source).await?, &source.metadata.index_details) else {
        return Err(Error::Invalid(format!("{} is a text index in a layout that Pennon cannot copy", source.folder)));
    };
    let mut files = Vec::new();
    let mut unchanged = vec![METADATA_FILE.to_owned()];
    for &id in &metadata.partitions {
        let documents = Documents::read(&source.store, &source.folder, id).await?;
        let rows = documents.rows.iter().map(|row| RowId::new(fragment, row.offset()).0).collect();
        files.push(
            write_file(target, partition_file(id, DOCS_FILE), vec![documents_batch(rows, documents.lengths)?]).await?,
        );
        unchanged.extend([TOKENS_FILE, INVERT_LIST_FILE].map(|file| partition_file(id, file)));
    }
    let copies = unchanged.into_iter().map(|name| async move {
        let path = target.folder.clone().join(name.as_str());
        target.store.objects().copy(&source.folder.clone().join(name.as_str()), &path).await?;
        Ok::<_, Error>(IndexFile { path: name, size_bytes: target.store.objects().head(&path).await?.size })
    });
    files.extend(try_join_all(copies).await?);
    Ok(WrittenIndex { details: prost_types::Any::clone(details), version: source.metadata.index_version, files })
}

fn options(target: &IndexTarget) -> &TextOptions {
    let IndexKind::Text(options) = &target.spec.kind else { unreachable!("the target chose this module by its kind") };
    options
}

struct Writer<'a> {
    target: &'a IndexTarget,
    analyzer: Arc<Analyzer>,
    postings_schema: SchemaRef,
    partitions: u64,
    files: Vec<IndexFile>,
}

impl<'a> Writer<'a> {
    fn new(target: &'a IndexTarget) -> Result<Self> {
        let analyzer = Analyzer::of(options(target))?;
        let params = analyzer.params();
        let stock = inverted_list_schema_for_version(params.has_positions(), params.resolved_format_version());
        let fields = Vec::from_iter(stock.fields().iter().map(|field| uncompressed(field)));
        let postings_schema = Arc::new(Schema::new_with_metadata(fields, stock.metadata().clone()));
        Ok(Self { target, analyzer, postings_schema, partitions: 0, files: Vec::new() })
    }

    /// `rows` are the snapshot's rows to keep, in ascending order, each with its address.
    async fn partition(&mut self, snapshot: TextSnapshot, rows: Vec<(u32, RowId)>) -> Result<()> {
        let schema = self.postings_schema.clone();
        let Some(files) = compute(move || encode(&snapshot, &rows, schema)).await? else { return Ok(()) };
        let files =
            files.map(|(file, batches)| write_file(self.target, partition_file(self.partitions, file), batches));
        self.files.extend(try_join_all(files).await?);
        self.partitions += 1;
        Ok(())
    }

    async fn finish(mut self) -> Result<WrittenIndex> {
        let params = self.analyzer.params();
        let batch = metadata::batch(params, self.partitions, self.postings_schema.metadata())?;
        self.files.push(write_file(self.target, METADATA_FILE.into(), vec![batch]).await?);
        Ok(WrittenIndex {
            details: prost_types::Any::from_msg(&InvertedIndexDetails::try_from(params)?).map_err(Error::internal)?,
            version: params.resolved_format_version().index_version() as i32,
            files: self.files,
        })
    }
}

/// Positions are packed already, and Lance would run zstd on each term's, though most are a few bytes.
fn uncompressed(field: &Field) -> Field {
    match field.name() == COMPRESSED_POSITION_COL {
        true => field.clone().with_metadata([(COMPRESSION_META_KEY.into(), "none".into())].into()),
        false => field.clone(),
    }
}

type PartitionFiles = [(&'static str, Vec<RecordBatch>); 3];

/// Nothing if none of the rows has a term.
fn encode(snapshot: &TextSnapshot, kept: &[(u32, RowId)], schema: SchemaRef) -> Result<Option<PartitionFiles>> {
    let all_lengths: Vec<u32> = snapshot.lengths().collect();
    let mut document_of = vec![LEFT_OUT; all_lengths.len()];
    let (mut rows, mut lengths) = (Vec::new(), Vec::new());
    for &(offset, row) in kept.iter().filter(|(offset, _)| all_lengths[*offset as usize] > 0) {
        document_of[offset as usize] = rows.len() as u32;
        rows.push(row.0);
        lengths.push(all_lengths[offset as usize]);
    }
    if rows.is_empty() {
        return Ok(None);
    }
    let bm25 = Bm25::new(Totals { rows: rows.len() as u64, terms: total(&lengths) });

    let (mut encoder, mut postings) = (Encoder::new(schema), Postings::default());
    let (mut terms, mut batches) = (Vec::new(), Vec::new());
    snapshot.for_each_term(|term, pieces| {
        let Postings { documents, uses, gaps } = &mut postings;
        [&mut *documents, uses, gaps].into_iter().for_each(Vec::clear);
        for piece in pieces {
            for (offset, positions) in piece.iter().filter(|(offset, _)| document_of[*offset as usize] != LEFT_OUT) {
                documents.push(document_of[offset as usize]);
                uses.push(positions.len() as u32);
                let mut before = 0;
                positions.iter().for_each(|&position| gaps.push(position - std::mem::replace(&mut before, position)));
            }
        }
        if !documents.is_empty() {
            if encoder.bytes() > BATCH_BYTES {
                batches.push(encoder.take_batch());
            }
            encoder.push(&postings, &lengths, bm25);
            terms.push(Box::from(term));
        }
    });
    batches.push(encoder.take_batch());
    let (tokens, documents) = (tokens_batch(terms)?, documents_batch(rows, lengths)?);
    Ok(Some([(TOKENS_FILE, vec![tokens]), (INVERT_LIST_FILE, batches), (DOCS_FILE, vec![documents])]))
}

fn tokens_batch(terms: Vec<Box<str>>) -> Result<RecordBatch> {
    // The first bytes, as a number, settle most comparisons without a look at the text.
    let start = |term: &str| term.bytes().zip((0..8).rev()).map(|(byte, at)| u64::from(byte) << (8 * at)).sum::<u64>();
    let mut sorted = Vec::from_iter(terms.iter().zip(0..).map(|(term, number)| (start(term), &**term, number)));
    sorted.sort_unstable();
    let fst =
        fst::Map::from_iter(sorted.into_iter().map(|(_, term, number)| (term, number))).map_err(Error::internal)?;
    let text_bytes = terms.iter().map(|term| term.len() as u64).sum();
    Ok(RecordBatch::try_from_iter([
        (TOKEN_FST_BYTES_COL, Arc::new(LargeBinaryArray::from_vec(vec![fst.as_fst().as_bytes()])) as ArrayRef),
        (TOKEN_NEXT_ID_COL, Arc::new(UInt32Array::from_value(terms.len() as u32, 1))),
        (TOKEN_TOTAL_LENGTH_COL, Arc::new(UInt64Array::from_value(text_bytes, 1))),
    ])?)
}

fn documents_batch(rows: Vec<u64>, lengths: Vec<u32>) -> Result<RecordBatch> {
    let terms = total(&lengths);
    let rows: ArrayRef = Arc::new(UInt64Array::from(rows));
    let mut batch =
        RecordBatch::try_from_iter([(ROW_ID, rows), (NUM_TOKEN_COL, Arc::new(UInt32Array::from(lengths)))])?;
    batch.schema_metadata_mut().insert("total_tokens".into(), terms.to_string());
    Ok(batch)
}

fn total(lengths: &[u32]) -> u64 {
    lengths.iter().copied().map(u64::from).sum()
}

/// The batches' schema gives the file its metadata.
async fn write_file(target: &IndexTarget, name: String, batches: Vec<RecordBatch>) -> Result<IndexFile> {
    let (path, schema) = (target.folder.clone().join(name.as_str()), batches[0].schema().as_ref().try_into()?);
    let mut file = FileWriter::create(&target.store, &path, schema, FileVersion::V2_1).await?;
    for batch in batches {
        file.write(&batch).await?;
    }
    Ok(IndexFile { path: name, size_bytes: file.finish().await? })
}
