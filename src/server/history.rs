//! The calls on a table's versions and tags.

use pennon_client::proto::{self, at::Point};
use tonic::{Request, Response};

use super::access::{Caller, Right};
use super::service::Reply;
use crate::error::Error;
use crate::table::At;

pub(super) fn at(at: Option<proto::At>) -> Option<At> {
    Some(match at?.point? {
        Point::Version(version) => At::Version(version),
        Point::Tag(name) => At::Tag(name),
        Point::Fresh(is_fresh) => is_fresh.then_some(At::Fresh)?,
    })
}

pub(super) async fn versions(request: Request<proto::HistoryRequest>) -> Reply<proto::Versions> {
    let (caller, request) = Caller::of(request)?;
    let versions = caller.table(&request.table, Right::Read).await?.versions().await?.into_iter();
    let versions =
        versions.map(|info| proto::Version { version: info.version, unix_micros: info.time.timestamp_micros() });
    Ok(Response::new(proto::Versions { versions: versions.collect() }))
}

pub(super) async fn tags(request: Request<proto::HistoryRequest>) -> Reply<proto::Tags> {
    let (caller, request) = Caller::of(request)?;
    let tags = caller.table(&request.table, Right::Read).await?.tags().await?.into_iter();
    Ok(Response::new(proto::Tags {
        tags: tags.map(|tag| proto::Tag { name: tag.name, version: tag.version }).collect(),
    }))
}

pub(super) async fn create_tag(request: Request<proto::CreateTagRequest>) -> Reply<proto::Tag> {
    let (caller, proto::CreateTagRequest { table, name, version, replace }) = Caller::of(request)?;
    let version = caller.table(&table, Right::Admin).await?.tag(&name, version, replace).await?;
    Ok(Response::new(proto::Tag { name, version }))
}

pub(super) async fn delete_tag(request: Request<proto::DeleteTagRequest>) -> Reply<proto::DeleteTagResponse> {
    let (caller, request) = Caller::of(request)?;
    caller.table(&request.table, Right::Admin).await?.delete_tag(&request.name).await?;
    Ok(Response::new(proto::DeleteTagResponse {}))
}

pub(super) async fn restore(request: Request<proto::RestoreRequest>) -> Reply<proto::RestoreResponse> {
    let (caller, request) = Caller::of(request)?;
    let catalog = caller.catalog(&request.table, Right::Admin)?;
    let at = at(request.at).ok_or_else(|| Error::invalid("name a version or a tag to restore"))?;
    Ok(Response::new(proto::RestoreResponse { version: catalog.restore(&request.table, at).await? }))
}
