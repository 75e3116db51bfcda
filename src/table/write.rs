//! Checks a batch, splits it by key, and hands the parts to their shards.

use std::time::Duration;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use bytesize::ByteSize;

use super::Table;
use crate::error::{Error, Result};
use crate::format::bucket::buckets;
use crate::format::wal::{Origin, payload_bytes};
use crate::schema::fixed_bytes;
use crate::shard::{Ack, Sequence};

const MAX_PRODUCER_BYTES: usize = 256;

/// A batch as a user sends it.
pub enum Change {
    Upsert(RecordBatch),
    /// The keys to delete.
    Delete(RecordBatch),
}

/// A batch that fits the table, in one part for each shard that has a share of it.
pub struct Routed(Vec<(usize, RecordBatch)>);

/// A batch on its way into the shards.
pub struct Pending {
    acks: Vec<Ack>,
    rows: usize,
}

impl Table {
    /// Refuses the whole batch if any of it does not fit.
    pub fn route(&self, change: Change) -> Result<Routed> {
        let schema = self.schema();
        let changes = match change {
            Change::Upsert(rows) => self.codec.upserts(&schema.conform_rows(&rows)?)?,
            Change::Delete(keys) => {
                // A tombstone has room for every column of a fixed width, a vector's too.
                let row_bytes: usize = schema.arrow().fields().iter().map(|field| fixed_bytes(field.data_type())).sum();
                self.check_size(keys.num_rows(), keys.num_rows() * row_bytes)?;
                self.codec.deletes(&self.key_columns(&keys)?)?
            }
        };
        self.check_size(changes.num_rows(), payload_bytes(&changes))?;
        let count = self.shards.shards().len();
        let column = self.shard_column.filter(|_| count > 1);
        Ok(Routed(match column {
            _ if changes.num_rows() == 0 => Vec::new(),
            None => vec![(0, changes)],
            Some(column) => {
                let mut shares = vec![Vec::new(); count];
                for (row, bucket) in (0..).zip(buckets(changes.column(schema.position(column)), count as u32)?) {
                    shares[bucket as usize].push(row);
                }
                let shares = shares.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty());
                let part = |(shard, rows)| Ok((shard, take_record_batch(&changes, &UInt32Array::from(rows))?));
                shares.map(part).collect::<Result<_>>()?
            }
        }))
    }

    fn check_size(&self, rows: usize, bytes: usize) -> Result<()> {
        let limit = self.budget.write_bytes();
        if bytes > limit {
            return Err(Error::TooLarge(format!(
                "the batch would take {} of memory, and this node's limit is {}; send at most {} rows or keys at a time",
                ByteSize(bytes as u64),
                ByteSize(limit as u64),
                (rows as f64 * 0.9 * limit as f64 / bytes as f64) as usize,
            )));
        }
        Ok(())
    }

    /// Waits up to `patience` for room, then queues the batch behind those submitted before it.
    pub async fn submit(
        &self,
        batch: Routed,
        origin: Origin,
        sequence: &Sequence,
        patience: Duration,
    ) -> Result<Pending> {
        if origin.producer.len() > MAX_PRODUCER_BYTES {
            return Err(Error::TooLarge(format!("a producer id is limited to {MAX_PRODUCER_BYTES} bytes")));
        }
        self.maintainer.check_writable()?;
        let shards = self.shards.shards();
        let room = async {
            for (shard, _) in &batch.0 {
                shards[*shard].room().await?;
            }
            self.budget.room().await;
            Ok::<_, Error>(())
        };
        tokio::time::timeout(patience, room).await.map_err(|_| self.overloaded())??;
        // Nothing waits from here on, so a caller that goes away leaves all parts queued or none.
        let takes_writes = self.takes_writes.read();
        if !*takes_writes {
            return Err(Error::Unavailable(format!("table '{}' is being dropped", self.name)));
        }
        let rows = batch.0.iter().map(|(_, part)| part.num_rows()).sum();
        let acks =
            batch.0.into_iter().map(|(shard, part)| shards[shard].submit(part, origin.clone(), sequence.clone()));
        Ok(Pending { acks: acks.collect::<Result<_>>()?, rows })
    }

    fn overloaded(&self) -> Error {
        let cause = self.failure().map(|error| format!(" ({error})")).unwrap_or_default();
        Error::Unavailable(format!(
            "table '{}' had no room for the batch in time, because flushing or merging is behind{cause}; none of it was stored",
            self.name
        ))
    }
}

impl Pending {
    /// Returns the number of rows once every shard has its part.
    pub async fn wait(self) -> Result<usize> {
        for ack in self.acks {
            ack.wait().await?;
        }
        Ok(self.rows)
    }
}
