//! Writes as plain values, and a plain map that they apply to. Where a table has a sequence, it is `price`.

use std::collections::BTreeMap;
use std::sync::Arc;

use pennon::query::filter::Filter;
use pennon::schema::TableSchema;
use pennon::table::{Change, Matched, Merge};
use rand::RngExt;
use rand::rngs::StdRng;

use super::oracle::{KEYS, random_row, some_ids};
use super::{Row, definition, keys};

/// Filters pick the keys with one remainder by this.
const GROUPS: i64 = 10;

#[derive(Debug, Clone)]
pub enum Write {
    Upsert(Vec<Row>),
    Delete(Vec<i64>),
    /// Of these rows' keys, with their prices as sequences.
    DeleteAt(Vec<Row>),
    /// Of the text alone.
    Patch(Vec<Row>),
    InsertIfAbsent(Vec<Row>),
    UpsertIfTextChanged(Vec<Row>),
    Replace {
        group: i64,
        rows: Vec<Row>,
    },
    DeleteWithText(String),
    RaisePrices {
        group: i64,
    },
}

/// A key's row before and after a change.
pub type Changed = (Option<Row>, Option<Row>);

#[derive(Clone, Default, PartialEq)]
pub struct Model {
    rows: BTreeMap<i64, Row>,
    /// The greatest sequence of each key, if the table has a sequence.
    sequences: Option<BTreeMap<i64, i64>>,
}

impl Write {
    /// Of any kind. Given a `least` price, no price is null or below it.
    pub fn any(random: &mut StdRng, least: Option<i64>) -> Self {
        let (ids, group) = (some_ids(random), random.random_range(0..GROUPS));
        // So that texts are often equal.
        let word = |random: &mut StdRng| ["red", "owl"][random.random_range(0..2)].to_owned();
        let row = |&id: &i64| {
            let mut row = random_row(random, id);
            row.price = least.map(|least| least + random.random_range(0..6)).or(row.price);
            row.text = if random.random_bool(0.6) { Some(word(random)) } else { row.text };
            row
        };
        let rows = Vec::from_iter(ids.iter().map(row));
        match random.random_range(0..16) {
            0..5 => Self::Upsert(rows),
            5 => Self::Delete(ids),
            6 => Self::DeleteAt(rows),
            7..9 => Self::Patch(rows),
            9 => Self::InsertIfAbsent(rows),
            10..12 => Self::UpsertIfTextChanged(rows),
            12..14 => {
                let in_group = |row: Row| Row { id: row.id / GROUPS * GROUPS + group, ..row };
                Self::Replace { group, rows: rows.into_iter().skip(1).take(4).map(in_group).collect() }
            }
            14 => Self::DeleteWithText(word(random)),
            _ => Self::RaisePrices { group },
        }
    }

    /// The keys that it names.
    pub fn ids(&self) -> Vec<i64> {
        match self {
            Self::Delete(ids) => ids.clone(),
            _ => self.rows().iter().map(|row| row.id).collect(),
        }
    }

    pub fn may_change(&self, id: i64) -> bool {
        match self {
            Self::DeleteWithText(_) => true,
            Self::Replace { group, .. } | Self::RaisePrices { group } => id % GROUPS == *group,
            _ => self.ids().contains(&id),
        }
    }

    fn rows(&self) -> &[Row] {
        match self {
            Self::Upsert(rows)
            | Self::DeleteAt(rows)
            | Self::Patch(rows)
            | Self::InsertIfAbsent(rows)
            | Self::UpsertIfTextChanged(rows)
            | Self::Replace { rows, .. } => rows,
            Self::Delete(_) | Self::DeleteWithText(_) | Self::RaisePrices { .. } => &[],
        }
    }

    pub fn change(&self) -> Change {
        let schema = || TableSchema::define(&definition().columns, &definition().key, &[]).unwrap();
        let filter = |sql: String| Arc::new(Filter::parse(&schema(), &sql, None).unwrap());
        let in_group =
            |group: &i64| Some(filter(format!("id IN ({})", listed((*group..KEYS).step_by(GROUPS as usize)))));
        let rows = Row::batch(self.rows());
        match self {
            Self::Upsert(_) => Change::Upsert(rows),
            Self::Delete(ids) => Change::Delete(keys(ids)),
            Self::DeleteAt(_) => Change::Delete(rows.project(&[0, 1]).unwrap()),
            Self::Patch(_) => Change::Merge(Merge::patch(rows.project(&[2, 0]).unwrap())),
            Self::InsertIfAbsent(_) => Change::Merge(Merge { matched: Matched::Skip, ..Merge::new(rows) }),
            Self::UpsertIfTextChanged(_) => {
                let matched = Matched::UpdateIfChanged(schema().column("text").unwrap());
                Change::Merge(Merge { matched, ..Merge::new(rows) })
            }
            Self::Replace { group, .. } => Change::Merge(Merge { delete_others: in_group(group), ..Merge::new(rows) }),
            Self::DeleteWithText(text) => Change::DeleteWhere(filter(format!("text = '{text}'"))),
            Self::RaisePrices { group } => {
                Change::Update { filter: in_group(group), values: vec![("price".into(), "price + 1".into())] }
            }
        }
    }
}

fn listed(ids: impl Iterator<Item = i64>) -> String {
    Vec::from_iter(ids.map(|id| id.to_string())).join(", ")
}

impl Model {
    pub fn with_sequence() -> Self {
        Self { sequences: Some(BTreeMap::new()), ..Self::default() }
    }

    /// Returns what it changed, in order for each key.
    pub fn apply(&mut self, write: &Write) -> Vec<Changed> {
        let mut changes = Vec::new();
        let matching =
            |passes: &dyn Fn(&Row) -> bool| Vec::from_iter(self.rows.values().filter(|row| passes(row)).cloned());
        match write {
            Write::Delete(ids) => changes.extend(ids.iter().filter_map(|&id| self.set(id, None, None))),
            Write::DeleteWithText(text) => {
                let doomed = matching(&|row| row.text.as_ref() == Some(text));
                changes.extend(doomed.iter().filter_map(|row| self.set(row.id, None, None)));
            }
            Write::Replace { group, rows } => {
                let doomed = matching(&|row| row.id % GROUPS == *group && rows.iter().all(|kept| kept.id != row.id));
                let sequence = rows.iter().filter_map(|row| row.price).max();
                changes.extend(doomed.iter().filter_map(|row| self.set(row.id, sequence, None)));
            }
            Write::RaisePrices { group } => {
                for row in matching(&|row| row.id % GROUPS == *group) {
                    let row = Row { price: row.price.map(|price| price + 1), ..row };
                    self.admits(row.id, row.price);
                    changes.extend(self.set(row.id, None, Some(row)));
                }
            }
            _ => {}
        }
        for row in write.rows() {
            changes.extend(match (write, self.rows.get(&row.id).cloned()) {
                (Write::DeleteAt(_), _) => self.set(row.id, row.price, None),
                (Write::Patch(_), Some(old)) => self.set(row.id, None, Some(Row { text: row.text.clone(), ..old })),
                (Write::Patch(_), None) | (Write::InsertIfAbsent(_), Some(_)) => None,
                (Write::UpsertIfTextChanged(_), Some(old)) if old.text == row.text => {
                    self.admits(row.id, row.price);
                    None
                }
                _ => self.set(row.id, row.price, Some(row.clone())),
            });
        }
        changes
    }

    fn set(&mut self, id: i64, sequence: Option<i64>, row: Option<Row>) -> Option<Changed> {
        if !self.admits(id, sequence) {
            return None;
        }
        let old = match &row {
            Some(row) => self.rows.insert(id, row.clone()),
            None => self.rows.remove(&id),
        };
        (old.is_some() || row.is_some()).then_some((old, row))
    }

    /// Whether a sequence is the key's greatest, which it then remains.
    fn admits(&mut self, id: i64, sequence: Option<i64>) -> bool {
        let (Some(sequences), Some(sequence)) = (&mut self.sequences, sequence) else { return true };
        let greatest = sequences.entry(id).or_insert(sequence);
        *greatest = sequence.max(*greatest);
        *greatest == sequence
    }

    pub fn row(&self, id: i64) -> Option<&Row> {
        self.rows.get(&id)
    }

    /// Forgets every other key.
    pub fn keep_only(&mut self, id: i64) {
        self.rows.retain(|&other, _| other == id);
        self.sequences.iter_mut().for_each(|sequences| sequences.retain(|&other, _| other == id));
    }

    /// In the order of their ids.
    pub fn rows(&self) -> Vec<Row> {
        self.rows.values().cloned().collect()
    }
}
