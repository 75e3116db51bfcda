//! Another Lance REST service, such as Gravitino's, as the keeper of names and locations.

use std::time::Duration;

use reqwest::{Client, Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::{Placement, Properties};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::table::names::{self, SEPARATOR};

const DELIMITER: &str = "$";
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct RemoteCatalog {
    client: Client,
    url: Url,
    key: Option<String>,
}

/// The fields of any reply that Pennon uses. A service may leave each out, or make it null.
#[derive(Default, Deserialize)]
struct Reply {
    location: Option<String>,
    storage_options: Option<Properties>,
    properties: Option<Properties>,
    #[serde(alias = "namespaces")]
    tables: Option<Vec<String>>,
    page_token: Option<String>,
    error: Option<String>,
}

/// Shows neither the key nor a password in the address.
impl std::fmt::Debug for RemoteCatalog {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.url.origin().ascii_serialization())
    }
}

impl RemoteCatalog {
    /// `url` is what comes before `/v1`. `key` is sent as a bearer token.
    pub fn new(url: &str, key: Option<String>) -> Result<Self> {
        let url = Url::parse(url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Error::invalid("a catalog's address starts with http:// or https://"))?;
        Store::install_tls_provider();
        let client = Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none()).build();
        Ok(Self { client: client.map_err(Error::invalid)?, url, key })
    }

    /// Its storage options may hold secrets.
    pub(super) async fn describe(&self, table: &str) -> Result<Option<Placement>> {
        found(self.post("table", table, "describe", json!({})).await)?.map(placement).transpose()
    }

    /// Declares a new table, or registers one that exists. The node's variables mean nothing there, so it gets no options.
    pub(super) async fn enter(&self, table: &str, action: &str, asked: &Placement) -> Result<Placement> {
        let mut body = json!({ "properties": asked.properties });
        if let Some(location) = &asked.location {
            body["location"] = location.as_str().into();
        }
        self.post("table", table, action, body).await?;
        // Only a description is sure to have the storage options.
        placement(self.post("table", table, "describe", json!({})).await?)
    }

    pub(super) async fn deregister(&self, table: &str) -> Result<()> {
        found(self.post("table", table, "deregister", json!({})).await).map(drop)
    }

    pub(super) async fn namespace(&self, name: &str) -> Result<Option<Properties>> {
        let reply = found(self.post("namespace", name, "describe", json!({})).await)?;
        Ok(reply.map(|reply| reply.properties.unwrap_or_default()))
    }

    pub(super) async fn create_namespace(&self, name: &str, properties: &Properties) -> Result<()> {
        self.post("namespace", name, "create", json!({ "properties": properties })).await.map(drop)
    }

    pub(super) async fn drop_namespace(&self, name: &str) -> Result<()> {
        self.post("namespace", name, "drop", json!({ "behavior": "restrict" })).await.map(drop)
    }

    /// The full names in a listing, which `action` says is of tables or of namespaces.
    pub(super) async fn list(&self, namespace: &str, action: &str) -> Result<Vec<String>> {
        let (mut all, mut token) = (Vec::new(), None::<String>);
        loop {
            let mut url = self.url_of("namespace", namespace, action);
            if let Some(token) = &token {
                url.query_pairs_mut().append_pair("page_token", token);
            }
            let page = self.send(Method::GET, url, None).await?;
            // Some versions of Gravitino put the namespace before each name.
            let last = |name: &String| names::join(namespace, name.rsplit(DELIMITER).next().unwrap_or(name));
            all.extend(page.tables.iter().flatten().map(last));
            match page.page_token.filter(|next| !next.is_empty() && Some(next) != token.as_ref()) {
                Some(next) => token = Some(next),
                None => return Ok(all),
            }
        }
    }

    fn url_of(&self, kind: &str, name: &str, action: &str) -> Url {
        let id = if name.is_empty() { DELIMITER.to_owned() } else { name.replace(SEPARATOR, DELIMITER) };
        let mut url = self.url.clone();
        let path = ["v1", kind, &id].into_iter().chain(action.split('/'));
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(path);
        url
    }

    async fn post(&self, kind: &str, name: &str, action: &str, mut body: Value) -> Result<Reply> {
        body["id"] = name.split_terminator(SEPARATOR).collect();
        self.send(Method::POST, self.url_of(kind, name, action), Some(body)).await
    }

    async fn send(&self, method: Method, url: Url, body: Option<Value>) -> Result<Reply> {
        let mut request = self.client.request(method, url);
        if let Some(body) = &body {
            request = request.json(body);
        }
        if let Some(key) = &self.key {
            request = request.bearer_auth(key);
        }
        let unreachable = |error: reqwest::Error| {
            Error::Unavailable(format!("the catalog does not answer: {:#}", anyhow::Error::new(error.without_url())))
        };
        let response = request.send().await.map_err(unreachable)?;
        let (status, bytes) = (response.status(), response.bytes().await.map_err(unreachable)?);
        let reply = if bytes.is_empty() { Ok(Reply::default()) } else { serde_json::from_slice::<Reply>(&bytes) };
        if status.is_success() {
            return reply.map_err(|_| Error::Unavailable("the catalog's reply is not that of Lance's REST API".into()));
        }
        // A 404 with no such error comes from a wrong address, and does not mean that a table is missing.
        let Some(cause) = reply.ok().and_then(|reply| reply.error) else {
            return Err(Error::Unavailable(format!("the catalog answered {status}; is its address right?")));
        };
        let message = format!("the catalog answered {status}: {cause}");
        Err(match status {
            StatusCode::NOT_FOUND => Error::NotFound(message),
            StatusCode::CONFLICT => Error::AlreadyExists(message),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Error::Denied(message),
            StatusCode::BAD_REQUEST | StatusCode::NOT_ACCEPTABLE => Error::Invalid(message),
            _ => Error::Unavailable(message),
        })
    }
}

fn found(reply: Result<Reply>) -> Result<Option<Reply>> {
    match reply {
        Err(Error::NotFound(_)) => Ok(None),
        other => other.map(Some),
    }
}

fn placement(reply: Reply) -> Result<Placement> {
    let (options, properties) = (reply.storage_options.unwrap_or_default(), reply.properties.unwrap_or_default());
    let placement = Placement::new(reply.location, options, properties);
    if placement.location.is_none() {
        return Err(Error::invalid("the catalog gives the table no location"));
    }
    Ok(placement)
}
