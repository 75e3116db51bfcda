//! Removes the objects that no descriptor refers to.
//!
//! A descriptor goes from a lease to a memtable, a generation and a version of the base table, and is in the
//! next of those before it leaves the last. So looking in that order misses none. The versions, which take
//! longest, are also looked at first, so that little is left to do while new leases have to wait.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use object_store::ObjectMeta;

use super::each_blob;
use crate::error::Result;
use crate::format::dataset::{Dataset, physical_rows};
use crate::format::file::{FragmentReader, Reuse};
use crate::index::Bits;
use crate::maintenance::base::Base;
use crate::maintenance::ledger::Ledger;
use crate::schema::FieldId;
use crate::segment::RowChunk;

/// By their path in the table's folder.
type Suspects = BTreeMap<String, ObjectMeta>;

/// Deletes those of `objects` that nothing needs, and returns their size. `ledger` has read every version up to `head`.
pub(in crate::maintenance) async fn sweep(
    base: &Base,
    head: &Dataset,
    ledger: &mut Ledger,
    objects: Vec<ObjectMeta>,
) -> Result<u64> {
    let (leases, start) = (&base.holds.leases, head.root().as_ref().len() + 1);
    leases.forget_expired();
    let mut suspects: Suspects =
        objects.into_iter().map(|object| (object.location.as_ref()[start..].into(), object)).collect();
    let mut seen = HashSet::new();
    clear_by_history(head, ledger, &mut seen, &mut suspects).await?;
    if suspects.is_empty() {
        return Ok(0);
    }

    let _sweeping = leases.sweeping.write().await;
    suspects.retain(|uri, _| !leases.covers(uri));
    let (mut upper, columns) = (base.shards.newest_first(), base.shards.schema().blob_columns());
    upper.pop();
    for segment in upper {
        let rows = segment.rows().clone();
        each_blob(segment.scan(rows, columns.to_vec()), |blob| drop(suspects.remove(&blob.uri))).await?;
    }
    // This also makes sure that the shards have no newer owner, whose rows would be unknown here.
    let newest = base.latest().await?.dataset().version();
    ledger.read(head, (head.version() + 1..=newest).collect()).await?;
    clear_by_history(head, ledger, &mut seen, &mut suspects).await?;

    let gone = HashSet::<_>::from_iter(suspects.values().map(|object| object.location.clone()));
    let bytes = head.store().delete(suspects.into_values().collect()).await?;
    head.store().cache().forget(|path| gone.contains(path));
    Ok(bytes)
}

/// Dead rows count too, since they may be live in an older version.
async fn clear_by_history(
    head: &Dataset,
    ledger: &Ledger,
    seen: &mut HashSet<(String, FieldId)>,
    suspects: &mut Suspects,
) -> Result<()> {
    for (fragment, schema) in ledger.blob_files() {
        if suspects.is_empty() || !seen.insert((fragment.files[0].path.clone(), schema.fields[0].id)) {
            continue;
        }
        let reader = Arc::new(FragmentReader::new(head.store(), head.root(), fragment, schema)?);
        let chunks =
            reader.scan(Arc::new(Bits::full(physical_rows(fragment))), schema.top_level_field_ids(), Reuse::Never);
        let chunks = chunks.map_ok(|(_, columns)| RowChunk { rows: Vec::new(), columns }).boxed();
        each_blob(chunks, |blob| drop(suspects.remove(&blob.uri))).await?;
    }
    Ok(())
}
