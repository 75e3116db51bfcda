//! Links acknowledged rows into the vector graphs, on background threads.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::sync::Semaphore;

use super::state::State;
use crate::error::{Error, Result};
use crate::index::vector::LINK_BATCH;
use crate::runtime::compute;

/// A shorter tail than this is left to grow, since a batch costs less for each row the larger it is. The tail counts
/// the batch that another worker may have in hand.
const LONG_TAIL: usize = 2 * LINK_BATCH;
const PATIENCE: Duration = Duration::from_millis(50);

/// One thread for each core links, however many shards there are.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(workers()));

pub(super) fn workers() -> usize {
    rayon::current_num_threads()
}

pub(super) async fn run(state: Arc<State>) -> Result<()> {
    loop {
        state.wait(&state.progressed, || (state.layers.load().unlinked() > 0).then_some(())).await?;
        // Replay comes first: until it ends nothing can be searched, and afterwards the tail can be scanned.
        state.wait(&state.reshaped, || (!waits_for_replay(&state)).then_some(())).await?;
        let is_due = || {
            let layers = state.layers.load();
            (layers.unlinked() >= LONG_TAIL || !layers.frozen().is_empty()).then_some(())
        };
        let _ = tokio::time::timeout(PATIENCE, state.wait(&state.reshaped, is_due)).await;
        let turn = TURNS.acquire().await.map_err(Error::internal)?;
        let layers = state.layers.load_full();
        let linked =
            compute(move || Ok(layers.memtables.iter().any(|memtable| memtable.rows.link(LINK_BATCH)))).await?;
        drop(turn);
        if linked {
            state.progressed.notify_waiters();
        } else {
            // Other workers have the rest in hand.
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

fn waits_for_replay(state: &State) -> bool {
    state.replaying.load(std::sync::atomic::Ordering::Relaxed) && state.layers.load().has_room()
}
