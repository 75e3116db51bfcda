//! Turns one generation into a fragment of the base table, with its key index and index segments.

use std::sync::Arc;

use arrow::array::Array;
use arrow::compute::interleave;
use futures::future::try_join_all;
use futures::{TryStreamExt, try_join};
use lance_core::datatypes::Field;
use lance_table::format::overlay::TOMBSTONE_FIELD_ID;
use lance_table::format::{DataFile, Fragment, IndexMetadata};
use object_store::ObjectStoreExt;

use super::head::Head;
use super::merge::Source;
use super::staging::Staging;
use super::{data_files, indexes, keys};
use crate::error::{Error, Result};
use crate::format::dataset::layout::{self, NewIndex};
use crate::format::dataset::{physical_rows, write_deletions};
use crate::format::file::data_path;
use crate::format::index::{StoredIndex, kind_of};
use crate::index::{Bits, RowId};
use crate::schema::{IndexSpec, TOMBSTONE};
use crate::segment::{Segment, StoredSegment};

pub(super) struct Promoted {
    pub fragment: Fragment,
    pub indexes: Vec<IndexMetadata>,
    pub bytes: u64,
}

/// `live` are the rows that the fragment is to keep, of which there are some.
pub(super) async fn promote(
    head: &Head,
    source: &Source,
    live: Arc<Bits>,
    id: u32,
    staging: &Staging,
) -> Result<Promoted> {
    let (base, generation) = (head.dataset(), source.segment.dataset());
    let [stored @ Fragment { id: 0, .. }] = generation.fragments() else {
        return Err(Error::damaged(generation.root(), "a generation must have just fragment 0"));
    };
    let name = layout::new_data_file(source.is_routed.then_some(source.shard));
    staging.data_file(base, &name);
    let file = match copy(head, source, stored, &name).await? {
        Some(file) => file,
        None => rewrite(head, source, stored, &live, name).await?,
    };
    let mut bytes = data_files::bytes(&file);
    let mut fragment = Fragment { files: vec![file], physical_rows: stored.physical_rows, ..Fragment::new(id.into()) };
    bytes += write_deletions(base.store(), base.root(), base.version(), &mut fragment, live).await?;

    let copy_keys = async {
        if head.schema.key().is_empty() {
            return Ok(0);
        }
        let folder = base.key_index(&fragment);
        staging.folder(&folder);
        keys::copy_key_index(base.store(), &generation.key_index(stored), &folder).await
    };
    let segments = try_join_all(head.native.iter().map(|spec| index(head, source, spec, &fragment, staging)));
    let (key_bytes, indexes) = try_join!(copy_keys, segments)?;
    Ok(Promoted { bytes: bytes + key_bytes + indexes::bytes(&indexes), fragment, indexes })
}

/// Copies the data file, if Lance can read it as one of the table's. On a local disk that is a hard link.
async fn copy(head: &Head, source: &Source, stored: &Fragment, name: &str) -> Result<Option<DataFile>> {
    let (base, generation) = (head.dataset(), source.segment.dataset());
    let (table, own) = (&base.manifest().schema, &generation.manifest().schema);
    let columns: Vec<_> = own.fields.iter().filter(|field| field.name != TOMBSTONE).collect();
    let is_alike = |(ours, theirs): (&Field, &&Field)| (ours.id, ours.data_type()) == (theirs.id, theirs.data_type());
    let has_same_columns = table.fields.len() == columns.len() && table.fields.iter().zip(&columns).all(is_alike);
    // A tombstone is a row of nulls, and Lance refuses those in a required column before it drops deleted rows.
    let has_required = table.fields_pre_order().any(|field| !field.nullable && !head.schema.key().contains(&field.id));
    let may_have_tombstones = source.segment.rows().count() < physical_rows(stored) as usize;
    let [file] = stored.files.as_slice() else { return Ok(None) };
    if !has_same_columns || has_required && may_have_tombstones || file.file_version()? != base.file_version() {
        return Ok(None);
    }
    // The id of `_tombstone` may later be a column's, so it is listed as a column that has been replaced.
    let fields = file.fields.iter().map(|&id| if table.field_by_id(id).is_some() { id } else { TOMBSTONE_FIELD_ID });
    let copy = DataFile { path: name.into(), fields: fields.collect(), ..file.clone() };
    base.store().objects().copy(&data_path(generation.root(), file), &data_path(base.root(), &copy)).await?;
    Ok(Some(copy))
}

/// Writes the rows again in the table's own schema. A live row stands in for each dead one, so that the offsets hold.
async fn rewrite(head: &Head, source: &Source, stored: &Fragment, live: &Bits, name: String) -> Result<DataFile> {
    let (base, columns) = (head.dataset(), head.schema.columns());
    let rows = StoredSegment::open(source.segment.name().into(), source.segment.dataset().clone(), head.schema.clone());
    let rows = Arc::new(rows.await?);
    let stand_in = rows.take(&Vec::from_iter(live.iter().next().map(|offset| RowId::new(0, offset))), columns).await?;
    let mut writer = data_files::create(base, &head.schema, name).await?;
    let mut chunks = rows.scan_once(data_files::all_rows(stored), columns.to_vec());
    while let Some(chunk) = chunks.try_next().await? {
        let pick = |(at, row): (usize, &RowId)| if rows.rows().contains(*row) { (0, at) } else { (1, 0) };
        let picks: Vec<_> = chunk.rows.iter().enumerate().map(pick).collect();
        let filled =
            chunk.columns.iter().zip(&stand_in).map(|(column, one)| interleave(&[column as &dyn Array, one], &picks));
        writer.write_columns(&filled.collect::<Result<Vec<_>, _>>()?).await?;
    }
    Ok(writer.finish().await?.files.remove(0))
}

async fn index(
    head: &Head,
    source: &Source,
    spec: &IndexSpec,
    fragment: &Fragment,
    staging: &Staging,
) -> Result<IndexMetadata> {
    let (base, id) = (head.dataset(), fragment.id as u32);
    if let Some(stored) = promotable(head, source, spec).await? {
        let index = NewIndex::new(base.store(), base.root(), &head.schema, spec);
        staging.folder(&index.target.folder);
        let written = index.target.promote(stored, id).await?;
        return Ok(index.entry(written, [id]));
    }
    let segment = head.preview(fragment).await?;
    indexes::build(&segment, &head.schema, spec, &segment.rows().in_fragments(|other| other == id), staging).await
}

/// The generation's own index, if Pennon wrote it and the table's index has not been replaced by another kind since.
async fn promotable<'a>(head: &Head, source: &'a Source, spec: &IndexSpec) -> Result<Option<&'a StoredIndex>> {
    let is_for_spec =
        |index: &&Arc<StoredIndex>| index.metadata.name == spec.name && index.metadata.fields == [spec.column];
    let own = source.segment.dataset().indexes().iter().find(is_for_spec);
    let Some(own) = own.filter(|own| layout::is_our_index(own.metadata.uuid)) else { return Ok(None) };
    Ok(match head.dataset().indexes().iter().find(is_for_spec) {
        Some(model) if kind_of(model).await? != kind_of(own).await? => None,
        _ => Some(own),
    })
}
