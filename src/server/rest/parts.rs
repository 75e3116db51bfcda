//! Reads a body of any length, an Arrow IPC stream, as a series of batches that each fit one write.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, BufWriter, Seek};

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use futures::TryStreamExt;

use super::{Call, Failure, Outcome};
use crate::error::{Error, Result};
use crate::format::ipc::Decoder;
use crate::format::wal::column_bytes;
use crate::runtime::{compute, compute_if_large};
use crate::server::limits;

/// Rows up to this size are one write, so they are stored or refused together.
const PART_BYTES: usize = 64 << 20;

pub(super) struct Parts {
    /// Gone once the stream has ended.
    decoder: Option<Decoder>,
    ready: VecDeque<RecordBatch>,
    /// The parts that `check_all` has put aside.
    checked: Option<StreamReader<BufReader<File>>>,
}

impl Default for Parts {
    fn default() -> Self {
        Self { decoder: Some(Decoder::new(limits::REQUEST)), ready: VecDeque::new(), checked: None }
    }
}

impl Parts {
    /// A stream with no rows gives an empty batch.
    pub async fn first(&mut self, call: &mut Call) -> Outcome<RecordBatch> {
        self.next(call).await?.ok_or_else(|| Error::internal("a stream was read twice").into())
    }

    /// The caller is done with the part before.
    pub async fn next(&mut self, call: &mut Call) -> Outcome<Option<RecordBatch>> {
        if let Some(mut checked) = self.checked.take() {
            call.caller.release_request();
            let (rows, checked) = compute(move || Ok((checked.next().transpose().map_err(failed)?, checked))).await?;
            self.checked = Some(checked);
            call.caller.grow(0, rows.as_ref().map_or(0, |rows| column_bytes(rows.columns()))).await?;
            return Ok(rows);
        }
        if self.ready.is_empty()
            && let Some(decoder) = self.decoder.take()
        {
            call.caller.release_request();
            self.read(decoder, call).await?;
        }
        Ok(self.ready.pop_front())
    }

    pub fn may_have_more(&self) -> bool {
        !self.ready.is_empty() || self.decoder.is_some()
    }

    /// Has `check` see `first` and every part after it, and then starts over. So an overwrite destroys nothing for
    /// rows that are then refused or never arrive. Several parts wait in a temporary file meanwhile.
    pub async fn check_all<F: Future<Output = Result<()>>>(
        &mut self,
        call: &mut Call,
        first: RecordBatch,
        check: impl Fn(RecordBatch) -> F,
    ) -> Outcome<RecordBatch> {
        if !self.may_have_more() {
            check(first.clone()).await?;
            return Ok(first);
        }
        let file = BufWriter::new(tempfile::tempfile().map_err(failed)?);
        let (mut aside, mut next) = (StreamWriter::try_new(file, first.schema_ref()).map_err(failed)?, Some(first));
        while let Some(rows) = next {
            check(rows.clone()).await?;
            aside = compute(move || aside.write(&rows).map(|()| aside).map_err(failed)).await?;
            next = self.next(call).await?;
        }
        let mut file = aside.into_inner().map_err(failed)?.into_inner().map_err(failed)?;
        file.rewind().map_err(failed)?;
        self.checked = Some(StreamReader::try_new_buffered(file, None).map_err(failed)?);
        self.first(call).await
    }

    async fn read(&mut self, mut decoder: Decoder, call: &mut Call) -> Outcome<()> {
        let part_bytes = PART_BYTES.min(call.caller.budget().write_bytes() / 2);
        let has_more = loop {
            if decoder.gather(part_bytes)? {
                break true;
            }
            match call.body.try_next().await.map_err(Failure::of_body)? {
                Some(bytes) => decoder.push(&bytes),
                None => break decoder.finish().map(|()| false)?,
            }
        };
        let bytes = decoder.decoded_bytes();
        call.caller.grow(decoder.gathered_bytes(), bytes).await?;
        let decode = move || {
            let (schema, batches) = decoder.take()?;
            Ok((concat_batches(&schema, &batches).map_err(Error::invalid)?, decoder))
        };
        let (rows, decoder) = compute_if_large(bytes, decode).await?;
        let step = rows.num_rows().div_ceil(bytes.div_ceil(part_bytes).max(1)).max(1);
        let slice = |start: usize| rows.slice(start, step.min(rows.num_rows() - start));
        self.ready = (0..rows.num_rows().max(1)).step_by(step).map(slice).collect();
        self.decoder = has_more.then_some(decoder);
        Ok(())
    }
}

fn failed(error: impl Display) -> Error {
    Error::Unavailable(format!("an overwrite's temporary file in {} failed: {error}", std::env::temp_dir().display()))
}
