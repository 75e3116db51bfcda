//! Which of a table's buckets a node holds, and so which rows of the base table it answers for.

use std::hash::BuildHasher;
use std::sync::Arc;

use futures::TryStreamExt;
use lance_table::format::Fragment;
use uuid::Uuid;

use crate::budget::Cached;
use crate::error::Result;
use crate::format::bucket::buckets;
use crate::format::dataset::{Dataset, layout, physical_rows};
use crate::index::{Bits, RowSet};
use crate::schema::{FieldId, TableSchema};
use crate::segment::{Segment, StoredSegment};

pub(super) struct Held {
    /// In ascending order.
    pub buckets: Vec<usize>,
    /// Of all the table's shards, by bucket.
    pub ids: Vec<Uuid>,
}

/// The rows of a fragment whose keys are in some buckets.
struct Routed(Arc<Bits>);

impl Cached for Routed {
    fn bytes(&self) -> usize {
        size_of_val(self.0.words())
    }
}

impl Held {
    pub fn is_all(&self) -> bool {
        self.buckets.len() == self.ids.len()
    }

    pub fn has(&self, bucket: usize) -> bool {
        self.buckets.binary_search(&bucket).is_ok()
    }

    /// The bucket that has every key of a fragment, if one is known to.
    pub fn bucket_of(&self, fragment: &Fragment) -> Option<usize> {
        let shard = layout::shard_of(fragment)?;
        self.ids.iter().position(|&id| id == shard)
    }

    pub async fn open_base(&self, dataset: Arc<Dataset>, schema: Arc<TableSchema>) -> Result<Arc<StoredSegment>> {
        let base = StoredSegment::open("base".into(), dataset.clone(), schema).await?;
        let Some(column) = dataset.shard_column().filter(|_| !self.is_all()) else { return Ok(Arc::new(base)) };
        let (mut own, mut mixed) = (Vec::new(), Vec::new());
        for fragment in dataset.fragments() {
            match self.bucket_of(fragment) {
                Some(bucket) => own.extend(self.has(bucket).then_some(fragment.id as u32)),
                None => mixed.push((fragment.id as u32, self.routed(&base, fragment, column).await?)),
            }
        }
        let own = base.rows().in_fragments(|id| own.binary_search(&id).is_ok());
        let rows = own.union(&base.rows().intersection(&RowSet::from_fragments(mixed)));
        Ok(Arc::new(base.narrowed(rows)))
    }

    /// A fragment of another program's, or from before a change of routing, may hold any key.
    async fn routed(&self, base: &StoredSegment, fragment: &Fragment, column: FieldId) -> Result<Arc<Bits>> {
        let hash = || async {
            let all = RowSet::from_fragments([(fragment.id as u32, Arc::new(Bits::full(physical_rows(fragment))))]);
            let (mut chunks, mut own) = (base.scan_once(all, vec![column]), Bits::default());
            while let Some(chunk) = chunks.try_next().await? {
                for (row, bucket) in chunk.rows.iter().zip(buckets(&chunk.columns[0], self.ids.len() as u32)?) {
                    if self.has(bucket as usize) {
                        own.insert(row.offset());
                    }
                }
            }
            Ok(Routed(Arc::new(own)))
        };
        let routing = foldhash::quality::FixedState::default().hash_one((&self.buckets, self.ids.len(), column));
        let (cache, keys) = (base.dataset().store().cache(), base.dataset().key_index(fragment));
        Ok(cache.get_or_load(&keys, routing, hash).await?.0.clone())
    }
}
