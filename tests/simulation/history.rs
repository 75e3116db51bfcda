//! Checks acknowledgements and reads against a model.
//!
//! The WAL says in which order a shard's writes count, and nothing more: the model applies what the
//! clients sent, in that order, as each entry becomes durable. A read must then equal one of the
//! model's states, and not one from before a write that was acknowledged when the read began.
//!
//! The model is kept for each cell: the keys that share a shard under every count that the table may be given.

use std::collections::BTreeMap;
use std::io::Cursor;

use arrow::array::Int64Array;
use arrow::ipc::reader::StreamReader;
use object_store::path::Path;
use pennon::format::bucket::buckets;
use pennon::format::dataset::Settings;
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
    mem_wal_root: Path,
    /// Of every sharding so far.
    shards: Vec<Shard>,
    cells: Vec<Cell>,
    cell_of_key: Vec<u32>,
    /// By producer, the number of its last acknowledged write.
    acknowledged: BTreeMap<String, u64>,
    /// How far the change feed has been read, if the table has one.
    pub bookmark: Option<Bookmark>,
    pub checked_reads: usize,
}

struct Shard {
    wal: Numbered,
    position: u64,
    /// Its sharding's.
    since: u64,
    cells: Vec<usize>,
}

struct Cell {
    model: Model,
    /// Its rows at first, and after each write.
    states: Vec<Vec<Row>>,
    /// What led to each state.
    changes: Vec<Vec<Changed>>,
    /// The state that each write led to, and the sharding that logged it.
    places: BTreeMap<WriteId, (usize, u64)>,
    /// The state after the last acknowledged write.
    acknowledged: usize,
}

/// For each cell, the oldest state that a read may see.
pub struct Floor(Vec<usize>);

/// A cursor, and the state of each cell that the changes before it lead to.
#[derive(Clone)]
pub struct Bookmark {
    pub cursor: String,
    states: Vec<usize>,
}

impl History {
    /// Begins with a new table. Every count of its shards is to divide `cells`.
    pub fn follow(&mut self, table: &Table, cursor: Option<String>, cells: u32) {
        let cell = |_| Cell {
            model: if table.sequence_column().is_some() { Model::with_sequence() } else { Model::default() },
            changes: vec![Vec::new()],
            states: vec![Vec::new()],
            places: BTreeMap::new(),
            acknowledged: 0,
        };
        let base = table.shards().base();
        (self.cells, self.mem_wal_root) = ((0..cells).map(cell).collect(), base.dataset().mem_wal_root());
        self.add_shards(base.dataset().settings().unwrap());
        for (known, shard) in self.shards.iter_mut().zip(table.shards().shards()) {
            known.position = shard.status().wal_position;
        }
        self.bookmark = cursor.map(|cursor| Bookmark { cursor, states: vec![0; self.cells.len()] });
        self.cell_of_key = buckets(&Int64Array::from_iter_values(0..KEYS), cells).unwrap();
    }

    fn add_shards(&mut self, settings: &Settings) {
        let sharding = settings.sharding();
        for (bucket, id) in sharding.ids(&settings.incarnation).into_iter().enumerate() {
            let cells = (bucket..self.cells.len()).step_by(sharding.shards as usize).collect();
            let wal = ShardPaths::new(&self.mem_wal_root, id).wal;
            self.shards.push(Shard { wal, position: 0, since: sharding.since, cells });
        }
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
        // A base version has its settings as JSON.
        if path.extension() == Some("manifest")
            && let Some(start) = memchr::memmem::find(&object.bytes, br#"{"incarnation""#)
        {
            let settings = Settings::deserialize(&mut serde_json::Deserializer::from_slice(&object.bytes[start..]));
            let settings = settings.unwrap();
            if self.shards.last().is_some_and(|shard| shard.since < settings.sharded_since) {
                self.add_shards(&settings);
            }
        }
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
        for id in ids.into_iter().flatten() {
            let Shard { since, cells, .. } = &self.shards[number];
            assert_eq!(
                *since,
                self.shards.last().unwrap().since,
                "{id:?} is logged in a shard that the table has left"
            );
            let since = *since;
            cells.clone().into_iter().for_each(|cell| self.apply(cell, since, id.clone()));
        }
    }

    fn apply(&mut self, number: usize, since: u64, id: WriteId) {
        // A new shard leaves out the rows that an old one had.
        if self.cells[number].places.get(&id).is_some_and(|(_, logged_by)| *logged_by < since) {
            return;
        }
        for (earlier, write) in self.writes_after(&id.producer, 0).filter(|(earlier, _)| earlier.number < id.number) {
            let is_logged = self.cells[number].places.contains_key(earlier);
            assert!(is_logged || !self.touches(write, number), "{id:?} overtook {earlier:?} in cell {number}");
        }
        let changes = self.cells[number].model.apply(&self.sent[&id]);
        let (changes, mut rows) = (self.own_changes(number, &changes), self.cells[number].model.rows());
        rows.retain(|row| self.cell_of(row.id) == number);
        let cell = &mut self.cells[number];
        assert!(!cell.places.contains_key(&id), "{id:?} is applied twice in cell {number}");
        cell.places.insert(id, (cell.states.len(), since));
        cell.states.push(rows);
        cell.changes.push(changes);
    }

    fn touches(&self, write: &Write, cell: usize) -> bool {
        matches!(write, Write::Replace { .. }) || write.ids().iter().any(|&id| self.cell_of(id) == cell)
    }

    fn cell_of(&self, id: i64) -> usize {
        self.cell_of_key[id as usize] as usize
    }

    fn own_changes(&self, cell: usize, changes: &[Changed]) -> Vec<Changed> {
        let is_own = |(old, new): &&Changed| old.iter().chain(new).all(|row| self.cell_of(row.id) == cell);
        changes.iter().filter(is_own).cloned().collect()
    }

    pub fn acknowledge(&mut self, id: &WriteId) {
        for number in 0..self.cells.len() {
            let is_touched = self.touches(&self.sent[id], number);
            let cell = &mut self.cells[number];
            match cell.places.get(id) {
                Some(&(place, _)) => cell.acknowledged = cell.acknowledged.max(place),
                None => assert!(!is_touched, "{id:?} is acknowledged, and is not durable in cell {number}"),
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
        Floor(self.cells.iter().map(|cell| cell.acknowledged).collect())
    }

    /// For a read that must see all that is in the WAL.
    pub fn newest(&self) -> Floor {
        Floor(self.cells.iter().map(|cell| cell.states.len() - 1).collect())
    }

    /// `rows` are in the order of their ids. They are the whole table, or what was found of `ids`.
    pub fn check(&mut self, floor: &Floor, ids: Option<&[i64]>, rows: &[Row]) {
        let is_asked = |row: &&Row| ids.is_none_or(|ids| ids.contains(&row.id));
        for (number, (cell, &floor)) in self.cells.iter().zip(&floor.0).enumerate() {
            let read: Vec<_> = rows.iter().filter(|row| self.cell_of(row.id) == number).collect();
            let matches = |state: &Vec<Row>| state.iter().filter(is_asked).eq(read.iter().copied());
            if !cell.states[floor..].iter().any(matches) {
                let expected: Vec<_> = cell.states[floor].iter().filter(is_asked).collect();
                panic!(
                    "a read of cell {number} must see state {floor} or a later one, and sees {:?}\nit has {:?}\nit lacks {:?}",
                    cell.states.iter().rposition(matches),
                    Vec::from_iter(read.iter().filter(|row| !expected.contains(row))),
                    Vec::from_iter(expected.iter().filter(|row| !read.contains(row))),
                );
            }
        }
        self.checked_reads += 1;
    }

    /// `changes` were read from `from` up to `cursor`. None may be missing, repeated or out of its key's order.
    pub fn check_feed(&mut self, floor: &Floor, from: &Bookmark, changes: &[Changed], cursor: String) {
        let reached = |(number, cell): (usize, &Cell)| {
            let (read, first) = (feed::by_key(self.own_changes(number, changes)), from.states[number]);
            let up_to = |last: usize| feed::by_key(cell.changes[first + 1..last + 1].concat());
            let least = floor.0[number].max(first);
            let last = (least..cell.states.len()).find(|&last| up_to(last) == read);
            last.unwrap_or_else(|| panic!("the feed of cell {number} gives {read:?}\nand not {:?}", up_to(least)))
        };
        self.bookmark = Some(Bookmark { cursor, states: self.cells.iter().enumerate().map(reached).collect() });
        self.checked_reads += 1;
    }
}
