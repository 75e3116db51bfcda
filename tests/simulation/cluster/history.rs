//! What the clients have asked and been told, in the order of the world's events. It knows nothing of the store.

use std::collections::BTreeMap;

use super::linearizable::{Call, Kind, first_misfit};
use crate::kit::Row;
use crate::kit::model::{Model, Write};
use crate::kit::oracle::KEYS;

#[derive(Default)]
pub struct History {
    clock: u64,
    writes: Vec<Sent>,
    reads: Vec<Read>,
    /// If the table has a change feed: a cursor, and the rows that the changes before it lead to.
    pub mirror: Option<(String, BTreeMap<i64, Row>)>,
    is_printed: bool,
}

/// One call, from when it is first sent until any of its resends is acknowledged.
struct Sent {
    producer: Option<&'static str>,
    write: Write,
    start: u64,
    answer: Option<u64>,
    /// The node said that it had done nothing.
    is_refused: bool,
}

struct Read {
    start: u64,
    answer: u64,
    ids: Vec<i64>,
    rows: Vec<Row>,
}

impl History {
    pub fn new(is_printed: bool) -> Self {
        Self { is_printed, ..Self::default() }
    }

    pub fn now(&mut self) -> u64 {
        self.clock += 1;
        if self.is_printed {
            println!("moment {}", self.clock);
        }
        self.clock
    }

    /// Returns its position among all writes.
    pub fn add(&mut self, producer: Option<&'static str>, write: Write) -> usize {
        let start = self.now();
        self.writes.push(Sent { producer, write, start, answer: None, is_refused: false });
        self.writes.len() - 1
    }

    pub fn write(&self, at: usize) -> Write {
        self.writes[at].write.clone()
    }

    /// Counts from 1 in each producer.
    pub fn number(&self, at: usize) -> u64 {
        self.writes[..=at].iter().filter(|sent| sent.producer == self.writes[at].producer).count() as u64
    }

    pub fn unacknowledged(&self, producer: &str) -> Vec<usize> {
        let is_open = |&at: &usize| self.writes[at].producer == Some(producer) && self.writes[at].answer.is_none();
        (0..self.writes.len()).filter(is_open).collect()
    }

    pub fn acknowledge(&mut self, at: usize) {
        let now = self.now();
        self.writes[at].answer.get_or_insert(now);
    }

    pub fn refuse(&mut self, at: usize) {
        self.writes[at].is_refused = true;
    }

    /// Whether no write can take effect any more.
    pub fn is_settled(&self) -> bool {
        self.writes.iter().all(|sent| sent.answer.is_some() || sent.is_refused)
    }

    /// `rows` are what was found of `ids`, or else the whole table. They are in the order of their ids.
    pub fn read(&mut self, start: u64, ids: Option<Vec<i64>>, rows: &[Row]) {
        let (answer, ids) = (self.now(), ids.unwrap_or_else(|| (0..KEYS).collect()));
        assert!(rows.is_sorted_by(|a, b| a.id < b.id), "a read has a key twice: {rows:?}");
        assert!(rows.iter().all(|row| ids.contains(&row.id)), "{rows:?} are not all of {ids:?}");
        self.reads.push(Read { start, answer, ids, rows: rows.to_vec() });
    }

    /// How many writes were acknowledged, and how many reads answered.
    pub fn counts(&self) -> (usize, usize) {
        (self.writes.iter().filter(|sent| sent.answer.is_some()).count(), self.reads.len())
    }

    pub fn check(&self, empty: &Model) {
        for key in 0..KEYS {
            let writes = self.writes.iter().filter(|sent| !sent.is_refused && sent.write.may_change(key));
            let writes = writes.map(|Sent { producer, write, start, answer, .. }| Call {
                start: *start,
                answer: *answer,
                kind: Kind::Write { producer: *producer, write },
            });
            let reads = self.reads.iter().filter(|read| read.ids.contains(&key)).map(|read| Call {
                start: read.start,
                answer: Some(read.answer),
                kind: Kind::Read(read.rows.iter().find(|row| row.id == key)),
            });
            let mut calls = Vec::from_iter(writes.chain(reads));
            calls.sort_by_key(|call| call.start);
            if let Some(at) = first_misfit(empty, key, &calls) {
                if self.is_printed {
                    calls.iter().for_each(|call| println!("{call:?}"));
                }
                panic!("the history of key {key} is not linearizable at {:?}", calls[at]);
            }
        }
    }
}
