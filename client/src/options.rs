//! How a client reaches a node, and proves who it is.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::{Error, Result};

/// HTTP/2's default window of 64 KiB would make a large reply wait on round trips.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A job may be silent for hours, so a node that has vanished is found by pings, not by a deadline.
const PING_INTERVAL: Duration = Duration::from_secs(30);

/// For [`Client::connect_with`](crate::Client::connect_with).
#[derive(Clone)]
pub struct Options {
    /// A node without keys ignores it.
    pub api_key: Option<String>,
    /// An address that starts with `https://` has [`Tls::SystemRoots`] by default.
    pub tls: Option<Tls>,
    /// How long writes and the change feed keep trying while the node is away or busy. Default: a minute.
    ///
    /// A node remembers a client's batches for a day, so a longer time could apply one twice.
    pub retry_for: Duration,
    /// Told of the first failure of each run of retries.
    pub on_retry: fn(&Error),
}

/// Who must have signed the node's certificate.
#[derive(Debug, Clone)]
pub enum Tls {
    /// An authority that the operating system trusts.
    SystemRoots,
    /// An authority in this PEM file.
    Ca(PathBuf),
}

impl Default for Options {
    fn default() -> Self {
        Self { api_key: None, tls: None, retry_for: Duration::from_secs(60), on_retry: |_| {} }
    }
}

impl Options {
    /// The defaults, with `PENNON_API_KEY` and `PENNON_TLS_CA`.
    pub fn from_env() -> Self {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let tls = variable("PENNON_TLS_CA").map(|path| Tls::Ca(path.into()));
        Self { api_key: variable("PENNON_API_KEY"), tls, ..Self::default() }
    }

    pub(crate) fn endpoint(&self, address: &str) -> Result<Endpoint> {
        let (scheme, authority) = address.split_once("://").unwrap_or(("http", address));
        let tls = self.tls.as_ref().or((scheme == "https").then_some(&Tls::SystemRoots));
        let endpoint = Endpoint::from_shared(format!("http{}://{authority}", if tls.is_some() { "s" } else { "" }))
            .ok()
            .filter(|endpoint| scheme == "https" || scheme == "http" && endpoint.uri().port().is_some())
            .ok_or_else(|| Error::Invalid(format!("'{address}' is not an address; write it as HOST:PORT")))?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL);
        let Some(tls) = tls else { return Ok(endpoint) };
        let config = endpoint.tls_config(tls.config()?.timeout(CONNECT_TIMEOUT));
        config.map_err(|source| Error::Connect { address: address.to_owned(), source })
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        let header = |key: &String| {
            let header = format!("Bearer {}", key.trim()).parse::<AsciiMetadataValue>().ok().filter(|_| key.is_ascii());
            let mut header = header.ok_or_else(|| Error::Invalid("an API key is one line of ASCII".into()))?;
            header.set_sensitive(true);
            Ok(header)
        };
        self.api_key.as_ref().map(header).transpose().map(Credentials)
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("tls", &self.tls).field("retry_for", &self.retry_for).finish_non_exhaustive()
    }
}

impl Tls {
    fn config(&self) -> Result<ClientTlsConfig> {
        let Self::Ca(path) = self else { return Ok(ClientTlsConfig::new().with_native_roots()) };
        let pem = std::fs::read(path)
            .map_err(|error| Error::Invalid(format!("cannot read the certificates in {}: {error}", path.display())))?;
        Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
    }
}

/// Adds the API key to each call of a [`Stub`](crate::Stub).
#[derive(Debug, Clone)]
pub struct Credentials(Option<AsciiMetadataValue>);

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = &self.0 {
            request.metadata_mut().insert("authorization", header.clone());
        }
        Ok(request)
    }
}
