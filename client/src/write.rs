//! What to write, and what came of it.

use arrow::array::RecordBatch;
use bytes::Bytes;

use crate::delivery::Parcel;
use crate::ipc::{decode_rows, encode_parts};
use crate::proto::write_request::Change;
use crate::proto::{Filter, WriteAck, WriteRequest};
use crate::{Error, MAX_REQUEST_BYTES, Result};

/// Leaves room for a request's other fields.
const MAX_PART_BYTES: usize = MAX_REQUEST_BYTES - (64 << 10);

/// One batch of changes. It is atomic in each shard, unless it is past the request limit and goes in parts.
#[derive(Debug, Clone)]
#[must_use]
pub struct Write {
    rows: Option<(RecordBatch, Wrap)>,
    request: WriteRequest,
}

type Wrap = fn(Bytes) -> Change;

impl Write {
    /// Inserts whole rows, replacing those with the same key.
    pub fn upsert(rows: RecordBatch) -> Self {
        Self::of(rows, Change::Upsert)
    }

    /// Sets the columns that `rows` has beside the key. A missing key is skipped.
    pub fn patch(rows: RecordBatch) -> Self {
        Self::of(rows, Change::Patch)
    }

    /// `keys` has the key's columns, and may have the sequence column.
    pub fn delete(keys: RecordBatch) -> Self {
        Self::of(keys, Change::Delete)
    }

    /// Deletes the rows that match, however many they are.
    pub fn delete_where(filter: impl Into<Filter>) -> Self {
        let request = WriteRequest { change: Some(Change::DeleteWhere(filter.into())), ..Default::default() };
        Self { rows: None, request }
    }

    /// Upserts `rows`, and deletes the other rows that match. It must fit one request.
    pub fn replace(rows: RecordBatch, filter: impl Into<Filter>) -> Self {
        let mut write = Self::upsert(rows);
        write.request.replace = Some(filter.into());
        write
    }

    /// Makes an upsert skip the rows whose keys exist.
    pub fn if_absent(mut self) -> Self {
        self.request.if_absent = true;
        self
    }

    /// Makes an upsert or a patch skip the rows whose value in `column` is the stored one.
    pub fn skip_unchanged(mut self, column: impl Into<String>) -> Self {
        self.request.skip_unchanged = column.into();
        self
    }

    /// Asks for [`Outcome::keys`].
    pub fn return_keys(mut self) -> Self {
        self.request.return_keys = true;
        self
    }

    fn of(rows: RecordBatch, wrap: Wrap) -> Self {
        Self { rows: Some((rows, wrap)), request: WriteRequest::default() }
    }

    /// With no table, producer or number yet.
    pub(crate) fn into_requests(self) -> Result<Vec<Parcel>> {
        let Some((rows, wrap)) = &self.rows else { return Ok(vec![(self.request, None)]) };
        let parts = encode_parts(rows, MAX_PART_BYTES)?;
        let count = parts.len() as u32;
        // Each part would delete the rows of the others.
        if count > 1 && self.request.replace.is_some() {
            return Err(Error::Invalid("a replace is limited to 256 MiB and 4,000,000 rows".into()));
        }
        let request = |(rows, part)| WriteRequest {
            change: Some(wrap(rows)),
            part,
            more: part + 1 < count,
            ..self.request.clone()
        };
        Ok(parts
            .into_iter()
            .zip(0..)
            .map(request)
            .map(|request| (request, (count == 1).then(|| rows.clone())))
            .collect())
    }
}

/// A predicate with no parameters. Users' values belong in [`Filter::with_parameters`].
impl From<&str> for Filter {
    fn from(sql: &str) -> Self {
        Self { sql: sql.to_owned(), ..Self::default() }
    }
}

impl Filter {
    /// `values` has one row, and a column for each `$name` in `sql`.
    pub fn with_parameters(sql: &str, values: &RecordBatch) -> Result<Self> {
        Ok(Self { parameters: crate::encode_rows(values)?, ..sql.into() })
    }
}

/// What the node did with some writes.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outcome {
    /// The rows or keys that were sent: `applied + skipped + duplicates`.
    pub rows: u64,
    pub applied: u64,
    /// Lost to a greater sequence, or left out by the write's condition.
    pub skipped: u64,
    /// Dealt with when they were sent before.
    pub duplicates: u64,
    /// Rows that a filter matched, and that were deleted for it. After a resend, this may be too low.
    pub deleted: u64,
    /// With [`Write::return_keys`], those of the rows that were not skipped.
    pub keys: Vec<RecordBatch>,
}

impl Outcome {
    pub(crate) fn add(&mut self, ack: WriteAck) -> Result<()> {
        self.rows += ack.rows;
        self.applied += ack.applied;
        self.skipped += ack.skipped;
        self.duplicates += ack.duplicates;
        self.deleted += ack.deleted;
        if !ack.keys.is_empty() {
            self.keys.push(decode_rows(&ack.keys)?);
        }
        Ok(())
    }
}
