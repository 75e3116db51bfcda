//! A connection to a node.

use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::proto::pennon_client::PennonClient;
use crate::proto::{
    At, ChangesRequest, Columns, CursorsRequest, CursorsResponse, GetRequest, LastAppliedRequest, ScanRequest,
    SearchRequest,
};
use crate::retry::Retry;
use crate::writer::Identity;
use crate::{
    Changes, Credentials, Error, MAX_REQUEST_BYTES, Options, Outcome, Producer, Result, Rows, Write, Writer,
    encode_rows,
};

/// The generated client, with the connection and the API key.
pub type Stub = PennonClient<InterceptedService<Channel, Credentials>>;

/// Clones share one connection, which is opened again by the first call after it breaks.
#[derive(Debug, Clone)]
pub struct Client {
    stub: Stub,
    options: Arc<Options>,
    /// Writes that overlap need different producers. They are used again, since the node remembers each for a day.
    idle_producers: Arc<Mutex<Vec<Identity>>>,
}

impl Client {
    /// With [`Options::from_env`].
    pub async fn connect(address: &str) -> Result<Self> {
        Self::connect_with(address, Options::from_env()).await
    }

    /// `address` is `HOST:PORT`, or that after `http://` or `https://`. Fails at once if no node is there.
    pub async fn connect_with(address: &str, options: Options) -> Result<Self> {
        let credentials = options.credentials()?;
        let channel = options.endpoint(address)?.connect().await;
        let channel = channel.map_err(|source| Error::Connect { address: address.to_owned(), source })?;
        let stub = PennonClient::with_interceptor(channel, credentials).max_decoding_message_size(MAX_REQUEST_BYTES);
        Ok(Self { stub, options: Arc::new(options), idle_producers: Arc::default() })
    }

    /// For the calls that carry no rows: tables, counts, jobs and status.
    pub fn stub(&self) -> Stub {
        self.stub.clone()
    }

    /// Returns once the write is durable and searchable. It is sent again as needed, and applied once.
    pub async fn write(&self, table: &str, write: Write) -> Result<Outcome> {
        let idle = || self.idle_producers.lock().expect("nothing panics under this lock");
        let identity = idle().pop().unwrap_or_else(Identity::new);
        let mut writer = Writer::new(self, table, identity);
        writer.send(write).await?;
        let outcome = writer.wait().await?;
        // One whose write failed or was cancelled is not used again, since that write may still be on its way.
        idle().push(writer.identity);
        Ok(outcome)
    }

    /// For many writes in order. It must be called within a Tokio runtime.
    pub fn writer(&self, table: &str) -> Writer {
        Writer::new(self, table, Identity::new())
    }

    /// As [`writer`](Self::writer), under a name that outlasts the program. Use a name in one place at a time.
    pub fn producer(&self, table: &str, name: &str) -> Producer {
        Producer::new(self, table, name)
    }

    /// The producer's highest number whose batch every shard has applied.
    pub async fn last_applied(&self, table: &str, producer: &str) -> Result<Option<u64>> {
        let request = LastAppliedRequest { table: table.to_owned(), producer: producer.to_owned() };
        Ok(self.stub().last_applied(request).await?.into_inner().number)
    }

    /// The rows of `keys`, in their order. Missing keys are left out.
    pub async fn get(&self, table: &str, keys: &RecordBatch, columns: Option<Columns>) -> Result<Rows> {
        self.get_at(table, keys, columns, None).await
    }

    /// As `get`, at a version or a tag.
    pub async fn get_at(
        &self,
        table: &str,
        keys: &RecordBatch,
        columns: Option<Columns>,
        at: Option<At>,
    ) -> Result<Rows> {
        let request = GetRequest { table: table.to_owned(), keys: encode_rows(keys)?, columns, at };
        Ok(Rows::new(self.stub().get(request).await?.into_inner()))
    }

    /// The matching rows of one snapshot, in no particular order.
    pub async fn scan(&self, request: ScanRequest) -> Result<Rows> {
        Ok(Rows::new(self.stub().scan(request).await?.into_inner()))
    }

    /// The best rows first.
    pub async fn search(&self, request: SearchRequest) -> Result<Rows> {
        Ok(Rows::new(self.stub().search(request).await?.into_inner()))
    }

    /// The two ends of the change feed.
    pub async fn cursors(&self, table: &str) -> Result<CursorsResponse> {
        Ok(self.stub().cursors(CursorsRequest { table: table.to_owned() }).await?.into_inner())
    }

    /// The change feed. With no `after`, it starts at the time of this call.
    pub async fn changes(&self, mut request: ChangesRequest) -> Result<Changes> {
        // Left to the node, "the present" would move with each reconnection, and leave a gap.
        if request.after.is_empty() {
            request.after = self.cursors(&request.table).await?.latest;
        }
        Ok(Changes::new(self.stub(), self.retry(), request))
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(&self.options)
    }
}
