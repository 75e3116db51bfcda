//! The options that say how client commands reach their node.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use pennon_client::{Client, Options, Tls};
use tokio::time::{Instant, sleep};

use super::exit::is_refused;
use super::output::note;
use super::{DEFAULT_ADDRESS, duration};

/// A command may come right behind `pennon serve &`, before the port is open.
const START_UP: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(next_help_heading = "Client options")]
pub struct Connection {
    /// The node, or several of a cluster with commas between. https://HOST:PORT implies --tls
    #[arg(long, global = true, env = "PENNON_SERVER", value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    #[arg(hide_env_values = true)]
    server: String,
    /// Prefer the variable, since other users can see a command's arguments
    #[arg(long, global = true, env = "PENNON_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Use TLS, and trust the system's certificate authorities
    #[arg(long, global = true)]
    tls: bool,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "PENNON_TLS_CA", value_name = "FILE", hide_env_values = true)]
    tls_ca: Option<String>,
    /// How long a write or a feed that is under way, or any call to a cluster, waits for a node that has gone
    #[arg(long, global = true, value_name = "TIME", default_value = "60s", value_parser = duration)]
    retry_for: Duration,
}

impl Connection {
    pub async fn open(self) -> Result<Client> {
        let authorities = self.tls_ca.filter(|path| !path.is_empty()).map(PathBuf::from);
        let options = Options {
            api_key: self.api_key.filter(|key| !key.is_empty()),
            tls: authorities.map(Tls::Ca).or(self.tls.then_some(Tls::SystemRoots)),
            retry_for: self.retry_for,
            on_retry: |_| note("the node is away or busy; trying again"),
        };
        let deadline = Instant::now() + START_UP.min(self.retry_for);
        loop {
            match Client::connect_with(&self.server, options.clone()).await.map_err(Into::into) {
                Err(error) if is_refused(&error) && Instant::now() < deadline => sleep(Duration::from_millis(20)).await,
                connected => return connected,
            }
        }
    }
}
