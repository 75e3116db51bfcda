//! How a client reaches a node, and proves who it is.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

use crate::link::Dialler;
use crate::{Error, NODE_HEADER, Result};

/// For [`Client::connect_with`](crate::Client::connect_with).
#[derive(Clone)]
pub struct Options {
    /// A node without keys ignores it.
    pub api_key: Option<String>,
    /// An address that starts with `https://` has [`Tls::SystemRoots`] by default.
    pub tls: Option<Tls>,
    /// How long writes and the change feed keep trying while the node is away or busy, and reads too if there are
    /// several nodes. Default: a minute. With zero, the client calls only the addresses that it was given.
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

    /// The settings of a channel to one node.
    pub fn endpoint(&self, address: &str) -> Result<Endpoint> {
        Dialler::new(address, self)?.first()
    }

    /// What adds the API key to a call.
    pub fn credentials(&self) -> Result<Credentials> {
        let header = |key: &String| {
            let header = format!("Bearer {}", key.trim()).parse::<AsciiMetadataValue>().ok().filter(|_| key.is_ascii());
            let mut header = header.ok_or_else(|| Error::Invalid("an API key is one line of ASCII".into()))?;
            header.set_sensitive(true);
            Ok(header)
        };
        self.api_key.as_ref().map(header).transpose().map(|key| Credentials { key, node: None })
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Options").field("tls", &self.tls).field("retry_for", &self.retry_for).finish_non_exhaustive()
    }
}

impl Tls {
    pub(crate) fn config(&self) -> Result<ClientTlsConfig> {
        let Self::Ca(path) = self else { return Ok(ClientTlsConfig::new().with_native_roots()) };
        let pem = std::fs::read(path)
            .map_err(|error| Error::Invalid(format!("cannot read the certificates in {}: {error}", path.display())))?;
        Ok(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
    }
}

/// Adds the API key to each call of a [`Stub`](crate::Stub).
#[derive(Debug, Clone)]
pub struct Credentials {
    key: Option<AsciiMetadataValue>,
    /// The id of the only node that may answer.
    pub(crate) node: Option<AsciiMetadataValue>,
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        for (name, value) in [("authorization", &self.key), (NODE_HEADER, &self.node)] {
            if let Some(value) = value {
                request.metadata_mut().insert(name, value.clone());
            }
        }
        Ok(request)
    }
}
