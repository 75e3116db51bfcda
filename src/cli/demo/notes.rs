//! The demo's rows: field notes on a few topics, with vectors that cluster as their words do.
//!
//! A row follows from its id and revision alone, so what the node returns can be checked without keeping a copy.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, FixedSizeListArray, Float32Array, Int32Array, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

pub const DIMENSIONS: usize = 128;

/// Who, does what, and where.
const TOPICS: [[[&str; 6]; 3]; 4] = [
    [
        ["fox", "heron", "badger", "otter", "owl", "hare"],
        ["hunts", "sleeps", "hides", "waits", "feeds", "wanders"],
        ["by the river", "in the orchard", "under the hedge", "on the moor", "among the reeds", "near the mill"],
    ],
    [
        ["pilot", "trawler", "ferry", "schooner", "diver", "tug"],
        ["anchors", "drifts", "turns", "signals", "unloads", "shelters"],
        ["off the cape", "in the harbour", "past the reef", "by the lighthouse", "along the quay", "in the strait"],
    ],
    [
        ["baker", "tailor", "fiddler", "printer", "florist", "cobbler"],
        ["bargains", "whistles", "sweeps", "argues", "lingers", "works"],
        ["at the market", "on the bridge", "in the arcade", "behind the station", "up the lane", "by the fountain"],
    ],
    [
        ["comet", "planet", "satellite", "meteor", "star", "moon"],
        ["rises", "fades", "glows", "passes", "flickers", "sets"],
        [
            "over the ridge",
            "in the north",
            "above the desert",
            "behind the clouds",
            "near the horizon",
            "beyond the dunes",
        ],
    ],
];
const MANNERS: [&str; 8] = ["quiet", "red", "old", "restless", "small", "pale", "lone", "distant"];
const TIMES: [&str; 8] =
    ["at dawn", "at noon", "at dusk", "all night", "in spring", "in winter", "after the storm", "before the frost"];

/// A direction for each word. A row's vector is the sum of its words', and a little noise.
static DIRECTIONS: LazyLock<Vec<[f32; DIMENSIONS]>> = LazyLock::new(|| {
    let mut random = SmallRng::seed_from_u64(0);
    let words = TOPICS.len() * 18 + MANNERS.len() + TIMES.len();
    (0..words).map(|_| std::array::from_fn(|_| random.random_range(-1.0..1.0))).collect()
});

pub struct Note {
    pub text: String,
    pub vector: [f32; DIMENSIONS],
    stars: i32,
}

pub fn note(id: i64, revision: i32) -> Note {
    let mut random = SmallRng::seed_from_u64((id as u64) << 8 | revision as u64);
    let topic = random.random_range(0..TOPICS.len());
    let mut vector: [f32; DIMENSIONS] = std::array::from_fn(|_| random.random_range(-0.2..0.2));
    let mut pick = |words: &[&'static str], first_direction: usize, weight: f32| {
        let word = random.random_range(0..words.len());
        vector.iter_mut().zip(&DIRECTIONS[first_direction + word]).for_each(|(sum, value)| *sum += weight * value);
        words[word]
    };
    let [who, does, place] = [0, 1, 2].map(|part| pick(&TOPICS[topic][part], topic * 18 + part * 6, 1.0));
    let manner = pick(&MANNERS, TOPICS.len() * 18, 0.5);
    let time = pick(&TIMES, TOPICS.len() * 18 + MANNERS.len(), 0.5);
    Note { text: format!("The {manner} {who} {does} {place} {time}."), vector, stars: random.random_range(1..=100) }
}

/// The notes of the given ids and revisions.
pub fn rows(which: &[(i64, i32)]) -> RecordBatch {
    let notes: Vec<_> = which.iter().map(|&(id, revision)| note(id, revision)).collect();
    let values = Float32Array::from(notes.iter().map(|note| note.vector).collect::<Vec<_>>().into_flattened());
    let item = Arc::new(Field::new_list_field(DataType::Float32, true));
    let columns: [(_, ArrayRef); 5] = [
        ("id", Arc::new(Int64Array::from_iter_values(which.iter().map(|&(id, _)| id)))),
        ("revision", Arc::new(Int32Array::from_iter_values(which.iter().map(|&(_, revision)| revision)))),
        ("text", Arc::new(StringArray::from_iter_values(notes.iter().map(|note| &note.text)))),
        ("stars", Arc::new(Int32Array::from_iter_values(notes.iter().map(|note| note.stars)))),
        ("vector", Arc::new(FixedSizeListArray::new(item, DIMENSIONS as i32, Arc::new(values), None))),
    ];
    RecordBatch::try_from_iter(columns).expect("the columns have one length")
}

pub fn keys(ids: impl Iterator<Item = i64>) -> RecordBatch {
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from_iter_values(ids)) as ArrayRef)])
        .expect("there is a column")
}
