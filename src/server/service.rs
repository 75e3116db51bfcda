//! The calls of the `Pennon` service.

use std::sync::Arc;

use pennon_client::proto::{self, pennon_server::Pennon};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming};

use super::access::{Caller, Right};
use super::catalog;
use super::reply::{self, Chunks, Stream};
use super::write::Writes;
use super::{blobs, columns, convert, history, peers, status};
use crate::error::Result;
use crate::query::{self, Trace};
use crate::table::Job;

pub(super) type Reply<T> = Result<Response<T>, Status>;

pub(super) struct Service {
    pub id: uuid::Uuid,
    pub stopping: CancellationToken,
}

async fn rows(
    caller: &Caller,
    read: impl Future<Output = Result<Chunks>> + Send + 'static,
) -> Reply<Stream<proto::RowChunk>> {
    Ok(caller.runtimes().read(read).await?.respond(caller))
}

async fn job(request: Request<proto::JobRequest>, right: Right, job: Job) -> Reply<Stream<proto::JobUpdate>> {
    let (caller, request) = Caller::of(request)?;
    Ok(reply::job(caller.table(&request.table, right).await?.start(job)))
}

#[tonic::async_trait]
impl Pennon for Service {
    async fn create_table(&self, request: Request<proto::CreateTableRequest>) -> Reply<proto::TableInfo> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(catalog::create(caller, request).await?))
    }

    async fn register_table(&self, request: Request<proto::RegisterTableRequest>) -> Reply<proto::TableInfo> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(catalog::register(caller, request).await?))
    }

    async fn deregister_table(&self, request: Request<proto::TableRequest>) -> Reply<proto::TableEntry> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(catalog::deregister(caller, &request.table).await?))
    }

    async fn describe_table(&self, request: Request<proto::TableRequest>) -> Reply<proto::TableEntry> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(catalog::describe(caller, &request.table).await?))
    }

    async fn create_namespace(&self, request: Request<proto::CreateNamespaceRequest>) -> Reply<proto::NamespaceInfo> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(catalog::create_namespace(caller, request).await?))
    }

    async fn describe_namespace(&self, request: Request<proto::NamespaceRequest>) -> Reply<proto::NamespaceInfo> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(catalog::describe_namespace(caller, request.namespace).await?))
    }

    async fn drop_namespace(
        &self,
        request: Request<proto::DropNamespaceRequest>,
    ) -> Reply<proto::DropNamespaceResponse> {
        let (caller, request) = Caller::of(request)?;
        caller.governing(&request.namespace)?.drop_namespace(&request.namespace, request.cascade).await?;
        Ok(Response::new(proto::DropNamespaceResponse {}))
    }

    async fn open_table(&self, request: Request<proto::OpenTableRequest>) -> Reply<proto::TableInfo> {
        let (caller, request) = Caller::of(request)?;
        // Adoption changes the table.
        let table = match caller.catalog(&request.table, Right::Admin) {
            Ok(catalog) => catalog.adopt(&request.table, convert::adoption(&request)).await?,
            Err(_) => caller.table(&request.table, Right::Read).await?,
        };
        Ok(Response::new(convert::table_info(&table)?))
    }

    async fn list_tables(&self, request: Request<proto::ListTablesRequest>) -> Reply<proto::ListTablesResponse> {
        Ok(Response::new(proto::ListTablesResponse { tables: Caller::of(request)?.0.tables().await? }))
    }

    async fn drop_table(&self, request: Request<proto::DropTableRequest>) -> Reply<proto::Report> {
        let (caller, request) = Caller::of(request)?;
        let catalog = caller.catalog(&request.table, Right::Admin)?;
        Ok(Response::new(convert::report(catalog.drop_table(&request.table, request.purge).await?)))
    }

    async fn write(&self, request: Request<proto::WriteRequest>) -> Reply<proto::WriteAck> {
        let (mut writes, request) = Writes::of(request)?;
        let submitted = writes.submit(request).await?;
        Ok(Response::new(submitted.ack().await?))
    }

    type WriteStreamStream = Stream<proto::WriteAck>;

    async fn write_stream(&self, request: Request<Streaming<proto::WriteRequest>>) -> Reply<Self::WriteStreamStream> {
        let (writes, requests) = Writes::of(request)?;
        Ok(Response::new(writes.stream(self, requests)))
    }

    async fn last_applied(&self, request: Request<proto::LastAppliedRequest>) -> Reply<proto::LastAppliedResponse> {
        let (caller, request) = Caller::of(request)?;
        let number = caller.table(&request.table, Right::Read).await?.last_applied(&request.producer).await?;
        Ok(Response::new(proto::LastAppliedResponse { number }))
    }

    async fn configure(&self, request: Request<proto::ConfigureRequest>) -> Reply<proto::TableInfo> {
        let (caller, request) = Caller::of(request)?;
        let catalog = caller.catalog(&request.table, Right::Admin)?;
        let _gathered = catalog.gather(&request.table).await?;
        let table = catalog.writable(&request.table).await?;
        table.configure(&convert::stream_options(request.settings.unwrap_or_default())?).await?;
        Ok(Response::new(convert::table_info(&table)?))
    }

    async fn reshard(&self, request: Request<proto::ReshardRequest>) -> Reply<proto::TableInfo> {
        let (caller, proto::ReshardRequest { table, shards, shard_by }) = Caller::of(request)?;
        let table = caller.catalog(&table, Right::Admin)?.reshard(&table, shards, convert::given(shard_by)).await?;
        Ok(Response::new(convert::table_info(&table)?))
    }

    type ChangesStream = Stream<proto::ChangeChunk>;

    async fn changes(&self, request: Request<proto::ChangesRequest>) -> Reply<Self::ChangesStream> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(super::feed::changes(caller, request, self.stopping.clone()).await?))
    }

    async fn cursors(&self, request: Request<proto::CursorsRequest>) -> Reply<proto::CursorsResponse> {
        let (caller, request) = Caller::of(request)?;
        let (earliest, latest) = caller.table(&request.table, Right::Read).await?.cursors().await?;
        Ok(Response::new(proto::CursorsResponse { earliest, latest }))
    }

    type GetStream = Stream<proto::RowChunk>;

    async fn get(&self, request: Request<proto::GetRequest>) -> Reply<Self::GetStream> {
        let (caller, request) = Caller::of(request)?;
        let table = caller.table(&request.table, Right::Read).await?;
        caller.make_room(&request.keys).await?;
        rows(&caller, async move {
            let table = table.reader(history::at(request.at)).await?;
            let rows = table.get(&convert::batch(request.keys)?, convert::columns(&table, request.columns)?).await?;
            Chunks::start(rows, Arc::default()).await
        })
        .await
    }

    type ScanStream = Stream<proto::RowChunk>;

    async fn scan(&self, request: Request<proto::ScanRequest>) -> Reply<Self::ScanStream> {
        let (caller, request) = Caller::of(request)?;
        let table = caller.table(&request.table, Right::Read).await?;
        rows(&caller, async move {
            let table = table.reader(history::at(request.at)).await?;
            let (filter, columns) =
                (convert::filter(&table, request.filter)?, convert::columns(&table, request.columns)?);
            let (limit, trace) = (request.limit.map(|limit| limit as usize), Arc::new(Trace::new(request.explain)));
            Chunks::start(query::scan(table.view().await?, filter, columns, limit, trace.clone()).await?, trace).await
        })
        .await
    }

    async fn count(&self, request: Request<proto::CountRequest>) -> Reply<proto::CountResponse> {
        let (caller, request) = Caller::of(request)?;
        let table = caller.table(&request.table, Right::Read).await?;
        let count = async move {
            let table = table.reader(history::at(request.at)).await?;
            let (filter, trace) = (convert::filter(&table, request.filter)?, Arc::new(Trace::new(request.explain)));
            let rows = query::count(table.view().await?, filter, trace.clone()).await? as u64;
            Ok(proto::CountResponse { rows, steps: convert::steps(&trace) })
        };
        Ok(Response::new(caller.runtimes().read(count).await?))
    }

    type SearchStream = Stream<proto::RowChunk>;

    async fn search(&self, request: Request<proto::SearchRequest>) -> Reply<Self::SearchStream> {
        let (caller, mut request) = Caller::of(request)?;
        let table = caller.table(&request.table, Right::Read).await?;
        rows(&caller, async move {
            let table = table.reader(history::at(request.at.take())).await?;
            let trace = Arc::new(Trace::new(request.explain));
            let search = convert::search(&table, request)?;
            Chunks::start(query::search(table.view().await?, search, trace.clone()).await?, trace).await
        })
        .await
    }

    type AlterStream = Stream<proto::JobUpdate>;

    async fn alter(&self, request: Request<proto::AlterRequest>) -> Reply<Self::AlterStream> {
        columns::alter(request)
    }

    type BackfillStream = Stream<proto::BackfillUpdate>;

    async fn backfill(&self, request: Request<Streaming<proto::BackfillRequest>>) -> Reply<Self::BackfillStream> {
        columns::backfill(request).await
    }

    type UploadBlobStream = Stream<proto::UploadBlobUpdate>;

    async fn upload_blob(
        &self,
        request: Request<Streaming<proto::UploadBlobRequest>>,
    ) -> Reply<Self::UploadBlobStream> {
        blobs::upload(request).await
    }

    type ReadBlobStream = Stream<proto::BlobChunk>;

    async fn read_blob(&self, request: Request<proto::ReadBlobRequest>) -> Reply<Self::ReadBlobStream> {
        blobs::read(request).await
    }

    async fn list_versions(&self, request: Request<proto::HistoryRequest>) -> Reply<proto::Versions> {
        history::versions(request).await
    }

    async fn list_tags(&self, request: Request<proto::HistoryRequest>) -> Reply<proto::Tags> {
        history::tags(request).await
    }

    async fn create_tag(&self, request: Request<proto::CreateTagRequest>) -> Reply<proto::Tag> {
        history::create_tag(request).await
    }

    async fn delete_tag(&self, request: Request<proto::DeleteTagRequest>) -> Reply<proto::DeleteTagResponse> {
        history::delete_tag(request).await
    }

    async fn restore(&self, request: Request<proto::RestoreRequest>) -> Reply<proto::RestoreResponse> {
        history::restore(request).await
    }

    type FlushStream = Stream<proto::JobUpdate>;

    async fn flush(&self, request: Request<proto::JobRequest>) -> Reply<Self::FlushStream> {
        job(request, Right::Write, Job::Flush).await
    }

    type CompactStream = Stream<proto::JobUpdate>;

    async fn compact(&self, request: Request<proto::JobRequest>) -> Reply<Self::CompactStream> {
        job(request, Right::Write, Job::Compact).await
    }

    type OptimizeStream = Stream<proto::JobUpdate>;

    async fn optimize(&self, request: Request<proto::OptimizeRequest>) -> Reply<Self::OptimizeStream> {
        let (caller, request) = Caller::of(request)?;
        let table = caller.table(&request.table, Right::Admin).await?;
        let older_than = request.older_than_seconds.map(convert::duration).transpose()?;
        let retention = request.retention_seconds.map(convert::duration).transpose()?;
        Ok(reply::job(table.start(Job::Optimize { older_than, retention })))
    }

    type VerifyStream = Stream<proto::JobUpdate>;

    async fn verify(&self, request: Request<proto::JobRequest>) -> Reply<Self::VerifyStream> {
        job(request, Right::Admin, Job::Verify).await
    }

    type RepairStream = Stream<proto::JobUpdate>;

    async fn repair(&self, request: Request<proto::JobRequest>) -> Reply<Self::RepairStream> {
        let (caller, request) = Caller::of(request)?;
        Ok(reply::job(caller.catalog(&request.table, Right::Admin)?.repair(&request.table)))
    }

    async fn status(&self, request: Request<proto::StatusRequest>) -> Reply<proto::StatusResponse> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(status::of_node(&caller, request).await?))
    }

    async fn routing(&self, request: Request<proto::TableRequest>) -> Reply<proto::RoutingInfo> {
        let (caller, request) = Caller::of(request)?;
        Ok(Response::new(peers::routing(&caller, &request.table).await?))
    }

    async fn identify(&self, _: Request<proto::IdentifyRequest>) -> Reply<proto::NodeIdentity> {
        Ok(Response::new(proto::NodeIdentity { id: self.id.to_string() }))
    }

    type PeerStream = Stream<proto::PeerMessage>;

    async fn peer(&self, request: Request<Streaming<proto::PeerMessage>>) -> Reply<Self::PeerStream> {
        let (caller, messages) = Caller::of(request)?;
        Ok(Response::new(peers::answer(&caller, messages, self.stopping.clone())?))
    }
}
