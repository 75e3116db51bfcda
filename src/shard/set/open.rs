//! Makes a set: of shards that it claims, and of those that an earlier set has open.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arc_swap::{ArcSwap, ArcSwapOption};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::Mutex;

use super::ShardSet;
use super::views::follow;
use crate::error::Result;
use crate::format::dataset::Dataset;
use crate::runtime::Runtimes;
use crate::schema::TableSchema;
use crate::shard::share::Held;
use crate::shard::{Settings, Shard};

const SHARDS_OPENED_AT_ONCE: usize = 16;

impl ShardSet {
    /// Takes over and replays the shards that the table routes to.
    pub async fn open(base: Dataset, settings: Settings, runtimes: &Runtimes) -> Result<Arc<Self>> {
        let buckets = Vec::from_iter(0..base.shard_ids().len());
        Self::open_buckets(base, buckets, settings, runtimes).await
    }

    /// `buckets` ascend, and there is one at least.
    pub async fn open_buckets(
        base: Dataset,
        buckets: Vec<usize>,
        settings: Settings,
        runtimes: &Runtimes,
    ) -> Result<Arc<Self>> {
        let (schema, held) = (Arc::new(base.table_schema()?), Held { buckets, ids: base.shard_ids() });
        Self::assemble(base, schema, held, &[], settings, runtimes).await
    }

    /// A set of other buckets, which goes on with the shards that both have. Nothing may merge for this one any more.
    pub async fn with_buckets(&self, buckets: Vec<usize>, runtimes: &Runtimes) -> Result<Arc<Self>> {
        let (base, held) = (Dataset::clone(self.base().dataset()), Held { buckets, ids: self.held.ids.clone() });
        let next = Self::assemble(base, self.schema.clone(), held, &self.shards, self.settings, runtimes).await?;
        self.is_superseded.store(true, Ordering::SeqCst);
        Ok(next)
    }

    async fn assemble(
        base: Dataset,
        schema: Arc<TableSchema>,
        held: Held,
        open: &[Arc<Shard>],
        settings: Settings,
        runtimes: &Runtimes,
    ) -> Result<Arc<Self>> {
        let opening = held.buckets.iter().map(|&bucket| {
            let (base, schema, id) = (&base, schema.clone(), held.ids[bucket]);
            async move {
                match open.iter().find(|shard| shard.id() == id) {
                    Some(shard) => Ok(shard.clone()),
                    None => Shard::open(base, schema, id, settings, runtimes.clone()).await.map(Arc::new),
                }
            }
        });
        let shards: Vec<_> =
            stream::iter(Vec::from_iter(opening)).buffered(SHARDS_OPENED_AT_ONCE).try_collect().await?;
        // The last owner may have merged and retired generations until it was fenced.
        let base = Dataset::latest(base.store(), base.root()).await?.unwrap_or(base);
        Self::over(Arc::new(base), schema, held, shards, settings, runtimes).await
    }

    /// `base` holds every generation that the shards have retired.
    pub(in crate::shard) async fn over(
        base: Arc<Dataset>,
        schema: Arc<TableSchema>,
        held: Held,
        shards: Vec<Arc<Shard>>,
        settings: Settings,
        runtimes: &Runtimes,
    ) -> Result<Arc<Self>> {
        let base = held.open_base(base, schema.clone()).await?;
        let states = shards.iter().map(|shard| shard.state.clone()).collect();
        let (opened, set) = tokio::sync::oneshot::channel();
        let follower = runtimes.query.spawn(async move {
            if let Ok(set) = set.await {
                follow(set, states).await;
            }
        });
        let set = Arc::new(Self {
            served: vec![(base.dataset().version(), Arc::downgrade(&base))].into(),
            base: ArcSwap::new(base),
            resolved: ArcSwapOption::empty(),
            resolving: Mutex::new(()),
            _follower: tokio_util::task::AbortOnDropHandle::new(follower),
            schema,
            settings,
            held,
            shards,
            is_superseded: false.into(),
        });
        for shard in &set.shards {
            *shard.state.set.lock() = Arc::downgrade(&set);
        }
        set.share_settings();
        let _ = opened.send(Arc::downgrade(&set));
        Ok(set)
    }
}
