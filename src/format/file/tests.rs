//! Files of every type and format, read back by every way that there is, and by stock Lance.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{cast, concat, take};
use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use futures::TryStreamExt;
use lance_core::datatypes::Schema;
use lance_table::format::Fragment;
use object_store::memory::InMemory;
use object_store::path::Path;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tempfile::TempDir;

use super::*;
use crate::budget::Budget;
use crate::error::Error;
use crate::index::Bits;
use crate::schema::unreadable_nesting;

const BUDGET: usize = 256 << 20;

fn folder() -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path().to_str().unwrap(), Budget::new(BUDGET)).unwrap();
    (folder, store)
}

fn memory() -> Store {
    Store::new(Arc::new(InMemory::new()), Budget::new(BUDGET))
}

fn seeded() -> StdRng {
    let seed = std::env::var("PENNON_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("PENNON_SEED={seed}");
    StdRng::seed_from_u64(seed)
}

fn item(data_type: DataType) -> Arc<Field> {
    Arc::new(Field::new_list_field(data_type, true))
}

fn record(fields: &[(&str, DataType)]) -> DataType {
    DataType::Struct(fields.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect())
}

fn map(value: DataType) -> DataType {
    let entry = Fields::from(vec![Field::new("key", DataType::Utf8, false), Field::new("value", value, true)]);
    DataType::Map(Arc::new(Field::new("entries", DataType::Struct(entry), false)), false)
}

fn nested(rng: &mut StdRng, depth: u32) -> DataType {
    use DataType::*;
    match rng.random_range(if depth == 0 { 0..3 } else { 2..10 }) {
        0 => Utf8,
        1 => FixedSizeList(item(Float32), 70),
        2 => Int32,
        3..5 => List(item(nested(rng, depth - 1))),
        5 => map(nested(rng, depth - 1)),
        6 => FixedSizeList(item(record(&[("a", nested(rng, depth - 1))])), 2),
        7 => record(&[("a", nested(rng, depth - 1))]),
        _ => record(&[("a", nested(rng, depth - 1)), ("b", nested(rng, depth - 1))]),
    }
}

/// Random values, of which about `nulls` are null at each level. Strings have up to `text` bytes.
fn random(rng: &mut StdRng, data_type: &DataType, len: usize, nulls: f64, text: usize) -> ArrayRef {
    use DataType::*;
    let valid: NullBuffer = (0..len).map(|_| !rng.random_bool(nulls)).collect();
    let offsets =
        OffsetBuffer::<i32>::from_lengths(valid.iter().map(|valid| if valid { rng.random_range(0..4) } else { 0 }));
    let items = offsets[len] as usize;
    let array: ArrayRef = match data_type {
        Null => return new_null_array(data_type, len),
        List(item) | LargeList(item) => {
            let items = random(rng, item.data_type(), items, nulls, text);
            Arc::new(ListArray::new(item.clone(), offsets, items, Some(valid)))
        }
        Map(entry, _) => {
            let Struct(fields) = entry.data_type() else { unreachable!() };
            let keys = random(rng, fields[0].data_type(), items, 0.0, text);
            let entries = StructArray::new(
                fields.clone(),
                vec![keys, random(rng, fields[1].data_type(), items, nulls, text)],
                None,
            );
            Arc::new(MapArray::new(entry.clone(), offsets, entries, Some(valid), false))
        }
        FixedSizeList(item, width) => {
            let items = random(rng, item.data_type(), len * *width as usize, nulls / f64::from(*width * 20), text);
            Arc::new(FixedSizeListArray::new(item.clone(), *width, items, Some(valid)))
        }
        Struct(fields) => {
            let columns = fields.iter().map(|field| random(rng, field.data_type(), len, nulls, text)).collect();
            Arc::new(StructArray::new(fields.clone(), columns, Some(valid)))
        }
        Boolean => Arc::new(valid.iter().map(|valid| valid.then(|| rng.random::<bool>())).collect::<BooleanArray>()),
        Utf8 | LargeUtf8 | Binary | LargeBinary => {
            let mut words =
                || ["fox ", "é", "\0", "the quick "][rng.random_range(0..4)].repeat(rng.random_range(0..=text / 10));
            Arc::new(valid.iter().map(|valid| valid.then(|| words() + &words())).collect::<StringArray>())
        }
        Dictionary(_, values) => {
            let numbers: Int32Array = valid.iter().map(|valid| valid.then(|| rng.random_range(0..50))).collect();
            cast(&numbers, values).unwrap()
        }
        _ => {
            let mut bytes = arrow::buffer::MutableBuffer::from_len_zeroed(len * blocks::width(data_type).unwrap());
            rng.fill(bytes.as_slice_mut());
            let data = ArrayData::builder(data_type.clone()).len(len).add_buffer(bytes.into()).nulls(Some(valid));
            make_array(data.build().unwrap())
        }
    };
    cast(&array, data_type).unwrap()
}

fn types(version: FileVersion) -> Vec<DataType> {
    use DataType::*;
    let mut types =
        vec![Null, Boolean, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64];
    types.extend([
        Date32,
        Date64,
        Time32(TimeUnit::Second),
        Time64(TimeUnit::Nanosecond),
        Duration(TimeUnit::Millisecond),
    ]);
    types.extend([Timestamp(TimeUnit::Microsecond, None), Timestamp(TimeUnit::Second, Some("+05:30".into()))]);
    types.extend([Decimal128(38, 4), Decimal256(76, 0), FixedSizeBinary(5), FixedSizeBinary(300)]);
    types.extend([
        Utf8,
        LargeUtf8,
        Binary,
        LargeBinary,
        Dictionary(Int32.into(), Utf8.into()),
        Dictionary(Int8.into(), Int64.into()),
    ]);
    types.extend(
        [(Float32, 3), (Float32, 67), (Float16, 128), (UInt8, 256), (Boolean, 9)]
            .map(|(t, n)| FixedSizeList(item(t), n)),
    );
    types.extend([
        List(item(Int32)),
        LargeList(item(Utf8)),
        List(item(List(item(Binary)))),
        List(item(FixedSizeList(item(Float32), 64))),
    ]);
    // Format 2.0 keeps no nulls of structs.
    if version != FileVersion::V2_0 {
        let point = record(&[("x", Float64), ("name", Utf8)]);
        types.extend([record(&[("point", point.clone()), ("tags", List(item(Utf8)))]), List(item(point))]);
    }
    if !matches!(version, FileVersion::V2_0 | FileVersion::V2_1) {
        types.push(map(Int64));
        types.push(FixedSizeList(item(record(&[("x", Int32)])), 2));
    }
    types
}

fn batch(columns: Vec<ArrayRef>) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(
        columns.into_iter().enumerate().map(|(n, column)| (format!("c{n}"), column, true)),
    )
    .unwrap()
}

fn schema_of(batch: &RecordBatch) -> Arc<Schema> {
    Arc::new(Schema::try_from(batch.schema().as_ref()).unwrap())
}

async fn write(store: &Store, schema: &Schema, batches: &[RecordBatch], version: FileVersion) -> Fragment {
    let mut writer = FragmentWriter::create(store, &"t".into(), schema, version).await.unwrap();
    for batch in batches {
        writer.write(batch).await.unwrap();
    }
    writer.finish().await.unwrap()
}

fn reader(store: &Store, fragment: &Fragment, schema: &Arc<Schema>) -> Arc<FragmentReader> {
    Arc::new(FragmentReader::new(store, &"t".into(), fragment, schema).unwrap())
}

fn path_of(fragment: &Fragment) -> Path {
    data_path(&"t".into(), &fragment.files[0])
}

#[track_caller]
fn assert_rows(read: &ArrayRef, all: &ArrayRef, rows: &[u32]) {
    let expected = take(all, &UInt32Array::from(rows.to_vec()), None).unwrap();
    assert_eq!(read.data_type(), all.data_type());
    // Arrow compares dictionaries by their keys' nulls, and Lance may move a null into the values.
    let plain = |array: &ArrayRef| match array.data_type() {
        DataType::Dictionary(_, values) => cast(array, values).unwrap(),
        _ => array.clone(),
    };
    assert!(
        plain(read).to_data() == plain(&expected).to_data(),
        "{} differs in {} rows from {:?}",
        all.data_type(),
        rows.len(),
        rows.first()
    );
}

/// Takes and scans a column at several densities, cold and warm.
async fn assert_reads(rng: &mut StdRng, reader: &Arc<FragmentReader>, id: i32, all: &ArrayRef) {
    for (share, reuse) in
        [(0.7, Reuse::Never), (0.05, Reuse::Never), (0.002, Reuse::Lookup), (0.5, Reuse::Scan), (1.0, Reuse::Scan)]
    {
        let mut rows: Bits = (0..all.len() as u32).filter(|_| rng.random_bool(share)).collect();
        rows.insert(rng.random_range(0..all.len() as u32));
        let chunks: Vec<_> = reader.clone().scan(Arc::new(rows.clone()), vec![id], reuse).try_collect().await.unwrap();
        assert!(chunks.iter().flat_map(|(rows, _)| rows.iter().copied()).eq(rows.iter()));
        chunks.iter().for_each(|(rows, columns)| assert_rows(&columns[0], all, rows));
        let few: Vec<u32> = rows.iter().take(rng.random_range(0..20)).collect();
        assert_rows(&reader.take(&few, &[id], reuse).await.unwrap()[0], all, &few);
    }
}

#[tokio::test]
async fn every_type_reads_back_with_nulls_and_tombstones() {
    let (mut rng, (_folder, local)) = (seeded(), folder());
    let (v20, v21, v22, v23) = (FileVersion::V2_0, FileVersion::V2_1, FileVersion::V2_2, FileVersion::V2_3);
    let cases = [(v22, 0.0, 20, true), (v22, 0.2, 400, true), (v22, 0.2, 20, false), (v22, 1.0, 20, true)];
    for (version, nulls, text, is_local) in
        cases.into_iter().chain([v20, v21, v23].map(|version| (version, 0.2, 400, true)))
    {
        println!("format {version}, nulls {nulls}, text {text}");
        let (store, types) = (if is_local { local.clone() } else { memory() }, types(version));
        let mut rows =
            |len| batch(types.iter().map(|data_type| random(&mut rng, data_type, len, nulls, text)).collect());
        let tombstone = batch(types.iter().map(|data_type| new_null_array(data_type, 1)).collect());
        let mut batches = vec![rows(1), rows(500).slice(13, 400), rows(0), rows(700)];
        if nulls > 0.0 {
            batches.splice(1..1, [tombstone.clone(), tombstone]);
        }
        let schema = schema_of(&batches[0]);
        let reader = reader(&store, &write(&store, &schema, &batches, version).await, &schema);
        for (column, field) in schema.fields.iter().enumerate() {
            let all = concat(&batches.iter().map(|batch| batch.column(column).as_ref()).collect::<Vec<_>>()).unwrap();
            assert_reads(&mut rng, &reader, field.id, &all).await;
        }
    }
}

#[tokio::test]
async fn a_file_of_many_pages_and_parts_reads_back() {
    let (mut rng, (_folder, local)) = (seeded(), folder());
    let vector = DataType::FixedSizeList(item(DataType::UInt8), 512);
    let vectors = [
        random(&mut rng, &vector, 9000, 0.0, 0),
        new_null_array(&vector, 3000),
        random(&mut rng, &vector, 9000, 0.0, 0),
    ];
    let texts =
        [(20_000, 20), (900, 8000), (100, 90_000)].map(|(len, text)| random(&mut rng, &DataType::Utf8, len, 0.1, text));
    let join = |parts: &[ArrayRef]| concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap();
    let all = batch(vec![join(&vectors), join(&texts), Arc::new(Int64Array::from_iter_values(0..21_000))]);
    let (schema, batches) = (schema_of(&all), (0..210).map(|n| all.slice(n * 100, 100)).collect::<Vec<_>>());
    for store in [local, memory()] {
        let fragment = write(&store, &schema, &batches, FileVersion::V2_2).await;
        assert!(verify(&store, &path_of(&fragment)).await.unwrap());
        let reader = reader(&store, &fragment, &schema);
        let scan = reader.clone().scan(Arc::new(Bits::full(21_000)), schema.top_level_field_ids(), Reuse::Never);
        for (_, columns) in scan.try_collect::<Vec<_>>().await.unwrap() {
            assert!(
                columns.iter().map(|column| column.to_data().get_slice_memory_size().unwrap()).sum::<usize>()
                    < 10 << 20
            );
        }
        assert!(store.cache().bytes() < 1 << 20, "maintenance leaves the cache alone");
        for (field, column) in schema.fields.iter().zip(all.columns()) {
            assert_reads(&mut rng, &reader, field.id, column).await;
        }
        let file = FileReader::open(&store, &path_of(&fragment)).await.unwrap();
        let streamed: Vec<_> = file.stream(5..20_005, &["c2", "c0"], 3000).await.unwrap().try_collect().await.unwrap();
        let expected =
            (5..20_005).step_by(3000).map(|start| all.project(&[2, 0]).unwrap().slice(start, 3000.min(20_005 - start)));
        assert!(streamed.into_iter().eq(expected));
    }
}

#[tokio::test]
async fn every_nesting_that_is_allowed_reads_back_when_only_some_pages_have_nulls() {
    let (mut rng, store) = (seeded(), memory());
    for number in 0..500 {
        let data_type = nested(&mut rng, 1 + number % 4);
        if unreadable_nesting(&data_type).is_some() {
            continue;
        }
        let pages = [(3, 0.0), (4, 0.3), (1, 0.0), (2, 1.0), (9, 0.0), (9, 0.1)]
            .map(|(len, nulls)| random(&mut rng, &data_type, len, nulls, 20));
        let all = concat(&pages.each_ref().map(AsRef::as_ref)).unwrap();
        let (path, schema) = (Path::from(number.to_string()), schema_of(&batch(vec![all.clone()])));
        let mut writer = FileWriter::create(&store, &path, (*schema).clone(), FileVersion::V2_2).await.unwrap();
        for page in &pages {
            writer.write_column(0, page).await.unwrap();
            writer.write_page(0).await.unwrap();
        }
        writer.finish().await.unwrap();
        let file = FileReader::open(&store, &path).await.unwrap();
        for rows in [0..28, rng.random_range(0..10)..rng.random_range(10..28)] {
            let read = file.read(rows.start.into()..rows.end.into(), &["c0"]).await;
            let read = read.unwrap_or_else(|error| panic!("{data_type}: {error}"));
            assert_rows(read.column(0), &all, &rows.collect::<Vec<u32>>());
        }
    }
}

#[tokio::test]
async fn columns_and_nested_fields_added_later_are_null_or_come_from_their_own_file() {
    let (mut rng, store) = (seeded(), memory());
    let points = DataType::List(item(record(&[("x", DataType::Int32), ("y", DataType::Utf8)])));
    let all =
        batch([points, DataType::Int64].iter().map(|data_type| random(&mut rng, data_type, 300, 0.2, 20)).collect());
    let schema = schema_of(&all);
    let (list, number) = (schema.fields[0].id, schema.fields[1].id);
    let only = async |leaf: usize| {
        let part = schema.project_by_ids(&[schema.fields[0].children[0].children[leaf].id], true);
        let (_, offsets, points, nulls) = all.column(0).as_list::<i32>().clone().into_parts();
        let (fields, columns, point_nulls) = points.as_struct().clone().into_parts();
        let points = StructArray::new(vec![fields[leaf].clone()].into(), vec![columns[leaf].clone()], point_nulls);
        let lists = ListArray::new(item(points.data_type().clone()), offsets, Arc::new(points), nulls);
        write(&store, &part, &[batch(vec![Arc::new(lists)])], FileVersion::V2_2).await
    };
    let mut fragment = only(0).await;
    let read = reader(&store, &fragment, &schema)
        .take(&(0..300).collect::<Vec<_>>(), &[number, list], Reuse::Lookup)
        .await
        .unwrap();
    assert_eq!(&read[0], &new_null_array(&DataType::Int64, 300));
    let (points, expected) = (read[1].as_list::<i32>().values().as_struct(), all.column(0).as_list::<i32>().values());
    assert_eq!((points.nulls(), points.column(1).null_count()), (expected.nulls(), expected.len()));

    fragment.files.extend(only(1).await.files);
    assert_reads(&mut rng, &reader(&store, &fragment, &schema), list, all.column(0)).await;
}

#[tokio::test]
async fn stock_lance_reads_our_files_and_we_read_its() {
    use lance_file::reader::FileReader as StockReader;
    use lance_io::scheduler::{ScanScheduler, SchedulerConfig};
    let (store, rows) = (memory(), batch(vec![Arc::new(Int32Array::from_iter_values(0..100))]));
    let (ours, theirs, schema) = (Path::from("ours"), Path::from("theirs"), schema_of(&rows).as_ref().clone());
    let mut writer = FileWriter::create(&store, &ours, schema.clone(), FileVersion::V2_2).await.unwrap();
    writer.write(&rows).await.unwrap();
    writer.add_metadata("name", "value".into());
    let buffer = writer.add_global_buffer(vec![7; 100_000].into()).await.unwrap();
    assert_eq!(writer.finish().await.unwrap(), store.get(&ours).await.unwrap().unwrap().len() as u64);
    assert_eq!(FileReader::open(&store, &ours).await.unwrap().global_buffer(buffer).await.unwrap(), vec![7; 100_000]);

    let scheduler = ScanScheduler::new(lance_store(&store), SchedulerConfig::default_for_testing());
    let file = scheduler.open_file(&ours, &Default::default()).await.unwrap();
    let cache = lance_core::cache::LanceCache::no_cache();
    let stock = StockReader::try_open(file, None, Arc::default(), &cache, Default::default()).await.unwrap();
    assert_eq!(stock.schema().metadata["name"], "value");
    let everything = lance_encoding::decoder::FilterExpression::no_filter();
    let read: Vec<_> = stock.read_stream((..).into(), 100, 1, everything).await.unwrap().try_collect().await.unwrap();
    assert_eq!(read[0].columns(), rows.columns());

    let upload = lance_store(&store).create(&theirs).await.unwrap();
    let mut writer =
        lance_file::versions::create_writer(FileVersion::V2_2, upload, schema, Default::default()).unwrap();
    writer.write_batch(&rows).await.unwrap();
    writer.finish().await.unwrap();
    assert!(!verify(&store, &theirs).await.unwrap());
    assert_eq!(FileReader::open(&store, &theirs).await.unwrap().read(7..9, &["c0"]).await.unwrap(), rows.slice(7, 2));
}

#[tokio::test]
async fn a_legacy_fragment_is_refused_with_the_reason() {
    let schema = schema_of(&batch(vec![new_null_array(&DataType::Int32, 1)]));
    let legacy = Fragment::with_file_legacy(3, "old.lance", &schema, Some(1));
    let error = FragmentReader::new(&memory(), &"t".into(), &legacy, &schema).err().unwrap();
    assert!(
        matches!(error, Error::Invalid(message) if message.contains("fragment 3") && message.contains("file format"))
    );
}

#[tokio::test]
async fn a_column_that_decodes_to_another_number_of_rows_is_damage() {
    for items in [0, 3] {
        // The first row has one item, so that every list column has a page of values.
        let lists = (0..100).map(|row| Some(vec![Some(7); if row == 0 { 1 } else { items }]));
        let lists = ListArray::from_iter_primitive::<arrow::datatypes::Int32Type, _, _>(lists);
        let rows = batch(vec![Arc::new(Int32Array::from_iter_values(0..100)), Arc::new(lists)]);
        let (store, schema) = (memory(), schema_of(&rows));
        let mut fragment = write(&store, &schema, &[rows], FileVersion::V2_2).await;
        // The manifest points the numbers at the items of the lists.
        fragment.files[0].column_indices = fragment.files[0].column_indices.iter().map(|_| 1).collect();
        let (reader, all) = (reader(&store, &fragment, &schema), Vec::from_iter(0..100));
        for reuse in [Reuse::Never, Reuse::Lookup] {
            let read = reader.take(&all, &[0], reuse).await;
            assert!(matches!(read, Err(Error::Damaged { .. })), "{items} items: {read:?}");
        }
    }
}
