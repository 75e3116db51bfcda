//! Checks acknowledgements and reads against a model.
//!
//! The WAL says in which order a shard's writes count, and nothing more: the model applies what the
//! clients sent, in that order, as each entry becomes durable. A read must then equal one of the
//! model's states, and not one from before a write that was acknowledged when the read began.

use std::collections::BTreeMap;
use std::io::Cursor;

use arrow::array::Int64Array;
use arrow::ipc::reader::StreamReader;
use pennon::format::bucket::buckets;
use pennon::format::shard_paths::{Numbered, ShardPaths};
use pennon::table::Table;
use serde::Deserialize;

use super::disk::Object;
use crate::kit::model::{Changed, Model, Write};
use crate::kit::oracle::KEYS;
use crate::kit::{Row, feed};

/// Which write of which producer.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct WriteId {
    pub producer: String,
    pub number: u64,
}

#[derive(Default)]
pub struct History {
    sent: BTreeMap<WriteId, Write>,
    shards: Vec<Shard>,
    shard_of_key: Vec<u32>,
    /// By producer, the number of its last acknowledged write.
    acknowledged: BTreeMap<String, u64>,
    /// How far the change feed has been read, if the table has one.
    pub bookmark: Option<Bookmark>,
    pub checked_reads: usize,
}

struct Shard {
    wal: Numbered,
    position: u64,
    model: Model,
    /// Its rows at first, and after each write.
    states: Vec<Vec<Row>>,
    /// What led to each state.
    changes: Vec<Vec<Changed>>,
    /// The state that each write led to.
    places: BTreeMap<WriteId, usize>,
    /// The state after the last acknowledged write.
    acknowledged: usize,
}

/// For each shard, the oldest state that a read may see.
pub struct Floor(Vec<usize>);

/// A cursor, and the state of each shard that the changes before it lead to.
#[derive(Clone)]
pub struct Bookmark {
    pub cursor: String,
    states: Vec<usize>,
}

impl History {
    /// Begins with a new table.
    pub fn follow(&mut self, table: &Table, cursor: Option<String>) {
        let root = table.shards().base().dataset().mem_wal_root();
        for shard in table.shards().shards() {
            self.shards.push(Shard {
                wal: ShardPaths::new(&root, shard.id()).wal,
                position: shard.status().wal_position,
                model: if table.sequence_column().is_some() { Model::with_sequence() } else { Model::default() },
                changes: vec![Vec::new()],
                states: vec![Vec::new()],
                places: BTreeMap::new(),
                acknowledged: 0,
            });
        }
        self.bookmark = cursor.map(|cursor| Bookmark { cursor, states: vec![0; self.shards.len()] });
        self.shard_of_key = buckets(&Int64Array::from_iter_values(0..KEYS), self.shards.len() as u32).unwrap();
    }

    /// Gives a producer's next write its number.
    pub fn add(&mut self, producer: &str, write: Write) {
        let last = self.writes_after(producer, 0).last().map_or(0, |(id, _)| id.number);
        self.sent.insert(WriteId { producer: producer.into(), number: last + 1 }, write);
    }

    /// What a producer has yet to get through, in order.
    pub fn unacknowledged(&self, producer: &str) -> Vec<(WriteId, Write)> {
        let done = self.acknowledged.get(producer).copied().unwrap_or(0);
        self.writes_after(producer, done).map(|(id, write)| (id.clone(), write.clone())).collect()
    }

    fn writes_after(&self, producer: &str, number: u64) -> impl Iterator<Item = (&WriteId, &Write)> {
        let id = |number| WriteId { producer: producer.into(), number };
        self.sent.range(id(number + 1)..id(u64::MAX))
    }

    /// Takes note of an object that has become durable.
    pub fn stored(&mut self, object: &Object) {
        let path = &object.meta.location;
        let Some(number) = self.shards.iter().position(|shard| path.prefix_matches(&shard.wal.folder)) else { return };
        let position = self.shards[number].wal.number(path).unwrap();
        // A put into a slot that cleanup has emptied counts for nothing.
        if position <= self.shards[number].position {
            return;
        }
        assert_eq!(position, self.shards[number].position + 1, "the WAL has a gap");
        self.shards[number].position = position;
        let schema = StreamReader::try_new(Cursor::new(&object.bytes), None).unwrap().schema();
        let ids = schema.metadata.get("pennon_batches").map(|ids| serde_json::from_str::<Vec<WriteId>>(ids).unwrap());
        ids.into_iter().flatten().for_each(|id| self.apply(number, id));
    }

    fn apply(&mut self, number: usize, id: WriteId) {
        for (earlier, write) in self.writes_after(&id.producer, 0).filter(|(earlier, _)| earlier.number < id.number) {
            let is_logged = self.shards[number].places.contains_key(earlier);
            assert!(is_logged || !self.touches(write, number), "{id:?} overtook {earlier:?} in shard {number}");
        }
        let changes = self.shards[number].model.apply(&self.sent[&id]);
        let (changes, mut rows) = (self.own_changes(number, &changes), self.shards[number].model.rows());
        rows.retain(|row| self.shard_of(row.id) == number);
        let shard = &mut self.shards[number];
        assert!(!shard.places.contains_key(&id), "{id:?} is applied twice in shard {number}");
        shard.places.insert(id, shard.states.len());
        shard.states.push(rows);
        shard.changes.push(changes);
    }

    fn touches(&self, write: &Write, shard: usize) -> bool {
        matches!(write, Write::Replace { .. }) || write.ids().iter().any(|&id| self.shard_of(id) == shard)
    }

    fn shard_of(&self, id: i64) -> usize {
        self.shard_of_key[id as usize] as usize
    }

    fn own_changes(&self, shard: usize, changes: &[Changed]) -> Vec<Changed> {
        let is_own = |(old, new): &&Changed| old.iter().chain(new).all(|row| self.shard_of(row.id) == shard);
        changes.iter().filter(is_own).cloned().collect()
    }

    pub fn acknowledge(&mut self, id: &WriteId) {
        for number in 0..self.shards.len() {
            let is_touched = self.touches(&self.sent[id], number);
            let shard = &mut self.shards[number];
            match shard.places.get(id) {
                Some(&place) => shard.acknowledged = shard.acknowledged.max(place),
                None => assert!(!is_touched, "{id:?} is acknowledged, and is not durable in shard {number}"),
            }
        }
        let last = self.acknowledged.entry(id.producer.clone()).or_default();
        *last = id.number.max(*last);
    }

    pub fn acknowledged_writes(&self) -> usize {
        self.acknowledged.values().sum::<u64>() as usize
    }

    /// Call this before a read begins.
    pub fn floor(&self) -> Floor {
        Floor(self.shards.iter().map(|shard| shard.acknowledged).collect())
    }

    /// For a read that must see all that is in the WAL.
    pub fn newest(&self) -> Floor {
        Floor(self.shards.iter().map(|shard| shard.states.len() - 1).collect())
    }

    /// `rows` are in the order of their ids. They are the whole table, or what was found of `ids`.
    pub fn check(&mut self, floor: &Floor, ids: Option<&[i64]>, rows: &[Row]) {
        let is_asked = |row: &&Row| ids.is_none_or(|ids| ids.contains(&row.id));
        for (number, (shard, &floor)) in self.shards.iter().zip(&floor.0).enumerate() {
            let read: Vec<_> = rows.iter().filter(|row| self.shard_of(row.id) == number).collect();
            let matches = |state: &Vec<Row>| state.iter().filter(is_asked).eq(read.iter().copied());
            if !shard.states[floor..].iter().any(matches) {
                let expected: Vec<_> = shard.states[floor].iter().filter(is_asked).collect();
                panic!(
                    "a read of shard {number} must see state {floor} or a later one, and sees {:?}\nit has {:?}\nit lacks {:?}",
                    shard.states.iter().rposition(matches),
                    Vec::from_iter(read.iter().filter(|row| !expected.contains(row))),
                    Vec::from_iter(expected.iter().filter(|row| !read.contains(row))),
                );
            }
        }
        self.checked_reads += 1;
    }

    /// `changes` were read from `from` up to `cursor`. None may be missing, repeated or out of its key's order.
    pub fn check_feed(&mut self, floor: &Floor, from: &Bookmark, changes: &[Changed], cursor: String) {
        let reached = |(number, shard): (usize, &Shard)| {
            let (read, first) = (feed::by_key(self.own_changes(number, changes)), from.states[number]);
            let up_to = |last: usize| feed::by_key(shard.changes[first + 1..last + 1].concat());
            let least = floor.0[number].max(first);
            let last = (least..shard.states.len()).find(|&last| up_to(last) == read);
            last.unwrap_or_else(|| panic!("the feed of shard {number} gives {read:?}\nand not {:?}", up_to(least)))
        };
        self.bookmark = Some(Bookmark { cursor, states: self.shards.iter().enumerate().map(reached).collect() });
        self.checked_reads += 1;
    }
}
