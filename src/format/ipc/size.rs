//! Finds from its headers alone what a stream would decode to, so that memory can be set aside first.

use bytes::Bytes;

use super::{Limits, Reader, malformed};
use crate::error::Result;

pub struct Size {
    /// Of all buffers, decompressed.
    pub bytes: usize,
    pub rows: usize,
}

pub fn size(bytes: Bytes, limits: Limits) -> Result<Size> {
    let mut reader = Reader::new(bytes, limits)?;
    while reader.skip()? {}
    Ok(Size { bytes: reader.bytes, rows: reader.rows })
}

impl Reader {
    /// As `message`, but it only counts.
    pub(super) fn skip(&mut self) -> Result<bool> {
        let Some(header) = self.header()? else { return Ok(false) };
        let message = arrow::ipc::root_as_message(&header).map_err(malformed)?;
        let (body, rows) = (self.take(message.bodyLength())?, message.header_as_record_batch());
        self.rows = self.rows.saturating_add(rows.map_or(0, |rows| rows.length() as usize));
        if let Some(batch) = rows.or_else(|| message.header_as_dictionary_batch()?.data()) {
            self.check(batch, &body)?;
        }
        Ok(true)
    }
}
