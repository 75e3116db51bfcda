//! A connection to a node.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arrow::array::RecordBatch;
use bytes::Bytes;
use tonic::transport::{Channel, Endpoint};
use uuid::Uuid;

use crate::ipc::encode_parts;
use crate::proto::pennon_client::PennonClient;
use crate::proto::write_request::Change;
use crate::proto::{Columns, GetRequest, ScanRequest, SearchRequest, WriteRequest};
use crate::{Error, MAX_REQUEST_BYTES, Result, Rows, Writer, encode_rows};

/// Leaves room for a request's other fields.
const MAX_PART_BYTES: usize = MAX_REQUEST_BYTES - (64 << 10);

/// HTTP/2's default window of 64 KiB would make a large reply wait on round trips.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A job may be silent for hours, so a node that has vanished is found by pings, not by a deadline.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// Clones share the connection, the producer id and the numbering of batches.
#[derive(Debug, Clone)]
pub struct Client {
    stub: PennonClient<Channel>,
    producer: Uuid,
    batches: Arc<AtomicU64>,
}

impl Client {
    /// `address` is `HOST:PORT`, or that after `http://`.
    pub async fn connect(address: &str) -> Result<Self> {
        let authority = address.strip_prefix("http://").unwrap_or(address);
        let endpoint = Endpoint::from_shared(format!("http://{authority}"))
            .ok()
            .filter(|endpoint| endpoint.uri().port().is_some());
        let channel = endpoint
            .ok_or_else(|| Error::Address(address.to_owned()))?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .connect()
            .await
            .map_err(|source| Error::Connect { address: address.to_owned(), source })?;
        let stub = PennonClient::new(channel).max_decoding_message_size(MAX_REQUEST_BYTES);
        Ok(Self { stub, producer: Uuid::new_v4(), batches: Arc::default() })
    }

    /// For the calls that carry no rows: tables, counts, jobs and status.
    pub fn stub(&self) -> PennonClient<Channel> {
        self.stub.clone()
    }

    /// Returns once the rows are durable and searchable. A batch past the request limit goes in parts.
    pub async fn upsert(&self, table: &str, rows: &RecordBatch) -> Result<()> {
        self.write(table, rows, Change::Upsert).await
    }

    pub async fn delete(&self, table: &str, keys: &RecordBatch) -> Result<()> {
        self.write(table, keys, Change::Delete).await
    }

    pub async fn writer(&self, table: &str) -> Result<Writer> {
        Writer::open(self.clone(), table).await
    }

    pub async fn get(&self, table: &str, keys: &RecordBatch, columns: Option<Columns>) -> Result<Rows> {
        let request = GetRequest { table: table.to_owned(), keys: encode_rows(keys)?, columns };
        Ok(Rows::new(self.stub().get(request).await?.into_inner()))
    }

    pub async fn scan(&self, request: ScanRequest) -> Result<Rows> {
        Ok(Rows::new(self.stub().scan(request).await?.into_inner()))
    }

    pub async fn search(&self, request: SearchRequest) -> Result<Rows> {
        Ok(Rows::new(self.stub().search(request).await?.into_inner()))
    }

    async fn write(&self, table: &str, rows: &RecordBatch, change: fn(Bytes) -> Change) -> Result<()> {
        for request in self.requests(table, rows, change)? {
            self.stub().write(request).await?;
        }
        Ok(())
    }

    pub(crate) fn requests(
        &self,
        table: &str,
        rows: &RecordBatch,
        change: fn(Bytes) -> Change,
    ) -> Result<Vec<WriteRequest>> {
        let request = |part| WriteRequest {
            table: table.to_owned(),
            producer: self.producer.to_string(),
            number: self.batches.fetch_add(1, Ordering::Relaxed) + 1,
            change: Some(change(part)),
            anonymous: true,
            ..Default::default()
        };
        Ok(encode_parts(rows, MAX_PART_BYTES)?.into_iter().map(request).collect())
    }
}
