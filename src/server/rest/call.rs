//! One request: whose it is, which table or namespace it names, and its options and body.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use futures::StreamExt;
use http::HeaderMap;
use lance_namespace::ErrorCode;
use serde_json::Value;

use super::options::Options;
use super::{Failure, Outcome};
use crate::error::Error;
use crate::runtime::compute_if_large;
use crate::server::access::{Caller, Right};
use crate::table::{At, Catalog, Reader, SEPARATOR, Table};

const DEFAULT_DELIMITER: &str = "$";
/// How long a refused request's body is read, so that its sender gets to hear the refusal.
const DISCARD_TIME: Duration = Duration::from_secs(10);

pub(super) struct Call {
    pub caller: Caller,
    pub name: String,
    /// Those of the URL, and after `read_options` those of the body.
    pub options: Options,
    pub headers: HeaderMap,
    /// `lancedb` departs from the specification in a few replies. It alone ends its paths with a slash.
    pub is_lancedb: bool,
    pub delimiter: String,
    pub body: axum::body::BodyDataStream,
}

impl Call {
    pub fn new(id: &str, index: Option<&str>, request: Request) -> Outcome<Self> {
        let (mut head, body) = request.into_parts();
        let mut options = Options::of_query(head.uri.query().unwrap_or_default());
        options.add(serde_json::json!({ "index_name": index }))?;
        options.only("branch", "main")?;
        let delimiter = delimiter(&mut options)?;
        let levels = Vec::from_iter(id.split(&delimiter).filter(|_| id != delimiter));
        if levels.iter().any(|level| level.contains(SEPARATOR)) {
            return Err(Failure::invalid(format!("the levels of a name are joined by '{delimiter}' here")));
        }
        Ok(Self {
            caller: head.extensions.remove().ok_or_else(|| Error::internal("the request has no caller"))?,
            name: levels.join(SEPARATOR),
            is_lancedb: head.uri.path().ends_with('/'),
            headers: head.headers,
            body: body.into_data_stream(),
            options,
            delimiter,
        })
    }

    pub fn levels(&self) -> Vec<&str> {
        self.name.split_terminator(SEPARATOR).collect()
    }

    pub fn catalog(&self, right: Right) -> Outcome<Arc<Catalog>> {
        Ok(self.caller.catalog(&self.name, right)?.clone())
    }

    /// An admin's first call on a Lance table that Pennon has not served adopts it.
    pub async fn table(&mut self, right: Right) -> Outcome<Arc<Table>> {
        let catalog = self.catalog(right)?;
        Ok(match catalog.table(&self.name).await {
            Err(Error::NotFound(_)) if self.caller.may(&self.name, Right::Admin) => catalog.admit(&self.name).await?,
            table => table?,
        })
    }

    /// The table, and the options in the body.
    pub async fn open(&mut self, right: Right) -> Outcome<Arc<Table>> {
        let table = self.table(right).await?;
        self.read_options().await.map(|()| table)
    }

    /// The table as of the version or tag that the options name, or else as it is.
    pub async fn reader(&mut self) -> Outcome<Reader> {
        let table = self.open(Right::Read).await?;
        reader(table, &mut self.options).await
    }

    pub async fn bytes(&mut self) -> Outcome<Bytes> {
        let body = Body::from_stream(std::mem::replace(&mut self.body, Body::empty().into_data_stream()));
        // The gate has limited its size.
        axum::body::to_bytes(body, usize::MAX).await.map_err(Failure::of_body)
    }

    pub async fn read_options(&mut self) -> Outcome<()> {
        let bytes = self.bytes().await?;
        if !bytes.is_empty() {
            let not_json = |error| Error::Invalid(format!("the body is not JSON: {error}"));
            let parsed =
                compute_if_large(bytes.len(), move || serde_json::from_slice::<Value>(&bytes).map_err(not_json));
            self.options.add(parsed.await?)?;
        }
        let id = take_envelope(&mut self.options)?;
        if id.is_some_and(|id| id.join(SEPARATOR) != self.name) {
            return Err(Failure::invalid("the path and the body name different objects"));
        }
        Ok(())
    }

    /// Most HTTP/1.1 clients read nothing until they have sent everything.
    pub async fn discard_body(&mut self) {
        let discard = async {
            while let Some(Ok(_)) = self.body.next().await {
                self.caller.release_request();
            }
        };
        let _ = tokio::time::timeout(DISCARD_TIME, discard).await;
    }
}

/// The table that a path names, and the action on it.
pub(in crate::server) fn table_in(uri: &http::Uri) -> Option<(String, String)> {
    let (id, action) = uri.path().strip_prefix("/v1/table/")?.split_once('/')?;
    let (id, _) = url::form_urlencoded::parse(id.as_bytes()).next()?;
    let delimiter = delimiter(&mut Options::of_query(uri.query().unwrap_or_default())).ok()?;
    Some((id.replace(&delimiter, SEPARATOR), action.trim_end_matches('/').into()))
}

fn delimiter(options: &mut Options) -> Outcome<String> {
    Ok(options
        .take::<String>("delimiter")?
        .filter(|given| !given.is_empty())
        .unwrap_or_else(|| DEFAULT_DELIMITER.into()))
}

/// Takes what any request may carry, and gives its `id`. The caller's identity comes from the headers alone.
pub(super) fn take_envelope(options: &mut Options) -> Outcome<Option<Vec<String>>> {
    options.raw("identity");
    options.raw("context");
    options.only("branch", "main")?;
    options.take("id")
}

pub(super) async fn reader(table: Arc<Table>, options: &mut Options) -> Outcome<Reader> {
    let table = if options.flag("fresh")? { table.caught_up().await? } else { table };
    let (at, missing) = match (options.take("version")?, options.take("tag")?) {
        (Some(_), Some(_)) => return Err(Failure::invalid("give a version or a tag, not both")),
        (Some(version), None) => (Some(At::Version(version)), ErrorCode::TableVersionNotFound),
        (None, tag) => (tag.map(At::Tag), ErrorCode::TableTagNotFound),
    };
    table.reader(at).await.map_err(Failure::about(missing, ErrorCode::Internal))
}
