//! Shards that follow their owners through the store, and write nothing.
//!
//! A `ShardSet` here stands on one `Survey`, and only its memtables grow, as each `Tail` reads its WAL. Whatever else
//! changes in the store (a flush, a merge, a takeover, new columns or shards) is met in one way: the next set is built
//! beside the one that is served, and replaces it once it has got at least as far in every shard. So a read never sees
//! a base version and layers that do not belong together, and never sees less than an earlier one did.

mod generations;
mod survey;
mod tail;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use tokio::sync::{Mutex, mpsc};
use tokio::time::Instant;
use uuid::Uuid;

use self::generations::Copies;
use self::survey::Survey;
use self::tail::Tail;
use super::lease::Lease;
use super::manifests::{self, Manifests};
use super::share::Held;
use super::state::State;
use super::{Settings, Shard, ShardSet, claim, link};
use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::format::wal::Writer;
use crate::runtime::Runtimes;

/// No owner ever succeeds it.
const ONLOOKER: Writer = Writer { epoch: u64::MAX, id: Uuid::nil() };
/// The entries that a table asks for at once may take this share of the memory.
const AHEAD_SHARE: usize = 16;

/// Keeps a table's shards in step with the store.
pub struct Follower {
    settings: Settings,
    runtimes: Runtimes,
    /// Any version of the table.
    first: Arc<Dataset>,
    served: Option<(Survey, Arc<ShardSet>)>,
    tails: Tails,
    copies: Copies,
}

/// The logs of the set that is served. They go on being read while the next set is built.
#[derive(Clone, Default)]
pub struct Tails(Arc<Mutex<Vec<Tail>>>);

/// What came of reading the logs.
pub struct Advance {
    pub has_grown: bool,
    /// Some shard cannot go on until the next `Follower::check`.
    pub is_in_doubt: bool,
    /// When every log last seemed to have been read to its end.
    pub ended: Option<Instant>,
}

impl Tails {
    pub async fn advance(&self) -> Result<Advance> {
        let mut tails = self.0.lock().await;
        // A tail that is dropped halfway loses its memtable, so one's failure does not stop the others.
        let grown = join_all(Vec::from_iter(tails.iter_mut().map(Tail::advance))).await;
        Ok(Advance {
            has_grown: grown.into_iter().collect::<Result<Vec<_>>>()?.contains(&true),
            is_in_doubt: tails.iter().any(Tail::is_in_doubt),
            ended: tails.iter().map(Tail::ended).min().flatten(),
        })
    }

    /// Whether some log is left unread until its owner flushes, or other memory comes free.
    pub async fn are_short_of_memory(&self) -> bool {
        self.0.lock().await.iter().any(|tail| tail.is_short_of_memory)
    }

    async fn vouch(&self) -> Result<Option<Instant>> {
        let mut tails = self.0.lock().await;
        let ends = join_all(Vec::from_iter(tails.iter_mut().map(Tail::vouch))).await;
        Ok(ends.into_iter().collect::<Result<Vec<_>>>()?.into_iter().min().flatten())
    }
}

impl Follower {
    pub fn new(table: Dataset, settings: Settings, runtimes: Runtimes) -> Self {
        let (served, tails, copies) = Default::default();
        Self { settings: settings.without_maintenance(), runtimes, first: Arc::new(table), served, tails, copies }
    }

    pub fn shards(&self) -> Option<&Arc<ShardSet>> {
        self.served.as_ref().map(|(_, shards)| shards)
    }

    pub fn tails(&self) -> &Tails {
        &self.tails
    }

    /// A guess, which lists nothing, that `check` would find only more entries.
    pub async fn seems_current(&self) -> Result<bool> {
        let Some((Survey { base, .. }, set)) = &self.served else { return Ok(false) };
        // With no rows there is nothing to flush.
        let filling = set.shards().iter().map(|shard| &shard.state);
        let filling = filling.filter(|state| state.layers.load().active().since.is_some());
        let next =
            filling.map(|state| manifests::read(&state.store, &state.paths, state.manifests.current().version() + 1));
        let next = try_join_all(Vec::from_iter(next));
        Ok(base.seems_latest().await? && next.await?.iter().all(Option::is_none))
    }

    /// Catches up with the store, and may replace `shards` even if it then fails. They hold every write that was
    /// acknowledged before the time returned.
    ///
    /// `newest` gives the newest version that is fit to read. It is given a version of the table, and the one served.
    pub async fn check<F: Future<Output = Result<Arc<Dataset>>>>(
        &mut self,
        newest: impl Fn(Arc<Dataset>, Option<Arc<Dataset>>) -> F,
    ) -> Result<Option<Instant>> {
        let advanced = self.tails.advance().await;
        self.tails.0.lock().await.iter_mut().for_each(Tail::mark);
        let (first, served) = (self.first.clone(), self.served.as_ref().map(|(survey, _)| survey.base.clone()));
        let newest = || newest(first.clone(), served.clone());
        let survey = Survey::take(served.as_ref().unwrap_or(&first), &newest).await?;
        if self.served.as_ref().is_some_and(|(served, _)| served.is_same(&survey)) {
            let confirmed = self.tails.vouch().await?;
            return advanced.map(|_| confirmed);
        }
        match self.build(&survey).await {
            Ok(shards) => self.served = Some((survey, shards)),
            Err(error) => {
                // Files that the owner has removed since would pass for damage.
                let is_outdated = !Survey::take(&survey.base, &newest).await?.is_same(&survey);
                return if is_outdated { Ok(None) } else { Err(error) };
            }
        }
        self.tails.vouch().await
    }

    /// Builds the set for a survey, and turns the tails to it. After a failure they are as they were.
    async fn build(&mut self, survey: &Survey) -> Result<Arc<ShardSet>> {
        let (base, schema) = (&survey.base, Arc::new(survey.base.table_schema()?));
        let mut states = Vec::new();
        for (paths, manifest) in &survey.shards {
            let manifests = Manifests::new(base.store().clone(), paths.clone(), ONLOOKER, manifest.clone());
            // Reads do not depend on who owns the shard.
            let lease = Lease::new(Duration::MAX, Instant::now(), true);
            let state =
                State::new(base, schema.clone(), paths.clone(), manifests, lease, self.settings, self.runtimes.clone());
            state.replaying.store(false, Ordering::Relaxed);
            states.push(Arc::new(state));
        }
        self.copies.hand_to(&states, base).await?;
        let mut rebuilt = self.new_tails(&states).await?;
        let shards = states.iter().map(|state| Arc::new(Shard::following(state))).collect();
        let held = Held { buckets: (0..states.len()).collect(), ids: base.shard_ids() };
        let set = ShardSet::over(base.clone(), schema, held, shards, self.settings, &self.runtimes).await?;

        // The second round takes the entries that came during the first, and leaves little for when the tails stand still.
        for _ in 0..2 {
            learn(&mut rebuilt, &self.tails.0.lock().await);
            apply(&mut rebuilt).await?;
            set.view().await?;
        }
        let mut tails = self.tails.0.lock().await;
        learn(&mut rebuilt, &tails);
        apply(&mut rebuilt).await?;
        for mut tail in std::mem::take(&mut *tails) {
            let is_its_shard = |state: &Arc<State>| state.paths.root == tail.state.paths.root;
            if let Some(state) = states.iter().find(|state| is_its_shard(state))
                && !rebuilt.iter().any(|new| is_its_shard(&new.state))
            {
                tail.move_to(state.clone());
                tails.push(tail);
            }
        }
        tails.extend(rebuilt);
        self.copies.keep_for(&states, base);
        Ok(set)
    }

    /// Empty tails for the shards that cannot keep their memtables. The others are shown theirs.
    async fn new_tails(&self, states: &[Arc<State>]) -> Result<Vec<Tail>> {
        let mut opening = Vec::new();
        let tails = self.tails.0.lock().await;
        for state in states {
            let earlier = earlier_tail(&tails, state);
            match earlier.filter(|earlier| earlier.suits(state)) {
                Some(earlier) => {
                    state.publish(|layers| layers.memtables.clone_from(&earlier.state.layers.load().memtables))
                }
                None => opening.push(new_tail(state.clone(), earlier.is_none(), states.len())),
            }
        }
        drop(tails);
        try_join_all(opening).await
    }
}

async fn new_tail(state: Arc<State>, is_first: bool, shards: usize) -> Result<Tail> {
    // A listing shows the entries beyond a lost one, which would otherwise pass for the end.
    let listed =
        if is_first { claim::last_position(&state.store, &state.paths, &state.manifests.current()).await? } else { 0 };
    let ahead_bytes = state.store.budget().limit() / AHEAD_SHARE / shards;
    Tail::new(state, listed, ahead_bytes)
}

/// The tail of the same shard, unless a repair has moved its replay point back.
fn earlier_tail<'a>(tails: &'a [Tail], state: &State) -> Option<&'a Tail> {
    let earlier = tails.iter().find(|tail| tail.state.paths.root == state.paths.root)?;
    Some(earlier).filter(|earlier| earlier.flushed() <= state.manifests.current().flushed_position())
}

fn learn(rebuilt: &mut [Tail], tails: &[Tail]) {
    for tail in rebuilt {
        if let Some(earlier) = earlier_tail(tails, &tail.state) {
            tail.learn_from(earlier);
        }
    }
}

async fn apply(tails: &mut [Tail]) -> Result<()> {
    try_join_all(Vec::from_iter(tails.iter_mut().map(Tail::apply))).await.map(drop)
}

impl Shard {
    /// Nothing takes its requests.
    fn following(state: &Arc<State>) -> Self {
        let link = |_| state.supervise_in_background(link::run(state.clone()));
        let _tasks = (0..link::workers()).map(link).collect();
        Self { state: state.clone(), requests: mpsc::unbounded_channel().0, replayed_rows: 0, _tasks }
    }
}
