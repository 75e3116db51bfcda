use std::collections::HashMap;

use arrow::array::{Array, BinaryArray, BooleanArray, Int64Array, LargeStringArray, StringArray, UInt8Array};
use object_store::memory::InMemory;
use rand::prelude::*;

use super::*;
use crate::budget::Budget;

fn column(data_type: &DataType, numbers: &[i64]) -> ArrayRef {
    let text = |number: &i64| format!("folder/{}/a long\0middle/{number}", number % 3);
    let numbers = numbers.iter();
    match data_type {
        DataType::Int64 => Arc::new(Int64Array::from_iter_values(numbers.copied())),
        DataType::UInt8 => Arc::new(UInt8Array::from_iter_values(numbers.map(|&number| number as u8))),
        DataType::Boolean => Arc::new(BooleanArray::from(Vec::from_iter(numbers.map(|number| number % 2 == 0)))),
        DataType::Utf8 => Arc::new(StringArray::from_iter_values(numbers.map(text))),
        DataType::LargeUtf8 => Arc::new(LargeStringArray::from_iter_values(numbers.map(i64::to_string))),
        _ => Arc::new(BinaryArray::from_iter_values(numbers.map(|number| number.to_le_bytes()))),
    }
}

#[tokio::test]
async fn every_entry_of_every_key_is_found_and_no_other() {
    use DataType::*;
    let seed = rand::random();
    println!("seed {seed}");
    let random = &mut StdRng::seed_from_u64(seed);
    let shapes: [&[_]; 7] = [&[Int64], &[UInt8], &[Boolean], &[Utf8], &[LargeUtf8], &[Binary], &[Utf8, Int64]];
    for (types, rows) in shapes.into_iter().flat_map(|types| [0, 1, 4096, 10_000].map(|rows| (types, rows))) {
        // So little memory that the larger sorts put runs aside.
        let store = Store::new(Arc::new(InMemory::new()), Budget::new(1 << 20));
        let columns = |numbers: &[i64]| Vec::from_iter(types.iter().map(|of| column(of, numbers)));
        let numbers = Vec::from_iter((0..rows).map(|_| random.random_range(-5000..5000)));
        let chunks = numbers.chunks(700).zip((0..).step_by(700)).map(|(numbers, first)| {
            Ok(KeyChunk { columns: columns(numbers), offsets: (first..).take(numbers.len()).collect() })
        });
        let folder = Path::from("keys");
        let bytes = write(&store, &folder, types, stream::iter(Vec::from_iter(chunks)).boxed()).await.unwrap();
        assert_eq!(store.list(&folder).await.unwrap().iter().map(|file| file.size).sum::<u64>(), bytes);

        let stored = Keys::encode(&columns(&numbers)).unwrap();
        let mut offsets = HashMap::<_, Vec<u32>>::new();
        stored.iter().zip(0..).for_each(|(key, offset)| offsets.entry(key).or_default().push(offset));
        let asked = (0..50).map(|_| random.random_range(-6000..6000)).chain(numbers.first().copied());
        let asked = Keys::encode(&columns(&Vec::from_iter(asked))).unwrap();
        let mut found = vec![Vec::new(); asked.len()];
        find(&store, &folder, types.len(), &asked, &mut |key, offset| found[key].push(offset)).await.unwrap();
        for (key, mut found) in asked.iter().zip(found) {
            found.sort();
            assert_eq!(found, offsets.get(key).cloned().unwrap_or_default(), "{types:?}, {rows} rows");
        }
    }
}

#[test]
fn the_filter_passes_few_absent_keys() {
    for data_type in [DataType::Int64, DataType::Utf8, DataType::LargeUtf8] {
        let keys = column(&data_type, &Vec::from_iter(0..40_000));
        let (present, absent) = (keys.slice(0, keys.len() / 2), keys.slice(keys.len() / 2, keys.len() / 2));
        let mut bloom = Bloom::for_keys(present.len());
        Keys::encode(&[present]).unwrap().iter().for_each(|key| bloom.insert(key));
        let passed = Keys::encode(&[absent]).unwrap().iter().filter(|key| bloom.may_hold(key)).count();
        assert!(passed < 200, "{passed} of 20,000 absent {data_type} keys passed");
    }
}

#[test]
fn stored_filters_keep_their_meaning() {
    let mut bloom = Bloom::for_keys(4);
    [&b"\x01a\0\0"[..], b"\x01a key of many bytes\0\0"].iter().for_each(|key| bloom.insert(key));
    assert_eq!(bloom.to_bytes()[..], [0, 0, 0, 0, 0, 0, 0, 0, 168, 33, 8, 4, 0, 0, 41, 0]);
}
