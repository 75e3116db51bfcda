//! The calls of the `Pennon` service.

use std::sync::Arc;

use pennon_client::proto::{self, pennon_server::Pennon};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::convert;
use super::reply::{self, Chunks, Stream};
use super::write::Writes;
use crate::error::Result;
use crate::query::{self, Trace};
use crate::table::{Catalog, Job};

type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Service {
    pub catalog: Arc<Catalog>,
    pub stopping: CancellationToken,
}

impl Service {
    async fn rows(
        &self,
        read: impl Future<Output = Result<Chunks>> + Send + 'static,
    ) -> Reply<Stream<proto::RowChunk>> {
        Ok(self.catalog.runtimes().read(read).await?.respond(&self.catalog))
    }

    async fn job(&self, table: &str, job: Job) -> Reply<Stream<proto::JobUpdate>> {
        Ok(reply::job(self.catalog.table(table).await?.start(job)))
    }

    async fn table_status(&self, name: &str, disk: bool) -> Result<proto::TableStatus> {
        let table = self.catalog.table(name).await?;
        let mut status = convert::table_status(name, table.status().await);
        if disk {
            status.disk_bytes = table.disk_use().await?.into_iter().map(|(kind, bytes)| (kind.into(), bytes)).collect();
        }
        Ok(status)
    }
}

#[tonic::async_trait]
impl Pennon for Service {
    async fn create_table(&self, request: Request<proto::CreateTableRequest>) -> Reply<proto::TableInfo> {
        let name = request.get_ref().table.clone();
        let table = self.catalog.create(&name, convert::definition(request.into_inner())?).await?;
        Ok(Response::new(convert::table_info(&table)?))
    }

    async fn open_table(&self, request: Request<proto::OpenTableRequest>) -> Reply<proto::TableInfo> {
        let table = self.catalog.adopt(&request.get_ref().table, convert::adoption(request.get_ref())).await?;
        Ok(Response::new(convert::table_info(&table)?))
    }

    async fn list_tables(&self, _: Request<proto::ListTablesRequest>) -> Reply<proto::ListTablesResponse> {
        Ok(Response::new(proto::ListTablesResponse { tables: self.catalog.list().await? }))
    }

    async fn drop_table(&self, request: Request<proto::DropTableRequest>) -> Reply<proto::Report> {
        let request = request.into_inner();
        Ok(Response::new(convert::report(self.catalog.drop_table(&request.table, request.purge).await?)))
    }

    async fn write(&self, request: Request<proto::WriteRequest>) -> Reply<proto::WriteAck> {
        let submitted = Writes::new(self, request.metadata()).submit(request.into_inner()).await?;
        Ok(Response::new(submitted.ack().await?))
    }

    type WriteStreamStream = Stream<proto::WriteAck>;

    async fn write_stream(&self, request: Request<Streaming<proto::WriteRequest>>) -> Reply<Self::WriteStreamStream> {
        Ok(Response::new(Writes::new(self, request.metadata()).stream(self, request.into_inner())))
    }

    type GetStream = Stream<proto::RowChunk>;

    async fn get(&self, request: Request<proto::GetRequest>) -> Reply<Self::GetStream> {
        let request = request.into_inner();
        let table = self.catalog.table(&request.table).await?;
        self.rows(async move {
            let rows = table.get(&convert::batch(request.keys)?, convert::columns(&table, request.columns)?).await?;
            Chunks::start(rows, Arc::default()).await
        })
        .await
    }

    type ScanStream = Stream<proto::RowChunk>;

    async fn scan(&self, request: Request<proto::ScanRequest>) -> Reply<Self::ScanStream> {
        let request = request.into_inner();
        let table = self.catalog.table(&request.table).await?;
        self.rows(async move {
            let (filter, columns) =
                (convert::filter(&table, request.filter)?, convert::columns(&table, request.columns)?);
            let (limit, trace) = (request.limit.map(|limit| limit as usize), Arc::new(Trace::new(request.explain)));
            Chunks::start(query::scan(table.view().await?, filter, columns, limit, trace.clone()).await?, trace).await
        })
        .await
    }

    async fn count(&self, request: Request<proto::CountRequest>) -> Reply<proto::CountResponse> {
        let request = request.into_inner();
        let table = self.catalog.table(&request.table).await?;
        let count = async move {
            let (filter, trace) = (convert::filter(&table, request.filter)?, Arc::new(Trace::new(request.explain)));
            let rows = query::count(table.view().await?, filter, trace.clone()).await? as u64;
            Ok(proto::CountResponse { rows, steps: convert::steps(&trace) })
        };
        Ok(Response::new(self.catalog.runtimes().read(count).await?))
    }

    type SearchStream = Stream<proto::RowChunk>;

    async fn search(&self, request: Request<proto::SearchRequest>) -> Reply<Self::SearchStream> {
        let request = request.into_inner();
        let table = self.catalog.table(&request.table).await?;
        self.rows(async move {
            let trace = Arc::new(Trace::new(request.explain));
            let search = convert::search(&table, request)?;
            Chunks::start(query::search(table.view().await?, search, trace.clone()).await?, trace).await
        })
        .await
    }

    type FlushStream = Stream<proto::JobUpdate>;

    async fn flush(&self, request: Request<proto::JobRequest>) -> Reply<Self::FlushStream> {
        self.job(&request.get_ref().table, Job::Flush).await
    }

    type CompactStream = Stream<proto::JobUpdate>;

    async fn compact(&self, request: Request<proto::JobRequest>) -> Reply<Self::CompactStream> {
        self.job(&request.get_ref().table, Job::Compact).await
    }

    type OptimizeStream = Stream<proto::JobUpdate>;

    async fn optimize(&self, request: Request<proto::OptimizeRequest>) -> Reply<Self::OptimizeStream> {
        let request = request.into_inner();
        let older_than = request.older_than_seconds.map(convert::duration).transpose()?;
        let retention = request.retention_seconds.map(convert::duration).transpose()?;
        self.job(&request.table, Job::Optimize { older_than, retention }).await
    }

    type VerifyStream = Stream<proto::JobUpdate>;

    async fn verify(&self, request: Request<proto::JobRequest>) -> Reply<Self::VerifyStream> {
        self.job(&request.get_ref().table, Job::Verify).await
    }

    async fn status(&self, request: Request<proto::StatusRequest>) -> Reply<proto::StatusResponse> {
        let proto::StatusRequest { table, disk } = request.into_inner();
        let mut tables = Vec::new();
        if table.is_empty() {
            for table in self.catalog.list().await? {
                let status = self.table_status(&table, disk).await;
                tables.push(status.unwrap_or_else(|error| proto::TableStatus {
                    table,
                    error: error.to_string(),
                    ..Default::default()
                }));
            }
        } else {
            tables.push(self.table_status(&table, disk).await?);
        }
        let budget = self.catalog.store().budget();
        Ok(Response::new(proto::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            memory_limit_bytes: budget.limit() as u64,
            memory_reserved_bytes: budget.reserved() as u64,
            memory_cached_bytes: budget.cache().bytes() as u64,
            tables,
        }))
    }
}
