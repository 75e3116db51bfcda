//! Writes as plain values, and a plain map that they apply to.

use std::collections::BTreeMap;

use pennon::table::Change;
use rand::RngExt;
use rand::rngs::StdRng;

use super::oracle::{KEYS, random_row, some_ids};
use super::{Row, keys};

#[derive(Debug, Clone)]
pub enum Write {
    Upsert(Vec<Row>),
    Delete(Vec<i64>),
}

#[derive(Clone, Default)]
pub struct Model {
    rows: BTreeMap<i64, Row>,
}

impl Write {
    pub fn random(random: &mut StdRng) -> Self {
        let ids = some_ids(random);
        if random.random_bool(0.75) { Self::upsert(random, ids) } else { Self::Delete(ids) }
    }

    pub fn to_every_shard(random: &mut StdRng) -> Self {
        Self::upsert(random, (0..KEYS).step_by(4))
    }

    fn upsert(random: &mut StdRng, ids: impl IntoIterator<Item = i64>) -> Self {
        Self::Upsert(ids.into_iter().map(|id| random_row(random, id)).collect())
    }

    /// The keys that it names.
    pub fn ids(&self) -> Vec<i64> {
        match self {
            Self::Upsert(rows) => rows.iter().map(|row| row.id).collect(),
            Self::Delete(ids) => ids.clone(),
        }
    }

    pub fn change(&self) -> Change {
        match self {
            Self::Upsert(rows) => Change::Upsert(Row::batch(rows)),
            Self::Delete(ids) => Change::Delete(keys(ids)),
        }
    }
}

impl Model {
    pub fn apply(&mut self, write: &Write) {
        match write {
            Write::Upsert(rows) => self.rows.extend(rows.iter().map(|row| (row.id, row.clone()))),
            Write::Delete(ids) => self.rows.retain(|id, _| !ids.contains(id)),
        }
    }

    /// In the order of their ids.
    pub fn rows(&self) -> Vec<Row> {
        self.rows.values().cloned().collect()
    }
}
