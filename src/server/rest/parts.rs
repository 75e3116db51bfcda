//! Reads a body of any length, an Arrow IPC stream, as a series of batches that each fit one write.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use futures::TryStreamExt;

use super::{Call, Failure, Outcome};
use crate::error::Error;
use crate::format::ipc::Decoder;
use crate::runtime::compute_if_large;
use crate::server::limits;

/// Rows up to this size are one write, so they are stored or refused together.
const PART_BYTES: usize = 64 << 20;

pub(super) struct Parts {
    /// Gone once the stream has ended.
    decoder: Option<Decoder>,
    ready: VecDeque<RecordBatch>,
}

impl Default for Parts {
    fn default() -> Self {
        Self { decoder: Some(Decoder::new(limits::REQUEST)), ready: VecDeque::new() }
    }
}

impl Parts {
    /// A stream with no rows gives an empty batch.
    pub async fn first(&mut self, call: &mut Call) -> Outcome<RecordBatch> {
        self.next(call).await?.ok_or_else(|| Error::internal("a stream was read twice").into())
    }

    /// The caller is done with the part before.
    pub async fn next(&mut self, call: &mut Call) -> Outcome<Option<RecordBatch>> {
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
