//! The handlers without the port, for a caller in this process, such as a fuzzer.

use std::sync::Arc;

use axum::extract::Request;
use axum::response::Response;
use tokio_util::sync::CancellationToken;

use super::room::Share;
use super::{Caller, Rights, Room, Routes, is_grpc};
use crate::table::Catalog;

pub struct Direct(Routes);

impl Direct {
    pub async fn new() -> anyhow::Result<Self> {
        Ok(Self(Routes::new(crate::runtime::new_id(), || Ok(()), CancellationToken::new()).await?))
    }

    /// Answers with every right, and with none of the gate's limits.
    pub async fn answer(&self, catalog: &Arc<Catalog>, mut request: Request) -> Response {
        let room = Room::new(Share::new(catalog.store().budget()));
        request.extensions_mut().insert(Caller::new(catalog.clone(), None, Rights::all().into(), &room));
        if is_grpc(&request) { self.0.grpc(request).await } else { self.0.http(request).await }
    }
}
