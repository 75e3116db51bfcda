//! `pennon serve`.

use std::io::{IsTerminal, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use tracing_subscriber::EnvFilter;

use super::{DEFAULT_ADDRESS, duration};
use crate::secrets;
use crate::server::limits::DEFAULT_CONNECTIONS;
use crate::server::{self, Access, Keys, Tls};
use crate::store::{DiskOptions, StorageOptions};
use crate::table::RemoteCatalog;

/// Whoever starts a node waits for this on standard output, followed by the address.
pub const READY: &str = "listening on ";

/// Not an option, since every user of a machine can read a command line.
const KEYS_VARIABLE: &str = "PENNON_KEYS";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  pennon serve --store ./data
  pennon serve --store s3://bucket/pennon --listen 0.0.0.0:7433 --keys keys.txt --tls-cert node.pem --tls-key node.key")]
pub struct Serve {
    /// Where the tables are: a folder, s3://bucket/prefix, az://container/prefix or gs://bucket/prefix
    #[arg(long, default_value = "./pennon-data")]
    store: String,
    /// One of Lance's storage options, such as aws_endpoint=http://127.0.0.1:9000. Can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    storage_option: Vec<String>,
    /// Take names and locations from this Lance REST service, such as http://gravitino:9101/lance. Its bearer token
    /// is read from PENNON_CATALOG_KEY
    #[arg(long, value_name = "URL")]
    catalog: Option<String>,
    /// Serve reads alone, following the nodes that write. It needs no right to write to the store
    #[arg(long, env = "PENNON_REPLICA")]
    replica: bool,
    /// The address for gRPC and HTTP. Port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS, value_parser = address)]
    listen: SocketAddr,
    /// Where the store's other nodes reach this one [default: the address that it listens on]
    #[arg(long, value_name = "HOST:PORT", env = "PENNON_ADVERTISE")]
    advertise: Option<String>,
    /// The memory for all tables together, such as 4GiB [default: half of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// Where to keep copies of a bucket's files [default: ~/.cache/pennon]
    #[arg(long, value_name = "DIR", env = "PENNON_CACHE_DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that those copies take. 0 keeps none [default: a quarter of the disk's free space, up to 100GiB]
    #[arg(long, value_name = "SIZE", env = "PENNON_CACHE_SIZE")]
    cache_size: Option<ByteSize>,
    /// How long calls may go on after a signal to stop
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = duration)]
    grace: Duration,
    /// How many connections to hold at a time. The node takes four times as many calls
    #[arg(long, value_name = "COUNT", default_value_t = DEFAULT_CONNECTIONS, value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: u32,
    /// API keys, one on each line with its rights, as in `KEY read write:docs`. Or set PENNON_KEYS to such a text
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,
    /// Listen beyond loopback without API keys, so that whoever reaches the port has every right
    #[arg(long)]
    no_keys: bool,
    /// A host name at which a node without keys answers HTTP, besides localhost and IP addresses
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// Serve TLS alone, with this PEM certificate and its issuers
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// How to write the log, on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", env = "PENNON_LOG_FORMAT")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        // Lance warns about our store's URL scheme each time that it is handed the store.
        let default = "warn,pennon=info,lance_io::object_store=error";
        let filter = EnvFilter::try_from_env("PENNON_LOG").unwrap_or_else(|_| default.into());
        let terminal = std::io::stderr().is_terminal();
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| secrets::Log);
        match self.log_format {
            LogFormat::Text => log.with_ansi(terminal).init(),
            LogFormat::Json => log.json().flatten_event(true).init(),
        }

        let catalog =
            self.catalog.as_ref().map(|url| RemoteCatalog::new(url, std::env::var("PENNON_CATALOG_KEY").ok()));
        let options = server::Options {
            catalog: catalog.transpose()?,
            access: self.access()?,
            store: self.store,
            storage: StorageOptions::parse(&self.storage_option)?,
            disk_cache: DiskOptions { folder: self.cache_dir, bytes: self.cache_size.map(|size| size.as_u64()) },
            is_replica: self.replica,
            listen: self.listen,
            advertise: self.advertise,
            tls: self.tls_cert.zip(self.tls_key).map(|(certificates, key)| Tls { certificates, key }),
            max_connections: self.max_connections as usize,
            memory: self.memory.map(|size| size.as_u64() as usize),
            grace: self.grace,
        };
        // A node serves whether or not anyone reads its output.
        server::serve(options, |address| _ = writeln!(std::io::stdout(), "{READY}{address}")).await
    }

    fn access(&self) -> Result<Access> {
        let is_exposed = !self.listen.ip().to_canonical().is_loopback();
        let keys = match (&self.keys, std::env::var_os(KEYS_VARIABLE)) {
            (Some(_), Some(_)) => bail!("give the API keys with --keys or {KEYS_VARIABLE}, not both"),
            // The file is not named, in case a key was typed in its place.
            (Some(file), None) => {
                let text = std::fs::read_to_string(file).context("cannot read the file that --keys names")?;
                Keys::parse(&text).context("cannot use the file that --keys names")?
            }
            (None, Some(text)) => {
                Keys::parse(&text.to_string_lossy()).with_context(|| format!("cannot use {KEYS_VARIABLE}"))?
            }
            (None, None) => {
                ensure!(
                    self.no_keys || !is_exposed,
                    "whoever reaches {} could read and drop every table; give the node API keys with --keys FILE or \
                     {KEYS_VARIABLE}, or pass --no-keys if the network is trusted",
                    self.listen
                );
                return Ok(Access::Open { hosts: self.allow_host.clone() });
            }
        };
        ensure!(!self.no_keys, "--no-keys was given, and so were API keys");
        if is_exposed && self.tls_cert.is_none() {
            tracing::warn!("API keys and rows cross the network unencrypted, unless a proxy adds TLS; see --tls-cert");
        }
        Ok(Access::Keys(keys))
    }
}

fn address(text: &str) -> Result<SocketAddr> {
    text.to_socket_addrs().ok().and_then(|mut found| found.next()).context("expected HOST:PORT, such as 0.0.0.0:7433")
}
