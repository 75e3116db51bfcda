//! A replica's own copies of the unmerged generations.
//!
//! Their owner removes them as soon as they are merged, and knows of no reads but its own.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, stream};
use object_store::path::Path;
use tokio::time::Instant;

use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::format::shard_manifest::ListedGeneration;
use crate::shard::state::{State, missing_generation};
use crate::shard::{Generation, manifests};

const COPIED_AT_ONCE: usize = 2;

/// By their folders in the store.
#[derive(Default)]
pub(super) struct Copies(HashMap<Path, Generation>);

impl Copies {
    /// Gives each shard the generations that `base` lacks. After a failure, the next call has less to copy.
    pub async fn hand_to(&mut self, states: &[Arc<State>], base: &Dataset) -> Result<()> {
        let mut copying = Vec::new();
        for state in states {
            let is_usable = |copy: &Generation| copy.segment.schema().is_same(&state.schema);
            let lacking =
                unmerged(state, base).into_iter().filter(|(root, _)| !self.0.get(root).is_some_and(is_usable));
            copying.extend(lacking.map(|(root, listed)| copy(state, root, listed)));
        }
        let copied: Vec<_> = stream::iter(copying).buffer_unordered(COPIED_AT_ONCE).collect().await;
        self.0.extend(copied.iter().flatten().cloned());
        copied.into_iter().try_for_each(|copy| copy.map(drop))?;
        for state in states {
            let generations = Vec::from_iter(unmerged(state, base).iter().map(|(root, _)| self.0[root].clone()));
            state.publish(|layers| layers.generations.clone_from(&generations));
        }
        Ok(())
    }

    /// Lets go of those that `states` do not have.
    pub fn keep_for(&mut self, states: &[Arc<State>], base: &Dataset) {
        let wanted: HashSet<_> = states.iter().flat_map(|state| unmerged(state, base)).map(|(root, _)| root).collect();
        for (_, gone) in self.0.extract_if(|root, _| !wanted.contains(root)) {
            gone.segment.dataset().store().cache().forget(|_| true);
        }
    }
}

fn unmerged(state: &State, base: &Dataset) -> Vec<(Path, ListedGeneration)> {
    let (manifest, merged) = (state.manifests.current(), base.merged_generation(state.paths.id));
    let unmerged = manifest.generations().filter(|listed| listed.number > merged);
    unmerged.map(|listed| (state.paths.root.clone().join(listed.name.as_str()), listed)).collect()
}

async fn copy(state: &State, root: Path, listed: ListedGeneration) -> Result<(Path, Generation)> {
    let store = state.store.private_copy(&root).await?;
    // Its files go only once it has left the manifest, so this shows that the listing had them all.
    let manifest = manifests::newest(&state.store, &state.paths).await?;
    if !manifest.is_some_and(|manifest| manifest.generations().any(|still| still == listed)) {
        return Err(Error::Unavailable(format!("{root} was merged while it was being copied")));
    }
    let dataset = Dataset::latest(&store, &root).await?.ok_or_else(|| missing_generation(&root))?;
    Ok((root, state.generation(listed.number, dataset, Instant::now()).await?))
}
