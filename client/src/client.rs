//! A connection to a node, or to a cluster.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use arrow::array::RecordBatch;
use tokio::time::Instant;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Channel;

use crate::link::Link;
use crate::nodes::Nodes;
use crate::proto::pennon_client::PennonClient;
use crate::proto::{
    At, ChangesRequest, Columns, CountRequest, CountResponse, CursorsRequest, CursorsResponse, GetRequest,
    IdentifyRequest, LastAppliedRequest, ScanRequest, SearchRequest,
};
use crate::retry::Retry;
use crate::writer::Identity;
use crate::{Changes, Credentials, Error, Options, Outcome, Producer, Result, Rows, Write, Writer, encode_rows};

/// Longer than a node holds a call while shards move.
const WORKING: Duration = Duration::from_secs(30);

/// The generated client, with the connection and the API key.
pub type Stub = PennonClient<InterceptedService<Channel, Credentials>>;

/// Clones share their connections, each of which is opened again by the first call after it breaks.
#[derive(Debug, Clone)]
pub struct Client {
    pub(crate) nodes: Arc<Nodes>,
    options: Arc<Options>,
    /// Writes that overlap need different producers. They are used again, since the node remembers each for a day.
    idle_producers: Arc<Mutex<Vec<Identity>>>,
}

impl Client {
    /// With [`Options::from_env`].
    pub async fn connect(address: &str) -> Result<Self> {
        Self::connect_with(address, Options::from_env()).await
    }

    /// `address` is `HOST:PORT`, or that after `http://` or `https://`. Several nodes of a cluster have commas between.
    /// Fails at once if no node is there.
    pub async fn connect_with(address: &str, options: Options) -> Result<Self> {
        let nodes = Nodes::connect(address, &options).await?;
        Ok(Self { nodes, options: Arc::new(options), idle_producers: Arc::default() })
    }

    /// For calls that must not be repeated, on a node that was there when last called.
    pub fn stub(&self) -> Stub {
        self.nodes.any().stub.clone()
    }

    /// As `stub`, on a node that has just answered.
    pub async fn live_stub(&self) -> Result<Stub> {
        self.repeat(IdentifyRequest {}, async |mut stub, request| stub.identify(request).await.map(|_| stub)).await
    }

    /// Makes a call that is safe to repeat. Where there are several nodes, it goes on through another if one fails.
    pub async fn repeat<R: Clone, T, E: Into<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        request: R,
        call: impl Fn(Stub, R) -> F,
    ) -> Result<T> {
        self.repeat_from(self.nodes.any(), request, call).await
    }

    async fn repeat_from<R: Clone, T, E: Into<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        mut link: Arc<Link>,
        request: R,
        call: impl Fn(Stub, R) -> F,
    ) -> Result<T> {
        let mut retry = self.retry();
        loop {
            let started = Instant::now();
            let error = match call(link.stub.clone(), request.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error.into(),
            };
            if !self.nodes.are_several() {
                return Err(error);
            }
            self.nodes.failed(&link, &error);
            // A job that ran for hours on its second node is not one long outage.
            if started.elapsed() > WORKING {
                retry.succeeded();
            }
            retry.failed(error).await?;
            link = self.nodes.any();
        }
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
        Ok(self.repeat(request, async |mut stub, request| stub.last_applied(request).await).await?.into_inner().number)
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
        self.repeat_from(self.nodes.pick(table), request, async |mut stub, request| {
            Rows::begin(stub.get(request).await?).await
        })
        .await
    }

    /// The matching rows of one snapshot, in no particular order.
    pub async fn scan(&self, request: ScanRequest) -> Result<Rows> {
        let owner = self.nodes.pick(&request.table);
        self.repeat_from(owner, request, async |mut stub, request| Rows::begin(stub.scan(request).await?).await).await
    }

    /// The number of matching rows.
    pub async fn count(&self, request: CountRequest) -> Result<CountResponse> {
        let owner = self.nodes.pick(&request.table);
        Ok(self.repeat_from(owner, request, async |mut stub, request| stub.count(request).await).await?.into_inner())
    }

    /// The best rows first.
    pub async fn search(&self, request: SearchRequest) -> Result<Rows> {
        let owner = self.nodes.pick(&request.table);
        self.repeat_from(owner, request, async |mut stub, request| Rows::begin(stub.search(request).await?).await).await
    }

    /// The two ends of the change feed.
    pub async fn cursors(&self, table: &str) -> Result<CursorsResponse> {
        let request = CursorsRequest { table: table.to_owned() };
        Ok(self.repeat(request, async |mut stub, request| stub.cursors(request).await).await?.into_inner())
    }

    /// The change feed. With no `after`, it starts at the time of this call.
    pub async fn changes(&self, mut request: ChangesRequest) -> Result<Changes> {
        // Left to the node, "the present" would move with each reconnection, and leave a gap.
        if request.after.is_empty() {
            request.after = self.cursors(&request.table).await?.latest;
        }
        Ok(Changes::new(self.nodes.clone(), self.retry(), request))
    }

    pub(crate) fn retry(&self) -> Retry {
        Retry::new(&self.options)
    }
}
