use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, Int32Array, StringArray};
use arrow::datatypes::DataType;
use rand::prelude::*;

use super::*;
use crate::index::{Bits, RowSet};

type Model = Box<dyn Fn(Option<i32>) -> bool>;

fn integers(values: impl IntoIterator<Item = Option<i32>>) -> ArrayRef {
    Arc::new(Int32Array::from_iter(values))
}

fn random_value(random: &mut StdRng) -> Option<i32> {
    random.random_bool(0.95).then(|| random.random_range(-30..30))
}

fn random_set(random: &mut StdRng, depth: u32) -> (ValueSet, Model) {
    let negated = random.random();
    match random.random_range(0..if depth == 0 { 3 } else { 5 }) {
        0 => {
            let (point, accept): (_, [bool; 3]) = (random_value(random), random.random());
            let model = move |value: Option<i32>| {
                value.zip(point).is_some_and(|(value, point)| accept[(value.cmp(&point) as i8 + 1) as usize])
            };
            (ValueSet::compared(&integers([point]), accept).unwrap(), Box::new(model))
        }
        1 => {
            let list: Vec<_> = (0..random.random_range(0..20)).map(|_| random_value(random)).collect();
            let set = ValueSet::listed(&integers(list.clone()), negated).unwrap();
            let model = move |value: Option<i32>| {
                value.is_some() && list.contains(&value) != negated && !(negated && list.contains(&None))
            };
            (set, Box::new(model))
        }
        2 => (ValueSet::null(&DataType::Int32, negated), Box::new(move |value| value.is_none() != negated)),
        _ => {
            let (sets, models): (Vec<_>, Vec<_>) = (0..3).map(|_| random_set(random, depth - 1)).unzip();
            let count = random.random_range(1..=3);
            let model = move |value| models.iter().filter(|model| model(value)).count() >= count;
            (ValueSet::in_at_least(count, &sets).unwrap(), Box::new(model))
        }
    }
}

#[test]
fn every_snapshot_answers_as_a_plain_list_would() {
    let seed = rand::random();
    println!("seed {seed}");
    let random = &mut StdRng::seed_from_u64(seed);
    let mut index = LiveBTree::new(&DataType::Int32).unwrap();
    let (mut values, mut snapshots) = (Vec::new(), Vec::new());
    for append in 0..60 {
        let rows = if append % 20 == 19 { 4000 } else { random.random_range(0..40) };
        let batch: Vec<_> = (0..rows).map(|_| random_value(random)).collect();
        index.append(&integers(batch.clone()));
        values.extend(batch);
        snapshots.push((index.snapshot(), values.len()));
    }
    let live: Bits = (0..values.len() as u32).filter(|_| random.random_bool(0.8)).collect();
    let live = RowSet::from_fragments([(0, Arc::new(live))]);
    for _ in 0..200 {
        let (set, model) = random_set(random, 2);
        let (snapshot, rows) = snapshots.choose(random).unwrap();
        let expected = live.iter().take_while(|row| row.0 < *rows as u64).filter(|row| model(values[row.0 as usize]));
        assert!(snapshot.search(&set, &live).unwrap().iter().eq(expected), "{set:?}");
    }
}

#[test]
fn both_zeros_are_one_number_and_every_nan_is_the_greatest() {
    let values = Float32Array::from(vec![-1.0, -0.0, 0.0, 1.0, f32::NAN, -f32::NAN]);
    for zero in [-0.0, 0.0] {
        let zero: ArrayRef = Arc::new(Float32Array::from(vec![zero]));
        let passing =
            |accept| Vec::from_iter(ValueSet::compared(&zero, accept).unwrap().matches(&values).unwrap().set_indices());
        assert_eq!(passing([true, false, false]), [0]);
        assert_eq!(passing([false, true, false]), [1, 2]);
        assert_eq!(passing([false, false, true]), [3, 4, 5]);
    }
}

#[test]
fn a_prefix_range_holds_exactly_the_strings_with_that_prefix() {
    let strings = ["", "a", "a\u{d7ff}", "a\u{d7ff}z", "a\u{e000}", "a\u{10ffff}", "a\u{10ffff}b", "b", "\u{10ffff}a"];
    for prefix in strings.into_iter().chain(["\u{10ffff}"]) {
        let set = ValueSet::prefixed(&DataType::Utf8, prefix, false).unwrap();
        let passed = set.matches(&StringArray::from(strings.to_vec())).unwrap();
        assert!(passed.iter().eq(strings.map(|string| string.starts_with(prefix))), "{prefix:?}");
    }
}
