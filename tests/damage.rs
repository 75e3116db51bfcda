//! Files that pass their checksums, or have none, and hold what no writer would. `python/test_damage.py` flips bits.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::UInt64Type;
use arrow::ipc::CompressionType;
use arrow::ipc::writer::IpcWriteOptions;
use lance_table::format::{DeletionFile, DeletionFileType};
use lance_table::io::deletion::deletion_file_path;
use pennon::error::Error;
use pennon::format::file::{FileReader, FileWriter};
use pennon::table::Job;

use crate::kit::*;

async fn merged(world: &World) -> Docs {
    let docs = world.create().await;
    docs.upsert(&rows(0..300, "red")).await;
    docs.run(Job::Compact).await;
    docs
}

#[tokio::test]
async fn a_text_index_whose_row_address_would_size_a_huge_allocation_is_not_used() {
    let world = World::new();
    let docs = merged(&world).await;
    let (store, files) = (docs.node.catalog.store(), world.objects("docs.lance/_indices/").await);
    let path = files.iter().find(|path| path.as_ref().ends_with("_docs.lance")).unwrap();
    let old = FileReader::open(store, path).await.unwrap();
    let names = Vec::from_iter(old.schema().fields.iter().map(|field| field.name.as_str()));
    let (schema, mut columns, _) = old.read(0..old.rows(), &names).await.unwrap().into_parts();
    let column = &mut columns[schema.index_of("_rowid").unwrap()];
    let mut addresses = column.as_primitive::<UInt64Type>().values().to_vec();
    // Lengths up to this row would take a gigabyte.
    *addresses.last_mut().unwrap() |= (1 << 28) - 1;
    *column = Arc::new(UInt64Array::from(addresses));
    let mut new = FileWriter::create(store, path, old.schema().as_ref().clone(), old.version()).await.unwrap();
    new.write(&RecordBatch::try_new(schema, columns).unwrap()).await.unwrap();
    new.finish().await.unwrap();

    // The index no longer has the last row.
    assert_eq!(world.crash(docs).await.matching("red", 1000, None).await.len(), 300);
}

#[tokio::test]
async fn no_byte_of_a_stock_deletion_file_causes_a_panic_or_a_huge_allocation() {
    let offsets = Arc::new(UInt32Array::from_iter_values(0..200)) as ArrayRef;
    let offsets = RecordBatch::try_from_iter([("row_id", offsets)]).unwrap();
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let mut writer =
        arrow::ipc::writer::FileWriter::try_new_with_options(Vec::new(), &offsets.schema(), options).unwrap();
    writer.write(&offsets).unwrap();
    let sound = writer.into_inner().unwrap();

    let base = merged(&World::new()).await.table.shards().base().dataset().clone();
    let (file_type, num_deleted_rows) = (DeletionFileType::Array, Some(200));
    let file = DeletionFile { read_version: 1, id: 1, file_type, num_deleted_rows, base_id: None };
    let mut fragment = base.fragments()[0].clone();
    let path = deletion_file_path(base.root(), fragment.id, &file);
    fragment.deletion_file = Some(file);
    let check = async |bytes: Vec<u8>| {
        base.store().put(&path, bytes).await.unwrap();
        base.verify_deletions(&fragment).await
    };

    check(sound.clone()).await.unwrap();
    for at in 0..sound.len() {
        assert!(matches!(check(sound[..at].to_vec()).await, Err(Error::Damaged { .. })), "cut at {at}");
        let mut changed = sound.clone();
        changed[at] ^= 0x7F;
        assert!(matches!(check(changed).await, Ok(()) | Err(Error::Damaged { .. })), "changed at {at}");
    }
}
