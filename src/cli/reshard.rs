//! `pennon reshard`.

use anyhow::Result;
use pennon_client::proto::ReshardRequest;

use super::{Session, tables};

#[derive(clap::Args)]
#[command(after_help = "Example:
  pennon reshard docs 8

Writers wait for a moment. Producers, remembered deletes and cursors of the change feed go on as before.")]
pub struct Reshard {
    table: String,
    /// From 1 to 1,024
    shards: u32,
    /// The key column whose hash picks a row's shard [default: the one that does now]
    #[arg(long, value_name = "COLUMN")]
    shard_by: Option<String>,
}

impl Reshard {
    pub async fn run(self, session: &mut Session) -> Result<()> {
        let request =
            ReshardRequest { table: self.table, shards: self.shards, shard_by: self.shard_by.unwrap_or_default() };
        let info = session.client.repeat(request, async |mut stub, request| stub.reshard(request).await).await?;
        tables::describe(info.get_ref(), &mut session.out)
    }
}
