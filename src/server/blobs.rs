//! The calls that stream a blob in and out.

use futures::{StreamExt, TryStreamExt, stream};
use pennon_client::proto::{self, BlobChunk, UploadBlobRequest, UploadBlobUpdate};
use tonic::{Request, Response, Status, Streaming};

use super::access::{Caller, Right};
use super::reply::Stream;
use super::service::Reply;
use crate::error::Error;
use crate::schema::Blob;
use crate::table::Upload;

pub(super) async fn upload(request: Request<Streaming<UploadBlobRequest>>) -> Reply<Stream<UploadBlobUpdate>> {
    let (caller, mut requests) = Caller::of(request)?;
    let first = requests.message().await?.ok_or_else(|| Error::invalid("the upload names no table"))?;
    let upload = caller.table(&first.table, Right::Write).await?.upload_blob(first.size).await?;
    let requests = stream::iter([Ok(first)]).chain(requests).boxed();
    Ok(Response::new(stream::try_unfold((Some(upload), requests), take_chunk).boxed()))
}

type Uploading = (Option<Upload>, Stream<UploadBlobRequest>);

async fn take_chunk((upload, mut requests): Uploading) -> Result<Option<(UploadBlobUpdate, Uploading)>, Status> {
    let Some(mut upload) = upload else { return Ok(None) };
    // A call that is cancelled can look like one that has ended, so the last message has to say that it is.
    let request =
        requests.try_next().await?.ok_or_else(|| Error::invalid("the upload ended before its last message"))?;
    upload.write(&request.bytes).await?;
    let received = upload.size();
    if !request.last {
        return Ok(Some((UploadBlobUpdate { received, blob: None }, (Some(upload), requests))));
    }
    let Blob { uri, position, size } = upload.finish().await?;
    Ok(Some((UploadBlobUpdate { received, blob: Some(proto::Blob { uri, position, size }) }, (None, requests))))
}

pub(super) async fn read(request: Request<proto::ReadBlobRequest>) -> Reply<Stream<BlobChunk>> {
    let (caller, request) = Caller::of(request)?;
    let table = caller.table(&request.table, Right::Read).await?;
    let proto::Blob { uri, position, size } = request.blob.unwrap_or_default();
    let offset = request.offset.min(size);
    let size = (size - offset).min(request.length.unwrap_or(u64::MAX));
    let parts = table.read_blob(Blob { uri, position: position.saturating_add(offset), size }).await?;
    Ok(Response::new(parts.map_ok(|bytes| BlobChunk { bytes }).map_err(Status::from).boxed()))
}
