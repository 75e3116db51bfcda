//! The way to one node.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::select_ok;
use tokio::time::sleep;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint, Uri};

use crate::proto::IdentifyRequest;
use crate::proto::pennon_client::PennonClient;
use crate::{Credentials, Error, MAX_REQUEST_BYTES, Options, Result, Stub, Tls};

/// HTTP/2's default window of 64 KiB would make a large reply wait on round trips.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;
/// What each given address has over the next, when the client looks for a node that answers.
const HEAD_START: Duration = Duration::from_millis(50);

/// A job may be silent for hours, so a node that has vanished is found by pings, not by a deadline.
#[derive(Clone, Copy)]
struct Patience {
    connect: Duration,
    ping_every: Duration,
    pong: Duration,
}

/// With nowhere else to go, there is no hurry.
const PATIENT: Patience =
    Patience { connect: Duration::from_secs(10), ping_every: Duration::from_secs(30), pong: Duration::from_secs(20) };
/// A frozen node is left in about the time that the others need to take its shards over.
const WATCHFUL: Patience =
    Patience { connect: Duration::from_secs(3), ping_every: Duration::from_secs(2), pong: Duration::from_secs(3) };

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) address: String,
    /// Of a node that was learned of.
    pub(crate) id: Option<String>,
    pub(crate) stub: Stub,
}

/// The given addresses, and how a connection is secured.
#[derive(Debug)]
pub(crate) struct Dialler {
    given: Vec<Uri>,
    tls: Option<ClientTlsConfig>,
    credentials: Credentials,
}

impl Dialler {
    pub(crate) fn new(addresses: &str, options: &Options) -> Result<Self> {
        let addresses = Vec::from_iter(addresses.split(',').map(str::trim));
        let is_https = addresses.iter().any(|address| address.starts_with("https://"));
        let tls = options.tls.as_ref().or(is_https.then_some(&Tls::SystemRoots));
        let given = addresses.iter().map(|address| uri(address, tls.is_some())).collect::<Result<_>>()?;
        Ok(Self { given, tls: tls.map(Tls::config).transpose()?, credentials: options.credentials()? })
    }

    /// A link to each given address, the first of them to a node that is there.
    pub(crate) async fn connect(&self) -> Result<Vec<Arc<Link>>> {
        if let [only] = &self.given[..] {
            return Ok(vec![self.link(only, self.open(only, PATIENT).await?, None)]);
        }
        let attempts = Vec::from_iter((0..self.given.len()).map(|place| self.try_given(place).boxed()));
        let ((first, channel), _) = select_ok(attempts).await?;
        let mut links = vec![self.link(&self.given[first], channel, None)];
        for uri in self.given[first + 1..].iter().chain(&self.given[..first]) {
            links.push(self.link(uri, self.endpoint(uri, WATCHFUL)?.connect_lazy(), None));
        }
        Ok(links)
    }

    /// A link to an advertised address, if it is as safe as the given ones and that very node answers there.
    pub(crate) async fn find(&self, address: &str, id: &str) -> Option<Arc<Link>> {
        let uri = uri(address, self.tls.is_some()).ok()?;
        // Plain text to loopback may be the near end of a tunnel.
        if self.tls.is_none() && self.given.iter().all(is_loopback) && !is_loopback(&uri) {
            return None;
        }
        let channel = self.open(&uri, WATCHFUL).await.ok()?;
        (identify(channel.clone()).await.ok()? == id).then(|| self.link(&uri, channel, Some(id)))
    }

    pub(crate) fn first(&self) -> Result<Endpoint> {
        self.endpoint(&self.given[0], PATIENT)
    }

    async fn try_given(&self, place: usize) -> Result<(usize, Channel)> {
        sleep(HEAD_START * place as u32).await;
        let channel = self.open(&self.given[place], WATCHFUL).await?;
        // A frozen node's machine still accepts connections.
        identify(channel.clone()).await?;
        Ok((place, channel))
    }

    fn link(&self, uri: &Uri, channel: Channel, id: Option<&str>) -> Arc<Link> {
        let mut credentials = self.credentials.clone();
        // The channel reconnects by itself, perhaps to another node that has been given the address.
        credentials.node = id.and_then(|id| id.parse().ok());
        let stub = PennonClient::with_interceptor(channel, credentials).max_decoding_message_size(MAX_REQUEST_BYTES);
        Arc::new(Link { address: address(uri), id: id.map(str::to_owned), stub })
    }

    async fn open(&self, uri: &Uri, patience: Patience) -> Result<Channel> {
        let connected = self.endpoint(uri, patience)?.connect().await;
        connected.map_err(|source| Error::Connect { address: address(uri), source })
    }

    fn endpoint(&self, uri: &Uri, patience: Patience) -> Result<Endpoint> {
        let endpoint = Endpoint::from(uri.clone())
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(4 * WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .connect_timeout(patience.connect)
            .http2_keep_alive_interval(patience.ping_every)
            .keep_alive_timeout(patience.pong);
        let Some(tls) = self.tls.clone() else { return Ok(endpoint) };
        // Anyone can get a certificate for a name of their own, so only one that the user gave proves anything.
        let named = if self.given.contains(uri) { uri } else { &self.given[0] };
        let secured = endpoint.tls_config(tls.domain_name(host(named)).timeout(patience.connect));
        secured.map_err(|source| Error::Connect { address: address(uri), source })
    }
}

/// Sends no key.
async fn identify(channel: Channel) -> Result<String> {
    Ok(PennonClient::new(channel).identify(IdentifyRequest {}).await?.into_inner().id)
}

fn uri(address: &str, is_secure: bool) -> Result<Uri> {
    let (scheme, authority) = address.split_once("://").unwrap_or(("http", address));
    format!("http{}://{authority}", if is_secure { "s" } else { "" })
        .parse::<Uri>()
        .ok()
        .filter(|uri| scheme == "https" || scheme == "http" && uri.port().is_some())
        .ok_or_else(|| Error::Invalid(format!("'{address}' is not an address; write it as HOST:PORT")))
}

fn address(uri: &Uri) -> String {
    uri.authority().map(ToString::to_string).unwrap_or_default()
}

fn host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_loopback(uri: &Uri) -> bool {
    host(uri) == "localhost" || host(uri).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}
