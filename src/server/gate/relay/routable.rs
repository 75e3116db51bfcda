//! Finds the table that a request names, and keeps the request so that it can be made again.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::Request;
use http::request::Parts;
use parking_lot::Mutex;
use pennon_client::proto::TableRequest;
use prost::Message;

use crate::server::gate::request::{PREFIX_BYTES, Shape};
use crate::server::rest;

pub(super) struct Routable {
    pub head: Parts,
    pub shape: Shape,
    pub table: String,
    /// A gRPC call's name, or the end of a REST path.
    pub action: String,
    read: Vec<Bytes>,
    /// The rest of a stream, which goes to the first try that reads that far.
    unread: Option<Arc<Mutex<Option<BodyDataStream>>>>,
}

impl Routable {
    /// Reads as much as names the table, and all of a request that is no stream. Gives back one that names none.
    pub async fn of(request: Request<Body>, shape: Shape) -> Result<Result<Self, Request<Body>>, axum::Error> {
        let ((head, body), mut read) = (request.into_parts(), Vec::<Bytes>::new());
        let in_path = rest::table_in(&head.uri);
        if matches!(shape, Shape::Http) && in_path.is_none() && head.uri.path() != "/status/search" {
            return Ok(Err(Request::from_parts(head, body)));
        }
        let (mut body, takes_stream) = (body.into_data_stream(), shape.takes_stream());
        let (mut bytes, mut length) = (0, None);
        while !matches!(shape, Shape::HttpStream) && (!takes_stream || length.is_none_or(|length| bytes < length)) {
            let Some(piece) = body.try_next().await? else { break };
            bytes += piece.len();
            read.push(piece);
            length = length.or_else(|| message_length(&start(&read, PREFIX_BYTES)));
        }
        let (table, action) = match shape {
            Shape::Grpc(rpc) => (table_in_message(&read), rpc.name.clone()),
            _ => {
                in_path.map_or_else(|| (table_in_json(&read), "search".into()), |(table, action)| (Some(table), action))
            }
        };
        let unread = takes_stream.then(|| Arc::new(Mutex::new(Some(body))));
        let routable = Self { head, shape, table: table.clone().unwrap_or_default(), action, read, unread };
        Ok(if table.is_some() { Ok(routable) } else { Err(routable.request()) })
    }

    pub fn request(&self) -> Request<Body> {
        let unread = stream::iter(self.unread.clone()).filter_map(|unread| std::future::ready(unread.lock().take()));
        let pieces = stream::iter(self.read.clone()).map(Ok).chain(unread.flatten());
        Request::from_parts(self.head.clone(), Body::from_stream(pieces))
    }

    /// Whether a try has begun on its stream, so that there can be no other.
    pub fn is_spent(&self) -> bool {
        self.unread.as_ref().is_some_and(|unread| unread.lock().is_none())
    }

    /// Any node with a shard of the table serves the others.
    pub fn needs_leader(&self) -> bool {
        let is_write =
            matches!(&*self.action, "Write" | "WriteStream" | "insert" | "merge_insert" | "update" | "delete");
        !is_write && !self.is_read()
    }

    /// Whether it may be made again after the other node has fallen silent.
    pub fn is_repeatable(&self) -> bool {
        let actions = ["Compact", "OpenTable", "ListVersions", "ListTags", "ReadBlob", "describe", "stats"];
        self.is_read() || actions.contains(&&*self.action)
    }

    fn is_read(&self) -> bool {
        let calls = ["Get", "Scan", "Count", "Search", "Changes", "Cursors", "LastApplied", "Routing", "Flush"];
        let actions = ["query", "count_rows", "explain_plan", "analyze_plan", "search"];
        calls.contains(&&*self.action) || actions.contains(&&*self.action)
    }
}

fn start(pieces: &[Bytes], bytes: usize) -> Vec<u8> {
    pieces.iter().flatten().take(bytes).copied().collect()
}

/// With its prefix.
pub(super) fn message_length(start: &[u8]) -> Option<usize> {
    let [_, length @ ..] = start.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(*length) as usize)
}

/// The name is field 1, which encoders put first, so the rows after it are seldom copied.
fn table_in_message(pieces: &[Bytes]) -> Option<String> {
    let (first, mut table) = (start(pieces, 1024), String::new());
    if let [0x0A, rest @ ..] = first.get(PREFIX_BYTES..)? {
        let (kind, context) = (prost::encoding::WireType::LengthDelimited, Default::default());
        return prost::encoding::string::merge(kind, &mut table, &mut &*rest, context).ok().map(|()| table);
    }
    TableRequest::decode(&pieces.concat()[PREFIX_BYTES..]).ok().map(|request| request.table)
}

fn table_in_json(pieces: &[Bytes]) -> Option<String> {
    #[derive(serde::Deserialize)]
    struct Named {
        table: String,
    }
    serde_json::from_slice::<Named>(&pieces.concat()).ok().map(|named| named.table)
}
