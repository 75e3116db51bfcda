//! Joins the base table's fragments, drops their dead rows, and gives each result one segment of each index.

mod plan;
mod rewrite;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub(super) use self::plan::Effort;
use self::plan::{Plan, plan};
use self::rewrite::Rewrite;
use super::Progress;
use super::base::Base;
use super::head::contended;
use crate::error::Result;
use crate::format::dataset::Dataset;

/// A job gives up when other programs have spoiled this many plans in a row.
const MAX_ROUNDS: usize = 4;
/// How often a long rewrite looks for small fragments that have piled up behind it.
const TIDY_EVERY: Duration = Duration::from_secs(10);
/// Those are the fragments that are this many times smaller than its result.
const TIDY_RATIO: u64 = 64;

/// Rewrites what the table needs now. One rewrite that fails does not hold up the others.
pub(super) async fn run(base: &Base, effort: Effort, progress: &Progress) -> Result<()> {
    for _ in 0..MAX_ROUNDS {
        let (mut outcome, mut is_done) = (Ok(()), true);
        let held = base.holds.fragments_in_place();
        for plan in own_plans(base, base.latest().await?.dataset(), effort, |id, _| !held.contains(id)) {
            match rewrite_and_tidy(base, &plan, TIDY_EVERY, progress).await {
                Ok(committed) => is_done &= committed,
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        if is_done || outcome.is_err() {
            return outcome;
        }
    }
    Err(contended(base.shards.base().dataset()))
}

fn own_plans(base: &Base, dataset: &Dataset, effort: Effort, is_free: impl Fn(u32, u64) -> bool) -> Vec<Plan> {
    let is_own = |id| dataset.fragment(id).is_some_and(|fragment| base.shards.compacts(fragment));
    plan(dataset, effort, |id, rows| is_own(id) && is_free(id, rows))
}

/// Merges go on during a rewrite, and a large one takes minutes, so their fragments are joined meanwhile.
async fn rewrite_and_tidy(base: &Base, large: &Plan, every: Duration, progress: &Progress) -> Result<bool> {
    let finished = CancellationToken::new();
    let main = async {
        let _finished = finished.drop_guard_ref();
        rewrite(base, large, progress).await
    };
    let tidy = async {
        let held = base.holds.fragments_in_place();
        let is_free =
            |id, rows| rows <= large.live_rows / TIDY_RATIO && !large.fragments.contains(&id) && !held.contains(id);
        while finished.run_until_cancelled(tokio::time::sleep(every)).await.is_some() {
            for small in own_plans(base, base.shards.base().dataset(), Effort::Due, is_free) {
                rewrite(base, &small, &Progress::default()).await?;
            }
        }
        Result::<()>::Ok(())
    };
    let (committed, tidied) = tokio::join!(main, tidy);
    committed.and_then(|committed| tidied.and(Ok(committed)))
}

/// Says whether the plan was carried out.
async fn rewrite(base: &Base, plan: &Plan, progress: &Progress) -> Result<bool> {
    let budget = base.shards.base().dataset().store().budget().clone();
    let _slot = progress.wait_for_slot(&budget, plan.live_rows).await;
    match Box::pin(Rewrite::stage(base, plan, progress)).await? {
        Some(rewrite) => Box::pin(rewrite.commit(base, progress)).await,
        None => Ok(false),
    }
}
