//! Turns frozen memtables into generations, strictly in order.
//!
//! A flush that fails is tried again, and no later one overtakes it, so the manifest's replay point
//! never passes a row that only the WAL holds.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::commit::{Command, InTurn};
use super::layers::{Generation, MemtableLayer};
use super::notes;
use super::state::State;
use crate::error::{Error, Result};
use crate::format::generation;
use crate::format::shard_manifest::{ListedGeneration, ShardManifest};
use crate::format::shard_paths::ShardPaths;
use crate::runtime::new_id;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// The flushes since the shard was opened.
#[derive(Clone, Default)]
pub(super) struct Flushes {
    done: Flushed,
    failures: u64,
    /// Unless a later try succeeded.
    pub last_error: Option<Error>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Flushed {
    pub rows: u64,
    pub bytes: u64,
}

pub(super) async fn run(state: Arc<State>) -> Result<()> {
    loop {
        let oldest = || {
            let layers = state.layers.load();
            // Nothing merges until replay has ended, so replay cannot wait for that.
            let may_grow = layers.generations.len() < state.settings.unmerged_generations
                || state.replaying.load(Ordering::Relaxed);
            layers.frozen().first().filter(|_| may_grow).cloned()
        };
        let frozen = state.wait(&state.reshaped, oldest).await?;
        state.wait(&state.progressed, || (frozen.rows.unlinked() == 0).then_some(())).await?;

        let notes = persist(&state, || notes::flush(&state, &frozen.notes)).await?;
        // Where every row was skipped, there are only notes.
        let has_rows = frozen.rows.written() > 0;
        let written = if has_rows { Some(persist(&state, || write(&state, &frozen)).await?) } else { None };
        let list = |next: &mut ShardManifest| {
            if next.next_generation() <= frozen.number {
                if let Some((listed, generation, _)) = &written {
                    next.add_generation(listed, generation.written.into());
                }
                next.note_files_mut().extend(notes.as_ref().map(|notes| notes.listed.clone()));
                next.pass_generation(frozen.number);
                next.set_flushed_position(frozen.wal_position);
            }
            next.set_witness(state.settings.witness.filter(|_| state.lease.predecessors_are_gone()));
        };
        persist(&state, || state.manifests.commit(list)).await?;

        {
            let mut flushes = state.flushes.lock();
            flushes.done.rows += u64::from(frozen.rows.written());
            flushes.done.bytes += written.as_ref().map_or(0, |(_, _, bytes)| *bytes);
            flushes.last_error = None;
        }
        state.reshape(|layers| {
            layers.memtables.remove(0);
            layers.generations.extend(written.as_ref().map(|(_, generation, _)| generation.clone()));
            layers.note_files.extend(notes.clone());
        });
        notes.iter().for_each(|notes| state.garbage.listed(&notes.path));
    }
}

async fn write(state: &State, frozen: &MemtableLayer) -> Result<(ListedGeneration, Generation, u64)> {
    let number = frozen.number;
    let name = ShardPaths::generation_name(number, new_id());
    let root = state.paths.root.clone().join(name.as_str());
    let written = async {
        let rows = frozen.rows.as_generation();
        let (dataset, bytes) = generation::write(&state.store, &root, &state.schema, state.file_version, rows).await?;
        Ok((state.generation(number, dataset, frozen.since.unwrap_or_else(Instant::now)).await?, bytes))
    };
    match written.await {
        Ok((generation, bytes)) => Ok((ListedGeneration { number, name }, generation, bytes)),
        Err(error) => {
            // On a full disk the next try needs this room. What stays behind is collected later.
            let _ = state.store.delete_folder(&root).await;
            Err(error)
        }
    }
}

/// Retries a step of a flush, and tells those who wait of each failure.
async fn persist<T, F: Future<Output = Result<T>>>(state: &State, step: impl Fn() -> F) -> Result<T> {
    let failed = |error| {
        let mut flushes = state.flushes.lock();
        flushes.failures += 1;
        flushes.last_error = Some(error);
        drop(flushes);
        state.wake_all();
    };
    retry(state, "flushing", step, failed).await
}

/// Tries a step until it works or the shard fails.
pub(super) async fn retry<T, F: Future<Output = Result<T>>>(
    state: &State,
    doing: &str,
    step: impl Fn() -> F,
    failed: impl Fn(Error),
) -> Result<T> {
    let mut pause = FIRST_PAUSE;
    loop {
        let error = match state.notice(step().await) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        state.check()?;
        tracing::warn!(shard = %state.paths.root, %error, "{doing} a shard failed, and will be tried again");
        failed(error);
        tokio::time::sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Waits until the layers up to `through` are flushed, or a try fails. Returns what was flushed since `before`.
pub(super) async fn wait(state: &State, through: u64, before: Flushes) -> Result<Flushed> {
    let outcome = || {
        let is_done = state.layers.load().memtables[0].number > through;
        let now = state.flushes.lock();
        if is_done {
            return Some(Ok(Flushed {
                rows: now.done.rows - before.done.rows,
                bytes: now.done.bytes - before.done.bytes,
            }));
        }
        now.last_error.clone().filter(|_| now.failures > before.failures).map(Err)
    };
    state.wait(&state.reshaped, outcome).await?
}

/// Freezes a memtable that is not full when it has grown old, or when the node is short of memory.
pub(super) async fn freeze_when_due(state: Arc<State>, commands: mpsc::UnboundedSender<Command>) -> Result<()> {
    loop {
        let candidate = || {
            let layers = state.layers.load();
            layers.active().since.filter(|_| layers.frozen().is_empty()).map(|since| (layers.active().number, since))
        };
        let (number, since) = state.wait(&state.reshaped, candidate).await?;
        let age = state.settings.memtable_age;
        tokio::select! {
            biased;
            () = tokio::time::sleep_until(since + age.unwrap_or_default()), if age.is_some() => {}
            () = state.store.budget().pressure() => {}
            _ = state.wait(&state.reshaped, || (state.layers.load().active().number > number).then_some(())) => continue,
        }
        let (reply, frozen) = oneshot::channel();
        if commands.send(Command::InTurn(InTurn::Freeze { only: Some(number), reply })).is_err()
            || frozen.await.is_err()
        {
            return Ok(());
        }
    }
}
