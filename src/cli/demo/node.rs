//! The demo's node: this program again, as a child process on a temporary folder.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use pennon_client::{Client, Options};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::cli::serve::READY;

pub struct Node {
    // Declared first, so that the process is killed before its folder goes.
    process: Option<Child>,
    folder: TempDir,
}

impl Node {
    pub fn new() -> Result<Self> {
        let folder = TempDir::with_prefix("pennon-demo-").context("cannot make a temporary folder")?;
        Ok(Self { process: None, folder })
    }

    pub fn store(&self) -> PathBuf {
        self.folder.path().join("store")
    }

    pub async fn start(&mut self) -> Result<Client> {
        let log = self.folder.path().join("log");
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["serve", "--listen", "127.0.0.1:0", "--store"]).arg(self.store()).env_remove("PENNON_KEYS");
        command.env("TMPDIR", self.folder.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(&log)?).kill_on_drop(true);
        let output = self.process.insert(command.spawn()?).stdout.take().expect("it was piped");
        let line = BufReader::new(output).lines().next_line().await?.unwrap_or_default();
        let Some(address) = line.strip_prefix(READY) else {
            bail!("the node did not start: {}", fs::read_to_string(log)?.trim());
        };
        // The demo shows what a crash leaves, so nothing is sent again.
        Ok(Client::connect_with(address, Options { retry_for: Duration::ZERO, ..Options::default() }).await?)
    }

    /// Sends SIGKILL, and waits until the process is gone.
    pub async fn kill(&mut self) -> Result<()> {
        if let Some(mut process) = self.process.take() {
            process.kill().await?;
        }
        Ok(())
    }
}
