//! What reads and jobs need of a table beyond its newest version. It outlasts a change of schema.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use roaring::RoaringBitmap;
use tokio::sync::RwLock;

use super::head::Head;
use super::leases::Leases;
use super::{blobs, keys};
use crate::budget::Cached;
use crate::error::{Error, Result};
use crate::format::dataset::Dataset;
use crate::segment::StoredSegment;

/// Each hold lasts as long as its segment.
#[derive(Default)]
pub struct Holds {
    /// Cleanup has this to itself from when it judges which versions go until their manifests are gone.
    pub(super) versions: RwLock<()>,
    read: Mutex<Vec<Weak<StoredSegment>>>,
    in_place: Mutex<Vec<Weak<StoredSegment>>>,
    pub leases: Arc<Leases>,
}

/// Says that a version has the files that Pennon adds to another program's.
struct IsComplete;

impl Cached for IsComplete {
    fn bytes(&self) -> usize {
        0
    }
}

impl Holds {
    /// Opens any version of the table for reading, and keeps cleanup from it.
    pub async fn open(&self, table: &Dataset, version: u64) -> Result<Arc<StoredSegment>> {
        let guard = self.versions.read().await;
        let dataset = Arc::new(existing(table, version).await?);
        let schema = Arc::new(dataset.table_schema()?);
        let segment = Arc::new(StoredSegment::open(format!("version {version}"), dataset.clone(), schema).await?);
        add(&self.read, &segment);
        drop(guard);
        // Another program's version may have come and gone before this node looked.
        let index = || async {
            let head = Head::open(dataset.clone()).await?;
            keys::index_fragments(&head, None).await?;
            blobs::set_inline_apart(&head, None).await?;
            Ok(IsComplete)
        };
        dataset.store().cache().get_or_load(&dataset.manifest_path(), 0, index).await?;
        Ok(segment)
    }

    /// Tags a version, unless cleanup has removed it first.
    pub async fn tag(&self, table: &Dataset, version: u64, name: &str, replace: bool) -> Result<()> {
        let _guard = self.versions.read().await;
        existing(table, version).await?.tag(name, replace).await
    }

    /// Keeps cleanup from a version, and compaction from moving its rows.
    pub(super) fn keep_in_place(&self, segment: &Arc<StoredSegment>) {
        add(&self.read, segment);
        add(&self.in_place, segment);
    }

    pub(super) fn read_versions(&self) -> Vec<u64> {
        held(&self.read).iter().map(|segment| segment.dataset().version()).collect()
    }

    pub(super) fn fragments_in_place(&self) -> RoaringBitmap {
        let segments = held(&self.in_place);
        segments.iter().flat_map(|segment| segment.dataset().fragments()).map(|fragment| fragment.id as u32).collect()
    }
}

fn add(list: &Mutex<Vec<Weak<StoredSegment>>>, segment: &Arc<StoredSegment>) {
    let mut list = list.lock();
    list.retain(|held| held.strong_count() > 0);
    list.push(Arc::downgrade(segment));
}

fn held(list: &Mutex<Vec<Weak<StoredSegment>>>) -> Vec<Arc<StoredSegment>> {
    list.lock().iter().filter_map(Weak::upgrade).collect()
}

async fn existing(table: &Dataset, version: u64) -> Result<Dataset> {
    let missing = || format!("{} has no version {version}: it never had, or cleanup has removed it", table.root());
    table.at(version).await?.ok_or_else(|| Error::NotFound(missing()))
}
