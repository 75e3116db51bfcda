//! Sorts any number of entries within a job's memory.
//!
//! What does not fit is sorted in runs, which wait in the index's own folder: a node may have no
//! disk, and after a crash they go with the rest of the unfinished index.

use arrow::array::{Array, ArrayRef};
use arrow::compute::take;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::pages::Run;
use super::writer::RunWriter;
use super::{Entries, Writer};
use crate::budget::Reservation;
use crate::error::Result;
use crate::index::scalar::{comparator, joined, order, partition_point};
use crate::runtime::compute;
use crate::store::Store;

/// A sort holds its entries twice, and sort keys of about their size again.
const WORKING_COPIES: usize = 4;
/// Keeps a run of strings well within Arrow's 32-bit offsets.
const MAX_RUN_BYTES: usize = 256 << 20;
/// The fewest entries worth a read from the store.
const MIN_BLOCK_ROWS: usize = 64;

pub struct Sorter {
    store: Store,
    folder: Path,
    held: Vec<Entries>,
    held_bytes: usize,
    memory: Reservation,
    /// The runs in the store, and the size of an entry in each.
    runs: Vec<(Path, usize)>,
}

impl Sorter {
    pub fn new(store: &Store, folder: &Path) -> Self {
        let memory = store.budget().reserve(0);
        Self { store: store.clone(), folder: folder.clone(), held: Vec::new(), held_bytes: 0, memory, runs: Vec::new() }
    }

    fn run_bytes(&self) -> usize {
        (self.store.budget().job_bytes() / WORKING_COPIES).min(MAX_RUN_BYTES)
    }

    pub(in crate::format) async fn push(&mut self, entries: Entries) -> Result<()> {
        if entries.rows.is_empty() {
            return Ok(());
        }
        // Counts what the entries are, and not the larger buffer that they may be a slice of.
        self.held_bytes += entries.values.to_data().get_slice_memory_size()? + size_of_val(&entries.rows[..]);
        self.held.push(entries);
        self.memory.resize(self.memory.bytes().max(self.held_bytes * WORKING_COPIES));
        if self.held_bytes >= self.run_bytes() { self.put_aside().await } else { Ok(()) }
    }

    async fn put_aside(&mut self) -> Result<()> {
        let entries = sorted(std::mem::take(&mut self.held)).await?;
        let path = self.folder.clone().join(format!("run_{}.lance", self.runs.len()));
        let mut file = RunWriter::create(&self.store, &path, entries.values.data_type()).await?;
        self.runs.push((path, std::mem::take(&mut self.held_bytes) / entries.rows.len()));
        file.write(entries).await?;
        file.finish().await.map(drop)
    }

    /// Writes the entries in order, and shows their values to `seen` on the way.
    pub async fn drain_into(
        mut self,
        writer: &mut Writer,
        seen: &mut (dyn FnMut(&ArrayRef) -> Result<()> + Send),
    ) -> Result<()> {
        if self.runs.is_empty() && !self.held.is_empty() {
            let entries = sorted(self.held).await?;
            seen(&entries.values)?;
            return writer.write(entries).await;
        }
        if !self.held.is_empty() {
            self.put_aside().await?;
        }
        let mut heads = Vec::new();
        for (path, entry_bytes) in &self.runs {
            let block_rows = (self.run_bytes() / 2 / self.runs.len() / entry_bytes).max(MIN_BLOCK_ROWS);
            let mut run = Run::open(&self.store, path).await?;
            heads.push(Head { block: run.next(block_rows).await?, run, block_rows });
        }
        while !heads.is_empty() {
            let entries = sorted(cut_safe_entries(&mut heads)?).await?;
            seen(&entries.values)?;
            writer.write(entries).await?;
            for head in &mut heads {
                head.refill().await?;
            }
            heads.retain(|head| !head.block.rows.is_empty());
        }
        for (path, _) in &self.runs {
            self.store.objects().delete(path).await?;
        }
        Ok(())
    }
}

/// A run, and the block that has been read of it.
struct Head {
    run: Run,
    block: Entries,
    block_rows: usize,
}

impl Head {
    async fn refill(&mut self) -> Result<()> {
        if self.block.rows.len() < self.block_rows / 2 && !self.run.is_done() {
            let more = self.run.next(self.block_rows).await?;
            self.block.values = joined([&self.block.values, &more.values])?;
            self.block.rows.extend(more.rows);
        }
        Ok(())
    }
}

/// Takes every entry that no unread one can precede: those up to the least of the blocks' last values.
fn cut_safe_entries(heads: &mut [Head]) -> Result<Vec<Entries>> {
    let lasts = Vec::from_iter(heads.iter().map(|head| head.block.values.slice(head.block.rows.len() - 1, 1)));
    let lasts = joined(&lasts)?;
    let least = order(&lasts)?.value(0) as usize;
    let cut = |Head { block, .. }: &mut Head| {
        let compare = comparator(&block.values, &lasts)?;
        let safe = partition_point(block.rows.len(), |at| compare(at, least).is_le());
        let entries = Entries { values: block.values.slice(0, safe), rows: block.rows.drain(..safe).collect() };
        block.values = block.values.slice(safe, block.rows.len());
        Ok(entries)
    };
    heads.iter_mut().map(cut).collect()
}

async fn sorted(pieces: Vec<Entries>) -> Result<Entries> {
    compute(move || {
        let values = joined(pieces.iter().map(|piece| &piece.values))?;
        let rows = Vec::from_iter(pieces.into_iter().map(|piece| piece.rows)).concat();
        let order = order(&values)?;
        let rows = order.values().iter().map(|&at| rows[at as usize]).collect();
        Ok(Entries { values: take(&values, &order, None)?, rows })
    })
    .await
}
