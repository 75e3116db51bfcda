//! `pennon serve`.

use std::io::{IsTerminal, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use tracing_subscriber::EnvFilter;

use super::{DEFAULT_ADDRESS, duration};
use crate::store::StorageOptions;
use crate::{secrets, server};

/// Whoever starts a node waits for this on standard output, followed by the address.
pub const READY: &str = "listening on ";

#[derive(clap::Args)]
pub struct Serve {
    /// Where the tables are: a folder, s3://bucket/prefix, az://container/prefix or gs://bucket/prefix
    #[arg(long, default_value = "./pennon-data")]
    store: String,
    /// One of Lance's storage options, such as aws_endpoint=http://127.0.0.1:9000. Can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    storage_option: Vec<String>,
    /// The address to serve. Port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS, value_parser = address)]
    listen: SocketAddr,
    /// The memory for all tables together, such as 4GiB [default: half of the machine's or the cgroup's]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// How long calls may go on after a signal to stop
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = duration)]
    grace: Duration,
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        // Lance warns about our store's URL scheme each time that it is handed the store.
        let default = "warn,pennon=info,lance_io::object_store=error";
        let filter = EnvFilter::try_from_env("PENNON_LOG").unwrap_or_else(|_| default.into());
        let terminal = std::io::stderr().is_terminal();
        tracing_subscriber::fmt().with_env_filter(filter).with_ansi(terminal).with_writer(|| secrets::Log).init();

        let memory = self.memory.map(|size| size.as_u64() as usize);
        let storage = StorageOptions::parse(&self.storage_option)?;
        let options = server::Options { store: self.store, storage, listen: self.listen, memory, grace: self.grace };
        // A node serves whether or not anyone reads its output.
        server::serve(options, |address| _ = writeln!(std::io::stdout(), "{READY}{address}")).await
    }
}

fn address(text: &str) -> Result<SocketAddr> {
    text.to_socket_addrs().ok().and_then(|mut found| found.next()).context("expected HOST:PORT, such as 0.0.0.0:7433")
}
